"""Split conformal prediction: intervals that hold the target with probability 1 − alpha.

The guarantee is on average over calibration sets and new inputs that are drawn alike. It says
nothing of one particular input, or of data that has drifted.
"""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from uncertainty_suite import quantifiers
from uncertainty_suite.calibration.base import Calibrator, covering_rank
from uncertainty_suite.calibration.reader import Reader
from uncertainty_suite.core import trees
from uncertainty_suite.core.checks import check_fraction, check_number
from uncertainty_suite.metrics.inputs import as_targets
from uncertainty_suite.quantifiers.base import QuantifierLike


@dataclass(eq=False)
class ConformalRegressor(Calibrator):
    """Intervals `prediction ± factor_ · std` that hold the target with probability `1 − alpha`.

    Outputs are samples of shape `(inputs, samples, ...)`, or the tuple `(mean, std)` that
    `predict_quantified(x, "std")` returns. Each output element has a factor, and a guarantee, of
    its own. Lei et al. (2018), arXiv:1604.04173.

    >>> conformal = ConformalRegressor(0.25).fit(([0, 0, 0], [1, 1, 2]), [1, -2, 3])
    >>> conformal.predict(([10.0], [3.0]))
    (array([4.]), array([16.]))

    Attributes:
        alpha: The share of intervals that may miss the target.
        quantifier: What reads the samples: `"std"`, one of a `MeanVariance`, or an interval.
        min_std: Smaller deviations are raised to this. New inputs are also given at least the
            least positive deviation seen in `fit`, so that no interval shrinks to a point.
    """

    alpha: float = 0.1
    quantifier: QuantifierLike = "std"
    min_std: float = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        check_fraction("alpha", self.alpha)
        check_number("min_std", self.min_std, low=0)
        if quantifiers.get(self.quantifier).reads == "probabilities":
            raise ValueError(
                f"Expected a quantifier of regression, such as 'std', got {self.quantifier!r}. "
                "For classes, use ConformalClassifier."
            )

    def fit(self, x: Any, targets: ArrayLike | None = None) -> Self:
        """Learn from outputs (or the model's inputs) that nothing else was fitted on."""
        with self.learning(x, targets) as (reader, given):
            centre, std = self._read(reader)
            errors = abs(as_targets("targets", given.all(), centre) - centre)
            rank = covering_rank(len(errors), self.alpha)
            ratios = np.divide(errors, std, out=np.full_like(errors, np.inf), where=std > 0)
            factor = np.partition(ratios, rank - 1, axis=0)[rank - 1]
            if np.isinf(factor).any():
                raise ValueError(
                    f"The standard deviation is 0 for {np.mean(std == 0):.0%} of the outputs, so "
                    "no multiple of it covers enough. Set min_std; for intervals of one width, "
                    "pass (predictions, 1)."
                )
            self.factor_ = np.array(factor)
            self.floor_ = np.array(std.min(axis=0, where=std > 0, initial=np.inf))
        return self

    def predict(self, x: Any) -> tuple[np.ndarray, np.ndarray]:
        """Return the lower and the upper bounds, each in the shape of the predictions.

        A row with NaN or infinity gets −∞ and +∞.
        """
        centre, std = self._read(self.reader(x))
        if np.squeeze(centre[0]).shape != np.squeeze(self.factor_).shape:
            raise ValueError(
                f"Expected predictions of shape {self.factor_.shape} for each input, as at fit, "
                f"got {centre.shape[1:]}."
            )
        factor, floor = (each.reshape(centre.shape[1:]) for each in (self.factor_, self.floor_))
        reach = factor * np.maximum(std, floor) * (1 + 1e-12)  # rounding must not shut out a tie
        if (unknown := ~trees.finite_rows((centre, std))).any():
            centre[unknown], reach[unknown] = 0, np.inf
        return centre - reach, centre + reach

    def _read(self, reader: Reader) -> tuple[np.ndarray, np.ndarray]:
        centre, std, _ = reader.spreads([quantifiers.get(self.quantifier)])[0]
        return centre.astype(np.float64), np.maximum(std, self.min_std, dtype=np.float64)
