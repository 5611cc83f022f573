"""Quantifiers of real-valued outputs, sampled as `(inputs, samples, ...)`."""

import math
from collections.abc import Callable, Mapping
from statistics import NormalDist
from typing import Any

from uncertainty_suite.core.checks import check_fraction
from uncertainty_suite.quantifiers.arrays import Array, namespace
from uncertainty_suite.quantifiers.base import Quantifier, register

Place = int | slice | str
"""An index or slice of the last axis; for a model with several outputs, a position or key."""


@register
class StandardDeviation(Quantifier):
    """Uncertainty: the standard deviation (ddof 0) of each output element. Predicts the mean."""

    names = ("std", "std_dev", "stddev", "standard_deviation")
    takes_samples = True
    reads = "values"

    def calculate(self, samples: Array) -> tuple[Array, Array]:
        xp = namespace(samples)
        return xp.mean(samples, axis=1), xp.std(samples, axis=1)


class PredictionInterval(Quantifier):
    """Predicts `(lower, upper)` on a new last axis; the uncertainty is the interval's width.

    The k-th smallest of n samples stands at the quantile `k / (n + 1)`, so a further sample falls
    inside with probability `coverage`. That is the spread of the samples alone: noise in the data
    needs `MeanVariance.interval`, and a guarantee needs `ConformalRegressor`.

    >>> import numpy as np, uncertainty_suite as us
    >>> us.quantify(np.arange(1.0, 20.0)[None], PredictionInterval(0.8))
    (array([[ 2., 18.]]), array([16.]))
    """

    names = ("interval",)
    takes_samples = True
    reads = "values"

    def __init__(self, coverage: float = 0.9) -> None:
        self.coverage = check_fraction("coverage", coverage)
        self.min_samples = math.ceil(round(2 / (1 - coverage) - 1, 9))

    def calculate(self, samples: Array) -> tuple[Array, Array]:
        xp = namespace(samples)
        ordered, count = xp.sort(samples, axis=1), samples.shape[1]
        index, part = divmod(max(round((1 - self.coverage) / 2 * (count + 1) - 1, 9), 0), 1)
        k = int(index)
        lower = ordered[:, k] * (1 - part) + ordered[:, k + 1] * part
        upper = ordered[:, count - 1 - k] * (1 - part) + ordered[:, count - 2 - k] * part
        return xp.stack([lower, upper], axis=-1), upper - lower

    def __repr__(self) -> str:
        return f"PredictionInterval({self.coverage})"


class MeanVariance:
    """Describes a head that predicts a mean and its spread, and holds its quantifiers.

    Say where the mean is, and where exactly one of `variance`, `log_variance` and `std` is.

    >>> import uncertainty_suite as us
    >>> head = MeanVariance(mean=0, std=1)
    >>> us.quantify([[[0.0, 2.0]]], head.total_std)
    (array([0.]), array([2.]))

    Attributes:
        noise_variance: The mean of the sampled variances: what more data would not remove.
        model_variance: The variance of the sampled means.
        total_variance: Their sum (Kendall and Gal, 2017).
        total_std: Its square root.
    """

    def __init__(
        self,
        mean: Place,
        *,
        variance: Place | None = None,
        log_variance: Place | None = None,
        std: Place | None = None,
    ) -> None:
        spreads = {"variance": variance, "log_variance": log_variance, "std": std}
        given = [(kind, place) for kind, place in spreads.items() if place is not None]
        if len(given) != 1 or given[0][1] == mean:
            raise ValueError(
                "Expected exactly one of variance=, log_variance= and std=, in another place than "
                f"the mean; got mean={mean!r} and {dict(given)}. For example: "
                "MeanVariance(mean=0, log_variance=1)."
            )
        self._mean = mean
        self._kind, self._spread = given[0]
        self.noise_variance = _Moment(
            self, "noise_variance", lambda m, noise, model: (m, noise), is_variance=True
        )
        self.model_variance = _Moment(
            self, "model_variance", lambda m, noise, model: (m, model), 2, is_variance=True
        )
        self.total_variance = _Moment(
            self, "total_variance", lambda m, noise, model: (m, noise + model), is_variance=True
        )
        self.total_std = _Moment(
            self, "total_std", lambda m, noise, model: (m, (noise + model) ** 0.5)
        )

    def interval(self, coverage: float = 0.9) -> Quantifier:
        """Like `PredictionInterval`, from a Gaussian with the mean and the total variance."""
        z = NormalDist().inv_cdf((1 + check_fraction("coverage", coverage)) / 2)

        def bounds(mean: Array, noise: Array, model: Array) -> tuple[Array, Array]:
            reach = z * (noise + model) ** 0.5
            return namespace(mean).stack([mean - reach, mean + reach], axis=-1), 2 * reach

        return _Moment(self, "interval", bounds, arguments=f"({coverage})")

    def __repr__(self) -> str:
        return f"MeanVariance({self._mean!r}, {self._kind}={self._spread!r})"

    def moments(self, outputs: Any) -> tuple[Array, Array, Array]:
        """Return the mean, the noise variance and the model variance of sampled outputs."""
        means, spreads = _pick(outputs, self._mean), _pick(outputs, self._spread)
        if tuple(means.shape[1:]) != tuple(spreads.shape[1:]):
            raise ValueError(
                f"Expected one {self._kind} for each mean, got shapes {tuple(spreads.shape)} and "
                f"{tuple(means.shape)}. Check the places given to MeanVariance."
            )
        xp = namespace(means)
        if self._kind == "log_variance":
            variances = xp.exp(spreads)
        else:  # a negative spread is no spread at all, and must not pass for a small one
            spreads = xp.where(spreads < 0, math.nan, spreads)
            variances = spreads * spreads if self._kind == "std" else spreads
        return xp.mean(means, axis=1), xp.mean(variances, axis=1), xp.var(means, axis=1)


class _Moment(Quantifier):
    """A formula of a `MeanVariance` head's mean, noise variance and model variance."""

    takes_samples = True
    reads = "outputs"

    def __init__(
        self,
        head: MeanVariance,
        name: str,
        formula: Callable[[Array, Array, Array], tuple[Array, Array]],
        min_samples: int = 1,
        arguments: str = "",
        is_variance: bool = False,
    ) -> None:
        self._head, self._name, self._formula = head, name, formula
        self.min_samples, self._arguments, self.is_variance = min_samples, arguments, is_variance

    @property
    def aliases(self) -> tuple[str, ...]:
        return (self._name,)

    def calculate(self, outputs: Any) -> tuple[Array, Array]:
        return self._formula(*self._head.moments(outputs))

    def __repr__(self) -> str:
        return f"{self._head!r}.{self._name}{self._arguments}"


def _pick(outputs: Any, place: Any) -> Array:
    several = isinstance(outputs, Mapping | list | tuple)
    if not several and len(outputs.shape) < 3:
        raise ValueError(
            "Expected a mean and its spread on the last axis of (inputs, samples, ..., columns), "
            f"got shape {tuple(outputs.shape)}. For one sample, pass outputs[:, None]."
        )
    try:
        return outputs[place] if several else outputs[..., place]
    except (IndexError, KeyError, TypeError) as error:
        if isinstance(outputs, Mapping):
            there = f"the keys {list(outputs)}"
        else:
            there = f"{len(outputs)} outputs" if several else f"{outputs.shape[-1]} columns"
        raise ValueError(
            f"MeanVariance was told to read {place!r}, but the model gives {there}."
        ) from error


register(PredictionInterval)
