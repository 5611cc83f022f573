"""Tell one model from another."""

import hashlib
import math
from typing import Any

import keras
import numpy as np

from uncertainty_suite import network
from uncertainty_suite.network import backend
from uncertainty_suite.support import trees

_STAMPED = 8
_SMALL = 2**13


def fingerprint(model: keras.Layer) -> str:
    """A hash of the weights, activations and input scaling; the same on every back end."""
    parts = [_digest(weight) for weight in model.weights]
    for _, layer in network.walk(model):
        if isinstance(layer, keras.layers.Rescaling):
            parts += [_digest(np.float32(value)) for value in (layer.scale, layer.offset)]
        name = getattr(vars(layer).get("activation"), "__name__", "linear")
        parts += [name] if name != "linear" else []
    return hashlib.sha256(" ".join(sorted(parts)).encode()).hexdigest()


def stamp(model: keras.Layer) -> str:
    """A hash of a few small weights from all depths: quick, and changed by any usual training."""
    weights = model.weights
    small = [weight for weight in weights if math.prod(weight.shape) <= _SMALL] or weights[-1:]
    with backend.weights_lock(model):
        return "".join(map(_digest, small[:: -(len(small) // _STAMPED + 1)] + small[-2:-1]))


def _digest(value: Any) -> str:
    array = np.ascontiguousarray(trees.to_numpy(getattr(value, "value", value)))
    return hashlib.sha256(array.reshape(-1).view(np.uint8)).hexdigest()[:32] + str(array.shape)
