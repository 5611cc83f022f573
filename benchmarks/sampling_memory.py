"""Measure the memory that `predict_quantified` needs, each case in a fresh process.

python benchmarks/sampling_memory.py
"""

import sys

import harness
import numpy as np
import psutil
import workloads


def stochastic(plain):
    import uncertainty_suite as us

    return us.models.stochastic_from_keras(plain)


def held_megabytes():
    return psutil.Process().memory_info().rss / 2**20


def rows(keras, count):
    """Peak memory beyond the loaded model, the inputs and the results."""
    model = stochastic(workloads.tabular(keras)[0])
    x = np.random.default_rng(0).random((int(count), 16), dtype="float32")
    before = held_megabytes()
    results = model.predict_quantified(x, ["var_ratio", "mi"], verbose=0)
    return harness.peak_megabytes() - before - sum(a.nbytes for r in results for a in r) / 2**20


def segmentation(keras, count):
    """The peak of the whole process, for 64 samples of a 256×256×20 output."""
    layers = keras.layers
    stack = [
        keras.Input((256, 256, 3)),
        layers.Conv2D(16, 3, padding="same", activation="relu"),
        layers.Dropout(0.2),
        layers.Conv2D(20, 1, activation="softmax"),
    ]
    x = np.random.default_rng(0).random((int(count), 256, 256, 3), dtype="float32")
    stochastic(keras.Sequential(stack)).predict_quantified(x, ["vr", "pe", "mi"], verbose=0)
    return harness.peak_megabytes()


def small_calls(keras, count):
    """Growth over many calls on 1 to 50 rows, once each size has been seen."""
    plain, x = workloads.tabular(keras)
    model = stochastic(plain)
    for call in range(50 + int(count)):
        if call == 50:
            before = held_megabytes()
        model.predict_quantified(x[: 1 + call % 50], "var_ratio")
    return held_megabytes() - before


CASES = {
    "100,000 rows, beyond inputs and results": (rows, 100_000),
    "1,000,000 rows, beyond inputs and results": (rows, 1_000_000),
    "Segmentation of 3 images, whole process (target 2,048)": (segmentation, 3),
    "Growth over 500 small calls": (small_calls, 500),
}

if __name__ == "__main__":
    if len(sys.argv) > 1:
        import keras

        case, size = CASES[sys.argv[1]]
        harness.answer(case(keras, size))
    else:
        results = ([name, round(harness.run(__file__, name))] for name in CASES)
        harness.print_table(["Case", "MB"], results)
