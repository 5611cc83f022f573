"""Intervals for forecasts, which keep their coverage while the errors drift.

Adaptive conformal inference (Gibbs and Candès, 2021), with intervals that stay finite.
"""

import bisect
import datetime
import math
import threading
from collections import OrderedDict, deque
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from uncertainty_suite.calibration.ranks import covering_rank, least_inputs, share_rank
from uncertainty_suite.calibration.spreads import FOR_HEADS
from uncertainty_suite.core import trees
from uncertainty_suite.core.checks import check_count, check_fraction, check_number
from uncertainty_suite.core.fitted import Fitted
from uncertainty_suite.metrics.inputs import as_floats, as_numbers, as_spread, check_rows
from uncertainty_suite.quantifiers.distributions import Bounds

MOST_PENDING = 10_000
"""How many steps of each horizon may wait for their targets. Older ones are forgotten."""

Key = int | float | str


class _Series:
    """The state for one horizon of one output.

    Attributes:
        level: The miss rate that the next interval aims at. Below 0, misses are owed.
        labels: How many targets it has been given since the fit.
        pending: For each step, the reach that was issued, and `labels` at that time.
    """

    def __init__(
        self, errors: Iterable[float], level: float, labels: int = 0, pending: Iterable[Any] = ()
    ) -> None:
        self.errors = deque(map(float, errors))
        self.level, self.labels = level, labels
        self.pending = OrderedDict((step, (reach, then)) for step, reach, then in pending)
        self._ordered = sorted(self.errors)

    def reach(self, alpha: float) -> float:
        """The conformal quantile at `level`; where that is infinite, up to twice the maximum."""
        count = len(self._ordered)
        if (rank := share_rank(count, 1 - self.level)) <= count:
            return self._ordered[rank - 1]
        return self._ordered[-1] * min(1 + (1 / (count + 1) - self.level) / (5 * alpha), 2)

    def remember(self, step: Key, reach: float) -> None:
        self.pending[step] = reach, self.labels
        self.pending.move_to_end(step)
        if len(self.pending) > MOST_PENDING:
            self.pending.popitem(last=False)

    def add(self, error: float, window: int) -> None:
        self.errors.append(error)
        bisect.insort(self._ordered, error)
        if len(self.errors) > window:
            del self._ordered[bisect.bisect_left(self._ordered, self.errors.popleft())]
        self.labels += 1

    def arguments(self) -> list[Any]:
        """Those that make a copy of it, in a form that a file can hold."""
        pending = [[step, *issued] for step, issued in self.pending.items()]
        return [np.array(self.errors), self.level, self.labels, pending]


@dataclass(eq=False, repr=False)
class AdaptiveConformal(Fitted):
    """Intervals around forecasts that miss a share `alpha` of the targets in the long run.

    An interval reaches to a quantile of the recent errors. Each miss raises that quantile's level
    and each hit lowers it, so the data need not be exchangeable. It promises nothing for one step.
    Threads may share it, and `save` keeps the steps that still wait for their targets.

    A prediction is an array or a number. Given as `(mean, std)` or as `Bounds`, in `fit` and ever
    after, its interval also follows that spread.

    >>> online = AdaptiveConformal(0.25).fit([0, 0, 0], [1, -2, 3])
    >>> lower, upper = online.predict(10.0, step=7)
    >>> round(float(lower), 6), round(float(upper), 6)
    (7.0, 13.0)
    >>> bool(online.update(10.0, 14.0, step=7).predict(10.0).upper > 14)
    True

    Attributes:
        alpha: The share of intervals that may miss the target.
        gamma: How far each target moves the level; by default `alpha / 10`. For a target that is
            k targets late it is at most `1 / (2 k)`, since more would swing.
        window: How many recent errors count; by default `20 / alpha`.
    """

    alpha: float = 0.1
    gamma: float | None = None
    window: int | None = None

    kind = "calibrator"
    fit_call = "fit with past forecasts and their targets"

    def __post_init__(self) -> None:
        check_fraction("alpha", self.alpha)
        if self.gamma is not None:
            check_number("gamma", self.gamma, 0, 1)
        if self.window is not None:
            check_count("window", self.window, least_inputs(self.alpha))
        self._lock = threading.RLock()
        self._series: dict[Key | None, list[_Series]] = {}

    @property
    def is_fitted(self) -> bool:
        return bool(self._series)

    def fit(self, predictions: Any, targets: ArrayLike, *, horizon: Key | None = None) -> Self:
        """Start from forecasts of rows that the model was not trained on, the oldest first.

        Args:
            predictions: Of shape `(steps,)`; or `(steps, horizons, ...)`, whose columns become the
                horizons 1, 2 and so on.
            targets: In the same shape.
            horizon: Fit only the horizon of this name, and keep the others.

        Raises:
            ValueError: If there are fewer than `1 / alpha − 1` steps, or one has NaN.
        """
        centre, scale = _centre_and_scale(predictions)
        with self._lock, self.fitting():
            if horizon is None or not self.is_fitted:
                self._series, self.start_, self.horizons_ = {}, None, 0
                self.floor_ = None if scale is None else _least_positive(scale)
            errors = self._errors(centre, scale, targets)
            covering_rank(len(errors), self.alpha)
            errors = errors[-self._window :].reshape(-1, *np.squeeze(errors[0]).shape)
            if horizon is not None or errors.ndim == 1:
                parts = {_key(horizon): errors}
                self.start_ = errors if horizon is None else self.start_
            else:
                parts = dict(enumerate(errors.swapaxes(0, 1), start=1))
                self.horizons_ = len(parts)
            self._series = self._series | {key: self._new(part) for key, part in parts.items()}
        return self

    def predict(self, prediction: Any, *, step: Any = None, horizon: Key | None = None) -> Bounds:
        """Return the lower and upper bounds, each in the shape of the prediction.

        They are finite, but for a prediction that is not: it gets −∞ and +∞.

        Args:
            prediction: For one step, or for several on a first axis.
            step: A number, time or name by which `update` finds this interval again, if its target
                will arrive after other targets. Several steps have one each, or share one.
            horizon: Each has a state of its own. After a fit on one column, any name will do, and
                starts from that fit. After a fit on several, None stands for all of them.
        """
        centre, scale = _centre_and_scale(prediction)
        with self._lock:
            series = self._find(horizon)
            shape, spread = _as_table(centre.shape, len(series)), self._floored(scale)
            steps, reaches = _keys(step, shape[0]), [each.reach(self.alpha) for each in series]
            for each, issued in zip(series, reaches, strict=True):
                for key in steps or ():
                    each.remember(key, issued)
        reach = np.broadcast_to(reaches, shape).reshape(centre.shape)
        with np.errstate(invalid="ignore"):
            reach = reach * spread * (1 + 1e-12)  # rounding must not shut out a tie
            known = np.isfinite(centre + reach)
        centre, reach = np.where(known, centre, 0), np.where(known, reach, np.inf)
        return Bounds(centre - reach, centre + reach)

    def update(
        self, prediction: Any, target: ArrayLike, *, step: Any = None, horizon: Key | None = None
    ) -> Self:
        """Learn whether the interval for this prediction held its target.

        Args:
            prediction, step, horizon: As they were given to `predict`. Without a `step`, the
                interval is the one that `predict` would give now.
            target: In the shape of the prediction.

        Raises:
            ValueError: If a value is NaN, or no interval waits under this step. Nothing changes.
        """
        centre, scale = _centre_and_scale(prediction)
        with self._lock:
            series = self._find(horizon)
            shape = _as_table(centre.shape, len(series))
            columns = self._errors(centre, scale, target).reshape(shape).T.tolist()
            steps = _keys(step, shape[0])
            issued = [self._issued(each, steps, shape[0]) for each in series]
            for each, errors, intervals in zip(series, columns, issued, strict=True):
                self._learn(each, errors, intervals)
                for key in steps or ():
                    each.pending.pop(key, None)
        return self

    def __getstate__(self) -> dict[str, Any]:
        with self._lock:
            own = {name: value for name, value in vars(self).items() if name != "_lock"}
            return own | {"_series": self._learned_to_save()["series"]}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._lock = threading.RLock()
        self._restore(state | {"series": state["_series"]})

    @property
    def _window(self) -> int:
        return self.window or math.ceil(20 / self.alpha)

    def _new(self, errors: np.ndarray) -> list[_Series]:
        return [_Series(column, self.alpha) for column in errors.reshape(len(errors), -1).T]

    def _find(self, horizon: Key | None) -> list[_Series]:
        self.check_fitted()
        key = _key(horizon)
        if key is None and self.horizons_:
            return [each for at in range(self.horizons_) for each in self._series[at + 1]]
        if key not in self._series:
            if self.start_ is None:
                raise ValueError(
                    f"Expected one of the horizons {list(self._series)}, got horizon={horizon!r}. "
                    "The columns of a fit count from 1. Add another by fit(..., horizon=)."
                )
            self._series[key] = self._new(self.start_)
        return self._series[key]

    def _floored(self, scale: np.ndarray | None) -> Any:
        """The spreads, of which none is 0; or 1 for predictions without any."""
        if (scale is None) != (self.floor_ is None):
            raise TypeError(
                f"This was fitted on predictions {'with' if scale is None else 'without'} a spread."
                " Pass a tuple (mean, std) or Bounds to every method, or to none."
            )
        return 1.0 if scale is None else np.where(scale == 0, self.floor_ or 0.0, scale)

    def _errors(self, centre: np.ndarray, scale: Any, targets: ArrayLike) -> np.ndarray:
        centre = as_floats("predictions", np.atleast_1d(centre))
        truth = as_floats("targets", np.atleast_1d(trees.to_numpy(targets)))
        if np.squeeze(truth).shape != np.squeeze(centre).shape:
            check_rows(targets=truth, predictions=centre)
            raise ValueError(
                f"targets must have shape {centre.shape}, like the predictions, got {truth.shape}. "
                + FOR_HEADS * (centre.size > truth.size)
            )
        spread = as_floats("std", np.atleast_1d(self._floored(scale)))
        return abs(truth.reshape(centre.shape) - centre) / spread

    def _issued(self, series: _Series, steps: list[Key] | None, rows: int) -> list[Any]:
        if steps is None:
            return [(series.reach(self.alpha), series.labels)] * rows
        for step in steps:
            if step not in series.pending:
                raise ValueError(
                    f"No interval waits for a target under step={step!r}. Pass the same step and "
                    f"horizon to predict first. Each is used once, and the last {MOST_PENDING:,} "
                    "are kept."
                )
        return [series.pending[step] for step in steps]

    def _learn(self, series: _Series, errors: list[float], issued: list[Any]) -> None:
        gamma = self.alpha / 10 if self.gamma is None else self.gamma
        highest = min(3 * self.alpha, (1 + self.alpha) / 2)  # a calm spell buys few later misses
        labels = series.labels + len(errors)
        for error, (reach, then) in zip(errors, issued, strict=True):
            rate = min(gamma, 0.5 / (labels - then))
            series.level = min(series.level + rate * (self.alpha - (error > reach)), highest)
            series.add(error, self._window)

    @classmethod
    def _from_parameters(cls, parameters: dict[str, Any], model: Any, **given: Any) -> Self:
        if model is not None:
            raise TypeError("An AdaptiveConformal takes predictions, and no model. Leave it out.")
        return cls(**parameters)

    def _learned_to_save(self) -> dict[str, Any]:
        with self._lock:
            series = [[key, [x.arguments() for x in each]] for key, each in self._series.items()]
            return self.get_learned() | {"series": series}

    def _restore(self, learned: dict[str, Any]) -> None:
        series = {key: [_Series(*x) for x in each] for key, each in learned.pop("series")}
        super()._restore(learned | {"_series": series})


def _centre_and_scale(prediction: Any) -> tuple[np.ndarray, np.ndarray | None]:
    def numbers(values: Any) -> np.ndarray:
        array = trees.to_numpy(values)
        return as_numbers("predictions", np.atleast_1d(array)).astype(float).reshape(array.shape)

    if not (isinstance(prediction, tuple) and len(prediction) == 2):
        return numbers(prediction), None
    centre, scale = map(numbers, prediction)
    if isinstance(prediction, Bounds):
        centre, scale = (centre + scale) / 2, (scale - centre) / 2
    return centre, as_spread(scale, np.atleast_1d(centre), finite=False).reshape(centre.shape)


def _least_positive(scale: np.ndarray) -> float:
    return float(scale[scale > 0].min()) if (scale > 0).any() else 1.0


def _as_table(shape: tuple[int, ...], columns: int) -> tuple[int, int]:
    """The shape as `(steps, columns)`, if its last axes hold so many elements for each step."""
    if columns not in (math.prod(shape), math.prod(shape[1:])):
        raise ValueError(
            f"Expected {columns} predicted value(s) for each step, as at fit, got shape {shape}. "
            "For one of several columns, pass horizon=."
        )
    return math.prod(shape) // columns, columns


def _key(value: Any) -> Any:
    """A step or horizon in a form that a file can hold. Equal times give one, of whatever type."""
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


def _keys(step: Any, rows: int) -> list[Key] | None:
    if step is None:
        return None
    if isinstance(step, int | str) or np.ndim(step) == 0:
        return [_key(step)] * rows
    if len(step) != rows:
        raise ValueError(f"Expected one step, or one for each of {rows} rows, got {len(step)}.")
    return [*map(_key, step)]
