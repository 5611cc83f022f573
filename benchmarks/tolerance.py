"""How far scores with a `tolerance` fall from those of all 64 samples, and the time that it saves.

python benchmarks/tolerance.py
"""

import functools

import harness
import keras
from keras import layers
from sklearn.datasets import load_digits

import uncertainty_suite as us

TOLERANCES = {"mi": 0.05, "pred_entropy": 0.1, "var_ratio": 0.05}


def perceptron():
    hidden = [layers.Dropout(0.25), layers.Dense(192, "relu"), layers.Dense(96, "relu")]
    return [keras.Input((64,)), *hidden]


def convnet():
    stack = [keras.Input((64,)), layers.Reshape((8, 8, 1))]
    for filters in (32, 64):
        stack += [layers.Conv2D(filters, 3, activation="relu"), layers.Dropout(0.25)]
    return [*stack, layers.Flatten()]


def compare(make):
    x, y = load_digits(return_X_y=True)
    keras.utils.set_random_seed(0)
    model = us.models.StochasticSequential([*make(), layers.Dense(10, "softmax")])
    model.compile(keras.optimizers.Adam(0.005), "sparse_categorical_crossentropy")
    model.fit(x[::2] / 16, y[::2], batch_size=100, epochs=40, verbose=0)
    for name, tolerance in TOLERANCES.items():
        full = functools.partial(model.predict_quantified, x[1::2] / 16, name, seed=0, verbose=0)
        early = functools.partial(full, tolerance=tolerance)
        errors = (early()[1] - full()[1]) / tolerance
        shares = (f"{share.mean():.1%}" for share in (errors < -3, errors > 3))
        speed_up = harness.warm_seconds(full, 1) / harness.warm_seconds(early, 1)
        yield [make.__name__, name, tolerance, *shares, float(abs(errors).mean()), speed_up]


if __name__ == "__main__":
    header = ["Network", "Quantifier", "Tolerance", "Too low", "Too high", "Mean error", "Speed-up"]
    harness.print_table(header, (row for make in (perceptron, convnet) for row in compare(make)))
