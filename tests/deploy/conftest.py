import keras
import numpy as np
import pytest
from keras import layers

import uncertainty_suite as us


@pytest.fixture(scope="session")
def images():
    return 4 * np.random.default_rng(0).random((12, 8, 8, 1), dtype="float32")


@pytest.fixture(scope="session")
def convnet():
    keras.utils.set_random_seed(0)
    return us.models.StochasticSequential(
        [
            keras.Input((8, 8, 1), name="image"),
            layers.Conv2D(4, 3, activation="relu"),
            layers.BatchNormalization(),
            layers.SpatialDropout2D(0.3),
            layers.Flatten(),
            layers.Dense(8, activation="relu"),
            layers.Dropout(0.4),
            layers.Dense(3, activation="softmax"),
        ]
    )


@pytest.fixture(scope="session")
def packed(convnet):
    keras.utils.set_random_seed(0)
    return us.models.pack(convnet)


@pytest.fixture(scope="session")
def regressor():
    keras.utils.set_random_seed(0)
    stack = [layers.GaussianNoise(0.1), layers.Flatten(), layers.Dense(8), layers.AlphaDropout(0.2)]
    return us.models.StochasticSequential(
        [keras.Input((8, 8, 1), name="image"), *stack, layers.Dense(2)]
    )
