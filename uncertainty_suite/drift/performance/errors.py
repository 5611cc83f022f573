"""A regressor's mean error, from a log-linear model of each row's error."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from uncertainty_suite.drift.performance.estimates import (
    Estimate,
    Readings,
    Rule,
    Tally,
    Z,
    outcomes_of,
    usual_scores,
)
from uncertainty_suite.metrics.inputs import as_targets

_KNOTS = (0, 0.1, 0.3, 0.5, 0.7, 0.9, 1)
_PENALTIES = (10.0, 1.0, 0.1, 0.01, 0.001)
_MOST_OUTPUTS, _MOST_FEATURES, _MOST_ROWS = 8, 512, 10_000
_MISFIT = 0.3  # the band widens by this share of the estimate's distance from the reference's
_MOSTLY_UNFAMILIAR = 0.5


@dataclass(kw_only=True)
class MeanError(Rule):
    """The error is the model's own spread, if it has one, times a factor that the reference shows.

    The factor follows the prediction, the spread and the model's features, within their ranges.

    Attributes:
        knots: Quantiles of the predictions, which bound the pieces of a curve.
        least_spread: What stands for a spread of 0; None if the reference had no spread.
        ranges, weights, bias: Of the terms of the factor's logarithm.
        scatter: The variance of a row's error, over the square of its expectation.
        variation: The mean distance of the targets from their median.
    """

    knots: np.ndarray
    least_spread: float | None
    ranges: np.ndarray
    weights: np.ndarray
    bias: float = 0.0
    scatter: float = 1.0
    variation: float

    @classmethod
    def fit(cls, readings: Readings, y: ArrayLike) -> Self:
        """Learn from the reference and its targets."""
        targets, spread = as_targets("y", y, readings.outputs), readings.spread
        errors = outcomes_of(readings, targets)
        rows = len(errors)
        rule = cls(
            rows=rows,
            width=targets.shape[1],
            reference=float(errors.mean()),
            usual=usual_scores(readings.scores) or (math.inf, 2 / (rows + 1), rows),
            knots=np.quantile(_levels(readings), _KNOTS, axis=0),
            least_spread=None if spread is None else 0.01 * float(spread.mean()) or 1.0,
            ranges=np.empty(0),
            weights=np.empty(0),
            variation=float(abs(targets - np.median(targets, axis=0)).mean()),
        )
        some = np.random.default_rng(0).permutation(rows)[:_MOST_ROWS]
        terms = rule._terms(readings.take(some))
        rule.ranges = np.stack([terms.min(axis=0), terms.max(axis=0)])
        rule.weights = _log_linear(terms, errors[some], rule._spread(readings)[some])
        rule.bias = -float(np.mean(terms @ rule.weights))
        expected = rule._expected(readings)
        factor = max(rule.reference / expected.mean(), np.finfo(float).tiny)
        rule.bias += math.log(factor)
        rule.scatter = float(np.sum((errors / factor - expected) ** 2) / np.sum(expected**2))
        return rule

    def _spread(self, readings: Readings) -> np.ndarray:
        if (readings.spread is None) != (self.least_spread is None):
            wanted = "predictions alone" if self.least_spread is None else "the pair (mean, std)"
            raise ValueError(f"Expected {wanted}, as in the reference. Pass that, or fit again.")
        if readings.spread is None or self.least_spread is None:
            return np.ones(len(readings))
        return np.maximum(readings.spread, self.least_spread, dtype=float)

    def _terms(self, readings: Readings) -> np.ndarray:
        pieces = np.clip(_levels(readings)[:, None], self.knots[:-1], self.knots[1:])
        terms = [*pieces.swapaxes(0, 1), np.log(self._spread(readings))]
        if readings.features is not None and readings.features.shape[1] <= _MOST_FEATURES:
            terms.append(np.nan_to_num(readings.features))
        return np.column_stack(terms)

    def _expected(self, readings: Readings) -> np.ndarray:
        terms = self._terms(readings).clip(*self.ranges)
        return self._spread(readings) * np.exp(terms @ self.weights + self.bias)

    def _unusual(self, readings: Readings) -> np.ndarray:
        if readings.scores is not None:
            return super()._unusual(readings)
        level = _levels(readings)[:, 0]
        return (level < self.knots[0, 0]) | (level > self.knots[-1, 0])

    def _sums(self, readings: Readings, groups: np.ndarray, count: int) -> Tally:
        expected = self._expected(readings)
        return {
            "errors": np.bincount(groups, expected, count),
            "squares": np.bincount(groups, expected**2, count),
        }

    def _estimate(self, tally: Tally, unfamiliar: float | None) -> Estimate:
        if not (rows := int(tally["valid"])):
            return Estimate(math.nan, 0.0, math.inf, {"mae": math.nan}, math.inf)
        mean, unlike = float(tally["errors"] / rows), unfamiliar or 0.0
        error = math.sqrt(self.scatter * tally["squares"] / rows * (1 / rows + 1 / self.rows))
        reach = Z * error + _MISFIT * abs(mean - self.reference)
        low = max(mean * (1 - unlike) - reach, 0.0)
        high = mean + reach + unlike * max(self.variation, mean)
        high = math.inf if unlike >= _MOSTLY_UNFAMILIAR else high
        return Estimate(math.nan, low, high, {"mae": mean}, error, unfamiliar)


def _levels(readings: Readings) -> np.ndarray:
    """The predictions or, where a row has many, their mean."""
    outputs = readings.outputs
    return outputs if outputs.shape[1] <= _MOST_OUTPUTS else outputs.mean(axis=1, keepdims=True)


def _log_linear(terms: np.ndarray, errors: np.ndarray, spread: np.ndarray) -> np.ndarray:
    """The weights for which errors ∝ spread · exp(terms @ weights), by a cross-validated ridge."""
    from sklearn.linear_model import PoissonRegressor
    from sklearn.metrics import mean_poisson_deviance

    if not errors.any():
        return np.zeros(terms.shape[1])
    scale = np.where(np.ptp(terms, axis=0) > 0, terms.std(axis=0), np.inf)
    x, spread = (terms - terms.mean(axis=0)) / scale, spread / spread.mean()
    ratios, folds = (errors / errors.mean() + 1e-6) / spread, np.arange(len(x)) % 3

    def fitted(penalty: float, rows: np.ndarray) -> PoissonRegressor:
        model = PoissonRegressor(alpha=penalty, solver="newton-cholesky")
        return model.fit(x[rows], ratios[rows], spread[rows])

    def loss(penalty: float) -> float:
        guesses = np.empty(len(x))
        for fold in range(3):
            guesses[folds == fold] = fitted(penalty, folds != fold).predict(x[folds == fold])
        return mean_poisson_deviance(ratios, guesses.clip(1e-30, 1e30), sample_weight=spread)

    return fitted(min(_PENALTIES, key=loss), folds >= 0).coef_ / scale
