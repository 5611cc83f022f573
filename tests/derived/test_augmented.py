"""`AugmentedModel` against the model's own outputs for views that are made by hand."""

import keras
import numpy as np
import pytest
from keras import layers, ops
from scipy.special import softmax
from sklearn.base import clone

import uncertainty_suite as us
from uncertainty_suite.models import AugmentedModel, Request

from ..laws.contract import close, with_lively_weights

X = np.random.default_rng(0).random((8, 6, 7, 2), dtype="float32")


def network(*stack, shape=X.shape[1:]):
    return with_lively_weights(keras.Sequential([keras.Input(shape), *stack]))


def outputs(model, x):
    return ops.convert_to_numpy(model(np.ascontiguousarray(x)))


@pytest.fixture(scope="module")
def classifier():
    model = network(layers.Flatten(), layers.Dropout(0.5), layers.Dense(3))
    model.compile(loss=keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    return model


@pytest.fixture(scope="module")
def segmenter():
    """Each pixel's output depends on that pixel alone, so all views must agree once undone."""
    return network(layers.Dense(3, "softmax"))


def darken(x):
    x *= 0.5
    return x


def test_fixed_views_give_a_sample_each_after_the_unchanged_input(classifier):
    x = X.copy()
    augmented = AugmentedModel(classifier, [lambda x: x + 0, darken, "flip_left_right"])
    wanted = np.stack([outputs(classifier, each) for each in (X, X / 2, X[:, :, ::-1])], axis=1)
    close(augmented.predict_samples(x, batch_size=3), wanted)
    mean = softmax(wanted, axis=-1).mean(axis=1)
    close(augmented.predict(x), mean)
    close(augmented.predict_quantified(x, "max_softmax")[1], mean.max(axis=1))
    assert np.array_equal(x, X)


def test_it_has_the_habits_of_scikit_learn(classifier):
    augmented = AugmentedModel(classifier, ["flip_left_right"])
    copy = clone(augmented)
    assert copy.get_params() == augmented.get_params() and copy.model is classifier
    copy.set_params(augmentation=["flip_up_down"])
    close(copy.predict_samples(X)[:, 1], outputs(classifier, X[:, ::-1]))
    assert repr(augmented).endswith("augmentation=['flip_left_right'])")


@pytest.mark.parametrize("shape", [pytest.param((6, 7, 2), marks=pytest.mark.core), (6, 7)])
def test_a_layer_draws_as_in_training_for_each_row_and_sample(shape):
    model = network(layers.Flatten(), layers.Dense(3), shape=shape)
    x, layer = X if len(shape) == 3 else X[..., 0], layers.RandomFlip("horizontal", seed=0)
    state = ops.convert_to_numpy(layer.generator.state)
    samples = AugmentedModel(model, layer).predict_samples(x, 65, seed=0)
    plain, flipped = (
        np.isclose(samples, outputs(model, each)[:, None], atol=1e-4).all(axis=-1)
        for each in (x, x[:, :, ::-1])
    )
    assert plain[:, 0].all() and (plain ^ flipped).all()
    assert abs(flipped[:, 1:].mean() - 0.5) < 0.08
    assert len(np.unique(flipped, axis=0)) == len(x)
    assert np.array_equal(ops.convert_to_numpy(layer.generator.state), state)


IS_JAX = keras.backend.backend() == "jax"


class Jitter(keras.Layer):
    def call(self, x, training=False):
        return x + keras.random.normal(ops.shape(x)) if training else x


class NumPyJitter(keras.Layer):
    def call(self, x, training=False):
        return x + np.random.normal() if training else x  # noqa: NPY002


@pytest.mark.core
@pytest.mark.parametrize(
    "make",
    [
        lambda: keras.Sequential([layers.ZeroPadding2D(1), layers.RandomCrop(6, 7)]),
        lambda: layers.Pipeline([layers.RandomRotation(0.2), layers.GaussianNoise(0.1)]),
        pytest.param(
            Jitter, marks=pytest.mark.skipif(IS_JAX, reason="JAX traces only seeded draws")
        ),
        NumPyJitter,
    ],
)
def test_with_shared_masks_a_rows_views_depend_on_that_row_alone(classifier, make):
    augmented = AugmentedModel(classifier, make())
    samples = augmented.predict_samples(X, 4, seed=1, shared_masks=True)
    close(augmented.predict_samples(X[4:], 4, seed=1, shared_masks=True), samples[4:])
    close(samples[:, 0], outputs(classifier, X))
    assert samples[:, 1:].std(axis=1).min() > 1e-3


def test_flips_and_given_inverses_are_undone_on_maps(segmenter):
    views = [
        "flip_up_down",
        lambda x: ops.flip(ops.flip(x, 1), 2),
        (lambda x: ops.roll(x, 2, 1), lambda y: ops.roll(y, -2, 1)),
        lambda x: x[:, :, ::-1, ::-1] / 2,
    ]
    augmented = AugmentedModel(segmenter, views)
    wanted = np.stack([outputs(segmenter, x) for x in [X] * 4 + [X[..., ::-1] / 2]], axis=1)
    close(augmented.predict_samples(X), wanted)
    trace = augmented.tracer(X[:1], Request(point=False, samples=True))
    close(trace(ops.convert_to_tensor(X), [0, 0])[0], wanted)
    assert augmented.predict_quantified(X, "mi")[1].shape == X.shape[:3]


def test_a_layer_that_moves_nothing_may_augment_maps(segmenter):
    augmented = AugmentedModel(segmenter, layers.RandomBrightness(0.2, (0, 1)))
    assert augmented.predict_samples(X, 4).std(axis=1).mean() > 1e-3


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: [lambda x: np.roll(x, 1, axis=2)], "moves the positions"),
        (lambda: layers.RandomFlip(), "moves the positions"),
        (lambda: layers.MixUp(), "mixes the rows"),
        (lambda: layers.Rescaling(2), "rescales its input"),
        (lambda: layers.Identity(), "not random"),
        (lambda: [lambda x: x], "No view changes"),
        (lambda: [], "at least one view"),
        (lambda: [lambda x: x + np.random.default_rng().random()], "is random"),
        (lambda: [layers.RandomFlip()], "keras.Sequential"),
        (lambda: [lambda x: x[:, 1:]], "rows of shape"),
        (lambda: [np.flip], "Axis 0 holds the rows"),
        (lambda: ["flip"], "flip_left_right"),
        (lambda: np.flip, "in a list"),
    ],
)
def test_views_that_would_mislead_are_refused(segmenter, make, message):
    with pytest.raises((ValueError, TypeError), match=message):
        AugmentedModel(segmenter, make()).predict(X)


def test_functions_are_passed_to_load_again_and_other_views_are_noticed(classifier, tmp_path):
    def rolled(steps):
        return [lambda x: np.roll(x, steps, axis=1)]

    augmented, path = AugmentedModel(classifier, rolled(1)), tmp_path / "views.h5"
    augmented.save(path)
    close(us.load(path, classifier, augmentation=rolled(1)).predict(X), augmented.predict(X))
    with pytest.raises(TypeError, match="augmentation=views"):
        us.load(path, classifier)
    with pytest.raises(ValueError, match="steps was 1, and is 2"):
        us.load(path, classifier, augmentation=rolled(2))
    us.calibration.TemperatureScaler(model=augmented).fit(X, np.arange(8) % 3).save(path)
    for other in (classifier, AugmentedModel(classifier, rolled(2))):
        with pytest.raises(ValueError, match="another model"):
            us.load(path, other)
    with pytest.raises(ValueError, match=r"keras\.ops"):
        augmented.tracer(X[:1], Request(point=False, samples=True))


def test_a_layer_is_saved_whole_and_known_before_it_is_built(classifier, tmp_path):
    def noisy(stddev):
        return AugmentedModel(classifier, keras.Sequential([layers.GaussianNoise(stddev)]))

    augmented, path = noisy(0.1), tmp_path / "views.h5"
    samples = augmented.predict_samples(X, 3, seed=0)
    augmented.save(path)
    close(us.load(path, classifier).predict_samples(X, 3, seed=0), samples)
    scaler = us.calibration.TemperatureScaler(model=augmented, num_samples=3)
    scaler.fit(X, np.arange(8) % 3).save(path)
    assert us.load(path, noisy(0.1)).temperature_ == scaler.temperature_
    with pytest.raises(ValueError, match="stddev was 0"):
        us.load(path, noisy(0.2))


@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (lambda: [layers.Conv2D(1, 1, activation="sigmoid"), layers.Flatten()], (6, 7, 2)),
        (lambda: [layers.Conv2D(2, 1, 2), layers.Flatten(), layers.ReLU()], (6, 7, 2)),
        (lambda: [layers.Flatten(), layers.Dense(42, "sigmoid")], (6, 7, 2)),
        (lambda: [layers.Reshape((42, 1)), layers.Dense(2)], (6, 7)),
    ],
)
def test_flips_of_a_flattened_map_are_refused(make, shape):
    model, x = network(*make(), shape=shape), X if len(shape) == 3 else X[..., 0]
    with pytest.raises(ValueError, match="not flattened"):
        AugmentedModel(model, [lambda x: x[:, :, ::-1]]).predict(x)
    close(AugmentedModel(model, [lambda x: x / 2]).predict_samples(x)[:, 1], outputs(model, x / 2))


def test_as_many_classes_as_pixels_are_no_map():
    model = network(layers.Conv2D(42, (6, 7), activation="softmax"), layers.Flatten())
    samples = AugmentedModel(model, ["flip_left_right"]).predict_samples(X)
    close(samples[:, 1], outputs(model, X[:, :, ::-1]))
