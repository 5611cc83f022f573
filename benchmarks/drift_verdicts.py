"""Simulate how often the drift tests are right, and score the series check on real changes."""

import json
from functools import partial

import harness
import numpy as np
from scipy import stats
from scipy.signal import lfilter
from sklearn.decomposition import PCA

from uncertainty_suite import drift

LENGTHS = (120, 600, 3000)
MOST_ALARMS, LEAST_FOUND, LEAST_DROPS_FOUND, MOST_OFF_ERT = 0.1, 0.9, 0.95, 0.15  # the targets


def alarms():
    """The share of 1,000 tests with no drift that raise an alarm at alpha 0.05."""
    rng, rows = np.random.default_rng(1), []
    kinds = {"MMD": partial(drift.KernelMMDDriftDetector, 199), "KS": drift.KSDriftDetector}
    count = harness.size(1000, 2)
    for width, reducer in ((16, None), (16, PCA(2)), (512, None), (512, PCA(2))):
        found = np.zeros(2)
        for seed in range(count):
            x = rng.normal(size=(130, width))
            for index, kind in enumerate(kinds.values()):
                found[index] += kind(reducer=reducer, seed=seed).fit(x[:100]).test(x[100:]).is_drift
        most = 0.05 + 2 * (0.05 * 0.95 / count) ** 0.5  # two standard errors above the promise
        shares = (harness.marked(f"{share:.3f}", share <= most) for share in found / count)
        rows.append([width, "PCA(2)" if reducer else "none", *shares])
    harness.print_table(
        ["Features", "Reducer", *(f"{name} (promised 0.05)" for name in kinds)], rows
    )


def run_times():
    """The mean time to a false alarm over fresh streams, each reference serving 100 of them."""
    rng, rows, streams = np.random.default_rng(1), [], harness.size(100, 1)
    for ert, window, count, width, references in (
        (50, 10, 500, 1, 10),
        (100, 20, 100, 8, 10),
        (100, 10, 1000, 256, 5),
        (500, 20, 1000, 8, 5),
    ):
        means = []
        for seed in range(harness.size(references, 1)):
            detector = drift.OnlineMMDDriftDetector(ert, window, seed=seed)
            detector.fit(rng.normal(size=(count, width)))
            updates = found = 0
            while found < streams:
                updates += 1
                if detector.update(rng.normal(size=width)).is_drift:
                    found += 1
                    detector.reset()
            means.append(updates / found)
        mean, spread = np.mean(means), f"{min(means):.0f} to {max(means):.0f}"
        mean = harness.marked(f"{mean:.0f}", abs(mean / ert - 1) <= MOST_OFF_ERT)
        rows.append([ert, window, f"{count:,} × {width}", streams * len(means), mean, spread])
    mean = f"Mean (target: within {MOST_OFF_ERT:.0%})"
    harness.print_table(["`ert`", "Window", "Reference", "Streams", mean, "By reference"], rows)


def ar(noise, *weights):
    """An autoregressive series. Below, `e` is always the white noise that drives a series."""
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


# Series with no change. A kind with a star played no part in the choice of the check's constants.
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
# For each kind of change: the length, where it changes (None for once, anywhere), the margin, and
# the series as a function of the noise and of a mask that is true from the first change on.
CHANGES = {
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


def quiet():
    """The share of series with no change that raise any alarm, by their length."""
    rng, found = np.random.default_rng(101), {}
    for name, make in QUIET.items():
        noises = (rng.normal(size=(harness.size(40, 1), length)) for length in LENGTHS)
        found[name] = [np.mean([locations(make(e)).size > 0 for e in each]) for each in noises]
    missed = {name: shares for name, shares in found.items() if max(shares) > MOST_ALARMS}
    if others := [shares for name, shares in found.items() if name not in missed]:
        missed[f"The worst of {len(others)} kinds that meet the target"] = np.max(others, axis=0)
    rows = [
        [name, *(harness.marked(f"{share:.3g}", share <= MOST_ALARMS) for share in shares)]
        for name, shares in missed.items()
    ]
    title = f"Series with no change: share with an alarm (target {MOST_ALARMS})"
    harness.print_table([title, *(f"{length:,} points" for length in LENGTHS)], rows)


def changes():
    """The share of changes that are found within a margin."""
    rng, rows = np.random.default_rng(102), []
    for name, (length, fixed, margin, make) in CHANGES.items():
        found, others = [], []
        for e in rng.normal(size=(harness.size(40, 1), length)):
            starts = fixed or [rng.integers(length // 5, length - length // 5)]
            misses = abs(locations(make(e, clock(e) >= starts[0]))[:, None] - starts)
            found.append((misses <= margin).any(axis=0))
            others.append(len(misses) > found[-1].sum())
        share, target = np.mean(found), LEAST_DROPS_FOUND if "Drop" in name else LEAST_FOUND
        cells = harness.marked(f"{share:.3g}", share >= target), target, np.mean(others)
        rows.append([name, f"{length:,}", margin, *cells])
    harness.print_table(["Change", "Points", "Margin", "Found", "Target", "Another alarm"], rows)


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


def tcpd():
    """F1 on the real, univariate and complete series of the Turing Change Point Dataset."""
    folder, rows = harness.options.data_folder / "tcpd", []
    for name, marks in json.loads((folder / "annotations.json").read_text()).items():
        x, *others = (s["raw"] for s in json.loads((folder / f"{name}.json").read_text())["series"])
        if others or None in x or name.startswith("quality_control"):
            continue
        check = drift.ConceptDriftCheckTimeSeries()
        found = check.concept_check(x).locations if len(x) >= 30 else []  # too short to check
        rows.append([len(found) > 0, f1(marks.values(), found), f1(marks.values(), [])])
    flagged, ours, no_change = np.transpose(rows)
    header = ["Real series", "With a change found", "Mean F1", "Mean F1 of finding no change"]
    harness.print_table(header, [[len(rows), int(flagged.sum()), ours.mean(), no_change.mean()]])


if __name__ == "__main__":
    harness.main(alarms, run_times, quiet, changes, tcpd)
