"""Grouped products: the forms that compute one, and the choice between them.

A kernel has Keras's grouped layout, `(..., inputs of one group, all outputs)`, and a product is a
function `(x, kernel)` such as a matrix product or a convolution.
"""

from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from keras import ops

Product = Callable[[Any, Any], Any]


def native(product: Product, x: Any, kernel: Any, groups: int, axis: int) -> Any:
    """The back end's own grouped convolution."""
    return product(x, kernel)


def separate(product: Product, x: Any, kernel: Any, groups: int, axis: int) -> Any:
    """One product for each group."""
    pairs = zip(ops.split(x, groups, axis), ops.split(kernel, groups, -1), strict=True)
    return ops.concatenate([product(*pair) for pair in pairs], axis)


def diagonal(product: Product, x: Any, kernel: Any, groups: int, axis: int) -> Any:
    """One product with a block-diagonal kernel: more arithmetic, but no data is moved."""
    *window, inputs, outputs = kernel.shape
    owns = np.repeat(np.eye(groups, dtype="float32"), outputs // groups, axis=1)[:, None]
    blocks = ops.expand_dims(kernel, -3) * ops.cast(owns, kernel.dtype)
    return product(x, ops.reshape(blocks, (*window, groups * inputs, outputs)))


def batched(product: Product, x: Any, kernel: Any, groups: int, axis: int) -> Any:
    """One batched matrix product, on the last axis."""
    inputs, outputs = kernel.shape
    rows = ops.transpose(ops.reshape(x, (-1, groups, inputs)), (1, 0, 2))
    blocks = ops.transpose(ops.reshape(kernel, (inputs, groups, outputs // groups)), (1, 0, 2))
    result = ops.transpose(ops.matmul(rows, blocks), (1, 0, 2))
    return ops.reshape(result, (*ops.shape(x)[:-1], outputs))


def fastest(kernel_shape: tuple[int, ...], groups: int) -> Callable[..., Any]:
    """The form that `benchmarks/packed_forms.py` found fastest for a kernel of this kind."""
    *window, inputs, outputs = kernel_shape
    torch = keras.backend.backend() == "torch"
    if groups == 1 or (window and torch):
        return native
    if not window:
        return batched if torch else separate
    return diagonal if outputs <= 32 and groups * inputs <= 32 else separate
