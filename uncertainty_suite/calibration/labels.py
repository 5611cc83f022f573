"""The labels of a fit or a judgement."""

from collections.abc import Mapping

import numpy as np
from numpy.typing import ArrayLike

from uncertainty_suite.core import trees
from uncertainty_suite.core.trees import Tree
from uncertainty_suite.metrics.inputs import as_array, as_floats, as_numbers, class_numbers


class Labels:
    """The labels that are given beside the inputs, or that a stream yields as it is read.

    A stream's labels are kept while the model reads it, since a second pass could shuffle them.
    The object is false if there are no labels at all.
    """

    def __init__(self, given: ArrayLike | None) -> None:
        self._given = None if given is None else as_array("labels", given)
        if self._given is not None and self._given.dtype.kind == "f":
            self._given = as_floats("labels", self._given)
        self._first = self._given
        self._streamed: list[np.ndarray] = []
        self._taken = 0

    def __bool__(self) -> bool:
        return self._first is not None

    def some(self) -> np.ndarray:
        """Those that are known before the inputs are read: all given ones, or a stream's first."""
        if self._first is None:
            raise ValueError(
                "Expected the true classes or targets, got none. Pass them after the inputs, or "
                "pass model= and a data set of (x, y) batches with one array as y."
            )
        return as_array("labels", self._first)

    def all(self) -> np.ndarray:
        """All of them, as finite floats, once the inputs have been read."""
        streamed = np.concatenate(self._streamed) if self._streamed else None
        labels = self._either(self._given, streamed)
        is_checked = labels is self._given
        return as_numbers("labels", labels) if is_checked else as_floats("labels", labels)

    def take(self, rows: int) -> np.ndarray:
        """Those of the next `rows` inputs, which have been read. A stream's are then forgotten."""
        start, self._taken = self._taken, self._taken + rows
        parts, missing = [], rows
        while missing and self._streamed:
            batch = self._streamed.pop(0)
            parts.append(batch[:missing])
            if len(batch) > missing:
                self._streamed.insert(0, batch[missing:])
            missing -= len(parts[-1])
        given = None if self._given is None else self._given[start : self._taken]
        if given is not None and len(given) < rows:
            self.check_taken()
        return self._either(given, np.concatenate(parts) if parts else None)

    def check_taken(self) -> None:
        """Require that `take` was asked for as many as were given."""
        if self._given is not None and len(self._given) != self._taken:
            raise ValueError(
                f"Expected labels for every input, got {len(self._given)} rows of labels and "
                f"{'more' if self._taken > len(self._given) else self._taken} rows of outputs."
            )

    def note(self, x: Tree, y: Tree) -> tuple[Tree]:
        """Keep the labels `y` of a stream's batch, and return the batch without them."""
        if y is not None and not isinstance(y, Mapping | tuple):
            self._streamed.append(np.atleast_1d(trees.to_numpy(y)))
            self._first = self._streamed[0] if self._first is None else self._first
        return (x,)

    def _either(self, given: np.ndarray | None, streamed: np.ndarray | None) -> np.ndarray:
        """The given labels if there are any, which must then agree with the stream's."""
        if given is None:
            return self.some() if streamed is None else streamed
        if streamed is not None and streamed.dtype.kind in "biuf":
            first, second = (np.squeeze(class_numbers(each)) for each in (given, streamed))
            if first.shape == second.shape and not np.allclose(first, second):
                raise ValueError(
                    "The labels differ from those inside the data set, which may shuffle on each "
                    "pass. Leave the labels out, and its own are used."
                )
        return given
