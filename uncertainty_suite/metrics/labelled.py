"""Inputs and their labels, which are given beside them or lie inside a stream of batches."""

import itertools
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from uncertainty_suite.core import streams
from uncertainty_suite.core.trees import Tree, to_numpy
from uncertainty_suite.metrics.inputs import as_floats
from uncertainty_suite.metrics.reader import OutputReader


class Labelled:
    """Notes a stream's labels while `x` is read, since a second pass may come in another order.

    Attributes:
        x: What to read in place of the given `x`, once.
    """

    def __init__(self, x: Any, labels: ArrayLike | None, reader: OutputReader) -> None:
        self._given = None if labels is None else as_floats("labels", labels)
        self._seen: list[np.ndarray] = []
        self.x = x
        if streams.is_stream(x):
            if streams.is_endless(x):
                raise ValueError(
                    "This data set never ends. Pass a finite part, such as data.take(steps)."
                )
            elements = itertools.starmap(self._note, reader.open(x).labelled(None))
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
        return as_floats("labels", self._seen[0]) if self._given is None else self._given

    def labels(self) -> np.ndarray:
        """All of them, once `x` has been read."""
        if not self._seen:
            return self.some_labels()
        inside = np.concatenate(self._seen)
        if self._given is None:
            return as_floats("labels", inside)
        if _contradict(self._given, inside):
            raise ValueError(
                "The labels differ from those inside the data set, which may shuffle on each "
                "pass. Leave the labels out, and its own are used."
            )
        return self._given

    def _note(self, x: Tree, y: Tree) -> tuple[Tree]:
        if y is not None and not isinstance(y, Mapping | tuple):
            self._seen.append(np.atleast_1d(to_numpy(y)))
        return (x,)


def _contradict(given: np.ndarray, inside: np.ndarray) -> bool:
    first, second = sorted(map(np.squeeze, (given, inside)), key=np.ndim)
    if (first.ndim, second.ndim) == (1, 2) and np.isin(second, (0, 1)).all():
        second = second.argmax(axis=1)  # one-hot rows beside class indices
    comparable = first.shape == second.shape and inside.dtype.kind in "biuf"
    return comparable and not np.allclose(first, second)
