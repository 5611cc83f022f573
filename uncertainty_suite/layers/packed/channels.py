"""The layers that move members, and packed forms of those that would otherwise mix them."""

import math
from typing import Any

import keras
from keras import ops

from uncertainty_suite.layers.heads import TrainingPass
from uncertainty_suite.layers.noise import register
from uncertainty_suite.layers.packed.base import (
    MovingLayer,
    Shape,
    WeightedLayer,
    resized,
    weight_options,
)


@register
class SplitMembers(MovingLayer):
    """Give a list with each member's tensor, so that any layer can be applied to each alone.

    >>> import keras
    >>> x = keras.Input((12,))
    >>> parts = [keras.layers.Dense(5)(part) for part in SplitMembers(4)(x)]
    >>> JoinMembers(4)(parts).shape
    (None, 20)

    Args:
        num_estimators: The number of members.
        axis: The axis of the channels.
        **kwargs: Those of a Keras layer, such as `name`.
    """

    def call(self, inputs: Any) -> list[Any]:
        return list(ops.split(inputs, self.num_estimators, self.axis))

    def compute_output_shape(self, input_shape: Shape) -> list[Shape]:
        return [
            resized(input_shape, self.axis, self._channels_each(input_shape))
        ] * self.num_estimators

    def compute_mask(self, inputs: Any, previous_mask: Any = None) -> Any:
        return None if previous_mask is None else [previous_mask] * self.num_estimators


@register
class JoinMembers(MovingLayer):
    """Pack a list with one tensor for each member: the reverse of `SplitMembers`.

    Args:
        num_estimators: The number of members.
        axis: The axis of the channels. With 0 the members go to the batch axis, as they do after a
            layer with `last=True`.
        **kwargs: Those of a Keras layer, such as `name`.
    """

    def call(self, inputs: list[Any]) -> Any:
        joined = ops.concatenate(inputs, self.axis)
        if self.axis == 0:
            TrainingPass.attach_to_joined(inputs, joined)
        return joined

    def compute_output_shape(self, input_shape: list[Shape]) -> Shape:
        shapes = [tuple(shape) for shape in input_shape]
        if shapes != shapes[:1] * self.num_estimators:
            raise ValueError(
                f"Layer {self.name!r} needs a list of {self.num_estimators} tensors of one shape, "
                f"one for each member, but got the shapes {shapes}."
            )
        size = shapes[0][self.axis]
        return resized(shapes[0], self.axis, size and size * self.num_estimators)

    def compute_mask(self, inputs: Any, previous_mask: Any = None) -> Any:
        if previous_mask is None or previous_mask[0] is None:
            return None
        return ops.concatenate(previous_mask, 0) if self.axis == 0 else previous_mask[0]


@register
class PackedFlatten(MovingLayer):
    """Flatten member by member. Keras's `Flatten` interleaves the members of an image.

    Each member's values come in the order that `Flatten` gives.

    >>> x = ops.reshape(ops.arange(8.0), (1, 2, 4))
    >>> ops.convert_to_numpy(PackedFlatten(2)(x)).tolist()
    [[0.0, 1.0, 4.0, 5.0, 2.0, 3.0, 6.0, 7.0]]

    Args:
        num_estimators: The number of members.
        axis: The axis of the channels.
        **kwargs: Those of a Keras layer, such as `name`.
    """

    def call(self, inputs: Any) -> Any:
        x = ops.moveaxis(inputs, self.axis, -1) if self.axis != -1 else inputs
        rows, *space, _ = ops.shape(x)
        places, share = math.prod(space), self._channels_each(inputs.shape)
        x = ops.reshape(x, (rows, places, self.num_estimators, share))
        return ops.reshape(ops.swapaxes(x, 1, 2), (rows, self.num_estimators * places * share))

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        self._channels_each(input_shape)
        rows, *rest = input_shape
        return (rows, math.prod(size or 0 for size in rest) or None)

    def compute_mask(self, inputs: Any, previous_mask: Any = None) -> None:
        return None


@register
class PackedConcatenate(MovingLayer):
    """Concatenate the channels of packed tensors, member by member.

    >>> a, b = ops.array([[1.0, 2.0]]), ops.array([[10.0, 11.0, 20.0, 21.0]])
    >>> ops.convert_to_numpy(PackedConcatenate(2)([a, b])).tolist()
    [[1.0, 10.0, 11.0, 2.0, 20.0, 21.0]]

    Args:
        num_estimators: The number of members.
        axis: The axis of the channels.
        **kwargs: Those of a Keras layer, such as `name`.
    """

    def call(self, inputs: list[Any]) -> Any:
        parts = [ops.split(x, self.num_estimators, self.axis) for x in inputs]
        in_order = [part for member in zip(*parts, strict=True) for part in member]
        return ops.concatenate(in_order, self.axis)

    def compute_output_shape(self, input_shape: list[Shape]) -> Shape:
        for shape in input_shape:
            self._channels_each(shape)
        return ops.concatenate([keras.KerasTensor(each) for each in input_shape], self.axis).shape

    def compute_mask(self, inputs: Any, previous_mask: Any = None) -> Any:
        """As in Keras's `Concatenate`, a step counts if any input has it."""
        if previous_mask is None or any(mask is None for mask in previous_mask):
            return None
        return ops.any(ops.stack(previous_mask), axis=0)


@register
class PackedLayerNormalization(WeightedLayer):
    """Normalise each member's channels with that member's own mean and variance.

    Args:
        num_estimators: The number of members.
        axis: The axis of the channels.
        epsilon: Added to each variance.
        center, scale: Whether it learns an offset `beta`, and a factor `gamma`, for each channel.
        **kwargs: The initializers, regularizers and constraints of `gamma` and `beta`, as in
            Keras's `LayerNormalization`; and `name` or `dtype`.
    """

    options = ("epsilon", "center", "scale", *weight_options("gamma", "beta"))

    def __init__(
        self,
        num_estimators: int,
        axis: int = -1,
        *,
        epsilon: float = 1e-3,
        center: bool = True,
        scale: bool = True,
        **kwargs: Any,
    ) -> None:
        kwargs |= {"epsilon": epsilon, "center": center, "scale": scale}
        options = {key: kwargs.pop(key) for key in self.options if key in kwargs}
        super().__init__(num_estimators, axis, **kwargs)
        self._copy_options(keras.layers.LayerNormalization(name=self.name, **options))
        self.autocast = False  # the statistics need more than 16 bits

    def build(self, input_shape: Shape) -> None:
        channels = self._channels_each(input_shape) * self.num_estimators
        self.gamma = (
            self._add_packed_weight("gamma", (channels,), autocast=False) if self.scale else None
        )
        self.beta = (
            self._add_packed_weight("beta", (channels,), autocast=False) if self.center else None
        )

    def call(self, inputs: Any) -> Any:
        x = ops.cast(inputs, keras.backend.result_type(self.compute_dtype, "float32"))
        x = ops.moveaxis(x, self.axis, -1) if self.axis != -1 else x
        shape = ops.shape(x)
        x = ops.reshape(x, (*shape[:-1], self.num_estimators, self._channels_each(inputs.shape)))
        x = x - ops.mean(x, axis=-1, keepdims=True)
        x = x * ops.rsqrt(ops.mean(ops.square(x), axis=-1, keepdims=True) + self.epsilon)
        x = ops.reshape(x, shape)
        if self.scale:
            x = x * ops.cast(self.gamma, x.dtype)
        if self.center:
            x = x + ops.cast(self.beta, x.dtype)
        x = ops.moveaxis(x, -1, self.axis) if self.axis != -1 else x
        return ops.cast(x, self.compute_dtype)

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return resized(
            input_shape, self.axis, self._channels_each(input_shape) * self.num_estimators
        )
