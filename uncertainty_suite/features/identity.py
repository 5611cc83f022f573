"""Tell one model from another."""

import math

import keras
import numpy as np

from uncertainty_suite import network
from uncertainty_suite.network.internals import own_variables
from uncertainty_suite.support import trees
from uncertainty_suite.support.fingerprint import digest, join

_WITNESSES = 8
_CHEAP = 2**18


def fingerprint(model: keras.Layer) -> str:
    """A hash of the weights, activations and input scaling; the same on every back end."""
    parts = [digest(weight) for weight in model.weights]
    for _, layer in network.walk(model):
        if isinstance(layer, keras.layers.Rescaling):
            parts += [digest(np.float32(value)) for value in (layer.scale, layer.offset)]
        name = getattr(vars(layer).get("activation"), "__name__", "linear")
        parts += [name] if name != "linear" else []
    return join(parts)


def witnesses(model: keras.Layer) -> list[keras.Variable]:
    """Each layer's smallest weight, which its training moves, and a few others from all depths."""
    smallest, others = [], []
    for layer in network.all_layers(model):
        weights = sorted(own_variables(layer), key=_size)  # freezing keeps this order
        smallest += weights[:1]
        others += [weight for weight in weights[1:] if _size(weight) <= _CHEAP]
    return smallest + others[:: -(len(others) // _WITNESSES + 1)]


def stamp(weights: list[keras.Variable]) -> str:
    """A hash of some values of each weight, which training or pruning changes."""
    tensors = (w.value if _size(w) <= _CHEAP else w.value[..., 0] for w in weights)
    values = [trees.to_numpy(tensor).ravel() for tensor in tensors]
    return digest(np.concatenate([[], *(v[:: len(v) // 512 | 1].astype(float) for v in values)]))


def _size(weight: keras.Variable) -> int:
    return math.prod(weight.shape)
