"""Given `model=`, each tool answers as it does on that model's outputs."""

import importlib
from pathlib import Path

import keras
import numpy as np
import pytest
from keras import layers

import uncertainty_suite as us
from uncertainty_suite import calibration

OPTIONS = {"num_samples": 8, "seed": 0}


def network(units=10, activation="softmax", seed=0):
    keras.utils.set_random_seed(seed)
    hidden = [layers.Dense(16, activation="relu"), layers.Dropout(0.2)]
    return keras.Sequential([keras.Input((64,)), *hidden, layers.Dense(units, activation)])


@pytest.fixture(scope="module")
def plain():
    return network()


@pytest.fixture(scope="module")
def another_model():
    return us.models.stochastic_from_keras(network(seed=7))


@pytest.fixture(scope="module", params=["stochastic", "packed", "lazy"])
def model(request, tmp_path_factory):
    if request.param == "stochastic":
        return us.models.stochastic_from_keras(network())
    if request.param == "packed":
        return us.models.pack(network())
    ensemble = us.models.LazyEnsemble(2, tmp_path_factory.mktemp("e"), default_num_processes=0)
    ensemble.create(lambda member: (network(seed=member), None))
    return ensemble


@pytest.mark.parametrize(
    "make",
    [
        calibration.VectorScaler,
        lambda **options: calibration.ConformalClassifier(0.3, "thr", **options),
        lambda **options: calibration.Abstainer("mi", coverage=0.5, **options),
    ],
    ids=["scaler", "conformal", "abstainer"],
)
def test_a_model_stands_for_its_samples(model, another_model, make, digits, tmp_path):
    x, y = digits.x_test, digits.y_test
    samples = model.predict_samples(x, **OPTIONS, shared_masks=True)
    expected = make().fit(samples, y).predict(samples)
    make(model=model, **OPTIONS).fit(x, y).save(tmp_path / "saved.h5")
    for loaded_with, given in ((model, x), (None, samples)):
        found = calibration.load(tmp_path / "saved.h5", loaded_with).predict(given)
        assert np.isclose(found, expected, atol=1e-3).mean() > 0.998  # rounding may tip a tie
    with pytest.raises(ValueError, match="another model"):
        calibration.load(tmp_path / "saved.h5", another_model)


def test_the_judge_reads_a_model_as_its_samples(model, digits):
    x, y, wanted = digits.x_test, digits.y_test, ["var_ratio", "mi"]
    expected = us.metrics.judge(model.predict_samples(x, **OPTIONS), y, wanted).table
    found = us.metrics.judge(x, y, model=model, **OPTIONS).table
    assert len(found) == 8
    np.testing.assert_allclose(found.loc[expected.index], expected, atol=1e-3)


def shuffled(x, y, size=50):
    """Batches in another order than that of `y`, with one-hot labels."""
    for rows in np.array_split(np.random.default_rng(0).permutation(len(x)), len(x) // size):
        yield x[rows], np.eye(10)[y[rows]]


def test_labels_are_read_from_a_stream_in_its_own_order(model, digits):
    x, y = digits.x_test, digits.y_test
    in_order = [np.concatenate(part) for part in zip(*shuffled(x, y), strict=True)]
    expected = us.metrics.judge(*in_order, model=model, **OPTIONS).table
    found = us.metrics.judge(shuffled(x, y), model=model, **OPTIONS).table
    np.testing.assert_allclose(found, expected, atol=1e-3)
    with pytest.raises(ValueError, match="may shuffle"):
        us.metrics.judge(shuffled(x, y), y, model=model, **OPTIONS)


@pytest.mark.parametrize(
    "make",
    [
        calibration.VectorScaler,
        lambda **options: calibration.ConformalClassifier(0.3, "thr", **options),
        lambda **options: calibration.Abstainer(max_error=0.99, **options),
    ],
    ids=["scaler", "conformal", "abstainer"],
)
def test_a_shuffling_data_set_fits_as_its_arrays_do(plain, make, digits):
    tf = pytest.importorskip("tensorflow")
    model, x, y = plain, digits.x_test, digits.y_test
    data = tf.data.Dataset.from_tensor_slices((x, y)).shuffle(len(x), seed=0).batch(64)
    expected = make(model=model).fit(x, y).predict(x)
    found = make(model=model).fit(data).predict(x)
    np.testing.assert_allclose(found, expected, atol=1e-3)
    with pytest.raises(ValueError, match="may shuffle"):
        make(model=model).fit(data, y)
    with pytest.raises(ValueError, match="never ends"):
        make(model=model).fit(data.repeat())
    with pytest.raises(ValueError, match=r"got none|Pass labels"):
        make(model=model).fit(data.map(lambda x, y: x))


def test_a_plain_model_reads_batches_of_changing_length():
    stack = [layers.GlobalMaxPooling1D(), layers.Dense(2, "softmax")]
    model, rng = keras.Sequential([keras.Input((None, 1)), *stack]), np.random.default_rng(0)
    batches = [(rng.normal(size=(8, n, 1)), rng.integers(2, size=8)) for n in (3, 3, 5)]
    probs = np.concatenate([keras.ops.convert_to_numpy(model(x)) for x, _ in batches])
    expected = us.metrics.judge(probs, np.concatenate([y for _, y in batches])).table
    np.testing.assert_allclose(us.metrics.judge(iter(batches), model=model).table, expected)


def test_targets_are_read_from_a_stream_of_single_rows(digits):
    model = us.models.stochastic_from_keras(network(2, None))
    x, y = digits.x_test[:30], digits.x_test[:30, 20:22]
    conformal = calibration.ConformalRegressor(0.2, model=model, **OPTIONS)
    expected = conformal.fit(x, y).factor_
    np.testing.assert_allclose(conformal.fit(zip(x, y, strict=True)).factor_, expected, rtol=1e-4)


@pytest.mark.core
def test_further_training_is_noticed(digits, tmp_path):
    plain, x, y = network(), digits.x_test[:64], digits.y_test[:64]
    model = us.models.stochastic_from_keras(plain)
    fitted = calibration.ConformalClassifier(model=model, **OPTIONS).fit(x, y)
    fitted.save(tmp_path / "saved.h5")
    loaded = calibration.load(tmp_path / "saved.h5", model)
    plain.layers[0].trainable = False
    assert loaded.predict(x).shape == (64, 10)  # freezing alone changes nothing
    plain.compile("sgd", "sparse_categorical_crossentropy", run_eagerly=True)
    plain.train_on_batch(x, y)
    for each in (fitted, loaded):
        with pytest.raises(ValueError, match="weights have changed"):
            each.predict(x)
    assert fitted.fit(x, y).predict(x).shape == (64, 10)


def test_a_plain_models_tokens_and_outputs_are_not_taken_for_samples():
    tokens = keras.Input((5, 2))
    probs, x = layers.Dense(3, "softmax")(tokens), np.ones((4, 5, 2))
    x *= np.random.default_rng(0).normal(size=x.shape)
    abstainer = calibration.Abstainer(coverage=0.5, model=keras.Model(tokens, probs))
    assert abstainer.fit(x).accept(x).shape == (4, 5)
    with pytest.raises(ValueError, match="one output, got 2"):
        calibration.Abstainer(coverage=0.5, model=keras.Model(tokens, [probs, probs])).fit(x)


@pytest.mark.core
def test_a_regressor_gets_intervals(digits):
    model = us.models.stochastic_from_keras(network(1, None))
    conformal = calibration.ConformalRegressor(0.2, model=model, **OPTIONS)
    bounds = conformal.fit(digits.x_train, digits.y_train).predict(digits.x_test)
    assert us.metrics.interval_coverage(digits.y_test, *bounds) == pytest.approx(0.8, abs=0.06)
    lower, upper = conformal.predict(digits.x_test[:2] * [[1], [np.nan]])
    np.testing.assert_allclose([lower[0], upper[0]], [bounds[0][0], bounds[1][0]], atol=1e-4)
    assert (lower[1], upper[1]) == (-np.inf, np.inf)


def test_a_plain_model_gives_its_predictions(digits):
    model, x, y = network(activation=None), digits.x_test, digits.y_test
    expected = calibration.fit_temperature(keras.ops.convert_to_numpy(model(x)), y)
    found = calibration.TemperatureScaler(model=model).fit(x, y).temperature_
    assert found == pytest.approx(expected, rel=1e-3)
    with pytest.raises(TypeError, match="stochastic_from_keras"):
        calibration.Abstainer("var_ratio", coverage=0.5, model=model).fit(x)
    with pytest.raises(TypeError, match="as model="):
        us.metrics.judge(model, y)


def test_several_sigmoid_units_are_not_taken_for_samples(digits):
    model = us.models.stochastic_from_keras(network(3, "sigmoid"))
    with pytest.raises(ValueError, match="several sigmoid units"):
        calibration.ConformalClassifier(model=model).fit(digits.x_test, digits.y_test % 2)


def test_the_examples_run(digits, tmp_path, monkeypatch, capsys):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples")
    cifar, uci = map(importlib.import_module, ("cifar10_decisions", "uci_intervals"))
    model = keras.Sequential([keras.Input((64,)), layers.Dropout(0.1), layers.Dense(10, "softmax")])
    centres = np.stack([digits.x_train[digits.y_train == c].mean(axis=0) for c in range(10)], 1)
    model.set_weights([2 * centres, -np.square(centres).sum(axis=0)])  # the nearest centre wins
    cifar.study(us.models.stochastic_from_keras(model), digits.x_test, digits.y_test, tmp_path, 1)
    assert "error at most 10%" in capsys.readouterr().out
    assert "error_auroc" in (tmp_path / "report.html").read_text()

    x, rows = np.random.default_rng(0).normal(size=(400, 3)), np.arange(400)[None]
    data = {"x": x, "y": x.sum(1), "index_train": rows[:, :200], "index_test": rows[:, 200:]}
    assert list(uci.study("sum", data, tmp_path, 1, 100))[-1]["coverage"] > 0.75
