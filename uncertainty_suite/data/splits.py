"""One part of a data set, in memory, and seeded ways to divide it."""

import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from uncertainty_suite.core import trees
from uncertainty_suite.core.trees import Tree
from uncertainty_suite.data.source import Source

_BATCH_ROWS = 256


class Split:
    """Inputs `x` with their labels `y`, which may be None. Its length is the number of inputs.

    It yields batches `(x, y)`, as a data loader does, so monitors take it in place of `x`.
    """

    def __init__(self, x: Tree, y: Any = None) -> None:
        self.x = x
        self.y = None if y is None else _as_labels(y)
        if self.y is not None and len(self.y) != len(self):
            raise ValueError(f"Expected a label for each of {len(self)} inputs, got {len(self.y)}.")

    @classmethod
    def read(cls, data: Any) -> "Split":
        """Read a pair `(x, y)`, or any Keras input together with the labels that it yields."""
        if isinstance(data, Split):
            return data
        x, y = data if isinstance(data, tuple) and len(data) == 2 else (data, None)
        source = Source(x)
        batches = list(source.labelled(source.rows or _BATCH_ROWS))
        if not batches:
            raise ValueError("Expected inputs, got an empty stream. A generator is read only once.")
        x, labels = batches[0] if len(batches) == 1 else trees.join_rows(batches)
        return cls(x, labels if y is None else y)

    def __len__(self) -> int:
        return trees.count_rows(self.x)

    def __repr__(self) -> str:
        return f"Split({len(self)} {'unlabelled' if self.y is None else 'labelled'} inputs)"

    def __iter__(self) -> Iterator[tuple[Tree, Any]]:
        for rows in trees.row_slices(len(self), _BATCH_ROWS):
            yield trees.take_rows((self.x, self.y), rows)

    def take(self, rows: np.ndarray) -> "Split":
        """The rows at these indices, or where this mask is true."""
        return Split(trees.take_rows(self.x, rows), None if self.y is None else self.y[rows])

    def has_inputs_of(self, other: "Split") -> bool:
        """Whether the two hold the same inputs, in the same order."""
        return all(
            np.array_equal(own[rows], theirs[rows], own.dtype.kind == theirs.dtype.kind == "f")
            for rows in (slice(1), slice(None))  # the first row usually settles it
            for own, theirs in zip(trees.leaves(self.x), trees.leaves(other.x), strict=False)
        )

    def divide(self, share: float, seed: Any) -> tuple["Split", "Split"]:
        """Draw `share` of the rows, and that share of each class. Return them and the others."""
        order = np.random.default_rng(seed).permutation(len(self))
        if self.y is not None and self.y.ndim == 1:
            order = order[np.argsort(self.y[order], kind="stable")]
        drawn = np.zeros(len(self), bool)
        drawn[order] = np.diff(np.floor(np.arange(len(self) + 1) * share + 0.5)) > 0
        return self.take(drawn), self.take(~drawn)


def seed_for(seed: int, *names: str) -> list[int]:
    """A seed of its own for each purpose, so that no result depends on the order of calls."""
    return [seed, *(zlib.crc32(name.encode()) for name in names)]


def _as_labels(y: Any) -> np.ndarray:
    """Class numbers from a column or one-hot rows. Other targets stay as they are."""
    labels = trees.to_numpy(y)
    if labels.ndim == 2 and labels.shape[1] == 1:
        labels = labels[:, 0]
    if labels.dtype.kind not in "biuf":
        return labels
    if labels.ndim == 2 and np.isin(labels, (0, 1)).all() and (labels.sum(axis=1) == 1).all():
        return labels.argmax(axis=1)
    whole = np.isfinite(labels).all() and (labels == labels // 1).all()
    return labels.astype("int64") if whole else labels
