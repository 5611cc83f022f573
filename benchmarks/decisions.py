"""Conformal sets and risk control beside MAPIE, their coverage, and the cost of calibrating.

All of it runs on simulated probabilities, so no network is timed.
"""

import importlib.util
import sys
from functools import partial

import harness
import numpy as np

TARGET = 2
SHAPES = [(1_000_000, 10), (10_000, 10), (20_000, 500)]
MASK_SHAPES = [(300, 20), (40, 72, 96)]
METHODS = ["thr", "aps", "raps"]


def simulate(rows, classes, seed):
    """An overconfident classifier's probabilities, and labels."""
    rng = np.random.default_rng(seed)
    logits = 3 * rng.standard_normal((rows, classes), dtype=np.float32)
    labels = (logits + rng.gumbel(size=logits.shape)).argmax(axis=1)
    weights = np.exp(1.5 * logits)
    return weights / weights.sum(axis=1, keepdims=True), labels


def our_sets(method, held_out, probs):
    from uncertainty_suite.calibration import ConformalClassifier

    return ConformalClassifier(0.1, method).fit(*held_out).predict(probs)


def mapie_sets(method, held_out, probs, last_label):
    from mapie.classification import SplitConformalClassifier
    from sklearn.base import BaseEstimator, ClassifierMixin

    class Given(ClassifierMixin, BaseEstimator):
        """A model whose inputs are its probabilities, so that it costs no time."""

        def fit(self, x, y):
            self.classes_, self.n_features_in_ = np.arange(x.shape[1]), x.shape[1]
            return self

        def predict_proba(self, x):
            return x

        def predict(self, x):
            return x.argmax(axis=1)

    score = "lac" if method == "thr" else method
    conformal = SplitConformalClassifier(Given().fit(*held_out), 0.9, score, random_state=0)
    conformal.conformalize(*held_out)
    return conformal.predict_set(probs, {"include_last_label": last_label})[1][..., 0]


def time_sets(side, rows, classes):
    """For each method: seconds to fit and predict, coverage and set size."""
    held_out, (probs, labels) = simulate(rows, classes, 0), simulate(rows, classes, 1)
    results = {}
    for method in METHODS:
        if side == "ours":
            ways = [partial(our_sets, method, held_out, probs)]
        else:  # its randomised sets are the ones like ours; its default may be faster
            options = [True] if method == "thr" else ["randomized", True]
            ways = [partial(mapie_sets, method, held_out, probs, each) for each in options]
        outputs, repeats = [], 2 if probs.size > 10**6 else 10
        best = min(
            harness.seconds(lambda way=way, kept=outputs: kept.append(way()))
            for _ in range(repeats)
            for way in ways
        )
        chosen = outputs[0]
        results[method] = best, chosen[np.arange(rows), labels].mean(), chosen.sum() / rows
    return results


def time_all_sets(side):
    shapes = harness.size(SHAPES, [(500, 10)])
    return {
        f"`{method}`, {rows:,} × {classes:,}": found
        for rows, classes in shapes
        for method, found in time_sets(side, rows, classes).items()
    }


def compare_with_mapie(job, measure, titles):
    """Print a table from `measure(side)`, which gives each case's seconds and other figures."""
    ours, theirs = harness.call(measure, "ours"), harness.call(measure, "mapie", peer="torch")
    speeds = [harness.Speed(job, c, "MAPIE", theirs[c][0], ours[c][0], TARGET) for c in ours]
    notes = {
        f"{title}: ours / MAPIE": [f"{ours[c][index]:.3g} / {theirs[c][index]:.3g}" for c in ours]
        for index, title in enumerate(titles, start=1)
    }
    harness.print_speeds(speeds, notes)


def sets():
    """Fitting and predicting conformal sets, beside MAPIE."""
    compare_with_mapie("Conformal sets", time_all_sets, ["Coverage", "Size"])


def simulate_masks(shape, seed):
    """True probabilities of elements that share their input's luck, and the truth."""
    rng = np.random.default_rng(seed)
    luck = rng.standard_normal((shape[0], *[1] * len(shape[1:])), dtype=np.float32)
    probs = 1 / (1 + np.exp(2 + luck + 2 * rng.standard_normal(shape, dtype=np.float32)))
    truth = rng.random(shape) < probs
    truth.reshape(len(truth), -1)[:, 0] |= ~truth.reshape(len(truth), -1).any(axis=1)  # for MAPIE
    return probs, truth


def our_masks(held_out, probs):
    from uncertainty_suite.calibration import RiskController

    return RiskController(0.1).fit(*held_out).predict(probs)


def mapie_masks(held_out, probs):
    from mapie.risk_control import MultiLabelClassificationController

    old, truth, new = (each.reshape(len(each), -1) for each in (*held_out, probs))
    controller = MultiLabelClassificationController(lambda x: x, method="crc", target_level=0.9)
    return controller.calibrate(old, truth).predict(new).reshape(probs.shape)


def time_masks(side, *shape):
    """Seconds to fit and predict, the mean share missed, and the share kept."""
    held_out, (probs, truth) = simulate_masks(shape, 0), simulate_masks(shape, 1)
    way = partial(our_masks if side == "ours" else mapie_masks, held_out, probs)
    masks, axes = way(), tuple(range(1, len(shape)))
    missed = (truth & ~masks).sum(axis=axes) / truth.sum(axis=axes)
    return min(harness.seconds(way) for _ in range(2)), float(missed.mean()), float(masks.mean())


def time_all_masks(side):
    shapes = harness.size(MASK_SHAPES, [(30, 5)])
    return {"masks of " + " × ".join(map(str, shape)): time_masks(side, *shape) for shape in shapes}


def risk():
    """Fitting and predicting masks that miss at most a tenth, beside MAPIE."""
    compare_with_mapie("Risk control", time_all_masks, ["Missed", "Kept"])


def scale():
    """The seconds that each calibrator takes to fit and predict, as the rows grow."""
    from uncertainty_suite import calibration, metrics

    makers = {
        "TemperatureScaler": calibration.TemperatureScaler,
        "PlattScaler": calibration.PlattScaler,
        "VectorScaler": calibration.VectorScaler,
        "IsotonicScaler": calibration.IsotonicScaler,
        "ConformalClassifier": calibration.ConformalClassifier,
        "The same, by class": partial(calibration.ConformalClassifier, by_class=True),
        "Abstainer": partial(calibration.Abstainer, max_error=0.2),
    }
    jobs = {name: lambda p, y, m=make: m().fit(p, y).predict(p) for name, make in makers.items()}
    jobs["judge, 4 quantifiers"] = metrics.judge
    sizes = [simulate(rows, 10, 0) for rows in harness.size([10**4, 10**5, 10**6], [2000])]
    rows = [
        [name, *(harness.warm_seconds(partial(job, *data), 1) for data in sizes)]
        for name, job in jobs.items()
    ]
    harness.print_table(["Seconds", *(f"{len(labels):,} rows" for _, labels in sizes)], rows)


def coverage():
    """The mean coverage over many small calibration sets, beside the exact value."""
    from uncertainty_suite import metrics
    from uncertainty_suite.calibration import ConformalRegressor

    table, trials = [], harness.size(2000, 3)
    for rows in (9, 15, 29, 100, 1000):
        found = []
        for trial in range(trials):
            probs, labels = simulate(rows + 200, 10, trial)
            chosen = (our_sets(m, (probs[:rows], labels[:rows]), probs[rows:]) for m in METHODS)
            rng = np.random.default_rng(trial)
            std = rng.uniform(1, 2, rows + 200)
            mean, targets = 0 * std, std**2 * rng.standard_t(3, len(std))
            conformal = ConformalRegressor(0.1).fit((mean[:rows], std[:rows]), targets[:rows])
            bounds = conformal.predict((mean[rows:], std[rows:]))
            inside = metrics.interval_coverage(targets[rows:], *bounds)
            found.append([*(metrics.set_coverage(labels[rows:], each) for each in chosen), inside])
        exact = -(-9 * (rows + 1) // 10) / (rows + 1)
        error = np.std(found, axis=0).max() / trials**0.5
        table.append([f"{rows:,}", *(f"{x:.3f}" for x in (exact, *np.mean(found, axis=0), error))])
    methods = (f"`{method}`" for method in METHODS)
    header = ["Calibration rows", "Theory", *methods, "Intervals", "Standard error"]
    harness.print_table(header, table)


def peer_metrics():
    import torch

    for name in ("torch_uncertainty", "torch_uncertainty.metrics"):  # their __init__ need Lightning
        sys.modules[name] = importlib.util.module_from_spec(importlib.util.find_spec(name))
    from torch_uncertainty.metrics import classification as peer

    probs, labels = map(torch.as_tensor, simulate(6000, 10, 0))
    made = {
        "nll": peer.CategoricalNLL(),
        "brier": peer.BrierScore(10),
        "ece": peer.CalibrationError("multiclass", num_bins=15, num_classes=10),
        "adaptive_ece": peer.AdaptiveCalibrationError("multiclass", num_bins=15, num_classes=10),
        "aurc": peer.AURC(),
    }
    return {name: float(metric(probs, labels)) for name, metric in made.items()}


def agreement():
    """Our metrics beside torch-uncertainty's, on the same rows."""
    from uncertainty_suite import metrics

    theirs = harness.call(peer_metrics, peer="torch")
    ours = metrics.judge(*simulate(6000, 10, 0), "max_softmax").table.iloc[0]
    rows = [[name, f"{value:.5f}", f"{ours[name]:.5f}"] for name, value in theirs.items()]
    harness.print_table(["Metric", "torch-uncertainty", "Ours"], rows)


if __name__ == "__main__":
    harness.main(sets, risk, coverage, scale, agreement)
