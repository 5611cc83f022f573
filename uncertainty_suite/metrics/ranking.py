"""How well a score tells two groups apart, and what is gained by refusing the highest scores.

Label 1 is the positive class (out of distribution, or misclassified), and a higher score is more
suspicious. Every distinct score is a threshold, so results are exact. Scores may be infinite.
`losses` holds a loss for each input: True for a wrong class, say, or an absolute error.
In maps of one shape, each element counts as an input, unless its label is `ignore_class`.
"""

import numpy as np
from numpy.typing import ArrayLike

from uncertainty_suite.core.checks import check_fraction
from uncertainty_suite.metrics.inputs import as_array, as_column, as_flags, check_rows
from uncertainty_suite.metrics.layout import check_ignored


def auroc(labels: ArrayLike, scores: ArrayLike, *, ignore_class: int | None = None) -> float:
    """The chance that a positive outscores a negative, a tie counting half.

    >>> auroc([0, 0, 1, 1], [0.1, 0.4, 0.35, 0.8])
    0.75
    """
    negative, positive = _groups(labels, scores, ignore_class)
    beaten = sum(int(negative.searchsorted(positive, side).sum()) for side in ("left", "right"))
    return beaten / (2 * len(negative) * len(positive))


def aupr(labels: ArrayLike, scores: ArrayLike, *, ignore_class: int | None = None) -> float:
    """Average precision: the mean, over the positives, of the precision at their scores.

    >>> round(aupr([0, 0, 1, 1], [0.1, 0.4, 0.35, 0.8]), 3)
    0.833
    """
    negative, positive = _groups(labels, scores, ignore_class)
    true, false = _at_least(positive, positive), _at_least(negative, positive)
    return float(np.mean(true / (true + false)))


def fpr_at_tpr(
    labels: ArrayLike, scores: ArrayLike, tpr: float = 0.95, *, ignore_class: int | None = None
) -> float:
    """The lowest share of false alarms at which `tpr` of the positives are caught.

    >>> fpr_at_tpr([0, 0, 1, 1], [0.1, 0.4, 0.35, 0.8])
    0.5
    """
    if tpr != 1:
        check_fraction("tpr", tpr)
    negative, positive = _groups(labels, scores, ignore_class)
    needed = (np.arange(len(positive) + 1) / len(positive)).searchsorted(tpr)
    return float(_at_least(negative, positive[-needed]) / len(negative))


def roc_curve(
    labels: ArrayLike, scores: ArrayLike, *, ignore_class: int | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """The false and true positive rates at every threshold, from (0, 0) to (1, 1)."""
    groups = _groups(labels, scores, ignore_class)
    thresholds = np.unique(np.concatenate(groups))
    fpr, tpr = (np.append(_at_least(group, thresholds) / len(group), 0)[::-1] for group in groups)
    return fpr, tpr


def risk_coverage_curve(losses: ArrayLike, scores: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
    """Return the share of inputs accepted, 1/n to 1, and the mean loss among them.

    Where equal scores straddle the cut, the risk is the mean over all the ways to order them.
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
    return accepted / len(order), totals / accepted


def aurc(losses: ArrayLike, scores: ArrayLike) -> float:
    """The area under the risk–coverage curve: the mean risk over all coverages. Lower is better.

    Geifman et al. (2019), arXiv:1805.08206.

    >>> aurc([0, 1], [0.2, 0.9])
    0.25
    """
    return float(risk_coverage_curve(losses, scores)[1].mean())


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
    return len(ordered) - ordered.searchsorted(thresholds)
