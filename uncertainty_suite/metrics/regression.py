"""How good a regressor's distributions and intervals are, averaged over all output elements."""

import numpy as np
from numpy.typing import ArrayLike

from uncertainty_suite.metrics.inputs import as_floats, as_spread, as_targets, shaped_like


def gaussian_nll(targets: ArrayLike, mean: ArrayLike, std: ArrayLike) -> float:
    """The mean of −ln N(target; mean, std²), in nats. It is infinite if any `std` is 0.

    >>> round(gaussian_nll([1.0], [1.0], [1.0]), 3)
    0.919
    """
    centre = as_floats("mean", mean).astype(np.float64)
    truth, spread = as_targets("targets", targets, centre), as_spread(std, centre)
    if spread.min() == 0:
        return np.inf
    deviation = (truth - centre) / spread
    return float(np.mean(deviation**2 / 2 + np.log(spread)) + np.log(2 * np.pi) / 2)


def interval_coverage(targets: ArrayLike, lower: ArrayLike, upper: ArrayLike) -> float:
    """The share of targets with `lower <= target <= upper`."""
    low, high = _as_interval(lower, upper)
    truth = as_targets("targets", targets, low)
    return float(np.mean((low <= truth) & (truth <= high)))


def interval_width(lower: ArrayLike, upper: ArrayLike) -> float:
    """The mean of `upper − lower`."""
    low, high = _as_interval(lower, upper)
    return float(np.mean(high - low, dtype=np.float64))


def _as_interval(lower: ArrayLike, upper: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
    low = as_floats("lower", lower, infinite=True)
    high = shaped_like("upper", as_floats("upper", upper, infinite=True), low)
    if (low > high).any():
        row = np.argwhere(low > high)[0, 0]
        raise ValueError(f"lower exceeds upper in row {row}. Check the order of the arguments.")
    return low, high
