"""`UncertaintyMetrics` logs `judge`'s values, and Keras's callbacks act on them."""

import random
from types import SimpleNamespace

import keras
import numpy as np
import pandas as pd
import pytest
from keras import callbacks, layers
from scipy.special import softmax
from sklearn.metrics import log_loss

import uncertainty_suite as us
from uncertainty_suite.callbacks import UncertaintyMetrics
from uncertainty_suite.engine import Network

RNG = np.random.default_rng(0)
X, Y = RNG.normal(size=(32, 4)).astype("float32"), RNG.integers(3, size=32)
CLASS_METRICS = ["nll", "brier", "ece", "adaptive_ece", "error_auroc", "aurc"]


def classifier(kind=keras.Sequential, **compiling):
    model = kind([keras.Input((4,)), layers.Dropout(0.2), layers.Dense(3, "softmax")])
    model.compile(keras.optimizers.SGD(0.5), "sparse_categorical_crossentropy", **compiling)
    return model


def fit(model, *listed, epochs=2, y=Y):
    return model.fit(X, y, epochs=epochs, callbacks=list(listed), verbose=0).history


class Shuffled(keras.utils.PyDataset):
    """It draws from the global generators whenever it is read."""

    def __len__(self):
        return 2

    def __getitem__(self, index):
        return X[index::2], Y[index::2]

    def on_epoch_end(self):
        random.random(), np.random.rand(), keras.random.uniform(())  # noqa: NPY002


@pytest.mark.core
def test_the_values_are_judges_and_training_is_undisturbed(monkeypatch):
    def train(*listed):
        keras.utils.set_random_seed(0)
        model = classifier()
        history = fit(model, *listed, epochs=3)
        draws = random.random(), np.random.rand(), float(keras.random.uniform(()))  # noqa: NPY002
        return model, history, draws

    compiled, compile_, epochs = [], Network.compile, []
    monkeypatch.setattr(Network, "compile", lambda *a, **k: compiled.append(1) or compile_(*a, **k))

    class Record(callbacks.Callback):
        def on_epoch_end(self, epoch, logs=None):
            epochs.append((self.model.get_weights(), len(compiled)))

    sampled = UncertaintyMetrics((X, Y), ["mi"], num_samples=4)
    model, history, draws = train(UncertaintyMetrics(Shuffled()), sampled, Record())
    alone, plain_history, plain_draws = train()
    assert (history["loss"], draws) == (plain_history["loss"], plain_draws)
    np.testing.assert_array_equal(model.get_weights()[0], alone.get_weights()[0])
    assert len({count for _, count in epochs}) == 1

    stochastic = us.models.stochastic_from_keras(model)
    for epoch, (weights, _) in enumerate(epochs):
        model.set_weights(weights)
        table = us.metrics.judge(X, Y, model=stochastic, num_samples=4, seed=0).table
        for start, row in [("", "max_softmax"), ("mutual_information_", "mutual_information")]:
            logged = [history[f"val_{start}{name}"][epoch] for name in CLASS_METRICS]
            assert {type(each) for each in logged} == {float}
            np.testing.assert_allclose(logged, table.loc[row, CLASS_METRICS], atol=1e-6)
    assert history["val_nll"][-1] == pytest.approx(log_loss(Y, model.predict(X, verbose=0)), 1e-5)


@pytest.mark.core
def test_kerass_callbacks_read_the_values_in_any_order_and_in_the_right_direction(tmp_path):
    model = classifier(us.models.StochasticSequential, metrics=["accuracy"])
    stop = callbacks.EarlyStopping("val_error_auroc", patience=9)
    path = tmp_path / "best.weights.h5"
    save = callbacks.ModelCheckpoint(path, "val_ece", save_best_only=True, save_weights_only=True)
    begun = []
    last = callbacks.LambdaCallback(on_train_begin=begun.append)
    ours = UncertaintyMetrics((X, Y), num_samples=4)
    history = fit(
        model, stop, save, callbacks.CSVLogger(tmp_path / "log.csv"), ours, last, epochs=3
    )
    assert (stop.best, save.best) == (max(history["val_error_auroc"]), min(history["val_ece"]))
    assert len(begun) == 1
    np.testing.assert_allclose(pd.read_csv(tmp_path / "log.csv")["val_aurc"], history["val_aurc"])
    model.load_weights(path)
    judged = us.metrics.judge(X, Y, "mean_softmax", model=model, num_samples=4, seed=0)
    assert judged.table["ece"].item() == pytest.approx(save.best)


@pytest.mark.parametrize(
    ("last", "loss", "row"),
    [
        (us.layers.GaussianHead, us.losses.GaussianNLL(), "std"),
        (us.layers.QuantileHead, us.losses.Pinball((0.05, 0.5, 0.95)), "interval"),
        (lambda: layers.Dense(1), "mse", "std"),
    ],
)
def test_regressors_get_the_metrics_of_intervals(last, loss, row):
    model = keras.Sequential([keras.Input((4,)), layers.Dropout(0.2), last()])
    model.compile("sgd", loss, run_eagerly=True)
    history = fit(model, UncertaintyMetrics((X, X[:, 0]), num_samples=4), epochs=1, y=X[:, :1])
    judged = us.models.stochastic_from_keras(model) if loss == "mse" else model
    expected = us.metrics.judge(X, X[:, 0], model=judged, num_samples=4, seed=0).table.loc[row]
    assert list(history) == ["loss", *(f"val_{name}" for name in expected.index)]
    np.testing.assert_allclose(np.ravel([*history.values()])[1:], expected)


@pytest.fixture(scope="module")
def by_hand():
    """Runs callbacks as `fit` does, on a model that gets these kernels in turn."""
    last = layers.Dense(2, "softmax", use_bias=False)
    model = us.models.StochasticSequential([keras.Input((4,)), last])  # with nothing to sample
    model.compile("sgd", "sparse_categorical_crossentropy", run_eagerly=True)

    def run(listed, *kernels, logs=None):
        together = callbacks.CallbackList(listed, add_history=True, model=model)
        together.on_train_begin()
        for epoch, kernel in enumerate(kernels):
            model.set_weights([kernel])
            together.on_epoch_end(epoch, dict(logs or {}))
        return model.history.history

    right = np.outer([1, 0, 0, 0], [-1, 1])
    data = X, (X[:, 0] > 0).astype(int)
    return SimpleNamespace(run=run, data=data, right=right, poor=right + np.eye(4, 2, -1))


def test_no_errors_one_class_and_divergence_do_not_end_the_training(by_hand):
    stop, broken = callbacks.EarlyStopping("val_error_auroc", patience=9), by_hand.right * np.nan
    one_class = UncertaintyMetrics((X, 0 * Y), prefix="zeros_")
    listed = [stop, UncertaintyMetrics(by_hand.data), one_class]
    with pytest.warns(UserWarning) as said:
        history = by_hand.run(listed, by_hand.right, by_hand.poor, broken)
    assert all(word in str([*map(str, said)]) for word in ("no improvement", "diverged"))
    assert np.isnan(history["val_error_auroc"]).tolist() == [True, False, True]
    assert np.isnan(history["zeros_nll"]).tolist() == [False, False, True]
    assert (stop.best, stop.best_epoch) == (history["val_error_auroc"][1], 1)
    with pytest.warns(UserWarning, match="diverged"):
        by_hand.run([one_class], broken, logs={"loss": np.nan})


def test_a_wrong_direction_or_a_taken_key_is_never_passed_over(by_hand):
    ours = UncertaintyMetrics(by_hand.data)
    with pytest.warns(UserWarning, match="prefers the worse values of val_ece"):
        by_hand.run([ours, callbacks.EarlyStopping("val_ece", mode="max")], by_hand.poor)
    with pytest.raises(ValueError, match="another prefix"):
        by_hand.run([ours], by_hand.poor, logs={"nll": 1.0})
    with pytest.raises(ValueError, match="another prefix"):
        by_hand.run([ours, UncertaintyMetrics(by_hand.data)], by_hand.poor)
    with pytest.raises(ValueError, match="labels"):
        by_hand.run([UncertaintyMetrics((X, Y[:5]))], by_hand.poor)


def test_each_member_of_an_ensemble_logs_its_own_values(tmp_path):
    ensemble = us.models.LazyEnsemble(2, tmp_path, seed=0)
    ensemble.create(lambda member: classifier())
    listed = [callbacks.EarlyStopping("val_nll"), UncertaintyMetrics((X, Y))]
    logged = [each.history["val_nll"][0] for each in ensemble.fit(X, Y, callbacks=listed)]
    members = ensemble.predict_samples(X).swapaxes(0, 1)
    np.testing.assert_allclose(logged, [log_loss(Y, each) for each in members], 1e-5)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((iter([(X, Y)]),), "first epoch would use up"),
        (((X, Y, Y),), "without weights.*tuple of 3"),
        ((X,), r"must be \(x, y\)"),
        (((X, Y), "entropi"), "Did you mean"),
    ],
)
def test_bad_arguments_are_refused_before_training(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        UncertaintyMetrics(*arguments)


@pytest.mark.parametrize("pack", [list, lambda pair: {"size": pair[0], "kind": pair[1]}])
def test_each_of_several_outputs_is_judged_by_its_own_callback(pack):
    hidden = layers.Dropout(0.2)(inputs := keras.Input((4,)))
    outputs = layers.Dense(1, name="size")(hidden), layers.Dense(3, name="kind")(hidden)
    model, sizes = keras.Model(inputs, pack(outputs)), X[:, :1]
    losses = "mse", keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile("sgd", pack(losses), run_eagerly=True)
    with pytest.raises(ValueError, match="output="):
        fit(model, UncertaintyMetrics((X, Y)), y=pack((sizes, Y)))
    of_kind = UncertaintyMetrics((X, Y), output="kind")
    of_size = UncertaintyMetrics((X, sizes), output="size", prefix="val_size_")
    history = fit(model, of_kind, of_size, epochs=1, y=pack((sizes, Y)))
    size, kind = map(keras.ops.convert_to_numpy, keras.Model(inputs, outputs)(X))
    assert history["val_nll"] == pytest.approx([log_loss(Y, softmax(kind, axis=1))], rel=1e-4)
    assert history["val_size_rmse"] == pytest.approx([np.mean((size - sizes) ** 2) ** 0.5], rel=0.1)
