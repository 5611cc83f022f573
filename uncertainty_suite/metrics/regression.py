"""How good a regressor's distributions and intervals are, averaged over all output elements."""

import numpy as np
from numpy.typing import ArrayLike

from uncertainty_suite.core.checks import check_fraction
from uncertainty_suite.metrics.inputs import as_floats, as_spread, as_targets, shaped_like


def gaussian_nll(targets: ArrayLike, mean: ArrayLike, std: ArrayLike) -> float:
    """The negative log-likelihood of Gaussian predictions: the mean of −ln N(target; mean, std²).

    >>> round(gaussian_nll([1.0], [1.0], [1.0]), 3)
    0.919

    Args:
        targets: The true values.
        mean: The predictions, in the same shape.
        std: Their standard deviations, or one number for all.

    Returns:
        The loss in nats. Lower is better. It is infinite if any `std` is 0.

    Raises:
        ValueError: If the shapes disagree, a value is NaN, or a `std` is negative.
    """
    errors, spread = _as_gaussian(targets, mean, std)
    if spread.min() == 0:
        return np.inf
    return float(np.mean((errors / spread) ** 2 / 2 + np.log(spread)) + np.log(2 * np.pi) / 2)


def gaussian_crps(targets: ArrayLike, mean: ArrayLike, std: ArrayLike) -> float:
    """The mean continuous ranked probability score of N(mean, std²).

    That is the integral of the squared gap between the predicted distribution function and a step
    at the target. With a `std` of 0 it is the absolute error. One bad row sways it far less than
    it sways the NLL. Gneiting and Raftery (2007).

    >>> round(gaussian_crps([1.0], [1.0], [1.0]), 3)
    0.234

    Args:
        targets: The true values.
        mean: The predictions, in the same shape.
        std: Their standard deviations, or one number for all.

    Returns:
        The score, in the targets' units. Lower is better.

    Raises:
        ValueError: If the shapes disagree, a value is NaN, or a `std` is negative.
    """
    from scipy.special import erf

    errors, spread = _as_gaussian(targets, mean, std)
    with np.errstate(over="ignore"):
        z = np.divide(errors, spread, out=np.full_like(errors, np.inf), where=spread > 0)
        near = np.sqrt(2) * np.exp(-z * z / 2) - 1
    return float(np.mean(errors * erf(z / np.sqrt(2)) + spread * near / np.sqrt(np.pi)))


def interval_coverage(targets: ArrayLike, lower: ArrayLike, upper: ArrayLike) -> float:
    """The share of targets with `lower <= target <= upper`.

    >>> interval_coverage([1.0, 3.0], [0.0, 0.0], [2.0, 2.0])
    0.5

    Args:
        targets: The true values.
        lower, upper: The ends of the intervals, which may be infinite.

    Returns:
        A share from 0 to 1.

    Raises:
        ValueError: If the shapes disagree, a value is NaN, or `lower` exceeds `upper`.
    """
    low, high = _as_interval(lower, upper)
    truth = as_targets("targets", targets, low)
    return float(np.mean((low <= truth) & (truth <= high)))


def interval_width(lower: ArrayLike, upper: ArrayLike) -> float:
    """The mean of `upper − lower`.

    Args:
        lower, upper: The ends of the intervals, which may be infinite.

    Returns:
        The mean width. At the same coverage, lower is better.

    Raises:
        ValueError: If the shapes disagree, a value is NaN, or `lower` exceeds `upper`.
    """
    low, high = _as_interval(lower, upper)
    return float(np.mean(high - low, dtype=np.float64))


def interval_score(
    targets: ArrayLike, lower: ArrayLike, upper: ArrayLike, alpha: float = 0.1
) -> float:
    """The mean width, plus `2 / alpha` times the mean distance by which targets lie outside.

    The true central `1 − alpha` intervals have the best score. Winkler (1972).

    >>> interval_score([1.0, 3.0], [0.0, 0.0], [2.0, 2.0], alpha=0.1)
    12.0

    Args:
        targets: The true values.
        lower, upper: The ends of the intervals, which may be infinite.
        alpha: The share of targets that the intervals are meant to miss.

    Returns:
        The score, in the targets' units. Lower is better.

    Raises:
        ValueError: If the shapes disagree, a value is NaN, or `lower` exceeds `upper`.
    """
    low, high = _as_interval(lower, upper)
    truth = as_targets("targets", targets, low)
    outside = np.mean(np.maximum(np.maximum(low - truth, truth - high), 0), dtype=np.float64)
    return interval_width(low, high) + 2 / check_fraction("alpha", alpha) * float(outside)


def _as_gaussian(
    targets: ArrayLike, mean: ArrayLike, std: ArrayLike
) -> tuple[np.ndarray, np.ndarray]:
    """The absolute errors, and the deviations."""
    centre = as_floats("mean", mean).astype(np.float64)
    return abs(as_targets("targets", targets, centre) - centre), as_spread(std, centre)


def _as_interval(lower: ArrayLike, upper: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
    low = as_floats("lower", lower, infinite=True)
    high = shaped_like("upper", as_floats("upper", upper, infinite=True), low)
    if (low > high).any():
        row = np.argwhere(low > high)[0, 0]
        raise ValueError(f"lower exceeds upper in row {row}. Check the order of the arguments.")
    return low, high
