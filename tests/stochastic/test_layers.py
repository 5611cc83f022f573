"""Which layers are sampled, wherever they are, and which stay in inference mode."""

import keras
import numpy as np
import pytest
from keras import layers, ops

import uncertainty_suite as us


class Block(keras.Layer):
    def __init__(self, rate):
        super().__init__()
        self.parts = {"dense": layers.Dense(4), "more": [(layers.Dropout(rate),)]}

    def build(self, shape):
        self.parts["dense"].build(shape)

    def call(self, x):
        return self.parts["more"][0][0](self.parts["dense"](x))


class AlwaysOnDropout(layers.Dropout):
    def call(self, inputs):
        return super().call(inputs, training=True)


class DropConnect(keras.Layer):
    """Its noise is on the weights, so a whole batch shares it."""

    def __init__(self, rate):
        super().__init__()
        self.dropout = layers.Dropout(rate)

    def build(self, shape):
        self.kernel = self.add_weight((shape[-1], 16))

    def call(self, x):
        return ops.matmul(x, self.dropout(ops.convert_to_tensor(self.kernel)))


class Shift(keras.Layer):
    """Adds one random number to a whole batch."""

    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.seeds = keras.random.SeedGenerator(1)

    def call(self, x, training=False):
        return x + keras.random.normal((), seed=self.seeds) if training else x


def attend(layer):
    return lambda x: layer(x, x)


def nest(*stack):
    return keras.Sequential([keras.Sequential(list(stack))])


PLACES = {
    "two models deep": lambda p: nest(layers.Dense(8), layers.Dropout(p)),
    "held in containers": Block,
    "on weights": DropConnect,
    "TimeDistributed": lambda p: layers.TimeDistributed(nest(layers.Dropout(p), layers.Dense(3))),
    "LSTM": lambda p: layers.LSTM(4, dropout=p),
    "GRU, recurrent": lambda p: layers.GRU(8, recurrent_dropout=p),
    "Bidirectional": lambda p: layers.Bidirectional(layers.SimpleRNN(4, dropout=p)),
    "stacked cells": lambda p: layers.RNN([layers.GRUCell(8), layers.LSTMCell(4, dropout=p)]),
    "ConvLSTM": lambda p: nest(layers.Reshape((5, 4, 2)), layers.ConvLSTM1D(2, 2, dropout=p)),
    "MultiHeadAttention": lambda p: attend(layers.MultiHeadAttention(2, 4, dropout=p)),
    "GroupQueryAttention": lambda p: attend(layers.GroupQueryAttention(4, 2, 1, dropout=p)),
    "Attention": lambda p: lambda x: layers.Attention(dropout=p)([x, x]),
    "AdditiveAttention": lambda p: lambda x: layers.AdditiveAttention(dropout=p)([x, x]),
}


def followed_by_inference_layers(place):
    inputs = keras.Input((5, 8))
    x = layers.BatchNormalization()(layers.Flatten()(place(inputs)))
    x = layers.RandomFlip("vertical")(layers.Reshape((-1, 1, 1))(x))
    return us.models.StochasticFunctional(inputs, x)


@pytest.mark.core
@pytest.mark.parametrize("place", PLACES)
def test_the_only_dropout_is_found(place, rows):
    model, x = followed_by_inference_layers(PLACES[place](0.4)), rows(3, 5, 8)
    state = [variable.numpy().copy() for variable in model.variables]
    samples = model.predict_samples(x, 6, seed=0)
    assert all(len(np.unique(row.reshape(6, -1), axis=0)) > 3 for row in samples)
    np.testing.assert_array_equal(model.predict_samples(x, 6, seed=0), samples)
    assert not np.array_equal(model.predict_samples(x, 6, seed=1), samples)
    for variable, before in zip(model.variables, state, strict=True):
        np.testing.assert_array_equal(variable.numpy(), before)


@pytest.mark.core
@pytest.mark.parametrize("place", ["two models deep", "LSTM", "MultiHeadAttention", "Attention"])
def test_all_else_stays_in_inference_mode(place, rows):
    model, x = followed_by_inference_layers(PLACES[place](1e-7)), rows(3, 5, 8) + 3
    expected = np.stack([model.predict(x, verbose=0)] * 4, axis=1)
    np.testing.assert_allclose(model.predict_samples(x, 4, seed=0), expected, atol=2e-3)


@pytest.mark.core
def test_moving_statistics_survive_shifted_data_and_a_baked_in_flag(rows):
    inputs, norm = keras.Input((6,)), layers.BatchNormalization()
    x = layers.Dropout(1e-7)(layers.Dense(4)(inputs), training=True)
    model = us.models.StochasticFunctional(inputs, layers.Dropout(1e-7)(norm(x)))
    shifted = rows(20, 6) + 10
    samples = model.predict_samples(shifted, 4, seed=0)
    np.testing.assert_array_equal(norm.moving_mean.numpy(), 0)
    np.testing.assert_array_equal(norm.moving_variance.numpy(), 1)
    expected = shifted @ model.get_weights()[0] / np.sqrt(1 + norm.epsilon)
    np.testing.assert_allclose(samples[:, 0], expected, rtol=2e-3, atol=1e-2)


@pytest.mark.core
def test_a_dropout_subclass_is_sampled(build):
    samples = build((50,), AlwaysOnDropout(0.5)).predict_samples(np.ones((4, 50)), 8, 2, seed=0)
    assert len(np.unique(samples.reshape(32, 50), axis=0)) == 32


@pytest.mark.parametrize("stack", [[], [layers.Dropout(0.0)], [layers.BatchNormalization()]])
def test_nothing_random_is_an_error(build, rows, stack):
    model = build((6,), *stack, layers.Dense(3, "softmax"))
    for quantifier in ("entropy", "std", ["pcs", "var_ratio"]):
        with pytest.raises(ValueError, match=r"Nothing in this model is random.*'softmax_entropy'"):
            model.predict_quantified(rows(4, 6), quantifier)
    assert model.predict_quantified(rows(4, 6), "pcs")[1].shape == (4,)


class Gate(keras.Model):
    def __init__(self, inner, auxiliary=False):
        super().__init__()
        self.inner, self.norm, self.auxiliary = (
            inner,
            layers.BatchNormalization(epsilon=0),
            auxiliary,
        )

    def call(self, x, training=False):
        x = self.norm(x, training=training)
        if not training:
            return x
        return (x, self.inner(x)) if self.auxiliary else self.inner(x, training=training)


@pytest.mark.core
def test_dropout_behind_if_training_is_reached(build):
    gates = Gate(Gate(layers.Dropout(0.5)))
    gates(np.ones((1, 20)), training=True)
    gates.set_weights([np.ones(20) * (i % 4 in (0, 3)) for i in range(8)])
    model = build((20,), gates, layers.GaussianNoise(1e-4))
    assert set(model.predict_samples(np.ones((2, 20))).round(2).ravel()) == {0, 2}


@pytest.mark.core
def test_dropout_that_only_feeds_a_training_head_is_an_error(rows):
    model = Gate(layers.Dropout(0.5, name="skipped"), auxiliary=True)
    model(rows(2, 6))
    with pytest.raises(ValueError, match="never calls skipped"):
        us.models.stochastic_from_keras(model).predict_samples(rows(2, 6))


def test_an_output_that_no_noise_reaches_is_not_certain(rows):
    inputs, x = keras.Input((6,)), rows(3, 6)
    noisy = layers.Softmax(name="noisy")(layers.Dropout(0.5)(inputs))
    model = us.models.StochasticFunctional(inputs, [noisy, layers.Softmax(name="fixed")(inputs)])
    for wanted in ("vr", {1: "mi"}):
        with pytest.raises(ValueError, match=r"\['random', 'fixed'\]"):
            model.predict_quantified(x, wanted)
    results = model.predict_quantified(x, {"noisy": "mi", "fixed": "pcs"})
    assert results["noisy"][1].min() > 0 and results["fixed"][1].shape == (3,)


@pytest.mark.core
@pytest.mark.skipif(keras.backend.backend() != "tensorflow", reason="draws with TensorFlow")
def test_a_layer_that_is_always_random_is_not_shared(build):
    import tensorflow as tf

    for draw in (tf.random.normal, keras.random.normal):
        latent = layers.Lambda(lambda x, draw=draw: x + draw(tf.shape(x)), (2,))
        model = build((2,), latent, layers.GaussianNoise(1e-3))
        assert model.predict_quantified(np.ones((3, 2)), "std", 100)[1] == pytest.approx(1, abs=0.3)


@pytest.mark.core
def test_prevent_use_for_sampling_holds_when_nested_and_saved(build, tmp_path):
    inner = us.models.StochasticSequential([keras.Input((40,))], "inner")
    inner.add(layers.Dropout(0.5, name="off"), prevent_use_for_sampling=True)
    inner.add(layers.GaussianNoise(0.01, name="on"))
    build((40,), inner).save(tmp_path / "model.keras")
    model = keras.saving.load_model(tmp_path / "model.keras")
    assert list(model.sampled_layers()) == ["inner/on"]
    assert 0 < np.abs(model.predict_samples(np.ones((2, 40))) - 1).max() < 0.1
    assert (ops.convert_to_numpy(model(np.ones((2, 40)), training=True)) < 0.5).any()


@pytest.mark.core
def test_a_mode_samples_only_its_layers(tmp_path):
    mode, inputs = us.models.StochasticMode(), keras.Input((40,))
    outputs = {
        "bernoulli": us.layers.BernoulliDropout(0.5, stochastic_mode=mode)(inputs),
        "dropout": us.layers.GaussianDropout(0.5, stochastic_mode=mode)(inputs),
        "noise": us.layers.GaussianNoise(0.5, stochastic_mode=mode)(inputs),
        "other": us.layers.BernoulliDropout(0.5, stochastic_mode=us.models.StochasticMode())(
            inputs
        ),
        "plain": layers.Dropout(0.5)(inputs),
    }
    us.models.StochasticFunctional(inputs, outputs, mode, "named").save(tmp_path / "model.keras")
    model = us.models.load_model(tmp_path / "model.keras")
    samples = model.predict_samples(np.ones((2, 40)))
    assert model.name == "named"
    assert {key for key in samples if samples[key].std()} == {"bernoulli", "dropout", "noise"}


@pytest.mark.core
def test_a_custom_layer_is_sampled_with_or_without_opting_in(rows):
    class SampledShift(Shift):
        use_for_sampling = True

    by_class = us.models.StochasticSequential([keras.Input((2,)), SampledShift()])
    plain = keras.Sequential([keras.Input((2,)), Shift(name="shift")])
    included = us.models.stochastic_from_keras(plain, include=["shift"])
    for model in (by_class, included, us.models.stochastic_from_keras(plain)):
        samples = model.predict_samples(np.zeros((3, 2)), 100, seed=0)
        assert samples.std(axis=1) == pytest.approx(1, abs=0.2)


def test_choosing_layers_is_checked(rows):
    plain = keras.Sequential([keras.Input((6,)), layers.Dense(2, name="d"), layers.Dropout(0.5)])
    assert not us.models.stochastic_from_keras(plain, exclude=plain.layers[1]).sampled_layers()
    with pytest.raises(ValueError, match="one of these paths: d, dropout"):
        us.models.stochastic_from_keras(plain, exclude=["typo"])
    with pytest.raises(ValueError, match="draws no random numbers"):
        us.models.stochastic_from_keras(plain, include=["d"]).predict_samples(rows(1, 6))


def test_a_stateful_layer_is_refused(rows):
    stack = [keras.Input((5, 8), 2), layers.LSTM(2, dropout=0.5, stateful=True)]
    with pytest.raises(ValueError, match="stateful=False"):
        us.models.StochasticSequential(stack).predict_samples(rows(2, 5, 8))
