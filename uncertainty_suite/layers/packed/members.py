"""Where the members lie in a tensor, and the layers that move them.

Inside a packed network, member m owns the m-th block of the channels. At its end the members are
on the batch axis: with B inputs, row m·B + b is member m on input b.
"""

from typing import Any

from keras import ops

from uncertainty_suite.layers.noise import register
from uncertainty_suite.layers.packed.base import MovingLayer, Shape, resized


def to_batch(x: Any, members: int, axis: int) -> Any:
    """Move the members from the channels on `axis` to the batch axis."""
    return x if members == 1 else ops.concatenate(ops.split(x, members, axis), 0)


def to_batch_shape(shape: Shape, members: int, axis: int) -> Shape:
    """The shape that `to_batch` gives."""
    rows, channels = shape[0], shape[axis]
    return (rows and rows * members, *resized(shape, axis, channels and channels // members)[1:])


def repeat_rows(x: Any, members: int) -> Any:
    """Repeat labels, weights or a mask to match what `to_batch` gives."""
    return None if x is None else ops.concatenate([x] * members, 0)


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
        return ops.concatenate(inputs, self.axis)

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
