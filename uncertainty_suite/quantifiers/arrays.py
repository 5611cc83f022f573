"""The operations that NumPy and `keras.ops` share, so that one formula serves both."""

from typing import Any, TypeVar

import numpy as np

from uncertainty_suite.core import trees

Array = Any
"""A NumPy array, or a tensor of the Keras back end."""

SameArray = TypeVar("SameArray", bound=Any)
"""An `Array`, for a function that returns an array for an array and a tensor for a tensor."""


def namespace(x: Array) -> Any:
    """Return `numpy` for host arrays and `keras.ops` for tensors."""
    if isinstance(x, np.ndarray | np.generic):
        return np
    from keras import ops

    return ops


def cast_like(x: Array, like: Array) -> Array:
    """Return `x` with the dtype of `like`."""
    xp = namespace(like)
    return x.astype(like.dtype) if xp is np else xp.cast(x, like.dtype)


def softmax(logits: Array) -> Array:
    """Softmax over the last axis."""
    xp = namespace(logits)
    weights = xp.exp(logits - xp.max(logits, axis=-1, keepdims=True))
    return weights / xp.sum(weights, axis=-1, keepdims=True)


def entropy(probs: Array) -> Array:
    """Shannon entropy over the last axis, in bits. A class of probability 0 adds 0."""
    xp = namespace(probs)
    return xp.abs(xp.sum(probs * xp.log2(xp.maximum(probs, 1e-37)), axis=-1))


def argmax(values: Array) -> Array:
    """The index of the largest entry on the last axis; of equal entries, the first."""
    xp = namespace(values)
    if xp is not np:  # Keras's argmax of floats needs operations that ONNX and LiteRT lack
        values = xp.cast(values >= xp.max(values, axis=-1, keepdims=True), "int32")
    return xp.argmax(values, axis=-1)


def is_top(values: Array) -> Array:
    """Mark the largest entry on the last axis; of equal entries, the first."""
    xp = namespace(values)
    if xp is np:  # NumPy's argmax is slow along a short axis, and is needed only to break ties
        top = ~(values < values.max(axis=-1, keepdims=True))
        if np.count_nonzero(top) * values.shape[-1] == values.size:
            return top
    return xp.equal(xp.expand_dims(argmax(values), -1), xp.arange(values.shape[-1]))


def mean_and_variance(samples: Array) -> tuple[Array, Array]:
    """The mean and the variance over axis 1.

    The first sample is subtracted beforehand. Otherwise rounding would swallow a small spread
    around a large mean.
    """
    xp = namespace(samples)
    deviations = samples - samples[:, :1]
    shift = xp.mean(deviations, axis=1, keepdims=True)
    return (samples[:, :1] + shift)[:, 0], xp.mean(xp.square(deviations - shift), axis=1)


def other_axes(x: Array) -> tuple[int, ...]:
    """All axes but the first."""
    return tuple(range(1, len(x.shape)))


def is_float(x: Array) -> bool:
    """Whether an array or tensor has a floating-point type."""
    return "float" in str(x.dtype)


def at_least_single(x: Array) -> Array:
    """An array or tensor in single precision, unless it has double."""
    if "float64" in str(x.dtype):
        return x
    return x.astype(np.float32) if (xp := namespace(x)) is np else xp.cast(x, "float32")


def finite_rows(tensors: trees.Tree, known: Array = None) -> Array:
    """For each row, whether it is `known` and free of NaN and infinity in all the tensors.

    None, as `known` or as the result, stands for all rows.
    """
    for x in filter(is_float, trees.leaves(tensors)):
        xp = namespace(x)
        finite = xp.less_equal(xp.abs(at_least_single(x)), trees.FLOAT32_MAX)
        finite = xp.all(finite, axis=other_axes(x)) if other_axes(x) else finite
        known = finite if known is None else xp.logical_and(known, finite)
    return known


def only(rows: Array, x: Array, otherwise: float) -> Array:
    """Keep `x` where the mask `rows` is true, and put `otherwise` elsewhere.

    The mask has the leading axes of `x`. None keeps everything.
    """
    if rows is None:
        return x
    xp = namespace(x)
    for _ in range(len(x.shape) - len(rows.shape)):
        rows = xp.expand_dims(rows, -1)
    if isinstance(otherwise, bool):  # ONNX Runtime cannot choose among booleans
        return xp.logical_or(xp.logical_not(rows), x) if otherwise else xp.logical_and(rows, x)
    return xp.where(rows, x, xp.full((), otherwise, x.dtype))
