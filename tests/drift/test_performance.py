import pickle

import keras
import numpy as np
import pandas as pd
import pytest
from scipy.special import expit, softmax
from sklearn import metrics
from sklearn.datasets import load_digits
from sklearn.linear_model import LogisticRegression

import uncertainty_suite as us
from uncertainty_suite.drift import PerformanceEstimator


def binary(rows, centre=0.0, spread=2.5, seed=0):
    """The outputs of an overconfident and biased model, and the truth."""
    rng = np.random.default_rng(seed)
    logits = rng.normal(centre, spread, rows)
    return expit(2 * logits + 1), (rng.random(rows) < expit(logits)).astype(int)


def classes(rows, shares=(0.2,) * 5, signal=3.0, pull=0.0, seed=0):
    """Logits that are calibrated at the default `signal`. A `pull` favours class 0."""
    rng = np.random.default_rng(seed)
    y = rng.choice(5, rows, p=shares)
    return 3 * (rng.normal(size=(rows, 5)) + signal * np.eye(5)[y] + [pull, 0, 0, 0, 0]), y


@pytest.mark.parametrize(("centre", "spread"), [(0, 2.5), (-1.5, 1), (0, 0.8), (3, 2)])
@pytest.mark.parametrize("threshold", [0.5, 0.8])
def test_two_classes_match_scikit_learn_under_a_shift_of_the_inputs(centre, spread, threshold):
    estimator = PerformanceEstimator(threshold=threshold).fit(*binary(30_000))
    probs, y = binary(30_000, centre, spread, seed=1)
    names = ("accuracy", "precision", "recall", "f1")
    real = {name: getattr(metrics, f"{name}_score")(y, probs > threshold) for name in names}
    found = estimator.estimate(probs)
    assert found.metrics == pytest.approx(
        real | {"auroc": metrics.roc_auc_score(y, probs)}, abs=0.025
    )
    assert found.low < real["accuracy"] < found.high


@pytest.mark.parametrize("draw", [binary, classes])
@pytest.mark.parametrize(("reference", "new"), [(1000, 1000), (150, 3000), (3000, 100)])
def test_without_drift_the_band_holds_the_truth(draw, reference, new):
    held, widths = [], []
    for seed in range(20):
        outputs, y = draw(reference + new, seed=seed)
        found = PerformanceEstimator().fit(outputs[new:], y[new:]).estimate(outputs[:new])
        predicted = outputs.argmax(axis=1) if outputs.ndim > 1 else outputs > 0.5
        held.append(found.low <= np.mean((predicted == y)[:new]) <= found.high)
        widths.append((found.high - found.low) / found.standard_error)
    assert np.mean(held) >= 0.85
    assert np.mean(widths) < 4.6


def test_another_mix_of_classes_is_no_loss_but_a_pull_to_one_class_is():
    estimator = PerformanceEstimator().fit(*classes(3000))
    logits, y = classes(3000, shares=(0.8, 0.2, 0, 0, 0), seed=1)
    found = estimator.estimate(logits)
    assert found.accuracy == pytest.approx(np.mean(logits.argmax(axis=1) == y), abs=0.02)
    assert found.is_reliable
    logits, y = classes(3000, signal=1.2, pull=1.5, seed=1)
    found, real = estimator.estimate(logits), np.mean(logits.argmax(axis=1) == y)
    assert softmax(logits, axis=1).max(axis=1).mean() > real + 0.3
    assert found.accuracy == pytest.approx(real, abs=0.1)
    assert found.low < real < found.high
    assert not found.is_reliable


@pytest.mark.parametrize("width", [2, 4])
def test_confidence_far_above_the_references_is_doubted(width, rng):
    probs = softmax(2 * rng.normal(size=(2000, width)), axis=1)
    estimator = PerformanceEstimator().fit(probs, rng.multinomial(1, probs).argmax(axis=1))
    found = estimator.estimate(np.tile(softmax(9 * np.eye(width)[0]), (2000, 1)))
    assert found.low < 1 / width
    assert "far more sure" in found.warnings[0]
    assert all(estimator.estimate(probs[:rows]).is_reliable for rows in (20, 2000))


@pytest.mark.parametrize("draw", [binary, classes])
def test_a_reference_that_would_mislead_is_refused(draw):
    outputs, y = draw(500)
    probs = softmax(outputs, axis=1) if outputs.ndim > 1 else outputs
    for x, labels, message in [
        (probs, 0 * y, "only class 0"),
        (probs, (y + 1) % (y.max() + 1), "worse than chance"),
        (100 * probs, y, "percentages"),
        (np.round(100 * probs), y, "percentages"),
    ]:
        with pytest.raises(ValueError, match=message):
            PerformanceEstimator().fit(x, labels)


def test_every_form_of_the_same_outputs_gives_the_same_estimate():
    (logits, y), new = classes(500), classes(300, signal=2, seed=1)[0]
    expected = PerformanceEstimator().fit(logits, y).estimate(new).accuracy
    forms = [pd.DataFrame, np.ndarray.tolist, lambda p: iter(np.array_split(p, 7))]
    for form in [*forms, lambda p: np.stack([p, p], axis=1)]:
        estimator = PerformanceEstimator().fit(form(softmax(logits, axis=1)), np.eye(5)[y])
        assert estimator.estimate(form(softmax(new, axis=1))).accuracy == pytest.approx(expected)


def test_a_row_with_no_answer_counts_as_wrong():
    probs, y = binary(1000)
    estimator = PerformanceEstimator().fit(probs, y)
    found = estimator.estimate(np.r_[probs, np.full(1000, np.nan)])
    assert found.accuracy == pytest.approx(estimator.estimate(probs).accuracy / 2)
    assert "1,000 of 2,000 rows" in found.warnings[0]
    assert estimator.estimate([np.nan]).high == 0


@pytest.mark.parametrize("width", [2, 4])
def test_a_flawless_reference_gives_no_certainty(width):
    y = np.arange(100) % width
    found = PerformanceEstimator().fit(np.eye(width)[y], y).estimate(np.eye(width)[y])
    assert 0.9 < found.low < 0.98 < found.accuracy < 1


@pytest.mark.parametrize("knows_its_spread", [False, True])
def test_a_regressors_error_follows_the_mix_of_rows(knows_its_spread):
    rng = np.random.default_rng(0)

    def draw(low, high):
        mean = rng.uniform(low, high, 2000)
        std = rng.permutation(mean) if knows_its_spread else mean
        return (mean, std / 7) if knows_its_spread else mean, rng.normal(mean, std), mean

    estimator = PerformanceEstimator().fit(*draw(1, 10)[:2])
    outputs, y, mean = draw(7, 10)
    found, real = estimator.estimate(outputs), abs(y - mean).mean()
    assert found.metrics["mae"] == pytest.approx(real, rel=0.06)
    assert found.low < real < found.high
    assert np.isnan(found.accuracy)
    beyond = estimator.estimate(draw(20, 30)[0])
    assert (beyond.high, beyond.is_reliable) == (np.inf, False)


@pytest.fixture(scope="module")
def digits():
    x, y = load_digits(return_X_y=True)
    order = np.random.default_rng(0).permutation(len(x))
    x, y = (x[order] / 16).astype("float32"), y[order]
    kernel = np.random.default_rng(0).normal(size=(64, 48)) / 4
    head = LogisticRegression(C=30, max_iter=500).fit(
        np.maximum(x[:600] @ kernel + 0.5, 0), y[:600]
    )
    layers = [
        keras.layers.Dense(48, "relu"),
        keras.layers.Dropout(0.1),
        keras.layers.Dense(10, "softmax"),
    ]
    model = keras.Sequential([keras.Input((64,)), *layers])
    model.set_weights([kernel, np.full(48, 0.5), head.coef_.T, head.intercept_])
    return model, (x[600:1300], y[600:1300]), (x[1300:], y[1300:])


@pytest.mark.core
def test_a_monitor_sees_what_confidence_hides(digits):
    model, reference, (x, y) = digits
    estimator = PerformanceEstimator(model).fit(*reference)
    for inputs, is_reliable in (x, True), (x + 3 * np.eye(64)[20], False):
        found = estimator.estimate(inputs)
        real = np.mean(model.predict(inputs, len(x), verbose=0).argmax(axis=1) == y)
        assert found.low < real < found.high
        assert found.is_reliable == is_reliable
    assert found.unfamiliar > 0.9
    blind = PerformanceEstimator(model, monitor=None).fit(*reference).estimate(inputs)
    assert abs(found.accuracy - real) < abs(blind.accuracy - real)


def test_labels_come_from_a_stream_and_other_kinds_of_model_serve(digits):
    model, (x, y), (new, truth) = digits
    real = np.mean(model.predict(new, len(new), verbose=0).argmax(axis=1) == truth)
    laplace = us.models.LastLayerLaplace(model).fit(x, y)
    for each in model, laplace:
        pairs = zip(np.split(x, 2), np.split(y, 2), strict=True)
        found = PerformanceEstimator(each).fit(pairs).estimate(new)
        assert found.accuracy == pytest.approx(real, abs=0.04)


def test_a_plain_regressors_features_tell_where_it_errs():
    rng = np.random.default_rng(0)
    model = keras.Sequential(
        [keras.Input((2,)), keras.layers.Dense(2, "relu"), keras.layers.Dense(1)]
    )
    model.set_weights([np.eye(2), np.zeros(2), np.array([[1.0], [0]]), np.zeros(1)])
    x = rng.random((3000, 2)).astype("float32")
    y = rng.normal(x[:, 0], 0.1 * np.exp(2 * x[:, 1]))
    noisy = x[:, 1] > 0.7
    found = PerformanceEstimator(model).fit(x, y).estimate(x[noisy])
    assert found.metrics["mae"] == pytest.approx(abs(y - x[:, 0])[noisy].mean(), rel=0.08)


def test_it_saves_pickles_and_notices_another_model(digits, tmp_path):
    model, reference, (x, _) = digits
    values = np.linspace(5, 9, 50)
    cases = [
        (model, reference, x),
        (None, binary(200), [0.3]),
        (None, (values, values**1.1), [6.0]),
    ]
    for given, fitted_on, new in cases:
        estimator = PerformanceEstimator(given).fit(*fitted_on)
        estimator.save(tmp_path / "estimator.h5")
        for twin in (
            us.load(tmp_path / "estimator.h5", given),
            pickle.loads(pickle.dumps(estimator)),
        ):
            assert repr(twin.estimate(new)) == repr(estimator.estimate(new))
    with pytest.raises(TypeError, match="fitted on outputs alone"):
        us.load(tmp_path / "estimator.h5", model)
    other = keras.models.clone_model(model)
    other.set_weights([weights / 2 for weights in model.get_weights()])
    estimator = PerformanceEstimator(other).fit(*reference)
    other.set_weights(model.get_weights())
    with pytest.raises(ValueError, match="since PerformanceEstimator was fitted"):
        estimator.estimate(x)


def test_bad_input_is_refused():
    probs, y = binary(100)
    with pytest.raises(ValueError, match="not fitted"):
        PerformanceEstimator().estimate(probs)
    for x, labels, message in [
        (probs, None, "Expected labels"),
        (probs[:5], y[:5], "at least 20"),
        (probs, y[:50], "a label for each of 100"),
        (probs, y + 1, "from 0 to 1"),
        (np.r_[np.nan, probs[1:]], y, "starting with row 0"),
    ]:
        with pytest.raises(ValueError, match=message):
            PerformanceEstimator().fit(x, labels)
    estimator = PerformanceEstimator().fit(probs, y)
    for x, message in [
        (np.full((3, 4), 0.25), "2 outputs"),
        ([], "at least one"),
        ([7.0], "probab"),
    ]:
        with pytest.raises(ValueError, match=message):
            estimator.estimate(x)


def test_a_guard_serves_the_estimator_and_the_report(digits, tmp_path):
    model, (x, y), (new, truth) = digits
    guard = us.Guard(model, max_error=0.1).calibrate(x[:400], y[:400])
    verdict = guard.predict(new)
    real = np.mean(verdict.prediction == truth)
    found = PerformanceEstimator(guard).fit(x[400:], y[400:]).estimate(new)
    assert found.low < real < found.high
    report = us.drift.report(x[400:], np.r_[new, 1 - new], len(new), guard)
    same, inverted = report.table.itertuples()
    assert same.alarms == pytest.approx(verdict.is_ood.mean())
    assert same.rejected == pytest.approx(1 - verdict.accepted.mean())
    assert same.estimated_accuracy == pytest.approx(real, abs=0.05)
    assert (same.is_worse, inverted.is_worse, inverted.is_reliable) == (False, True, False)
    assert "Alarms and rejections" in report.write_html(tmp_path / "report.html").read_text()
    plain = us.drift.report(x[400:], 1 - new, guard=us.Guard(model).calibrate(x[:400], y[:400]))
    page = plain.write_html(tmp_path / "plain.html").read_text()
    assert ("</b>alarms<br>" in page, "</b>rejected<br>" in page) == (True, False)
