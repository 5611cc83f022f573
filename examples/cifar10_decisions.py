"""Calibrate a CIFAR-10 network, cover its labels with conformal sets, and let it abstain.

python examples/cifar10_decisions.py --data-folder data --model-folder models --output decisions

The test images are split at random, many times, into a half to fit on and a half to measure on.
"""

import argparse
from pathlib import Path

import keras
import networks
import numpy as np
import pandas as pd

import uncertainty_suite as us
from uncertainty_suite import calibration, metrics

SCALERS = {
    "temperature": calibration.TemperatureScaler,
    "vector": calibration.VectorScaler,
    "isotonic": calibration.IsotonicScaler,
}
ABSTAINERS = {
    "accept 80%": {"coverage": 0.8},
    "accept 50%": {"coverage": 0.5},
    "error at most 20%": {"max_error": 0.2},
    "error at most 10%": {"max_error": 0.1},
}


def overfitted(data, data_folder, model_folder, epochs=10):
    """The shared network, trained further until it is overconfident, and kept for next time."""
    path = Path(model_folder) / "cifar10-overfitted.keras"
    if not path.exists():
        keras.utils.set_random_seed(0)
        model = networks.trained("cifar10", data_folder, model_folder)
        rate = keras.optimizers.schedules.CosineDecay(6e-3, epochs * len(data["y_train"]) // 128)
        model.compile(keras.optimizers.Adam(rate), "sparse_categorical_crossentropy")
        model.fit(data["x_train"], data["y_train"], batch_size=128, epochs=epochs, verbose=2)
        model.save(path)
    return keras.saving.load_model(path, compile=False)


def calibrate(held_out, probs, labels):
    versions = {"none": probs}
    versions |= {name: scaler().fit(*held_out).predict(probs) for name, scaler in SCALERS.items()}
    for name, calibrated in versions.items():
        row = metrics.judge(calibrated, labels, "max_softmax").table.iloc[0]
        yield {"scaler": name, **row[["accuracy", "nll", "brier", "ece", "adaptive_ece"]]}


def cover(held_out, probs, labels):
    for method in ("thr", "aps", "raps"):
        sets = calibration.ConformalClassifier(0.1, method).fit(*held_out).predict(probs)
        coverage, size = metrics.set_coverage(labels, sets), metrics.set_size(sets)
        yield {"method": method, "coverage": coverage, "size": size, "empty": np.mean(~sets.any(1))}


def abstain(held_out, probs, labels):
    yield {"rule": "accept all", "accepted": 1, "accuracy": metrics.accuracy(labels, probs)}
    for name, rule in ABSTAINERS.items():
        classes, accepted = calibration.Abstainer(**rule).fit(*held_out).predict(probs)
        right = classes[accepted] == labels[accepted]
        yield {"rule": name, "accepted": accepted.mean(), "accuracy": right.mean()}


def study(model, x, y, output, splits):
    judged = metrics.judge(x, y, model=model, seed=0)
    print(judged)
    us.plots.judgement(judged, output / "quantifiers.png")
    us.benchmark.write_html(output / "report.html", [judged])

    probs = model.predict_samples(x, seed=0).mean(axis=1)
    generator = np.random.default_rng(0)
    halves = [np.array_split(generator.permutation(len(y)), 2) for _ in range(splits)]
    for step in (calibrate, cover, abstain):
        rows = (row for a, b in halves for row in step((probs[a], y[a]), probs[b], y[b]))
        table = pd.DataFrame(rows)
        print(f"\n{table.groupby(table.columns[0], sort=False).mean().round(3)}")

    a, b = halves[0]
    scaled = calibration.TemperatureScaler().fit(probs[a], y[a]).predict(probs[b])
    versions = {"before": probs[b], "temperature scaled": scaled}
    judged = {name: metrics.judge(p, y[b], "max_softmax") for name, p in versions.items()}
    us.plots.reliability_diagram(judged, output / "reliability.png")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    networks.add_folders(parser)
    parser.add_argument("--output", type=Path, default="decisions", help="for plots and report")
    parser.add_argument("--splits", type=int, default=20)
    args = parser.parse_args()
    data = networks.load("cifar10", args.data_folder)
    network = overfitted(data, args.data_folder, args.model_folder)
    stochastic = us.models.stochastic_from_keras(network)
    study(stochastic, data["x_test"], data["y_test"], args.output, args.splits)
