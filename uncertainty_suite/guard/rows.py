"""The labelled rows of a calibration, and how they are divided."""

import bisect
from collections.abc import Callable
from typing import Any

import numpy as np

from uncertainty_suite.calibration.error_bounds import least_inputs_for_error
from uncertainty_suite.calibration.labels import Labels
from uncertainty_suite.calibration.ranks import least_inputs, share_rank
from uncertainty_suite.core import trees
from uncertainty_suite.data import Source
from uncertainty_suite.guard.state import GuardState

_LEAST_FOR_FITS = 10


class LabelledRows:
    """Inputs that can be read again, and in parts. A stream is read once, and kept in memory.

    Attributes:
        y: The labels that were given, or else those in the stream.
    """

    def __init__(self, source: Source, y: Any) -> None:
        if source.example is None or source.rows == 0:
            raise ValueError("Expected at least one row, got none. A generator is read only once.")
        labels = Labels(y)
        self._batches = [labels.note(*pair)[0] for pair in source.labelled(None)]
        self._ends = np.cumsum([*map(trees.count_rows, self._batches)])
        self.y = labels.take(len(self))
        labels.check_taken()

    def __len__(self) -> int:
        return int(self._ends[-1])

    def finite(self) -> np.ndarray:
        """Which inputs are free of NaN and infinity."""
        return np.concatenate([*map(trees.finite_rows, self._batches)])

    def inputs(self, chosen: np.ndarray | None = None) -> Any:
        """The inputs of all rows, or of those that are True in `chosen`, to be read once."""
        parts = self._batches
        if chosen is not None:
            pairs = zip(parts, np.split(chosen, self._ends[:-1]), strict=True)
            parts = [trees.take_rows(part, own) for part, own in pairs if own.any()]
        return parts[0] if len(parts) == 1 else ((part,) for part in parts)


def rows_for_fits(total: int, one_in: int | None) -> int:
    """How many of `total` rows go to the fits: `1 / one_in` of them, or none for None."""
    return 0 if one_in is None else max(total // one_in, _LEAST_FOR_FITS)


def check_enough(total: int, one_in: int | None, guard: GuardState) -> None:
    """Refuse fewer valid rows than the guard's promises need, and say how many that is."""
    rate = 0 if guard.monitor is None else guard.false_alarm_rate
    needs: dict[str, Callable[[int], bool]] = {"alpha": lambda n: n >= least_inputs(guard.alpha)}
    if rate:
        needs["false_alarm_rate"] = lambda n: n >= least_inputs(rate)
    if guard.max_error is not None:
        least = least_inputs_for_error(guard.max_error, 1 - guard.confidence)
        needs["max_error"] = lambda n: share_rank(max(n, 0), 1 - rate) - 1 >= least

    def fewest(name: str) -> int:
        """The least total that leaves enough rows for the thresholds of this promise."""
        return bisect.bisect(
            range(2**48), False, key=lambda n: needs[name](n - rows_for_fits(n, one_in))
        )

    if total < fewest(name := max(needs, key=fewest)):
        raise ValueError(
            f"{name}={getattr(guard, name):g} needs at least {fewest(name)} valid calibration "
            f"rows, got {total}. Add rows that the model was not trained on, or raise {name}."
        )
