"""Jumps from one level to another, which may follow each other within a window.

A pooled read-out follows a jump at the cost of one bad prediction, and a second jump spoils the
separate ones. So the windows' own comparison can miss what anyone sees in a plot.
"""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy import ndimage

_SHORTEST_SIDE = 8
_SAME_SHAPE = 0.8


def side_of(window: int) -> int:
    """How many values on each side of a jump must be level."""
    return max(_SHORTEST_SIDE, window // 4)


def jump_scores(values: np.ndarray, window: int, above: float) -> np.ndarray:
    """2 log of the likelihood ratio of two levels to a line or one autoregression, at each jump.

    It is 0 at all other times, where it is not `above` a score, and at the edges of a rhythm.
    """
    side = side_of(window)
    clock, last = np.arange(len(values)), np.r_[values[0], values[:-1]]

    def mean(terms: np.ndarray) -> np.ndarray:
        return ndimage.uniform_filter1d(terms, 2 * side)

    def weighted(weights: np.ndarray) -> np.ndarray:
        return ndimage.correlate1d(values, weights / (2 * side * weights.std()))

    ramp = np.arange(2 * side) - side + 0.5
    step, slope = weighted(np.sign(ramp)), weighted(ramp)
    least = 1e-15 * len(values)  # the rounding of the running sums
    spread = mean(values**2) - mean(values) ** 2
    shared = mean(values * last) - mean(values) * mean(last)
    by_last = shared**2 / np.maximum(mean(last**2) - mean(last) ** 2, least)
    of_one = np.maximum(spread - np.maximum(by_last, slope**2), least)
    scores = (2 * side - 3) * np.log(of_one / np.maximum(spread - step**2, least))
    is_peak = (scores > above) & (scores == ndimage.maximum_filter1d(scores, 2 * side + 1))
    is_peak &= (clock >= window) & (clock <= len(values) - window)
    for time in np.flatnonzero(is_peak).tolist():
        is_peak[time] = not _repeats(step, time, window)
    return np.where(is_peak, scores, 0)


def _repeats(steps: np.ndarray, time: int, window: int) -> bool:
    """Whether the steps around a time come again within two windows, as a square wave's do."""
    start = max(0, time - 3 * window)
    stretches = sliding_window_view(steps[start : time + 3 * window], 2 * window)
    lags = np.arange(len(stretches)) + start - (time - window)
    own, others = steps[time - window : time + window], stretches[abs(lags) >= 2 * side_of(window)]
    return bool((others @ own > _SAME_SHAPE * np.maximum(own @ own, (others**2).sum(axis=1))).any())
