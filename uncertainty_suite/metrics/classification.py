"""How good a classifier's probabilities and prediction sets are.

In maps and sequences, every position counts as an input. So does each of several sigmoid units.
"""

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from uncertainty_suite.core import trees
from uncertainty_suite.core.checks import check_count
from uncertainty_suite.core.display import as_html, frame_of
from uncertainty_suite.metrics.inputs import as_array, as_labels, pick
from uncertainty_suite.metrics.pieces import labelled_positions, pieces

if TYPE_CHECKING:
    import pandas as pd


class Reliability(NamedTuple):
    """What `reliability_curve` returns: three arrays with an entry for each bin that is not empty.

    Args:
        confidence: The mean top probability. For sigmoid units, the mean probability of class 1.
        accuracy: The share of right predictions. For sigmoid units, the share of class 1.
        inputs: How many inputs the bin holds.
    """

    confidence: np.ndarray
    accuracy: np.ndarray
    inputs: np.ndarray

    @property
    def error(self) -> float:
        """The calibration error: the gap between confidence and accuracy, averaged over inputs."""
        return float(np.average(abs(self.confidence - self.accuracy), weights=self.inputs))

    def to_frame(self) -> "pd.DataFrame":
        """A table with a row for each bin."""
        return frame_of(self._asdict(), row_name="bin")

    def _repr_html_(self) -> str:
        return as_html(self.to_frame())


def accuracy(labels: ArrayLike, probs: ArrayLike, *, ignore_class: int | None = None) -> float:
    """The share of inputs whose most probable class is the true one.

    >>> accuracy([0, 1], [[0.9, 0.1], [0.6, 0.4]])
    0.5

    Args:
        labels: The true classes, as numbers or one-hot rows; or a 0 or 1 for each sigmoid unit.
        probs: Probabilities `(inputs, ..., classes)`, or one for each sigmoid unit. Samples on
            axis 1 are averaged.
        ignore_class: A label that marks what to leave out, such as void pixels.

    Returns:
        A share from 0 to 1.

    Raises:
        ValueError: If the shapes disagree, a value is NaN, or `probs` are no probabilities.
    """
    return _mean(lambda truth, p: p.argmax(axis=1) == truth, labels, probs, ignore_class)


def nll(labels: ArrayLike, probs: ArrayLike, *, ignore_class: int | None = None) -> float:
    """The negative log-likelihood: the mean of −ln p(true class).

    A probability below float32's smallest normal number, 0 included, costs 87.3.

    >>> round(nll([0, 1], [[0.5, 0.5], [0.5, 0.5]]), 3)
    0.693

    Args:
        labels: The true classes, as numbers or one-hot rows; or a 0 or 1 for each sigmoid unit.
        probs: Probabilities `(inputs, ..., classes)`, or one for each sigmoid unit. Samples on
            axis 1 are averaged.
        ignore_class: A label that marks what to leave out, such as void pixels.

    Returns:
        The loss in nats. Lower is better.

    Raises:
        ValueError: If the shapes disagree, a value is NaN, or `probs` are no probabilities.
    """

    def loss(truth: np.ndarray, p: np.ndarray) -> np.ndarray:
        return -np.log(pick(truth, p).clip(np.finfo(np.float32).tiny), dtype=np.float64)

    return _mean(loss, labels, probs, ignore_class)


def brier_score(labels: ArrayLike, probs: ArrayLike, *, ignore_class: int | None = None) -> float:
    """The mean squared error of the probabilities: Σ (p − one-hot label)², over all classes.

    >>> brier_score([0], [[0.5, 0.5]])
    0.5

    Args:
        labels: The true classes, as numbers or one-hot rows; or a 0 or 1 for each sigmoid unit.
        probs: Probabilities `(inputs, ..., classes)`, or one for each sigmoid unit. Samples on
            axis 1 are averaged.
        ignore_class: A label that marks what to leave out, such as void pixels.

    Returns:
        A number from 0 to 2, also for two classes, where scikit-learn gives half. Lower is better.

    Raises:
        ValueError: If the shapes disagree, a value is NaN, or `probs` are no probabilities.
    """

    def loss(truth: np.ndarray, p: np.ndarray) -> np.ndarray:
        return np.einsum("nc,nc->n", p, p, dtype=np.float64) - 2 * pick(truth, p) + 1

    return _mean(loss, labels, probs, ignore_class)


def reliability_curve(
    labels: ArrayLike,
    probs: ArrayLike,
    bins: int = 15,
    adaptive: bool = False,
    *,
    ignore_class: int | None = None,
) -> Reliability:
    """Bin the inputs by their top probability, and measure the accuracy in each bin.

    With one probability for each input or sigmoid unit, it bins by that probability, and measures
    how often class 1 is true. Equal probabilities always share a bin, so the order of the rows
    does not matter.

    >>> reliability_curve([0, 1, 1, 1], [0.25, 0.25, 0.75, 0.75], bins=2).accuracy
    array([0.5, 1. ])

    Args:
        labels: The true classes, as numbers or one-hot rows; or a 0 or 1 for each sigmoid unit.
        probs: Probabilities `(inputs, ..., classes)`, or one for each sigmoid unit. Samples on
            axis 1 are averaged.
        bins: The number of bins.
        adaptive: Make bins that hold equal numbers of inputs, and do not split [0, 1] evenly.
        ignore_class: A label that marks what to leave out, such as void pixels.

    Returns:
        The triple `(confidence, accuracy, inputs)`, with an entry for each bin that is not empty.

    Raises:
        ValueError: If the shapes disagree, a value is NaN, or `probs` are no probabilities.
    """
    bins = check_count("bins", bins)

    def claims() -> Iterator[tuple[np.ndarray, np.ndarray]]:
        for piece in pieces(labels, probs, ignore_class):
            claimed = np.ones_like(piece.truth) if piece.of_units else piece.probs.argmax(axis=1)
            yield pick(claimed, piece.probs), claimed == piece.truth

    edges = np.arange(1, bins) / bins
    found = list(claims()) if adaptive else claims()  # adaptive bins need a second pass
    if adaptive:
        ordered = np.concatenate([confidence for confidence, _ in found])
        ordered.sort()
        edges = np.array([part[0] for part in np.array_split(ordered, min(bins, len(ordered)))[1:]])
    totals = np.zeros((3, bins))
    for confidence, hits in found:
        index = edges.astype(confidence.dtype).searchsorted(confidence, side="right")
        totals += [np.bincount(index, weights, bins) for weights in (confidence, hits, None)]
    confidence, hits, sizes = totals[:, totals[2] > 0]
    return Reliability(confidence / sizes, hits / sizes, sizes.astype(np.int64))


def calibration_error(
    labels: ArrayLike,
    probs: ArrayLike,
    bins: int = 15,
    adaptive: bool = False,
    *,
    ignore_class: int | None = None,
) -> float:
    """The expected calibration error: the mean |confidence − accuracy| of `reliability_curve`.

    Of several classes, it judges the highest probability. To judge that of one class, such as a
    rare one, pass `labels == c` and `probs[:, c]`.

    >>> round(calibration_error([0, 1], [[0.9, 0.1], [0.9, 0.1]]), 3)
    0.4

    Args:
        labels: The true classes, as numbers or one-hot rows; or a 0 or 1 for each sigmoid unit.
        probs: Probabilities `(inputs, ..., classes)`, or one for each sigmoid unit. Samples on
            axis 1 are averaged.
        bins: The number of bins.
        adaptive: Make bins that hold equal numbers of inputs, and do not split [0, 1] evenly.
        ignore_class: A label that marks what to leave out, such as void pixels.

    Returns:
        A number from 0 to 1. Lower is better.

    Raises:
        ValueError: If the shapes disagree, a value is NaN, or `probs` are no probabilities.
    """
    return reliability_curve(labels, probs, bins, adaptive, ignore_class=ignore_class).error


def set_coverage(labels: ArrayLike, sets: ArrayLike, *, ignore_class: int | None = None) -> float:
    """The share of prediction sets that hold the true class.

    >>> set_coverage([0, 1], [[True, False], [True, False]])
    0.5

    Args:
        labels: The true classes, as numbers or one-hot rows.
        sets: Booleans `(inputs, ..., classes)`, as `ConformalClassifier.predict` returns.
        ignore_class: A label that marks what to leave out, such as void pixels.

    Returns:
        A share from 0 to 1.

    Raises:
        ValueError: If `sets` are no booleans, or the shapes disagree.
    """
    members = as_sets(sets)
    if members.ndim == 2 and ignore_class is None:
        return float(pick(as_labels(labels, members), members).mean())
    found = labelled_positions(
        as_array("labels", labels), members, members.shape, False, ignore_class
    )
    counts = [
        (pick(truth, members[rows][counted]).sum(), len(truth)) for truth, rows, counted in found
    ]
    return float(np.divide(*np.sum(counts, axis=0)))


def set_size(sets: ArrayLike) -> float:
    """The mean number of classes in a prediction set.

    >>> set_size([[True, False], [True, True]])
    1.5

    Args:
        sets: Booleans `(inputs, ..., classes)`, as `ConformalClassifier.predict` returns.

    Returns:
        The mean size. At the same coverage, lower is better.

    Raises:
        ValueError: If `sets` are no booleans.
    """
    members = as_sets(sets)
    return float(np.count_nonzero(members) * members.shape[-1] / members.size)


def as_sets(sets: ArrayLike) -> np.ndarray:
    """Return prediction sets as an array, if they are booleans with the classes last."""
    members = trees.to_numpy(sets)
    if members.dtype != bool or members.ndim < 2 or members.size == 0:
        raise ValueError(
            f"sets must be booleans of shape (inputs, classes), as ConformalClassifier.predict "
            f"returns, got {members.dtype} of shape {members.shape}."
        )
    return members


def _mean(
    loss: Callable[[np.ndarray, np.ndarray], Any],
    labels: ArrayLike,
    probs: ArrayLike,
    ignore_class: int | None,
) -> float:
    """The mean of `loss(classes, probabilities)` over all decisions."""
    found = pieces(labels, probs, ignore_class)
    totals = [(loss(piece.truth, piece.probs).sum(), len(piece.truth)) for piece in found]
    return float(np.divide(*np.sum(totals, axis=0)))
