"""Tell one model from another."""

import hashlib
from typing import Any

import keras
import numpy as np

from uncertainty_suite import network

_STAMPED = 8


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
    weights = [w for w in weights if len(w.shape) == 1] + sorted(weights, key=_size)[:1]
    last = [w for w in model.weights[-2:] if _size(w) <= 2**16]
    return "".join(map(_digest, weights[:: -(len(weights) // _STAMPED + 1)] + last))


def _size(weight: keras.Variable) -> int:
    return int(np.prod(weight.shape))


def _digest(weight: Any) -> str:
    array = np.ascontiguousarray(keras.ops.convert_to_numpy(weight))
    return hashlib.sha256(array.reshape(-1).view(np.uint8)).hexdigest()[:32] + str(array.shape)
