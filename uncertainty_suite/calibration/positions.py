"""Treat each pixel or token as a row, a few at a time.

The functions take the fields of a `reader.Batch`.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from uncertainty_suite.core import trees
from uncertainty_suite.core.trees import Tree
from uncertainty_suite.metrics.layout import IGNORED, nothing_counts
from uncertainty_suite.quantifiers.output import CHUNK_ELEMENTS

Compute = Callable[[Any, Any, np.ndarray | None, int], Tree]
"""From samples, points, which of their rows are valid and the first's number, to results."""

Then = Callable[[Tree, Any], Tree]
"""From results, and an index that gives the input of each of their rows, to other results."""

_MOST_VALUES = 2**22
_LEAST_WIDTH = 8
_LEAST_POSITIONS = 1000


class _Rows:
    """Outputs of shape `(inputs, [samples], *positions, units)`, with a row for each position."""

    def __init__(self, samples: Any, point: Any, valid: Any, real: Any, first_row: int) -> None:
        samples = samples if samples is None else np.moveaxis(samples, 1, -2)
        self._outputs = samples, point
        self.shape = samples.shape[:-2] if point is None else point.shape[:-1]
        self.count, self._first_row = math.prod(self.shape), first_row
        self.is_real = np.ones(self.count, bool)
        if real is not None and len(self.shape) > 1:
            self.is_real = real.reshape(-1)
        self.is_valid = np.ones(self.shape[0], bool) if valid is None else valid

    def inputs(self, rows: np.ndarray) -> np.ndarray:
        return self._first_row + rows // math.prod(self.shape[1:])

    def usable(self, rows: np.ndarray) -> np.ndarray:
        return self.is_real[rows] & self.is_valid[self.inputs(rows) - self._first_row]

    def finite(self) -> np.ndarray:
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
        return compute(samples, point, self.usable(rows), 0)


def each_position(compute: Compute, then: Then, *batch: Any) -> Tree:
    """`then(compute(rows), their inputs)`, in the shape of the maps. Padding is not valid."""
    outputs = _Rows(*batch)
    parts = outputs.parts(np.arange(outputs.count))
    found = (then(outputs.computed(compute, rows), outputs.inputs(rows)) for rows in parts)
    joined = trees.join_rows(found, outputs.count)
    return trees.map_leaves(lambda x: x.reshape(*outputs.shape, *x.shape[1:]), joined)


class PositionSample:
    """The results of a uniform sample of the positions that count, whatever the batches.

    Each position draws a key, and those with the `most` lowest are kept, in their order. Outputs
    that have no positions are all kept.
    """

    def __init__(self, most: int | None) -> None:
        self._most: float | None = most
        self._random, self._cutoff = np.random.default_rng(0), 1.0
        self._parts: list[tuple[np.ndarray, Tree]] = []
        self._count = 0

    def add(self, compute: Compute, truth: np.ndarray | None, *batch: Any) -> int | None:
        """Offer a batch. If a position that counts is not finite, return its input instead."""
        outputs = _Rows(*batch)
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
                self._thin()
        return None

    def rows(self) -> tuple[Tree, np.ndarray | None, np.ndarray]:
        """The results, labels and inputs of the sample."""
        if self._most is None or not self._count:
            raise nothing_counts()
        if self._count > self._most:
            self._thin()
        parts, self._parts = self._parts, []
        return trees.join_rows((parts.pop(0)[1] for _ in range(len(parts))), self._count)

    def _thin(self) -> None:
        most = int(self._most or 0)
        self._cutoff = np.partition(np.concatenate([keys for keys, _ in self._parts]), most)[most]
        for index, (keys, _) in enumerate(self._parts):
            self._parts[index] = trees.take_rows(self._parts[index], keys < self._cutoff)
        self._parts = [part for part in self._parts if len(part[0])]
        self._count = sum(len(keys) for keys, _ in self._parts)
