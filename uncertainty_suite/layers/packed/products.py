"""Grouped products: the forms that compute one, and the choice between them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np
from keras import ops

from uncertainty_suite.network import backend

_NARROW = 32  # channels; up to here a CPU's vectors have room for the zeros of `diagonal`


@dataclass
class Grouped:
    """`finish(multiply(x, kernel), bias)` for channels that fall into `groups` on `axis`.

    `multiply` is a matrix product or a convolution, and `finish` treats each channel alone.
    A kernel has Keras's grouped layout, `(..., inputs of one group, all outputs)`.
    """

    multiply: Callable[[Any, Any], Any]
    finish: Callable[[Any, Any], Any]
    groups: int
    axis: int = -1

    def __call__(self, x: Any, kernel: Any, bias: Any) -> Any:
        """Use the form that `benchmarks/packed_forms.py` found fastest for such a kernel."""
        *window, inputs, outputs = kernel.shape
        if self.groups == 1:
            return self.native(x, kernel, bias)
        if _groups_run_well():
            return (self.native if window else self.batched)(x, kernel, bias)
        if window and max(self.groups * inputs, outputs) <= _NARROW:
            return self.diagonal(x, kernel, bias)
        return self.separate(x, kernel, bias)

    def native(self, x: Any, kernel: Any, bias: Any) -> Any:
        """The back end's own grouped convolution."""
        return self.finish(self.multiply(x, kernel), bias)

    def separate(self, x: Any, kernel: Any, bias: Any) -> Any:
        """One product for each group, finished at once so that the back end can fuse the two."""
        biases = [None] * self.groups if bias is None else ops.split(bias, self.groups)
        parts = ops.split(x, self.groups, self.axis), ops.split(kernel, self.groups, -1), biases
        return ops.concatenate(list(map(self.native, *parts)), self.axis)

    def diagonal(self, x: Any, kernel: Any, bias: Any) -> Any:
        """One product with a block-diagonal kernel: more arithmetic, but no data is moved."""
        *window, inputs, outputs = kernel.shape
        owns = np.repeat(np.eye(self.groups, dtype=bool), outputs // self.groups, axis=1)[:, None]
        blocks = ops.where(owns, ops.expand_dims(kernel, -3), 0)
        return self.native(x, ops.reshape(blocks, (*window, self.groups * inputs, outputs)), bias)

    def batched(self, x: Any, kernel: Any, bias: Any) -> Any:
        """One batched matrix product, on the last axis."""
        inputs, outputs = kernel.shape
        rows = ops.swapaxes(ops.reshape(x, (-1, self.groups, inputs)), 0, 1)
        blocks = ops.swapaxes(ops.reshape(kernel, (inputs, self.groups, -1)), 0, 1)
        result = ops.swapaxes(ops.matmul(rows, blocks), 0, 1)
        return self.finish(ops.reshape(result, (*ops.shape(x)[:-1], outputs)), bias)


def _groups_run_well() -> bool:
    """On a CPU, XLA trains a grouped convolution very slowly, and Keras forces it on TensorFlow."""
    name = keras.backend.backend()
    return name == "torch" or (name == "jax" and backend.on_accelerator())
