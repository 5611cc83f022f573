"""The networks of overheads.py, their data, and each interface through which it is fed."""

from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf
from keras import layers
from keras.tree import map_structure

CLASSES, BATCH = 6, 32


def separable(draw):
    """Images. Like the next two, it returns its inputs, their features, and rows from `draw`."""
    images = keras.Input((40, 40, 3))
    h = layers.Conv2D(12, 3, 2, activation="relu")(images)
    for filters in (24, 48):
        h = layers.BatchNormalization(momentum=0.8)(layers.SeparableConv2D(filters, 3, 2)(h))
        h = layers.ReLU()(h)
    return images, layers.GlobalAveragePooling2D()(h), draw(40, 40, 3)


def gated(draw):
    series = keras.Input((24, 8))
    return series, layers.Dense(96, "gelu")(layers.GRU(48)(series)), draw(24, 8)


def tokens(draw):
    inputs = {
        "words": keras.Input((48,), dtype="int32", name="words"),
        "facts": keras.Input((6,), name="facts"),
    }
    h = layers.Conv1D(64, 5, activation="relu")(layers.Embedding(2000, 32)(inputs["words"]))
    h = layers.Concatenate()([layers.GlobalMaxPooling1D()(h), inputs["facts"]])
    return inputs, h, {"words": (1999 * draw(48)).astype("int32"), "facts": draw(6)}


NETWORKS = {make.__name__: make for make in (separable, gated, tokens)}


class Batches(keras.utils.PyDataset):
    def __init__(self, x, y):
        super().__init__()
        self.x, self.y = x, y

    def __len__(self):
        return -(-len(self.y) // BATCH)

    def __getitem__(self, index):
        return take((self.x, self.y), slice(BATCH * index, BATCH * (index + 1)))


class Fed(NamedTuple):
    """Rows as a user passes them. A data set holds its own labels, and `y` is then None."""

    x: Any
    y: np.ndarray | None
    rows: int


INTERFACES = {
    "arrays": lambda x, y: (x, y),
    "tf.data": lambda x, y: (tf.data.Dataset.from_tensor_slices((x, y)).batch(BATCH), None),
    "PyDataset": lambda x, y: (Batches(x, y), None),
}


def take(arrays, rows):
    return map_structure(lambda array: array[rows], arrays)


class Network:
    """A network with `rows` noisy rows of six classes, on some of which it is trained."""

    def __init__(self, name, rows):
        self.name = name
        keras.utils.set_random_seed(0)
        rng = np.random.default_rng(0)
        self.y = rng.integers(CLASSES, size=rows)

        def draw(*shape):
            centres = rng.random((CLASSES, *shape), "float32")
            return 0.3 * centres[self.y] + 0.7 * rng.random((rows, *shape), "float32")

        self.x = NETWORKS[name](draw)[2]
        self.y[::10] = rng.integers(CLASSES, size=len(self.y[::10]))  # so that some are wrong
        trained = compiled(self.untrained())
        trained.fit(*take((self.x, self.y), slice(-2000, None)), 50, epochs=3, verbose=0)
        self._weights = trained.get_weights()

    def classifier(self):
        """A new copy of the trained model, for which nothing has been compiled."""
        model = self.untrained()
        model.set_weights(self._weights)
        return model

    def fed(self, rows, interface="arrays"):
        return Fed(*INTERFACES[interface](*take((self.x, self.y), slice(rows))), rows)

    def untrained(self, units=CLASSES, activation="softmax"):
        inputs, h, _ = NETWORKS[self.name](lambda *shape: np.zeros(shape))
        h = layers.Dense(64, "relu", name="hidden")(layers.Dropout(0.2, name="dropout")(h))
        return keras.Model(inputs, layers.Dense(units, activation)(h))


def compiled(model):
    model.compile(keras.optimizers.Adam(0.005), "sparse_categorical_crossentropy")
    return model
