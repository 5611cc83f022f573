"""Members that are more than a graph: subclassed, with their own `compile` or own `predict`."""

import keras
import numpy as np
import pandas as pd
import pytest

from uncertainty_suite.core.conventions import VERSION_1
from uncertainty_suite.engine import Network
from uncertainty_suite.models import EnsembleError, LazyEnsemble, stochastic_from_keras

RNG = np.random.default_rng(0)
X, Y = RNG.normal(size=(24, 4)).astype("float32"), RNG.integers(3, size=24)


class Subclassed(keras.Model):
    """It has no `build`, so Keras makes its variables in a stateless scope."""

    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.dense = keras.layers.Dense(3)

    def call(self, inputs):
        return self.dense(inputs)


class Task(Subclassed):
    """Like a KerasHub task, it has its own `compile`, and calls that when it is made."""

    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.compile()

    def compile(self, rate=5e-5, loss="mse", **kwargs):
        super().compile(keras.optimizers.Adam(rate), loss, **kwargs)


class Weighted(Task):
    """Its `compile` keeps a setting that no file holds."""

    def compile(self, factor=1.0, **kwargs):
        super().compile(**kwargs)
        self.remember(factor)

    def remember(self, factor):
        self.factor = factor


class Restored(Weighted):
    def get_compile_config(self):
        return {"factor": self.factor}

    def compile_from_config(self, config):
        self.compile(**config)
        self.optimizer.build(self.trainable_variables)


def built(kind, **compiling):
    model = kind()
    model(X)
    if compiling:
        model.compile(**compiling)
    return model


def logits_task():
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    return built(Task, rate=0.02, loss=loss, metrics=["accuracy"])


def ensemble_of(create, folder, count=2):
    ensemble = LazyEnsemble(count, folder, default_num_processes=0, seed=0)
    ensemble.create(lambda i: (create(i), None))
    return ensemble


@pytest.mark.core
@pytest.mark.filterwarnings("error:.*cannot be loaded")
def test_subclassed_members_load_after_other_work_and_later_models_build(tmp_path):
    sampled = keras.Sequential([keras.Input((4,)), keras.layers.Dropout(0.5)])
    stochastic_from_keras(sampled).predict_quantified(X, "std", num_samples=2)
    models = [built(Subclassed) for _ in range(2)]
    expected = np.stack([model.predict(X, verbose=0) for model in models], axis=1)
    found = ensemble_of(models.__getitem__, tmp_path).predict_samples(X)
    np.testing.assert_allclose(found, expected, atol=1e-6)
    assert Subclassed()(keras.Input((4,))).shape == (None, 3)


@pytest.mark.core
@pytest.mark.filterwarnings("error:.*(compile|optimizer)")
def test_an_own_compile_trains_as_if_it_had_never_been_saved(tmp_path):
    model, arguments = logits_task(), {"batch_size": 8, "shuffle": False, "verbose": 0}
    ensemble = ensemble_of(lambda i: model, tmp_path, 1)
    expected = model.fit(X, Y, epochs=3, **arguments).history
    histories = [
        *ensemble.fit(X, Y, **arguments),
        *ensemble.modify(lambda i, member: (member, member.fit(X, Y, **arguments))),
        *ensemble.fit(X, Y, **arguments),
    ]
    for name in ("loss", "accuracy"):
        np.testing.assert_allclose([h.history[name][0] for h in histories], expected[name], 1e-5)
    [state] = ensemble.consume(lambda i, m: [v.numpy() for v in m.optimizer.variables])
    for found, variable in zip(state, model.optimizer.variables, strict=True):
        np.testing.assert_allclose(found, variable.numpy(), atol=1e-6)
    confidence = keras.ops.max(keras.ops.softmax(model(X)), axis=-1)  # the loss says: logits
    found = ensemble.predict_quantified(X, "softmax")[1]
    np.testing.assert_allclose(found, keras.ops.convert_to_numpy(confidence), atol=1e-5)


def test_an_own_compile_is_restored_inside_a_wrapper(tmp_path):
    ensemble = ensemble_of(lambda i: stochastic_from_keras(logits_task()), tmp_path, 1)
    rates = ensemble.consume(lambda i, model: float(model.inner.optimizer.learning_rate.numpy()))
    assert rates == [pytest.approx(0.02)]


def test_what_an_own_compile_keeps_is_never_replaced_by_its_defaults(tmp_path):
    def compile_and_fit(id_, model):
        model.compile(factor=3.0)
        model.fit(X, X[:, :3], verbose=0)
        return model, model.factor

    ensemble = ensemble_of(lambda i: built(Weighted, factor=3.0), tmp_path / "lost", 1)
    remedy = r"Weighted.compile sets factor.*get_compile_config"
    with pytest.raises(EnsembleError, match=remedy):
        ensemble.fit(X, X[:, :3])
    with pytest.raises(EnsembleError, match=remedy):
        ensemble.modify(lambda i, model: (model, model.fit(X, X[:, :3], verbose=0)))
    with pytest.warns(UserWarning, match=remedy):
        assert ensemble.consume(lambda i, model: model.compiled) == [False]
    assert ensemble.modify(compile_and_fit) == [3.0]

    ensemble = ensemble_of(lambda i: built(Restored, factor=3.0), tmp_path / "restored", 1)
    ensemble.fit(X, X[:, :3])
    assert ensemble.consume(lambda i, model: model.factor) == [3.0]


class Scaled(Subclassed):
    """Its `predict` ends with a step that does nothing while `factor` is 1."""

    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.factor = self.add_weight(shape=(), initializer="ones", trainable=False)

    def predict(self, x, **kwargs):
        return super().predict(x, **kwargs) * self.factor.numpy()


class Stepped(Subclassed):
    def predict_step(self, *args):  # JAX passes the state first
        data = keras.utils.unpack_x_y_sample_weight(args[-1])[0]
        return super().predict_step(*args[:-1], data / 255)


class Preprocessed(Subclassed):
    """Like a KerasHub task, it applies a preprocessor that is saved but is none of its layers."""

    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        vars(self)["preprocessor"] = keras.layers.Dense(4, name="preprocessor")
        self.preprocessor.build((None, 4))

    def preprocess_samples(self, x, y=None, sample_weight=None):
        return self.preprocessor(x)

    def predict(self, x, **kwargs):
        return super().predict(keras.ops.convert_to_numpy(self.preprocess_samples(x)), **kwargs)


def scaled(id_):
    model = built(Scaled)
    model.factor.assign(1.0 + id_)
    return model


def named_inputs(id_):
    inputs = {name: keras.Input((1,), name=name) for name in "ab"}
    return keras.Model(inputs, keras.layers.Dense(2)(inputs["a"] - 3 * inputs["b"]))


def text(id_):
    words = keras.layers.TextVectorization(vocabulary=[["a", "b"], ["b", "a"]][id_ % 2])
    layers = [keras.layers.Embedding(4, 2, mask_zero=True), keras.layers.GlobalAveragePooling1D()]
    return keras.Sequential([keras.Input((), dtype="string"), words, *layers])


COLUMNS = {"b": X[:, 0], "a": X[:, 1]}
SENTENCES = ["a a b", "b", "c a"]
CASES = {  # a member, the inputs, and the same as its own `predict` takes them
    "predict": (scaled, X, X),
    "predict_step": (lambda i: built(Stepped), X, X),
    "preprocessor": (lambda i: built(Preprocessed), X, X),
    "table": (named_inputs, pd.DataFrame(COLUMNS), COLUMNS),
    "strings": (text, SENTENCES, np.array(SENTENCES, object)),
}


@pytest.mark.parametrize(
    "case", [pytest.param(k, marks=[pytest.mark.core] * ("predict" in k)) for k in CASES]
)
def test_each_member_gives_what_its_own_predict_gives(tmp_path, case):
    if case == "strings" and keras.config.backend() != "tensorflow":
        pytest.skip("only TensorFlow models take text")
    create, x, as_keras_takes = CASES[case]
    models = [create(id_) for id_ in range(2)]
    expected = np.stack([model.predict(as_keras_takes, verbose=0) for model in models], axis=1)
    ensemble = LazyEnsemble(2, tmp_path, default_num_processes=0)
    ensemble.create(lambda i: (create(i), None))  # with equal names, so of one design
    ensemble.modify(lambda i, member: (copy_state(models[i], member), None))
    for _ in ("from the files", "from memory"):
        np.testing.assert_allclose(ensemble.predict_samples(x), expected, atol=1e-5)


def copy_state(source, target):
    target.set_weights(source.get_weights())
    if hasattr(source, "preprocessor"):
        target.preprocessor.set_weights(source.preprocessor.get_weights())
    return target


def test_a_stored_threshold_keeps_the_scores_of_calling_the_members(tmp_path):
    ensemble = ensemble_of(scaled, tmp_path)
    called = ensemble.consume(lambda i, model: keras.ops.convert_to_numpy(model(X)))
    found = ensemble.predict_samples(X, conventions=VERSION_1)
    np.testing.assert_allclose(found, np.stack(called, axis=1), atol=1e-6)


def test_what_any_member_takes_for_padding_is_not_scored(tmp_path):
    def tagger(id_):
        layers = [keras.layers.Embedding(5, 4, mask_zero=id_ > 0), keras.layers.Dense(3, "softmax")]
        return keras.Sequential([keras.Input((None,), dtype="int32"), *layers])

    ensemble, tokens = ensemble_of(tagger, tmp_path), np.array([[1, 2, 0], [3, 0, 0]])
    mean = np.mean(ensemble.consume(lambda i, model: model.predict(tokens, verbose=0)), axis=0)
    tags, scores = ensemble.predict_quantified(tokens, "mean_softmax")
    np.testing.assert_array_equal(tags, np.where(tokens, mean.argmax(axis=-1), -1))
    np.testing.assert_allclose(scores, np.where(tokens, mean.max(axis=-1), np.nan), atol=1e-6)


@pytest.mark.core
def test_members_with_equal_preprocessing_are_compiled_once(tmp_path, monkeypatch):
    def normalised(id_):
        model = keras.Sequential(
            [keras.Input((4,)), keras.layers.Normalization(), keras.layers.Dense(2)]
        )
        model.layers[0].adapt(3 * X + 1)
        return model

    ensemble, programs, compile_ = ensemble_of(normalised, tmp_path, 3), [], Network.compile
    monkeypatch.setattr(Network, "compile", lambda *args: programs.append(1) or compile_(*args))
    expected = np.stack(ensemble.consume(lambda i, model: model.predict(X, verbose=0)), axis=1)
    np.testing.assert_allclose(ensemble.predict_samples(X), expected, atol=1e-6)
    assert len(programs) == 1
