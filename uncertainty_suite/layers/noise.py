"""Dropout and noise layers that can be bound to a `StochasticMode`."""

import uuid
from dataclasses import dataclass, field
from typing import Any

import keras

register = keras.saving.register_keras_serializable("uncertainty_suite")


@dataclass(frozen=True)
class StochasticMode:
    """Ties layers to a `StochasticFunctional`, which then samples those layers and no others.

    It holds no state: bound layers train and predict as Keras's own do.
    """

    key: str = field(default_factory=lambda: uuid.uuid4().hex)


def as_mode(mode: StochasticMode | str | None) -> StochasticMode | None:
    """Accept a mode, or its key as found in a saved configuration."""
    if not isinstance(mode, StochasticMode | str | None):
        raise TypeError(f"stochastic_mode must be a us.models.StochasticMode(), got {mode!r}.")
    return StochasticMode(mode) if isinstance(mode, str) else mode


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
