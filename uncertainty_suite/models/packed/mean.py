"""The layer that turns the members' outputs into the ensemble's."""

from typing import Any

import keras
from keras import ops

from uncertainty_suite.engine import internals
from uncertainty_suite.engine.outputs import head_of_tensor
from uncertainty_suite.layers.noise import register
from uncertainty_suite.layers.packed.base import PackedLayer, Shape
from uncertainty_suite.layers.packed.members import JoinMembers, SplitMembers
from uncertainty_suite.quantifiers import Head

_ROWS = "_packed_rows"


@register
class MemberMean(PackedLayer):
    """Average members that lie on the batch axis.

    `logits` is "softmax" or "sigmoid" if they give logits, whose probabilities are then averaged.
    The result carries its input, as Keras's softmax carries its logits, so that the loss can be
    taken for each member with no second pass: `rows_behind` returns it.
    """

    def __init__(
        self, num_estimators: int, axis: int = 0, logits: str | None = None, **kwargs: Any
    ) -> None:
        super().__init__(num_estimators, axis, autocast=False, **kwargs)
        self.logits = logits

    def by_member(self, rows: Any) -> Any:
        """Reshape `(members · inputs, ...)` to `(members, inputs, ...)`."""
        count, *rest = ops.shape(rows)
        return ops.reshape(rows, (self.num_estimators, count // self.num_estimators, *rest))

    def call(self, inputs: Any) -> Any:
        x = ops.cast(inputs, self.compute_dtype)
        if self.logits:
            x = ops.softmax(x) if self.logits == "softmax" else ops.sigmoid(x)
        mean = ops.mean(self.by_member(x), axis=0)
        internals.set_tensor_attr(mean, _ROWS, inputs)
        return mean

    def as_output(self, mean: Any) -> Any:
        """The mean on the scale of a member's output, which is what metrics expect."""
        if not self.logits:
            return mean
        scaled = ops.log(ops.maximum(mean, 1e-37))
        if self.logits == "sigmoid":
            scaled = scaled - ops.log(ops.maximum(1 - mean, keras.config.epsilon()))
        internals.set_mask(scaled, internals.get_mask(mean))
        return scaled

    @property
    def head(self) -> Head:
        """What the result means, for `network.heads`."""
        if self.logits:
            return Head(self.logits)
        tensor = self.input
        while isinstance((made := internals.producer(tensor))[0], JoinMembers | SplitMembers):
            tensor = made[2][0]
        return head_of_tensor(tensor)

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        rows, *rest = input_shape
        return (rows and rows // self.num_estimators, *rest)

    def compute_mask(self, inputs: Any, previous_mask: Any = None) -> Any:
        if previous_mask is None or isinstance(previous_mask, keras.KerasTensor):
            return None
        return self.by_member(previous_mask)[0]

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"logits": self.logits}


def rows_behind(mean: Any) -> Any:
    """The members' raw outputs that a `MemberMean` averaged to give this tensor, or None."""
    return internals.get_tensor_attr(mean, _ROWS)
