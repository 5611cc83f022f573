import numpy as np
import pytest
from scipy import optimize, special
from sklearn.isotonic import IsotonicRegression
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss

from uncertainty_suite import metrics
from uncertainty_suite.calibration import (
    IsotonicScaler,
    PlattScaler,
    TemperatureScaler,
    VectorScaler,
    fit_temperature,
)

SCALERS = [TemperatureScaler, PlattScaler, VectorScaler, IsotonicScaler]


@pytest.mark.parametrize("temperature", [0.05, 1, 3, 20])
def test_temperature_minimises_the_log_loss(simulate, temperature):
    probs, labels = simulate(1000, temperature=temperature)
    best = optimize.minimize_scalar(
        lambda t: log_loss(labels, special.softmax(np.log(probs) / t, axis=1)),
        bounds=(temperature / 2, temperature * 2),
    )
    for outputs in (probs, np.log(probs) + 3):
        scaler = TemperatureScaler().fit(outputs, labels)
        assert scaler.temperature_ == pytest.approx(best.x, rel=1e-3)
        np.testing.assert_array_equal(scaler.predict(outputs).argmax(1), probs.argmax(1))


def test_data_without_mistakes_does_not_make_the_model_certain():
    with pytest.warns(UserWarning, match="gets all 2 inputs right"):
        assert fit_temperature([[2.0, 0.0], [0.0, 1.0]], [0, 1]) == 1


def test_a_model_that_is_always_wrong_is_made_to_know_nothing():
    scaler = TemperatureScaler().fit([0.9, 0.1], [0, 1])
    np.testing.assert_allclose(scaler.predict([0.9]), 0.5, atol=1e-3)


def test_vector_scaling_undoes_a_distortion_of_each_class():
    rng = np.random.default_rng(0)
    logits = 2 * rng.normal(size=(30_000, 3))
    labels = (logits + rng.gumbel(size=logits.shape)).argmax(axis=1)
    distorted = (logits - [1, 0, -1]) / [0.3, 1, 2]
    scaler = VectorScaler().fit(distorted, labels)
    np.testing.assert_allclose(scaler.scale_, [0.3, 1, 2], rtol=0.04)
    np.testing.assert_allclose(scaler.predict(distorted), special.softmax(logits, 1), atol=0.03)


def test_isotonic_scaling_is_that_of_scikit_learn(simulate):
    (probs, labels), (new, _) = simulate(2000, temperature=2), simulate(200, temperature=2)
    curves = [
        IsotonicRegression(out_of_bounds="clip").fit(probs[:, c], labels == c) for c in range(5)
    ]
    expected = np.column_stack([curve.predict(new[:, c]) for c, curve in enumerate(curves)])
    found = IsotonicScaler().fit(probs, labels).predict(new)
    np.testing.assert_allclose(found, expected / expected.sum(1, keepdims=True), atol=1 / 2000)


@pytest.mark.parametrize("scaler", SCALERS)
@pytest.mark.parametrize("classes", [2, 10])
def test_calibration_error_falls_on_new_data(simulate, scaler, classes):
    fitted = scaler().fit(*simulate(5000, classes, temperature=3))
    probs, labels = simulate(5000, classes, temperature=3)
    after = fitted.predict(probs.astype("float32"))
    assert metrics.calibration_error(labels, after) < metrics.calibration_error(labels, probs) / 3
    np.testing.assert_allclose(after.sum(axis=1), 1, rtol=1e-5)


@pytest.mark.parametrize("scaler", SCALERS)
def test_a_class_missing_from_the_labels_stays_possible(simulate, scaler):
    probs, labels = simulate(40)
    assert scaler().fit(probs[labels != 4], labels[labels != 4]).predict(np.eye(5))[4, 4] > 1e-3


@pytest.mark.parametrize("scaler", SCALERS)
def test_one_unit_and_samples_are_read_like_two_columns(simulate, scaler):
    probs, labels = simulate(300, 2, temperature=2)
    expected = scaler().fit(probs, labels).predict(probs)
    for outputs in (probs[:, 1], probs[:, 1:], np.stack([probs] * 3, axis=1)):
        found = scaler().fit(outputs, labels).predict(outputs)
        np.testing.assert_allclose(found, expected, atol=1e-4)


def test_a_saturated_sigmoid_does_not_inflate_the_temperature(simulate):
    probs, labels = simulate(20_000, 2, temperature=5)
    saturated = probs[:, 1].astype("float32")
    assert (saturated == 1).mean() > 0.1
    assert TemperatureScaler().fit(saturated, labels).temperature_ == pytest.approx(5, rel=0.06)


def test_logits_are_read_as_at_fit(simulate):
    probs, labels = simulate(300, 2)
    scaler = TemperatureScaler().fit(special.logit(probs[:, 1]), labels)
    assert scaler.predict([0.3])[0, 1] == pytest.approx(special.expit(0.3 / scaler.temperature_))
    with pytest.raises(ValueError, match="fitted on logits"):
        scaler.predict(probs)
    with pytest.raises(ValueError, match="from_logits=True"):
        TemperatureScaler().fit(probs, labels).predict(np.log(probs))


@pytest.mark.parametrize("scaler", SCALERS[1:])
def test_a_shift_of_the_prior_is_repaired(scaler):
    rng = np.random.default_rng(0)
    logits = rng.normal(-2.8, 1, 20_000)
    labels, weighted = rng.random(len(logits)) < special.expit(logits), logits + np.log(10)
    assert metrics.calibration_error(labels, special.expit(weighted)) > 0.3
    for outputs in (weighted, special.expit(weighted)):
        found = scaler().fit(outputs, labels).predict(outputs)[:, 1]
        assert abs(found - special.expit(logits)).mean() < 0.01


def test_platt_scaling_is_logistic_regression_on_the_logit(simulate):
    probs, labels = simulate(20_000, 2, temperature=3)
    logits = np.log(probs[:, 1:] / probs[:, :1]) + 2
    expected = LogisticRegression(C=1e9).fit(logits, labels).predict_proba(logits)
    np.testing.assert_allclose(
        PlattScaler().fit(logits, labels).predict(logits), expected, atol=2e-3
    )


@pytest.mark.parametrize("scaler", SCALERS[1:])
@pytest.mark.parametrize("classes", [2, 5])
def test_a_class_with_no_rows_keeps_its_probability(simulate, scaler, classes):
    (probs, labels), (new, truth) = simulate(5000, classes), simulate(2000, classes)
    found = scaler().fit(probs[labels != 1], labels[labels != 1]).predict(new)
    np.testing.assert_allclose(found[:, 1], new[:, 1])
    np.testing.assert_allclose(found.sum(axis=1), 1)
    assert metrics.nll(truth, found) < metrics.nll(truth, new) + 0.03


def test_isotonic_scaling_interpolates_between_subnormal_probabilities():
    scaler = IsotonicScaler().fit([1e-320, 1e-310, 0.9] * 100, [0, 1, 1] * 100)
    found = scaler.predict([1e-320, 1e-315, 5e-311, 1e-310])[:, 1]
    assert np.isfinite(found).all()
    assert found[0] < found[1] < found[2] < found[3]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("scaler", SCALERS)
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_the_largest_logits_overflow_nothing(simulate, scaler, dtype):
    probs, labels = simulate(2000, 3, temperature=0.2)
    logits, top = np.log(probs).astype(dtype), np.finfo(dtype).max
    extreme = np.array([[top, -top, 0], [top / 2, top, 0], [-top, -top, -top / 2]], dtype)
    plain = scaler().fit(logits, labels)
    rows = np.vstack([extreme, [[-top, 1, 2], [-1e4, 1, 2], [np.nan, 0, 0]]]).astype(dtype)
    found = plain.predict(rows)
    np.testing.assert_allclose(found[:3], np.eye(3), atol=0.05)
    np.testing.assert_allclose(found[3], found[4], atol=1e-6)
    mixed = scaler().fit(np.vstack([logits, extreme]), np.append(labels, [0, 1, 2]))
    assert abs(mixed.predict(logits) - plain.predict(logits)).mean() < 0.005


@pytest.mark.parametrize("scaler", SCALERS[:3])
@pytest.mark.parametrize("size", [1e-9, 1e6, 1e15])
def test_logits_of_any_size_are_scaled_alike(simulate, scaler, size):
    probs, labels = simulate(500)
    logits = np.log(probs) + 2
    expected = scaler(from_logits=True).fit(logits, labels).predict(logits)
    found = scaler(from_logits=True).fit(size * logits, labels).predict(size * logits)
    np.testing.assert_allclose(found, expected, atol=1e-3)


@pytest.mark.parametrize("scaler", SCALERS[1:])
def test_labels_of_one_class_teach_nothing_which_is_said(scaler):
    with pytest.warns(UserWarning, match="all of one class"):
        fitted = scaler().fit(np.linspace(0.1, 0.9, 20), np.zeros(20, int))
    np.testing.assert_allclose(fitted.predict([0.3]), [[0.7, 0.3]], rtol=1e-5)
