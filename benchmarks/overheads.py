"""Time each feature beside its floor: the passes of the network that it cannot avoid.

    python benchmarks/overheads.py [separable] [gated] [tokens] [commands] [--only FEATURE ...]

Each cell is our time over the floor's, on TensorFlow. A pass is a compiled call of the plain
network, with or without XLA, at its best batch size. For a data set the floor includes reading it,
for a first call tracing the network once, and for a command starting Keras and loading the model.
`--only` keeps the rows whose names contain one of its words.
"""

import argparse
import functools
import subprocess
import sys
import tempfile
from pathlib import Path

import harness
import numpy as np
from overheads_features import ARRAYS, COLUMNS, SAMPLES, Catalogue
from overheads_floors import USUAL, median_of, reading, warm
from overheads_networks import NETWORKS, Network

from uncertainty_suite import monitors

FEEDS = {
    "1 row": (1, "arrays"),
    "1,000": (USUAL, "arrays"),
    "10,000": (10 * USUAL, "arrays"),
    "`tf.data`": (USUAL, "tf.data"),
    "`PyDataset`": (USUAL, "PyDataset"),
}
SMALL = 100
LOADING = "import sys, keras; keras.saving.load_model(sys.argv[1])"


def least(passes, rows):
    return sum(times * floor.seconds(rows) for floor, times in passes.items())


def first_call(feature, fed):
    """From a model that has never run to the first result, with whatever must be fitted first."""

    def measure():
        model = feature.model()
        return harness.seconds(lambda: feature.start(model)(fed))

    floor = least(feature.passes, USUAL) + least(feature.to_start or {}, USUAL)
    return median_of(measure, 0) / (floor + sum(each.start for each in feature.passes))


def later_call(feature, call, network, column):
    """Our time over the floor's, and our time."""
    rows, interface = FEEDS[column]
    fed = network.fed(rows, interface)
    floor = least(feature.passes, rows) + feature.readings * reading(network, interface)
    seconds = warm(lambda: call(fed), 0.1, long=2)
    return seconds / floor, seconds


def cell(column, ratio, seconds, *notes):
    notes += (f"{1000 * seconds:.2f} ms",) * (column == "1 row")
    return f"{ratio:.1f}" + (f" ({', '.join(notes)})" if notes else "")


def cells(feature, catalogue):
    call = feature.start(feature.model())
    call(catalogue.usual)  # also imports what the feature needs
    found = {
        column: cell(column, *later_call(feature, call, catalogue.network, column))
        for column in feature.columns[1:]
    }
    return found | {COLUMNS[0]: f"{first_call(feature, catalogue.usual):.1f}"}


def worst_cells(feature_of, names, catalogue):
    """For arrays of each size, the monitor that is farthest from its floor."""
    network, features = catalogue.network, {name: feature_of(name) for name in names}
    calls = {name: feature.start(catalogue.model) for name, feature in features.items()}
    for call in calls.values():
        call(catalogue.usual)

    def worst(column):
        fed = network.fed(*FEEDS[column])
        floor = functools.cache(lambda *passes: least(dict(passes), fed.rows))

        def ratio(name):
            job = functools.partial(calls[name], fed)
            seconds = harness.seconds(job) if fed.rows > USUAL else warm(job, 0.02)
            return seconds / floor(*features[name].passes.items())

        name = max(names, key=ratio)
        return cell(column, *later_call(features[name], calls[name], network, column), name)

    return {column: worst(column) for column in ARRAYS[1:] if column in features[names[0]].columns}


def feature_rows(catalogue):
    """Each row's name, and a function that measures its cells."""
    rows = {feature.name: functools.partial(cells, feature, catalogue) for feature in catalogue}
    learning = [name for name in monitors.names() if monitors.get(name, catalogue.model).needs_fit]
    worst = functools.partial(worst_cells, catalogue=catalogue)
    rows["worst monitor, fit"] = functools.partial(worst, catalogue.monitor_fit, learning)
    rows["worst monitor"] = functools.partial(worst, catalogue.monitor, monitors.names())
    # Training comes last: on a PyDataset, TensorFlow lowers malloc's trim threshold for good.
    return sorted(rows.items(), key=lambda row: row[0].endswith("ensemble, fit"))


def command_rows(catalogue):
    """The same for whole commands. Those that need several rows get `SMALL` in place of one."""
    folder = catalogue.folder
    catalogue.model.save(folder / "model.keras")

    def run(*words):
        job = functools.partial(subprocess.run, cwd=folder, check=True, capture_output=True)
        return harness.seconds(lambda: job([sys.executable, *words]))

    @functools.cache
    def loading():
        return median_of(lambda: run("-c", LOADING, "model.keras"), 12)

    def measure(words, passes, fewest):
        found = {}
        for column, rows in zip(ARRAYS[1:], (fewest, USUAL, 10 * USUAL), strict=True):
            x, y, _ = catalogue.network.fed(rows)
            np.save(folder / "x.npy", x)
            np.savez(folder / "data.npz", x_train=x, y_train=y, x_test=x, y_test=y)
            seconds = run("-m", "uncertainty_suite", *words.split())
            floor = loading() + least(passes, rows) + sum(each.start for each in passes)
            notes = [f"{rows} rows"] * (rows == SMALL) + [f"{seconds:.1f} s"]
            found[column] = f"{seconds / floor:.1f} ({', '.join(notes)})"
        return found

    for words, passes, fewest in (
        (f"quantify model.keras x.npy -q mi -n {SAMPLES} -o scores.csv", catalogue.sampling, 1),
        ("drift compare x.npy x.npy --model model.keras", {catalogue.forward: 2}, SMALL),
        (
            "benchmark -nn model.keras -d data.npz --ood x.npy",
            catalogue.benchmark_passes("all"),
            SMALL,
        ),
    ):
        yield f"`{words.split()[0]}` command", functools.partial(measure, words, passes, fewest)


def table(names, only):
    for name in names:
        network = Network("separable" if name == "commands" else name, 10 * USUAL)
        with tempfile.TemporaryDirectory() as folder:
            rows = command_rows if name == "commands" else feature_rows
            for feature, measure in rows(Catalogue(network, Path(folder))):
                if not only or any(word in feature for word in only):
                    found = measure()
                    yield [network.name, feature, *(found.get(column, "") for column in COLUMNS)]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", default=[*NETWORKS, "commands"])
    parser.add_argument("--only", nargs="+", metavar="FEATURE")
    args = parser.parse_args()
    harness.print_table(["Network", "Feature", *COLUMNS], table(args.names, args.only))
