"""Monitors that reshape activations or weights, and take −E of the logits that result.

E(z) = log Σ exp z. With `layer=None` they reshape the penultimate features, and need nothing more
of the network. Any other layer has the rest of the network run again.
"""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np

from uncertainty_suite.core.checks import check_count
from uncertainty_suite.features import Activation, Signal
from uncertainty_suite.features.probes import logits_after
from uncertainty_suite.monitors.base import Monitor
from uncertainty_suite.monitors.numerics import by_chunks, energy
from uncertainty_suite.monitors.parameters import (
    FloatBounds,
    IntegerBounds,
    layer_parameter,
    number,
    percent,
    tunable,
)

_MAX_EXPONENT = 200.0


class Shaping(Monitor):
    """The base of monitors that change one layer's activations on their way to the logits."""

    layer: str | int | None = layer_parameter(refit=False)

    @property
    def reads(self) -> Sequence[Signal]:
        return ("features",) if self.layer is None else ("inputs",)

    @abstractmethod
    def shape(self, activations: np.ndarray) -> np.ndarray:
        """The changed activations, one flat row an input."""

    def score(self, read: Any) -> np.ndarray:
        if self.layer is not None:
            return -energy(logits_after(self.network, read, self.layer, self.shape))
        kernel, bias = self.network.head_weights()
        return by_chunks(lambda part: -energy(self.shape(part) @ kernel + bias), read)

    def _settle(self) -> None:
        self.network.check([Activation(self.layer)])


class ReAct(Shaping):
    """Clips activations at `maximum` (Sun et al., 2021).

    Unless it is given, that is the `percentile` of the training rows' activations.
    """

    names = ("react",)
    layer: str | int | None = layer_parameter(refit=True)
    percentile: float = tunable(90, FloatBounds(50, 100), percent, refit=True)
    maximum: float | None = tunable(
        None, lambda m: FloatBounds(min(0.001, m.largest_), m.largest_), number(), searched=False
    )

    @property
    def learns_from(self) -> Sequence[Signal]:
        return ("features",) if self.layer is None else (Activation(self.layer, "sample"),)

    def learn(self, activations: np.ndarray) -> None:
        self.maximum_ = float(np.percentile(activations, self.percentile))
        self.largest_ = float(activations.max())

    def shape(self, activations: np.ndarray) -> np.ndarray:
        return np.minimum(activations, self.maximum_ if self.maximum is None else self.maximum)


class Pruning(Shaping):
    """The base of monitors that single out each row's k = D − round(D · percentile / 100) largest.

    Below, s₁ is the sum of a row's D activations and s₂ that of its k largest.
    """

    percentile: float = tunable(65, IntegerBounds(1, 99), percent)

    def _kept(self, activations: np.ndarray) -> int:
        width = activations.shape[1]
        return max(width - round(width * self.percentile / 100), 1)

    def _largest(self, activations: np.ndarray) -> np.ndarray:
        """A mask of each row's k largest. Of equal activations, the first ones count."""
        k = self._kept(activations)
        edge = np.partition(activations, -k, axis=1)[:, [-k]]
        mask = activations >= edge
        tied = np.flatnonzero(mask.sum(axis=1) > k)
        above, level = activations[tied] > edge[tied], activations[tied] == edge[tied]
        room = k - above.sum(axis=1, keepdims=True)
        mask[tied] = above | (level & (level.cumsum(axis=1, dtype=np.int32) <= room))
        return mask

    def _sharpening(self, activations: np.ndarray) -> np.ndarray:
        """exp(s₁ / s₂)."""
        k = self._kept(activations)
        whole = activations.sum(axis=1, dtype=float)
        kept = np.partition(activations, -k, axis=1)[:, -k:].sum(axis=1, dtype=float)
        ratio = np.divide(whole, kept, out=np.ones_like(kept), where=kept != 0)
        return np.exp(np.minimum(ratio, _MAX_EXPONENT))[:, None]


class AshP(Pruning):
    """Keeps the largest activations and zeroes the rest (Djurisic et al., 2023)."""

    names = ("ash_p",)

    def shape(self, activations: np.ndarray) -> np.ndarray:
        return activations * self._largest(activations)


class AshB(Pruning):
    """Sets the largest activations to s₁ / k and zeroes the rest (Djurisic et al., 2023)."""

    names = ("ash_b",)

    def shape(self, activations: np.ndarray) -> np.ndarray:
        level = activations.sum(axis=1, keepdims=True) / self._kept(activations)
        return level * self._largest(activations)


class AshS(Pruning):
    """Scales the largest activations by exp(s₁ / s₂), zeroes the rest (Djurisic et al., 2023)."""

    names = ("ash_s",)

    def shape(self, activations: np.ndarray) -> np.ndarray:
        return activations * self._largest(activations) * self._sharpening(activations)


class AshRand(Pruning):
    """Sets the largest activations to draws from U(0, 10) and zeroes the rest (Djurisic et al.).

    Each rank has one draw, made from `seed`, so a row's score does not depend on its neighbours.
    """

    names = ("ash_rand",)
    seed: int = tunable(0, check=lambda name, value: check_count(name, value, 0))

    def shape(self, activations: np.ndarray) -> np.ndarray:
        k = self._kept(activations)
        ranked = np.argsort(-activations, axis=1, kind="stable")[:, :k]
        shaped = np.zeros_like(activations)
        np.put_along_axis(
            shaped, ranked, np.random.default_rng(self.seed).uniform(0, 10, k), axis=1
        )
        return shaped


class Scale(Pruning):
    """Scales all activations by exp(s₁ / s₂) (Xu et al., 2024)."""

    names = ("scale",)

    def shape(self, activations: np.ndarray) -> np.ndarray:
        return activations * self._sharpening(activations)


class DICE(Monitor):
    """Keeps the head's weights whose product with the mean feature is above the `percentile` of
    all such products (Sun and Li, 2022).
    """

    names = ("dice",)
    reads = ("features",)
    percentile: float = tunable(50, FloatBounds(0, 99), percent, refit=True)

    def learn(self, features: np.ndarray) -> None:
        kernel, self.bias_ = self.network.head_weights()
        contribution = features.mean(axis=0, dtype=float)[:, None] * kernel
        self.kernel_ = kernel * (contribution > np.percentile(contribution, self.percentile))

    def score(self, features: np.ndarray) -> np.ndarray:
        return by_chunks(lambda part: -energy(part @ self.kernel_ + self.bias_), features)
