"""Dropout and noise layers that can be bound to a `StochasticMode`."""

from typing import Any

import keras

from uncertainty_suite.engine.selection import StochasticMode, as_mode

register = keras.saving.register_keras_serializable("uncertainty_suite")


class _Bindable(keras.Layer):
    def __init__(
        self, *args: Any, stochastic_mode: StochasticMode | str | None = None, **kwargs: Any
    ) -> None:
        super().__init__(*args, **kwargs)
        self.stochastic_mode = as_mode(stochastic_mode)

    def get_config(self) -> dict[str, Any]:
        key = self.stochastic_mode and self.stochastic_mode.key
        return super().get_config() | {"stochastic_mode": key}


@register
class BernoulliDropout(_Bindable, keras.layers.Dropout):
    """`keras.layers.Dropout` with the further argument `stochastic_mode`."""


@register
class GaussianDropout(_Bindable, keras.layers.GaussianDropout):
    """`keras.layers.GaussianDropout` with the further argument `stochastic_mode`."""


@register
class GaussianNoise(_Bindable, keras.layers.GaussianNoise):
    """`keras.layers.GaussianNoise` with the further argument `stochastic_mode`."""
