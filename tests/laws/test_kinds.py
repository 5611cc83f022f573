"""One contract for every kind of model, at every entry point.

The oracle is a kind's own `predict_samples`, which the other tests hold to Keras and to textbooks.
To cover another kind, add a line to `KINDS`. To cover another entry point, add a test.
"""

import pickle
from collections.abc import Callable
from dataclasses import dataclass

import keras
import numpy as np
import pytest
from keras import layers
from scipy.stats import norm

import uncertainty_suite as us
from uncertainty_suite.models import AugmentedModel, LastLayerLaplace, LazyEnsemble
from uncertainty_suite.models.stochastic import as_predictor

from .contract import close, with_lively_weights

ROWS, SAMPLES = 64, 4
X = np.random.default_rng(0).normal(size=(ROWS, 2, 3, 1)).astype("float32")
NEW = np.where(np.arange(ROWS)[:, None, None, None] == 1, np.nan, X[::-1])  # row 1 is unknown
KNOWN = np.arange(ROWS) != 1
CLASSES, VALUES = np.arange(ROWS) % 3, X[:, 0, 0] + 0.5 * X[::-1, 1, 1]
SHARED = {"num_samples": SAMPLES, "seed": 1, "shared_masks": True}


def network(head=None, seed=0, dropout=0.0):
    stack = [layers.Flatten(), layers.Dense(8, "tanh"), layers.Dropout(dropout)]
    model = keras.Sequential([keras.Input(X.shape[1:]), *stack, head or layers.Dense(3, "softmax")])
    return with_lively_weights(model, seed)


def regressor():
    model = network(layers.Dense(1))
    model.compile(loss="mse")
    return model


def lazy(folder, head=lambda: None):
    ensemble = LazyEnsemble(2, folder, default_num_processes=0)
    ensemble.create(lambda member: (network(head(), member), None))
    return ensemble


def snapshots(folder):
    model = network()
    model.compile(keras.optimizers.SGD(0.5), "sparse_categorical_crossentropy")
    model.fit(
        X, CLASSES, 16, verbose=0, shuffle=False, callbacks=[us.callbacks.Snapshots(folder, 2)]
    )
    return us.load(folder, default_num_processes=0)


@dataclass(frozen=True)
class Kind:
    """How to make a model of this kind in a folder, and what it is.

    Attributes:
        is_sampled: False for a plain model.
        is_regressor: Whether it predicts `VALUES`, and not `CLASSES`.
        exports: The suffixes of the runtimes to try it in, beyond those of tests/deploy.
        spreads: For a head that predicts them: from its raw samples to their means and deviations.
    """

    make: Callable
    is_sampled: bool = True
    is_regressor: bool = False
    exports: tuple = ()
    spreads: Callable | None = None


def gaussians(samples):
    return samples[..., :1], samples[..., 1:]


def quantiles(samples):
    return samples[..., 1:2], (samples[..., 2:] - samples[..., :1]) / (2 * norm.ppf(0.95))


KINDS = {
    "plain": Kind(lambda _: network(), is_sampled=False),
    "dropout": Kind(lambda _: us.models.stochastic_from_keras(network(dropout=0.3))),
    "packed": Kind(lambda _: with_lively_weights(us.models.pack(network(), 2, seed=0))),
    "lazy": Kind(lazy),
    "snapshots": Kind(snapshots),
    "laplace": Kind(lambda _: LastLayerLaplace(network()).fit(X), exports=(".onnx",)),
    "augmented": Kind(
        lambda _: AugmentedModel(network(), ["flip_left_right", "flip_up_down"]), exports=(".onnx",)
    ),
    "laplace regressor": Kind(
        lambda _: LastLayerLaplace(regressor()).fit(X, VALUES), is_regressor=True
    ),
    "augmented regressor": Kind(
        lambda _: AugmentedModel(regressor(), layers.RandomBrightness(0.1, (-9, 9))),
        is_regressor=True,
    ),
    "gaussian heads": Kind(
        lambda folder: lazy(folder, us.layers.GaussianHead), is_regressor=True, spreads=gaussians
    ),
    "quantile head with dropout": Kind(
        lambda _: us.models.stochastic_from_keras(network(us.layers.QuantileHead(), dropout=0.3)),
        is_regressor=True,
        spreads=quantiles,
    ),
}


class Subject:
    """A model of one kind, with what its samples say of `X` and `NEW`."""

    def __init__(self, kind, folder):
        self.kind, self.model = kind, kind.make(folder)
        self.predictor = as_predictor(self.model)
        self.y = VALUES if kind.is_regressor else CLASSES
        self.quantifier = "std" if kind.is_regressor else "mean_softmax"
        self.quantifier = self.quantifier if kind.is_sampled else "max_softmax"
        self.old, self.new = self.expect(X), self.expect(NEW[KNOWN])

    def expect(self, x):
        """The mean prediction, and the score of `quantifier` as an uncertainty."""
        if self.kind.is_sampled:
            samples = self.model.predict_samples(x, **SHARED).astype(float)
        else:
            samples = keras.ops.convert_to_numpy(self.model(x))[:, None].astype(float)
        if not self.kind.is_regressor:
            return samples.mean(axis=1), -samples.mean(axis=1).max(axis=1)
        means, stds = self.kind.spreads(samples) if self.kind.spreads else (samples, 0 * samples)
        return means.mean(axis=1), np.sqrt(means.var(axis=1) + np.square(stds).mean(axis=1))

    def check(self, predictions, scores):
        """Hold the results of `quantifier` for `NEW` to the samples."""
        mean, score = self.new
        close(predictions[KNOWN], mean if self.kind.is_regressor else mean.argmax(axis=1))
        close(scores[KNOWN], score, 1e-3)
        assert np.isnan(scores[1]).all()

    def quantify(self, model):
        predictor = as_predictor(model)
        return predictor.predict_quantified(NEW, self.quantifier, as_confidence=False, **SHARED)


@pytest.fixture(scope="module", params=KINDS)
def it(request, tmp_path_factory):
    return Subject(KINDS[request.param], tmp_path_factory.mktemp("kind") / "ensemble")


def test_every_quantifier_of_its_task_reads_the_samples(it):
    it.check(*it.quantify(it.model))
    chosen = [
        each
        for each in map(us.quantifiers.get, us.quantifiers.names())
        if type(each).__module__.startswith("uncertainty_suite")
        and (each.reads != "probabilities") == it.kind.is_regressor
        and (it.kind.is_sampled or not each.takes_samples)
    ]
    options = SHARED | {"num_samples": 19} if it.kind.is_regressor else SHARED  # for `interval`
    results = it.predictor.predict_quantified(X, chosen, **options)
    samples = it.model.predict_samples(X, **SHARED) if it.kind.is_sampled else None
    for each, (_, scores) in zip(chosen, results, strict=True):
        assert len(scores) == ROWS and np.isfinite(scores).all() and scores.std() > 0, each
        if each.takes_samples and not it.kind.is_regressor:
            close(scores, us.quantify(samples, each)[1], 1e-3)


def test_no_rows_give_no_results_and_a_wrong_shape_an_error(it):
    assert len(it.predictor.predict_quantified(X[:0], it.quantifier, **SHARED)[1]) == 0
    with pytest.raises(ValueError, match="shape"):
        it.predictor.predict_quantified(X[:, :, :2], it.quantifier, **SHARED)


def test_judge(it):
    found = us.metrics.judge(X, it.y, it.quantifier, model=it.model, num_samples=SAMPLES, seed=1)
    _, scores = it.predictor.predict_quantified(X, it.quantifier, SAMPLES, None, False, seed=1)
    close(found.evidence[it.quantifier].scores, scores)
    assert np.isfinite(found.table["nll"]).all()


def test_calibrators_learn_from_it_what_they_learn_from_its_outputs(it, tmp_path):
    options = {"model": it.model, "num_samples": SAMPLES, "seed": 1}
    if it.kind.is_regressor:
        fitted = us.calibration.ConformalRegressor(0.2, **options).fit(X, it.y)
        lower, upper = fitted.predict(X)
        assert 0.79 < np.mean((lower <= it.y) & (it.y <= upper)) < 0.83
        if it.kind.spreads is not quantiles:  # which are widened, and not scaled
            wanted = us.calibration.ConformalRegressor(0.2).fit(it.old, it.y).predict(it.new)
            close(np.array(fitted.predict(NEW))[:, KNOWN], wanted, 2e-3)
    else:
        fitted = us.calibration.ConformalClassifier(0.2, "thr", **options).fit(X, it.y)
        wanted = us.calibration.ConformalClassifier(0.2, "thr").fit(it.old[0], it.y)
        assert np.mean(fitted.predict(NEW)[KNOWN] == wanted.predict(it.new[0])) > 0.99  # ties
    fitted.save(tmp_path / "fitted.h5")
    loaded = us.load(tmp_path / "fitted.h5", it.model)
    np.testing.assert_array_equal(loaded.predict(NEW), fitted.predict(NEW))
    with pytest.raises(ValueError, match="another model"):
        us.load(tmp_path / "fitted.h5", network(seed=5))


def test_a_quantifier_monitor(it):
    monitor = us.monitors.QuantifierMonitor(it.model, it.quantifier, num_samples=SAMPLES, seed=1)
    scores = monitor.calibrate(X).get_scores(NEW)
    close(scores[KNOWN], it.new[1].ravel(), 1e-3)
    assert scores[1] == np.inf


def test_it_is_saved_loaded_and_pickled(it, tmp_path):
    if isinstance(it.model, LazyEnsemble):
        loaded = us.load(it.model.model_save_path, default_num_processes=0)
    elif isinstance(it.model, keras.Model):
        it.model.save(tmp_path / "model.keras")
        loaded = us.load(tmp_path / "model.keras")
    else:
        it.model.save(tmp_path / "kind.h5")
        loaded = us.load(tmp_path / "kind.h5", it.model.model)
        with pytest.raises(ValueError, match="another model"):
            us.load(tmp_path / "kind.h5", network(seed=5))
    it.check(*it.quantify(pickle.loads(pickle.dumps(loaded))))


def test_a_guard(it):
    options = {"num_samples": SAMPLES, "seed": 1, "by_class": False}
    guard = us.Guard(it.model, 0.2, 0.1, quantifier=it.quantifier, **options)
    verdict = guard.fit(X, it.y).calibrate(X, it.y).predict(NEW)
    wanted = it.new[1] if it.kind.is_sampled else -verdict.probabilities[KNOWN].max(axis=1)
    close(verdict.uncertainty[KNOWN].ravel(), wanted.ravel(), 1e-3)
    assert verdict.reason[1] == "invalid" and verdict.accepted.mean() > 0.7
    y = it.y[::-1]
    if it.kind.is_regressor:
        covered = (verdict.lower.ravel() <= y.ravel()) & (y.ravel() <= verdict.upper.ravel())
    else:
        covered = verdict.sets[np.arange(ROWS), y]
    assert covered.mean() > 0.65


def test_it_becomes_one_keras_model_that_is_exported(it, tmp_path):
    served = us.deploy.to_keras(it.model, it.quantifier, as_confidence=False, **SHARED)
    it.check(*map(keras.ops.convert_to_numpy, served(NEW)))
    for suffix in it.kind.exports:
        assert us.deploy.export(served, tmp_path / f"served{suffix}", example=X).is_file()
