"""Time the drift tests and the drift report beside TorchDrift, MindArmour and NannyML."""

import contextlib
import importlib.util
import os
import sys
import tempfile
import tracemalloc
import types
from functools import cache, partial
from pathlib import Path

import harness
import numpy as np
import pandas as pd

# Each test's name, its peer, the target at its first size, and its sizes. A size is the rows of
# both samples and their columns or, for a series, its points and columns.
TESTS = {
    "mmd": ("MMD test", "TorchDrift", 50, [(1000, 1000, 128), (300, 170, 20)]),
    "ks": ("KS test", "TorchDrift", 2, [(1000, 1000, 128), (5000, 10, 32), (8000, 3000, 500)]),
    "series": ("Changes in a series", "MindArmour", 2, [(20_000, 1), (5000, 5)]),
}
CHUNK, REPORT_TARGET = 5000, 5
ANSWERS = ("employed", "predicted_probability", "prediction")


def sizes_of(case):
    return harness.size(TESTS[case][3], [(600, 1) if case == "series" else (30, 30, 4)])


def samples(n, m, width):
    rng = np.random.default_rng(0)
    return rng.standard_normal((n, width), "float32"), rng.standard_normal((m, width), "float32")


def series(length, columns):
    return np.random.default_rng(0).normal(size=(length, columns))


def our_test(case, size):
    """A function that fits and tests on Gaussian data of this size."""
    from uncertainty_suite import drift

    if case == "series":
        return partial(drift.ConceptDriftCheckTimeSeries().concept_check, series(*size))
    x, y = samples(*size)
    kind = drift.KernelMMDDriftDetector if case == "mmd" else drift.KSDriftDetector
    return lambda: kind(seed=0).fit(x).test(y)


def peer_test(case, size):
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


def time_tests(side):
    """For each test, the warm seconds at each of its sizes."""
    make, found = {"ours": our_test, "peer": peer_test}[side], {}
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):  # MindArmour writes
        for case in TESTS:
            calls = [make(case, size) for size in sizes_of(case)]
            if (side, case) == ("peer", "mmd"):  # it is slow, so a small test warms it up
                make(case, (30, 30, 4))()
                found[case] = [harness.seconds(call) for call in calls]
            else:
                found[case] = [harness.warm_seconds(call, 5) for call in calls]
    return found


def census():
    """The reference year of the employment table, and the later years."""
    table = pd.read_parquet(harness.options.data_folder / "employment.parquet")
    rows = harness.size(None, 3 * CHUNK)
    return table[table["year"] == 2015][:rows], table[table["year"] > 2015][:rows]


def our_report():
    from uncertainty_suite import drift

    reference, new = census()
    columns = dict(zip(("label", "probability", "prediction"), ANSWERS, strict=True))
    return harness.warm_seconds(lambda: drift.report(reference, new, CHUNK, **columns))


def nannyml_report():
    """With one test for each column, and without the usage statistics that it would send."""
    os.environ["NML_DISABLE_USAGE_LOGGING"] = "1"
    import nannyml as nml

    reference, new = census()
    features = [name for name in reference if name not in ("id", "year", *ANSWERS)]
    columns = dict(zip(("y_true", "y_pred_proba", "y_pred"), ANSWERS, strict=True))
    methods = {"continuous_methods": ["jensen_shannon"], "categorical_methods": ["jensen_shannon"]}

    def work():
        drift = nml.UnivariateDriftCalculator(features, chunk_size=CHUNK, **methods)
        drift.fit(reference).calculate(new)
        task = {"problem_type": "classification_binary", "chunk_size": CHUNK}
        nml.CBPE(metrics=["accuracy", "roc_auc"], **columns, **task).fit(reference).estimate(new)

    return harness.warm_seconds(work, repeats=1)


def peers():
    """The MMD and KS tests, the check of a series, and the report."""
    ours, theirs = harness.call(time_tests, "ours"), harness.call(time_tests, "peer", peer="torch")
    speeds = []
    for case, (job, peer, target, _) in TESTS.items():
        for index, (*rows, columns) in enumerate(sizes_of(case)):
            size = f"{' + '.join(f'{count:,}' for count in rows)} rows of {columns}"
            figures = theirs[case][index], ours[case][index], None if index else target
            speeds.append(harness.Speed(job, size, peer, *figures))
    times = harness.call(nannyml_report, peer="nannyml"), harness.call(our_report)
    speeds.append(harness.Speed("Drift report", "census table", "NannyML", *times, REPORT_TARGET))
    harness.print_speeds(speeds)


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
        rows, columns = harness.size((rows, columns), (100, 1))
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


if __name__ == "__main__":
    harness.main(peers, growth)
