"""Tell one set of weights from another, alike on every back end.

A fingerprint hashes all values, and is saved. A stamp reads a part, and is compared at each call.
"""

import hashlib
import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from uncertainty_suite.core import trees

_SMALL = 2**14  # elements of a weight that a stamp holds whole
_CHEAP = 2**18  # and of one that costs less to read than to slice
_OTHERS = 8


def digest(value: Any) -> str:
    """A hash of the elements and the shape of a Keras variable, a tensor or an array."""
    array = np.ascontiguousarray(trees.to_numpy(_tensor(value)))
    return hashlib.sha256(_content(array)).hexdigest()[:32] + str(array.shape)


def join(digests: Iterable[str]) -> str:
    """One hash of several. Their order does not count: freezing a layer reorders the weights."""
    return hashlib.sha256(" ".join(sorted(digests)).encode()).hexdigest()


def of_weights(weights: Iterable[Any], *settings: str) -> str:
    """The fingerprint of these weights, and of any settings that count with them."""
    return join([*map(digest, weights), *settings])


def witnesses(layers: Iterable[Sequence[Any]]) -> list[Any]:
    """Of each layer's own weights, those that a stamp reads.

    They are all small ones, each layer's smallest, and a few others from all depths.
    """
    chosen, others = [], []
    for weights in layers:
        ordered = sorted(weights, key=_size)
        chosen += ordered[:1]
        others += [weight for weight in ordered[1:] if _size(weight) <= _CHEAP]
    step = len(others) // _OTHERS + 1
    spread = set(range(len(others))[::-step])
    return chosen + [w for place, w in enumerate(others) if place in spread or _size(w) <= _SMALL]


def stamp(weights: Sequence[Any]) -> bytes:
    """The values of the small weights and some of each large one, which training changes.

    They are not hashed, since comparing them is faster. If none is small, all are hashed whole.
    """
    sizes = [*map(_size, weights)]
    if min(sizes, default=0) > _SMALL:
        return of_weights(weights).encode()
    parts = []
    for tensor, size in zip(map(_tensor, weights), sizes, strict=True):
        values = trees.to_numpy(tensor if size <= _CHEAP else tensor[..., 0]).ravel()
        parts.append(_content(values if size <= _SMALL else values[:: len(values) // 512 | 1]))
    return b"".join(parts)


def _size(weight: Any) -> int:
    return math.prod(weight.shape)


def _tensor(weight: Any) -> Any:
    """Keras's `value` may be a TensorFlow variable, whose `value()` is the fast way to read it."""
    held = getattr(weight, "value", weight)
    held = getattr(held, "value", held)
    return held() if callable(held) else held


def _content(array: np.ndarray) -> Any:
    flat = np.ascontiguousarray(array).reshape(-1)
    return repr(flat.tolist()).encode() if array.dtype == object else flat.view(np.uint8).data
