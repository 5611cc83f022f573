"""What every entry point owes every model. Keras's own `predict` and training mode are the oracles.

1. With the noise off, we compute what `predict` computes.
2. With the noise on, we have the noise that training had, less augmentation and with
   BatchNormalization frozen.
3. For monitors and calibrators, a row's result depends on that row alone.

To cover another kind of model, add a `Specimen`. To cover another entry point, add a `@check`.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, lru_cache

import keras
import numpy as np
import pytest
from scipy.special import softmax
from scipy.stats import entropy

import uncertainty_suite as us

ROWS, SAMPLES = 48, 1024
OLD, NEW = np.arange(40), np.arange(40, ROWS)
CHECKS = {}


@dataclass(frozen=True, eq=False)
class Specimen:
    """A model, and what a reader of its code knows about it.

    Attributes:
        make: Returns the model, built.
        inputs: `inputs(rng, count)` gives rows as `predict` takes them.
        outputs: "probs", "logits", "sigmoid" (one unit), "pixels" (probabilities) or "values".
        noise: "layers" if it comes from Keras's layers, "own" if some layer draws for itself
            (and so cannot keep the third law), or None.
        twin: Returns a model with the same weights whose training mode has just the wanted noise,
            if that of the model itself has more, or takes other inputs than `predict`.
        then: What is done to the model once it has its weights.
        without: Checks that cannot apply.
    """

    make: Callable
    inputs: Callable
    outputs: str = "probs"
    noise: str | None = "layers"
    twin: Callable | None = None
    then: Callable = lambda model: None
    without: tuple = ()
    marks: tuple = ()

    def build(self, seed=0, make=None):
        keras.utils.set_random_seed(seed)
        model = with_lively_weights((make or self.make)(), seed)
        self.then(model)
        return model


def with_lively_weights(model, seed=0):
    """Fresh networks often give every row the same outputs, on which any two methods agree."""
    rng = np.random.default_rng(seed)
    for weight in model.weights:
        shape = tuple(weight.shape)
        if "float" not in weight.dtype or weight.name in ("mean", "variance"):  # as adapted
            continue
        if "variance" in weight.name or weight.name in ("gamma", "scale"):
            weight.assign(rng.uniform(0.7, 1.3, shape))
        elif len(shape) < 2:
            weight.assign(rng.normal(0, 0.2, shape))
        else:
            inputs = 1 if "embedding" in weight.name else np.prod(shape[:-1])
            weight.assign(rng.normal(0, 1.2 / np.sqrt(inputs), shape))
    return model


class Subject:
    """A specimen with its data, and with what Keras makes of them."""

    def __init__(self, specimen):
        self.specimen, self.model = specimen, specimen.build()
        self.x = specimen.inputs(np.random.default_rng(0), ROWS)
        self.old, self.new = take(self.x, OLD), take(self.x, NEW)
        self.outputs = self.model.predict(self.x, batch_size=ROWS, verbose=0)
        assert self.outputs.std(axis=0).max() > 0.005, "the specimen ignores its inputs"
        self.probs = as_probs(self.outputs, specimen.outputs)

    @cached_property
    def stochastic(self):
        return us.models.stochastic_from_keras(self.model)

    @cached_property
    def labels(self):
        """Targets of the old rows, on which the model is mostly right."""
        if self.specimen.outputs == "values":
            return self.outputs[OLD] + np.random.default_rng(1).normal(size=self.outputs[OLD].shape)
        classes = self.probs[OLD].argmax(axis=-1)
        return np.where(OLD % 4, classes, OLD // 4 % self.probs.shape[-1])

    def in_training(self, rows):
        """`(rows, SAMPLES, ...)`: the outputs in Keras's own training mode."""
        twin = self.specimen.build(make=self.specimen.twin)
        for layer in twin._flatten_layers():
            if isinstance(layer, keras.layers.BatchNormalization):
                layer.trainable = False
        x = take(self.x, rows.repeat(SAMPLES))
        x = twin.preprocess_samples(x) if hasattr(twin, "preprocess_samples") else x
        outputs = keras.ops.convert_to_numpy(twin(as_tensors(x), training=True))
        return outputs.reshape(len(rows), SAMPLES, *outputs.shape[1:])


class Outputs(us.quantifiers.Quantifier):
    """Hands back what a point quantifier is given."""

    names, reads, takes_samples = ("raw_outputs",), "values", False

    def calculate(self, values):
        return values, values


def take(x, rows):
    return keras.tree.map_structure(lambda leaf: leaf[rows], x)


def as_tensors(x):
    return keras.tree.map_structure(keras.ops.convert_to_tensor, x)


def as_probs(outputs, kind):
    if kind == "sigmoid":
        return np.concatenate([1 - outputs, outputs], axis=-1)
    return softmax(outputs, axis=-1) if kind == "logits" else outputs


def close(found, expected, tolerance=1e-4):
    assert np.shape(found) == np.shape(expected), (np.shape(found), np.shape(expected))
    np.testing.assert_allclose(found, expected, tolerance, tolerance, equal_nan=False)


def same_distribution(found, expected):
    """Means and variances over axis 1 are within five standard errors, for each other element."""
    assert found.shape == expected.shape, (found.shape, expected.shape)
    samples = found.astype(float), expected.astype(float)
    squares = [(each - each.mean(axis=1, keepdims=True)) ** 2 for each in samples]
    for name, (ours, theirs) in {"mean": samples, "variance": squares}.items():
        error = np.sqrt((ours.var(axis=1) + theirs.var(axis=1)) / ours.shape[1])
        a, b = ours.mean(axis=1), theirs.mean(axis=1)
        assert (abs(a - b) <= 5 * error + 1e-6).all(), f"{name}: ours {a}, in training {b}"


def depends_on_each_row_alone(function, x):
    together = function(x)
    backwards = np.arange(len(together))[::-1]
    close(function(take(x, backwards))[backwards], together, 1e-3)
    close(function(take(x, np.array([3])))[0], together[3], 1e-3)


def check(outputs=None, noise=None):
    """Register a check for the specimens with such outputs and such noise; by default, for all."""

    def register(function):
        CHECKS[function.__name__] = function, outputs, noise
        return function

    return register


def cases(specimens, only=None):
    """Parameters `(specimen, check)`, one specimen after another."""
    return [
        pytest.param(specimen, function, id=f"{name}-{title}", marks=specimen.marks)
        for name, specimen in specimens.items()
        for title, (function, outputs, noise) in CHECKS.items()
        if title in (only or CHECKS) and title not in specimen.without
        if specimen.outputs in (outputs or [specimen.outputs])
        if specimen.noise in (noise or [specimen.noise])
    ]


subject_of = lru_cache(maxsize=1)(Subject)


def run(specimen, function, folder):
    """Run one check, which must also leave the model as it was."""
    subject = subject_of(specimen)
    before = [keras.ops.convert_to_numpy(each) for each in subject.model.variables]
    function(subject, folder)
    for variable, value in zip(subject.model.variables, before, strict=True):
        np.testing.assert_array_equal(keras.ops.convert_to_numpy(variable), value, variable.path)


CLASSES = ("probs", "logits", "sigmoid")


@check()
def point_quantifiers(it, folder):
    if it.specimen.outputs == "values":
        close(it.stochastic.predict_quantified(it.x, Outputs())[0], it.outputs)
    else:
        classes, top = it.stochastic.predict_quantified(it.x, "max_softmax")
        close(top, it.probs.max(axis=-1))
        close(np.take_along_axis(it.probs, classes[..., None], -1)[..., 0], top)


@check()
def predict_of_the_wrapper(it, folder):
    close(it.stochastic.predict(it.new, verbose=0), it.outputs[NEW])


@check(noise=["layers", "own"])
def samples(it, folder):
    rows = np.arange(2)
    expected = it.in_training(rows)
    assert expected.std(axis=1).max() > 1e-3, "the specimen has no noise in training"
    same_distribution(it.stochastic.predict_samples(take(it.x, rows), SAMPLES, seed=0), expected)
    assert it.stochastic.sampled_layers()


@check(noise=["layers", "own"])
def sampling_quantifiers(it, folder):
    drawn = it.stochastic.predict_samples(it.new, 8, seed=1)
    if it.specimen.outputs == "values":
        close(it.stochastic.predict_quantified(it.new, "std", 8, seed=1)[0], drawn.mean(axis=1))
    else:
        mean = as_probs(drawn, it.specimen.outputs).mean(axis=1)
        _, bits = it.stochastic.predict_quantified(it.new, "pred_entropy", 8, seed=1)
        close(bits, entropy(mean, base=2, axis=-1))


@check(noise=[None])
def sampling_is_refused(it, folder):
    with pytest.raises(ValueError, match="random"):
        it.stochastic.predict_quantified(it.new, "std")


@check()
def extracted_outputs(it, folder):
    pooled = it.outputs.mean(axis=tuple(range(1, it.outputs.ndim - 1)))
    close(us.features.extract(it.model, it.x, "outputs"), pooled)


@check(CLASSES)
def extracted_logits(it, folder):
    close(softmax(us.features.extract(it.model, it.x, "logits"), axis=-1), it.probs)


@check(CLASSES)
def msp_monitor(it, folder):
    close(us.monitors.get("msp", it.model).get_scores(it.x), -it.probs.max(axis=-1))


@check()
def auto_monitor(it, folder):
    labels = None if it.specimen.outputs == "pixels" else it.labels
    monitor = us.monitors.get("auto", it.model).fit(it.old, labels).calibrate(it.x, 0.2)
    scores = monitor.get_scores(it.new)
    assert np.isfinite(scores).all() and scores.std() > 0, scores
    depends_on_each_row_alone(monitor.get_scores, it.new)
    monitor.save(folder / "auto.h5")
    close(us.load(folder / "auto.h5", it.model).get_scores(it.new), scores)


@check(CLASSES, ["layers"])
def quantifier_monitor(it, folder):
    monitor = us.monitors.QuantifierMonitor(it.model, "pred_entropy", num_samples=8)
    depends_on_each_row_alone(monitor.get_scores, it.new)


@check(CLASSES)
def calibrators(it, folder):
    ours = us.calibration
    for kind, settings, tolerance in [
        (ours.TemperatureScaler, {}, 1e-3),
        (ours.ConformalClassifier, {"alpha": 0.2, "method": "thr"}, 0),
        (ours.Abstainer, {"quantifier": "max_softmax", "coverage": 0.5}, 0),
    ]:
        on_arrays = kind(**settings).fit(it.probs[OLD], it.labels).predict(it.probs[NEW])
        on_model = kind(**settings, model=it.model).fit(it.old, it.labels).predict(it.new)
        close(on_model, on_arrays, tolerance)


@check([*CLASSES, "values"], ["layers"])
def sampled_calibrators(it, folder):
    options = {"model": it.stochastic, "num_samples": 8}
    if it.specimen.outputs == "values":
        intervals = us.calibration.ConformalRegressor(0.2, **options).fit(it.old, it.labels)
        depends_on_each_row_alone(lambda x: np.stack(intervals.predict(x), axis=1), it.new)
    else:
        for calibrator in (
            us.calibration.TemperatureScaler(**options),
            us.calibration.ConformalClassifier(0.2, "thr", **options),
        ):
            depends_on_each_row_alone(calibrator.fit(it.old, it.labels).predict, it.new)


@check(CLASSES)
def judge(it, folder):
    (row,) = us.metrics.judge(it.old, it.labels, "max_softmax", model=it.model).table.itertuples()
    close(row.accuracy, np.mean(it.probs[OLD].argmax(axis=-1) == it.labels))
    close(row.nll, -np.log(it.probs[OLD, it.labels]).mean(), 1e-3)


@check()
def drift_extractors(it, folder):
    def statistic(extractor, old, new):
        return (
            us.drift.KernelMMDDriftDetector(feature_extractor=extractor, seed=0).fit(old).score(new)
        )

    pairs = [(it.model, it.outputs.mean(axis=tuple(range(1, it.outputs.ndim - 1))))]
    if it.specimen.outputs in CLASSES:
        bits = entropy(it.probs, base=2, axis=-1)[:, None]
        pairs.append((us.drift.UncertaintyFeatures(it.model, "softmax_entropy"), bits))
        pairs.append((us.drift.ModelFeatures(it.model), us.features.extract(it.model, it.x)))
    for extractor, rows in pairs:
        close(
            statistic(extractor, it.old, it.new), statistic(np.asarray, rows[OLD], rows[NEW]), 1e-3
        )


@check()
def lazy_ensemble(it, folder):
    members = [it.model, it.specimen.build(seed=1)]
    ensemble = us.models.LazyEnsemble(2, folder / "ensemble", default_num_processes=0)
    ensemble.create(lambda member: (members[member], None))
    expected = np.stack([it.outputs[NEW], members[1].predict(it.new, verbose=0)], axis=1)
    close(ensemble.predict_samples(it.new), expected)
    if it.specimen.outputs != "values":
        mean = as_probs(expected, it.specimen.outputs).mean(axis=1)
        close(ensemble.predict_quantified(it.new, "mean_softmax")[1], mean.max(axis=-1))


@check([*CLASSES, "pixels"])
def to_keras(it, folder):
    quantifiers = ["max_softmax", "pred_entropy" if it.specimen.noise else "softmax_entropy"]
    served = us.deploy.to_keras(it.model, quantifiers, 8, seed=1, example=it.new)
    (_, top), (_, bits) = served.predict(it.new, verbose=0)
    close(top, it.probs[NEW].max(axis=-1))
    is_noisy = abs(bits - entropy(it.probs[NEW], base=2, axis=-1)).max() > 1e-3
    assert is_noisy == bool(it.specimen.noise)
    if it.specimen.noise == "layers":
        close(bits, it.stochastic.predict_quantified(it.new, "pred_entropy", 8, seed=1)[1])
