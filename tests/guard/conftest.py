"""Models whose true probabilities and errors are known, so that no test has to train one."""

from types import SimpleNamespace

import keras
import numpy as np
import pytest
from keras import layers
from scipy.special import softmax

import uncertainty_suite as us

KERNEL = np.random.default_rng(0).normal(size=(4, 3)) * 1.5


def linear(kernel, bias=0.0, activation=None, shape=(4,), dropout=0.0):
    """`activation(x @ kernel + bias)`, by way of a hidden layer of ReLUs that monitors can read."""
    width, units = np.shape(kernel)
    hidden, head = layers.Dense(2 * width, "relu"), layers.Dense(units, activation)
    model = keras.Sequential([keras.Input(shape, name="x"), hidden, layers.Dropout(dropout), head])
    hidden.set_weights([np.hstack([np.eye(width), -np.eye(width)]), np.zeros(2 * width)])
    head.set_weights([np.vstack([kernel, -np.asarray(kernel)]), np.zeros(units) + bias])
    return model


def draw(count, seed, shape=(4,)):
    """Inputs, and classes with the probabilities `softmax(x @ KERNEL)`."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(count, *shape)).astype("float32")
    return x, (x @ KERNEL + rng.gumbel(size=(*x.shape[:-1], 3))).argmax(axis=-1)


@pytest.fixture(scope="session")
def toy():
    return SimpleNamespace(
        kernel=KERNEL, linear=linear, draw=draw, truth=lambda x: softmax(x @ KERNEL, axis=-1)
    )


@pytest.fixture(scope="session")
def guard():
    """Of a classifier that is three times too sure."""
    model = linear(3 * KERNEL, activation="softmax", dropout=0.2)
    return us.Guard(model, max_error=0.1).fit(*draw(500, 1)).calibrate(*draw(2000, 2))


@pytest.fixture(scope="session")
def mixed():
    """Normal inputs, of which row 1 has a gap and row 2 is far from all others."""
    x = draw(64, 3)[0]
    x[1, 2], x[2] = np.nan, [90, -70, 80, 60]
    return x
