"""Work that no random layer feeds is done once, and that never changes a result."""

import keras
import numpy as np
import pytest
from keras import layers, ops

import uncertainty_suite as us
from uncertainty_suite.engine import sizes

pytestmark = pytest.mark.core


class Doubling(keras.Layer):
    """Adds how many rows it was given to the last column, so that a test can see it."""

    def call(self, x):
        rows = ops.cast(ops.shape(x)[0], x.dtype)
        return ops.concatenate([2 * x[:, :-1], 0 * x[:, -1:] + rows], axis=1)


class Subclassed(keras.Model):
    def __init__(self):
        super().__init__()
        self.before, self.dropout = Doubling(), layers.Dropout(1e-7)

    def call(self, x):
        return self.dropout(self.before(x))


def side_branch():
    inputs = keras.Input((3,))
    return keras.Model(inputs, 0 * layers.Dropout(0.5)(inputs) + Doubling()(ops.copy(inputs)))


@pytest.mark.parametrize(
    "make",
    [
        lambda: keras.Sequential([Doubling(), layers.Dropout(1e-7)]),
        lambda: keras.Sequential([keras.Sequential([Doubling(), layers.Dropout(1e-7)])]),
        side_branch,
        Subclassed,
    ],
)
def test_shared_layers_see_each_input_once(make, rows):
    model, x = make(), rows(8, 3)
    model(x)
    samples = us.models.stochastic_from_keras(model).predict_samples(x, 5, batch_size=8, seed=0)
    np.testing.assert_allclose(samples[..., -1], 8, rtol=1e-5)
    np.testing.assert_allclose(samples[..., :2], np.stack([2 * x[:, :2]] * 5, 1), rtol=1e-5)


def test_samples_equal_a_hand_written_pass_with_the_same_masks(rows):
    inputs = keras.Input((6,))
    first, last = layers.Dense(6, "tanh"), layers.Dense(2)
    hidden = first(inputs)
    dropped = layers.Dropout(0.5)(hidden)
    model = us.models.StochasticFunctional(inputs, [last(dropped + hidden + inputs), dropped])
    x = rows(7, 6)
    samples, after_dropout = model.predict_samples(x, 9, seed=0)
    (w1, b1), (w2, b2) = first.get_weights(), last.get_weights()
    h = np.tanh(x @ w1 + b1)[:, None]
    expected = (2 * h * (after_dropout != 0) + h + x[:, None]) @ w2 + b2
    np.testing.assert_allclose(samples, expected, atol=1e-5)


def test_a_tensor_without_a_batch_axis_is_not_repeated(rows):
    class Positions(keras.Layer):
        def call(self, x):
            return ops.cast(ops.arange(x.shape[1]), x.dtype)

    inputs = keras.Input((4,))
    model = us.models.StochasticFunctional(
        inputs, layers.Dropout(1e-7)(inputs) + Positions()(inputs)
    )
    x = rows(4, 4)  # as many rows as positions
    samples = model.predict_samples(x, 3, seed=0)
    np.testing.assert_allclose(samples, np.stack([x + np.arange(4)] * 3, 1), atol=1e-5)


def test_padding_masks_reach_the_sampled_layers():
    stack = [layers.Embedding(9, 4, mask_zero=True), layers.Dropout(1e-7), layers.GRU(3)]
    model = us.models.StochasticSequential([keras.Input((4,), dtype="int32"), *stack])
    x = np.array([[3, 5, 0, 0], [1, 2, 4, 8], [7, 0, 0, 0]])
    expected = np.stack([model.predict(x, verbose=0)] * 2, 1)
    np.testing.assert_allclose(model.predict_samples(x, 2, seed=0), expected, atol=1e-4)


def test_samples_that_take_several_passes_are_the_same(classifier, rows, monkeypatch):
    x = rows(4, 6)
    expected = classifier.predict_quantified(x, ["std", "pcs"], 7, 4, seed=0)
    monkeypatch.setattr(sizes, "element_budget", lambda: 16 * 3)
    found = classifier.predict_quantified(x, ["std", "pcs"], 7, 4, seed=0)
    np.testing.assert_allclose(found[0], expected[0], atol=1e-6)
    np.testing.assert_allclose(found[1], expected[1], atol=1e-6)


class Counting(keras.Layer):
    calls = 0

    def call(self, x):
        Counting.calls += 1
        return x


@pytest.mark.skipif(keras.backend.backend() == "torch", reason="PyTorch does not compile")
def test_many_small_calls_do_not_compile_again(build, rows):
    model = build((6,), layers.Dropout(0.5), Counting(), layers.Dense(3, "softmax"))
    model.predict_quantified(rows(2, 6), "var_ratio", 4)  # which checks the model
    Counting.calls = 0
    for call in range(100):
        model.predict_quantified(rows(1 + call % 50, 6), "var_ratio", 4, seed=call)
    assert Counting.calls <= 8


@pytest.mark.skipif(keras.backend.backend() != "tensorflow", reason="JAX compiles each shape")
def test_sequences_of_varying_length_do_not_compile_again(build, rows):
    model = build((None, 3), layers.Dropout(0.5), Counting(), layers.GlobalMaxPooling1D())
    first = model.predict_samples(rows(1, 20, 3), 4, seed=0)
    Counting.calls = 0
    for length in range(1, 120):
        assert model.predict_samples(rows(1, length, 3), 4).std() > 0
    assert Counting.calls <= 16
    np.testing.assert_array_equal(model.predict_samples(rows(1, 20, 3), 4, seed=0), first)


@pytest.mark.skipif(keras.backend.backend() != "tensorflow", reason="Only it has such tensors.")
def test_a_tensor_of_unknown_rank_may_pass_between_layers(rows):
    import tensorflow as tf

    class InNumPy(keras.Layer):
        def call(self, x):
            return tf.numpy_function(np.tanh, [x], "float32")

    class Reshaped(keras.Layer):
        def __init__(self):
            super().__init__()
            self.inner = InNumPy()

        def call(self, x):
            return tf.reshape(self.inner(x), (-1, 3))

        def compute_output_shape(self, shape):
            return shape

    x = rows(5, 3)
    model = us.models.StochasticSequential([keras.Input((3,)), Reshaped(), layers.Dropout(1e-7)])
    np.testing.assert_allclose(model.predict_samples(x, 2, seed=0)[:, 1], np.tanh(x), rtol=1e-5)


def test_a_model_with_code_of_its_own_is_sampled_after_its_weights_have_changed():
    class Twice(keras.Layer):
        def call(self, x):
            return 2 * x

    model = keras.Sequential([keras.Input((2,)), layers.Dense(2), Twice(), layers.Dropout(1e-7)])
    x = np.eye(2, dtype="float32")
    us.metrics.judge(x, [0, 1], "max_softmax", model=model, from_logits=True)  # as a callback does
    model.set_weights([3 * x, np.ones(2)])
    samples = us.models.stochastic_from_keras(model).predict_samples(x, 2)
    np.testing.assert_allclose(samples[:, 1], 6 * x + 2, rtol=1e-5)
