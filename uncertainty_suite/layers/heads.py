"""Last layers of a regressor that also predict how far the target may be.

A head learns in *standard units*, in which the targets have the mean 0 and the deviation 1, and
converts its outputs to the targets' own units. For that it needs their mean and variance, but Keras
never shows targets to a layer. So the head attaches a `TrainingPass` to its output tensor. Our
losses find it there, and hand the targets back to the head.
"""

from collections.abc import Iterable
from itertools import pairwise
from numbers import Real
from typing import Any, NamedTuple

import keras
from keras import ops
from numpy.typing import ArrayLike

from uncertainty_suite.core.checks import check_count, check_fraction
from uncertainty_suite.engine import internals
from uncertainty_suite.layers.noise import register
from uncertainty_suite.metrics.inputs import as_floats
from uncertainty_suite.quantifiers import Head
from uncertainty_suite.quantifiers.arrays import Array

DEFAULT_QUANTILES = (0.05, 0.5, 0.95)

_TRAINING_PASS = "_uncertainty_suite_training_pass"
_LEAST_VARIANCE = 1e-6  # in standard units
_RESOLUTION = 1e-6  # in single precision, a smaller spread relative to the mean is only rounding


class RegressionHead(keras.Layer):
    """A linear map to several columns for each unit, on the scale of the targets.

    It computes in full precision under any mixed policy, since the targets may be large.

    Attributes:
        head: What its columns mean.
        is_adapted: Whether `adapt` has been called on this object.
        target_mean, target_variance: Of each unit's targets, over all training batches so far.
            They stay as they are while the layer is not `trainable`.
    """

    head: Head
    is_adapted = False

    def __init__(self, units: int, columns: int, **kwargs: Any) -> None:
        super().__init__(**({"dtype": keras.config.floatx()} | kwargs))
        self.units, self._columns = check_count("units", units), columns
        self.input_spec = keras.InputSpec(min_ndim=2)
        self.supports_masking = True

    def build(self, input_shape: tuple[int | None, ...]) -> None:
        width = self._columns * self.units
        self.kernel = self.add_weight((input_shape[-1], width), "glorot_uniform", name="kernel")
        self.bias = self.add_weight((width,), "zeros", name="bias")
        self.target_mean, self.target_variance, self.targets_seen = (
            self.add_weight((self.units,), "zeros", trainable=False, aggregation="mean", name=name)
            for name in ("target_mean", "target_variance", "targets_seen")
        )

    def call(self, inputs: Array, training: bool | None = None) -> Array:
        # On JAX and PyTorch, Keras tries the metrics, and may fail, before it first calls the loss.
        model = internals.model_being_built()
        if model is not None and getattr(model.loss, "head", None) is self.head:
            check_metrics(model, self.head)
        linear = ops.matmul(inputs, self.kernel) + self.bias
        standard = ops.concatenate(self._constrain(self.head.split(linear)), axis=-1)
        outputs = self._to_target_units(standard)
        if training is not False:
            TrainingPass([self], standard, bool(training)).attach_to(outputs)
        return outputs

    def adapt(self, targets: ArrayLike) -> None:
        """Forget the scale of earlier targets, and take that of these.

        Training does this by itself if the layer's output goes straight to our loss. Call it
        before `fit` if a layer follows or wraps this one, with a loss of your own, or to train a
        trained model on targets of another scale.

        Args:
            targets: Of shape `(rows, ..., units)`, or without that axis for one unit.

        Raises:
            ValueError: If the layer is not built, or the targets have NaN or another shape.
        """
        if not self.built:
            raise ValueError(f"{self.name!r} is not built. Put it in a model with an Input first.")
        values = as_floats("targets", targets)
        if self.units > 1 and values.shape[1:][-1:] != (self.units,):
            raise ValueError(
                f"Expected targets with {self.units} units on the last axis, got {values.shape}."
            )
        values = values.reshape(-1, self.units).astype(float)
        self.target_mean.assign(values.mean(axis=0))
        self.target_variance.assign(values.var(axis=0))
        self.targets_seen.assign([float(len(values))] * self.units)
        self.is_adapted = True

    def _observe(self, targets: Array, counted: Array) -> None:
        """Add a batch to the running moments. `counted` is 1 or 0 for each of its elements."""
        axes = tuple(range(len(targets.shape) - 1))
        count = ops.sum(counted, axes)
        parts = counted / ops.maximum(count, 1)
        mean = ops.sum(parts * targets, axes)
        variance = ops.sum(parts * ops.square(counted * (targets - mean)), axes)
        share, shift = count / ops.maximum(self.targets_seen + count, 1), mean - self.target_mean
        between = (share * shift) * ((1 - share) * shift)
        self.target_variance.assign((1 - share) * self.target_variance + share * variance + between)
        self.target_mean.assign(self.target_mean + share * shift)
        self.targets_seen.assign(self.targets_seen + count)

    def _to_target_units(self, standard: Array) -> Array:
        """Outputs in standard units, on the scale of the targets."""
        scales = ops.concatenate([self._scale()] * self._columns)
        return standard * scales + ops.concatenate(self._shifts())

    def compute_output_shape(self, input_shape: tuple[int | None, ...]) -> tuple[int | None, ...]:
        return (*input_shape[:-1], self._columns * self.units)

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"units": self.units}

    def _constrain(self, columns: list[Array]) -> list[Array]:
        """Turn the linear map's columns into valid ones: a positive spread, or rising quantiles."""
        raise NotImplementedError

    def _shifts(self) -> list[Array]:
        """What is added to each column on the way to the targets' units."""
        return [ops.convert_to_tensor(self.target_mean)] * self._columns

    def _scale(self) -> Array:
        scale = ops.maximum(ops.sqrt(self.target_variance), _RESOLUTION * ops.abs(self.target_mean))
        return ops.where(scale == 0, ops.ones_like(scale), scale)


class TrainingPass(NamedTuple):
    """What a head attaches to its output tensor, unless it is called with `training=False`.

    Attributes:
        layers: The head; or in a packed ensemble each member's, which all have one scale.
        standard: The outputs in standard units.
        is_certain: Whether the head was called with `training=True`. Keras passes no such flag to a
            subclassed model whose `call` does not name it, so that the head cannot tell.
    """

    layers: list[RegressionHead]
    standard: Array
    is_certain: bool

    def observe(self, targets: Array, counted: Array) -> None:
        """Let the heads learn their scale from a batch. `counted` is 1 or 0 for each element."""
        for layer in self.layers:
            if layer.trainable:
                layer._observe(targets, counted)

    def outputs(self) -> Array:
        """The outputs in the targets' units, by the scale as it is now."""
        return self.layers[0]._to_target_units(self.standard)

    def to_standard_units(self, targets: Array) -> Array:
        """Targets of shape `(..., units)`, less their mean and divided by their deviation."""
        return (targets - self.layers[0].target_mean) / self.layers[0]._scale()

    def attach_to(self, outputs: Array) -> None:
        internals.set_tensor_attr(outputs, _TRAINING_PASS, self)

    @staticmethod
    def attach_to_joined(members: list[Array], joined: Array) -> None:
        """If each member's outputs have a pass, attach one for all of them to their joined rows."""
        passes = [*filter(None, map(TrainingPass.behind, members))]
        if len(passes) == len(members):
            standard = ops.concatenate([each.standard for each in passes])
            layers = [layer for each in passes for layer in each.layers]
            TrainingPass(layers, standard, passes[0].is_certain).attach_to(joined)

    @staticmethod
    def behind(outputs: Array) -> "TrainingPass | None":
        """The pass that is attached to this very tensor, if any."""
        return internals.get_tensor_attr(outputs, _TRAINING_PASS)


@register
class GaussianHead(RegressionHead):
    """Predicts a mean and a standard deviation for each target. Train it with `GaussianNLL`.

    The targets need no scaling. Its output has the shape `(..., 2 * units)`: the means, and then
    the standard deviations, in the targets' own units. Nix and Weigend (1994).

    >>> keras.Sequential([keras.Input((8,)), GaussianHead()]).output_shape
    (None, 2)

    Args:
        units: The number of targets for each input.
        **kwargs: Those of a Keras layer, such as `name`.
    """

    head = Head.GAUSSIAN

    def __init__(self, units: int = 1, **kwargs: Any) -> None:
        super().__init__(units, 2, **kwargs)

    def _constrain(self, columns: list[Array]) -> list[Array]:
        return [columns[0], ops.sqrt(ops.softplus(columns[1]) + _LEAST_VARIANCE)]

    def _shifts(self) -> list[Array]:
        mean = super()._shifts()[0]
        return [mean, ops.zeros_like(mean)]


@register
class QuantileHead(RegressionHead):
    """Predicts quantiles of each target, which never cross. Train it with `Pinball`.

    The targets need no scaling. Its output has the shape `(..., len(quantiles) * units)`: all units
    at the lowest level, then all at the next. The middle level is linear in the inputs, and each
    other is a positive step beyond its inner neighbour.

    >>> keras.Sequential([keras.Input((8,)), QuantileHead((0.1, 0.5, 0.9))]).output_shape
    (None, 3)

    Args:
        quantiles: Rising levels between 0 and 1.
        units: The number of targets for each input.
        **kwargs: Those of a Keras layer, such as `name`.

    Raises:
        ValueError: If the levels do not rise, or are not between 0 and 1.
    """

    def __init__(
        self, quantiles: Iterable[float] = DEFAULT_QUANTILES, units: int = 1, **kwargs: Any
    ) -> None:
        levels = check_quantiles(quantiles)
        super().__init__(units, len(levels), **kwargs)
        self.quantiles, self.head = levels, Head.of_quantiles(levels)

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"quantiles": list(self.quantiles)}

    def _constrain(self, columns: list[Array]) -> list[Array]:
        middle = len(columns) // 2
        for level in range(middle + 1, len(columns)):
            columns[level] = columns[level - 1] + ops.softplus(columns[level])
        for level in reversed(range(middle)):
            columns[level] = columns[level + 1] - ops.softplus(columns[level])
        return columns


def check_metrics(model: keras.Model, head: Head) -> None:
    """Refuse the metrics of a model that would take each column of its head for a prediction."""
    for metric in internals.compiled_metrics(model) if len(head.levels) != 1 else ():
        if isinstance(metric, str) or is_built_into_keras(metric):
            raise ValueError(
                f"The metric {getattr(metric, 'name', metric)!r} would compare the targets "
                "with every column of the head. Leave it out and use us.metrics.judge, or pass "
                "a function that picks its column: def mae(y, outputs): return "
                "keras.losses.mean_absolute_error(y, outputs[..., :1])."
            )


def is_built_into_keras(given: Any) -> bool:
    """Whether it is a function or object of Keras's own, which wraps no function of the user's."""
    is_wrapper = type(given) is keras.metrics.MeanMetricWrapper
    return getattr(given, "__module__", "").startswith("keras.") and not is_wrapper


def check_quantiles(quantiles: Any) -> tuple[float, ...]:
    """Return one level, or several that rise strictly, as a tuple of floats."""
    listed = [quantiles] if isinstance(quantiles, Real | str | None) else quantiles
    levels = tuple(check_fraction("Each quantile", level) for level in listed)
    if not levels or any(low >= high for low, high in pairwise(levels)):
        raise ValueError(
            f"quantiles must be levels that rise, such as {DEFAULT_QUANTILES}, got {levels}."
        )
    return levels
