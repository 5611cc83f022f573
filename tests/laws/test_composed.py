"""The laws on models that nobody designed: each seed composes one from random parts."""

import keras
import numpy as np
import pytest
from keras import layers, ops

from . import contract
from .zoo import KerasDrop, called, normal

SHAPE = (4, 6)  # every part keeps it
QUIET = [
    lambda: layers.Dense(6, "tanh"),
    lambda: layers.Conv1D(6, 3, padding="same", activation="tanh"),
    layers.BatchNormalization,
    layers.LayerNormalization,
]
NOISY = [
    lambda: layers.Dropout(0.3),
    lambda: layers.Dropout(0.3, noise_shape=(None, 4, 1)),
    lambda: layers.SpatialDropout1D(0.3),
    lambda: layers.GaussianNoise(0.5),
    lambda: layers.GaussianDropout(0.2),
    lambda: layers.AlphaDropout(0.2),
    lambda: layers.GRU(6, dropout=0.3, recurrent_dropout=0.2, return_sequences=True),
    lambda: layers.TimeDistributed(layers.Dropout(0.3)),
    lambda: SelfAttention(),
    KerasDrop,
]


class SelfAttention(keras.Layer):
    def __init__(self):
        super().__init__()
        self.attention = layers.MultiHeadAttention(2, 3, dropout=0.4)

    def call(self, x):
        return x + self.attention(x, x)


class Chain(keras.Model):
    """Holds its parts in a list, and leaves it to Keras to hand `training` on."""

    def __init__(self, parts):
        super().__init__()
        self.parts = list(parts)

    def call(self, x):
        for part in self.parts:
            x = part(x)
        return x


class Branches(keras.Layer):
    """Holds its parts in a dict, and hands `training` on itself."""

    def __init__(self, parts):
        super().__init__()
        self.parts = {f"branch_{number}": part for number, part in enumerate(parts)}

    def call(self, x, training=False):
        return ops.tanh(sum(part(x, training=training) for part in self.parts.values()))


def sequential(parts):
    return keras.Sequential([keras.Input(SHAPE), *parts])


def functional(parts, join=lambda part, x: part(x)):
    x = inputs = keras.Input(SHAPE)
    for part in parts:
        x = join(part, x)
    return keras.Model(inputs, x)


def residual(parts):
    return functional(parts, lambda part, x: (x + part(x)) / 2)


def each_twice(parts):
    return functional(parts, lambda part, x: part(part(x)))


def pick(rng, options):
    return options[rng.integers(len(options))]


def part(rng, depth):
    if depth and rng.random() < 0.6:
        container = pick(rng, [sequential, functional, residual, each_twice, Chain, Branches])
        return container([part(rng, depth - 1) for _ in range(2)])
    return pick(rng, pick(rng, [QUIET, NOISY]))()


def composed(seed):
    rng = np.random.default_rng(seed)
    parts = [part(rng, 2), pick(rng, NOISY)(), part(rng, 1)]
    parts += [layers.Flatten(), layers.Dense(3, "softmax")]
    return called(pick(rng, [sequential, functional, Chain])(parts), normal(*SHAPE))


@pytest.mark.parametrize(
    "seed", [pytest.param(seed, marks=[pytest.mark.core] * (seed < 1)) for seed in range(8)]
)
def test_the_laws_hold_for_a_random_model(seed, tmp_path):
    specimen = contract.Specimen(lambda: composed(seed), normal(*SHAPE))
    checks = [contract.point_quantifiers, contract.samples, contract.extracted_logits]
    parts = contract.subject_of(specimen).model._flatten_layers()
    if not any(isinstance(each, KerasDrop) for each in parts):
        checks.append(contract.quantifier_monitor)
    for check in checks:
        contract.run(specimen, check, tmp_path)
