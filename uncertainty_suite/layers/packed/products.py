"""Grouped products: the forms that compute one, and the choice between them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from keras import ops

from uncertainty_suite.engine import backend


@dataclass
class Grouped:
    """`finish(multiply(x, kernel), bias)` for channels that fall into `groups` on `axis`.

    `multiply` is a matrix product or a convolution, and `finish` treats each channel alone.
    A kernel has Keras's grouped layout, `(..., inputs of one group, all outputs)`.

    No form has a block-diagonal kernel: its zeros, times one member's infinity, would give all
    members NaN, which a fused ReLU turns into zeros on which they then agree.
    """

    multiply: Callable[[Any, Any], Any]
    finish: Callable[[Any, Any], Any]
    groups: int
    axis: int = -1

    def __call__(self, x: Any, kernel: Any, bias: Any) -> Any:
        """Use the form that `benchmarks/packed_forms.py` found fastest for such a kernel."""
        if self.groups == 1:
            return self.native(x, kernel, bias)
        if backend.groups_run_well():
            return (self.native if len(kernel.shape) > 2 else self.batched)(x, kernel, bias)
        return self.separate(x, kernel, bias)

    def native(self, x: Any, kernel: Any, bias: Any) -> Any:
        """The back end's own grouped convolution."""
        return self.finish(self.multiply(x, kernel), bias)

    def separate(self, x: Any, kernel: Any, bias: Any) -> Any:
        """One product for each group, finished at once so that the back end can fuse the two."""
        biases = [None] * self.groups if bias is None else ops.split(bias, self.groups)
        parts = ops.split(x, self.groups, self.axis), ops.split(kernel, self.groups, -1), biases
        return ops.concatenate(list(map(self.native, *parts)), self.axis)

    def batched(self, x: Any, kernel: Any, bias: Any) -> Any:
        """One batched matrix product, on the last axis."""
        inputs, outputs = kernel.shape
        rows = ops.swapaxes(ops.reshape(x, (-1, self.groups, inputs)), 0, 1)
        blocks = ops.swapaxes(ops.reshape(kernel, (inputs, self.groups, -1)), 0, 1)
        result = ops.swapaxes(ops.matmul(rows, blocks), 0, 1)
        return self.finish(ops.reshape(result, (*ops.shape(x)[:-1], outputs)), bias)
