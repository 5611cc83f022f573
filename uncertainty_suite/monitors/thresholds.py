"""How a threshold is found from scores. An alarm is `score > threshold`."""

from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike

from uncertainty_suite.calibration.ranks import covering_rank
from uncertainty_suite.core.checks import check_fraction

if TYPE_CHECKING:
    from uncertainty_suite.monitors.base import Monitor


def set_learned_threshold(monitor: "Monitor", threshold: float) -> None:
    """Set a threshold that was found from data. Unlike a user's own, it stays out of clones."""
    monitor.set_parameters({"threshold": threshold})
    monitor._threshold_is_given = False


def threshold_at(scores: ArrayLike, false_alarm_rate: float = 0.05) -> float:
    """The lowest threshold that fresh normal rows exceed at most at a given rate, on average.

    >>> threshold_at(range(1, 20), false_alarm_rate=0.1)
    18.0

    Args:
        scores: Those of n normal rows that the monitor was not fitted on.
        false_alarm_rate: The share of fresh normal rows that may exceed it. Ties only lower that.

    Returns:
        The ⌈(n + 1)(1 − rate)⌉-th smallest score.

    Raises:
        ValueError: If there are too few scores for the rate, or too many infinite ones.
    """
    rate = check_fraction("false_alarm_rate", false_alarm_rate)
    if np.ndim(scores) != 1:
        raise ValueError(f"Expected one score for each row, got shape {np.shape(scores)}.")
    scores = np.sort(np.asarray(scores, dtype=float))
    threshold = float(scores[covering_rank(len(scores), rate, "false_alarm_rate") - 1])
    if not np.isfinite(threshold):
        raise ValueError(
            f"{np.sum(~np.isfinite(scores))} of {len(scores)} rows always raise an alarm (they "
            "hold NaN or infinity, or fall in a class that the training data lacks), which is "
            f"more than a false-alarm rate of {rate:g} allows. Calibrate on clean, normal rows."
        )
    return threshold


def clear_of_ties(threshold: float, scores: np.ndarray, least: int = 2) -> float:
    """Raise a threshold slightly if `least` scores are equal to it, but not up to the next score.

    A compiled program rounds differently from NumPy. Without this margin, a threshold that was set
    in one of them could turn all the tied rows into alarms in the other. A score near 0 may be the
    difference of large terms and have their error, so the margin also follows the scores' range.

    >>> clear_of_ties(0.0, np.array([-1.0, 0.0, 0.0, 1.0]))
    0.001
    """
    if (tied := np.count_nonzero(scores == threshold)) < least:
        return threshold
    gap = scores[scores > threshold].min(initial=np.inf) - threshold
    margin = 8e-7 * abs(threshold)  # a single row gets only a few rounding steps
    if tied > 1:
        lowest = scores.min(where=np.isfinite(scores), initial=threshold)
        margin = max(1e-5 * abs(threshold), 1e-3 * (threshold - lowest))
    return float(threshold + min(margin, gap / 2))


def most_accurate_threshold(labels: ArrayLike, scores: np.ndarray) -> float:
    """The lowest of the thresholds that tell label 1 from label 0 most accurately.

    It lies halfway between two neighbouring scores, where there are two.

    >>> most_accurate_threshold([0, 0, 1, 1], np.array([1.0, 2.0, 4.0, 5.0]))
    3.0
    """
    labels = np.ravel(labels)
    if len(labels) != len(scores):
        raise ValueError(f"Expected one label for each of {len(scores)} rows, got {len(labels)}.")
    if set(np.unique(labels).tolist()) != {0, 1}:
        raise ValueError(
            "Expected labels of both kinds, 0 for in-distribution and 1 for out-of-distribution, "
            f"got {np.unique(labels)[:10].tolist()}. With normal rows alone, use calibrate."
        )
    finite = np.isfinite(scores)
    if not finite.any():
        raise ValueError("Every row holds NaN or infinity, so no threshold tells them apart.")
    values, place = np.unique(scores[finite], return_inverse=True)
    gain = np.cumsum(np.bincount(place, np.where(labels[finite], -1, 1)))
    best = int(gain.argmax())
    if gain[best] <= 0:
        return float(np.nextafter(values[0], -np.inf))
    middle = values[best : best + 2].mean()
    return float(middle if middle < values[min(best + 1, len(values) - 1)] else values[best])
