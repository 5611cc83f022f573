"""Inputs and their labels, which are given beside them or lie inside a stream of batches."""

import itertools
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from uncertainty_suite.metrics.inputs import as_numbers
from uncertainty_suite.support import streams
from uncertainty_suite.support.trees import to_numpy


class Labelled:
    """Notes a stream's labels while `x` is read, since a second pass may come in another order.

    Attributes:
        x: What to read in place of the given `x`, once.
    """

    def __init__(self, x: Any, labels: ArrayLike | None) -> None:
        self._given = None if labels is None else as_numbers("labels", labels)
        self._seen: list[np.ndarray] = []
        self.x = x
        if streams.is_stream(x):
            if streams.is_endless(x):
                raise ValueError(
                    "This data set never ends. Pass a finite part, such as data.take(steps)."
                )
            elements = map(self._note, x)
            self.x = itertools.chain(list(itertools.islice(elements, 1)), elements)

    @property
    def has_labels(self) -> bool:
        """Whether there are any, which is known before `x` is read."""
        return self._given is not None or bool(self._seen)

    def some_labels(self) -> np.ndarray:
        """Those that are known before `x` is read."""
        if not self.has_labels:
            raise ValueError(
                "Expected the true classes or targets, got none. Pass them after the inputs, or "
                "pass model= and a data set of (x, y) batches with one array as y."
            )
        return as_numbers("labels", self._seen[0]) if self._given is None else self._given

    def labels(self, rows: int) -> np.ndarray:
        """All of them, once `x` has been read and has given so many rows."""
        if not self._seen:
            return self.some_labels()
        inside = np.concatenate(self._seen)
        if len(inside) != rows == len(self._seen):  # a stream of single rows
            inside = np.stack(self._seen)
        if self._given is None:
            return as_numbers("labels", inside)
        if _contradict(self._given, inside):
            raise ValueError(
                "The labels differ from those inside the data set, which may shuffle on each "
                "pass. Leave the labels out, and its own are used."
            )
        return self._given

    def _note(self, element: Any) -> tuple[Any, ...]:
        parts = tuple(element) if isinstance(element, list | tuple) else (element,)
        y = parts[1] if len(parts) > 1 else None
        if y is not None and not isinstance(y, Mapping | tuple):
            self._seen.append(np.array(to_numpy(y), ndmin=1))  # its buffer may be filled again
        return parts


def _contradict(given: np.ndarray, inside: np.ndarray) -> bool:
    first, second = sorted(map(np.squeeze, (given, inside)), key=np.ndim)
    if (first.ndim, second.ndim) == (1, 2) and np.isin(second, (0, 1)).all():
        second = second.argmax(axis=1)  # one-hot rows beside class indices
    comparable = first.shape == second.shape and inside.dtype.kind in "biuf"
    return comparable and not np.allclose(first, second)
