import keras
import numpy as np
import pytest
from keras import layers

import uncertainty_suite as us


@pytest.fixture(autouse=True)
def seeded_weights():
    keras.utils.set_random_seed(0)


@pytest.fixture(scope="session")
def build():
    """`build(shape, *layers)` is a StochasticSequential with that input."""
    return lambda shape, *stack: us.models.StochasticSequential([keras.Input(shape), *stack])


@pytest.fixture(scope="session")
def new_classifier(build):
    def make():
        keras.utils.set_random_seed(0)
        stack = layers.Dense(16, "relu"), layers.Dropout(0.4), layers.Dense(3, "softmax")
        return build((6,), *stack)

    return make


@pytest.fixture(scope="module")
def classifier(new_classifier):
    """Shared, with its compiled programs, by the tests that do not change it."""
    return new_classifier()


@pytest.fixture
def rows():
    """`rows(*shape)` is a seeded array of normal values."""
    return lambda *shape: np.random.default_rng(0).normal(size=shape).astype("float32")
