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
    """

    def call(self, inputs: Any) -> list[Any]:
        return list(ops.split(inputs, self.num_estimators, self.axis))

    def compute_output_shape(self, input_shape: Shape) -> list[Shape]:
        return [resized(input_shape, self.axis, self.share(input_shape))] * self.num_estimators

    def compute_mask(self, inputs: Any, previous_mask: Any = None) -> Any:
        return None if previous_mask is None else [previous_mask] * self.num_estimators


@register
class JoinMembers(MovingLayer):
    """Pack a list with one tensor for each member: the reverse of `SplitMembers`.

    With `axis=0` the members go to the batch axis, as after a layer with `last=True`.
    """

    def call(self, inputs: list[Any]) -> Any:
        joined = ops.concatenate(inputs, self.axis)
        if self.axis == 0:
            TrainingPass.mark_joined(inputs, joined)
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

    `axis` is that of the channels. Each member's values come in the order that `Flatten` gives.

    >>> x = ops.reshape(ops.arange(8.0), (1, 2, 4))
    >>> ops.convert_to_numpy(PackedFlatten(2)(x)).tolist()
    [[0.0, 1.0, 4.0, 5.0, 2.0, 3.0, 6.0, 7.0]]
    """

    def call(self, inputs: Any) -> Any:
        x = ops.moveaxis(inputs, self.axis, -1) if self.axis != -1 else inputs
        rows, *space, _ = ops.shape(x)
        places, share = math.prod(space), self.share(inputs.shape)
        x = ops.reshape(x, (rows, places, self.num_estimators, share))
        return ops.reshape(ops.swapaxes(x, 1, 2), (rows, self.num_estimators * places * share))

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        self.share(input_shape)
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
    """

    def call(self, inputs: list[Any]) -> Any:
        parts = [ops.split(x, self.num_estimators, self.axis) for x in inputs]
        in_order = [part for member in zip(*parts, strict=True) for part in member]
        return ops.concatenate(in_order, self.axis)

    def compute_output_shape(self, input_shape: list[Shape]) -> Shape:
        for shape in input_shape:
            self.share(shape)
        return ops.concatenate([keras.KerasTensor(each) for each in input_shape], self.axis).shape

    def compute_mask(self, inputs: Any, previous_mask: Any = None) -> Any:
        """As in Keras's `Concatenate`, a step counts if any input has it."""
        if previous_mask is None or any(mask is None for mask in previous_mask):
            return None
        return ops.any(ops.stack(previous_mask), axis=0)


@register
class PackedLayerNormalization(WeightedLayer):
    """Normalise each member's channels with that member's own mean and variance.

    `epsilon`, `center`, `scale` and the initializers, regularizers and constraints of `gamma` and
    `beta` are those of Keras's `LayerNormalization`.
    """

    options = ("epsilon", "center", "scale", *weight_options("gamma", "beta"))

    def __init__(self, num_estimators: int, axis: int = -1, **kwargs: Any) -> None:
        options = {key: kwargs.pop(key) for key in self.options if key in kwargs}
        super().__init__(num_estimators, axis, **kwargs)
        self.adopt(keras.layers.LayerNormalization(name=self.name, **options))
        self.autocast = False  # the statistics need more than 16 bits

    def build(self, input_shape: Shape) -> None:
        channels = self.share(input_shape) * self.num_estimators
        self.gamma = self.weight("gamma", (channels,), autocast=False) if self.scale else None
        self.beta = self.weight("beta", (channels,), autocast=False) if self.center else None

    def call(self, inputs: Any) -> Any:
        x = ops.cast(inputs, keras.backend.result_type(self.compute_dtype, "float32"))
        x = ops.moveaxis(x, self.axis, -1) if self.axis != -1 else x
        shape = ops.shape(x)
        x = ops.reshape(x, (*shape[:-1], self.num_estimators, self.share(inputs.shape)))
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
        return resized(input_shape, self.axis, self.share(input_shape) * self.num_estimators)
