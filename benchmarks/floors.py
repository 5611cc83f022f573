"""Time each feature beside its floor: the passes of the network that it cannot avoid.

    python benchmarks/floors.py [images] [table] [--only WORD ...]

Each cell is our time over the floor's, on TensorFlow, for each network in turn. A pass is a
compiled call of the plain network, with or without XLA, at its best batch size. For a data set the
floor includes reading it, and for a first call tracing the network once. `--only` keeps the rows
whose names contain one of its words.
"""

import argparse
import math
import tempfile
from pathlib import Path

import harness
from floors_features import COLUMNS, Catalogue
from floors_networks import NETWORKS, Network
from floors_passes import USUAL, reading, warm

FEEDS = {
    "1 row": (1, "arrays"),
    "1,000": (USUAL, "arrays"),
    "10,000": (10 * USUAL, "arrays"),
    "`tf.data`": (USUAL, "tf.data"),
    "`PyDataset`": (USUAL, "PyDataset"),
}
HEADER = ["Feature", *COLUMNS, "1 row, ms"]


def seconds_of(floor, rows):
    return sum(times * each.seconds(rows) for each, times in floor.items())


def measure(feature, catalogue):
    """The feature's ratio in each of its columns, and the milliseconds for one row."""
    model, calls = feature.model(), []

    def first_call():
        calls.append(feature.start(model))
        calls[0](catalogue.usual)

    floor = seconds_of(feature.floor, USUAL) + seconds_of(feature.floor_of_start or {}, USUAL)
    tracing = sum(each.start for each in feature.floor)
    found = {COLUMNS[0]: harness.seconds(first_call) / (floor + tracing)}
    for column in feature.columns[1:]:
        rows, interface = FEEDS[column]
        fed = catalogue.network.fed(rows, interface)
        floor = seconds_of(feature.floor, rows)
        floor += feature.readings * reading(catalogue.network, interface)
        seconds = warm(lambda fed=fed: calls[0](fed), 0.1, long=2 if rows > USUAL else math.inf)
        found[column] = seconds / floor
        if rows == 1:
            found[HEADER[-1]] = 1000 * seconds
    return found


def rows(names=tuple(NETWORKS), only=None):
    """A row for each feature, whose cells hold a figure for each network that it applies to."""
    results = {}
    for name in names:
        with tempfile.TemporaryDirectory() as folder:
            catalogue = Catalogue(Network(name, 10 * USUAL), Path(folder))
            for feature in catalogue:
                if not only or any(word in feature.name for word in only):
                    results.setdefault(feature.name, []).append(measure(feature, catalogue))
    for feature, found in results.items():
        cells = (
            [f"{each[column]:.1f}" for each in found if column in each] for column in HEADER[1:]
        )
        yield [feature, *map("; ".join, cells)]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", default=list(NETWORKS))
    parser.add_argument("--only", nargs="+", metavar="WORD")
    harness.add_options(parser)
    args = parser.parse_args()
    if args.quick:
        args.names, args.only = args.names[-1:], ["judge"]
    harness.print_table(HEADER, rows(args.names, args.only))
