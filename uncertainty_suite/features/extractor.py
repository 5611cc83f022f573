"""The one feature extraction of a model, which all its monitors and detectors share."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from uncertainty_suite.core import trees
from uncertainty_suite.core.checks import check_count
from uncertainty_suite.core.fingerprint import Fingerprint
from uncertainty_suite.core.progress import progress
from uncertainty_suite.core.trees import Tree
from uncertainty_suite.data import Source
from uncertainty_suite.engine.fingerprint import fingerprint
from uncertainty_suite.engine.inputs import without_nan
from uncertainty_suite.engine.pooling import Pool
from uncertainty_suite.engine.taps import LayerName, Tap
from uncertainty_suite.features import probes
from uncertainty_suite.features.block import Block
from uncertainty_suite.features.inspector import Inspector
from uncertainty_suite.features.signals import Activation, Signal

NO_ROWS = "Expected at least one row, got none. Note that a generator can be read only once."

_BATCHES_IN_A_BLOCK = 8
_MAX_BLOCK_ROWS = 8192
_MAX_BLOCK_LOGITS = 2**22


class Extractor(Inspector):
    """Reads signals from a model through views of it. Get one with `Extractor.of(model)`."""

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
        """The taps of these signals, each once; none for a stream that is empty."""
        if source.example is None:
            self.check(signals)
            return []
        return list(dict.fromkeys(self.taps(*signals)))

    def block_rows(self, source: Source) -> int:
        """How many rows to handle at a time, outside the network."""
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
        with progress("Reading the model", rows) as advance:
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
        """Promise that the model is not trained inside the block, which saves checking it."""
        if self._unchanged is not None:
            yield
            return
        self._unchanged = self.fingerprint(quick=True)
        try:
            yield
        finally:
            self._unchanged = None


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
) -> Any:
    """One signal of a model for any Keras input. `layer=` is short for an `Activation`.

    >>> import keras
    >>> model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(8), keras.layers.Dense(3)])
    >>> extract(model, np.ones((5, 4))).shape
    (5, 8)
    """
    signal = signal if layer is None else Activation(layer, pool)
    return Extractor.of(model, from_logits, handles_nan).extract(x, signal, batch_size, steps)
