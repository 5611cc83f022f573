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
    """A few weights that are quick to read, from all depths and with the last two among them."""
    layers = [model, *(layer for _, layer in network.walk(model))]
    weights = [w for layer in layers for w in own_variables(layer)]  # freezing keeps this order
    cheap = [weight for weight in weights if math.prod(weight.shape) <= _CHEAP] or weights[-1:]
    stride = len(cheap) // _WITNESSES | 1  # odd, so that it meets kernels and biases alike
    return cheap[:-2:stride] + cheap[-2:]


def stamp(weights: list[keras.Variable]) -> str:
    """A hash of some values of each weight, which training or pruning changes."""
    values = [trees.to_numpy(weight.value).ravel() for weight in weights]
    return digest(np.concatenate([[], *(v[:: len(v) // 512 | 1].astype(float) for v in values)]))
