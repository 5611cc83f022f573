"""Formulas on the logits z, for arrays and for tensors.

Arrays are converted to double precision. Tensors stay in single precision, so each formula is
written in a form that loses no digits there.
"""

import numpy as np

from uncertainty_suite.metrics.inputs import fast_order
from uncertainty_suite.quantifiers.arrays import Array, is_top, namespace

LOG_OF_ZERO = -1e30
"""Finite, so that its product with a probability of 0 is 0."""


def two_sided(logits: Array) -> Array:
    """Write a single logit z on the last axis as the two classes (−z/2, z/2)."""
    if logits.shape[-1] > 1:
        return logits
    return namespace(logits).concatenate([-0.5 * logits, 0.5 * logits], axis=-1)


def below_top(logits: Array, temperature: float = 1.0) -> tuple[Array, Array]:
    """max z, and (z − max z) / T."""
    xp = namespace(logits)
    logits = logits.astype(float, order=fast_order(logits)) if xp is np else logits
    top = xp.max(logits, axis=1)
    return top, (logits - top[:, None]) / temperature


def odds_against(shifted: Array) -> Array:
    """(1 − max p) / max p, from logits whose largest is 0."""
    xp = namespace(shifted)
    return xp.sum(xp.where(is_top(shifted), 0.0, xp.exp(shifted)), axis=1)


def energy(logits: Array, temperature: float = 1.0) -> Array:
    """E(z) = T · log Σ exp(z / T)."""
    xp, (top, shifted) = namespace(logits), below_top(logits, temperature)
    return top + temperature * xp.log(xp.sum(xp.exp(shifted), axis=1))


def log_softmax(logits: Array) -> Array:
    """log p. That of the top class is not rounded to 0, however sure the model is.

    >>> log_softmax(np.array([[0.0, 50.0]]))
    array([[-5.00000000e+01, -1.92874985e-22]])
    """
    xp, (_, shifted) = namespace(logits), below_top(logits)
    return xp.maximum(shifted, LOG_OF_ZERO) - xp.log1p(odds_against(shifted))[:, None]


def log_of(probs: Array) -> Array:
    """log p, and `LOG_OF_ZERO` for p = 0."""
    xp, is_zero = namespace(probs), probs <= 0
    return xp.where(is_zero, LOG_OF_ZERO, xp.log(xp.where(is_zero, 1.0, probs)))
