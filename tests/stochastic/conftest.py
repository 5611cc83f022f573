import keras
import numpy as np
import pytest
from keras import layers

import uncertainty_suite as us


@pytest.fixture(autouse=True)
def seeded_weights():
    keras.utils.set_random_seed(0)


@pytest.fixture
def build():
    """`build(shape, *layers)` is a StochasticSequential with that input."""
    return lambda shape, *stack: us.models.StochasticSequential([keras.Input(shape), *stack])


@pytest.fixture
def classifier(build):
    return build((6,), layers.Dense(16, "relu"), layers.Dropout(0.4), layers.Dense(3, "softmax"))


@pytest.fixture
def rows():
    """`rows(*shape)` is a seeded array of normal values."""
    return lambda *shape: np.random.default_rng(0).normal(size=shape).astype("float32")
