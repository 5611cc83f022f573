"""Measure the memory of the jobs that could need the most, each in a fresh process."""

import tempfile

import drift_speed
import ensemble
import harness
import last_layer
import numpy as np
import pandas as pd
import psutil
import workloads

import uncertainty_suite as us

LIMIT = 2000  # megabytes, for the cases that have a target


def held_megabytes():
    return psutil.Process().memory_info().rss / 2**20


def sampling(rows):
    """The peak beyond the loaded model, the inputs and the results."""
    import keras

    model = us.models.stochastic_from_keras(workloads.tabular(keras)[0])
    x = np.random.default_rng(0).random((rows, 16), dtype="float32")
    before = held_megabytes()
    results = model.predict_quantified(x, ["var_ratio", "mi"], verbose=0)
    return harness.peak_megabytes() - before - sum(a.nbytes for r in results for a in r) / 2**20


def small_calls(count):
    """The growth over many calls on 1 to 50 rows, once each size has been seen."""
    import keras

    plain, x = workloads.tabular(keras)
    model = us.models.stochastic_from_keras(plain)
    for call in range(50 + count):
        if call == 50:
            before = held_megabytes()
        model.predict_quantified(x[: 1 + call % 50], "var_ratio")
    return held_megabytes() - before


def segmentation(side):
    import keras

    stack = [
        keras.Input((side, side, 3)),
        keras.layers.Conv2D(16, 3, padding="same", activation="relu"),
        keras.layers.Dropout(0.2),
        keras.layers.Conv2D(20, 1, activation="softmax"),
    ]
    x = np.random.default_rng(0).random((3, side, side, 3), dtype="float32")
    model = us.models.stochastic_from_keras(keras.Sequential(stack))
    model.predict_quantified(x, ["vr", "pe", "mi"], verbose=0)
    return harness.peak_megabytes()


def lazy_ensemble(members):
    x, y = ensemble.table(2000)
    with tempfile.TemporaryDirectory() as folder:
        made = ensemble.created("ours", "wide", folder, members)
        made.fit(x[:64], y[:64], num_processes=0, verbose=0)
        made.predict_quantified(x, "var_ratio", num_processes=0, verbose=0)
    return harness.peak_megabytes()


def knn(rows):
    import keras

    layers = [keras.Input((64,)), keras.layers.Dense(512, "relu"), keras.layers.Dense(10)]
    x = np.random.default_rng(0).normal(size=(rows + rows // 5, 64)).astype("float32")
    us.monitors.KNN(keras.Sequential(layers)).fit(x[:rows]).get_scores(x[rows:])
    return harness.peak_megabytes()


def laplace(classes):
    x, kernel, bias, _ = last_layer.problem(1024, harness.size(2048, 16), classes)
    fitted = us.models.LastLayerLaplace(last_layer.keras_head(kernel, bias, "softmax"))
    fitted.fit(np.roll(x, shift, axis=1) for shift in range(10))
    fitted.predict(x)
    fitted.predict_quantified(x[:256], "mi")
    return harness.peak_megabytes()


def mmd(rows):
    drift_speed.our_test("mmd", (rows, rows, 128))()
    return harness.peak_megabytes()


def report(rows):
    rng, size = np.random.default_rng(0), 100_000

    def part():
        table = pd.DataFrame(rng.normal(size=(size, 6)), columns=list("abcdef"))
        plan = pd.Categorical.from_codes(rng.integers(0, 4, size), list("wxyz"))
        score = rng.random(size)
        return table.assign(plan=plan, score=score, label=rng.random(size) < score)

    stream = (part() for _ in range(rows // size))
    us.drift.report(part(), stream, size, probability="score", label="label")
    return harness.peak_megabytes()


# Each case's name, function, sizes, size for a quick run, and target. Two sizes show the growth.
CASES = [
    ("MC dropout on {} rows, beyond model and data", sampling, [10**5, 10**6], 99, None),
    ("MC dropout: growth over {} calls of 1 to 50 rows", small_calls, [500], 5, None),
    ("MC dropout on 3 images of side {}, 20 classes a pixel", segmentation, [256], 8, LIMIT),
    ("An ensemble of {} members of 3 MB: create, train, predict", lazy_ensemble, [5, 50], 2, None),
    ("`knn` on {} rows of 512 features, with a fifth as many queries", knn, [50_000], 500, LIMIT),
    ("Laplace with {} classes of 2,048 features: fit, predict, sample", laplace, [1000], 5, LIMIT),
    ("MMD on two samples of {} rows of 128", mmd, [20_000], 100, LIMIT),
    ("Drift report on a stream of {} rows of 9 columns", report, [10**6, 10**7], 10**5, None),
]  # fmt: skip


def peaks():
    """The peak of the whole process, unless the case says otherwise."""

    def row(name, function, sizes, quick_size, limit):
        sizes = harness.size(sizes, [quick_size])
        found = [round(harness.call(function, size)) for size in sizes]
        figures = harness.marked("; ".join(f"{x:,}" for x in found), max(found) < (limit or np.inf))
        target = f"under {limit:,}" if limit else ""
        return [name.format("; ".join(f"{size:,}" for size in sizes)), figures, target]

    harness.print_table(["Case", "MB", "Target"], (row(*case) for case in CASES))


if __name__ == "__main__":
    harness.main(peaks)
