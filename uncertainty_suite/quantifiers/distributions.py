"""What the samples of a regressor say of its target, on arrays or tensors.

Samples have the shape `(inputs, samples, ...)`. One pass through a `GaussianHead` or a
`QuantileHead` counts as one sample.
"""

import bisect
import math
from statistics import NormalDist
from typing import TYPE_CHECKING, NamedTuple

from uncertainty_suite.core.display import as_html, frame_of
from uncertainty_suite.quantifiers.arrays import Array, mean_and_variance, namespace
from uncertainty_suite.quantifiers.heads import Head

if TYPE_CHECKING:
    import pandas as pd

normal_score = NormalDist().inv_cdf


class Bounds(NamedTuple):
    """The ends of intervals. It unpacks as a pair, and is never taken for `(mean, std)`.

    Args:
        lower, upper: Each in the shape of the predictions.
    """

    lower: Array
    upper: Array

    def to_frame(self) -> "pd.DataFrame":
        """A table with the columns `lower` and `upper`, and a row for each interval."""
        return frame_of(self._asdict())

    def _repr_html_(self) -> str:
        return as_html(self.to_frame())


class Moments(NamedTuple):
    """A prediction, and the two parts of its variance (Kendall and Gal, 2017).

    Attributes:
        mean: The mean of the samples' means; of quantiles, that of their medians.
        noise: The mean of the samples' own variances. None if they have none.
        model: The variance of their means.
    """

    mean: Array
    noise: Array | None
    model: Array

    @classmethod
    def of(cls, means: Array, variances: Array | None = None) -> "Moments":
        """From each sample's mean, and its variance if it has one."""
        mean, of_model = mean_and_variance(means)
        noise = None if variances is None else namespace(means).mean(variances, axis=1)
        return cls(mean, noise, of_model)

    @property
    def total(self) -> Array:
        """The model's variance, plus that of the noise if the samples predict one."""
        return self.model if self.noise is None else self.noise + self.model

    def bounds(self, coverage: float) -> Bounds:
        """The central interval of a Gaussian with the total variance."""
        reach = normal_score((1 + coverage) / 2) * self.total**0.5
        return Bounds(self.mean - reach, self.mean + reach)


def moments(head: Head, samples: Array) -> Moments:
    """The moments of sampled outputs with this meaning.

    Quantiles count as the Gaussian whose outermost quantiles are as far apart as theirs.
    """
    if not head.has_spread:
        return Moments.of(samples)
    parts = head.split(samples)
    if head is Head.GAUSSIAN:
        mean, std = parts
    else:
        span = normal_score(head.levels[-1]) - normal_score(head.levels[0])
        mean, std = _quantile(head, parts, 0.5), (parts[-1] - parts[0]) / span
    return Moments.of(mean, not_negative(std) ** 2)


def central_bounds(head: Head, samples: Array, coverage: float) -> Bounds:
    """The interval in which a head with a spread expects this share of the targets.

    Quantiles are averaged over the samples, and each side widens with the samples' disagreement
    just as a Gaussian's does.
    """
    found = moments(head, samples)
    if head is Head.GAUSSIAN:
        return found.bounds(coverage)
    xp, parts, tail = namespace(samples), head.split(samples), (1 - coverage) / 2
    median = _quantile(head, parts, 0.5)

    def reach(level: float) -> Array:
        own = xp.mean(_quantile(head, parts, level) - median, axis=1)
        return xp.sqrt(own * own + normal_score(level) ** 2 * found.model)

    return Bounds(found.mean - reach(tail), found.mean + reach(1 - tail))


def not_negative(spreads: Array) -> Array:
    """Turn negative spreads into NaN. Squared, they would pass for valid variances."""
    return namespace(spreads).where(spreads < 0, math.nan, spreads)


def _quantile(head: Head, parts: list[Array], level: float) -> Array:
    """The quantile at any level, interpolated or extrapolated from those that the head predicts.

    It is linear in the level's normal score, which is exact for a Gaussian.
    """
    level, levels = round(level, 12), head.levels
    if level in levels:
        return parts[levels.index(level)]
    above = min(max(bisect.bisect(levels, level), 1), len(levels) - 1)
    low, high, wanted = map(normal_score, (levels[above - 1], levels[above], level))
    return parts[above - 1] + (parts[above] - parts[above - 1]) * ((wanted - low) / (high - low))
