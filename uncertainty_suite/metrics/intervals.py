"""95% confidence intervals of shares and of ranking metrics, for independent inputs."""

import math

import numpy as np
from scipy.special import bdtrik, betaincinv, expit, logit

_Z = 1.96  # 95% of a normal distribution lies within so many deviations
_ENOUGH = 10  # inputs on each side of a rate, for the normal approximation


def rate_interval(count: int, total: int) -> tuple[float, float]:
    """The 95% interval of a share: r ± 1.96·√(r(1 − r)/n), or Clopper and Pearson's near 0 and 1.

    >>> [round(end, 3) for end in rate_interval(100, 100)]
    [0.964, 1.0]
    """
    if min(count, total - count) >= _ENOUGH:
        rate = count / total
        half = _Z * math.sqrt(rate * (1 - rate) / total)
        return rate - half, rate + half
    low = betaincinv(count, total - count + 1, 0.025) if count else 0
    high = betaincinv(count + 1, total - count, 0.975) if count < total else 1
    return float(low), float(high)


def auroc_interval(
    area: float, normal: int, ood: int, observed: float = 0.0
) -> tuple[float, float]:
    """The 95% interval of an AUROC, for this many inputs of each kind.

    The variance is that of Hanley and McNeil (1982), which assumes a shape of the scores, or the
    `observed` one (see `auroc_variance`) if that is larger.
    """
    variance = (
        area * (1 - area)
        + (ood - 1) * (area / (2 - area) - area**2)
        + (normal - 1) * (2 * area**2 / (1 + area) - area**2)
    ) / (normal * ood)
    return _around(area, max(variance, observed), min(normal, ood))


def auroc_variance(normal: np.ndarray, ood: np.ndarray) -> float:
    """The variance of these scores' AUROC, by DeLong et al. (1988). It assumes no shape."""

    def part(own: np.ndarray, other: np.ndarray) -> float:
        ordered = np.sort(other)
        beaten = ordered.searchsorted(own, "left") + ordered.searchsorted(own, "right")
        return float(np.var(beaten / (2 * len(other)))) / max(len(own) - 1, 1)

    return part(normal, ood) + part(ood, normal)


def aupr_interval(area: float, normal: np.ndarray, ood: np.ndarray) -> tuple[float, float]:
    """The 95% interval of the average precision of these scores, from each input's influence."""
    normal, ood = np.sort(normal), np.sort(ood)
    true, false = (len(group) - group.searchsorted(ood) for group in (ood, normal))

    def up_to(scores: np.ndarray, counts: np.ndarray) -> np.ndarray:
        """An input moves the precision at each OOD score that is no higher than its own."""
        sums = np.append(0, np.cumsum(counts / (true + false) ** 2.0))
        return sums[ood.searchsorted(scores, "right")]

    influences = true / (true + false) + up_to(ood, false), up_to(normal, true)
    variance = sum(len(each) * each.var() for each in influences) / len(ood) ** 2
    return _around(area, variance, min(len(normal), len(ood)))


def fpr95_interval(rate: float, normal: np.ndarray, ood: np.ndarray) -> tuple[float, float]:
    """The 95% interval of the FPR at 95% TPR, for these scores.

    Two errors add as squares: that of counting the normal inputs, and that of the threshold, which
    lies between two order statistics of the OOD scores.
    """
    counted = rate_interval(round(rate * len(normal)), len(normal))
    ranks = np.ceil(bdtrik([0.975, 0.025], len(ood), 0.05)).astype(int) + np.array([1, 0])
    limits = np.concatenate([[-np.inf], np.sort(ood), [np.inf]])[ranks]
    low, high = (
        math.hypot(end - rate, np.mean(normal >= limit) - rate)
        for end, limit in zip(counted, limits, strict=True)
    )
    return max(rate - low, 0), min(rate + high, 1)


def _around(area: float, variance: float, count: int) -> tuple[float, float]:
    """The normal interval of an area, widened where it is too narrow: near 0 and 1.

    There the error is skewed, so the interval also holds the one on the logit scale. It also allows
    for a share of 3/`count` of inputs that rank the other way, which `count` draws may well miss.
    """
    half, unseen = _Z * math.sqrt(max(variance, 0)), 3 / count
    ends = [area - half, area + half, area - unseen * area, area + unseen * (1 - area)]
    if 0 < area < 1:
        ends += [*expit(logit(area) + np.array([-half, half]) / (area * (1 - area)))]
    return float(max(min(ends), 0)), float(min(max(ends), 1))
