"""Time the drift tests beside TorchDrift and MindArmour.

python benchmarks/drift_speed.py [mmd ks series scaling growth memory stream experiment]
"""

import argparse
import contextlib
import importlib.util
import sys
import tempfile
import tracemalloc
import types
from functools import cache, partial
from pathlib import Path

import harness
import numpy as np
import pandas as pd

TARGETS = {"mmd": 50, "ks": 2, "series": 2}
SIZES = {
    "mmd": [(1000, 1000, 128), (300, 170, 20)],
    "ks": [(1000, 1000, 128), (5000, 10, 32), (8000, 3000, 500)],
    "series": [(20000, 1), (1259, 1), (5000, 5)],
}


def samples(n, m, width):
    rng = np.random.default_rng(0)
    return rng.standard_normal((n, width), "float32"), rng.standard_normal((m, width), "float32")


def series(length, columns):
    return np.random.default_rng(0).normal(size=(length, columns))


def ours(case, size):
    from uncertainty_suite import drift

    if case == "series":
        return partial(drift.ConceptDriftCheckTimeSeries().concept_check, series(*size))
    x, y = samples(*size)
    kind = drift.KernelMMDDriftDetector if case == "mmd" else drift.KSDriftDetector
    return lambda: kind(seed=0).fit(x).test(y)


def peer(case, size):
    if case == "series":
        return partial(mindarmour_check().concept_check, series(*size))
    import torch
    from torchdrift import detectors

    x, y = map(torch.from_numpy, samples(*size))
    detector = (detectors.KernelMMDDriftDetector if case == "mmd" else detectors.KSDriftDetector)()
    return lambda: (detector.fit(x), detector.compute_p_value(y))


@cache
def mindarmour_check():
    """MindArmour's check, past the `__init__` files that import MindSpore, and with no plot."""
    root = Path(importlib.util.find_spec("mindarmour").origin).parent
    for name in ("", ".utils", ".reliability", ".reliability.concept_drift"):
        package = sys.modules[f"mindarmour{name}"] = types.ModuleType(f"mindarmour{name}")
        package.__path__ = [str(root.joinpath(*name.split(".")))]
    module = importlib.import_module(f"{package.__name__}.concept_drift_check_time_series")
    module._result_save = lambda *arguments: None
    return module.ConceptDriftCheckTimeSeries()


def measure(side, case):
    """In a fresh process: the first call at the first size, then the warm time at each size."""
    make = {"ours": ours, "peer": peer}[side]
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        if case == "memory":
            seconds = harness.seconds(ours("mmd", (20000, 20000, 128)))
            return [seconds, harness.peak_megabytes()]
        calls = [make(case, size) for size in SIZES[case]]
        first = harness.seconds(calls[0])
        if first > 5:
            return [first, first, *(harness.warm_seconds(call, 1) for call in calls[1:])]
        return [first, *(harness.warm_seconds(call, 5) for call in calls)]


def compare(case):
    peers = ["torchdrift==0.1.0.post1", "mindarmour==2.0.0"]
    python = harness.torch_python(["matplotlib", "numba"], no_deps=peers)
    mine = harness.run(__file__, "--side", "ours", case)
    theirs = harness.run(__file__, "--side", "peer", case, python=python)
    labels = [f"{SIZES[case][0]}, first call", *map(str, SIZES[case])]
    rows = [
        [label, b, a, f"{b / a:.3g}×"] for label, a, b in zip(labels, mine, theirs, strict=True)
    ]
    rows[1][-1] = harness.verdict(theirs[1] / mine[1], TARGETS[case])
    harness.print_table([case, "Peer (s)", "Ours (s)", "Speed-up"], rows)


def scaling():
    times = {n: harness.warm_seconds(ours("series", (n, 1)), 1) for n in (20_000, 200_000)}
    harness.print_table(["Points", "Seconds"], times.items())


def text_table(rows, columns, first):
    rng = np.random.default_rng(first)
    codes = rng.integers(first, first + 200, (rows, columns))
    return pd.DataFrame(np.char.add("c", codes.astype(str)))


def growth():
    """Each detector's fit and test at a usual size, and at ten times the rows or columns."""
    from uncertainty_suite import drift

    def numbers(rows, columns, first):
        return np.random.default_rng(first).normal(first / 1000, size=(rows, columns))

    def batch(kind):
        return lambda old, new: kind(seed=0).fit(old).test(new)

    def online(old, new):
        return list(map(drift.OnlineMMDDriftDetector(100, seed=0).fit(old).update, new[:100]))

    def check(old, _):
        return drift.ConceptDriftCheckTimeSeries().concept_check(old)

    table = []
    for name, run, make, rows, columns in (
        ("KS, numbers", batch(drift.KSDriftDetector), numbers, 1000, 30),
        ("KS, drifted text", batch(drift.KSDriftDetector), text_table, 500, 3),
        ("MMD, numbers", batch(drift.KernelMMDDriftDetector), numbers, 500, 30),
        ("MMD, drifted text", batch(drift.KernelMMDDriftDetector), text_table, 500, 3),
        ("Online MMD", online, numbers, 1000, 30),
        ("Time series", check, numbers, 2000, 3),
    ):
        table.append([name, f"{rows:,} × {columns}"])
        run(make(200, 2, 0), make(200, 2, 100))
        for size in ((rows, columns), (10 * rows, columns), (rows, 10 * columns)):
            call = partial(run, make(*size, 0), make(*size, 100))
            seconds = harness.seconds(call)
            tracemalloc.start()
            call()
            table[-1].append(f"{seconds:.2g} s, {tracemalloc.get_traced_memory()[1] / 1e6:.0f} MB")
            tracemalloc.stop()
    harness.print_table(["Detector", "Size", "At that size", "10× rows", "10× columns"], table)


def memory():
    seconds, megabytes = harness.run(__file__, "--side", "ours", "memory")
    print(f"MMD on 20,000 + 20,000 rows: {seconds:.1f} s, {megabytes:.0f} MB (target under 2,000)")


def stream():
    from uncertainty_suite import drift

    x, y = samples(2000, 1000, 128)
    detector = drift.OnlineMMDDriftDetector(seed=0)
    fit = harness.seconds(lambda: detector.fit(x))
    each = harness.seconds(lambda: list(map(detector.update, y))) / len(y)
    print(f"Online MMD, 2,000 × 128 reference: fit {fit:.2f} s, update {each * 1e6:.0f} µs")


def experiment():
    from uncertainty_suite import drift

    for rows in (1000, 10000):
        x, y = samples(rows, rows, 64)
        trial = drift.DriftDetectionExperiment(drift.KernelMMDDriftDetector(seed=0))
        seconds = harness.seconds(partial(trial.post_training(x).evaluate, y, y + 1))
        print(f"MMD experiment, {rows:,} × 64 reference, 50 runs: {seconds:.2f} s")


CASES = {case: partial(compare, case) for case in SIZES}
CASES |= {
    "scaling": scaling,
    "growth": growth,
    "memory": memory,
    "stream": stream,
    "experiment": experiment,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("cases", nargs="*", default=CASES, help=", ".join(CASES))
    parser.add_argument("--side", choices=("ours", "peer"), help=argparse.SUPPRESS)
    args = parser.parse_args()
    for case in args.cases:
        if args.side:
            harness.answer(measure(args.side, case))
        else:
            CASES[case]()
