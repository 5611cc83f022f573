import keras
import numpy as np
import pytest
from keras import layers, losses
from scipy.special import expit, softmax

import uncertainty_suite as us


def assert_pairs_close(found, expected):
    np.testing.assert_allclose(np.array(found), np.array(expected), atol=1e-5)


def test_all_nine_in_one_call_match_the_arrays(classifier, rows):
    x = rows(30, 6)
    point, sampled = ["sm", "pcs", "se", "deep_gini"], ["vr", "pe", "mi", "ms", "std"]
    found = classifier.predict_quantified(x, point + sampled, sample_size=16, seed=3)
    expected = us.quantify(classifier.predict(x, verbose=0), point)
    expected += us.quantify(classifier.predict_samples(x, 16, seed=3), sampled)
    for pair, wanted in zip(found, expected, strict=True):
        assert_pairs_close(pair, wanted)


@pytest.mark.core
@pytest.mark.parametrize(
    ("units", "loss", "squash"),
    [
        (3, losses.SparseCategoricalCrossentropy, lambda z: softmax(z, axis=-1)),
        (1, losses.BinaryCrossentropy, expit),
        (3, losses.BinaryCrossentropy, expit),
    ],
)
def test_the_loss_says_logits(build, rows, units, loss, squash):
    model, x = build((6,), layers.Dropout(0.3), layers.Dense(units)), rows(5, 6)
    probs = squash(model.predict_samples(x, 8, seed=0))
    expected = us.quantify(probs, "mi", multi_label=squash is expit)
    told = {"from_logits": True, "multi_label": squash is expit}
    assert_pairs_close(model.predict_quantified(x, "mi", 8, seed=0, **told), expected)
    model.compile(loss=loss(from_logits=True))
    assert_pairs_close(model.predict_quantified(x, "mi", 8, seed=0), expected)


class Head(keras.Model):
    def __init__(self, units, activation):
        super().__init__()
        self.dropout, self.dense = layers.Dropout(0.3), layers.Dense(units, activation)

    def call(self, x):
        return self.dense(self.dropout(x))


@pytest.mark.core
@pytest.mark.parametrize("subclassed", [False, True])
def test_a_linear_head_is_no_probability_even_if_it_looks_like_one(subclassed):
    model = (
        Head(1, None) if subclassed else keras.Sequential([layers.Dropout(0.3), layers.Dense(1)])
    )
    x = np.ones((3, 4), "float32")
    model(x)
    model.set_weights([np.full((4, 1), 0.1), np.zeros(1)])
    model.compile(loss="mse")
    with pytest.raises(ValueError, match=r"from_logits=.*'std'"):
        us.models.stochastic_from_keras(model).predict_quantified(x, "var_ratio")


def test_a_model_of_counts_is_a_regressor_even_if_they_are_all_0_or_1():
    stack = [keras.Input((4,)), layers.Dropout(0.3), layers.Dense(1, "exponential")]
    model = us.models.StochasticSequential(stack)
    model.compile(loss="poisson")
    x, counts = np.linspace(0, 1, 240).reshape(60, 4), np.arange(60) % 2
    assert list(us.metrics.judge(x, counts, model=model, num_samples=4).table.index) == ["std"]


def test_classes_on_another_axis_are_refused(build, rows):
    model = build((3, 5), layers.Dense(5))
    model.compile(loss=losses.CategoricalCrossentropy(from_logits=True, axis=1))
    for each in (model, build((3, 5), layers.Softmax(axis=1))):
        with pytest.raises(ValueError, match="Move the classes to the last axis"):
            each.predict_quantified(rows(2, 3, 5), "pcs")


def test_one_pass_of_a_mean_and_variance_head_needs_no_dropout(build):
    total = us.quantifiers.MeanVariance(0, std=1).total_std
    assert build((2,), layers.Identity()).predict_quantified([[0, 2]], total, 1) == ([0], [2])


def test_masked_values_are_gaps(classifier, rows):
    x = np.ma.masked_array(rows(3, 6), np.eye(3, 6) * [[0], [1], [0]])
    assert np.isnan(classifier.predict_quantified(x, "pcs")[1]).tolist() == [False, True, False]


def test_a_softmax_is_not_applied_twice(classifier, rows):
    with pytest.raises(ValueError, match="probabilities already"):
        classifier.predict_quantified(rows(2, 6), "pcs", from_logits=True)


def test_a_softmax_over_one_unit_is_refused(build, rows):
    with pytest.raises(ValueError, match="softmax over one unit"), pytest.warns(UserWarning):
        model = build((6,), layers.Dense(1, "softmax"))
        model(rows(2, 6))
        model.predict_quantified(rows(2, 6), "pcs")


def test_one_sigmoid_unit(build):
    logits = np.log([[1 / 99], [1], [99]])
    classes, bits = build((1,), layers.Activation("sigmoid")).predict_quantified(logits, "se")
    assert classes.tolist() == [0, 0, 1]
    np.testing.assert_allclose(bits, [0.080793, 1, 0.080793], atol=1e-5)


@pytest.mark.core
def test_multi_label_in_a_subclassed_model(rows):
    model, x = Head(4, "sigmoid"), rows(5, 6)
    probs = model.predict(x, verbose=0)
    found = us.models.stochastic_from_keras(model).predict_quantified(x, "max_softmax")
    assert_pairs_close(found, (probs > 0.5, np.maximum(probs, 1 - probs)))


def test_pixels_give_maps(build, rows):
    model = build((8, 8, 1), layers.Dropout(0.2), layers.Conv2D(3, 1), layers.Softmax())
    for classes, scores in model.predict_quantified(rows(2, 8, 8, 1), ["var_ratio", "pcs"], 4):
        assert classes.shape == scores.shape == (2, 8, 8)


def test_results_take_the_structure_of_the_outputs(rows):
    inputs, x = keras.Input((6,)), rows(5, 6)
    hidden = layers.Dropout(0.3)(inputs)
    outputs = {"z": layers.Dense(3)(hidden), "a": layers.Dense(1, "sigmoid")(hidden)}
    model = us.models.StochasticFunctional(inputs, outputs)
    model.compile(loss={"z": losses.CategoricalCrossentropy(from_logits=True), "a": "bce"})
    samples = model.predict_samples(x, 8, seed=0)
    classes, scores = model.predict_quantified(x, "pe", 8, seed=0)
    assert_pairs_close((classes["z"], scores["z"]), us.quantify(softmax(samples["z"], -1), "pe"))
    assert_pairs_close((classes["a"], scores["a"]), us.quantify(samples["a"], "pe"))
    each = model.predict_quantified(x, {"z": "std", "a": "vr"}, 8, seed=0)
    assert_pairs_close(each["z"], us.quantify(samples["z"], "std"))
    assert_pairs_close(each["a"], us.quantify(samples["a"], "vr"))
    with pytest.raises(ValueError, match="no output 'b'"):
        model.predict_quantified(x, {"b": "std"}, 8)


@pytest.mark.core
def test_a_bad_input_that_the_network_swallows_is_nan_alone(build, rows):
    stack = [layers.ReLU(max_value=1), layers.MaxPooling1D(), layers.Flatten(), layers.Dropout(0.3)]
    model, x = build((4, 2), *stack, layers.Dense(3, "softmax")), rows(5, 4, 2).astype(float)
    clean = model.predict_quantified(x, ["vr", "pcs"], seed=0)
    for bad in (np.nan, np.inf, -np.inf, 1e300):
        x[2, 1, 0] = bad
        found = model.predict_quantified(x, ["vr", "pcs"], seed=0)
        for (classes, scores), pair in zip(found, clean, strict=True):
            assert classes[2] == -1 and np.isnan(scores[2])
            np.testing.assert_array_equal(np.delete(scores, 2), np.delete(pair[1], 2))
        assert np.isnan(model.predict_samples(x)).all(axis=(1, 2)).tolist() == [0, 0, 1, 0, 0]


def test_a_model_that_handles_nan_can_say_so(build):
    impute = layers.Lambda(lambda x: keras.ops.where(keras.ops.isnan(x), 5.0, x))
    model = build((2,), impute, layers.Softmax())
    x = np.array([[np.nan, 0], [np.inf, 0]])
    scores = model.predict_quantified(x, "max_softmax", handles_nan=True)[1]
    np.testing.assert_allclose(scores, [expit(5), np.nan], rtol=1e-5)


@pytest.mark.core
def test_a_nan_token_does_not_fail_its_batch(build):
    stack = [layers.Embedding(5, 3), layers.Flatten(), layers.Dropout(0.5)]
    scores = build((2,), *stack).predict_quantified(np.array([[1, np.nan], [1, 2]]), "std")[1]
    assert np.isnan(scores).all(axis=1).tolist() == [True, False]


@pytest.mark.core
def test_no_rows(classifier):
    pairs = classifier.predict_quantified(np.empty((0, 6)), ["vr", "std"])
    assert [part.shape for pair in pairs for part in pair] == [(0,), (0,), (0, 3), (0, 3)]
    assert classifier.predict_samples(np.empty((0, 6)), 4).shape == (0, 4, 3)
    assert classifier.predict_quantified(iter([]), "vr")[1].shape == (0,)


@pytest.mark.core
def test_mixed_precision(build, rows):
    policy = {"dtype": "mixed_bfloat16"}
    stack = [layers.Dense(8, **policy), layers.Dropout(0.2, **policy)]
    model, x = build((6,), *stack, layers.Dense(3, "softmax", **policy)), rows(5, 6)
    (_, spread), (_, top) = model.predict_quantified(x, ["mi", "sm"], seed=0)
    assert spread.dtype == np.float32 and (spread > 0).all()
    np.testing.assert_allclose(top, model.predict(x, verbose=0).astype(float).max(1), atol=0.02)
