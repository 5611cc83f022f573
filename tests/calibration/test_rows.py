"""A row's result depends on that row alone, and every kind of model and input is read alike."""

from functools import cache, partial

import keras
import numpy as np
import pandas as pd
import pytest
from keras import layers, ops
from scipy.special import expit, softmax

import uncertainty_suite as us
from uncertainty_suite import calibration

RNG = np.random.default_rng(0)
X = 2 * RNG.normal(size=(200, 3)).astype("float32")
Y = (X + RNG.gumbel(size=X.shape)).argmax(axis=1)
PROBS = softmax(X, axis=1)

MAKERS = {
    "temperature": calibration.TemperatureScaler,
    "vector": calibration.VectorScaler,
    "isotonic": calibration.IsotonicScaler,
    "thr": partial(calibration.ConformalClassifier, 0.3, "thr"),
    "aps": partial(calibration.ConformalClassifier, 0.3),
    "raps": partial(calibration.ConformalClassifier, 0.3, "raps", allow_empty=False),
    "abstainer": partial(calibration.Abstainer, coverage=0.7),
}
FEW = {name: MAKERS[name] for name in ("temperature", "aps", "abstainer")}


def identity(*first, activation="softmax"):
    """A model whose logits are its inputs."""
    model = keras.Sequential([keras.Input((3,)), *first, layers.Dense(3, activation)])
    model.set_weights([np.eye(3), np.zeros(3)])
    return model


def stochastic(*first, rate=0.3, activation="softmax"):
    return us.models.stochastic_from_keras(
        identity(*first, layers.Dropout(rate), activation=activation)
    )


@cache
def shared_model(kind):
    """One that is compiled once for all the tests that leave it unchanged."""
    return {"plain": identity, "stochastic": stochastic}[kind](layers.ReLU(negative_slope=0.5))


def answers(fitted, x):
    found = fitted.predict(x)
    return np.column_stack(found if isinstance(found, tuple) else [found]).astype(float)


def assert_alike(found, expected):
    """But for the one row that set a threshold, which rounding may put on its other side."""
    assert (~np.isclose(found, expected, atol=1e-3)).any(axis=1).sum() <= 1


@pytest.mark.core
@pytest.mark.parametrize(
    "make",
    [FEW["temperature"], FEW["aps"], partial(calibration.Abstainer, "mi", coverage=0.7)],
    ids=FEW,
)
def test_a_sampled_row_gets_one_answer_in_any_request_and_after_loading(make, tmp_path):
    model, new = shared_model("stochastic"), X[::-1] + 0.1
    fitted = make(model=model, num_samples=8, seed=0).fit(X, Y)
    expected = answers(fitted, new)
    np.testing.assert_allclose(answers(fitted, new[::-1])[::-1], expected, atol=1e-5)
    alone = np.vstack([answers(fitted, row[None]) for row in new[:30]])
    np.testing.assert_allclose(alone, expected[:30], atol=1e-5)

    unseeded = make(model=model, num_samples=8).fit(X, Y)
    unseeded.save(tmp_path / "saved.h5")
    for again in (unseeded, us.load(tmp_path / "saved.h5", model)):
        np.testing.assert_array_equal(answers(again, new), answers(unseeded, new))


UNKNOWN = {"thr": [1, 1, 1], "aps": [1, 1, 1], "raps": [1, 1, 1], "abstainer": [-1, 0]}
SOURCES = {
    "probabilities": lambda: (PROBS, {}),
    "logits": lambda: (X, {"from_logits": True}),
    "samples": lambda: (np.stack([PROBS, PROBS[::-1]], axis=1), {}),
    "plain": lambda: (X, {"model": shared_model("plain")}),
    "stochastic": lambda: (X, {"model": shared_model("stochastic"), "num_samples": 8}),
}


@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize("name", MAKERS)
def test_a_row_with_nan_alone_is_unknown(name, source):
    x, options = SOURCES[source]()
    fitted, holed = MAKERS[name](**options).fit(x, Y), x.copy()
    holed[7].flat[-1], holed[150].flat[0] = np.nan, np.inf
    expected = answers(fitted, x)
    expected[[7, 150]] = UNKNOWN.get(name, np.nan)
    np.testing.assert_array_equal(answers(fitted, holed), expected)
    np.testing.assert_array_equal(answers(fitted, holed[7:8]), expected[7:8])


@pytest.mark.parametrize("form", ["samples", "mean", "std"])
def test_a_regressors_row_with_nan_is_unbounded_and_rejected(form):
    samples = np.random.default_rng(0).normal(size=(50, 9, 2))
    x = samples if form == "samples" else (samples.mean(axis=1), samples.std(axis=1))
    intervals = calibration.ConformalRegressor().fit(x, samples[:, 0])
    abstainer = calibration.Abstainer("std", coverage=0.99).fit(x)
    lower, upper = intervals.predict(x)
    lower[7], upper[7] = -np.inf, np.inf
    (samples if form == "samples" else x[form == "std"])[7].flat[0] = np.nan
    np.testing.assert_array_equal(intervals.predict(x), (lower, upper))
    assert np.flatnonzero(~abstainer.accept(x)).tolist() == [7]
    assert us.metrics.interval_coverage([[5.0, 5.0]], lower[7:8], upper[7:8]) == 1
    assert abstainer.accept_scores([0.0, np.nan]).tolist() == [True, False]


def test_a_scaler_reads_a_probability_of_zero_alike_in_any_batch():
    scaler = calibration.TemperatureScaler().fit(softmax(20.0 * X.astype(float), axis=1), Y)
    rows = np.array([[1.0, 0, 0], [1.0, 1e-300, 0]])
    np.testing.assert_array_equal(scaler.predict(rows)[:1], scaler.predict(rows[:1]))


def test_padding_does_not_count_for_the_abstainer():
    stack = [layers.Embedding(5, 8, mask_zero=True), layers.Dropout(0.5), layers.Dense(1)]
    model = us.models.StochasticSequential([keras.Input((None,), dtype="int32"), *stack])
    stack[0].set_weights([np.array([100, 1, 2, 3, 4.0])[:, None] * np.ones(8)])
    tokens = np.random.default_rng(0).integers(1, 5, (40, 1))
    abstainer = calibration.Abstainer("std", coverage=0.99, model=model, seed=0).fit(tokens)
    assert abstainer.accept(np.array([[1, 0, 0], [2, 1, 0]])).all()


@pytest.mark.parametrize("sampled", [False, True])
def test_a_model_may_fill_in_its_own_nan(sampled):
    fill = layers.Lambda(lambda x: ops.where(ops.isnan(x), 0.0, x))
    model, holed = stochastic(fill) if sampled else identity(fill), np.where(X > 3, np.nan, X)
    filled, options = np.nan_to_num(holed), {"model": model, "seed": 0, "num_samples": 4}
    for make in FEW.values():
        with pytest.raises(ValueError, match="handles_nan=True"):
            make(**options).fit(holed, Y)
        found = answers(make(**options, handles_nan=True).fit(holed, Y), holed)
        np.testing.assert_array_equal(found, answers(make(**options).fit(filled, Y), filled))
    judged = us.metrics.judge(holed, Y, **options, handles_nan=True)
    np.testing.assert_array_equal(judged.table, us.metrics.judge(filled, Y, **options).table)


@pytest.mark.parametrize("sampled", [False, True])
@pytest.mark.parametrize("compiled", [False, True])
def test_the_loss_or_the_labels_say_that_outputs_are_logits(sampled, compiled, tmp_path):
    model = stochastic(rate=1e-9, activation=None) if sampled else identity(activation=None)
    if compiled:
        model.compile(loss=keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    for make in FEW.values():
        expected = answers(make().fit(PROBS, Y), PROBS)
        make(model=model, num_samples=2).fit(X, Y).save(tmp_path / "saved.h5")
        for loaded_with in (model, None):  # the model's outputs equal its inputs
            assert_alike(answers(us.load(tmp_path / "saved.h5", loaded_with), X), expected)
    judged = us.metrics.judge(X, Y, "pcs", model=model).table
    np.testing.assert_allclose(judged, us.metrics.judge(PROBS, Y, "pcs").table, atol=1e-5)


def test_one_logit_is_read_as_two_classes():
    model = keras.Sequential([keras.Input((1,)), layers.Dense(1, kernel_initializer="ones")])
    found = us.metrics.judge(X[:, :1], Y == 0, model=model).table
    np.testing.assert_allclose(found, us.metrics.judge(expit(X[:, 0]), Y == 0).table, atol=1e-5)


def test_outputs_of_no_known_meaning_are_refused():
    regressor, several = identity(activation=None), identity(activation=None)
    regressor.compile(loss="mse")
    several.compile(loss=keras.losses.BinaryCrossentropy(from_logits=True))
    for model, labels, options, message in [
        (identity(activation=None), None, {}, "pass from_logits=True"),
        (regressor, Y, {}, "For regression"),
        (several, Y, {}, "several sigmoid units"),
        (identity(), Y, {"from_logits": True}, "probabilities already"),
    ]:
        with pytest.raises(ValueError, match=message):
            calibration.Abstainer(coverage=0.5, model=model, **options).fit(X, labels)


def test_a_regressor_of_whole_numbers_is_judged_as_one():
    model = stochastic(activation=None)
    model.compile(loss="mse")
    assert us.metrics.judge(X, X.round(), model=model).is_regression


def test_named_inputs_pick_their_columns_from_any_table():
    inputs = {name: keras.Input((1,), name=name) for name in "abc"}
    model = keras.Model(inputs, layers.Softmax()(layers.Concatenate()(list(inputs.values()))))
    table = pd.DataFrame(X, columns=list("abc"))
    for make in FEW.values():
        expected = answers(make().fit(PROBS, Y), PROBS)
        fitted = make(model=model).fit(table.assign(label=Y), Y)
        assert_alike(answers(fitted, table[list("cab")].assign(id="x")), expected)
        assert_alike(answers(fitted, table.iloc[0].to_dict()), expected[:1])
        with pytest.raises(ValueError, match=r"\['b'\]"):
            fitted.predict(table[list("ac")])


@pytest.mark.parametrize("sampled", [False, True])
def test_raw_strings_are_inputs_too(sampled):
    tf = pytest.importorskip("tensorflow")
    words = layers.TextVectorization(vocabulary=["a", "b"], output_mode="count")
    stack = [words, layers.Rescaling(1.0), layers.Dropout(1e-9), layers.Softmax()]
    model = keras.Sequential([keras.Input((), dtype="string"), *stack])
    model = us.models.stochastic_from_keras(model) if sampled else model
    counts = np.random.default_rng(0).integers(1, 20, (200, 3))
    texts = ["c " * c + "a " * a + "b " * b for c, a, b in counts]
    probs = softmax(counts.astype("f"), axis=1)
    for make in FEW.values():
        expected = answers(make().fit(probs, Y), probs)
        for data in ((texts, Y), (tf.data.Dataset.from_tensor_slices((texts, Y)).batch(32),)):
            assert_alike(answers(make(model=model, num_samples=2).fit(*data), texts), expected)
