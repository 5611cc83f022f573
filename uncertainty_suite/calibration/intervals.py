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
from uncertainty_suite.calibration.spreads import middle_and_half_width
from uncertainty_suite.core import trees
from uncertainty_suite.core.checks import check_fraction, check_number
from uncertainty_suite.metrics.inputs import as_numbers, shaped_like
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
    guarantee of its own, which is an average over inputs that are drawn like those of `fit`.

    Without a model, `x` is one of these:

    - the tuple `(mean, std)`, as `predict_quantified(x, "std")` returns it;
    - the tuple `(predictions, 1)`, for intervals of one width;
    - samples of shape `(inputs, samples, ...)`;
    - `Bounds` of predicted quantiles.

    >>> conformal = ConformalRegressor(0.25).fit(([0, 0, 0], [1, 1, 2]), [1, -2, 3])
    >>> conformal.predict(([10.0], [3.0]))
    Bounds(lower=array([4.]), upper=array([16.]))

    Args:
        alpha: The share of intervals that may miss the target.
        quantifier: What turns samples into a spread: `"std"`, a quantifier of a `MeanVariance`,
            or a `PredictionInterval`.
        min_std: Smaller deviations are raised to this. New inputs are also given at least the
            least positive deviation seen in `fit`, so that no interval shrinks to a point.
        model: A model to run on `x`. Without one, `x` holds outputs that you already have.
        num_samples, batch_size, seed, from_logits, handles_nan: See `Calibrator`.

    Attributes:
        factor_, margin_: One of them is None. The other has a number for each output element.
            With groups, it has a row of those for each of `groups_`, and a last for all others.
        groups_: The groups that had enough rows in `fit` for a threshold of their own.
        shared_groups_: The groups that had too few, and share one.
    """

    alpha: float = 0.1
    quantifier: QuantifierLike = "std"
    min_std: float = 0.0

    # An annotation would make these fields of the dataclass, so their types are in comments.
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
        """Learn how wide the intervals must be, from data that nothing else was fitted on.

        Args:
            x: The inputs of `model`; or without one, outputs in a form that the class describes.
            targets: In the shape of the predictions. A data set of `(x, y)` batches has its own.
            groups: A name or number for each row. Each group is then covered at `1 − alpha`.

        Returns:
            This object.

        Raises:
            ValueError: If there are fewer than `1 / alpha − 1` rows, or a row has NaN.
        """
        with self._learning(x, targets) as (reader, given):
            self.head_ = self._head_to_follow(reader)
            centre, scale, are_quantiles = self._read(reader)
            scale = np.maximum(scale, self.min_std) if self.min_std else scale
            errors = shaped_like("targets", given.all(), centre) - centre
            np.abs(errors, out=errors)
            covering_rank(len(errors), self.alpha)
            self.groups_, self.shared_groups_, members = None, [], None
            if groups is not None:
                self.groups_, self.shared_groups_, members = learn_groups(
                    groups, len(errors), self.alpha, "infinite intervals"
                )
            if are_quantiles:
                errors -= scale
                self.factor_, self.margin_ = None, self._thresholds(errors, members)
                least_margin = self.margin_ if groups is None else self.margin_.min(axis=0)
                scale = np.add(scale, least_margin, out=errors)
            else:
                with np.errstate(divide="ignore", invalid="ignore", over="ignore"):
                    errors /= scale  # 0 / 0 is NaN, which ranks last as infinity does
                self.factor_, self.margin_ = self._thresholds(errors, members), None
            self.floor_ = _least_positive(scale)
        return self

    def predict(self, x: Any, groups: ArrayLike | None = None) -> Bounds:
        """Give an interval for each prediction.

        Args:
            x: New data, of the kind that `fit` was given.
            groups: The group of each row, if `fit` had groups.

        Returns:
            The pair `(lower, upper)`, each in the shape of the predictions. A row with NaN or
            infinity gets −∞ and +∞.

        Raises:
            TypeError: If only one of `fit` and `predict` is given `Bounds`.
            ValueError: If the predictions have another shape than at `fit`, or the model changed.
        """
        if has_no_rows(x):
            self.check_fitted()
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
        group_numbers = find_groups(groups, rows, self.groups_, self.shared_groups_)
        with np.errstate(invalid="ignore"):
            lower, upper = self._around(centre, scale, group_numbers)
            span = upper.max(initial=0) - lower.min(initial=0)
            if not span <= trees.FLOAT32_MAX:  # only then can a row be unknown
                unknown = ~(trees.finite_rows(centre) & trees.finite_rows(scale))
                lower[unknown], upper[unknown] = -np.inf, np.inf
        return Bounds(lower, upper)

    def estimate(self, head: Head, samples: Array = None, point: Array = None) -> Estimate:
        """Turn a regressor's raw outputs into what `fit` and `formula` take.

        It needs no fit and makes no checks, and it takes arrays or tensors.

        Args:
            head: What the outputs mean, such as `model.layers[-1].head`.
            samples: Outputs of shape `(inputs, samples, ...)`, if the model is sampled.
            point: Otherwise, one output for each input.

        Returns:
            `Bounds` for a `QuantileHead`, and otherwise the pair `(mean, std)`.
        """
        if samples is None and not head.has_spread:
            return _OneWidth().calculate(point)
        samples = point[:, None] if samples is None else samples
        if head.levels:
            return central_bounds(head, samples, 1 - self.alpha)
        found = moments(head, samples)
        return found.mean, found.total**0.5

    def formula(self, estimate: Estimate, group_numbers: np.ndarray | None = None) -> Bounds:
        """`predict` without checks, for use inside a Keras layer or an exported graph.

        Args:
            estimate: The pair `(mean, std)`, or `Bounds`, of arrays or tensors.
            group_numbers: If it was fitted with groups, each row's position in `groups_`.

        Returns:
            The intervals, as arrays or tensors likewise.
        """
        if isinstance(estimate, Bounds):
            centre, scale = middle_and_half_width(*estimate)
        else:
            centre, scale = (np.asarray(x, float) if namespace(x) is np else x for x in estimate)
        return self._around(centre, scale, group_numbers)

    def _around(self, centre: Array, scale: Array, group_numbers: np.ndarray | None) -> Bounds:
        """The intervals. Arrays are reused, since new ones cost more than the arithmetic."""
        xp, shape = namespace(centre), (-1, *centre.shape[1:])

        def constant(values: np.ndarray) -> Array:
            values = values.reshape(shape)
            return values if xp is np else xp.convert_to_tensor(values.astype("f"), centre.dtype)

        learned = self.factor_ if self.margin_ is None else self.margin_
        learned = constant(learned if group_numbers is None else learned[group_numbers])
        floor = constant(self.floor_)
        slack = 1 + (1e-12 if xp is np else 1e-6)  # rounding must not shut out a tie
        if self.margin_ is None:  # `floor` is at least `min_std`
            reach = xp.maximum(scale, floor) * (learned * slack)
        else:
            reach = xp.maximum(scale, self.min_std)
            reach += learned
            reach *= slack
            # An interval that is moved in so far that it is empty would read as certainty.
            if xp is not np or (reach <= 0).any():
                reach = xp.where(reach <= 0, floor, reach)
        if xp is not np:  # the ends are rounded to single precision, which must not move them in
            reach = reach + 2e-7 * xp.abs(centre)
        lower = centre - reach
        if xp is np and reach.shape == centre.shape:
            return Bounds(lower, np.add(centre, reach, out=reach))
        return Bounds(lower, centre + reach)

    def _thresholds(self, scores: np.ndarray, members: list[np.ndarray] | None) -> np.ndarray:
        """The conformal quantile of the scores; or, given the rows of each group, one for each."""
        if members is None:
            return self._conformal_quantile(scores)
        return np.stack([self._conformal_quantile(scores[rows]) for rows in members])

    def _conformal_quantile(self, scores: np.ndarray) -> np.ndarray:
        """One for each output element, or infinity for too few rows. It reorders the scores."""
        if len(scores) < least_inputs(self.alpha):
            return np.full(scores.shape[1:], np.inf)
        rank = covering_rank(len(scores), self.alpha)
        scores.partition(rank - 1, axis=0)
        quantile = np.array(scores[rank - 1])
        if not np.isfinite(quantile).all():
            raise ValueError(
                f"The standard deviation is 0 for {np.mean(~np.isfinite(scores)):.0%} of the "
                "outputs, so no multiple of it covers enough. Set min_std; for intervals of one "
                "width, pass (predictions, 1)."
            )
        return quantile

    def _head_to_follow(self, reader: Reader) -> str | None:
        """The model's `Head` as text, if that says how to read it; None if the quantifier does."""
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
        """The predictions, their spreads, and whether those stand for predicted quantiles.

        Of quantiles, they are the middle and half the width. A spread that all rows share has
        only one row.
        """
        head = None if self.head_ is None else Head(self.head_)
        quantifier = quantifiers.get(self.quantifier)
        if head is not None and head.levels:
            quantifier = PredictionInterval(1 - self.alpha)
        elif head is not None and not head.has_spread:
            quantifier = _OneWidth()
        centre, scale, _ = reader.spreads([quantifier])[0]
        if scale.strides[0] == 0:  # one spread was broadcast over all rows
            scale = scale[:1]
        centre, scale = np.asarray(centre, float), np.asarray(scale, float)
        of_head = self.model is not None and head is not None and bool(head.levels)
        return centre, scale, of_head or isinstance(reader.x, Bounds)

    def _of_outputs(self, outputs: np.ndarray) -> Estimate:
        """`estimate` of a model's outputs, after it was loaded without that model."""
        head = Head(self.head_)
        if head.has_spread and outputs.ndim > self.floor_.ndim + 1:
            return self.estimate(head, samples=outputs)
        return self.estimate(head, point=outputs)


def _least_positive(values: np.ndarray) -> np.ndarray:
    """The least positive, finite value of each output element; 0 if it has none."""
    least = values.min(axis=0)
    if (least <= 0).any():
        least = np.where(values > 0, values, np.inf).min(axis=0)
    return np.where(np.isfinite(least), least, 0)


class _OneWidth(Quantifier):
    """The same spread for all predictions."""

    reads = "values"

    def calculate(self, values: Array) -> tuple[Array, Array]:
        return values, namespace(values).ones_like(values)
