"""Intervals for forecasts, which keep their coverage while the errors drift.

Adaptive conformal inference (Gibbs and Candès, 2021), with intervals that stay finite.
"""

import math
import threading
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from uncertainty_suite.calibration.error_series import ErrorSeries, Key, as_key, as_keys
from uncertainty_suite.calibration.ranks import covering_rank, least_inputs
from uncertainty_suite.calibration.spreads import IF_HEAD_OUTPUTS, middle_and_half_width
from uncertainty_suite.core import trees
from uncertainty_suite.core.checks import check_count, check_fraction, check_number
from uncertainty_suite.core.fitted import Fitted
from uncertainty_suite.metrics.inputs import as_floats, as_numbers, as_spread, check_rows
from uncertainty_suite.quantifiers.distributions import Bounds


@dataclass(eq=False, repr=False)
class AdaptiveConformal(Fitted):
    """Intervals around forecasts that miss a share `alpha` of the targets in the long run.

    An interval extends to a quantile of the recent errors on each side. Each miss raises that
    quantile and each hit lowers it, so the errors may drift (Gibbs and Candès, 2021). It promises
    nothing for a single step. Threads may share it, and `save` keeps the steps that still wait
    for their targets.

    A prediction is an array or a number, from any model. If you give it as `(mean, std)` or as
    `Bounds`, to every method, the width of its interval also follows that spread.

    >>> online = AdaptiveConformal(0.25).fit([0, 0, 0], [1, -2, 3])
    >>> lower, upper = online.predict(10.0, step=7)
    >>> round(float(lower), 6), round(float(upper), 6)
    (7.0, 13.0)
    >>> bool(online.update(10.0, 14.0, step=7).predict(10.0).upper > 14)
    True

    Args:
        alpha: The share of intervals that may miss the target.
        gamma: How far each target moves the quantile's level; by default `alpha / 10`. A target
            that arrives k steps late moves it by at most `1 / (2 k)`, or it would oscillate.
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
        self._series: dict[Key | None, list[ErrorSeries]] = {}

    @property
    def is_fitted(self) -> bool:
        """Whether `fit` has been called."""
        return bool(self._series)

    def fit(self, predictions: Any, targets: ArrayLike, *, horizon: Key | None = None) -> Self:
        """Start from past forecasts that the model was not trained on, the oldest first.

        Args:
            predictions: Of shape `(steps,)`; or `(steps, horizons, ...)`, whose columns become the
                horizons 1, 2 and so on.
            targets: What happened, in the same shape.
            horizon: Fit only the horizon of this name, and keep the others.

        Returns:
            This object.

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
                parts = {as_key(horizon): errors}
                self.start_ = errors if horizon is None else self.start_
            else:
                parts = dict(enumerate(errors.swapaxes(0, 1), start=1))
                self.horizons_ = len(parts)
            self._series = self._series | {
                key: self._new_series(part) for key, part in parts.items()
            }
        return self

    def predict(self, prediction: Any, *, step: Any = None, horizon: Key | None = None) -> Bounds:
        """Put an interval around a forecast.

        Args:
            prediction: For one step, or for several on a first axis.
            step: A number, time or name by which `update` finds this interval again, if its target
                will arrive after other targets. Several steps have one each, or share one.
            horizon: Each horizon adapts by itself. After a fit on one column, any name will do,
                and starts from that fit. After a fit on several, None stands for all of them.

        Returns:
            The pair `(lower, upper)`, each in the shape of the prediction. The bounds are finite,
            except that a prediction of NaN or infinity gets −∞ and +∞.
        """
        centre, scale = _centre_and_scale(prediction)
        with self._lock:
            series = self._series_of(horizon)
            shape, spread = _as_table(centre.shape, len(series)), self._floored(scale)
            steps, reaches = as_keys(step, shape[0]), [each.reach(self.alpha) for each in series]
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
        """Adapt to a target that has arrived, by whether its interval held it.

        Args:
            prediction: As it was given to `predict`.
            target: What happened, in the shape of the prediction.
            step, horizon: As they were given to `predict`. Without a `step`, the target is held
                against the interval that `predict` would give now.

        Returns:
            This object.

        Raises:
            ValueError: If a value is NaN, or no interval waits under this step. Nothing changes.
        """
        centre, scale = _centre_and_scale(prediction)
        with self._lock:
            series = self._series_of(horizon)
            shape = _as_table(centre.shape, len(series))
            columns = self._errors(centre, scale, target).reshape(shape).T.tolist()
            steps = as_keys(step, shape[0])
            issued = [each.issued(steps, shape[0], self.alpha) for each in series]
            gamma = self.alpha / 10 if self.gamma is None else self.gamma
            for each, errors, intervals in zip(series, columns, issued, strict=True):
                each.learn(errors, intervals, self.alpha, gamma, self._window)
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

    def _new_series(self, errors: np.ndarray) -> list[ErrorSeries]:
        return [ErrorSeries(column, self.alpha) for column in errors.reshape(len(errors), -1).T]

    def _series_of(self, horizon: Key | None) -> list[ErrorSeries]:
        """A series for each output of this horizon. A new horizon starts from the fit's errors."""
        self.check_fitted()
        key = as_key(horizon)
        if key is None and self.horizons_:
            return [each for at in range(self.horizons_) for each in self._series[at + 1]]
        if key not in self._series:
            if self.start_ is None:
                raise ValueError(
                    f"Expected one of the horizons {list(self._series)}, got horizon={horizon!r}. "
                    "The columns of a fit count from 1. Add another by fit(..., horizon=)."
                )
            self._series[key] = self._new_series(self.start_)
        return self._series[key]

    def _floored(self, scale: np.ndarray | None) -> Any:
        """The spreads, with 0 raised to the least one of the fit; or 1 if there are none."""
        if (scale is None) != (self.floor_ is None):
            raise TypeError(
                f"This was fitted on predictions {'with' if scale is None else 'without'} a spread."
                " Pass a tuple (mean, std) or Bounds to every method, or to none."
            )
        return 1.0 if scale is None else np.where(scale == 0, self.floor_ or 0.0, scale)

    def _errors(self, centre: np.ndarray, scale: Any, targets: ArrayLike) -> np.ndarray:
        """The absolute errors, in units of each prediction's spread."""
        centre = as_floats("predictions", np.atleast_1d(centre))
        truth = as_floats("targets", np.atleast_1d(trees.to_numpy(targets)))
        if np.squeeze(truth).shape != np.squeeze(centre).shape:
            check_rows(targets=truth, predictions=centre)
            raise ValueError(
                f"targets must have shape {centre.shape}, like the predictions, got {truth.shape}. "
                + IF_HEAD_OUTPUTS * (centre.size > truth.size)
            )
        spread = as_floats("std", np.atleast_1d(self._floored(scale)))
        return abs(truth.reshape(centre.shape) - centre) / spread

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
        series = {key: [ErrorSeries(*x) for x in each] for key, each in learned.pop("series")}
        super()._restore(learned | {"_series": series})


def _centre_and_scale(prediction: Any) -> tuple[np.ndarray, np.ndarray | None]:
    """A prediction's values and its spread, which is None unless it is a pair."""

    def numbers(values: Any) -> np.ndarray:
        array = trees.to_numpy(values)
        return as_numbers("predictions", np.atleast_1d(array)).astype(float).reshape(array.shape)

    if not (isinstance(prediction, tuple) and len(prediction) == 2):
        return numbers(prediction), None
    centre, scale = map(numbers, prediction)
    if isinstance(prediction, Bounds):
        centre, scale = middle_and_half_width(centre, scale)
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
