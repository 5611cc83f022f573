"""Time each feature beside its floor: the forward passes that it cannot avoid.

    python benchmarks/overheads.py [separable] [gated] [--only FEATURE ...]

A floor is a compiled call of the plain network, with or without XLA, at its best batch size.
Sampling needs the trunk once and the head once for each sample. For a data set, the floor
includes reading it. Each cell is our time over the floor's, on TensorFlow.
"""

import argparse
import functools
import subprocess
import sys
import tempfile
from pathlib import Path

import harness
import keras
import numpy as np
import tensorflow as tf
from keras import layers

import uncertainty_suite as us

SAMPLES, MEMBERS, CLASSES, USUAL = 32, 3, 6, 1000
COMPILED_BY_FIT = {"energy monitor", "auto monitor", "KS drift", "conformal sets"}
PLAIN_SCRIPT = """
import sys, keras, numpy
model = keras.saving.load_model(sys.argv[1])
numpy.savetxt(sys.argv[3], model.predict(numpy.load(sys.argv[2]), 256, verbose=0).max(axis=1))
"""


def separable():
    """An image network. Like the next, it returns its input shape, trunk and head."""
    trunk = [layers.Conv2D(12, 3, 2, activation="relu")]
    for filters in (24, 48):
        trunk += [layers.SeparableConv2D(filters, 3, 2), layers.BatchNormalization(), layers.ReLU()]
    head = [layers.Dropout(0.2), layers.Dense(48, "relu"), layers.Dense(CLASSES, "softmax")]
    return (40, 40, 3), [*trunk, layers.GlobalAveragePooling2D()], head


def gated():
    trunk = [layers.GRU(48), layers.Dense(96, "gelu")]
    head = [layers.Dropout(0.1), layers.Dense(96, "gelu"), layers.Dense(CLASSES, "softmax")]
    return (24, 8), trunk, head


class Batches(keras.utils.PyDataset):
    def __init__(self, x):
        super().__init__()
        self.x = x

    def __len__(self):
        return -(-len(self.x) // 32)

    def __getitem__(self, index):
        return (self.x[32 * index : 32 * index + 32],)


def whole(make):
    shape, trunk, head = make()
    return keras.Sequential([keras.Input(shape), *trunk, *head])


class Floor:
    """The seconds that a network needs for some rows, on its first call and at best."""

    def __init__(self, network, repeats=1):
        self._network, self._repeats = network, repeats
        self._calls = [
            tf.function(lambda x: network(x, training=False), jit_compile=xla)
            for xla in (False, True)
        ]
        self.cold = harness.seconds(self._job(self._calls[0], USUAL, 250))
        self.warm = functools.cache(self._warm)

    def _warm(self, rows):
        jobs = [self._job(call, rows, size) for call in self._calls for size in (250, 1000)]
        return min(harness.warm_seconds(job, 2 if rows > 1 else 21) for job in jobs)

    def _job(self, call, rows, size):
        x = np.ones((rows * self._repeats, *self._network.input_shape[1:]), "float32")
        return lambda: [call(x[i : i + size]).numpy() for i in range(0, len(x), size)]


def features(make, x, folder):
    """Yield the name of each feature, a function that prepares its call, and its floors."""
    shape, trunk, head = make()
    model = keras.Sequential([keras.Input(shape), *trunk, *head])
    labels = model.predict(x, 256, verbose=0).argmax(axis=1)
    one = [Floor(model)]
    top = keras.Sequential([keras.Input(trunk[-1].output.shape[1:]), *head])
    sampling = [Floor(keras.Sequential([keras.Input(shape), *trunk])), Floor(top, SAMPLES)]

    def quantified(model, quantifier):
        return lambda x: model.predict_quantified(x, quantifier, SAMPLES, verbose=0)

    def fresh():
        return us.models.stochastic_from_keras(model)

    def ensemble():
        members = us.models.LazyEnsemble(MEMBERS, folder / "ensemble", seed=0)
        members.create(lambda _: (whole(make), None), num_processes=0)
        return quantified(members, "mi")

    def monitor(name):
        return us.monitors.get(name, model).fit(x, labels).calibrate(x).evaluate

    def drift():
        return us.drift.KSDriftDetector(us.drift.ModelFeatures(model)).fit(x).test

    def conformal():
        return us.calibration.ConformalClassifier(model=model).fit(x, labels).predict

    packed = us.models.pack(model)
    yield "point quantifier", lambda: quantified(fresh(), "pcs"), one
    yield "sampling quantifier", lambda: quantified(fresh(), "mi"), sampling
    yield (
        "predict_samples",
        lambda: functools.partial(fresh().predict_samples, num_samples=SAMPLES),
        sampling,
    )
    yield "lazy ensemble", ensemble, one * MEMBERS
    yield "packed ensemble", lambda: quantified(packed, "mi"), [Floor(packed)]
    yield "energy monitor", lambda: monitor("energy"), one
    yield "auto monitor", lambda: monitor("auto"), one
    yield "KS drift", drift, one
    yield "conformal sets", conformal, one


def ratios(name, prepare, floors, x):
    call = prepare()
    cold = harness.seconds(lambda: call(x[:USUAL])) / sum(floor.cold for floor in set(floors))
    cold = "" if name in COMPILED_BY_FIT else cold

    def ratio(rows, wrap=None):
        data = wrap(x[:rows]) if wrap else x[:rows]
        reading = harness.warm_seconds(lambda: list(data)) if wrap else 0
        least = sum(floor.warm(rows) for floor in floors) + reading
        return harness.warm_seconds(lambda: call(data), 3 if rows > 1 else 21) / least

    def batched(rows):
        return tf.data.Dataset.from_tensor_slices(rows).batch(32)

    single = "" if name == "KS drift" else ratio(1)
    return [cold, single, ratio(USUAL), ratio(len(x)), ratio(USUAL, batched), ratio(USUAL, Batches)]


def command_line(make, x, folder):
    """The whole command over a Keras script that loads, predicts and writes."""
    files = [str(folder / name) for name in ("model.keras", "x.npy", "scores.csv")]
    whole(make).save(files[0])
    np.save(files[1], x)
    ours = ["-m", "uncertainty_suite", "quantify", *files[:2], "-q", "mi", "-o", files[2]]
    run = functools.partial(subprocess.run, check=True, capture_output=True)
    times = [
        harness.seconds(functools.partial(run, [sys.executable, *words]))
        for words in (ours, ["-c", PLAIN_SCRIPT, *files])
    ]
    return times[0] / times[1]


def rows_for(make, only):
    x = np.random.default_rng(0).random((10 * USUAL, *make()[0]), dtype="float32")
    with tempfile.TemporaryDirectory() as folder:
        for name, prepare, floors in features(make, x[:USUAL], Path(folder)):
            if not only or name in only:
                yield [make.__name__, name, *ratios(name, prepare, floors, x)]
        if not only:
            ratio = command_line(make, x, Path(folder))
            yield [make.__name__, "`quantify` command", "", "", "", ratio, "", ""]


if __name__ == "__main__":
    networks = {make.__name__: make for make in (separable, gated)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", default=list(networks))
    parser.add_argument("--only", nargs="+", metavar="FEATURE")
    args = parser.parse_args()
    sizes = ["First call", "1 row", "1,000", "10,000", "`tf.data`", "`PyDataset`"]
    table = (row for name in args.names for row in rows_for(networks[name], args.only))
    harness.print_table(["Network", "Feature", *sizes], table)
