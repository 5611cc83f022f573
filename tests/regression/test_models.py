"""Every entry point knows a head, whether the model is plain, has dropout or is an ensemble."""

import keras
import numpy as np
import pytest
from keras import ops

import uncertainty_suite as us
from uncertainty_suite.calibration import Abstainer, Bounds, ConformalRegressor
from uncertainty_suite.core import trees
from uncertainty_suite.quantifiers import Head

X = np.random.default_rng(0).normal(size=(39, 3)).astype("float32")
Y = np.random.default_rng(1).integers(-3, 4, 39)  # whole numbers, which are no classes


def network(last, rate=0.0):
    noise = [keras.layers.Dropout(rate)] if rate else []
    return keras.Sequential([keras.Input((3,)), keras.layers.Dense(4, "tanh"), *noise, last])


def covered(bounds):
    """How many rows are inside, where a network's rounding must not decide."""
    return np.sum((bounds.lower.ravel() - 1e-5 <= Y) & (bounds.upper.ravel() + 1e-5 >= Y))


def gaussian_member(_):
    return network(us.layers.GaussianHead()), None


@pytest.fixture(scope="module", params=["plain", "dropout", "ensemble"])
def gaussian(request, tmp_path_factory):
    """A model, and its samples."""
    if request.param == "plain":
        model = network(us.layers.GaussianHead())
        return model, trees.to_numpy(model(X))[:, None]
    if request.param == "dropout":
        model = us.models.stochastic_from_keras(network(us.layers.GaussianHead(), 0.3))
        return model, model.predict_samples(X, seed=0, shared_masks=True)
    model = us.models.LazyEnsemble(3, tmp_path_factory.mktemp("members"), default_num_processes=0)
    model.create(gaussian_member)
    return model, model.predict_samples(X)


def test_a_gaussian_head_is_read_with_its_noise(gaussian):
    model, samples = gaussian
    mean = samples[..., 0].mean(axis=1)
    std = np.sqrt(samples[..., 0].var(axis=1) + np.mean(samples[..., 1] ** 2, axis=1))
    factor = np.sort(abs(Y - mean) / std)[35]

    bounds = ConformalRegressor(model=model, seed=0).fit(X, Y).predict(X)
    np.testing.assert_allclose(bounds.upper[:, 0], mean + factor * std, atol=1e-4)
    scores = us.monitors.QuantifierMonitor(model, "std", seed=0).get_scores(X)
    np.testing.assert_allclose(scores, std, rtol=1e-4)
    accepted = Abstainer("std", coverage=0.5, model=model, seed=0).fit(X).accept(X)
    np.testing.assert_array_equal(accepted, std <= np.median(std))
    judged = us.metrics.judge(X, Y, model=model, seed=0)
    np.testing.assert_allclose(judged.evidence["std"].scores[:, 0], std, rtol=0.25)


def test_a_head_needs_no_noise_but_a_model_variance_does():
    model = us.models.stochastic_from_keras(network(us.layers.GaussianHead()))
    pair = model.predict_quantified(X, "std", tolerance=0.1)
    np.testing.assert_allclose(np.hstack(pair), trees.to_numpy(model(X)), atol=1e-6)
    with pytest.raises(ValueError, match="would call them certain"):
        model.predict_quantified(X, "model_variance")


def test_quantiles_are_conformalised_judged_and_exported(tmp_path):
    model = network(us.layers.QuantileHead())
    outputs = trees.to_numpy(model(X))
    lower, _, upper = outputs.T
    margin = np.sort(np.maximum(lower - Y, Y - upper))[35]

    ConformalRegressor(model=model).fit(X, Y).save(tmp_path / "cqr.h5")
    with_model, without = us.load(tmp_path / "cqr.h5", model), us.load(tmp_path / "cqr.h5")
    for bounds in (with_model.predict(X), without.predict(outputs)):
        np.testing.assert_allclose(np.squeeze(bounds), [lower - margin, upper + margin], atol=1e-5)
    table = us.metrics.judge(X, Y, model=model).table
    assert table.loc["interval", "width"] == pytest.approx(np.mean(upper - lower), rel=1e-5)
    us.deploy.to_keras(model, "interval").save(tmp_path / "bounds.keras")
    found, _ = us.load(tmp_path / "bounds.keras")(X)
    np.testing.assert_allclose(trees.to_numpy(found)[:, 0], outputs[:, ::2], atol=1e-5)


@pytest.mark.parametrize("wrap", [lambda model: model, us.models.stochastic_from_keras])
def test_a_model_with_no_spread_gets_one_width(wrap):
    model = network(keras.layers.Dense(1))
    predictions = trees.to_numpy(model(X))
    reach = np.sort(abs(Y - predictions[:, 0]))[35]
    bounds = ConformalRegressor(model=wrap(model)).fit(X, Y).predict(X)
    np.testing.assert_allclose(bounds, [predictions - reach, predictions + reach], atol=1e-5)
    with pytest.raises((TypeError, ValueError), match=r"ConformalRegressor\(model="):
        us.metrics.judge(X, Y + 0.5, model=wrap(model))


def test_a_classifier_gets_no_intervals():
    with pytest.raises(ValueError, match="Use ConformalClassifier"):
        ConformalRegressor(model=network(keras.layers.Dense(2, "softmax"))).fit(X, Y)


@pytest.mark.core
@pytest.mark.parametrize(
    "head", [Head.VALUES, Head.GAUSSIAN, Head.of_quantiles((0.2, 0.7))], ids=str
)
@pytest.mark.parametrize("form", ["samples", "point"])
def test_the_formula_gives_on_tensors_what_predict_gives(head, form):
    outputs = np.sort(np.random.default_rng(0).uniform(1, 2, (39, 4, 2)).astype("float32"))
    outputs = outputs if head.has_spread else outputs[..., :1]
    outputs, conformal = outputs if form == "samples" else outputs[:, 0], ConformalRegressor()
    estimate = conformal.estimate(head, **{form: outputs})
    expected = conformal.fit(estimate, Y).predict(estimate)
    found = conformal.formula(conformal.estimate(head, **{form: ops.convert_to_tensor(outputs)}))
    assert isinstance(found, Bounds) and covered(expected) == 36
    np.testing.assert_allclose(trees.map_leaves(trees.to_numpy, found), expected, atol=1e-4)
