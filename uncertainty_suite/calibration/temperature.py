"""Find the temperature that makes a classifier's probabilities the most likely."""

import functools
import warnings

import numpy as np
from numpy.typing import ArrayLike

from uncertainty_suite.metrics.inputs import as_floats, as_labels
from uncertainty_suite.quantifiers.arrays import Array, namespace

_LOWEST, _HIGHEST = 1e-4, 1e4  # the temperatures that are searched, for logits of a usual size
_LARGEST_LOGIT = 1e20  # times any scale that a fit finds, it is finite in single precision


def fit_temperature(logits: ArrayLike, labels: ArrayLike) -> float:
    """Find the T that minimises the negative log-likelihood of `softmax(logits / T)`.

    This is the fit of `TemperatureScaler` as a function. Guo et al. (2017), arXiv:1706.04599.

    >>> round(fit_temperature([[0.0, 2.0]] * 4, [1, 1, 1, 0]), 3)  # 2 / ln 3
    1.82

    Args:
        logits: Of shape `(inputs, classes)`. Logarithms of probabilities serve too.
        labels: Class numbers or one-hot rows.

    Returns:
        The temperature, which is above 1 for an overconfident model. If no input is misclassified,
        it is 1 with a warning, since the best fit would make the model certain of everything.

    Raises:
        ValueError: If a shape is wrong, or a value is NaN or infinite.
    """
    values = as_floats("logits", logits)
    if values.ndim != 2 or values.shape[1] < 2:
        raise ValueError(f"logits must have shape (inputs, classes), got {values.shape}.")
    temperature = optimal_temperature(within_range(values), as_labels(labels, values))
    if temperature is None:
        warnings.warn(
            f"The model gets all {len(values)} inputs right, so they cannot show how overconfident "
            "it is, and the temperature stays at 1. Fit on more data that it was not trained on.",
            stacklevel=2,
        )
    return temperature or 1.0


def optimal_temperature(logits: np.ndarray, labels: np.ndarray) -> float | None:
    """`fit_temperature` for checked arrays. None if no input is misclassified."""
    from scipy.optimize import brentq

    gaps = logits.T.copy()  # with the classes first, sums over them are fast
    gaps -= gaps.max(axis=0)
    of_truth = gaps[labels, np.arange(len(labels))]
    if (observed := of_truth.sum(dtype=np.float64)) == 0:
        return None
    mean_mistake = max(float(-observed / np.count_nonzero(of_truth)), 1e-12)
    # For logits of an unusual size, the search is centred on that size.
    unit = 1.0 if 1e-2 < mean_mistake < 1e3 else mean_mistake
    weights = np.empty_like(gaps)

    @functools.cache
    def excess(log_temperature: float) -> float:
        """The expected logit less the true one: the slope of the loss in 1/T, which is convex."""
        np.multiply(gaps, float(np.exp(-log_temperature)) / unit, out=weights)
        np.exp(weights.clip(-70, 0, out=weights), out=weights)  # subnormal numbers are slow
        expected = np.einsum("cn,cn->n", weights, gaps) / weights.sum(axis=0)
        return float(expected.sum(dtype=np.float64) - observed)

    step = np.log(4) if excess(0) > 0 else -np.log(4)
    near = 0.0  # step outwards until the slope changes its sign
    while excess(near + step) * step > 0:
        near += step
        if not np.log(_LOWEST) < near < np.log(_HIGHEST):
            return unit * (_HIGHEST if step > 0 else _LOWEST)
    return unit * float(np.exp(brentq(excess, near, near + step, xtol=1e-6)))


def within_range(logits: Array) -> Array:
    """Logits with the same softmax that no scale overflows. Only those beyond 1e20 change."""
    xp = namespace(logits)
    if xp is np and max(-logits.min(), logits.max()) <= _LARGEST_LOGIT:
        return logits
    excess = xp.abs(xp.max(logits, axis=-1, keepdims=True)) / _LARGEST_LOGIT
    return xp.maximum(logits / xp.maximum(excess, 1), -2 * _LARGEST_LOGIT)
