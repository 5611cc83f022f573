"""The networks that several benchmarks time, written for both Keras 2 and Keras 3.

Each function takes the `keras` module, and returns a model and some inputs for it.
"""

import numpy as np


def _images(count, *shape):
    return np.random.default_rng(0).random((count, *shape), dtype="float32")


def _tokens(count, length):
    return np.random.default_rng(0).integers(1, 1000, (count, length), dtype="int32")


def _dense(keras, inputs, width, rate, classes):
    layers = keras.layers
    hidden = [x for _ in range(2) for x in (layers.Dense(width, "relu"), layers.Dropout(rate))]
    return keras.Sequential([keras.Input((inputs,)), *hidden, layers.Dense(classes, "softmax")])


def convnet(keras):
    layers = keras.layers
    model = keras.Sequential(
        [
            keras.Input((28, 28, 1)),
            layers.Conv2D(32, 3, activation="relu"),
            layers.MaxPooling2D(),
            layers.Conv2D(64, 3, activation="relu"),
            layers.MaxPooling2D(),
            layers.Flatten(),
            layers.Dropout(0.5),
            layers.Dense(10, "softmax"),
        ]
    )
    return model, _images(2000, 28, 28, 1)


def one_input(keras):
    model, x = convnet(keras)
    return model, x[:1]


def mlp(keras):
    return _dense(keras, 784, 512, 0.2, 10), _images(2000, 784)


def tabular(keras):
    return _dense(keras, 16, 64, 0.1, 3), _images(10_000, 16)


def vgg(keras):
    layers = keras.layers
    stack = [keras.Input((32, 32, 3))]
    for filters in (32, 64, 128):
        stack += [layers.Conv2D(filters, 3, padding="same", activation="relu") for _ in range(2)]
        stack += [layers.MaxPooling2D(), layers.Dropout(0.2)]
    stack += [layers.Flatten(), layers.Dense(128, "relu"), layers.Dropout(0.2)]
    return keras.Sequential([*stack, layers.Dense(10, "softmax")]), _images(100, 32, 32, 3)


def block_convnet(keras):
    layers = keras.layers
    stack = [keras.Input((28, 28, 1))]
    for filters in (32, 64):
        stack += [layers.Conv2D(filters, 3, activation="relu"), layers.MaxPooling2D()]
        stack += [layers.Dropout(0.25)]
    stack += [layers.Flatten(), layers.Dense(128, "relu"), layers.Dropout(0.5)]
    return keras.Sequential([*stack, layers.Dense(10, "softmax")]), _images(1000, 28, 28, 1)


def residual(keras):
    layers = keras.layers
    inputs = keras.Input((32, 32, 3))
    x = layers.Conv2D(16, 3, padding="same", activation="relu")(inputs)
    for filters in (16, 32, 64):
        skip = layers.Conv2D(filters, 1, strides=2)(x)
        x = layers.Conv2D(filters, 3, strides=2, padding="same")(x)
        x = layers.Dropout(0.1)(layers.ReLU()(layers.BatchNormalization()(x)))
        x = layers.BatchNormalization()(layers.Conv2D(filters, 3, padding="same")(x))
        x = layers.ReLU()(layers.Add()([x, skip]))
    outputs = layers.Dense(10, "softmax")(layers.GlobalAveragePooling2D()(x))
    return keras.Model(inputs, outputs), _images(300, 32, 32, 3)


def backbone(keras):
    base = keras.applications.MobileNetV2(
        (96, 96, 3), weights=None, include_top=False, pooling="avg"
    )
    head = [keras.layers.Dropout(0.3), keras.layers.Dense(10, "softmax")]
    return keras.Sequential([keras.Input((96, 96, 3)), base, *head]), _images(32, 96, 96, 3)


def lstm(keras):
    layers = keras.layers
    stack = [layers.Embedding(1000, 32), layers.LSTM(64, dropout=0.2), layers.Dense(4, "softmax")]
    return keras.Sequential([keras.Input((40,), dtype="int32"), *stack]), _tokens(300, 40)


def transformer(keras):
    layers = keras.layers
    inputs = keras.Input((32,), dtype="int32")
    x = layers.Embedding(1000, 64)(inputs)
    for _ in range(2):
        attended = layers.MultiHeadAttention(4, 16, dropout=0.1)(x, x)
        x = layers.LayerNormalization()(x + layers.Dropout(0.1)(attended))
        fed = layers.Dense(64)(layers.Dense(128, "relu")(x))
        x = layers.LayerNormalization()(x + layers.Dropout(0.1)(fed))
    outputs = layers.Dense(4, "softmax")(layers.GlobalAveragePooling1D()(x))
    return keras.Model(inputs, outputs), _tokens(100, 32)
