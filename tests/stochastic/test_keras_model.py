"""The stochastic models are Keras models, and sampling leaves them as they were."""

import gc
import inspect
import pickle
import random
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import keras
import numpy as np
import pytest
from keras import layers

import uncertainty_suite as us
from uncertainty_suite.engine import Network

core = pytest.mark.core
on_tensorflow = pytest.mark.skipif(keras.backend.backend() != "tensorflow", reason="needs it")


@pytest.fixture
def classifier(new_classifier):
    return new_classifier()


def stack():
    return [layers.Dense(32, "relu"), layers.Dropout(0.2), layers.Dense(10, "softmax")]


def functional(kind):
    x = inputs = keras.Input((64,))
    for layer in stack():
        x = layer(x)
    return kind(inputs=inputs, outputs=x)


@keras.saving.register_keras_serializable("tests")
class Subclassed(keras.Model):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.stack = [layers.GaussianNoise(0.1), *stack()]

    def call(self, x):
        for layer in self.stack:
            x = layer(x)
        return x


@pytest.mark.parametrize(
    ("make", "theirs", "ours"),
    [
        (lambda kind: kind(stack()), keras.Sequential, "StochasticSequential"),
        (functional, keras.Model, "StochasticFunctional"),
    ],
)
def test_swapping_the_class_changes_nothing(make, theirs, ours, digits, tmp_path):
    def script(kind):
        keras.utils.set_random_seed(1)
        model = make(kind)
        model.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"])
        model.fit(digits.x_train[:400], digits.y_train[:400], 200, verbose=0)
        model.save(tmp_path / "model.keras")
        model = keras.saving.load_model(tmp_path / "model.keras")
        return model, model.evaluate(digits.x_test, digits.y_test, 600, verbose=0)

    (_, expected), (model, found) = script(theirs), script(getattr(us.models, ours))
    assert found == expected
    assert isinstance(model, theirs) and type(model).__name__ == ours
    assert model.predict_samples(digits.x_test[:2]).std(axis=1).min() > 0


@on_tensorflow
def test_export_after_sampling(classifier, rows, tmp_path):
    import tensorflow as tf

    x = rows(3, 6)
    classifier.predict_samples(x)
    classifier.export(tmp_path / "exported", verbose=False)
    loaded = tf.saved_model.load(tmp_path / "exported")
    np.testing.assert_allclose(loaded.serve(x), classifier.predict(x, verbose=0), atol=1e-6)


@core
@pytest.mark.parametrize(
    "make", [lambda: keras.Sequential(stack()), lambda: functional(keras.Model), Subclassed]
)
def test_from_keras_shares_the_weights_and_survives_saving(make, digits, tmp_path):
    x, y = digits.x_test[:32], digits.y_test[:32]
    plain = make()
    plain.compile("sgd", "sparse_categorical_crossentropy")
    plain(x)
    config = plain.to_json()
    noise = [layer for layer in plain.layers if isinstance(layer, layers.GaussianNoise)]
    model = us.models.stochastic_from_keras(plain, exclude=noise)
    before = model.predict_samples(x, 4, seed=0)
    assert plain.to_json() == config
    plain.fit(x, y, verbose=0)
    after = model.predict_samples(x, 4, seed=0)
    assert not np.allclose(before, after)
    assert model.evaluate(x, y, verbose=0) == pytest.approx(plain.evaluate(x, y, verbose=0))
    model.save(tmp_path / "model.keras")
    loaded = us.models.load_model(tmp_path / "model.keras")
    np.testing.assert_allclose(loaded.predict_samples(x, 4, seed=0), after, atol=1e-6)


@pytest.mark.parametrize("kind", ["StochasticSequential", "StochasticFunctional"])
def test_the_older_file_format(kind, digits, tmp_path):
    kind, x = getattr(us.models, kind), digits.x_test[:2]
    model = kind(stack()) if issubclass(kind, keras.Sequential) else functional(kind)
    expected = model.predict_samples(x, 4, seed=0)
    model.save(tmp_path / "model.h5")
    loaded = keras.saving.load_model(tmp_path / "model.h5")
    np.testing.assert_array_equal(loaded.predict_samples(x, 4, seed=0), expected)


def test_the_wrapper_keeps_to_the_inner_models_ways(digits, tmp_path):
    class Rescaled(Subclassed):
        def predict_step(self, data):
            return 100 * super().predict_step(data)

    plain, x = Rescaled(), digits.x_test[:2]
    expected = plain.predict(x, verbose=0)
    plain.save_weights(tmp_path / "plain.weights.h5")
    model = us.models.stochastic_from_keras(plain)
    model.set_weights([0 * weight for weight in model.get_weights()])
    model.load_weights(tmp_path / "plain.weights.h5")
    np.testing.assert_array_equal(model.predict(x, verbose=0), expected)
    np.testing.assert_allclose(model.predict_samples(x, 4).sum(axis=-1), 100, rtol=1e-5)


@core
def test_a_callback_can_sample_during_fit(classifier, rows):
    x, seen = rows(8, 6), []
    sample = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda batch, logs: seen.append(classifier.predict_samples(x, 2, seed=0))
    )
    classifier.compile("sgd", "sparse_categorical_crossentropy")
    classifier.fit(x, np.zeros(8), batch_size=4, callbacks=[sample], verbose=0)
    assert not np.array_equal(*seen)
    np.testing.assert_array_equal(seen[1], classifier.predict_samples(x, 2, seed=0))


def test_help_shows_the_real_arguments():
    def arguments(thing):
        return list(inspect.signature(thing).parameters)

    assert arguments(us.models.StochasticFunctional)[:3] == ["inputs", "outputs", "stochastic_mode"]
    assert "from_logits" in arguments(us.models.PackedEnsemble)
    for kind in ("StochasticSequential", "StochasticModel", "PackedEnsemble"):
        for name in ("fit", "evaluate", "predict", "compile", "load_weights"):
            ours, theirs = (getattr(each, name) for each in (getattr(us.models, kind), keras.Model))
            assert arguments(ours) == arguments(theirs) and "Args:" in ours.__doc__


def test_from_keras_needs_a_built_model():
    with pytest.raises(ValueError, match="Expected a built model"):
        us.models.stochastic_from_keras(keras.Sequential(stack()))


def test_keras_loads_our_class_in_a_fresh_process(classifier, run_python, tmp_path):
    classifier.save(tmp_path / "model.keras")
    printed = run_python("""
        import keras, numpy, uncertainty_suite
        model = keras.saving.load_model("model.keras")
        print(type(model).__name__, model.predict_samples(numpy.ones((1, 6))).std(1).min() > 0)
    """)
    assert printed == "StochasticSequential True\n"


@core
@pytest.mark.parametrize("name", ["sequential", "functional"])
def test_stored_files_give_the_same_samples(name):
    stored = Path(__file__).parent / "stored"
    model = us.models.load_model(stored / f"{name}.keras")
    assert list(model.sampled_layers()) == ["on"]
    expected = np.load(stored / "samples.npy")
    np.testing.assert_allclose(model.predict_samples(np.eye(4), 3, seed=0), expected, atol=1e-6)


def test_a_failed_save_keeps_the_old_file(classifier, tmp_path, monkeypatch):
    classifier.save(tmp_path / "model.keras")
    before = (tmp_path / "model.keras").read_bytes()
    monkeypatch.setattr(layers.Dropout, "get_config", lambda self: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        classifier.save(tmp_path / "model.keras")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [before]


def test_load_model_explains_bad_files(classifier, tmp_path):
    path = tmp_path / "model.keras"
    with pytest.raises(FileNotFoundError, match="nothing is there"):
        us.models.load_model(path)
    classifier.save(path)
    path.write_bytes(path.read_bytes()[:1000])
    with pytest.raises(ValueError, match="cut short"):
        us.models.load_model(path)


@core
def test_changes_to_the_model_are_seen(build):
    model, x = build((200,), layers.Dropout(0.1)), np.ones((5, 200))
    assert (model.predict_samples(x) == 0).mean() == pytest.approx(0.1, abs=0.02)
    model.layers[0].rate = 0.7
    assert (model.predict_samples(x) == 0).mean() == pytest.approx(0.7, abs=0.02)
    model.add(layers.Dense(2))
    model.predict_samples(x)
    model.set_weights([np.zeros((200, 2)), np.array([3, 4])])
    assert (model.predict_samples(x) == [3, 4]).all()
    model.add(layers.Dropout(0.5), prevent_use_for_sampling=True)
    model.pop()
    model.add(layers.Dropout(0.5))
    assert len(model.sampled_layers()) == 2


@core
def test_adapting_is_seen_and_training_compiles_nothing_again(build, rows):
    scale = layers.Normalization()
    model, x = build((6,), scale, layers.Dropout(0.3), layers.Dense(3, "softmax")), rows(9, 6) + 5
    model.predict_quantified(x, "sm")
    scale.adapt(x)
    expected = model.predict(x, verbose=0).max(axis=1)
    np.testing.assert_allclose(model.predict_quantified(x, "sm")[1], expected, atol=1e-5)
    key = Network.of(model).structure_key()
    model.compile("sgd", "sparse_categorical_crossentropy")
    model.fit(x, np.zeros(9), verbose=0)
    assert Network.of(model).structure_key() == key


@core
def test_predict_stays_deterministic_after_an_exception(classifier, rows):
    x = rows(4, 6)
    expected = classifier.predict(x, verbose=0)

    def failing():
        yield x
        raise OSError("disk gone")

    with pytest.raises(OSError, match="disk gone"):
        classifier.predict_quantified(failing(), "vr", batch_size=2)
    np.testing.assert_array_equal(classifier.predict(x, verbose=0), expected)


@core
def test_threads_sample_while_another_predicts(build, rows):
    model = build((5, 3), layers.LSTM(4, dropout=0.3), layers.BatchNormalization())
    x = rows(4, 5, 3)
    expected = model.predict(x, verbose=0)
    with ThreadPoolExecutor(3) as pool:
        drawn = [pool.submit(model.predict_samples, x, 4, seed=i % 3) for i in range(36)]
        for _ in range(6):
            np.testing.assert_array_equal(model.predict(x, verbose=0), expected)
    for i, future in enumerate(drawn):
        np.testing.assert_array_equal(future.result(), model.predict_samples(x, 4, seed=i % 3))


@core
def test_global_random_state_is_left_alone(classifier, rows):
    before = random.getstate(), pickle.dumps(np.random.get_state())  # noqa: NPY002
    us.models.StochasticMode()
    us.models.stochastic_from_keras(classifier).predict_quantified(rows(3, 6), "vr")
    assert (random.getstate(), pickle.dumps(np.random.get_state())) == before  # noqa: NPY002


@core
def test_a_sampled_model_can_be_copied_and_freed(build, rows):
    model, x = build((6,), layers.Dense(4), layers.Dropout(0.5)), rows(2, 6)
    expected = model.predict_samples(x, seed=0)
    np.testing.assert_array_equal(
        pickle.loads(pickle.dumps(model)).predict_samples(x, seed=0), expected
    )
    alive = weakref.ref(model)
    del model
    gc.collect()
    assert alive() is None


@on_tensorflow
def test_layers_that_xla_cannot_compile(build):
    import tensorflow as tf

    words = layers.TextVectorization(vocabulary=["good", "bad"], output_mode="multi_hot")
    text = us.models.StochasticSequential(
        [keras.Input((1,), dtype="string"), words, layers.Dense(9), layers.Dropout(0.5)]
    )
    assert text.predict_samples(np.array(["good film", "bad"])).std(axis=1).min() > 0
    gaps = text.predict_samples(np.array(["bad", None, np.nan], object), batch_size=2)
    assert np.isnan(gaps).all(axis=(1, 2)).tolist() == [False, True, True]
    host = layers.Lambda(
        lambda x: tf.ensure_shape(tf.numpy_function(np.exp, [x], x.dtype), x.shape), (9,)
    )
    samples = build((9,), host, layers.Dropout(0.5)).predict_samples(np.zeros((2, 9)))
    assert set(samples.ravel()) == {0, 2}


@on_tensorflow
def test_a_token_out_of_range_fails_as_in_predict(build):
    model = build((2,), layers.Embedding(5, 3), layers.Dropout(0.5))
    with pytest.raises(Exception, match=r"not in \[0, 5\)"):
        model.predict_samples(np.array([[1, 7]]))
