"""The signals of a whole data set, cached for many readers."""

import copy
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

from uncertainty_suite.core import trees
from uncertainty_suite.core.fitted import columns_of
from uncertainty_suite.engine.taps import Tap
from uncertainty_suite.features.block import Block
from uncertainty_suite.features.extractor import NO_ROWS, Extractor
from uncertainty_suite.features.signals import Signal
from uncertainty_suite.features.spill import Spill
from uncertainty_suite.metrics.inputs import as_labels


@dataclass
class _Cache:
    spill: Spill
    blocks: list[dict[Any, Any]] = field(default_factory=list)
    passes: int = 0
    closed: bool = False


class Activations:
    """What a model computes on one data set, worked out when first needed and then kept.

    Monitors take it in place of `x`, so the network runs once for all of them.
    `activations["logits"]` gives a signal for all rows. Arrays are not copied: do not change them.

    Args:
        x: Any Keras input. A stream is read once, so shuffling cannot misalign its rows.
        y: Labels, if `x` holds none.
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
        self.columns = columns_of(x)
        self._cache = _Cache(Spill(memory_mb * 2**20))

    @classmethod
    def of(cls, model: Any, x: Any, y: Any = None, **options: Any) -> "Activations":
        """`x` itself if it is cached already; else a cache that keeps no stream's inputs."""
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
        """How much of the cache has spilled."""
        return self._cache.spill.bytes_on_disk

    @property
    def labels(self) -> Any:
        """The labels as they were given, or None."""
        if self._y is not None or not self._is_stream:
            return self._y
        self.load()
        return trees.join_rows(b["y"] for b in self._cache.blocks) if self._has_labels() else None

    @property
    def first_labels(self) -> Any:
        """Some of the labels, or None, from no pass over the data."""
        return self._source.first_labels() if self._y is None else self._y

    def read_by(self, model: Any) -> "Activations":
        """The same cache, as a model or its `Extractor` reads it. That says what the logits are."""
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

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Free the memory and the temporary file now."""
        self._cache.blocks, self._cache.closed = [], True
        self._cache.spill.close()

    def load(self, *signals: Signal) -> None:
        """Run the network once for all those signals that are not kept yet."""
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
        """Why these signals cannot be had; None if they can."""
        if self._cache.closed:
            return "These Activations are closed. Make new ones."
        if change := self._made_for.change_to(self._extractor.fingerprint(quick=True)):
            return f"The model's {change} since these Activations were made. Make new ones."
        gone = self._is_stream and self._cache.blocks and "inputs" not in self._cache.blocks[0]
        if gone and ("inputs" in signals or self._missing(signals)):
            return "This stream has been read and its inputs were not kept. Pass it again."
        return None

    def blocks(self, model: Any, signals: Sequence[Signal]) -> Iterator[Block]:
        """Yield the signals of `model` for a bounded number of rows at a time."""
        reader = self if set(signals) == {"inputs"} else self.read_by(model)
        for stored in reader._stored(signals):
            yield Block(reader._extractor, stored)

    def clean(self, model: Any, signals: Sequence[Signal]) -> list[Any]:
        """The signals of `model` for all rows, none of which may hold NaN or infinity."""
        self.read_by(model).load(*signals)
        return trees.join_rows(self.clean_blocks(model, signals), len(self))

    def clean_blocks(self, model: Any, signals: Sequence[Signal]) -> Iterator[list[Any]]:
        """Yield the same for a bounded number of rows at a time."""
        marks, is_clean = [], True
        reader = self.read_by(model)
        reader.load(*signals)
        for block in reader._labelled(signals):
            valid, values = block.finite(signals)
            marks.append(valid)
            if is_clean := is_clean and bool(valid.all()):
                yield values
        if not (valid := np.concatenate(marks)).all():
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
        """Checked all at once, so that an error counts rows from the first."""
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
