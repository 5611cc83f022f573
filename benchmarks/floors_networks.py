"""The networks of floors.py, their data, and each interface through which it is fed."""

from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf
from keras import layers
from keras.tree import map_structure

CLASSES, BATCH = 6, 32


def images(draw):
    """Inverted residual blocks. It returns its inputs, their features, and rows from `draw`."""
    pixels = keras.Input((32, 32, 3))
    h = layers.Conv2D(16, 3, 2, "same", activation="silu")(pixels)
    for filters in (16, 32):
        wide = layers.Conv2D(3 * filters, 1, activation="silu")(h)
        wide = layers.BatchNormalization(momentum=0.8)(layers.DepthwiseConv2D(3, 2, "same")(wide))
        h = layers.Conv2D(filters, 1)(layers.Activation("silu")(wide))
    return pixels, layers.GlobalAveragePooling2D()(h), draw(32, 32, 3)


def table(draw):
    """Numbers and embedded categories, through a residual block. It returns what `images` does."""
    inputs = {
        "codes": keras.Input((8,), dtype="int32", name="codes"),
        "numbers": keras.Input((24,), name="numbers"),
    }
    embedded = layers.Flatten()(layers.Embedding(50, 8)(inputs["codes"]))
    h = layers.Dense(192)(layers.Concatenate()([embedded, inputs["numbers"]]))
    h = h + layers.Dense(192)(layers.Dense(384, "gelu")(layers.LayerNormalization()(h)))
    return inputs, h, {"codes": (49 * draw(8)).astype("int32"), "numbers": draw(24)}


NETWORKS = {make.__name__: make for make in (images, table)}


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
        trained.fit(*take((self.x, self.y), slice(-2000, None)), 50, epochs=2, verbose=0)
        self._weights = trained.get_weights()

    def classifier(self):
        """A new copy of the trained model, for which nothing has been compiled."""
        model = self.untrained()
        model.set_weights(self._weights)
        return model

    def fed(self, rows, interface="arrays"):
        return Fed(*INTERFACES[interface](*take((self.x, self.y), slice(rows))), rows)

    def untrained(self, head=None):
        """The network with new weights, and with another last layer if one is given."""
        inputs, h, _ = NETWORKS[self.name](lambda *shape: np.zeros(shape))
        h = layers.Dense(64, "relu", name="hidden")(layers.Dropout(0.2, name="dropout")(h))
        return keras.Model(inputs, (head or layers.Dense(CLASSES, "softmax"))(h))


def compiled(model):
    model.compile(keras.optimizers.Adam(0.005), "sparse_categorical_crossentropy")
    return model
