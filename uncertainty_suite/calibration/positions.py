"""Treat each pixel or token of a classifier's outputs as a row, a few rows at a time."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from uncertainty_suite.core import trees
from uncertainty_suite.core.trees import Tree
from uncertainty_suite.metrics.layout import IGNORED, nothing_counts
from uncertainty_suite.quantifiers.output import CHUNK_ELEMENTS

_MOST_VALUES = 2**22  # in a sample of the default size
_LEAST_WIDTH = 8  # a narrower row still takes about this much memory, with its key and label
_LEAST_POSITIONS = 1000


class Batch(NamedTuple):
    """A classifier's raw outputs for some inputs.

    Attributes:
        samples: Of shape `(inputs, samples, ...)`, or None.
        point: The plain prediction, `(inputs, ...)`, or None.
        valid: False for the inputs that held NaN or infinity. None if that is not known.
        real: False for the positions that are padding. None if there is no padding.
        first_row: The number of the first of these inputs, among all.
    """

    samples: Any
    point: Any
    valid: np.ndarray | None = None
    real: np.ndarray | None = None
    first_row: int = 0

    @property
    def example(self) -> np.ndarray:
        """One output for each input."""
        return self.samples[:, 0] if self.point is None else self.point


Compute = Callable[[Batch], Tree]
"""Gives results for a batch in which each row is one decision."""

Then = Callable[[Tree, Any], Tree]
"""Turns results into others. Its second argument is an index: the input of each of their rows."""


class _Rows:
    """Outputs of shape `(inputs, [samples], *positions, units)`, with a row for each position."""

    def __init__(self, batch: Batch) -> None:
        samples, point, valid, real, first_row = batch
        if samples is not None:
            samples = np.moveaxis(samples, 1, -2)
        self._outputs = samples, point
        self.shape = samples.shape[:-2] if point is None else point.shape[:-1]
        self.count, self._first_row = math.prod(self.shape), first_row
        self.is_real = np.ones(self.count, bool)
        if real is not None and len(self.shape) > 1:
            self.is_real = real.reshape(-1)
        self.is_valid = np.ones(self.shape[0], bool) if valid is None else valid

    def inputs(self, rows: np.ndarray) -> np.ndarray:
        """The number of the input that each of these rows belongs to."""
        return self._first_row + rows // math.prod(self.shape[1:])

    def usable(self, rows: np.ndarray) -> np.ndarray:
        """Which of these rows are no padding, and belong to a valid input."""
        return self.is_real[rows] & self.is_valid[self.inputs(rows) - self._first_row]

    def finite(self) -> np.ndarray:
        """Which rows have only finite outputs."""
        axes = len(self.shape)
        each = [
            np.isfinite(x).all(axis=tuple(range(axes, x.ndim))) for x in trees.leaves(self._outputs)
        ]
        return np.logical_and.reduce(each).reshape(-1)

    def parts(self, rows: np.ndarray) -> list[np.ndarray]:
        """`rows`, in parts of a bounded number of values."""
        width = sum(x.size for x in trees.leaves(self._outputs)) // self.count
        return [rows[part] for part in trees.row_slices(len(rows), max(1, CHUNK_ELEMENTS // width))]

    def computed(self, compute: Compute, rows: np.ndarray) -> Tree:
        samples, point = trees.take_rows(self._outputs, np.unravel_index(rows, self.shape))
        return compute(Batch(samples, point, self.usable(rows)))


def each_position(compute: Compute, then: Then, batch: Batch) -> Tree:
    """Apply `compute` and `then` to all positions, and give the results the shape of the maps.

    Padding is passed to `compute` as rows that are not valid.
    """
    outputs = _Rows(batch)
    parts = outputs.parts(np.arange(outputs.count))
    found = (then(outputs.computed(compute, rows), outputs.inputs(rows)) for rows in parts)
    joined = trees.join_rows(found, outputs.count)
    return trees.map_leaves(lambda x: x.reshape(*outputs.shape, *x.shape[1:]), joined)


class PositionSample:
    """Keeps the results of a uniform random sample of the labelled positions, as batches come.

    Each position draws a random key, and the `most` with the lowest keys are kept, in their order.
    So the sample does not depend on the size of the batches. If the outputs have no positions,
    every input is kept.
    """

    def __init__(self, most: int | None) -> None:
        self._most: float | None = most
        self._random, self._cutoff = np.random.default_rng(0), 1.0
        self._parts: list[tuple[np.ndarray, Tree]] = []
        self._count = 0

    def add(self, compute: Compute, truth: np.ndarray | None, batch: Batch) -> int | None:
        """Sample from a batch and return None; or, if a labelled position has NaN, its input."""
        outputs = _Rows(batch)
        counts = outputs.is_real
        if truth is not None:
            truth = truth.reshape(outputs.count, *truth.shape[len(outputs.shape) :])
            counts = (truth != IGNORED).reshape(outputs.count, -1).any(axis=1)
        rows = np.flatnonzero(counts)
        if len(unknown := rows[~(outputs.finite()[rows] & outputs.usable(rows))]):
            return int(outputs.inputs(unknown[0]))
        if len(outputs.shape) == 1:
            self._most = math.inf
        keys = np.ones(outputs.count)
        keys[rows] = self._random.random(len(rows))
        for part in outputs.parts(np.flatnonzero(keys < self._cutoff)):
            found = outputs.computed(compute, part)
            if self._most is None:
                width = max(_LEAST_WIDTH, *(x[0].size for x in trees.leaves(found)))
                self._most = max(_MOST_VALUES // width, _LEAST_POSITIONS)
            labels = None if truth is None else truth[part]
            self._parts.append((keys[part], (found, labels, outputs.inputs(part))))
            self._count += len(part)
            if self._count > 1.25 * self._most:
                self._keep_lowest_keys()
        return None

    def rows(self) -> tuple[Tree, np.ndarray | None, np.ndarray]:
        """The results, labels and inputs of the sample."""
        if self._most is None or not self._count:
            raise nothing_counts()
        if self._count > self._most:
            self._keep_lowest_keys()
        parts, self._parts = self._parts, []
        return trees.join_rows((parts.pop(0)[1] for _ in range(len(parts))), self._count)

    def _keep_lowest_keys(self) -> None:
        most = int(self._most or 0)
        self._cutoff = np.partition(np.concatenate([keys for keys, _ in self._parts]), most)[most]
        for index, (keys, _) in enumerate(self._parts):
            self._parts[index] = trees.take_rows(self._parts[index], keys < self._cutoff)
        self._parts = [part for part in self._parts if len(part[0])]
        self._count = sum(len(keys) for keys, _ in self._parts)
