"""Turn a layer's output into one row an input, inside the compiled pass."""

from typing import Any

import numpy as np
from keras import ops

from uncertainty_suite.features.signals import Pool
from uncertainty_suite.network import internals

_SAMPLED = 1024
_SPREAD = (np.arange(_SAMPLED) * (5**0.5 - 1) / 2 % 1).astype("float32")  # aliases with no stride

POOLS = ("mean", "max", "flat", "sample")


def pooled(tensor: Any, pool: Pool, channels_first: bool) -> Any:
    """`(rows, width)` in float32. The mean leaves out positions that Keras has masked."""
    mask = internals.get_mask(tensor)
    tensor, rows = ops.cast(tensor, "float32"), ops.shape(tensor)[0]
    if pool in ("flat", "sample") or len(tensor.shape) <= 2:
        flat = tensor if len(tensor.shape) == 2 else ops.reshape(tensor, (rows, -1))
        if callable(pool):
            return pool(flat)
        return _sample(flat, tensor.shape[1:]) if pool == "sample" else flat
    if channels_first:
        tensor = ops.moveaxis(tensor, 1, -1)
    maps = ops.reshape(tensor, (rows, -1, ops.shape(tensor)[-1]))
    if callable(pool):
        return pool(maps)
    if pool == "max":
        return ops.max(maps, axis=1)
    if mask is None or len(mask.shape) != len(tensor.shape) - 1:
        return ops.mean(maps, axis=1)
    weights = ops.reshape(ops.cast(mask, "float32"), (rows, -1, 1))
    return ops.sum(maps * weights, axis=1) / ops.maximum(ops.sum(weights, axis=1), 1)


def _sample(flat: Any, row_shape: Any) -> Any:
    if len(row_shape) < 2 and np.prod(row_shape) <= _SAMPLED:  # a map's size may vary
        return flat
    width = ops.cast(ops.shape(flat)[1], "float32")
    return ops.take(flat, ops.cast(ops.multiply(_SPREAD, width), "int32"), axis=1)
