"""Put scores of any kind on one scale: −log of the share of normal rows that score as high."""

from typing import Any

import numpy as np

from uncertainty_suite.quantifiers.arrays import Array, namespace

Tail = dict[str, Any]
"""The `surprise` at some normal `scores`. Past the last, it rises by 1 with each `scale`."""

_KNOTS = 64


def fit_tail(scores: np.ndarray, weight: float = 1.0, from_share: float = 0.0) -> Tail:
    """Learn the surprise, −log p, at some of the normal scores, and its slope past the top 2%.

    Args:
        scores: Those of normal rows.
        weight: A factor for the surprise.
        from_share: This share of the lowest scores gets a surprise of 0.
    """
    scores, count = np.sort(scores.astype(float)), len(scores)
    body = count - max(count // 50, min(5, count // 2))
    ranks = np.unique(count - np.geomspace(count, count - body + 1, _KNOTS).round().astype(int))
    excess = (scores[body:] - scores[body - 1]).mean()
    found = np.log1p(-from_share) - np.log1p(-(ranks + 1) / (count + 1))
    least = 1e-3 * scores.std() + 1e-6 * np.abs(scores).max()  # rounding must not surprise
    apart = least * np.arange(len(ranks))  # at equal knots, rounding would make the surprise jump
    return {
        "scores": np.maximum.accumulate(scores[ranks] - apart) + apart,
        "surprise": weight * np.maximum(found, 0),
        "scale": float(max(excess, least) or 1e-6) / weight,
    }


def surprise(scores: Array, tail: Tail) -> Array:
    """Interpolate between the knots of a tail, and go on straight past the last.

    >>> surprise(np.array([-1.0, 99.0, 199.0]), fit_tail(np.arange(100.0))).round(1)
    array([ 0. ,  4.5, 37.8])
    """
    xp, knots, values = namespace(scores), tail["scores"], tail["surprise"]
    beyond = xp.maximum(scores - knots[-1], 0.0) / tail["scale"]
    if xp is np:
        return np.interp(scores, knots, values) + beyond
    left, right, at = knots[:-1], knots[1:], scores[:, None]
    shares = xp.where(
        at >= right, 1.0, xp.maximum(at - left, 0.0) / xp.maximum(right - left, 1e-37)
    )
    return values[0] + xp.sum(shares * (values[1:] - values[:-1]), axis=1) + beyond
