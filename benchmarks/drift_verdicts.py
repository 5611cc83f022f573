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

LENGTHS = (120, 600, 3000)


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


def clock(e):
    return np.arange(len(e))


def wave(e, periods):
    return np.sin(np.cumsum(2 * np.pi / np.broadcast_to(periods, e.shape)))


def other(e):
    """A second noise, which is independent of the first at any one time."""
    return np.random.default_rng(int(abs(e[0]) * 1e9)).normal(size=len(e))


def heavy(e):
    return stats.t.ppf(stats.norm.cdf(e), 3)


def season(e, period=12):
    return np.resize(other(e)[:period], len(e))


def garch(e, reaction=0.1, memory=0.85):
    variance, values = 1.0, []
    for draw in e.tolist():
        values.append(draw * variance**0.5)
        variance = 1 + reaction * (values[-1] ** 2 - 1) + memory * (variance - 1)
    return np.array(values)


# A kind with a star played no part in the choice of the check's constants.
QUIET = {
    "White noise": lambda e: e,
    "Log-normal noise": np.exp,
    "AR(1), weight 0.9": lambda e: ar(e, 0.9),
    "AR(1), weight 0.9, shocks from t(3)": lambda e: ar(heavy(e), 0.9),
    "AR(1), weight 0.98, under noise of 2": lambda e: ar(e, 0.98) + 2 * other(e),
    "Random walk": np.cumsum,
    "Random walk, steps from t(3)": lambda e: heavy(e).cumsum(),
    "GARCH(0.1, 0.85)": garch,
    "Three cycles of a sine": lambda e: wave(e, len(e) / (3 + e[0] / 10)),
    "Square wave, period about 18": lambda e: np.sign(wave(e, 18 + e[0])) + 0.1 * e,
    "Growth with a season": lambda e: np.exp(2 * clock(e) / len(e) + season(e) / 5 + e / 20),
    "ARMA(1, 1), weights 0.92 and −0.6 *": lambda e: lfilter([1, -0.6], [1, -0.92], e),
    "Prices with GARCH(0.05, 0.94) returns *": lambda e: np.exp(garch(e, 0.05, 0.94).cumsum() / 50),
    "Seasonal AR, weight 0.8 at lag 12 *": lambda e: ar(e, *np.zeros(11), 0.8),
    "Counts with a weekly cycle *": lambda e: stats.poisson.ppf(
        stats.norm.cdf(e), 6 + 4 * wave(e, 7)
    ),
    "A square root under noise *": lambda e: 20 * np.sqrt(clock(e) / len(e)) + e,
}
MONTHS = np.arange(200)
CHANGES = {  # the length, the changes (None for one anywhere), the margin, and the series
    "Drop of 2σ at 28": (100, [28], 5, lambda e, late: e - 2 * late),
    "Shifts of 2.5σ in a season": (
        200,
        [60, 170],
        5,
        lambda e, late: e + 2 * season(e) - 2.5 * late - 2.5 * (MONTHS >= 170),
    ),
    "Fourfold jump in growth": (
        200,
        [185],
        5,
        lambda e, late: np.exp(MONTHS / 80 + season(e) / 8 + e / 10) * (1 + 3 * late),
    ),
    "Slopes 0.1, 0.4, 0.8 under noise of 5": (
        1000,
        [300, 700],
        30,
        lambda e, _: np.repeat([0.1, 0.4, 0.8], [300, 400, 300]).cumsum() + 5 * e,
    ),
    "Mean, by 1σ": (3000, None, 50, lambda e, late: e + late),
    "σ doubles": (3000, None, 50, lambda e, late: e * (1 + late)),
    "σ triples": (200, None, 10, lambda e, late: e * (1 + 2 * late)),
    "Period 40 to 30, noise 0.1": (
        3000,
        None,
        50,
        lambda e, late: wave(e, 40 - 10 * late) + e / 10,
    ),
    "AR weight 0 to 0.7": (3000, None, 50, lambda e, late: np.where(late, ar(e, 0.7), e)),
    "Mean of AR(1) with weight 0.8, by 3σ": (3000, None, 50, lambda e, late: ar(e, 0.8) + 5 * late),
    "Empty cells, 2% to 30%": (
        1000,
        None,
        30,
        lambda e, late: np.where(other(e) > 2.05 - 1.53 * late, np.nan, e),
    ),
    "Growth stops *": (150, None, 10, lambda e, late: e + 0.3 * np.cumsum(~late)),
    "Counts, rate 3 to 6 *": (
        300,
        None,
        10,
        lambda e, late: stats.poisson.ppf(stats.norm.cdf(e), 3 + 3 * late),
    ),
    "A weekly pattern turns over *": (
        350,
        None,
        14,
        lambda e, late: e + 2 * season(e, 7) * (1 - 2 * late),
    ),
}


def locations(x):
    return np.array(drift.ConceptDriftCheckTimeSeries().concept_check(x).locations)


def quiet(args):
    """The share of series with no change that raise any alarm, by their length."""
    rng, rows = np.random.default_rng(101), []
    for name, make in QUIET.items():
        noises = (rng.normal(size=(args.repeats, length)) for length in LENGTHS)
        rows.append([name, *(np.mean([locations(make(e)).size > 0 for e in es]) for es in noises)])
    harness.print_table(["Series with no change", *map(str, LENGTHS)], rows)


def changes(args):
    """The share of changes that are found within a margin."""
    rng, rows = np.random.default_rng(102), []
    for name, (length, fixed, margin, make) in CHANGES.items():
        found, others = [], []
        for e in rng.normal(size=(args.repeats, length)):
            starts = fixed or [rng.integers(length // 5, length - length // 5)]
            misses = abs(locations(make(e, clock(e) >= starts[0]))[:, None] - starts)
            found.append((misses <= margin).any(axis=0))
            others.append(len(misses) > found[-1].sum())
        rows.append([name, length, margin, np.mean(found), np.mean(others)])
    harness.print_table(["Change", "Points", "Margin", "Found", "With another alarm"], rows)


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
        check = drift.ConceptDriftCheckTimeSeries()
        found = check.concept_check(x).locations if len(x) >= 30 else []
        rows.append([name, len(x), len(found), f1(marks.values(), found), f1(marks.values(), [])])
    means = ["mean", "", "", *np.mean([row[3:] for row in rows], axis=0)]
    harness.print_table(["Series", "Points", "Changes", "F1", "F1 of no change"], [*rows, means])


CASES = {case.__name__: case for case in (alarms, run_times, quiet, changes, tcpd)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("cases", nargs="*", default=CASES, help=", ".join(CASES))
    parser.add_argument("--data-folder", default="data", help="holds the folder tcpd")
    parser.add_argument("--repeats", type=int, default=40, help="series of each kind")
    args = parser.parse_args()
    for case in args.cases:
        CASES[case](args)
