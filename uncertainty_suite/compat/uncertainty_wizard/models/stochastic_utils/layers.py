"""The library's noise layers, with `stochastic_mode` as the second argument."""

from typing import Any, Self

import keras

from uncertainty_suite import layers as ours
from uncertainty_suite.compat.uncertainty_wizard.saving import saved_as_its_base
from uncertainty_suite.models import StochasticMode


class _FromKeras(keras.Layer):
    @classmethod
    def from_keras_layer(cls, layer: keras.Layer, stochastic_mode: StochasticMode) -> Self:
        """Return a layer with the settings of Keras's `layer`, bound to the mode."""
        return cls.from_config(layer.get_config() | {"stochastic_mode": stochastic_mode})


@saved_as_its_base
class UwizBernoulliDropout(_FromKeras, ours.BernoulliDropout):
    """See `us.layers.BernoulliDropout`."""

    def __init__(
        self,
        rate: float,
        stochastic_mode: StochasticMode,
        noise_shape: tuple[int | None, ...] | None = None,
        seed: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(
            rate, noise_shape=noise_shape, seed=seed, stochastic_mode=stochastic_mode, **kwargs
        )


@saved_as_its_base
class UwizGaussianDropout(_FromKeras, ours.GaussianDropout):
    """See `us.layers.GaussianDropout`."""

    def __init__(self, rate: float, stochastic_mode: StochasticMode, **kwargs: Any) -> None:
        super().__init__(rate, stochastic_mode=stochastic_mode, **kwargs)


@saved_as_its_base
class UwizGaussianNoise(_FromKeras, ours.GaussianNoise):
    """See `us.layers.GaussianNoise`."""

    def __init__(self, stddev: float, stochastic_mode: StochasticMode, **kwargs: Any) -> None:
        super().__init__(stddev, stochastic_mode=stochastic_mode, **kwargs)
