"""Each feature that floors.py times: how to call it, and the passes that it cannot avoid."""

from collections.abc import Callable
from typing import NamedTuple

import floors_passes as passes
import keras
import numpy as np
from floors_networks import BATCH, compiled
from floors_passes import USUAL

import uncertainty_suite as us

SAMPLES, MEMBERS = 32, 3
COLUMNS = ("First call", "1 row", "1,000", "10,000", "`tf.data`", "`PyDataset`")
FOR_MANY_ROWS = (COLUMNS[0], *COLUMNS[2:])


class Feature(NamedTuple):
    """One row of the table.

    Attributes:
        model: Makes a model that has never run.
        start: Fits what must be fitted on that model, and returns the call, which takes a `Fed`.
        floor: The passes that a call needs, each with how often it needs them.
        floor_of_start: The same for `start`, which a first call includes.
        readings: How often a call must read a data set.
    """

    name: str
    model: Callable
    start: Callable
    floor: dict
    columns: tuple = COLUMNS
    floor_of_start: dict | None = None
    readings: int = 1


class Catalogue:
    """The features on one network."""

    def __init__(self, network, folder):
        self.network, self.folder, self.usual = network, folder, network.fed(USUAL)
        self.plain, self.model = network.classifier, network.classifier()
        self.forward = passes.forward(network, self.model)
        self.once = {self.forward: 1}
        self.sampling = {passes.sampling(network, self.model, SAMPLES): 1}

    def __iter__(self):
        # Training comes last: on a PyDataset, TensorFlow lowers malloc's trim threshold for good.
        groups = self.sampled, self.derived, self.guards, self.decisions, self.drift, self.ensembles
        return (feature for group in groups for feature in group())

    def stochastic(self):
        return us.models.stochastic_from_keras(self.plain())

    def sampled(self):
        yield Feature("`max_softmax`", self.stochastic, quantified("max_softmax"), self.once)
        yield Feature("`mi` of dropout", self.stochastic, quantified("mi"), self.sampling)

    def derived(self):
        def fit_laplace(model):
            return lambda fed: us.models.LastLayerLaplace(model).fit(fed.x, fed.y)

        def laplace(model):
            return quantified("mi")(fit_laplace(model)(self.usual))

        def augmented(model):
            return quantified("mi")(us.models.AugmentedModel(model, ["flip_left_right"]))

        yield Feature("Laplace, `fit`", self.plain, fit_laplace, self.once, FOR_MANY_ROWS)
        yield Feature("Laplace, `mi`", self.plain, laplace, self.once, COLUMNS, self.once)
        if self.network.name == "images":
            yield Feature("Mirror images, `mi`", self.plain, augmented, {self.forward: 2})

    def guards(self):
        def calibrate(model):
            return lambda fed: us.Guard(model).calibrate(fed.x, fed.y)

        def predict(**options):
            def start(model):
                guard = us.Guard(model, **options).calibrate(self.usual.x, self.targets(model))
                return lambda fed: guard.predict(fed.x, verbose=0)

            return start

        def regressor():
            return self.network.untrained(us.layers.GaussianHead())

        def auto(model):
            monitor = us.monitors.get("auto", model).fit(self.usual.x, self.usual.y)
            return lambda fed: monitor.get_scores(fed.x)

        once, sampled = self.once, predict(quantifier="mi", num_samples=SAMPLES)
        yield Feature("`auto`", self.plain, auto, once, COLUMNS, once)
        yield Feature("Guard, `calibrate`", self.plain, calibrate, once, FOR_MANY_ROWS)
        yield Feature("Guard, `predict`", self.plain, predict(), once, COLUMNS, once)
        yield Feature("Guard with `mi`", self.plain, sampled, self.sampling, COLUMNS, self.sampling)
        yield Feature("Guard of a `GaussianHead`", regressor, predict(), once, COLUMNS, once)

    def decisions(self):
        def judge(model):
            return lambda fed: us.metrics.judge(fed.x, fed.y, model=model)

        def fitted(kind):
            def start(model):
                predict = kind(model=model).fit(self.usual.x, self.targets(model)).predict
                return lambda fed: predict(fed.x)

            return start

        def quantiles():
            return self.network.untrained(us.layers.QuantileHead())

        sets, intervals = us.calibration.ConformalClassifier, us.calibration.ConformalRegressor
        once = self.once
        yield Feature("`judge`", self.plain, judge, once, FOR_MANY_ROWS)
        yield Feature("Conformal sets", self.plain, fitted(sets), once, COLUMNS, once)
        yield Feature("Intervals of quantiles", quantiles, fitted(intervals), once, COLUMNS, once)

    def drift(self):
        def test(model):
            detector = us.drift.KSDriftDetector(feature_extractor=us.drift.ModelFeatures(model))
            detector.fit(self.usual.x)
            return lambda fed: detector.test(fed.x)

        def estimate(model):
            estimator = us.drift.PerformanceEstimator(model).fit(self.usual.x, self.usual.y)
            return lambda fed: estimator.estimate(fed.x)

        def report(model):
            guard = us.Guard(model).calibrate(self.usual.x, self.usual.y)
            return lambda fed: us.drift.report(fed.x, fed.x, guard=guard)

        once, twice = self.once, {self.forward: 2}
        yield Feature("KS test of features", self.plain, test, once, FOR_MANY_ROWS, once)
        yield Feature("Estimated accuracy", self.plain, estimate, once, FOR_MANY_ROWS, once)
        yield Feature("Drift report of a guard", self.plain, report, twice, FOR_MANY_ROWS, once, 2)

    def ensembles(self):
        def lazy():
            ensemble = us.models.LazyEnsemble(MEMBERS, self.folder / "members", True, 0, seed=0)
            ensemble.create(lambda _: (compiled(self.network.untrained()), None))
            ensemble.release()
            return ensemble

        def fit(model):
            return lambda fed: model.fit(fed.x, fed.y, batch_size=BATCH, shuffle=False, verbose=0)

        steps = {passes.training(self.network, self.plain()): MEMBERS}
        yield Feature("Lazy ensemble, `mi`", lazy, quantified("mi"), {self.forward: MEMBERS})
        yield Feature("Lazy ensemble, `fit`", lazy, fit, steps, FOR_MANY_ROWS, readings=MEMBERS)

    def targets(self, model):
        """The usual rows' classes for a classifier, and the same as real numbers otherwise."""
        is_classifier = isinstance(model.layers[-1], keras.layers.Dense)
        return self.usual.y if is_classifier else self.usual.y + np.float32(0.5)


def quantified(name):
    def start(model):
        return lambda fed: model.predict_quantified(fed.x, name, SAMPLES, verbose=0)

    return start
