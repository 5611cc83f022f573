"""What a monitor takes linear outputs for, and whether it trusts its model with NaN."""

import keras
import numpy as np
import pandas as pd
import pytest
from keras import layers, ops
from scipy.special import expit, logsumexp, softmax

import uncertainty_suite as us
from uncertainty_suite import cli, monitors

X = np.random.default_rng(0).normal(size=(120, 4)).astype("float32")
CLASSES, GAPS = np.arange(120) % 3, np.where(abs(X) < 0.2, np.nan, X)


@keras.saving.register_keras_serializable("test_outputs")
class FillsIn(keras.Layer):
    def call(self, x):
        return ops.where(ops.isnan(x), 0.0, x)


@pytest.fixture(scope="module")
def model():
    hidden = [FillsIn(), layers.Dense(8, "tanh"), layers.Dropout(0.2)]
    return keras.Sequential([keras.Input((4,)), *hidden, layers.Dense(3)])


@pytest.fixture(scope="module")
def logits(model):
    return model.predict(X, verbose=0)


def close(found, wanted):
    np.testing.assert_allclose(found, wanted, atol=1e-5)


def test_the_decision_is_saved(model, logits, tmp_path):
    for monitor in (
        monitors.MSP(model).fit(X, CLASSES),
        monitors.MSP(model).fit(X, np.eye(3)[CLASSES]).fit(X).calibrate(X),
        monitors.MSP(model).calibrate(iter([(X, CLASSES)])),
        monitors.MSP(model, from_logits=True),
        monitors.QuantifierMonitor(model, "max_softmax").fit(X, CLASSES),
    ):
        monitor.save(tmp_path / "monitor.h5")
        close(us.load(tmp_path / "monitor.h5", model).get_scores(X), -softmax(logits, 1).max(1))


def test_several_labels_a_row_give_a_quantifier_sigmoids(model, logits):
    monitor = monitors.QuantifierMonitor(model, "max_softmax").fit(X, X[:, :3] > 0)
    close(monitor.get_scores(X), -expit(abs(logits)).mean(axis=1))


@pytest.mark.parametrize(("targets", "reason"), [(None, "from_logits=True"), (X[:, :3], "regress")])
def test_without_class_labels_only_features_are_read(model, targets, reason):
    with pytest.raises(monitors.NotApplicable, match=reason):
        monitors.Energy(model).fit(X, targets)
    auto = monitors.Auto(model).fit(X, targets)
    assert "logits" not in auto.reads and np.isfinite(auto.get_scores(X)).all()


def test_monitors_that_read_a_model_in_different_ways_share_a_stream(model, logits):
    trusting = monitors.Energy(model, from_logits=True, handles_nan=True)
    team = [monitors.Energy(model).fit(X, CLASSES), trusting, trusting]
    strict, filled, again = monitors.score_all(team, iter(np.split(GAPS, 3)))
    wanted = -logsumexp(model.predict(GAPS, verbose=0), axis=1)
    close([filled, again], [wanted, wanted])
    close(strict, np.where(np.isnan(GAPS).any(axis=1), np.inf, wanted))


def test_labels_decide_for_a_team_in_one_pass(model):
    train = us.features.Activations(model, X, CLASSES)
    auto, _ = monitors.fit_all([monitors.Auto(model), monitors.KLMatching(model)], train)
    assert "logits" in auto.reads and train.passes == 1


def test_a_model_with_named_inputs_needs_only_its_own_columns():
    inputs = {name: keras.Input((1,), name=name) for name in "ab"}
    model = keras.Model(inputs, layers.Dense(3, "softmax")(layers.concatenate([*inputs.values()])))
    table = pd.DataFrame(X, columns=[*"abcd"])
    for monitor in (monitors.MDS(model).fit(table), monitors.MSP(model)):
        close(monitor.calibrate(table).get_scores(table[["b", "a"]]), monitor.get_scores(table))


def test_trust_with_nan_is_saved(model, tmp_path):
    for monitor in (
        monitors.MDS(model, handles_nan=True),
        monitors.QuantifierMonitor(model, "mi", num_samples=4, handles_nan=True),
    ):
        monitor.fit(GAPS, CLASSES).save(tmp_path / "monitor.h5")
        found = us.load(tmp_path / "monitor.h5", model).get_scores(GAPS)
        close(found, monitor.get_scores(np.nan_to_num(GAPS)))


@pytest.mark.parametrize(
    ("targets", "from_logits", "has_logits"),
    [(CLASSES, None, True), (None, True, True), (None, None, False), (X[:, :3], None, False)],
)
def test_a_benchmark_decides_for_its_monitors(model, targets, from_logits, has_logits):
    data = {"x_train": X, "x_test": X + 0.01}
    data |= {} if targets is None else {"y_train": targets, "y_test": targets}
    data = us.data.load_dataset(data, ood={"far": 5 * X})
    study = us.tuning.Study(model, data, from_logits=from_logits)
    wanted = ["auto", "energy", "klmatching"] if has_logits else "all"
    results = us.benchmark.run(model, study, wanted, ood_classes=["far"])
    assert ("logits" in results.monitors["auto"].reads) == has_logits
    assert ("energy" in results.monitors) == has_logits
    with pytest.raises(ValueError, match="Pass them to the Study"):
        us.benchmark.run(model, study, handles_nan=True)


def test_benchmark_and_tuning_trust_a_model_with_nan(model):
    data = {"x_train": GAPS, "y_train": CLASSES, "x_test": GAPS + 0.01, "y_test": CLASSES}
    data = us.data.load_dataset(data, ood={"far": 5 * GAPS})
    results = us.benchmark.run(model, data, ["energy", "mds"], handles_nan=True)
    assert all(np.isfinite(s).all() for own in results.scores.values() for s in own.values())
    search = us.tuning.RandomSearch(2)
    tuned = us.tuning.tune(monitors.KNN(model, handles_nan=True), data, search=search)
    assert np.isfinite(tuned.monitor.threshold)


def test_the_commands_take_both_flags(model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model.save("model.keras")
    np.savez("data.npz", x_train=GAPS, x_test=GAPS + 0.01)
    np.save("gaps.npy", GAPS)
    benchmark = "benchmark -nn model.keras -d data.npz -m energy -ec auroc --handles-nan"
    compare = "drift compare gaps.npy gaps.npy --model model.keras"
    for command, flag in ((benchmark, "--from-logits"), (compare, "--handles-nan")):
        assert [cli.main([*command.split(), *more]) for more in ([], [flag])] == [2, 0]
    saved = us.load("results-monitor.h5", us.models.load_model("model.keras"))
    assert np.isfinite(saved.get_scores(GAPS)).all()
