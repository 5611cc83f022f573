"""How well a score tells two groups apart, and what is gained by refusing the highest scores.

Every distinct score is a threshold, so results are exact. Scores may be infinite. If labels and
scores are maps of one shape, each element counts as an input.
"""

from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from uncertainty_suite.core.checks import check_fraction
from uncertainty_suite.core.display import as_html, frame_of
from uncertainty_suite.metrics.inputs import as_array, as_column, as_flags, check_rows
from uncertainty_suite.metrics.layout import check_ignored

if TYPE_CHECKING:
    import pandas as pd


class RocCurve(NamedTuple):
    """What `roc_curve` returns. It unpacks as a pair.

    Args:
        fpr: At each threshold, the share of the negatives that are flagged.
        tpr: At each threshold, the share of the positives that are flagged.
    """

    fpr: np.ndarray
    tpr: np.ndarray

    def to_frame(self) -> "pd.DataFrame":
        """A table with a row for each point of the curve."""
        return frame_of(self._asdict(), row_name="point")

    def _repr_html_(self) -> str:
        return as_html(self.to_frame())


class RiskCoverageCurve(NamedTuple):
    """What `risk_coverage_curve` returns. It unpacks as a pair.

    Args:
        coverage: The share of the inputs that are accepted, from 1/n to 1.
        risk: The mean loss among them.
    """

    coverage: np.ndarray
    risk: np.ndarray

    def to_frame(self) -> "pd.DataFrame":
        """A table with a row for each point of the curve."""
        return frame_of(self._asdict(), row_name="point")

    def _repr_html_(self) -> str:
        return as_html(self.to_frame())


def auroc(labels: ArrayLike, scores: ArrayLike, *, ignore_class: int | None = None) -> float:
    """The area under the ROC curve: the chance that a positive outscores a negative.

    A tie counts half.

    >>> auroc([0, 0, 1, 1], [0.1, 0.4, 0.35, 0.8])
    0.75

    Args:
        labels: 1 or True for a positive, such as an OOD input or a wrong prediction, and else 0.
        scores: One for each label. Higher means more likely positive.
        ignore_class: A label that marks what to leave out, such as void pixels.

    Returns:
        A number from 0 to 1. Higher is better, and guessing gives 0.5.

    Raises:
        ValueError: If the labels are all alike, the shapes disagree, or a score is NaN.
    """
    negative, positive = _groups(labels, scores, ignore_class)
    beaten = sum(int(negative.searchsorted(positive, side).sum()) for side in ("left", "right"))
    return beaten / (2 * len(negative) * len(positive))


def aupr(labels: ArrayLike, scores: ArrayLike, *, ignore_class: int | None = None) -> float:
    """Average precision: the mean, over the positives, of the precision at their scores.

    Unlike `auroc`, it shows how many false alarms a rare positive class comes with.

    >>> round(aupr([0, 0, 1, 1], [0.1, 0.4, 0.35, 0.8]), 3)
    0.833

    Args:
        labels: 1 or True for a positive, such as an OOD input or a wrong prediction, and else 0.
        scores: One for each label. Higher means more likely positive.
        ignore_class: A label that marks what to leave out, such as void pixels.

    Returns:
        A number from 0 to 1. Higher is better, and guessing gives the share of positives.

    Raises:
        ValueError: If the labels are all alike, the shapes disagree, or a score is NaN.
    """
    negative, positive = _groups(labels, scores, ignore_class)
    true, false = _at_least(positive, positive), _at_least(negative, positive)
    return float(np.mean(true / (true + false)))


def fpr_at_tpr(
    labels: ArrayLike, scores: ArrayLike, tpr: float = 0.95, *, ignore_class: int | None = None
) -> float:
    """The lowest share of false alarms at which a share `tpr` of the positives is caught.

    >>> fpr_at_tpr([0, 0, 1, 1], [0.1, 0.4, 0.35, 0.8])
    0.5

    Args:
        labels: 1 or True for a positive, such as an OOD input or a wrong prediction, and else 0.
        scores: One for each label. Higher means more likely positive.
        tpr: The share of the positives to catch.
        ignore_class: A label that marks what to leave out, such as void pixels.

    Returns:
        A share of the negatives. Lower is better.

    Raises:
        ValueError: If the labels are all alike, the shapes disagree, or a score is NaN.
    """
    if tpr != 1:
        check_fraction("tpr", tpr)
    negative, positive = _groups(labels, scores, ignore_class)
    needed = (np.arange(len(positive) + 1) / len(positive)).searchsorted(tpr)
    return float(_at_least(negative, positive[-needed]) / len(negative))


def roc_curve(labels: ArrayLike, scores: ArrayLike, *, ignore_class: int | None = None) -> RocCurve:
    """The false and true positive rates at every threshold.

    >>> roc_curve([0, 1], [0.2, 0.9])
    RocCurve(fpr=array([0., 0., 1.]), tpr=array([0., 1., 1.]))

    Args:
        labels: 1 or True for a positive, such as an OOD input or a wrong prediction, and else 0.
        scores: One for each label. Higher means more likely positive.
        ignore_class: A label that marks what to leave out, such as void pixels.

    Returns:
        The pair `(fpr, tpr)`, which runs from (0, 0) to (1, 1).

    Raises:
        ValueError: If the labels are all alike, the shapes disagree, or a score is NaN.
    """
    groups = _groups(labels, scores, ignore_class)
    thresholds = np.unique(np.concatenate(groups))
    fpr, tpr = (np.append(_at_least(group, thresholds) / len(group), 0)[::-1] for group in groups)
    return RocCurve(fpr, tpr)


def risk_coverage_curve(losses: ArrayLike, scores: ArrayLike) -> RiskCoverageCurve:
    """The mean loss among accepted inputs, as ever less certain ones are accepted.

    Where equal scores straddle the cut, the risk is the mean over all the ways to order them.

    >>> risk_coverage_curve([0, 1], [0.2, 0.9])
    RiskCoverageCurve(coverage=array([0.5, 1. ]), risk=array([0. , 0.5]))

    Args:
        losses: One for each input: True for a wrong class, say, or an absolute error.
        scores: One for each input. Those with the highest are refused first.

    Returns:
        The pair `(coverage, risk)`, with a point for each input.

    Raises:
        ValueError: If the shapes disagree, or a value is NaN.
    """
    losses, scores = _elements("losses", losses, scores, None)
    cost, values = as_column("losses", losses), as_column("scores", scores, infinite=True)
    check_rows(losses=cost, scores=values)
    order = values.argsort()
    ordered = values[order]
    ends = np.flatnonzero(np.append(ordered[1:] != ordered[:-1], True))
    accepted = np.arange(1, len(order) + 1)
    totals = cost[order].cumsum(dtype=np.float64)
    if len(ends) < len(order):
        totals = np.interp(accepted, np.append(0, ends + 1), np.append(0, totals[ends]))
    return RiskCoverageCurve(accepted / len(order), totals / accepted)


def aurc(losses: ArrayLike, scores: ArrayLike) -> float:
    """The area under `risk_coverage_curve`: the mean risk over all shares accepted.

    Geifman et al. (2019), arXiv:1805.08206.

    >>> aurc([0, 1], [0.2, 0.9])
    0.25

    Args:
        losses: One for each input: True for a wrong class, say, or an absolute error.
        scores: One for each input. Those with the highest are refused first.

    Returns:
        The area, in the unit of the losses. Lower is better.

    Raises:
        ValueError: If the shapes disagree, or a value is NaN.
    """
    return float(risk_coverage_curve(losses, scores).risk.mean())


def _groups(
    labels: ArrayLike, scores: ArrayLike, ignore_class: int | None
) -> tuple[np.ndarray, np.ndarray]:
    """The sorted scores of the negatives and of the positives."""
    labels, scores = _elements("labels", labels, scores, ignore_class)
    positive, values = as_flags("labels", labels), as_column("scores", scores, infinite=True)
    check_rows(labels=positive, scores=values)
    if positive.all() or not positive.any():
        raise ValueError(
            f"labels must hold both 0 and 1, but all {len(positive)} are {int(positive[0])}."
        )
    return np.sort(values[~positive]), np.sort(values[positive])


def _elements(
    name: str, truth: ArrayLike, scores: ArrayLike, ignore_class: int | None
) -> tuple[np.ndarray, np.ndarray]:
    """Maps of one shape as columns, less what is ignored. Other arrays stay as they are."""
    check_ignored(ignore_class)
    first, second = as_array(name, truth), as_array("scores", scores)
    if first.squeeze().shape != second.squeeze().shape or len(first) != len(second):
        return first, second
    counted = slice(None) if ignore_class is None else first.ravel() != np.int64(ignore_class)
    return first.ravel()[counted], second.ravel()[counted]


def _at_least(ordered: np.ndarray, thresholds: np.ndarray) -> np.ndarray:
    """How many of the `ordered` values reach each threshold."""
    return len(ordered) - ordered.searchsorted(thresholds)
