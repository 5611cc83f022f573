"""Split conformal prediction: intervals that hold the target with probability 1 − alpha.

The guarantee is on average over calibration sets and new inputs that are drawn alike. It says
nothing of one particular input, or of data that has drifted.
"""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from uncertainty_suite import quantifiers
from uncertainty_suite.calibration.base import Calibrator, has_no_rows
from uncertainty_suite.calibration.groups import find_groups, learn_groups
from uncertainty_suite.calibration.ranks import covering_rank, least_inputs
from uncertainty_suite.calibration.reader import Reader
from uncertainty_suite.core import trees
from uncertainty_suite.core.checks import check_fraction, check_number
from uncertainty_suite.metrics.inputs import as_numbers, as_targets
from uncertainty_suite.quantifiers import Head, PredictionInterval, Quantifier, StandardDeviation
from uncertainty_suite.quantifiers.arrays import Array, namespace
from uncertainty_suite.quantifiers.base import QuantifierLike
from uncertainty_suite.quantifiers.distributions import Bounds, central_bounds, moments

Estimate = tuple[Array, Array]
"""What is calibrated: the pair `(mean, std)`, or `Bounds`."""


@dataclass(eq=False, repr=False)
class ConformalRegressor(Calibrator):
    """Intervals that hold the target with probability `1 − alpha`.

    They are `prediction ± factor_ · std` (Lei et al., 2018). A model with no spread of its own
    gets intervals of one width. A `QuantileHead`'s interval is moved out, or in, by `margin_` on
    each side (conformalised quantile regression; Romano et al., 2019). Each output element has a
    guarantee of its own.

    Without a model, `x` is samples of shape `(inputs, samples, ...)`, the tuple `(mean, std)` that
    `predict_quantified(x, "std")` returns, or `Bounds` of predicted quantiles.

    >>> conformal = ConformalRegressor(0.25).fit(([0, 0, 0], [1, 1, 2]), [1, -2, 3])
    >>> conformal.predict(([10.0], [3.0]))
    Bounds(lower=array([4.]), upper=array([16.]))

    Attributes:
        alpha: The share of intervals that may miss the target.
        quantifier: What reads the samples: `"std"`, one of a `MeanVariance`, or an interval.
        min_std: Smaller deviations are raised to this. New inputs are also given at least the
            least positive deviation seen in `fit`, so that no interval shrinks to a point.
        factor_, margin_: One of them is None. The other has a number for each output element;
            with groups, for each of `groups_`, and last for all other groups.
        groups_, shared_groups_: The groups that had enough rows in `fit`, and those that had not.
    """

    alpha: float = 0.1
    quantifier: QuantifierLike = "std"
    min_std: float = 0.0

    factor_ = margin_ = groups_ = shared_groups_ = None  # type: Any
    head_ = None  # type: str | None

    def __post_init__(self) -> None:
        super().__post_init__()
        check_fraction("alpha", self.alpha)
        check_number("min_std", self.min_std, low=0)
        if quantifiers.get(self.quantifier).reads == "probabilities":
            raise ValueError(
                f"Expected a quantifier of regression, such as 'std', got {self.quantifier!r}. "
                "For classes, use ConformalClassifier."
            )

    def fit(
        self, x: Any, targets: ArrayLike | None = None, groups: ArrayLike | None = None
    ) -> Self:
        """Learn from outputs (or the model's inputs) that nothing else was fitted on.

        Args:
            x: The model's inputs, or outputs in a form that the class describes.
            targets: In the shape of the predictions. A data set of `(x, y)` batches has its own.
            groups: A name or number for each row. Each group is then covered at `1 − alpha`.

        Raises:
            ValueError: If there are fewer than `1 / alpha − 1` rows, or a row has NaN.
        """
        with self._learning(x, targets) as (reader, given):
            self.head_ = self._head_to_follow(reader)
            centre, scale, are_quantiles = self._read(reader)
            scale = np.maximum(scale, self.min_std) if self.min_std else scale
            errors = as_targets("targets", given.all(), centre) - centre
            np.abs(errors, out=errors)
            covering_rank(len(errors), self.alpha)
            self.groups_, self.shared_groups_, members = learn_groups(
                groups, len(errors), self.alpha, "infinite intervals"
            )
            if are_quantiles:
                self.factor_, self.margin_ = None, self._thresholds(errors - scale, members)
                scale = scale + (self.margin_ if groups is None else self.margin_.min(axis=0))
            else:
                with np.errstate(divide="ignore", invalid="ignore", over="ignore"):
                    errors /= scale  # 0 / 0 is NaN, which ranks last as infinity does
                self.factor_, self.margin_ = self._thresholds(errors, members), None
            least = scale.min(axis=0)
            if (least <= 0).any():
                least = np.where(scale > 0, scale, np.inf).min(axis=0)
            self.floor_ = np.where(np.isfinite(least), least, 0)
        return self

    def predict(self, x: Any, groups: ArrayLike | None = None) -> Bounds:
        """Return the lower and the upper bounds, each in the shape of the predictions.

        A row with NaN or infinity gets −∞ and +∞.

        Args:
            x, groups: Of the kind that `fit` was given.
        """
        self.check_fitted()
        if has_no_rows(x):
            return Bounds(*np.empty((2, 0, *self.floor_.shape)))
        if self.model is None and self.head_ is not None and not isinstance(x, tuple):
            x = self._of_outputs(as_numbers("outputs", x))
        centre, scale, are_quantiles = self._read(self._reader_of_new_rows(x))
        if are_quantiles != (self.margin_ is not None):
            raise TypeError(
                f"This was fitted on {'deviations' if self.margin_ is None else 'quantiles'}. "
                "Pass Bounds to both fit and predict, or to neither."
            )
        rows, *shape = centre.shape
        if [size for size in shape if size != 1] != [*np.squeeze(self.floor_).shape]:
            raise ValueError(
                f"Expected predictions of shape {self.floor_.shape} for each input, as at fit, "
                f"got {tuple(shape)}."
            )
        numbers = find_groups(groups, rows, self.groups_, self.shared_groups_)
        with np.errstate(invalid="ignore"):
            lower, upper = self._around(centre, scale, numbers)
            if not upper.max(initial=0) - lower.min(initial=0) <= trees.FLOAT32_MAX:
                unknown = ~trees.finite_rows((centre, scale))
                lower[unknown], upper[unknown] = -np.inf, np.inf
        return Bounds(lower, upper)

    def estimate(self, head: Head, samples: Array = None, point: Array = None) -> Estimate:
        """What `fit` and `formula` take, from any regressor's outputs, as arrays or tensors.

        It needs no fit, makes no checks, and reads the outputs as the default quantifier does.

        Args:
            head: What the outputs mean.
            samples: Of shape `(inputs, samples, ...)`, if the model has any.
            point: Otherwise, one output for each input.
        """
        if samples is None and not head.has_spread:
            return _OneWidth().calculate(point)
        samples = point[:, None] if samples is None else samples
        if head.levels:
            return central_bounds(head, samples, 1 - self.alpha)
        found = moments(head, samples)
        return found.mean, found.total**0.5

    def formula(self, estimate: Estimate, group_numbers: np.ndarray | None = None) -> Bounds:
        """The intervals for `(mean, std)` or `Bounds`, as arrays or tensors, with no checks.

        Args:
            group_numbers: If it was fitted with groups, each row's position in `groups_`.
        """
        first, second = (x.astype(float) if namespace(x) is np else x for x in estimate)
        if isinstance(estimate, Bounds):
            first, second = (first + second) / 2, (second - first) / 2
        return self._around(first, second, group_numbers)

    def _around(self, centre: Array, scale: Array, group_numbers: np.ndarray | None) -> Bounds:
        xp, shape = namespace(centre), (-1, *centre.shape[1:])

        def constant(values: np.ndarray) -> Array:
            values = values.reshape(shape)
            return values if xp is np else xp.convert_to_tensor(values.astype("f"), centre.dtype)

        learned = self.factor_ if self.margin_ is None else self.margin_
        learned, floor = (
            constant(learned if group_numbers is None else learned[group_numbers]),
            constant(self.floor_),
        )
        slack = 1 + (1e-12 if xp is np else 1e-6)  # rounding must not shut out a tie
        if self.margin_ is None:  # `floor` is at least `min_std`
            reach = xp.maximum(scale, floor) * (learned * slack)
        else:  # an interval that is moved in so far that it is empty would read as certainty
            reach = (xp.maximum(scale, self.min_std) + learned) * slack
            reach = xp.where(reach <= 0, floor, reach)
        return Bounds(centre - reach, centre + reach)

    def _thresholds(self, scores: np.ndarray, members: list[np.ndarray]) -> np.ndarray:
        """Each group's conformal quantile of the scores, which it reorders, for each element."""
        found = np.full((len(members), *scores.shape[1:]), np.inf)
        for number, rows in enumerate(members):
            if len(rows) >= least_inputs(self.alpha):
                own = scores if len(rows) == len(scores) else scores[rows]
                rank = covering_rank(len(rows), self.alpha)
                own.partition(rank - 1, axis=0)
                found[number] = own[rank - 1]
                if not np.isfinite(found[number]).all():
                    raise ValueError(
                        f"The standard deviation is 0 for {np.mean(~np.isfinite(own)):.0%} of the "
                        "outputs, so no multiple of it covers enough. Set min_std; for intervals "
                        "of one width, pass (predictions, 1)."
                    )
        return np.array(found[0]) if self.groups_ is None else found

    def _head_to_follow(self, reader: Reader) -> str | None:
        """The value of the model's head, if that and not the quantifier says how to read it."""
        if self.model is None or type(quantifiers.get(self.quantifier)) is not StandardDeviation:
            return None
        head = reader.declared_head()
        if not head.has_spread and reader.samples_differ():
            return None
        if head is Head.SOFTMAX or head.are_logits:
            raise ValueError(
                "Expected a regressor, but the model's outputs are about classes. "
                "Use ConformalClassifier."
            )
        return head.value

    def _read(self, reader: Reader) -> tuple[np.ndarray, np.ndarray, bool]:
        """The centres and scales, and whether those are the middle and half width of quantiles."""
        head = None if self.head_ is None else Head(self.head_)
        quantifier = quantifiers.get(self.quantifier)
        if head is not None and head.levels:
            quantifier = PredictionInterval(1 - self.alpha)
        elif head is not None and not head.has_spread:
            quantifier = _OneWidth()
        centre, scale = (np.asarray(x, float) for x in reader.spreads([quantifier])[0][:2])
        of_head = self.model is not None and head is not None and bool(head.levels)
        return centre, scale, of_head or isinstance(reader.x, Bounds)

    def _of_outputs(self, outputs: np.ndarray) -> Estimate:
        """The estimate from what the model of the fit predicted, or from its samples."""
        head = Head(self.head_)
        if head.has_spread and outputs.ndim > self.floor_.ndim + 1:
            return self.estimate(head, samples=outputs)
        return self.estimate(head, point=outputs)


class _OneWidth(Quantifier):
    """The same spread for all predictions."""

    reads = "values"

    def calculate(self, values: Array) -> tuple[Array, Array]:
        return values, namespace(values).ones_like(values)
