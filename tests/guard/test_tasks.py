"""Each kind of output, with the guard's defaults."""

import keras
import numpy as np
import pytest
from keras import layers
from scipy.special import expit

import uncertainty_suite as us

WEIGHTS = np.array([[1.0], [-1.0], [0.5], [0.0]])


def test_a_rare_class_is_covered_and_its_shifted_probability_repaired(toy):
    def draw(count, seed):
        x = toy.draw(count, seed)[0]
        chance = expit(x @ WEIGHTS - 3.2)[:, 0]
        return x, (np.random.default_rng(seed + 9).random(count) < chance).astype(int)

    model = toy.linear(WEIGHTS, -3.2 + np.log(10), "sigmoid")  # as class_weight={0: 1, 1: 10} does
    guard, (x, y) = us.Guard(model).calibrate(*draw(4000, 0)), draw(4000, 1)
    verdict = guard.predict(x)
    assert verdict.probabilities[:, 1].mean() == pytest.approx(y.mean(), abs=0.02)
    assert verdict.sets[y == 1, 1].mean() > 0.84 and verdict.sets.any(axis=1).all()


def test_a_class_that_is_too_small_is_named(toy):
    x, y = toy.draw(600, 0)
    keep = (y != 2) | (np.arange(600) < 15)
    with pytest.warns(UserWarning, match="classes 2 have fewer"):
        guard = us.Guard(toy.linear(toy.kernel), monitor="energy").calibrate(x[keep], y[keep])
    found = guard.evaluate(x, y)
    assert guard.shared_classes_ == [2] and "classes 2 had too few" in found.warnings[-1]
    assert found.by_class.promised.isna().tolist() == [False, False, True]


def test_several_labels(toy):
    x = toy.draw(4000, 0)[0]
    y = np.random.default_rng(1).random((4000, 3)) < expit(3 * x @ toy.kernel)
    guard = us.Guard(toy.linear(6 * toy.kernel), max_error=0.1).calibrate(x[:2000], y[:2000])
    verdict, found = guard.predict(x[2000:]), guard.evaluate(x[2000:], y[2000:])
    assert verdict.sets.shape == (2000, 3, 2) and verdict.uncertainty.shape == (2000,)
    assert abs(verdict.probabilities - expit(3 * x[2000:] @ toy.kernel)).mean() < 0.02
    assert (verdict.prediction != y[2000:])[verdict.accepted].any(axis=1).mean() < 0.11
    assert len(found.by_class) == 6 and found.by_class.coverage.min() > 0.87


def test_pixels_with_void_are_accepted_by_the_image(toy):
    x, y = toy.draw(800, 0, (3, 2, 4))
    y[:, 0, 0] = 255
    model = toy.linear(2 * toy.kernel, shape=(3, 2, 4))
    guard = us.Guard(model, max_error=0.3, ignore_class=255).calibrate(x[:500], y[:500])
    verdict, found = guard.predict(x[500:]), guard.evaluate(x[500:], y[500:])
    assert verdict.sets.shape == (300, 3, 2, 3) and verdict.uncertainty.shape == (300, 3, 2)
    assert verdict.accepted.shape == (300,) and verdict.to_frame().sets[0].shape == (3, 2, 3)
    assert found.is_kept and found.by_class.inputs.sum() == 1500


def test_tokens_do_not_depend_on_their_padding():
    keras.utils.set_random_seed(0)
    stack = [layers.Embedding(9, 4, mask_zero=True), layers.Dense(6, "tanh"), layers.Dense(3)]
    model = keras.Sequential([keras.Input((None,), dtype="int32"), *stack])
    rng = np.random.default_rng(0)
    x = rng.integers(1, 9, (300, 5)) * (np.arange(5) < rng.integers(2, 6, (300, 1)))
    guard = us.Guard(model, max_error=0.9).calibrate(x, x % 3)
    short, long = guard.predict(x), guard.predict(np.pad(x, [(0, 0), (0, 4)]))
    assert ((short.prediction == -1) == (x == 0)).all()
    np.testing.assert_allclose(long.probabilities[:, :5], short.probabilities, atol=1e-5)
    np.testing.assert_allclose(long.ood_score, short.ood_score, rtol=1e-3)
    assert long.reason.tolist() == short.reason.tolist()
    assert guard.evaluate(x, x % 3).by_class.inputs.sum() == np.count_nonzero(x)


def test_a_plain_regressor_is_unsure_where_its_errors_are_large(toy, tmp_path):
    x = toy.draw(6000, 0)[0]
    noise = 0.1 + np.maximum(x[:, 3], 0)
    y = (x @ WEIGHTS)[:, 0] + noise * np.random.default_rng(1).normal(size=6000)
    model = toy.linear(WEIGHTS)
    with pytest.raises(ValueError, match="tolerance="):
        us.Guard(model, max_error=0.1).calibrate(x, y)
    guard = us.Guard(model, max_error=0.1, tolerance=0.4).fit(x[:500], y[:500])
    guard.calibrate(x[500:3000], y[500:3000]).save(tmp_path / "guard.h5")
    x, y, noise = x[3000:], y[3000:, None], noise[3000:]
    verdict = us.load(tmp_path / "guard.h5", model).predict(x)
    np.testing.assert_allclose(verdict.prediction, x @ WEIGHTS, atol=1e-5)
    assert np.corrcoef(verdict.uncertainty, noise)[0, 1] > 0.9 and verdict.sets is None
    inside = (verdict.lower <= y) & (y <= verdict.upper)
    assert inside.mean() == pytest.approx(0.9, abs=0.025)
    wrong = abs(verdict.prediction - y) > 0.4
    assert wrong.mean() > 0.2 and wrong[verdict.accepted].mean() < 0.11 < verdict.accepted.mean()
    found = guard.evaluate(x, y)
    assert found.table.measured.iloc[0] == pytest.approx(inside.mean())
    assert "width of an interval" in found.write_html(tmp_path / "report.html").read_text()


@pytest.mark.parametrize("head", [us.layers.GaussianHead, us.layers.QuantileHead])
def test_a_head_s_own_spread_is_used(head, toy):
    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input((4,)), layers.Dense(6, "tanh"), head()])
    x = toy.draw(300, 0)[0]
    guard = us.Guard(model, monitor=None).calibrate(x[:200], x[:200, 0])
    alone = us.calibration.ConformalRegressor(model=model).fit(x[:200], x[:200, 0])
    verdict = guard.predict(x[200:])
    np.testing.assert_allclose((verdict.lower, verdict.upper), alone.predict(x[200:]), atol=1e-4)
    assert verdict.accepted.all()


def test_a_quantifier_of_samples_turns_dropout_on(guard, toy):
    x, y = toy.draw(200, 0)
    sampled = us.Guard(guard.model, monitor="energy", quantifier="mi", num_samples=8).calibrate(
        x, y
    )
    model = us.models.stochastic_from_keras(guard.model)
    _, scores = model.predict_quantified(x, "mi", 8, seed=0, shared_masks=True)
    np.testing.assert_allclose(sampled.predict(x).uncertainty, scores, atol=1e-5)
    with pytest.raises(ValueError, match="Nothing in this model is random"):
        us.Guard(toy.linear(toy.kernel), quantifier="mi").calibrate(x, y)


@pytest.mark.parametrize(
    ("activation", "loss", "told"),
    [
        ("sigmoid", None, {"tolerance": 0.05}),
        ("sigmoid", "bce", {"quantifier": "std"}),
        (None, keras.losses.BinaryCrossentropy(), {"tolerance": 0.05}),
    ],
)
def test_a_classifier_is_never_taken_for_a_regressor(activation, loss, told, toy):
    model, x = toy.linear(WEIGHTS, activation=activation), toy.draw(60, 0)[0]
    if loss:
        model.compile(loss=loss)
    with pytest.raises(ValueError, match="tolerance is for regression"):
        us.Guard(model, monitor=None, **told).calibrate(x, x[:, 0] > 0)
    if not loss:
        assert not us.Guard(model, monitor=None, **told).calibrate(x, expit(x[:, 0])).is_classifier


def test_single_precision_does_not_shut_tied_targets_out_of_their_intervals(toy):
    rng = np.random.default_rng(0)
    x = np.tile(rng.normal(size=(8, 4)).astype("float32"), (50, 1))
    y = 500 + x @ np.ones((4, 6)) + np.tile(rng.normal(size=(8, 6)), (50, 1))
    guard = us.Guard(toy.linear(np.ones((4, 6)), 500), monitor=None).calibrate(x, y)
    verdict = guard.predict(x[:8])
    assert ((verdict.lower <= y[:8]) & (y[:8] <= verdict.upper)).all()
