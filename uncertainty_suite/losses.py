"""The losses of `GaussianHead` and `QuantileHead`.

Their value is a proper score in the targets' own units, so it suits early stopping. Their gradient
is that of the same loss on standardised targets, so a learning rate or a weight penalty works
alike whatever the units are.
"""

import math
import warnings
from collections.abc import Iterable
from typing import Any

import keras
from keras import ops

from uncertainty_suite.core.checks import check_number
from uncertainty_suite.engine import all_layers, internals
from uncertainty_suite.layers.heads import (
    DEFAULT_QUANTILES,
    RegressionHead,
    TrainingPass,
    check_metrics,
    check_quantiles,
    is_built_into_keras,
)
from uncertainty_suite.layers.noise import register
from uncertainty_suite.quantifiers import Head
from uncertainty_suite.quantifiers.arrays import Array

__all__ = ["GaussianNLL", "Pinball"]

_POSITIVE_ACTIVATIONS = ("softplus", "exponential", "sigmoid", "squareplus")


class _HeadLoss(keras.Loss):
    """A loss that shows the targets to the head that it trains.

    Attributes:
        head: What it takes the outputs to mean.
    """

    head: Head

    def __call__(self, y_true: Array, y_pred: Array, sample_weight: Array = None) -> Array:
        reduced, found = super().__call__, TrainingPass.behind(y_pred)
        model = internals.model_in_training()
        if model is not None and model.loss is self:
            self._check_model(model)
        if found is None and model is not None:
            self._warn_of_unreached(model)
        if found is None or (model is None and not found.is_certain):
            return reduced(y_true, y_pred, sample_weight)
        layer, standard = found.layers[0], found.standard
        if layer.head is not self.head:
            raise ValueError(
                f"{type(self).__name__} expects outputs of the kind '{self.head.value}', but the "
                f"layer {layer.name!r} gives '{layer.head.value}'. Use GaussianNLL for a "
                "GaussianHead, and Pinball with the same quantiles for a QuantileHead."
            )
        targets = ops.convert_to_tensor(y_true, layer.variable_dtype)
        targets, mask = self._columns(targets, y_pred)[0], internals.get_mask(y_pred)
        found.observe(targets, _counted(targets, mask, sample_weight))
        outputs = found.outputs()  # `y_pred` still has the scale from before this batch
        internals.set_mask(standard, mask)
        internals.set_mask(outputs, mask)
        return _with_gradient_of(
            reduced(targets, outputs, sample_weight),
            reduced(found.to_standard_units(targets), standard, sample_weight),
        )

    def _check_model(self, model: keras.Model) -> None:
        """Refuse what cannot work in a model that is trained with this loss alone."""
        check_metrics(model, self.head)

    def _warn_of_unreached(self, model: keras.Model) -> None:
        """Warn of a head that this loss cannot show the targets to."""
        for layer in all_layers(model):
            is_ours = isinstance(layer, RegressionHead) and layer.head is self.head
            if is_ours and layer.trainable and not layer.is_adapted:
                warnings.warn(
                    f"The output of {layer.name!r} does not go straight to {type(self).__name__}, "
                    "so it cannot learn the scale of the targets. Make it the last layer, with no "
                    "wrapper, or call its adapt(targets) before fit.",
                    stacklevel=2,
                )

    def _columns(self, targets: Array, outputs: Array) -> tuple[Array, list[Array]]:
        """The targets, and each part of the outputs, all of the shape `(..., units)`."""
        targets, outputs = map(ops.convert_to_tensor, (targets, outputs))
        parts, given = self.head.split(outputs), tuple(targets.shape)
        wanted = tuple(parts[0].shape)
        if len(given) == len(wanted) - 1:
            targets = ops.expand_dims(targets, -1)
        sizes = zip(targets.shape, wanted, strict=False)
        if len(targets.shape) != len(wanted) or any(a and b and a != b for a, b in sizes):
            raise ValueError(
                f"Expected targets of shape {wanted}, one for each unit of the head, got {given}. "
                "Set the head's units to the number of targets for each input."
            )
        return targets, parts


@register
class GaussianNLL(_HeadLoss):
    """The mean of −ln N(target; mean, std²), in nats, for the outputs of a `GaussianHead`.

    `beta` weighs each element's gradient by its variance to that power (β-NLL; Seitzer et al.,
    2022), so that rows which fit badly are not given up on. It leaves the value as it is.

    >>> round(float(GaussianNLL()([[1.0]], [[1.0, 1.0]])), 3)
    0.919

    Args:
        beta: From 0, the plain likelihood, to 1, where the mean learns as by squared error.
        **kwargs: Those of a Keras loss: `name`, `reduction` and `dtype`.
    """

    head = Head.GAUSSIAN

    def __init__(self, beta: float = 0.5, **kwargs: Any) -> None:
        super().__init__(**({"name": "gaussian_nll"} | kwargs))
        self.beta = float(check_number("beta", beta, 0, 1))

    def call(self, y_true: Array, y_pred: Array) -> Array:
        targets, (mean, std) = self._columns(y_true, y_pred)
        nll = ops.square((targets - mean) / std) / 2 + ops.log(std) + math.log(2 * math.pi) / 2
        weighted = ops.stop_gradient(ops.power(std, 2 * self.beta)) * nll
        return ops.mean(_with_gradient_of(nll, weighted), axis=-1)

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"beta": self.beta}

    def _check_model(self, model: keras.Model) -> None:
        super()._check_model(model)
        last = model.layers[-1] if isinstance(model, keras.Sequential | keras.Function) else None
        activation = getattr(last, "activation", None)
        name = getattr(activation, "__name__", type(activation).__name__)
        if is_built_into_keras(activation) and name not in _POSITIVE_ACTIVATIONS:
            raise ValueError(
                "GaussianNLL expects means and then positive standard deviations, but the last "
                f"layer's activation is {name!r}, so the loss would become NaN. "
                "End the model with us.layers.GaussianHead() in its place."
            )


@register
class Pinball(_HeadLoss):
    """The mean over levels τ of max(τ r, (τ − 1) r), for the outputs of a `QuantileHead`.

    Here r is the target less the quantile at that level (Koenker and Bassett, 1978).

    >>> float(Pinball((0.25, 0.75))([[4.0]], [[0.0, 0.0]]))
    2.0

    Args:
        quantiles: The levels of the head.
        **kwargs: Those of a Keras loss: `name`, `reduction` and `dtype`.

    Raises:
        ValueError: If the levels do not rise, or in training, if the head has other levels.
    """

    def __init__(self, quantiles: Iterable[float] = DEFAULT_QUANTILES, **kwargs: Any) -> None:
        super().__init__(**({"name": "pinball"} | kwargs))
        self.quantiles = check_quantiles(quantiles)
        self.head = Head.of_quantiles(self.quantiles)

    def call(self, y_true: Array, y_pred: Array) -> Array:
        targets, parts = self._columns(y_true, y_pred)
        each = [
            ops.maximum(level * (targets - part), (level - 1) * (targets - part))
            for level, part in zip(self.quantiles, parts, strict=True)
        ]
        return ops.mean(ops.concatenate(each, axis=-1), axis=-1)

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"quantiles": list(self.quantiles)}


def _with_gradient_of(value: Array, other: Array) -> Array:
    """A tensor that equals `value`, and has the gradient of `other`."""
    return ops.stop_gradient(value) + (other - ops.stop_gradient(other))


def _counted(targets: Array, *weights: Array) -> Array:
    """1 for each element of the targets, and 0 where a mask or a sample weight leaves it out."""
    counted = ops.ones_like(targets)
    for each in weights:
        if each is not None:
            kept = ops.cast(ops.cast(ops.convert_to_tensor(each), "float32") > 0, targets.dtype)
            for _ in range(len(targets.shape) - len(kept.shape)):
                kept = ops.expand_dims(kept, -1)
            counted = counted * kept
    return counted
