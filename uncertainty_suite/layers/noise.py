"""Dropout and noise layers that can be bound to a `StochasticMode`."""

from typing import Any

import keras

from uncertainty_suite.engine.selection import StochasticMode, as_mode

register = keras.saving.register_keras_serializable("uncertainty_suite")


class _Bindable(keras.Layer):
    """Keeps a `stochastic_mode`, and saves it by its key."""

    def __init__(self, stochastic_mode: StochasticMode | str | None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.stochastic_mode = as_mode(stochastic_mode)

    def get_config(self) -> dict[str, Any]:
        key = self.stochastic_mode and self.stochastic_mode.key
        return super().get_config() | {"stochastic_mode": key}


@register
class BernoulliDropout(_Bindable, keras.layers.Dropout):
    """`keras.layers.Dropout` that can be bound to a mode. Without one, use Keras's own layer.

    Args:
        rate: The share of the values that are dropped.
        noise_shape: The shape of the mask. On an axis of length 1, all positions share it.
        seed: Fixes the masks of training. Sampling has its own `seed`.
        stochastic_mode: A `StochasticFunctional` with this mode samples only layers bound to it.
        **kwargs: Those of a Keras layer, such as `name`.
    """

    def __init__(
        self,
        rate: float,
        noise_shape: tuple[int | None, ...] | None = None,
        seed: int | None = None,
        *,
        stochastic_mode: StochasticMode | str | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(stochastic_mode, rate=rate, noise_shape=noise_shape, seed=seed, **kwargs)


@register
class GaussianDropout(_Bindable, keras.layers.GaussianDropout):
    """`keras.layers.GaussianDropout` that can be bound to a mode.

    Args:
        rate: Each value is multiplied by noise of mean 1 and variance `rate / (1 − rate)`.
        seed, stochastic_mode, **kwargs: As in `BernoulliDropout`.
    """

    def __init__(
        self,
        rate: float,
        seed: int | None = None,
        *,
        stochastic_mode: StochasticMode | str | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(stochastic_mode, rate=rate, seed=seed, **kwargs)


@register
class GaussianNoise(_Bindable, keras.layers.GaussianNoise):
    """`keras.layers.GaussianNoise` that can be bound to a mode.

    Args:
        stddev: The standard deviation of the noise that is added.
        seed, stochastic_mode, **kwargs: As in `BernoulliDropout`.
    """

    def __init__(
        self,
        stddev: float,
        seed: int | None = None,
        *,
        stochastic_mode: StochasticMode | str | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(stochastic_mode, stddev=stddev, seed=seed, **kwargs)
