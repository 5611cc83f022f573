"""Simulate how often the drift tests are right, and score the series check on real change points.

python benchmarks/drift_verdicts.py [alarms run_times quiet changes tcpd] --data-folder data
"""

import argparse
import json
from functools import partial
from pathlib import Path

import harness
import numpy as np
from scipy import stats
from scipy.signal import lfilter
from sklearn.decomposition import PCA

from uncertainty_suite import drift

TIMES = np.arange(3000)


def alarms(args):
    """The share of 1,000 tests with no drift that raise an alarm at alpha 0.05."""
    rng, rows = np.random.default_rng(1), []
    kinds = {"MMD": partial(drift.KernelMMDDriftDetector, 199), "KS": drift.KSDriftDetector}
    for width, reducer in ((16, None), (16, PCA(2)), (512, None), (512, PCA(2))):
        found = np.zeros(2)
        for seed in range(1000):
            x = rng.normal(size=(130, width))
            for index, kind in enumerate(kinds.values()):
                found[index] += kind(reducer=reducer, seed=seed).fit(x[:100]).test(x[100:]).is_drift
        rows.append([width, "PCA(2)" if reducer else "none", *(found / 1000)])
    harness.print_table(["Features", "Reducer", *kinds], rows)


def run_times(args):
    """The mean time to a false alarm over fresh streams, each reference serving 100 of them."""
    rng, rows = np.random.default_rng(1), []
    for ert, window, count, width, reducer, references in (
        (50, 10, 500, 1, None, 10),
        (100, 20, 100, 8, None, 10),
        (100, 10, 1000, 256, None, 5),
        (100, 10, 1000, 256, PCA(2), 5),
        (500, 20, 1000, 8, None, 8),
    ):
        means = []
        for seed in range(references):
            detector = drift.OnlineMMDDriftDetector(ert, window, reducer=reducer, seed=seed)
            detector.fit(rng.normal(size=(count, width)))
            updates = found = 0
            while found < 100:
                updates += 1
                if detector.update(rng.normal(size=width)).is_drift:
                    found += 1
                    detector.reset()
            means.append(updates / found)
        setting = f"{count} × {width}" + (", PCA(2)" if reducer else "")
        spread = f"{min(means):.0f} to {max(means):.0f}"
        rows.append([ert, window, setting, 100 * references, f"{np.mean(means):.0f}", spread])
    harness.print_table(["ert", "Window", "Reference", "Streams", "Mean", "By reference"], rows)


def ar(noise, *weights):
    return lfilter([1], [1, *np.negative(weights)], noise)


def wave(periods):
    return np.sin(np.cumsum(2 * np.pi / np.broadcast_to(periods, TIMES.shape)))


QUIET = {
    "White noise": lambda e: e,
    "Log-normal noise": np.exp,
    "AR(1), weight 0.5": lambda e: ar(e, 0.5),
    "AR(1), weight 0.9": lambda e: ar(e, 0.9),
    "AR(2), weights 1.5 and −0.75": lambda e: ar(e, 1.5, -0.75),
    "Random walk": np.cumsum,
    "Sine, period about 40": lambda e: wave(40 + 3 * e[0]),
    "Sine, period 50, noise 0.3": lambda e: wave(50) + 0.3 * e,
    "Sine, period 500, noise 0.1": lambda e: wave(500) + 0.1 * e,
    "Square wave, period about 70": lambda e: np.sign(wave(70 + e[0])) + 0.1 * e,
    "AR(1), weight 0.9, shocks from t(3)": lambda e: ar(stats.t.ppf(stats.norm.cdf(e), 3), 0.9),
    "AR(1), weight 0.95, under noise of 3": lambda e: ar(e, 0.95) + 3 * np.roll(e, 1500),
    "ARMA(1, 1), weights 0.92 and −0.6": lambda e: lfilter([1, -0.6], [1, -0.92], e),
    "AR(1), weight 0.98, under noise of 2": lambda e: ar(e, 0.98) + 2 * np.roll(e, 1500),
    "Random walk, steps from t(3)": lambda e: np.cumsum(stats.t.ppf(stats.norm.cdf(e), 3)),
    "Sine, period about 1,000": lambda e: wave(1000 + 30 * e[0]),
}
CHANGES = {
    "Mean, by 1σ": lambda e, late: e + late,
    "Mean, by 2σ": lambda e, late: e + 2 * late,
    "Variance, σ doubles": lambda e, late: e * (1 + late),
    "Period 40 to 20, noise 0.3": lambda e, late: wave(np.where(late, 20, 40)) + 0.3 * e,
    "Period 40 to 30, noise 0.1": lambda e, late: wave(np.where(late, 30, 40)) + 0.1 * e,
    "AR weight 0 to 0.9": lambda e, late: np.where(late, ar(e, 0.9), e),
    "AR weight 0.5 to −0.5": lambda e, late: np.where(late, ar(e, -0.5), ar(e, 0.5)),
    "AR weight 0 to 0.8": lambda e, late: np.where(late, ar(e, 0.8), e),
    "AR weight 0 to 0.7": lambda e, late: np.where(late, ar(e, 0.7), e),
    "Mean of AR(1) with weight 0.8, by 3σ": lambda e, late: ar(e, 0.8) + 5 * late,
}


def locations(x):
    return np.array(drift.ConceptDriftCheckTimeSeries().concept_check(x).locations)


def quiet(args):
    """The share of stationary series with any alarm."""
    noise = np.random.default_rng(101).normal(size=(args.repeats, 3000))
    rows = [[name, np.mean([locations(f(e)).size > 0 for e in noise])] for name, f in QUIET.items()]
    harness.print_table(["Series with no change", "Share with an alarm"], rows)


def changes(args):
    """The share of changes that are found within half a window."""
    rng, rows = np.random.default_rng(102), []
    for name, make in CHANGES.items():
        starts = rng.integers(300, 2700, args.repeats)
        misses = [abs(locations(make(rng.normal(size=3000), at <= TIMES)) - at) for at in starts]
        found = np.array([(miss <= 50).any() for miss in misses])
        rows.append([name, found.mean(), np.mean(np.array(list(map(len, misses))) > found)])
    harness.print_table(["Change", "Found", "With another alarm"], rows)


def f1(annotations, found, margin=5):
    """Van den Burg and Williams's F1: precision against anyone's marks, and the mean recall."""

    def matched(marks):
        free, count = {0, *found}, 0
        for mark in sorted(marks):
            nearest = min(sorted(free), key=lambda index: abs(index - mark), default=np.inf)
            if abs(nearest - mark) <= margin:
                free.remove(nearest)
                count += 1
        return count

    each = [{0, *marks} for marks in annotations]
    precision = matched(set().union(*each)) / len({0, *found})
    recall = np.mean([matched(marks) / len(marks) for marks in each])
    return 2 * precision * recall / (precision + recall)


def tcpd(args):
    """The real, univariate and complete series. One under 30 points counts as having no change."""
    folder, rows = Path(args.data_folder) / "tcpd", []
    for name, marks in json.loads((folder / "annotations.json").read_text()).items():
        x, *others = (s["raw"] for s in json.loads((folder / f"{name}.json").read_text())["series"])
        if others or None in x or name.startswith("quality_control"):
            continue
        check = drift.ConceptDriftCheckTimeSeries.for_length(len(x))
        found = check.concept_check(x).locations if len(x) >= 30 else []
        rows.append([name, len(x), len(found), f1(marks.values(), found), f1(marks.values(), [])])
    means = ["mean", "", "", *np.mean([row[3:] for row in rows], axis=0)]
    harness.print_table(["Series", "Points", "Changes", "F1", "F1 of no change"], [*rows, means])


CASES = {case.__name__: case for case in (alarms, run_times, quiet, changes, tcpd)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("cases", nargs="*", default=CASES, help=", ".join(CASES))
    parser.add_argument("--data-folder", default="data", help="holds the folder tcpd")
    parser.add_argument("--repeats", type=int, default=100, help="series of each kind")
    args = parser.parse_args()
    for case in args.cases:
        CASES[case](args)
