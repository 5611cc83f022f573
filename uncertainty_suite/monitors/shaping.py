"""Monitors that reshape activations or weights, and take −E of the logits that result.

E(z) = log Σ exp z. With `layer=None` they reshape the penultimate features, and need nothing more
of the network. Any other layer has the rest of the network run again.
"""

from abc import abstractmethod
from collections.abc import Callable, Sequence

import numpy as np

from uncertainty_suite.core.checks import check_count
from uncertainty_suite.features import Activation, NotApplicable, Signal
from uncertainty_suite.features.logits import energy
from uncertainty_suite.features.probes import logits_after
from uncertainty_suite.monitors.base import Monitor
from uncertainty_suite.monitors.bounds import FloatBounds, IntegerBounds
from uncertainty_suite.monitors.numerics import largest
from uncertainty_suite.monitors.parameters import layer_parameter, number, percent, tunable
from uncertainty_suite.monitors.threads import by_chunks
from uncertainty_suite.quantifiers.arrays import Array, SameArray, cast_like, namespace

_MAX_EXPONENT = 200.0


def _minus_energy(
    features: Array, kernel: Array, bias: Array, shape: Callable[[Array], Array] = lambda h: h
) -> Array:
    return by_chunks(lambda h: -energy(shape(h) @ kernel + bias), features, width=bias.shape[0])


class Shaping(Monitor):
    """The base of monitors that change one layer's activations on their way to the logits.

    Args:
        layer: The layer to change, by name, path or position, which costs a second pass. None
            changes the features that enter the last layer, and costs none.
    """

    layer: str | int | None = layer_parameter(refit=False)

    @property
    def reads(self) -> Sequence[Signal]:
        return ("features",) if self.layer is None else ("inputs",)

    @abstractmethod
    def shape(self, activations: SameArray) -> SameArray:
        """The change that this monitor makes.

        Args:
            activations: The layer's output, as one flat row for each input.

        Returns:
            The changed activations, in the same shape.

        Raises:
            NotApplicable: If the monitor would be blind on a layer of this width.
        """

    def score(self, *signals: SameArray) -> SameArray:
        (read,) = signals  # the features, or the inputs if a `layer` is given
        if self.layer is not None:
            return -energy(logits_after(self.network, read, self.layer, self.shape))
        kernel, bias = self.network.head_weights(read)
        return _minus_energy(read, kernel, bias, self.shape)

    def _apply_parameters(self) -> None:
        self.network.check([Activation(self.layer)])


class ReAct(Shaping):
    """The energy of the logits after large activations are clipped (Sun et al., 2021).

    Args:
        percentile: Clip at this percentile of the training rows' activations, from 0 to 100.
        maximum: Clip at this value instead.
    """

    names = ("react",)
    layer: str | int | None = layer_parameter(refit=True)
    percentile: float = tunable(90, lambda m: FloatBounds(m._lowest(), 100), percent, refit=True)
    maximum: float | None = tunable(
        None, lambda m: FloatBounds(min(0.001, m.largest_), m.largest_), number(), searched=False
    )

    @property
    def learns_from(self) -> Sequence[Signal]:
        return ("features",) if self.layer is None else (Activation(self.layer, "sample"),)

    def learn(self, activations: np.ndarray) -> None:
        self.maximum_ = float(np.percentile(activations, self.percentile))
        self.largest_, least = float(activations.max()), activations.min()
        self.floor_percent_ = 100 * (np.count_nonzero(activations == least) + 1) / activations.size
        if self.maximum is None and self.maximum_ == least < self.largest_:
            raise NotApplicable(
                f"{self.floor_percent_:.3g}% of the activations are {least:g}, so clipping at "
                f"percentile={self.percentile} would make all rows alike. Raise it, or choose auto."
            )

    def _lowest(self) -> float:
        """The lowest percentile worth trying. Files of version 1 lack `floor_percent_`."""
        return min(max(50, getattr(self, "floor_percent_", 0)), 100)

    def shape(self, activations: SameArray) -> SameArray:
        return namespace(activations).minimum(
            activations, self.maximum_ if self.maximum is None else self.maximum
        )


class Pruning(Shaping):
    """The base of monitors that single out each row's k largest activations. They need no `fit`.

    Args:
        percentile: The percentage of each row's activations that do not count among the largest.
    """

    selects_largest = True
    percentile: float = tunable(65, IntegerBounds(1, 99), percent)

    def _kept(self, activations: Array) -> int:
        """k, the number of activations that count as the largest."""
        width = activations.shape[1]
        return max(width - round(width * self.percentile / 100), 1)

    def _largest(self, activations: Array) -> Array:
        """A mask of each row's k largest. Of equal activations, the first ones count."""
        xp, k = namespace(activations), self._kept(activations)
        edge = xp.min(largest(activations, k), axis=1, keepdims=True)
        above, level = activations > edge, xp.equal(activations, edge)
        room = k - xp.sum(cast_like(above, edge), axis=1, keepdims=True)
        return above | (level & (xp.cumsum(cast_like(level, edge), axis=1) <= room))

    def _pruned(self, activations: Array) -> Array:
        return namespace(activations).where(self._largest(activations), activations, 0.0)

    def _sharpening(self, activations: Array) -> Array:
        """exp(sum of all activations / sum of the k largest), for each row."""
        xp, kept = namespace(activations), largest(activations, self._kept(activations))
        whole, kept = (_row_sums(values) for values in (activations, kept))
        ratio = xp.where(xp.equal(kept, 0.0), 1.0, whole / kept)
        return xp.exp(xp.minimum(ratio, _MAX_EXPONENT))


def _row_sums(values: Array) -> Array:
    options = {"dtype": float} if namespace(values) is np else {}
    return namespace(values).sum(values, axis=1, keepdims=True, **options)


class AshP(Pruning):
    """The energy after all but the largest activations are zeroed (Djurisic et al., 2023)."""

    names = ("ash_p",)

    def shape(self, activations: SameArray) -> SameArray:
        return self._pruned(activations)


class AshB(Pruning):
    """The energy after the largest activations are made equal (Djurisic et al., 2023).

    They share the sum of all activations evenly, and the others are zeroed.
    """

    names = ("ash_b",)

    def shape(self, activations: SameArray) -> SameArray:
        level = _row_sums(activations) / self._kept(activations)
        return namespace(level).where(self._largest(activations), level, 0.0)


class AshS(Pruning):
    """The energy after the largest activations are scaled up (Djurisic et al., 2023).

    The factor is exp(sum of all / sum of the largest). The others are zeroed.
    """

    names = ("ash_s",)

    def shape(self, activations: SameArray) -> SameArray:
        return self._pruned(activations) * self._sharpening(activations)


class AshRand(Pruning):
    """The energy after the largest activations are made random (Djurisic et al., 2023).

    They are replaced by draws from U(0, 10), and the others are zeroed.

    Args:
        seed: Fixes one draw for each rank, so that a row's score does not depend on its batch.
    """

    names = ("ash_rand",)
    seed: int = tunable(0, check=lambda name, value: check_count(name, value, 0))

    def shape(self, activations: SameArray) -> SameArray:
        xp, k, width = namespace(activations), self._kept(activations), activations.shape[1]
        if width == 1:
            raise NotApplicable(
                "ash_rand looks at the order of the units alone, and this layer has one, so it "
                "would be blind. Choose auto or mds."
            )
        draws = np.pad(np.random.default_rng(self.seed).uniform(0, 10, k), (0, width - k))
        stable = {"kind": "stable"} if xp is np else {}
        ranks = xp.argsort(xp.argsort(-activations, axis=1, **stable), axis=1)
        return xp.take(draws.astype(np.float32), ranks, axis=0)


class Scale(Pruning):
    """The energy after all activations are scaled by the factor of `AshS` (Xu et al., 2024)."""

    names = ("scale",)

    def shape(self, activations: SameArray) -> SameArray:
        return activations * self._sharpening(activations)


class DICE(Monitor):
    """The energy after the last layer's least used weights are zeroed (Sun and Li, 2022).

    Args:
        percentile: A weight stays if its product with the mean feature is above this percentile of
            all such products, from 0 to 100.
    """

    names = ("dice",)
    reads = ("features",)
    percentile: float = tunable(50, FloatBounds(0, 99), percent, refit=True)

    def learn(self, features: np.ndarray) -> None:
        kernel, self.bias_ = self.network.head_weights()
        contribution = features.mean(axis=0, dtype=float)[:, None] * kernel
        self.kernel_ = kernel * (contribution > np.percentile(contribution, self.percentile))
        if not self.kernel_.any():
            raise NotApplicable(
                f"dice keeps no weight at percentile={self.percentile}, so it would be blind. "
                "Lower that, or choose auto."
            )

    def score(self, features: SameArray) -> SameArray:
        return _minus_energy(features, self.kernel_, self.bias_)
