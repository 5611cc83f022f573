"""A guard's time beside the model's own, and its promises by simulation.

python benchmarks/guard.py dense
python benchmarks/guard.py resnet --data-folder DIR   # networks/resnet56.keras, cifar10_test.npz
python benchmarks/guard.py text --data-folder DIR     # clinc150.csv; it needs KerasHub
python benchmarks/guard.py promises
"""

import argparse
import statistics
import warnings
from functools import partial
from pathlib import Path

import harness
import keras
import numpy as np
import pandas as pd
import workloads
from scipy.special import softmax

import uncertainty_suite as us

HEADER = ["Model", "Rows", "Keras, ms", "Guard, ms", "Ratio", "Target"]


def side_by_side(name, rows, theirs, ours, target, repeats):
    """The calls take turns, and Keras's best counts."""
    calls = [*theirs, ours]
    times = [[harness.seconds(call) for call in calls] for _ in range(repeats + 1)][1:]
    *plain, guarded = (1000 * statistics.median(each) for each in zip(*times, strict=True))
    harness.print_table(HEADER, [[name, rows, min(plain), guarded, guarded / min(plain), target]])


def against_predict(name, model, x, y):
    guard = us.Guard(model, by_class=False).calibrate(x, y)
    theirs = [partial(model.predict, x, batch_size=size, verbose=0) for size in (32, 128, 256)]
    side_by_side(name, len(x), theirs, partial(guard.predict, x), 1.15, 3)
    return guard


def dense(args):
    model, x = workloads.tabular(keras)
    y = model.predict_on_batch(x[:1000]).argmax(axis=1)
    y[::50] = 1 - y[::50].clip(max=1)
    guard = us.Guard(model, max_error=0.1, by_class=False).fit(x[1000:2000]).calibrate(x[:1000], y)
    theirs = [partial(model.predict_on_batch, x[:1])]
    side_by_side("tabular", 1, theirs, partial(guard.predict, x[:1]), 2, 500)


def resnet(args):
    model = keras.saving.load_model(args.data_folder / "networks" / "resnet56.keras")
    data = np.load(args.data_folder / "cifar10_test.npz")
    rows = np.random.default_rng(0).permutation(len(data["y_test"]))[: args.rows]
    against_predict("ResNet-56", model, data["x_test"][rows], data["y_test"][rows])


def text(args):
    import keras_hub

    preset = "hf://sentence-transformers/all-MiniLM-L6-v2"
    model = keras_hub.models.TextClassifier.from_preset(preset, num_classes=150)
    model.preprocessor.sequence_length = 32
    table = pd.read_csv(args.data_folder / "clinc150.csv", keep_default_na=False)
    table = table[table.split == "val"].sample(args.rows, random_state=0)
    against_predict("MiniLM", model, table.text.to_numpy(object), pd.factorize(table.intent)[0])


def promises(args):
    """The true probabilities are known, so each guard is measured with little noise."""
    rng = np.random.default_rng(0)
    kernel, bias = 4 * rng.normal(size=(4, 3)), np.array([0, 0, -9.0])
    hidden, head = keras.layers.Dense(8, "relu"), keras.layers.Dense(3, "softmax")
    model = keras.Sequential([keras.Input((4,)), hidden, head])
    hidden.set_weights([np.hstack([np.eye(4), -np.eye(4)]), np.zeros(8)])
    head.set_weights([3 * np.vstack([kernel, -kernel]), np.zeros(3)])  # too sure, and shifted

    def draw(count):
        x = rng.normal(size=(count, 4)).astype("float32")
        return x, (x @ kernel + bias + rng.gumbel(size=(count, 3))).argmax(axis=1)

    new = draw(16384)[0]
    truth, found = softmax(new @ kernel + bias, axis=1), []
    for _ in range(args.runs):
        guard = us.Guard(model, max_error=0.1)
        try:
            verdict = guard.calibrate(*draw(1000)).predict(new)
        except ValueError:  # it promises nothing
            continue
        held = verdict.sets * truth
        error = 1 - truth[np.arange(len(new)), verdict.prediction][verdict.accepted].mean()
        rates = [held.sum(axis=1).mean(), *(held.sum(axis=0) / truth.sum(axis=0))]
        found.append([*rates, verdict.is_ood.mean(), error > 0.1, error, verdict.accepted.mean()])
    names = ["Coverage", *(f"of a class of {share:.0%}" for share in truth.mean(axis=0))]
    names += ["False alarms", "Guards above max_error", "Accepted error", "Accepted"]
    promised = [0.9] * 4 + [0.05, 0.05, 0.1, ""]
    means, errors = np.mean(found, axis=0), np.std(found, axis=0) / len(found) ** 0.5
    header = [f"{len(found)} of {args.runs} guards", "Promised", "Mean", "Standard error"]
    harness.print_table(header, zip(names, promised, means, errors, strict=True))


if __name__ == "__main__":
    parts = {each.__name__: each for each in (dense, resnet, text, promises)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="+", choices=parts)
    parser.add_argument("--data-folder", type=Path, default="data")
    parser.add_argument("--rows", type=int, default=256)
    parser.add_argument("--runs", type=int, default=20)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    for part in arguments.parts:
        parts[part](arguments)
