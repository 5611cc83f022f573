"""Our time as a multiple of Keras's own: for one row, for a first call, and on large networks."""

import statistics
from functools import partial

import harness
import keras
import numpy as np
import pandas as pd
from keras import layers

import uncertainty_suite as us

# The most that each job may take, as a multiple of Keras's time.
ONE_ROW, GUARDED_ROW, FIRST_CALL, MANY_ROWS, GUARDED_ROWS = 1.5, 2, 3, 1.1, 1.15
HEADER = ["Job", "Ours", "Keras", "Multiple"]


def row(job, ours, theirs, most):
    multiple = harness.marked(f"{ours / theirs:.2f} (at most {most:g})", ours / theirs <= most)
    return [job, harness.duration(ours), harness.duration(theirs), multiple]


def in_turns(calls, repeats):
    """The median warm time of each call. They take turns, so that a slow spell hits all alike."""
    times = [[harness.seconds(call) for call in calls] for _ in range(harness.size(repeats, 1) + 1)]
    return [*map(statistics.median, zip(*times[1:], strict=True))]


def small_network():
    keras.utils.set_random_seed(0)
    hidden = [layers.Dense(96, "relu"), layers.Dense(48, "relu"), layers.Dropout(0.2)]
    model = keras.Sequential([keras.Input((30,)), *hidden, layers.Dense(6, "softmax")])
    return model, np.random.default_rng(0).random((2000, 30), "float32")


def one_row():
    model, x = small_network()
    y = model.predict_on_batch(x[:1000]).argmax(axis=1)
    y[::50] = 1 - y[::50].clip(max=1)  # some errors, for the guard to calibrate on
    quantified = partial(us.models.stochastic_from_keras(model).predict_quantified, x[:1])
    calls = {f"`{name}`": (partial(quantified, name), ONE_ROW) for name in ("max_softmax", "mi")}
    for name in ("energy", "auto"):
        monitor = us.monitors.get(name, model).fit(x[1000:]).calibrate(x[:1000])
        calls[f"`{name}`"] = partial(monitor.get_scores, x[:1]), ONE_ROW
    guard = us.Guard(model, max_error=0.1, by_class=False).fit(x[1000:]).calibrate(x[:1000], y)
    calls["a guard"] = partial(guard.predict, x[:1]), GUARDED_ROW
    for name, (call, most) in calls.items():
        times = in_turns([call, partial(model.predict_on_batch, x[:1])], 300)
        yield row(f"Small network, one row: {name}", *times, most)


def first_call(quantifier):
    """The seconds of a process's first prediction: ours, or Keras's if there is no quantifier."""
    model, x = small_network()
    if quantifier is None:
        return harness.seconds(partial(model.predict, x[:500], verbose=0))
    stochastic = us.models.stochastic_from_keras(model)
    return harness.seconds(partial(stochastic.predict_quantified, x[:500], quantifier, verbose=0))


def many_rows(name, model, x, y):
    guard = us.Guard(model, by_class=False).calibrate(x, y)
    ours = [partial(us.monitors.get("auto", model).fit(x).get_scores, x), partial(guard.predict, x)]
    sizes = harness.size((32, 128, 256), (32,))
    theirs = [partial(model.predict, x, batch_size=size, verbose=0) for size in sizes]
    auto, guarded, *plain = in_turns([*ours, *theirs], 2)
    yield row(f"{name}, {len(x)} rows: `auto`", auto, min(plain), MANY_ROWS)
    yield row(f"{name}, {len(x)} rows: a guard", guarded, min(plain), GUARDED_ROWS)


def usual():
    """One row and a first call on a small dense network, and many rows on ResNet-56."""
    rows, theirs = [*one_row()], harness.call(first_call, None)
    for name in ("max_softmax", "mi"):
        ours = harness.call(first_call, name)
        rows.append(row(f"Small network, first call: `{name}`", ours, theirs, FIRST_CALL))
    folder = harness.options.data_folder
    model = keras.saving.load_model(folder / "networks" / f"resnet{harness.size(56, 20)}.keras")
    data = np.load(folder / "cifar10_test.npz")
    chosen = np.random.default_rng(0).permutation(len(data["y_test"]))[: harness.size(256, 128)]
    x, y = data["x_test"][chosen].astype("float32"), data["y_test"][chosen].ravel()
    harness.print_table(HEADER, [*rows, *many_rows("ResNet-56", model, x, y)])


def text():
    """Many rows on MiniLM, from strings. It needs KerasHub, which downloads the weights."""
    import keras_hub

    preset = "hf://sentence-transformers/all-MiniLM-L6-v2"
    model = keras_hub.models.TextClassifier.from_preset(preset, num_classes=150)
    model.preprocessor.sequence_length = 32
    table = pd.read_csv(harness.options.data_folder / "clinc150.csv", keep_default_na=False)
    table = table[table.split == "val"].sample(128, random_state=0)
    x, y = table.text.to_numpy(object), pd.factorize(table.intent)[0]
    harness.print_table(HEADER, many_rows("MiniLM", model, x, y))


if __name__ == "__main__":
    harness.main(usual, text)
