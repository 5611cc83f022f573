"""The signals of a whole data set, cached for many readers."""

import copy
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

from uncertainty_suite.core import trees
from uncertainty_suite.core.columns import columns_of, columns_to_match
from uncertainty_suite.core.display import describe
from uncertainty_suite.core.trees import Tree
from uncertainty_suite.engine.taps import Tap
from uncertainty_suite.features.block import Block
from uncertainty_suite.features.extractor import NO_ROWS, Extractor
from uncertainty_suite.features.signals import Signal
from uncertainty_suite.features.spill import Spill
from uncertainty_suite.metrics.inputs import as_labels


@dataclass
class _Cache:
    """What the copies of one `Activations` share. Each block maps taps to a few rows' arrays."""

    spill: Spill
    blocks: list[dict[Any, Any]] = field(default_factory=list)
    passes: int = 0
    closed: bool = False


class Activations:
    """What a model computes on one data set, worked out when first needed and then kept.

    Monitors take it in place of `x`, so that the network runs once for all of them. Arrays in `x`
    are not copied, so do not change them meanwhile. In a `with` block, it is closed at the end.

    >>> import keras
    >>> model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(3, "softmax")])
    >>> cached = Activations(model, np.ones((5, 4)))
    >>> cached["logits"].shape, cached["predicted"].shape, cached.passes
    ((5, 3), (5,), 1)

    Args:
        model: A Keras model. Once it is trained further, the cache refuses to be read.
        x: Any Keras input. A stream is read once, so shuffling cannot misalign its rows.
        y: Labels, if `x` holds none.
        batch_size: Rows in one pass of the model. By default it follows the model's size.
        steps: How many batches of a stream to read.
        memory_mb: Whatever is kept beyond this goes to a temporary HDF5 file.
        keep_inputs: Whether to keep a stream's inputs, for signals that are asked for later.
        from_logits, handles_nan: As for a monitor. Those that read it must agree on `handles_nan`.
    """

    def __init__(
        self,
        model: Any,
        x: Any,
        y: Any = None,
        batch_size: int | None = None,
        steps: int | None = None,
        *,
        memory_mb: float = 256,
        keep_inputs: bool = True,
        from_logits: bool | None = None,
        handles_nan: bool = False,
    ) -> None:
        self._extractor = Extractor.of(model, from_logits, handles_nan)
        self.model = self._extractor.model
        self._batch_size = batch_size
        self._source = self._extractor.open(x, steps, batch_size)
        self._is_stream = self._source.rows is None
        self._keep_inputs = keep_inputs
        self._y = None if y is None else trees.to_numpy(y)
        self._made_for = self._extractor.fingerprint(quick=True)
        self.columns = columns_to_match(columns_of(x), self._source.example)
        self._cache = _Cache(Spill(memory_mb * 2**20))

    @classmethod
    def of(cls, model: Any, x: Any, y: Any = None, **options: Any) -> "Activations":
        """Wrap the inputs of a fit, unless they are cached already.

        Args:
            model, x, y, **options: As in the constructor. A stream's inputs are not kept.

        Returns:
            A new cache; or `x` itself, with the labels `y` if there are any.
        """
        if not isinstance(x, Activations):
            return cls(model, x, y, keep_inputs=False, **options)
        if y is not None:
            x = copy.copy(x)
            x._y = trees.to_numpy(y)
        return x

    @property
    def passes(self) -> int:
        """How often the network has run over the data."""
        return self._cache.passes

    @property
    def bytes_on_disk(self) -> int:
        """How much of the cache is in the temporary file."""
        return self._cache.spill.bytes_on_disk

    @property
    def labels(self) -> Tree:
        """The labels as they were given, or None."""
        if self._y is not None or not self._is_stream:
            return self._y
        self.load()
        return trees.join_rows(b["y"] for b in self._cache.blocks) if self._has_labels() else None

    @property
    def first_labels(self) -> Any:
        """Some of the labels, or None. It costs no pass over the data."""
        return self._source.first_labels() if self._y is None else self._y

    def read_by(self, model: Any) -> "Activations":
        """The same cache as a monitor reads it, which may or may not take outputs for logits.

        Args:
            model: The model, or the monitor's `Extractor` of it.

        Returns:
            A view that shares all that is kept.

        Raises:
            ValueError: If the model or `handles_nan` is not that of the cache.
        """
        own, other = self._extractor, model if isinstance(model, Extractor) else None
        if (model if other is None else other.model) is not self.model:
            raise ValueError("These Activations belong to another model. Make them for this one.")
        if other is None or other is own:
            return self
        if other.handles_nan != own.handles_nan or (
            own.is_keras and other.network is not own.network
        ):
            raise ValueError(
                "These Activations were computed in another way than this monitor needs. Give both "
                "the same handles_nan; or pass the inputs themselves."
            )
        twin = copy.copy(self)
        twin._extractor = other
        other.open(self._source)
        return twin

    def __len__(self) -> int:
        if self._source.rows is not None:
            return self._source.rows
        self.load()
        return sum(len(block["valid"]) for block in self._cache.blocks)

    def __getitem__(self, signal: Signal) -> Any:
        self.load(signal)
        return trees.join_rows((b.blanked(signal) for b in self._labelled([signal])), len(self))

    def __repr__(self) -> str:
        rows = "a stream" if self._is_stream else f"{self._source.rows:,} rows"
        state = "closed" if self._cache.closed else f"passes={self.passes}"
        return f"<Activations of {describe(self.model)} on {rows}, {state}>"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Free the memory and the temporary file now."""
        self._cache.blocks, self._cache.closed = [], True
        self._cache.spill.close()

    def load(self, *signals: Signal) -> None:
        """Compute several signals now, in one pass. Asked for one by one, each may cost a pass.

        Args:
            *signals: As for `extract`. Those that are kept already cost nothing.

        Raises:
            ValueError: If it is closed, the model has changed, or a stream's inputs are gone.
        """
        if obstacle := self.obstacle(signals):
            raise ValueError(obstacle)
        cache, missing = self._cache, self._missing(signals)
        if self._source.example is None or (cache.blocks and not missing):
            return
        if missing:
            known = [*missing, *(cache.blocks[0] if cache.blocks else ())]
            missing += [tap for tap in self._extractor.usual_taps() if tap not in known]
        keep = self._is_stream and not cache.blocks and (self._keep_inputs or "inputs" in signals)
        added = []
        for stored in self._extractor.read(
            self._inputs(), self._source.rows, missing, self._batch_size
        ):
            kept = {key: cache.spill.put(stored[key]) for key in [*missing, *(["inputs"] * keep)]}
            added.append({"valid": stored["valid"], "y": stored["y"]} | kept)
        cache.blocks = [new | old for new, old in zip(added, cache.blocks or added, strict=True)]
        cache.passes += bool(missing)

    def obstacle(self, signals: Sequence[Signal]) -> str | None:
        """Why `load` would fail.

        Args:
            signals: Those to load.

        Returns:
            The error's message, or None if they can be loaded.
        """
        if self._cache.closed:
            return "These Activations are closed. Make new ones."
        if change := self._made_for.change_to(self._extractor.fingerprint(quick=True)):
            return f"The model's {change} since these Activations were made. Make new ones."
        gone = self._is_stream and self._cache.blocks and "inputs" not in self._cache.blocks[0]
        if gone and ("inputs" in signals or self._missing(signals)):
            return "This stream has been read and its inputs were not kept. Pass it again."
        return None

    def blocks(self, model: Any, signals: Sequence[Signal]) -> Iterator[Block]:
        """Go through the signals without holding them for all rows at once.

        Args:
            model, signals: As for `read_by` and `load`.

        Yields:
            A `Block` for each stretch of rows.
        """
        reader = self if set(signals) == {"inputs"} else self.read_by(model)
        for stored in reader._stored(signals):
            yield Block(reader._extractor, stored)

    def clean(self, model: Any, signals: Sequence[Signal]) -> list[Any]:
        """The signals for a fit, which refuses rows with NaN or infinity.

        Args:
            model, signals: As for `read_by` and `load`.

        Returns:
            Each signal, for all rows.
        """
        self.read_by(model).load(*signals)
        return trees.join_rows(self.clean_blocks(model, signals), len(self))

    def clean_blocks(self, model: Any, signals: Sequence[Signal]) -> Iterator[list[Any]]:
        """`clean`, without holding the signals for all rows at once.

        Args:
            model, signals: As for `read_by` and `load`.

        Yields:
            Each signal, for a stretch of rows.

        Raises:
            ValueError: At the end, if any row holds or gives NaN or infinity.
        """
        finite, is_clean = [], True
        reader = self.read_by(model)
        reader.load(*signals)
        for block in reader._labelled(signals):
            valid, values = block.finite(signals)
            finite.append(valid)
            if is_clean := is_clean and bool(valid.all()):
                yield values
        if not (valid := np.concatenate(finite)).all():
            raise ValueError(
                f"Expected finite training data, but {np.sum(~valid)} of {len(valid)} rows hold or "
                f"give NaN or infinity, starting with row {valid.argmin()}. Remove or repair them. "
                "If the model fills in missing values itself, pass handles_nan=True."
            )

    def _labelled(self, signals: Sequence[Signal]) -> Iterator[Block]:
        """Yield the blocks, with their labels if the signals need any. No rows are an error."""
        if self._source.example is None or self._source.rows == 0:
            raise ValueError(NO_ROWS)
        y, start = self._labels_for(signals), 0
        for stored in self._stored(signals):
            rows = slice(start, start := start + len(stored["valid"]))
            yield Block(self._extractor, stored | {"y": None if y is None else y[rows]})

    def _labels_for(self, signals: Sequence[Signal]) -> Any:
        """The labels, if the signals need them. Checked whole, so that errors give the true row."""
        if not {"labels", "classes"} & set(signals) or self._extractor.classes == 1:
            return None
        y, shape = self.labels, (len(self), self._extractor.classes)
        if y is None:
            return None
        is_wide = np.shape(y) == shape and "labels" not in signals
        return y if is_wide else as_labels(y, np.broadcast_to(0.0, shape))

    def _stored(self, signals: Sequence[Signal]) -> Iterator[dict[Any, Any]]:
        taps = self._taps(signals)
        self.load(*signals)
        inputs = self._inputs() if "inputs" in signals else None
        for block in self._cache.blocks:
            stored = {"valid": block["valid"]} | {t: self._cache.spill.get(block[t]) for t in taps}
            yield stored | {"y": None} | ({"inputs": next(inputs)[0]} if inputs else {})

    def _inputs(self) -> Iterator[tuple[Any, Any]]:
        if self._is_stream and self._cache.blocks:
            return ((self._cache.spill.get(block["inputs"]), None) for block in self._cache.blocks)
        return self._source.labelled(self._extractor.block_rows(self._source))

    def _has_labels(self) -> bool:
        return bool(self._cache.blocks) and self._cache.blocks[0]["y"] is not None

    def _taps(self, signals: Sequence[Signal]) -> list[Tap]:
        return self._extractor.wanted(self._source, signals)

    def _missing(self, signals: Sequence[Signal]) -> list[Tap]:
        kept = self._cache.blocks[0] if self._cache.blocks else {}
        return [tap for tap in self._taps(signals) if tap not in kept]
