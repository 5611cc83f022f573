"""Hashes of weights, which are the same on every back end."""

import hashlib
from collections.abc import Iterable
from typing import Any

import numpy as np

from uncertainty_suite.support import trees


def digest(value: Any) -> str:
    """A hash of the elements and the shape of a Keras variable, a tensor or an array."""
    array = np.ascontiguousarray(trees.to_numpy(getattr(value, "value", value)))
    flat = array.reshape(-1)
    content = repr(flat.tolist()).encode() if array.dtype == object else flat.view(np.uint8).data
    return hashlib.sha256(content).hexdigest()[:32] + str(array.shape)


def join(digests: Iterable[str]) -> str:
    """One hash of several. Their order does not count: freezing a layer reorders the weights."""
    return hashlib.sha256(" ".join(sorted(digests)).encode()).hexdigest()
