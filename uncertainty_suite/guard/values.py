"""From a regressor's outputs to a prediction, an interval and an uncertainty."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from uncertainty_suite.calibration import ConformalRegressor
from uncertainty_suite.core import trees
from uncertainty_suite.guard.running import Reading
from uncertainty_suite.guard.verdict import Fields
from uncertainty_suite.metrics.inputs import as_targets
from uncertainty_suite.quantifiers import Head, Quantifier, Scorer
from uncertainty_suite.quantifiers.arrays import Array, cast_like, namespace
from uncertainty_suite.quantifiers.distributions import moments


class Estimate(NamedTuple):
    """The prediction, each element's uncertainty, and what `ConformalRegressor` takes."""

    prediction: Array
    score: Array
    spread: tuple[Array, Array]


@dataclass
class Values:
    """The guard's steps for a regressor. `estimate` and `fields` work on tensors too.

    Attributes:
        conformal: What makes the intervals. `estimate` works before it is fitted.
        tolerance: How far from its target a value may be, and count as right.
        has_error_size: Whether the last score of a reading is that of an `ErrorSize`.
    """

    head: Head
    quantifier: Quantifier | None
    conformal: ConformalRegressor
    tolerance: float | None = None
    has_error_size: bool = False

    def estimate(self, reading: Reading) -> Estimate:
        """Reduce the model's outputs or samples to all that the other steps need."""
        samples, point, quantifier = reading.samples, reading.point, self.quantifier
        drawn = point[:, None] if samples is None else samples
        if quantifier is not None and quantifier.reads == "outputs":  # it splits the head itself
            spread = spread_of(quantifier, self._quantified(drawn))
            return Estimate(*spread, spread)
        spread = self.conformal.estimate(self.head, samples, point)
        found = moments(self.head, drawn)
        score = found.total**0.5
        if samples is None and not self.head.has_spread:
            score = spread[1]
            if self.has_error_size:
                size = cast_like(reading.scores[-1], point)
                score = score * namespace(size).reshape(size, (-1, *[1] * (len(point.shape) - 1)))
            spread = point, score
        if quantifier is not None:
            score = self._quantified(drawn)[1]
        return Estimate(found.mean, score, spread)

    def fields(self, estimate: Estimate) -> Fields:
        """The verdict's `prediction`, `lower`, `upper` and `uncertainty`."""
        prediction, score, spread = estimate
        xp = namespace(prediction)
        if len(prediction.shape) > self.conformal.floor_.ndim + 1:  # all positions share a factor
            rows = trees.map_leaves(lambda x: xp.reshape(x, (-1, x.shape[-1])), spread)
            bounds = [xp.reshape(x, xp.shape(prediction)) for x in self.conformal.formula(rows)]
        else:
            bounds = [*self.conformal.formula(spread)]
        return {
            "prediction": prediction,
            "lower": bounds[0],
            "upper": bounds[1],
            "uncertainty": _worst_unit(score),
        }

    def truth(self, y: np.ndarray, like: np.ndarray, real: Any, ignore_class: Any) -> np.ndarray:
        """The targets in the shape of predictions `like` these, with NaN at padding."""
        targets = as_targets("y", y, like)
        return targets if real is None else np.where(real[..., None], targets, np.nan)

    def fit_intervals(self, estimate: Estimate, truth: np.ndarray, real: Any) -> None:
        """Learn how wide the intervals must be: for each element, or with padding for each unit."""
        self.conformal.fit(
            *trees.take_rows((estimate.spread, truth), ... if real is None else real)
        )

    def errors(self, fields: Fields, truth: np.ndarray) -> np.ndarray:
        """For each input or position, 1 if any value is too far off; NaN at padding."""
        worst = _worst_unit(abs(fields["prediction"] - truth))
        return np.where(np.isnan(worst), np.nan, worst > self.tolerance)

    def _quantified(self, samples: Array) -> tuple[Array, Array]:
        assert self.quantifier is not None
        return Scorer(self.quantifier, as_confidence=False).calculate(self.head, samples)[0]


def spread_of(quantifier: Quantifier, pair: tuple[Array, Array]) -> tuple[Array, Array]:
    """A quantifier's results as a centre, and a deviation or half the width of an interval."""
    predictions, scores = pair
    if len(predictions.shape) > len(scores.shape):
        return namespace(scores).mean(predictions, axis=-1), scores / 2
    return predictions, scores**0.5 if quantifier.is_variance else scores


def _worst_unit(values: Array) -> Array:
    return namespace(values).max(values, axis=-1) if len(values.shape) > 1 else values
