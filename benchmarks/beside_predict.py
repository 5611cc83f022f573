"""Our time as a multiple of Keras's own, for one row, for large networks, and for a first call.

    python benchmarks/beside_predict.py [small | resnet56 FILE | minilm]

`resnet56` takes a `.keras` file of a classifier for 32×32 images. `minilm` needs KerasHub.
"""

import argparse
import functools
import statistics

import harness
import keras
import numpy as np
from keras import layers

import uncertainty_suite as us


def row(job, ours, theirs, most):
    ratio = ours / theirs
    missed = "" if ratio <= most else ", missed"
    return [job, ours * 1e3, theirs * 1e3, f"{ratio:.2f} (at most {most}{missed})"]


def in_turns(calls, repeats):
    """The median time of each call. Taking turns lets a drift of the machine reach all alike."""
    times = [[harness.seconds(call) for call in calls] for _ in range(repeats + 1)]
    return [*map(statistics.median, zip(*times[1:], strict=True))]


def first_calls(name, make, x):
    """Each on a fresh model, in a process that has run Keras before."""
    theirs = harness.seconds(functools.partial(make().predict, x, verbose=0))
    for quantifier in ("max_softmax", "mi"):
        model = us.models.stochastic_from_keras(make())
        ours = harness.seconds(functools.partial(model.predict_quantified, x, quantifier))
        yield row(f"{name}: first `{quantifier}`", ours, theirs, 3)


def small():
    def make():
        hidden = [layers.Dense(96, "relu"), layers.Dense(48, "relu"), layers.Dropout(0.2)]
        return keras.Sequential([keras.Input((30,)), *hidden, layers.Dense(6, "softmax")])

    x = np.random.default_rng(0).random((500, 30), "float32")
    model, one = make(), x[:1]
    stochastic = us.models.stochastic_from_keras(model)
    calls = {
        name: functools.partial(stochastic.predict_quantified, one, name)
        for name in ("max_softmax", "mi")
    }
    for name in ("energy", "mds", "auto"):
        monitor = us.monitors.get(name, model).fit(x).calibrate(x)
        calls[name] = functools.partial(monitor.get_scores, one)
    for name, call in calls.items():
        ours, theirs = in_turns([call, lambda: model.predict_on_batch(one)], 300)
        yield row(f"one row: `{name}`", ours, theirs, 1.5)
    yield from first_calls("small", make, x)


def large(name, make, x, sizes):
    model = make()
    predict = functools.partial(model.predict, x, verbose=0)
    best = min(sizes, key=lambda n: harness.warm_seconds(lambda: predict(batch_size=n), 1))
    stochastic, auto = us.models.stochastic_from_keras(model), us.monitors.get("auto", model).fit(x)
    theirs, *ours = in_turns(
        [
            lambda: predict(batch_size=best),
            lambda: stochastic.predict_quantified(x, "mi", verbose=0),
            lambda: auto.get_scores(x),
        ],
        3,
    )
    yield row(f"{name}: `mi` of a dropout head", ours[0], theirs, 1.1)
    yield row(f"{name}: `auto`", ours[1], theirs, 1.1)
    yield from first_calls(name, make, x[:32])


def resnet56(file):
    def make():
        plain = keras.saving.load_model(file, compile=False)
        head = next(x for x in reversed(plain.layers) if isinstance(x, layers.Dense))
        dropped = layers.Dropout(0.2)(head.input)
        return keras.Model(plain.input, layers.Dense(10, "softmax")(dropped))

    x = np.random.default_rng(0).integers(0, 256, (512, 32, 32, 3)).astype("float32")
    return large("ResNet-56", make, x, (32, 128))


def minilm():
    import keras_hub

    def make():
        preset = "hf://sentence-transformers/all-MiniLM-L6-v2"
        task = keras_hub.models.TextClassifier.from_preset(preset, num_classes=5)
        task.preprocessor.sequence_length = 32
        for layer in task.backbone._flatten_layers():
            if isinstance(layer, layers.Dropout):
                layer.rate = 0.0  # so that only the head's is sampled
        return task

    words = np.array(["book", "a", "flight", "what", "is", "my", "balance", "play", "some", "jazz"])
    texts = [*map(" ".join, np.random.default_rng(0).choice(words, (256, 12)))]
    return large("MiniLM", make, np.array(texts, object), (32, 128))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("job", nargs="?", default="small", choices=["small", "resnet56", "minilm"])
    parser.add_argument("file", nargs="*")
    args = parser.parse_args()
    rows = {"small": small, "resnet56": resnet56, "minilm": minilm}[args.job](*args.file)
    harness.print_table(["Job", "Ours (ms)", "Keras (ms)", "Ratio"], rows)
