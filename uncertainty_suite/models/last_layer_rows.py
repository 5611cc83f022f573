"""Read labelled rows through a model, up to and through its last `Dense` layer."""

from collections.abc import Iterator
from typing import Any

import keras
import numpy as np

from uncertainty_suite.core import trees
from uncertainty_suite.core.progress import Verbosity, progress
from uncertainty_suite.data import Source
from uncertainty_suite.engine import Network
from uncertainty_suite.engine.linear_head import LinearHead
from uncertainty_suite.metrics.inputs import as_floats

_FEWEST_ROWS = 10


class LastLayerRows:
    """The rows that `LastLayerLaplace` is fitted or tuned on. The arguments are those of its `fit`.

    Attributes:
        source: The inputs, with their labels if a data set holds them.
    """

    def __init__(
        self,
        model: keras.Model,
        x: Any,
        y: Any,
        steps: int | None,
        batch_size: int | None,
        handles_nan: bool,
    ) -> None:
        self._network, self._batch_size = Network.of(model), batch_size
        self._handles_nan = handles_nan
        self.source = self._network.open(x, steps, batch_size)
        if self.source.example is None or self.source.rows is not None:
            _check_enough(self.source.rows or 0)
        self._y = None if y is None else _one_for_each_row(y, self.source.rows, steps)

    def first_labels(self) -> Any:
        """`y`, or the first labels of a data set; None if there are none."""
        return self.source.first_labels() if self._y is None else self._y

    def read(self, label: str, verbose: Verbosity) -> Iterator[tuple[np.ndarray, np.ndarray, Any]]:
        """For each batch: the last layer's inputs, its outputs before any activation, and labels.

        Args:
            label: What the progress bar says.
        """
        network, y, done = self._network, self._y, 0
        program = network.program("linear head's pass", LinearHead.of(network).reader)
        size = self._batch_size or network.batch_size(self.source)
        with progress(label, self.source.rows, verbose) as advance:
            for inputs, labels in self.source.labelled(size):
                ((found, batch),) = network.map(program, Source(inputs), size, self._handles_nan)
                if not (valid := batch.valid & trees.finite_rows(found)).all():
                    raise ValueError(
                        f"Expected finite rows, but row {done + valid.argmin()} holds or gives NaN "
                        "or infinity. Remove or repair it. If the model fills in missing values "
                        "itself, pass handles_nan=True."
                    )
                features, outputs = found
                yield features, outputs, labels if y is None else y[done : done + len(valid)]
                done += len(valid)
                advance(len(valid))
        _check_enough(done)


def _one_for_each_row(y: Any, rows: int | None, steps: int | None) -> np.ndarray:
    if rows is None:
        raise ValueError(
            "A data set may shuffle its rows, so y cannot be matched to them. Pass a data set "
            "of (x, y) batches, and leave y out."
        )
    y = as_floats("y", y)
    if len(y) < rows or (len(y) > rows and steps is None):
        raise ValueError(f"Expected a target for each of the {rows} rows, got {len(y)}.")
    return y


def _check_enough(rows: int) -> None:
    if rows < _FEWEST_ROWS:
        raise ValueError(
            f"Expected at least {_FEWEST_ROWS} rows, got {rows}. Pass all the rows that you have. "
            "Note that a generator can be read only once."
        )
