"""The second law: no source of noise is passed over in silence, and sampling leaves no trace."""

import itertools
import random
import warnings

import keras
import numpy as np
import pytest
from keras import layers

import uncertainty_suite as us

from .contract import close, subject_of
from .zoo import OWN_DROPOUT, ZOO, DroppingCell, KerasDrop, TensorFlowDrop, only_on, stack

ONES = np.ones((2, 50), "float32")


def spread(model, x=ONES):
    """The standard deviation between samples, averaged over all units."""
    return np.sqrt(model.predict_samples(x, 128, seed=0).var(axis=1).mean())


def sampled(*parts, **choice):
    model = keras.Sequential([keras.Input((50,)), *parts])
    return us.models.stochastic_from_keras(model, **choice)


@pytest.mark.parametrize(
    "drop",
    [pytest.param(drop, id=name, marks=marks) for name, (drop, marks) in OWN_DROPOUT.items()],
)
def test_a_layer_that_drops_for_itself_is_sampled_and_follows_the_seed(drop):
    model, x = (
        sampled(layers.Dense(12, kernel_initializer="ones"), layers.Dropout(0.01), drop()),
        ONES / 50,
    )
    close(spread(model, x), np.sqrt(2 / 0.99 - 1), 0.02)
    assert len(model.sampled_layers()) == 2
    first, again, other = (model.predict_samples(x, 4, seed=seed) for seed in (1, 1, 2))
    np.testing.assert_array_equal(first, again)
    assert ((first == 0) != (other == 0)).mean() > 0.3


@only_on("tensorflow")
@pytest.mark.parametrize("include", [[], ["jitter"]])
@pytest.mark.filterwarnings("ignore:.*random")
def test_a_layer_that_always_draws_from_tensorflow_is_sampled(include):
    import tensorflow as tf

    class Jitter(keras.Layer):
        def call(self, x):
            return x + tf.random.normal(tf.shape(x), stddev=0.5)

    model = sampled(Jitter(name="jitter"), include=include)
    close(spread(model), 0.5, 0.02)
    assert list(model.sampled_layers()) == ["jitter"]


@only_on("tensorflow")
@pytest.mark.parametrize(
    "order", itertools.permutations(["max_softmax", "var_ratio", "predict"]), ids=" ".join
)
def test_a_tf_function_remembers_no_earlier_request(order):
    it, model = subject_of(ZOO["tf_function"]), ZOO["tf_function"].build()
    ours, plain = map(us.models.stochastic_from_keras, (model, ZOO["subclassed"].build()))
    for request in order:
        if request == "predict":
            close(model.predict(it.x, verbose=0), it.probs)
        else:
            found, expected = (
                each.predict_quantified(it.x, request, seed=0)[1] for each in (ours, plain)
            )
            close(found, expected)
            assert found.mean() > 0.1


@pytest.mark.core
@only_on("tensorflow", "torch")
def test_dropout_in_a_cell_has_a_mask_for_each_step():
    parts = [layers.RNN(DroppingCell(), return_sequences=True), layers.GlobalAveragePooling1D()]
    model = us.models.StochasticSequential([keras.Input((20, 6)), *parts])
    close(spread(model, np.ones((8, 20, 6), "float32")), 1 / np.sqrt(20), 0.01)


@pytest.mark.core
def test_what_is_left_out_is_listed_with_the_reason():
    it = subject_of(ZOO["frozen_backbone"])
    assert list(it.stochastic.sampled_layers()) == ["on"]
    ((path, reason),) = it.stochastic.skipped_layers().items()
    assert path == "backbone/never_on" and "training=False" in reason

    included = us.models.stochastic_from_keras(it.model, include=["never_on"], exclude=["on"])
    assert list(included.sampled_layers()) == ["backbone/never_on"]
    assert "exclude" in included.skipped_layers()["on"]
    assert spread(included, it.new) > 0.05


def test_augmentation_is_listed_as_left_out():
    skipped = subject_of(ZOO["vit"]).stochastic.skipped_layers()
    assert len(skipped) == 2 and all("augment" in reason for reason in skipped.values())


class OffByDefault(KerasDrop):
    use_for_sampling = False


def test_a_clone_keeps_the_choice_of_layers():
    parts = [layers.Dropout(0.005), OffByDefault(name="wanted"), layers.Dropout(0.9, name="not")]
    model = sampled(*parts, include=["wanted"], exclude=["not"])
    clone = keras.models.clone_model(model)
    close([spread(model), spread(clone)], [1, 1], 0.02)


@pytest.mark.core
def test_a_predict_that_is_random_gives_a_warning():
    x = keras.Input((6,))
    hidden = layers.Dropout(0.5)(layers.Dense(32)(x), training=True)
    model, rows = keras.Model(x, layers.Dense(3, "softmax")(hidden)), ONES[:, :6]
    if np.array_equal(model.predict(rows, verbose=0), model.predict(rows, verbose=0)):
        pytest.skip("this Keras ignores the flag in predict")
    with pytest.warns(UserWarning, match="random"):
        us.models.stochastic_from_keras(model).predict_quantified(rows, "max_softmax")


def test_an_ordinary_model_gives_no_warning():
    model, rows = stack(layers.Dropout(0.5)), ONES[:, :6]
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        us.models.stochastic_from_keras(model).predict_quantified(rows, ["max_softmax", "mi"])


@pytest.mark.core
def test_sampling_leaves_the_global_generators_alone():
    def next_draws(work):
        it = subject_of(ZOO["stochastic_depth"])
        keras.utils.set_random_seed(7)
        work(it)
        return [np.random.get_state()[2], *keras.ops.convert_to_numpy(keras.random.normal((3,)))]  # noqa: NPY002

    after_sampling = next_draws(lambda it: it.stochastic.predict_samples(it.new, 4))
    assert after_sampling == next_draws(lambda it: None)


class NumPyNoise(keras.Layer):
    def call(self, x, training=False):
        return x + np.random.normal(size=4).astype("float32") if training else x  # noqa: NPY002


class PythonCoin(keras.Layer):
    def call(self, x, training=False):
        return x * (3.0 if training and random.random() < 0.5 else 1.0)


@pytest.mark.core
@pytest.mark.parametrize("noise", [NumPyNoise, PythonCoin])
def test_noise_from_numpy_or_python_is_not_frozen_by_compiling(noise):
    model = us.models.StochasticSequential([keras.Input((4,)), layers.Dropout(0.01), noise()])
    x, before = np.ones((1, 4)), (random.getstate(), np.random.get_state()[1:3])  # noqa: NPY002
    samples = model.predict_samples(x, 100, seed=0)
    assert samples.std(axis=1).mean() == pytest.approx(1, abs=0.15)
    np.testing.assert_array_equal(model.predict_samples(x, 4, seed=0), samples[:, :4])
    np.testing.assert_equal((random.getstate(), np.random.get_state()[1:3]), before)  # noqa: NPY002
    with pytest.raises(ValueError, match="no graph can hold"):
        us.deploy.to_keras(model, "std")


@only_on("tensorflow")
def test_tensorflows_own_noise_is_sampled_with_run_eagerly():
    model = us.models.StochasticSequential([keras.Input((40,)), TensorFlowDrop()])
    model.compile("sgd", "mse", run_eagerly=True)
    samples = model.predict_samples(np.ones((1, 40)), 32, seed=0)
    assert samples.std(axis=1).mean() == pytest.approx(1, abs=0.1)


@pytest.mark.core
@pytest.mark.parametrize("is_subclassed", [False, True])
def test_a_shared_layer_is_sampled_only_in_the_calls_that_training_has_on(is_subclassed):
    encoder = keras.Sequential([keras.Input((40,)), layers.Dropout(0.5)])

    class Distils(keras.Model):
        def call(self, x, training=False):
            return 10 * self.encoder(x, training=False) + self.encoder(x, training=training)

    if is_subclassed:
        model = Distils()
        model.encoder = encoder
        model(np.ones((1, 40)))
    else:
        x = keras.Input((40,))
        model = keras.Model(x, 10 * encoder(x, training=False) + encoder(x))
    samples = us.models.stochastic_from_keras(model).predict_samples(np.ones((1, 40)), 16)
    assert set(np.unique(samples)) == {10, 12}
