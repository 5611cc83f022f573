"""Each feature that overheads.py times: how to call it, and the passes that it cannot avoid."""

from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import overheads_floors as floors
from overheads_floors import USUAL
from overheads_networks import BATCH, compiled, take

from uncertainty_suite import (
    benchmark,
    calibration,
    data,
    deploy,
    drift,
    metrics,
    models,
    monitors,
    tuning,
)

SAMPLES, MEMBERS = 32, 3
COLUMNS = ("First call", "1 row", "1,000", "10,000", "`tf.data`", "`PyDataset`")
MANY, ARRAYS = (COLUMNS[0], *COLUMNS[2:]), COLUMNS[:4]


class Feature(NamedTuple):
    """`start(model())` returns the call, which takes a `Fed`. A first call includes `start`.

    `passes` and `to_start` say how often each floor is due, in the call and in `start`.
    """

    name: str
    model: Callable
    start: Callable
    passes: dict
    columns: tuple = COLUMNS
    to_start: dict | None = None
    readings: int = 1


class Catalogue:
    """The features on one network."""

    def __init__(self, network, folder):
        self.network, self.folder, self.usual = network, folder, network.fed(USUAL)
        self.new, self.model = network.classifier, network.classifier()
        self.forward = floors.forward(network, self.model)
        self.gradient = floors.gradient(network, self.model)
        self.once = {self.forward: 1}
        self.sampling = {floors.sampling(network, self.model, SAMPLES): 1}

    def __iter__(self):
        groups = self.sampled, self.ensembles, self.watching, self.deciding, self.drifting
        return (feature for group in (*groups, self.comparing) for feature in group())

    def stochastic(self):
        return models.stochastic_from_keras(self.new())

    def sampled(self):
        def samples(model):
            return lambda fed: model.predict_samples(fed.x, SAMPLES)

        def served(model):
            call = deploy.to_keras(model, "mi", num_samples=SAMPLES).predict_on_batch
            return lambda fed: [
                call(take(fed.x, slice(i, i + 250))) for i in range(0, fed.rows, 250)
            ]

        new, adaptive = self.stochastic, _quantified("pred_entropy", tolerance=0.05, seed=0)
        drawn = {floors.sampling(self.network, self.model, self._samples_drawn(adaptive)): 1}
        yield Feature("point quantifier", new, _quantified("pcs"), self.once)
        yield Feature("sampling quantifier", new, _quantified("mi"), self.sampling)
        yield Feature("adaptive sampling", new, adaptive, drawn)
        yield Feature("predict_samples", new, samples, self.sampling)
        yield Feature("deployable model", new, served, self.sampling, ARRAYS)

    def ensembles(self):
        def lazy():
            ensemble = models.LazyEnsemble(MEMBERS, self.folder / "members", True, 0, seed=0)
            ensemble.create(lambda _: (compiled(self.network.untrained()), None))
            ensemble.release()
            return ensemble

        def packed():
            return compiled(models.pack(self.model, seed=0))

        def fit(model):
            return lambda fed: model.fit(fed.x, fed.y, batch_size=BATCH, shuffle=False, verbose=0)

        network, quantified = self.network, _quantified("mi")
        steps = {floors.training(network, self.new()): MEMBERS}
        yield Feature("lazy ensemble", lazy, quantified, {self.forward: MEMBERS})
        yield Feature("lazy ensemble, fit", lazy, fit, steps, MANY, readings=MEMBERS)
        yield Feature("packed ensemble", packed, quantified, {floors.forward(network, packed()): 1})
        steps = {floors.training(network, packed()): 1}
        yield Feature("packed ensemble, fit", packed, fit, steps, MANY)

    def watching(self):
        def sampled(model):
            return _on_x(monitors.QuantifierMonitor(model, "mi", num_samples=SAMPLES).get_scores)

        yield from map(self.monitor_fit, ("knn", "auto"))
        yield from map(self.monitor, ("energy", "knn", "auto", "odin"))
        yield Feature("QuantifierMonitor", self.new, sampled, self.sampling)

    def monitor_fit(self, name):
        return self._fit(name, lambda model: monitors.get(name, model))

    def monitor(self, name):
        def start(model):
            return _on_x(monitors.get(name, model).fit(self.usual.x, self.usual.y).get_scores)

        passes = self.once | ({self.gradient: 1} if name == "odin" else {})
        to_fit = self.once if monitors.get(name, self.model).needs_fit else None
        return Feature(name, self.new, start, passes, to_start=to_fit)

    def deciding(self):
        def judge(model):
            return lambda fed: metrics.judge(fed.x, fed.y, model=model, num_samples=SAMPLES)

        def fitted(name, kind, new=self.new, passes=self.once, **options):
            def start(model):
                return _on_x(kind(model=model, **options).fit(self.usual.x, self.usual.y).predict)

            return Feature(name, new, start, passes, to_start=passes)

        def regressor():
            return models.stochastic_from_keras(self.network.untrained(1, None))

        yield Feature("judge", self.stochastic, judge, self.sampling, MANY)
        for name in ("TemperatureScaler", "VectorScaler", "IsotonicScaler"):
            yield self._fit(name, getattr(calibration, name))
        yield fitted("TemperatureScaler", calibration.TemperatureScaler)
        yield fitted("Abstainer", calibration.Abstainer, quantifier="pcs", coverage=0.8)
        yield fitted("conformal sets", calibration.ConformalClassifier)
        passes = {floors.sampling(self.network, self.network.untrained(1, None), SAMPLES): 1}
        kind = calibration.ConformalRegressor
        yield fitted("conformal intervals", kind, regressor, passes, num_samples=SAMPLES)

    def drifting(self):
        def fitted(kind, model):
            return kind(feature_extractor=drift.ModelFeatures(model), seed=0).fit(self.usual.x)

        def batches(name, kind):
            def start(model):
                return _on_x(fitted(kind, model).test)

            return Feature(name, self.new, start, self.once, MANY, self.once)

        def online(model):
            update, row = fitted(drift.OnlineMMDDriftDetector, model).update, take(self.usual.x, 0)
            return lambda _: update(row)

        def experiment(model):
            features = drift.ModelFeatures(model)

            def run(fed):  # 50 batches of a tenth of the rows leave out almost none
                trial = drift.DriftDetectionExperiment(
                    drift.KSDriftDetector(), features, 1, fed.rows // 10, seed=0
                )
                return trial.post_training(fed.x).evaluate(fed.x, fed.x)

            return run

        yield batches("KS drift", drift.KSDriftDetector)
        yield batches("MMD drift", drift.KernelMMDDriftDetector)
        yield Feature("online drift", self.new, online, {self.forward: 1}, COLUMNS[:2])
        yield Feature("drift experiment", self.new, experiment, {self.forward: 3}, MANY, readings=3)

    def comparing(self):
        def tune(model):
            monitor, objective = monitors.get("energy", model), tuning.Detection("Other")
            return lambda fed: tuning.tune(monitor, self._dataset(fed), objective, verbose=0)

        def compare(names, columns):
            def start(model):
                held = monitors.get("energy", model)  # keeps the compiled passes, as results do
                return lambda fed: benchmark.run(held.model, self._dataset(fed), names, verbose=0)

            passes = self.benchmark_passes(names)
            return Feature(f"benchmark of {names}", self.new, start, passes, columns, readings=3)

        yield Feature("tuning", self.new, tune, self.once, MANY, readings=3)
        yield compare("auto", MANY)
        yield compare("all", MANY[:3])

    def benchmark_passes(self, names):
        """Only a choice among monitors needs the validation half of the OOD classes."""
        study = tuning.Study(self.model, self._dataset(self.usual))
        share = 1 if names == "all" else 0.5
        scored = 1 + share * len(study.ood_names)
        attacked = share * bool(study.data.image_dims)
        by_odin = scored * (names == "all")
        return +Counter({self.forward: 1 + scored, self.gradient: attacked + by_odin})

    def _fit(self, name, kind):
        def start(model):
            fit = kind(model=model).fit
            return lambda fed: fit(fed.x, fed.y)

        return Feature(f"{name}, fit", self.new, start, self.once, MANY)

    def _dataset(self, fed):
        """The same rows are the training data, the test data and an OOD class."""
        pair = fed.x if fed.y is None else (fed.x, fed.y)
        tabular = self.network.name != "separable"
        return data.ArrayDataset(pair, pair, ood={"Other": fed.x}, tabular=tabular)

    def _samples_drawn(self, adaptive):
        """The mean number of samples at which inputs stop: they get that number's scores."""
        model, counts = self.stochastic(), np.arange(8, SAMPLES + 1, 8)
        fixed = [model.predict_quantified(self.usual.x, "pred_entropy", n, seed=0) for n in counts]
        gaps = np.abs(np.array(fixed)[:, 1] - adaptive(model)(self.usual)[1])
        return round(counts[gaps.argmin(axis=0)].mean())


def _quantified(name, **options):
    def start(model):
        return lambda fed: model.predict_quantified(fed.x, name, SAMPLES, verbose=0, **options)

    return start


def _on_x(call):
    return lambda fed: call(fed.x)
