"""The temperature that makes a classifier's logits most likely."""

import warnings

import numpy as np
from numpy.typing import ArrayLike

from uncertainty_suite.metrics.inputs import as_labels, as_numbers

_LOWEST, _HIGHEST = 1e-4, 1e4


def fit_temperature(logits: ArrayLike, labels: ArrayLike) -> float:
    """Return the T that minimises the negative log-likelihood of `softmax(logits / T)`.

    `logits` is `(inputs, classes)`; logarithms of probabilities serve too. When no input is
    misclassified the likelihood only grows as T falls to 0, which would make the model certain
    of everything, so T stays at 1 with a warning. Guo et al. (2017), arXiv:1706.04599.

    >>> round(fit_temperature([[0.0, 2.0]] * 4, [1, 1, 1, 0]), 3)  # 2 / ln 3
    1.82
    """
    from scipy.optimize import brentq

    values = as_numbers("logits", logits)
    if values.ndim != 2 or values.shape[1] < 2:
        raise ValueError(f"logits must have shape (inputs, classes), got {values.shape}.")
    truth = as_labels(labels, values)
    gaps = values.T.copy()  # with the classes first, sums over them are fast
    gaps -= gaps.max(axis=0)
    observed = gaps[truth, np.arange(len(truth))].sum(dtype=np.float64)
    if observed == 0:
        warnings.warn(
            f"The model gets all {len(truth)} inputs right, so they cannot show how overconfident "
            "it is, and the temperature stays at 1. Fit on more data that it was not trained on.",
            stacklevel=2,
        )
        return 1.0
    weights = np.empty_like(gaps)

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
