"""How good a classifier's probabilities and prediction sets are.

`labels` holds class indices or one-hot rows. `probs` is `(inputs, classes)`, or
`(inputs, samples, classes)`, which is averaged, or one probability of class 1 for each input.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from uncertainty_suite.core.checks import check_count
from uncertainty_suite.metrics.inputs import as_labels, as_probabilities, pick


class Reliability(NamedTuple):
    """The mean top probability, the accuracy and the size of each bin that holds an input."""

    confidence: np.ndarray
    accuracy: np.ndarray
    inputs: np.ndarray

    @property
    def error(self) -> float:
        """The gap between confidence and accuracy, averaged over the inputs."""
        return float(np.average(abs(self.confidence - self.accuracy), weights=self.inputs))


def accuracy(labels: ArrayLike, probs: ArrayLike) -> float:
    """The share of inputs whose most probable class is the true one."""
    truth, p = _read(labels, probs)
    return float(np.mean(p.argmax(axis=1) == truth))


def nll(labels: ArrayLike, probs: ArrayLike) -> float:
    """The mean of −ln p(true class), in nats.

    A probability below float32's smallest normal number, 0 included, costs 87.3.

    >>> round(nll([0, 1], [[0.5, 0.5], [0.5, 0.5]]), 3)
    0.693
    """
    true = pick(*_read(labels, probs))
    return float(-np.log(true.clip(np.finfo(np.float32).tiny), dtype=np.float64).mean())


def brier_score(labels: ArrayLike, probs: ArrayLike) -> float:
    """The mean of Σ (p − one-hot label)², from 0 to 2 whatever the number of classes.

    >>> brier_score([0], [[0.5, 0.5]])
    0.5
    """
    truth, p = _read(labels, probs)
    squares = np.einsum("nc,nc->n", p, p, dtype=np.float64)
    return float(np.mean(squares - 2 * pick(truth, p) + 1))


def reliability_curve(
    labels: ArrayLike, probs: ArrayLike, bins: int = 15, adaptive: bool = False
) -> Reliability:
    """Bin the inputs by their top probability, and measure the accuracy in each bin.

    Bins split [0, 1] evenly or, if `adaptive`, hold equal numbers of inputs. Equal probabilities
    always share a bin, so the order of the rows does not matter.
    """
    bins = check_count("bins", bins)
    truth, p = _read(labels, probs)
    predicted = p.argmax(axis=1)
    confidence = pick(predicted, p)
    if adaptive:
        parts = np.array_split(np.sort(confidence), min(bins, len(p)))
        edges = np.array([part[0] for part in parts[1:]])
    else:
        edges = (np.arange(1, bins) / bins).astype(confidence.dtype)
    index = edges.searchsorted(confidence, side="right")
    sizes = np.bincount(index)
    means = (np.bincount(index, v)[sizes > 0] for v in (confidence, predicted == truth))
    mean_confidence, mean_accuracy = (total / sizes[sizes > 0] for total in means)
    return Reliability(mean_confidence, mean_accuracy, sizes[sizes > 0])


def calibration_error(
    labels: ArrayLike, probs: ArrayLike, bins: int = 15, adaptive: bool = False
) -> float:
    """The expected calibration error: the mean |confidence − accuracy| of `reliability_curve`.

    >>> round(calibration_error([0, 1], [[0.9, 0.1], [0.9, 0.1]]), 3)
    0.4
    """
    return reliability_curve(labels, probs, bins, adaptive).error


def set_coverage(labels: ArrayLike, sets: ArrayLike) -> float:
    """The share of boolean `(inputs, classes)` prediction sets that hold the true class."""
    members = _as_sets(sets)
    return float(pick(as_labels(labels, members), members).mean())


def set_size(sets: ArrayLike) -> float:
    """The mean number of classes in boolean `(inputs, classes)` prediction sets."""
    members = _as_sets(sets)
    return float(np.count_nonzero(members) / len(members))


def _read(labels: ArrayLike, probs: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
    p = as_probabilities(probs, "Pass the labels first, and apply a softmax to logits.")
    return as_labels(labels, p), p


def _as_sets(sets: ArrayLike) -> np.ndarray:
    members = np.asarray(sets)
    if members.dtype != bool or members.ndim != 2 or members.size == 0:
        raise ValueError(
            f"sets must be booleans of shape (inputs, classes), as ConformalClassifier.predict "
            f"returns, got {members.dtype} of shape {members.shape}."
        )
    return members
