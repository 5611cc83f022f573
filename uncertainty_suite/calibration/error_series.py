"""The recent errors of one forecast, and the intervals that still wait for their targets."""

import bisect
import datetime
from collections import OrderedDict, deque
from collections.abc import Iterable
from typing import Any

import numpy as np

from uncertainty_suite.calibration.ranks import share_rank
from uncertainty_suite.core import trees

MOST_PENDING = 10_000
"""How many steps of each horizon may wait for their targets. Older ones are forgotten."""

Key = int | float | str
"""The name of a step or a horizon."""

Issued = tuple[float, int]
"""The reach of an interval, and how many targets its series had seen when it was issued."""


class ErrorSeries:
    """What `AdaptiveConformal` knows of one horizon of one output.

    An interval's *reach* is how far it extends on each side of the prediction.

    Attributes:
        errors: The recent absolute errors, the oldest first.
        level: The miss rate that the next interval aims at. It falls below 0 after many misses,
            which the next intervals then make up for.
        targets_seen: How many targets it has been given since the fit.
        pending: The intervals that wait for their targets, by step.
    """

    def __init__(
        self,
        errors: Iterable[float],
        level: float,
        targets_seen: int = 0,
        pending: Iterable[Any] = (),
    ) -> None:
        self.errors = deque(map(float, errors))
        self.level, self.targets_seen = level, targets_seen
        self.pending = OrderedDict((step, (reach, then)) for step, reach, then in pending)
        self._ordered = sorted(self.errors)

    def reach(self, alpha: float) -> float:
        """The conformal quantile of the errors at `level`.

        Where that would be infinite, the reach grows from the largest error to twice that.
        """
        count = len(self._ordered)
        if (rank := share_rank(count, 1 - self.level)) <= count:
            return self._ordered[rank - 1]
        return self._ordered[-1] * min(1 + (1 / (count + 1) - self.level) / (5 * alpha), 2)

    def remember(self, step: Key, reach: float) -> None:
        """Keep an interval until its target arrives."""
        self.pending[step] = reach, self.targets_seen
        self.pending.move_to_end(step)
        if len(self.pending) > MOST_PENDING:
            self.pending.popitem(last=False)

    def issued(self, steps: list[Key] | None, rows: int, alpha: float) -> list[Issued]:
        """The intervals of these steps; without steps, the current interval for each row."""
        if steps is None:
            return [(self.reach(alpha), self.targets_seen)] * rows
        for step in steps:
            if step not in self.pending:
                raise ValueError(
                    f"No interval waits for a target under step={step!r}. Pass the same step and "
                    f"horizon to predict first. Each is used once, and the last {MOST_PENDING:,} "
                    "are kept."
                )
        return [self.pending[step] for step in steps]

    def learn(
        self, errors: list[float], issued: list[Issued], alpha: float, gamma: float, window: int
    ) -> None:
        """Move the level by whether each interval held its target, and keep the new errors."""
        # Without a cap, a long calm spell would allow as long a run of misses after it.
        highest_level = min(3 * alpha, (1 + alpha) / 2)
        seen_after = self.targets_seen + len(errors)
        for error, (reach, seen_then) in zip(errors, issued, strict=True):
            rate = min(gamma, 0.5 / (seen_after - seen_then))  # late targets make it overshoot
            self.level = min(self.level + rate * (alpha - (error > reach)), highest_level)
            self.errors.append(error)
            bisect.insort(self._ordered, error)
            if len(self.errors) > window:
                del self._ordered[bisect.bisect_left(self._ordered, self.errors.popleft())]
        self.targets_seen = seen_after

    def arguments(self) -> list[Any]:
        """The constructor's arguments for a copy, in a form that a file can hold."""
        pending = [[step, *issued] for step, issued in self.pending.items()]
        return [np.array(self.errors), self.level, self.targets_seen, pending]


def as_key(value: Any) -> Any:
    """A step or horizon in a form that a file can hold. Equal times of any type give one key."""
    if getattr(value, "shape", None) == ():
        value = trees.to_numpy(value)[()]
    if isinstance(value, datetime.date | np.datetime64 | datetime.timedelta | np.timedelta64):
        import pandas as pd

        if isinstance(value, datetime.timedelta | np.timedelta64):
            return str(pd.Timedelta(value))
        time = pd.Timestamp(value)
        return str(time.tz_convert(None) if time.tz else time)  # NumPy's times are in UTC
    if isinstance(value, np.number | np.str_):
        value = value.item()
    return value if value is None or isinstance(value, int | float | str) else str(value)


def as_keys(step: Any, rows: int) -> list[Key] | None:
    """A key for each row, from one step for all or one for each. None stays None."""
    if step is None:
        return None
    if isinstance(step, int | str) or np.ndim(step) == 0:
        return [as_key(step)] * rows
    if len(step) != rows:
        raise ValueError(f"Expected one step, or one for each of {rows} rows, got {len(step)}.")
    return [*map(as_key, step)]
