"""Turn a layer's output into one row an input, inside the compiled pass."""

import inspect
from collections.abc import Callable
from typing import Any

import numpy as np
from keras import ops

Pool = str | Callable[..., Any]
"""How a map becomes a row: "mean", "max", "flat", "sample" (up to 1,024 of its values), or a
function in `keras.ops` to `(rows, width)` from `(rows, positions, channels)`, or for a flat layer
from `(rows, units)`. Masked positions come as zeros, and a function with a parameter `mask=None`
also gets the mask, as `(rows, positions, 1)`."""


_SAMPLED = 1024
_SPREAD = (np.arange(_SAMPLED) * (5**0.5 - 1) / 2 % 1).astype("float32")  # evenly, with no period

POOLS = ("mean", "max", "flat", "sample")


def pooled(tensor: Any, pool: Pool, channels_first: bool, mask: Any = None) -> Any:
    """`(rows, width)` in float32. Positions where `mask` is False are left out of a pooling."""
    tensor, rows = ops.cast(tensor, "float32"), ops.shape(tensor)[0]
    if pool in ("flat", "sample") or len(tensor.shape) <= 2:
        flat = tensor if len(tensor.shape) == 2 else ops.reshape(tensor, (rows, -1))
        if callable(pool):
            return pool(flat)
        return _sample(flat, tensor.shape[1:]) if pool == "sample" else flat
    if channels_first:
        tensor = ops.moveaxis(tensor, 1, -1)
    maps = ops.reshape(tensor, (rows, -1, ops.shape(tensor)[-1]))
    function = pool if callable(pool) else {"mean": masked_mean, "max": _masked_max}[pool]
    if mask is None:
        return function(maps)
    mask = ops.reshape(mask, (rows, -1, 1))
    takes_mask = "mask" in inspect.signature(function).parameters
    return function(ops.where(mask, maps, 0), **{"mask": mask} if takes_mask else {})


def masked_mean(maps: Any, mask: Any = None) -> Any:
    """The mean over those positions where the mask is True; 0 if there are none."""
    if mask is None:
        return ops.mean(maps, axis=1)
    weights = ops.cast(mask, "float32")
    return ops.sum(maps * weights, axis=1) / ops.maximum(ops.sum(weights, axis=1), 1)


def _masked_max(maps: Any, mask: Any = None) -> Any:
    if mask is not None:
        maps = ops.where(mask, maps, ops.min(maps, axis=1, keepdims=True))
    return ops.max(maps, axis=1)


def _sample(flat: Any, row_shape: Any) -> Any:
    if len(row_shape) < 2 and np.prod(row_shape) <= _SAMPLED:  # a map's size may vary
        return flat
    width = ops.cast(ops.shape(flat)[1], "float32")
    return ops.take(flat, ops.cast(ops.multiply(_SPREAD, width), "int32"), axis=1)
