"""Quantifiers of real-valued outputs, sampled as `(inputs, samples, ...)`."""

import copy
import math
from collections.abc import Mapping
from typing import Any, Literal, Self

from uncertainty_suite.core.checks import check_fraction
from uncertainty_suite.quantifiers.arrays import Array, namespace
from uncertainty_suite.quantifiers.base import Quantifier, register
from uncertainty_suite.quantifiers.distributions import (
    Bounds,
    Moments,
    central_bounds,
    moments,
    not_negative,
)
from uncertainty_suite.quantifiers.heads import Head

Place = int | slice | str
"""An index or slice of the last axis; for a model with several outputs, a position or key."""


class _OfValues(Quantifier):
    """Reads a regressor's values, and also their spread if a head or a `MeanVariance` has one."""

    takes_samples = True
    reads: Literal["probabilities", "values", "outputs"] = "values"
    _counts_noise = True  # whether the score includes the noise that a head predicts
    _source: "Head | MeanVariance" = Head.VALUES

    def for_head(self, head: Head) -> Quantifier:
        return self._reading(head) if head.has_spread and self.reads == "values" else self

    def _reading(self, source: "Head | MeanVariance") -> Self:
        """A copy that finds the mean and the spread where `source` says that they are."""
        reader = copy.copy(self)
        reader._source, reader.reads = source, "values" if isinstance(source, Head) else "outputs"
        if self._counts_noise and self._has_our_formula():  # a user's may ignore that noise
            reader.needs_noise, reader.min_samples = False, 1
        return reader

    def _moments(self, outputs: Any, with_noise: bool = False) -> Moments:
        source = self._source
        found = moments(source, outputs) if isinstance(source, Head) else source._moments(outputs)
        if with_noise and found.noise is None:
            raise ValueError(
                f"{self.name!r} needs a model that predicts its own noise, and these outputs are "
                "plain values. End the model with us.layers.GaussianHead, say where its spread is "
                "with MeanVariance, or use 'std'."
            )
        return found

    def __repr__(self) -> str:
        if isinstance(self._source, Head):
            return f"{type(self).__name__}({self._arguments()})"
        call = f"({self._arguments()})" if self._arguments() else ""
        return f"{self._source!r}.{self.name}{call}"

    def _arguments(self) -> str:
        return ""


@register
class StandardDeviation(_OfValues):
    """Uncertainty: the standard deviation (ddof 0) of each output element. Predicts the mean.

    On a `GaussianHead` or a `QuantileHead` it includes the noise that the head predicts, so the
    model needs no dropout. Its name is "std".
    """

    names = ("std", "std_dev", "stddev", "standard_deviation")

    def calculate(self, samples: Array) -> tuple[Array, Array]:
        found = self._moments(samples)
        return found.mean, namespace(found.mean).sqrt(found.total)


class PredictionInterval(_OfValues):
    """Predicts `(lower, upper)` on a new last axis; the uncertainty is the interval's width.

    On a `GaussianHead` or a `QuantileHead`, the model expects the share `coverage` of the targets
    inside. On plain values it is only a further *sample* that falls inside with that probability,
    so the interval leaves out the noise in the data. (The k-th smallest of n samples stands at the
    quantile `k / (n + 1)`.) For a guarantee, use `ConformalRegressor`. Its name is "interval".

    >>> import numpy as np, uncertainty_suite as us
    >>> us.quantify(np.arange(1.0, 20.0)[None], PredictionInterval(0.8))
    Quantified(predictions=array([[ 2., 18.]]), scores=array([16.]))

    Args:
        coverage: Between 0 and 1. Plain values need at least `2 / (1 − coverage) − 1` samples.
    """

    names = ("interval",)

    def __init__(self, coverage: float = 0.9) -> None:
        self.coverage = check_fraction("coverage", coverage)
        self.min_samples = math.ceil(round(2 / (1 - coverage) - 1, 9))

    def calculate(self, samples: Any) -> tuple[Array, Array]:
        if not isinstance(self._source, Head):
            lower, upper = self._moments(samples).bounds(self.coverage)
        elif self._source.has_spread:
            lower, upper = central_bounds(self._source, samples, self.coverage)
        else:
            lower, upper = self._between_samples(samples)
        return namespace(lower).stack([lower, upper], axis=-1), upper - lower

    def _between_samples(self, samples: Array) -> Bounds:
        ordered, count = namespace(samples).sort(samples, axis=1), samples.shape[1]
        index, part = divmod(max(round((1 - self.coverage) / 2 * (count + 1) - 1, 9), 0), 1)
        k = int(index)
        return Bounds(
            ordered[:, k] * (1 - part) + ordered[:, k + 1] * part,
            ordered[:, count - 1 - k] * (1 - part) + ordered[:, count - 2 - k] * part,
        )

    def _arguments(self) -> str:
        return str(self.coverage)


register(PredictionInterval)


class NoiseVariance(_OfValues):
    """Uncertainty: the mean of the variances that a regression head predicts. Predicts the mean.

    It is the noise in the targets, which more data would not lower. Plain values are refused.
    """

    names = ("noise_variance",)
    is_variance = True

    def calculate(self, samples: Any) -> tuple[Array, Array]:
        found = self._moments(samples, with_noise=True)
        return found.mean, found.noise


@register
class ModelVariance(_OfValues):
    """Uncertainty: the variance of the sampled means. Predicts the mean.

    It is the model's own doubt, and tends to grow away from the training data. Its name is
    "model_variance".
    """

    names = ("model_variance",)
    is_variance = True
    _counts_noise = False

    def calculate(self, samples: Any) -> tuple[Array, Array]:
        found = self._moments(samples)
        return found.mean, found.model


class TotalVariance(_OfValues):
    """Uncertainty: `NoiseVariance` plus `ModelVariance`. Plain values are refused."""

    names = ("total_variance",)
    is_variance = True

    def calculate(self, samples: Any) -> tuple[Array, Array]:
        found = self._moments(samples, with_noise=True)
        return found.mean, found.total


class TotalStd(_OfValues):
    """Uncertainty: the root of `total_variance`. Unlike `std`, it refuses plain values."""

    names = ("total_std",)

    def calculate(self, samples: Any) -> tuple[Array, Array]:
        found = self._moments(samples, with_noise=True)
        return found.mean, namespace(found.mean).sqrt(found.total)


class MeanVariance:
    """Describes a head of your own that predicts a mean and its spread, and holds its quantifiers.

    Say where the mean is, and where exactly one of `variance`, `log_variance` and `std` is.

    >>> import uncertainty_suite as us
    >>> head = MeanVariance(mean=0, std=1)
    >>> us.quantify([[[0.0, 2.0]]], head.total_std)
    Quantified(predictions=array([0.]), scores=array([2.]))

    Args:
        mean: An index or a slice of the last axis. For a model with several outputs, the position
            or key of an output.
        variance, log_variance, std: The same for the spread, under the name of its form.

    Attributes:
        noise_variance, model_variance, total_variance: `NoiseVariance`, `ModelVariance` and
            `TotalVariance` for this head. Pass them as quantifiers.
        total_std: The root of the total variance, likewise.

    Raises:
        ValueError: Unless exactly one spread is given, in another place than the mean.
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
        self.noise_variance = NoiseVariance()._reading(self)
        self.model_variance = ModelVariance()._reading(self)
        self.total_variance = TotalVariance()._reading(self)
        self.total_std = TotalStd()._reading(self)

    def interval(self, coverage: float = 0.9) -> Quantifier:
        """The quantifier of the central interval of a Gaussian with the mean and total variance.

        Args:
            coverage: The share of the Gaussian that is inside.

        Returns:
            A `PredictionInterval` for this head.
        """
        return PredictionInterval(coverage)._reading(self)

    def __repr__(self) -> str:
        return f"MeanVariance({self._mean!r}, {self._kind}={self._spread!r})"

    def _moments(self, outputs: Any) -> Moments:
        """Return the mean, the noise variance and the model variance of sampled outputs."""
        means, spreads = _pick(outputs, self._mean), _pick(outputs, self._spread)
        if tuple(means.shape[1:]) != tuple(spreads.shape[1:]):
            raise ValueError(
                f"Expected one {self._kind} for each mean, got shapes {tuple(spreads.shape)} and "
                f"{tuple(means.shape)}. Check the places given to MeanVariance."
            )
        if self._kind == "log_variance":
            return Moments.of(means, namespace(spreads).exp(spreads))
        return Moments.of(means, not_negative(spreads) ** (2 if self._kind == "std" else 1))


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
