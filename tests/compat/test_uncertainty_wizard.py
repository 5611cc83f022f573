"""Scripts in uncertainty-wizard's style run, and get the library's own results."""

import importlib
import pickle
import warnings

import keras
import numpy as np
import pytest
from scipy.stats import entropy
from uncertainty_suite.compat.uncertainty_wizard.quantifiers.one_shot_classifiers import DeepGini
from uncertainty_suite.compat.uncertainty_wizard.quantifiers.quantifier import (
    ConfidenceQuantifier,
)

import uncertainty_suite as us
from uncertainty_suite.compat import uncertainty_wizard as uwiz
from uncertainty_suite.compat.uncertainty_wizard.models import ensemble_utils
from uncertainty_suite.compat.uncertainty_wizard.models.ensemble_utils import ManagerAsContext
from uncertainty_suite.compat.uncertainty_wizard.models.stochastic_utils import layers
from uncertainty_suite.compat.uncertainty_wizard.models.stochastic_utils.broadcaster import (
    DefaultBroadcaster,
)
from uncertainty_suite.core.registry import Registry
from uncertainty_suite.models.ensemble.workers import slots_for
from uncertainty_suite.quantifiers import base

if keras.config.backend() != "tensorflow":
    pytest.skip("these scripts are written with tf.keras", allow_module_level=True)
tf = importlib.import_module("tensorflow")

RNG = np.random.default_rng(0)
X, Y = RNG.normal(size=(12, 4)).astype("float32"), np.eye(3)[RNG.integers(3, size=12)]
SAMPLES = RNG.dirichlet([1, 1, 1], size=(5, 7))
# All arguments of their `LazyEnsemble.fit`. One epoch has no validation at a frequency of 2.
IN_THEIR_ORDER = X, Y, 12, 1, 0, None, 0.0, (X, Y), True, None, None, 0, None, None, 2, False, 0


class Everything(uwiz.quantifiers.Quantifier):
    @classmethod
    def aliases(cls):
        return ["custom::everything"]

    @classmethod
    def takes_samples(cls):
        return True

    @classmethod
    def is_confidence(cls):
        return False

    @classmethod
    def problem_type(cls):
        return uwiz.ProblemType.CLASSIFICATION

    @classmethod
    def calculate(cls, nn_outputs):
        return None, nn_outputs


@pytest.fixture
def registry(monkeypatch):
    known = {name: base._REGISTRY.get(name) for name in base._REGISTRY}
    monkeypatch.setattr(base, "_REGISTRY", Registry("quantifier", known))
    return uwiz.quantifiers.QuantifierRegistry()


@pytest.fixture(scope="module")
def sequential():
    model = uwiz.models.StochasticSequential()
    with warnings.catch_warnings(action="ignore"):  # Keras 3 prefers an Input layer
        model.add(tf.keras.layers.Dense(8, activation="relu", input_shape=(4,)))
    model.add(tf.keras.layers.Dropout(0.3))
    model.add(tf.keras.layers.GaussianNoise(0.1), prevent_use_for_sampling=True)
    model.add(tf.keras.layers.Dense(3, activation="softmax"))
    loss = tf.keras.losses.categorical_crossentropy
    model.compile(tf.keras.optimizers.Adadelta(), loss, ["accuracy"], expect_deterministic=False)
    assert "accuracy" in model.fit(X, Y, verbose=0).history
    return model


def test_a_sequential_model_takes_their_arguments_in_their_order(sequential):
    assert sequential.inner is sequential and isinstance(sequential, uwiz.models.Stochastic)
    both = ["softmax", uwiz.quantifiers.PredictiveEntropy()]
    found = sequential.predict_quantified(X, both, 5, 64, 0, None, True, None, True, seed=0)
    samples = sequential.predict_samples(X, 5, seed=0)
    np.testing.assert_allclose(found["PE"][1], -entropy(samples.mean(1), base=2, axis=1), 1e-5)
    np.testing.assert_allclose(found["MaxSoftmax"][1], np.max(sequential.inner(X), axis=1), 1e-5)
    rows = tf.data.Dataset.from_tensor_slices(X)
    assert sequential.predict_quantified(rows, "vr", num_samples=5)[1].shape == (12,)
    assert us.metrics.judge(X, Y, "pcs", model=sequential).table["nll"].item() > 0


@pytest.mark.parametrize("name", ["folder", "file.keras"])
@pytest.mark.filterwarnings("error:.*(compile|Skipping)")
def test_a_saved_model_opens_with_both_loaders(sequential, tmp_path, name):
    for _ in range(2):  # the second replaces the first
        sequential.save(str(tmp_path / name))
    assert not [*tmp_path.rglob(".partial*")]
    loaded = uwiz.models.load_model(str(tmp_path / name))
    assert type(loaded) is uwiz.models.StochasticSequential
    assert (len(loaded.sampled_layers()), int(loaded.optimizer.iterations)) == (1, 1)
    np.testing.assert_array_equal(loaded.inner(X), sequential(X))
    assert type(us.load(tmp_path / name)) is us.models.StochasticSequential


def test_a_pickled_model_keeps_their_methods(sequential):
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(sequential)).inner(X), sequential(X))


def test_a_functional_model_samples_the_layers_of_its_mode(tmp_path):
    mode = uwiz.models.stochastic.StochasticMode()
    inputs = hidden = tf.keras.layers.Input((4,))
    for layer in (
        uwiz.models.stochastic.layers.UwizBernoulliDropout(0.3, mode, (None, 1), name="a"),
        layers.UwizGaussianDropout(0.2, stochastic_mode=mode, name="b"),
        layers.UwizGaussianNoise.from_keras_layer(keras.layers.GaussianNoise(1, name="c"), mode),
        tf.keras.layers.Dropout(0.5),
    ):
        hidden = layer(hidden)
    model = uwiz.models.StochasticFunctional(inputs, hidden, mode)
    model.save(tmp_path / "model.keras")
    copies = uwiz.models.load_model(tmp_path / "model.keras"), keras.models.clone_model(model)
    for each in (model, *copies):
        assert (type(each), list(each.sampled_layers())) == (type(model), ["a", "b", "c"])
    assert copies[0].inner.layers[1].noise_shape == (None, 1)


def test_converting_needs_noise_unless_determinism_is_expected(tmp_path):
    plain = tf.keras.Sequential([tf.keras.Input((4,)), tf.keras.layers.Dense(3, "softmax")])
    with pytest.raises(ValueError, match="expect_determinism=True"):
        uwiz.models.stochastic_from_keras(plain)
    with pytest.raises(ValueError, match="input_tensors"):
        uwiz.models.stochastic_from_keras(plain, tf.keras.Input((4,)))
    model = uwiz.models.stochastic_from_keras(
        model=plain, expect_determinism=True, temp_weights_path=tmp_path / "weights"
    )
    np.testing.assert_allclose(model.predict_quantified(X, "sm")[1], np.max(plain(X), 1), 1e-5)
    assert model.inner is model and not list(tmp_path.iterdir())
    noisy = tf.keras.Sequential([tf.keras.Input((4,)), tf.keras.layers.Dropout(0.5), plain])
    assert len(uwiz.models.stochastic_from_keras(noisy).sampled_layers()) == 1


def test_a_broadcaster_draws_the_samples(sequential):
    class Equal(DefaultBroadcaster):
        def broadcast_inputs(self, x, **kwargs):
            return super().broadcast_inputs(0 * x + X[0])

    broadcaster = Equal(batch_size=64, verbose=0, steps=None, sample_size=50)
    (_, samples), (_, top) = sequential.predict_quantified(
        X[:2], [Everything(), "sm"], broadcaster=broadcaster
    )
    assert samples.shape == (2, 50, 3) and samples.std(axis=1).min() > 0
    np.testing.assert_allclose(*samples.mean(axis=1), atol=0.1)
    np.testing.assert_allclose(top, np.max(sequential(X[:2]), axis=1), 1e-5)

    rows, default = tf.data.Dataset.from_tensor_slices(X[:2]), DefaultBroadcaster(64, 0, None, 50)
    found = sequential.predict_quantified(rows, iter([Everything(), "sm"]), broadcaster=default)
    assert found[0].scores.shape == (2, 50, 3)
    np.testing.assert_allclose(found[1].scores, top, 1e-5)


def test_quantifiers_answer_on_their_classes(registry):
    names = uwiz.quantifiers
    mean, point = SAMPLES.mean(axis=1), SAMPLES[:, 0]
    votes = np.eye(3)[SAMPLES.argmax(axis=2)].mean(axis=1)
    total, noise = entropy(mean, base=2, axis=1), entropy(SAMPLES, base=2, axis=2).mean(axis=1)
    for kind, scores in {
        names.MaxSoftmax: point.max(axis=1),
        names.PredictionConfidenceScore: np.diff(np.sort(point))[:, -1],
        names.SoftmaxEntropy: entropy(point, base=2, axis=1),
        DeepGini: 1 - (point**2).sum(axis=1),
        names.VariationRatio: 1 - votes.max(axis=1),
        names.PredictiveEntropy: total,
        names.MutualInformation: total - noise,
        names.MeanSoftmax: mean.max(axis=1),
        names.StandardDeviation: SAMPLES.std(axis=1),
    }.items():
        outputs = SAMPLES if kind.takes_samples() else point
        np.testing.assert_allclose(kind.calculate(outputs)[1], scores, atol=1e-9)
        doubt = us.quantify(outputs, kind(), as_confidence=False)[1]
        np.testing.assert_allclose(kind.cast_conf_or_unc(False, scores), doubt, atol=1e-9)
        assert kind.is_confidence() is issubclass(kind, ConfidenceQuantifier)
        assert {type(registry.find(alias.upper())) for alias in kind.aliases()} == {kind}
        is_regression = kind.problem_type() is uwiz.ProblemType.REGRESSION
        assert is_regression == (kind is names.StandardDeviation)


def test_custom_quantifiers_work_as_objects_and_by_name(sequential, registry):
    class Doubled(uwiz.quantifiers.MaxSoftmax):
        @classmethod
        def calculate(cls, nn_outputs):
            predictions, scores = super().calculate(nn_outputs)
            return predictions, list(2 * scores)

    registry.register(custom := Everything())
    assert registry.find("Custom::Everything") is custom
    for taken in (Everything(), Doubled()):
        with pytest.raises(ValueError, match="registered already"):
            registry.register(taken)
    (nothing, samples), (_, doubled) = sequential.predict_quantified(
        X, quantifier=["custom::everything", Doubled()], num_samples=5, seed=0
    )
    assert nothing is None
    np.testing.assert_allclose(samples, sequential.predict_samples(X, 5, seed=0), atol=1e-6)
    np.testing.assert_allclose(doubled, 2 * np.max(sequential(X), axis=1), 1e-5)
    logits = 9 * SAMPLES
    np.testing.assert_array_equal(us.quantify(logits, Everything, from_logits=True)[1], logits)
    table = us.metrics.judge(SAMPLES[:, 0], [0, 1, 2, 0, 1], ["sm", Doubled]).table
    np.testing.assert_allclose(*table.to_numpy())


def create(model_id):
    model = tf.keras.Sequential([tf.keras.Input((4,)), tf.keras.layers.Dense(3, "softmax")])
    model.compile("sgd", "categorical_crossentropy")
    return model, model_id


def test_an_ensemble_takes_their_arguments_and_deletes_nothing(tmp_path):
    events = []

    class Noting(ensemble_utils.CpuOnlyContextManager):
        before_start = classmethod(lambda cls: events.append("start"))
        after_end = classmethod(lambda cls: events.append("end"))

        def __enter__(self):
            events.append(self.model_id)
            return super().__enter__()

    ensemble = uwiz.models.LazyEnsemble(2, str(tmp_path), default_num_processes=0)
    assert ensemble.create(create, None, Noting) == [0, 1]
    assert events == ["start", 0, 1, "end"]
    assert uwiz.models.LazyEnsemble(2, tmp_path, False, True, 0).consume(lambda i, m: i) == [0, 1]
    assert [list(each) for each in ensemble.fit(*IN_THEIR_ORDER)] == [["loss"]] * 2
    assert ensemble.modify(lambda i, model: (model, i), 0, None, [1]) == [1]
    assert ensemble.run_model_free(str, 0, ensemble_utils.NoneContextManager, 3) == ["0", "1", "2"]

    loaded = uwiz.models.load_model(tmp_path)
    members = [keras.saving.load_model(loaded.save_config.filepath(i))(X) for i in range(2)]
    for found in (
        loaded.predict_quantified(X, "ensembling", 128, 0, None, False, 0, Noting, iter([0, 1])),
        loaded.quantify_predictions("ensembling", lambda i, model: model(X), False, 0),
    ):
        np.testing.assert_allclose(found[1], -np.mean(members, axis=0).max(axis=1), 1e-5)


def test_device_allocators_become_the_librarys_contexts(tmp_path, monkeypatch):
    class Two(ensemble_utils.DeviceAllocatorContextManager):
        file_path = classmethod(lambda cls: "unused.txt")
        virtual_devices_per_gpu = classmethod(lambda cls: {0: 1, 1: 2})
        gpu_memory_limit = classmethod(lambda cls: 1500)

    class AndCpu(ensemble_utils.DeviceAllocatorContextManagerV2):
        virtual_devices_per_gpu = classmethod(lambda cls: {1: 1})
        run_on_cpu = classmethod(lambda cls: True)

    class Saving(ensemble_utils.EnsembleContextManager):
        def save_single_model(self, model_id, model, save_config):
            model.save(save_config.filepath(model_id))

    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    assert repr(ManagerAsContext(Two).devices) == "Gpus({0: 1, 1: 2}, memory_limit_mb=1500)"
    context = ManagerAsContext(AndCpu)
    masks = [context.environment(n)["CUDA_VISIBLE_DEVICES"] for n in range(context.num_processes)]
    assert masks == ["1", "-1"]
    with pytest.raises(ValueError, match="room for 3"):
        uwiz.models.LazyEnsemble(2, tmp_path, default_num_processes=4).create(create, context=Two)
    with pytest.raises(TypeError, match="defines save_single_model"):
        uwiz.models.LazyEnsemble(2, tmp_path).create(create, context=Saving)


def test_a_context_manager_travels_to_a_worker():
    class Marking(ensemble_utils.CpuOnlyContextManager):
        def __enter__(self):
            return self.model_id

    [slot] = slots_for(ManagerAsContext(Marking), 1)
    assert dict(slot.environment)["CUDA_VISIBLE_DEVICES"] == "-1"
    with pickle.loads(slot.context).around(7) as entered:
        assert entered == 7


def test_their_own_files_are_explained(tmp_path):
    (tmp_path / "0").mkdir()
    (tmp_path / "0" / "saved_model.pb").touch()
    for path in (tmp_path, tmp_path / "0"):
        with pytest.raises(ValueError, match="SavedModel of Keras 2"):
            uwiz.models.load_model(path)


def test_their_module_paths_lead_to_the_same_classes():
    module = importlib.import_module(f"{uwiz.__name__}.quantifiers.variation_ratio")
    assert module.VariationRatio is uwiz.quantifiers.variation_ratio.VariationRatio
    assert uwiz.quantifiers.quantifier.ProblemType is uwiz.ProblemType


def test_the_rest_of_compat_needs_no_keras(run_python):
    code = "import sys, uncertainty_suite.compat.names; print('keras' in sys.modules)"
    assert run_python(code).strip() == "False"
