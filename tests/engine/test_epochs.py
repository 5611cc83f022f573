"""An epoch in one call gives what Keras's own `fit` gives on the same order of rows."""

import keras
import numpy as np
import pandas as pd
import pytest

from uncertainty_suite.engine import epochs

BACKEND = keras.backend.backend()
pytestmark = [pytest.mark.core, pytest.mark.skipif(BACKEND == "torch", reason="It has no loop.")]
X = np.random.default_rng(0).normal(size=(90, 4))
Y = X[:, :3].argmax(axis=1)


def classifier(kind=keras.Sequential, first=(), **options):
    start = keras.initializers.GlorotUniform(0)
    last = keras.layers.Dense(3, "softmax", kernel_initializer=start)
    model = kind([keras.Input((4,)), *first, last])
    model.compile(keras.optimizers.SGD(0.1, 0.5), "sparse_categorical_crossentropy", **options)
    return model


def in_loops(model, **arguments):
    return epochs.fit(model, {"callbacks": []} | arguments, np.random.default_rng(0))


def assert_as_keras(make, callbacks=list, **arguments):
    ours, theirs = make(), make()
    found = in_loops(ours, callbacks=callbacks(), shuffle=False, **arguments)
    expected = theirs.fit(callbacks=callbacks(), shuffle=False, verbose=0, **arguments)
    assert (found.epoch, found.params) == (expected.epoch, expected.params)
    assert found.history.keys() == expected.history.keys()
    for name, values in expected.history.items():
        np.testing.assert_allclose(found.history[name], values, rtol=1e-4, err_msg=name)
    for one, other in zip(ours.get_weights(), theirs.get_weights(), strict=True):
        np.testing.assert_allclose(one, other, atol=1e-5)
    return found


@pytest.mark.parametrize("least_steps", [0, 10**9])
def test_weights_validation_and_callbacks_are_as_in_keras(monkeypatch, least_steps):
    monkeypatch.setattr(epochs, "_XLA_LEAST_STEPS", least_steps)
    monkeypatch.setattr(epochs, "_MOST_STEPS", 16)

    class Evaluate(keras.callbacks.Callback):
        def on_epoch_end(self, epoch, logs=None):
            logs["own"] = self.model.test_on_batch(X[:4].astype("float32"), Y[:4])[0]

    def callbacks():
        return [
            keras.callbacks.ReduceLROnPlateau(patience=1, min_delta=9, factor=0.5),
            keras.callbacks.EarlyStopping(patience=3, min_delta=9, restore_best_weights=True),
            Evaluate(),
        ]

    history = assert_as_keras(
        lambda: classifier(first=[keras.layers.BatchNormalization()], weighted_metrics=["acc"]),
        callbacks,
        x=X,
        y=Y,
        class_weight={0: 3.0},
        batch_size=4,
        epochs=9,
        initial_epoch=1,
        validation_split=0.21,
    )
    assert history.history["learning_rate"] == pytest.approx([0.1, 0.1, 0.05, 0.025])


def test_tables_and_several_outputs_with_sample_weights():
    def make():
        a, b = keras.Input((4,), name="a"), keras.Input((1,), name="b")
        dense = [keras.layers.Dense(1, kernel_initializer="ones", name=name) for name in "cd"]
        heads = [dense[0](a), dense[1](b)]
        model = keras.Model({"a": a, "b": b}, heads)
        model.compile("sgd", ["mse", "mae"])
        return model

    x, y = {"a": pd.DataFrame(X), "b": pd.Series(X[:, 0])}, [Y, X[:, 1]]
    assert_as_keras(make, x=x, y=y, sample_weight=Y + 1.0, batch_size=30, validation_data=(x, y))


class Reversed(keras.Sequential):
    """Its own step, with its own logs."""

    def train_step(self, *arguments):
        *state, (x, y) = arguments
        result = super().train_step(*state, (x, 2 - y))
        logs = {"first": x[0, 0]}
        return (logs, result[1]) if state else logs


def test_the_models_own_step_runs_on_a_new_order_in_each_epoch():
    ours, theirs, orders = classifier(Reversed), classifier(Reversed), np.random.default_rng(0)
    found = in_loops(ours, x=X, y=Y, epochs=2, batch_size=9).history["first"]
    for first in found:
        rows = orders.permutation(len(X))
        theirs.fit(X[rows], Y[rows], 9, shuffle=False, verbose=0)
        assert first == pytest.approx(X[rows[-9], 0])
    np.testing.assert_allclose(ours.get_weights()[0], theirs.get_weights()[0], atol=1e-5)


@pytest.mark.skipif(BACKEND != "tensorflow", reason="Only there does Keras raise.")
def test_xla_does_not_hide_a_label_out_of_range(monkeypatch):
    monkeypatch.setattr(epochs, "_XLA_LEAST_STEPS", 0)
    model = classifier()
    in_loops(model, x=X * np.nan, y=Y, batch_size=9)
    assert int(model.optimizer.iterations.numpy()) == 10
    with pytest.raises(Exception, match="outside the valid range"):
        in_loops(model, x=X, y=np.r_[3, Y[1:]], batch_size=9, shuffle=False)


def test_whatever_could_tell_is_left_to_keras():
    class OwnFit(keras.Sequential):
        def fit(self, *args, **kwargs):
            return super().fit(*args, **kwargs)

    model, data = classifier(), {"x": X, "y": Y}
    for other in (classifier(OwnFit), classifier(run_eagerly=True)):
        assert in_loops(other, **data) is None
    for change in (
        {"callbacks": [keras.callbacks.TerminateOnNaN()]},
        {"callbacks": [keras.callbacks.ModelCheckpoint("each.keras", save_freq=2)]},
        {"steps_per_epoch": 2},
        {"shuffle": "batch"},
        {"x": X.astype(str)},
        {"x": X[:0], "y": Y[:0]},
        {"batch_size": 2**20},
    ):
        assert in_loops(model, **data | change) is None
