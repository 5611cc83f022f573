"""The temperature that makes a classifier's logits most likely."""

import functools
import warnings

import numpy as np
from numpy.typing import ArrayLike

from uncertainty_suite.metrics.inputs import as_floats, as_labels

_LOWEST, _HIGHEST = 1e-4, 1e4


def fit_temperature(logits: ArrayLike, labels: ArrayLike) -> float:
    """Return the T that minimises the negative log-likelihood of `softmax(logits / T)`.

    `logits` is `(inputs, classes)`; logarithms of probabilities serve too. When no input is
    misclassified the likelihood only grows as T falls to 0, which would make the model certain
    of everything, so T stays at 1 with a warning. Guo et al. (2017), arXiv:1706.04599.

    >>> round(fit_temperature([[0.0, 2.0]] * 4, [1, 1, 1, 0]), 3)  # 2 / ln 3
    1.82
    """
    values = as_floats("logits", logits)
    if values.ndim != 2 or values.shape[1] < 2:
        raise ValueError(f"logits must have shape (inputs, classes), got {values.shape}.")
    temperature = optimal_temperature(values, as_labels(labels, values))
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
    observed = gaps[labels, np.arange(len(labels))].sum(dtype=np.float64)
    if observed == 0:
        return None
    weights = np.empty_like(gaps)

    @functools.cache
    def excess(log_temperature: float) -> float:
        """The expected logit less the true one: the slope of the loss in 1/T, which is convex."""
        np.multiply(gaps, float(np.exp(-log_temperature)), out=weights)
        np.exp(weights.clip(-70, 0, out=weights), out=weights)  # subnormal numbers are slow
        expected = np.einsum("cn,cn->n", weights, gaps) / weights.sum(axis=0)
        return float(expected.sum(dtype=np.float64) - observed)

    step = np.log(4) if excess(0) > 0 else -np.log(4)
    near = 0.0
    while excess(near + step) * step > 0:
        near += step
        if not np.log(_LOWEST) < near < np.log(_HIGHEST):
            return _HIGHEST if step > 0 else _LOWEST
    return float(np.exp(brentq(excess, near, near + step, xtol=1e-6)))
