"""A model that is not sampled gives what its `predict` gives, from any input."""

import copy
import gc
import weakref

import keras
import numpy as np
import pytest
from keras import layers, ops

import uncertainty_suite as us
from uncertainty_suite.calibration import ConformalClassifier
from uncertainty_suite.calibration.reader import Reader

X = np.random.default_rng(0).normal(size=(300, 3)).astype("float32")


class Batches(keras.utils.PyDataset):
    def __init__(self, x, size=20):
        super().__init__()
        self.x, self.size = x, size

    def __len__(self):
        return len(self.x) // self.size

    def __getitem__(self, index):
        return (self.x[index * self.size :][: self.size],)


def tf_data(x):
    return pytest.importorskip("tensorflow").data.Dataset.from_tensor_slices(x)


FORMS = {
    "array": lambda x: x,
    "dict": lambda x: {"x": x},
    "py_dataset": Batches,
    "generator": lambda x: ((part,) for part in np.array_split(x, 7)),
    "tf_data": lambda x: tf_data(x).batch(32),
    "unbatched": tf_data,
}


def linear(*first, kind=keras.Sequential):
    model = kind([keras.Input((3,), name="x"), *first, layers.Dense(3, "softmax")])
    model.set_weights([np.eye(3), np.zeros(3)])
    return model


def by_hand(x):
    return np.exp(x) / np.exp(x).sum(axis=1, keepdims=True)


def outputs(model, x):
    return Reader(x, model).outputs()


class OwnStep(keras.Sequential):
    def predict_step(self, *args):
        *state, (x,) = args
        return super().predict_step(*state, (2 * x,))


class OwnPredict(keras.Sequential):
    def predict(self, x, **options):
        return super().predict(2 * x, **options)


@pytest.fixture(scope="module", params=["built_in", "custom"])
def swallows_nan(request):
    if request.param == "built_in":
        return linear(layers.Discretization([0.0]))
    return linear(layers.Lambda(lambda x: ops.where(x >= 0, 1.0, 0.0)))


@pytest.fixture(scope="module", params=[OwnStep, OwnPredict])
def doubles_its_inputs(request):
    return linear(kind=request.param)


@pytest.mark.core
@pytest.mark.parametrize("form", FORMS)
def test_any_input_gives_the_outputs_and_a_nan_in_it_is_noticed(swallows_nan, form):
    model = swallows_nan
    np.testing.assert_allclose(outputs(model, FORMS[form](X)), by_hand(1.0 * (X >= 0)), atol=1e-6)
    conformal = ConformalClassifier(model=model).fit(X, X.argmax(axis=1))
    holed = X.copy()
    holed[280, 1] = np.nan
    with pytest.raises(ValueError, match="1 of 300 rows do, starting with row 280"):
        ConformalClassifier(model=model).fit(FORMS[form](holed), X.argmax(axis=1))
    expected = conformal.predict(X) | (np.arange(300) == 280)[:, None]
    np.testing.assert_array_equal(conformal.predict(FORMS[form](holed)), expected)


@pytest.mark.core
@pytest.mark.parametrize("form", ["array", "py_dataset", "generator"])
def test_a_model_predicts_in_its_own_way(doubles_its_inputs, form):
    found = outputs(doubles_its_inputs, FORMS[form](X))
    np.testing.assert_allclose(found, by_hand(2 * X), atol=1e-6)


def test_an_object_needs_only_predict():
    class Formula:
        def predict(self, x, batch_size, verbose):
            return by_hand(x)

    y = X.argmax(axis=1)
    expected = ConformalClassifier(method="thr").fit(by_hand(X), y).predict(by_hand(X))
    for data in ((X, y), (zip(np.split(X, 10), np.split(y, 10), strict=True),)):
        conformal = ConformalClassifier(method="thr", model=Formula()).fit(*data)
        np.testing.assert_array_equal(conformal.predict(X), expected)


def test_a_stateful_model_keeps_the_batches_of_its_data_set():
    stack = [layers.SimpleRNN(4, stateful=True), layers.Dense(3, "softmax")]
    model, x = keras.Sequential([keras.Input((3, 1), 20), *stack]), X[..., None]
    expected = model.predict(Batches(x), verbose=0)
    stack[0].reset_state()
    data = zip(np.split(x, 15), np.split(X.argmax(axis=1), 15), strict=True)
    judged = us.metrics.judge(data, None, "max_softmax", model=model)
    np.testing.assert_allclose(judged.evidence["max_softmax"].scores, -expected.max(1), atol=1e-6)


def test_a_layer_that_is_random_in_predict_draws_anew_for_each_call():
    class AlwaysDropping(layers.Dropout):
        def call(self, x):
            return super().call(x, training=True)

    x = keras.Input((3,))
    forced = keras.Model(x, layers.Softmax()(layers.Dropout(0.5, seed=0)(x, training=True)))
    for model in (linear(AlwaysDropping(0.5, seed=0)), forced):
        is_random = len({model.predict_on_batch(X).tobytes() for _ in range(2)}) > 1
        assert (len({outputs(model, X[:1]).tobytes() for _ in range(10)}) > 2) == is_random


def test_a_layer_that_needs_the_batch_size_of_its_data_set_gets_it():
    fixed = layers.Lambda(lambda x: ops.reshape(x, (20, 3)), output_shape=(3,))
    np.testing.assert_allclose(outputs(linear(fixed), Batches(X)), by_hand(X), atol=1e-6)


@pytest.mark.core
def test_new_weights_and_settings_are_seen():
    model = linear(layers.Rescaling(1.0))
    outputs(model, X)
    model.layers[0].scale = 3.0
    model.set_weights([-np.eye(3), np.zeros(3)])
    np.testing.assert_allclose(outputs(model, X), by_hand(-3 * X), atol=1e-6)


def test_a_calibrator_can_be_copied_and_does_not_outlive_its_use(request):
    gc.disable()  # so all that the test makes stays in generation 0, which is quick to search
    request.addfinalizer(gc.enable)
    conformal = ConformalClassifier(method="thr", model=linear()).fit(X, X.argmax(axis=1))
    np.testing.assert_array_equal(copy.deepcopy(conformal).predict(X), conformal.predict(X))
    model = weakref.ref(conformal.model)
    del conformal
    gc.collect(0)
    assert model() is None


def test_no_rows_are_refused():
    for empty in (X[:0], iter([])):
        with pytest.raises(ValueError, match="at least one row"):
            outputs(linear(), empty)


@pytest.mark.core
def test_randomised_sets_are_those_of_the_outputs_of_predict():
    model = keras.Sequential([keras.Input((3,)), layers.Dense(64), layers.Dense(10, "softmax")])
    x, labels = X[:256], np.arange(256) % 10
    probs = model.predict(x, batch_size=256, verbose=0)
    for method in ("aps", "raps"):
        expected = ConformalClassifier(0.3, method).fit(probs, labels).predict(probs)
        found = ConformalClassifier(0.3, method, model=model).fit(x, labels).predict(x)
        assert (found != expected).any(axis=1).sum() <= 1  # rounding tips one row in thousands


def test_ragged_inputs_go_to_predict():
    tf = pytest.importorskip("tensorflow")

    class Mean(keras.Layer):
        def call(self, x):
            return tf.nn.softmax(tf.reduce_mean(x, axis=1))

        def compute_output_spec(self, x):
            return keras.KerasTensor((None, 3))

    inputs = keras.Input((None, 3), ragged=True)
    model, x = keras.Model(inputs, Mean()(inputs)), tf.RaggedTensor.from_row_lengths(X[:5], [2, 3])
    expected = by_hand(np.stack([X[:2].mean(axis=0), X[2:5].mean(axis=0)]))
    for form in (x, tf_data(x).batch(2)):
        np.testing.assert_allclose(outputs(model, form), expected, atol=1e-6)
    with pytest.raises(TypeError, match=r"ragged tensor. Pad it"):
        ConformalClassifier(model=model).fit(tf_data((x, [0, 1])).batch(2))
