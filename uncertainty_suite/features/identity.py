"""Tell one model from another."""

from typing import Any

import keras
import numpy as np

from uncertainty_suite import engine
from uncertainty_suite.core import fingerprint as hashes
from uncertainty_suite.engine import backend
from uncertainty_suite.engine.internals import own_variables


def fingerprint(model: keras.Layer) -> str:
    """A hash of the weights, activations and input scaling; the same on every back end."""
    settings = []
    for _, layer in engine.walk(model):
        if isinstance(layer, keras.layers.Rescaling):
            settings += [hashes.digest(np.float32(value)) for value in (layer.scale, layer.offset)]
        name = getattr(vars(layer).get("activation"), "__name__", "linear")
        settings += [name] if name != "linear" else []
    return hashes.of_weights(model.weights, *settings)


def witnesses(model: keras.Layer) -> list[keras.Variable]:
    """The weights that a stamp reads, in an order that freezing a layer does not change."""
    return hashes.witnesses(map(own_variables, engine.all_layers(model)))


def stamp(model: Any, known: list[keras.Variable] | None = None) -> bytes:
    """A value that is quick to get, and changes when a Keras model or an ensemble is trained.

    Args:
        known: The model's `witnesses`, if they are at hand.
    """
    if not isinstance(model, keras.Layer):
        return model.fingerprint().encode()
    with backend.weights_lock(model):
        return hashes.stamp(known or witnesses(model))
