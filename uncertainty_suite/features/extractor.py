"""Runs a model over data and yields its signals. Monitors and drift detectors share this."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, overload

import numpy as np

from uncertainty_suite.core import trees
from uncertainty_suite.core.checks import check_count
from uncertainty_suite.core.fingerprint import Fingerprint
from uncertainty_suite.core.progress import bars_labelled, progress
from uncertainty_suite.core.trees import Tree
from uncertainty_suite.data import Source
from uncertainty_suite.engine.fingerprint import fingerprint
from uncertainty_suite.engine.inputs import without_nan
from uncertainty_suite.engine.pooling import Pool
from uncertainty_suite.engine.taps import LayerName, Tap
from uncertainty_suite.features import probes
from uncertainty_suite.features.block import Block
from uncertainty_suite.features.inspector import Inspector
from uncertainty_suite.features.signals import Activation, Layers, Reduced, Signal

NO_ROWS = "Expected at least one row, got none. Note that a generator can be read only once."

_BATCHES_IN_A_BLOCK = 8
_MAX_BLOCK_ROWS = 8192
_MAX_BLOCK_LOGITS = 2**22


class Extractor(Inspector):
    """Computes a model's signals, a block of rows at a time. Get one with `Extractor.of(model)`.

    Its base, `Inspector`, knows where in the model each signal is. This class adds the loop.
    """

    _unchanged: Fingerprint | None = None

    def extract(
        self,
        x: Any,
        signal: Signal = "features",
        batch_size: int | None = None,
        steps: int | None = None,
    ) -> Any:
        """One signal for all of `x`. A row with NaN or infinity gives NaN, or the class -1."""
        found = trees.join_rows(
            b.blanked(signal) for b in self.blocks(x, [signal], batch_size, steps)
        )
        if found is None:
            raise ValueError(NO_ROWS)
        return found

    def gradient(self, inputs: Tree, signal: Signal, cotangent: np.ndarray) -> Tree:
        """The gradient of Σ signal · cotangent with respect to arrays of inputs."""
        inputs, cotangent = trees.map_leaves(trees.to_numpy, inputs), trees.to_numpy(cotangent)
        return probes.gradient(self, inputs, signal, cotangent)

    def blocks(
        self,
        x: Any,
        signals: Sequence[Signal],
        batch_size: int | None = None,
        steps: int | None = None,
    ) -> Iterator[Block]:
        """Yield the signals for a bounded number of rows at a time, and keep nothing."""
        source = self.open(x, steps, batch_size)
        taps = self.wanted(source, signals)
        rows = self.block_rows(source)
        labelled = {"labels", "classes"} & {s for s in signals if isinstance(s, str)}
        pairs = source.labelled(rows) if labelled else ((x, None) for x in source.batches(rows))
        return (Block(self, stored) for stored in self.read(pairs, source.rows, taps, batch_size))

    def wanted(self, source: Source, signals: Sequence[Signal]) -> list[Tap]:
        """The distinct taps that these signals need; none for an empty stream."""
        if source.example is None:
            self.check(signals)
            return []
        return list(dict.fromkeys(self.taps(*signals)))

    def block_rows(self, source: Source) -> int:
        """How many rows go into one `Block`: several of the network's batches."""
        if source.rows == 1:
            return 1
        if self.is_keras and source.example is not None and not self.network.route.obstacle:
            size = self.network.batch_size(source)
            batches = max(_MAX_BLOCK_LOGITS // (size * self.classes), 1)
            return min(size * min(batches, _BATCHES_IN_A_BLOCK), _MAX_BLOCK_ROWS)
        return max(2**26 // max(sum(x.size for x in trees.leaves(source.example)), 2**10), 1)

    def read(
        self,
        pairs: Iterator[tuple[Tree, Tree]],
        rows: int | None,
        taps: Sequence[Tap],
        batch_size: int | None,
    ) -> Iterator[dict[Any, Any]]:
        """Yield what a `Block` is made of, for each pair of inputs and labels."""
        if batch_size is not None:
            check_count("batch_size", batch_size)
        with progress("Computing activations", rows) as advance:
            for inputs, y in pairs:
                used = self.network.route.select(inputs) if self.is_keras else inputs
                valid = trees.finite_rows(used) | self.handles_nan
                used = used if valid.all() else trees.map_leaves(without_nan, used)
                found = self.run(used, taps, batch_size) if taps else {}
                yield {"inputs": inputs, "valid": valid, "y": y} | dict(found)
                advance(len(valid))

    def fingerprint(self, quick: bool = False) -> Any:
        """The model's `Fingerprint`; if `quick`, the one that costs little enough for each call."""
        return (quick and self._unchanged) or fingerprint(self.model, quick)

    @contextmanager
    def assume_unchanged(self) -> Iterator[None]:
        """Skip the checks for a changed model inside the block, which must not train it."""
        if self._unchanged is not None:
            yield
            return
        self._unchanged = self.fingerprint(quick=True)
        try:
            yield
        finally:
            self._unchanged = None


@overload
def extract(
    model: Any,
    x: Any,
    signal: Layers,
    *,
    batch_size: int | None = None,
    steps: int | None = None,
    from_logits: bool | None = None,
    handles_nan: bool = False,
) -> list[np.ndarray]: ...
@overload
def extract(
    model: Any,
    x: Any,
    signal: str | Activation | Reduced = "features",
    *,
    layer: LayerName | None = None,
    pool: Pool = "mean",
    batch_size: int | None = None,
    steps: int | None = None,
    from_logits: bool | None = None,
    handles_nan: bool = False,
) -> np.ndarray: ...
def extract(
    model: Any,
    x: Any,
    signal: Signal = "features",
    *,
    layer: LayerName | None = None,
    pool: Pool = "mean",
    batch_size: int | None = None,
    steps: int | None = None,
    from_logits: bool | None = None,
    handles_nan: bool = False,
) -> np.ndarray | list[np.ndarray]:
    """Compute the logits, the features or any layer's output of a model.

    >>> import keras
    >>> model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(8), keras.layers.Dense(3)])
    >>> extract(model, np.ones((5, 4))).shape
    (5, 8)

    Args:
        model: A Keras model. It runs as in `predict`, and is not changed.
        x: Any Keras input.
        signal: "features" (what enters the last layer), "logits" (from before any softmax or
            sigmoid), "probs", "log_probs", "predicted", "outputs", an `Activation` or `Layers`.
        layer: A layer's name, path or position, whose output is wanted in place of a `signal`.
        pool: How the layer's output, or the features, become one row. See `Activation`.
        batch_size: Rows in one pass of the model. By default it follows the model's size.
        steps: How many batches of a stream to read.
        from_logits: Whether linear outputs are logits. With None, the model's loss decides.
        handles_nan: Whether the model fills in NaN and infinity in its inputs itself. If not, such
            a row gives NaN, or the class −1.

    Returns:
        An array with one row for each input. For `Layers`, a list of such arrays.

    Raises:
        NotApplicable: If the model lacks the signal, as a regressor lacks logits.
        ValueError: If the signal or the layer is unknown, or there are no rows.
    """
    if layer is not None and signal != "features":
        raise ValueError(f"Expected a signal or a layer, got both: {signal!r} and {layer!r}.")
    if layer is not None or (signal == "features" and pool != "mean"):
        signal = Activation(layer, pool)
    with bars_labelled(f"Computing {signal if isinstance(signal, str) else 'activations'}"):
        return Extractor.of(model, from_logits, handles_nan).extract(x, signal, batch_size, steps)
