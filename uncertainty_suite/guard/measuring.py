"""Measure a guard's promises on labelled rows, and test whether chance explains a miss."""

import math
from typing import TYPE_CHECKING, Any

import numpy as np

from uncertainty_suite import metrics
from uncertainty_suite.calibration.groups import listed
from uncertainty_suite.calibration.ranks import share_rank
from uncertainty_suite.core import trees
from uncertainty_suite.guard.deciding import Task, task_of
from uncertainty_suite.guard.evaluation import Evaluation
from uncertainty_suite.guard.state import GuardState
from uncertainty_suite.guard.verdict import REASONS, Verdict
from uncertainty_suite.metrics.by_class import named_shares
from uncertainty_suite.metrics.intervals import rate_interval
from uncertainty_suite.metrics.layout import IGNORED

if TYPE_CHECKING:
    import pandas as pd

_CHANCE = 0.01  # a miss that is less likely than this breaks a promise
# A class whose sets surely miss this many times as often as `alpha` gets a warning, even where the
# luck of few calibration rows explains it.
_FAR = 1.5
_CAUSES = "Either these rows are unlike the calibration rows, or the model was trained on those."


def measure_promises(
    guard: GuardState, verdict: Verdict, y: np.ndarray, ood: Verdict | None
) -> Evaluation:
    """Compare a verdict with its labels. `ood` is that on inputs which should raise the alarm."""
    import pandas as pd

    task = task_of(guard)
    if not (valid := verdict.reason != "invalid").any():
        raise ValueError("Expected some valid inputs, but all hold or give NaN or infinity.")
    fields = trees.take_rows(verdict.to_dict(), valid)
    real = ~np.isnan(fields["uncertainty"]) if verdict.uncertainty.ndim > 1 else None
    like = fields["probabilities" if guard.is_classifier else "prediction"]
    truth = task.truth(y[valid], like, real, guard.ignore_class)
    accepted, calibrated = fields["accepted"], guard.rows_["thresholds"]
    covered, summary, by_class, notes = (
        _of_classes(guard, task, fields, truth)
        if guard.is_classifier
        else _of_values(fields, truth)
    )
    summary["accepted"] = float(verdict.accepted.mean())

    rows = {"coverage": _row(1 - trees.row_means(covered), guard.alpha, calibrated, of_hits=True)}
    if guard.monitor_ is not None:
        rows["false_alarm_rate"] = _row(fields["is_ood"], guard.false_alarm_rate, calibrated)
    if guard.is_classifier or guard.tolerance is not None:
        errors = trees.row_means(task.errors(fields, truth))
        summary |= {"error": _mean(errors), "accepted_error": _mean(errors[accepted])}
        if guard.max_error is not None:
            rows["accepted_error"] = _row(errors[accepted], guard.max_error)
    scores = {"normal": fields["ood_score"]}
    if ood is not None and len(ood):
        scores["OOD"], summary["ood_alarms"] = ood.ood_score, float(ood.is_ood.mean())
    table = pd.DataFrame.from_dict(rows, orient="index").rename_axis("promise")
    broken = [
        f"The promise on {name} is broken: {row.measured:.1%} against {row.promised:.1%}. "
        + _CAUSES
        for name, row in table[table.status == "broken"].iterrows()
    ]
    reasons = {name or "accepted": float(np.mean(verdict.reason == name)) for name in REASONS}
    threshold = None if guard.monitor_ is None else guard.monitor_.threshold
    notes = broken + notes
    return Evaluation(table, by_class, summary, reasons, notes, _settings(guard), scores, threshold)


def _row(
    misses: np.ndarray, level: float, calibrated: int | None = None, of_hits: bool = False
) -> dict[str, Any]:
    """The table's row for a promise that at most the share `level` of the inputs miss.

    Args:
        misses: For each input, 1 if it misses; for a map, the share of its positions that do.
        calibrated: How many rows set the threshold, if it keeps its promise only on average.
        of_hits: Show the share that does not miss, as a coverage does.
    """
    misses = misses[~np.isnan(misses)]
    count, total, rate = round(float(misses.sum())), len(misses), _mean(misses)
    low, high = rate_interval(count, total) if total else (math.nan, math.nan)
    status = _status(rate, total, level, calibrated)
    if of_hits:
        level, rate, low, high = 1 - level, 1 - rate, 1 - high, 1 - low
    found = {"promised": level, "measured": rate, "low": low, "high": high}
    return found | {"inputs": total, "status": status}


def _status(rate: float, total: int, level: float, calibrated: int | None, tests: int = 1) -> str:
    """Whether `total` inputs that miss at this `rate` break a promise, which is one of `tests`.

    A threshold from so many `calibrated` rows keeps its level only on average. Its own rate has a
    Beta distribution, which widens what chance can explain.
    """
    from scipy import stats

    if not rate > level:
        return "kept" if rate <= level else "not measured"
    law, shape = stats.binom, [level]
    if calibrated is not None:
        rank = share_rank(calibrated, 1 - level)
        law, shape = stats.betabinom, [max(calibrated + 1 - rank, 1), rank]
    chance = law.sf(round(rate * total) - 1, total, *shape)
    return "within chance" if chance >= _CHANCE / tests else "broken"


def _of_classes(
    guard: GuardState, task: Task, fields: dict[str, np.ndarray], truth: np.ndarray
) -> tuple[Any, ...]:
    """Where the sets hold the truth, the summary, the table by class, and the warnings."""
    probs, sets, counts = fields["probabilities"], fields["sets"], truth != IGNORED
    holds = np.take_along_axis(sets, truth[..., None], axis=-1)[..., 0]
    rows = counts.any(axis=-1) if guard.multi_label_ else counts
    decisions = truth[rows], probs[rows]
    accepted = np.broadcast_to(fields["accepted"], rows.shape[::-1]).T[rows]
    ignored: dict[str, Any] = {"ignore_class": None if counts[rows].all() else IGNORED}
    table = metrics.class_table(*decisions, sets[rows], accepted, **ignored)
    summary = {
        "accuracy": metrics.accuracy(*decisions, **ignored),
        "calibration_error": metrics.calibration_error(*decisions, **ignored),
        "set_size": metrics.set_size(sets[counts]),
    }
    shared = guard.shared_classes_
    numbers = [int(str(name).split()[0]) for name in table.index]
    has_own = ~np.isin(numbers, shared) & bool(guard.by_class)
    table.insert(2, "promised", np.where(has_own, 1 - guard.alpha, np.nan))
    table["status"], notes = "not promised", []
    if guard.by_class:
        notes = _test_classes(guard, table, task.rows_by_class(truth, probs.shape[-1]))
    untested = table.drop(columns="coverage") if guard.by_class else table
    notes += metrics.class_failures(untested, 1 - guard.alpha, guard.max_error)
    if shared:
        notes.append(
            f"The classes {listed(shared)} had too few calibration rows for a threshold of their "
            "own. They share one, which promises nothing for each of them."
        )
    return np.where(counts, holds, np.nan), summary, table, notes


def _test_classes(guard: GuardState, table: "pd.DataFrame", rows: np.ndarray) -> list[str]:
    """Fill in the `status` of each class, from its `rows_by_class`, and say what is amiss."""
    alpha, has_own, notes = guard.alpha, table.promised.notna().to_numpy(), []
    tests, is_far = int(has_own.sum()), np.zeros(len(table), bool)
    for place, number in enumerate(np.flatnonzero(rows)):
        measured = 1 - table.coverage.iloc[place], rows[number]
        if has_own[place]:
            status = _status(*measured, alpha, guard.class_rows_[number], tests)
            table.loc[table.index[place], "status"] = status
        is_far[place] = _status(*measured, _FAR * alpha, None, len(table)) == "broken"
    if (is_broken := table.status == "broken").any():
        notes.append(
            f"The promise to cover {1 - alpha:.1%} of each class is broken: the sets cover "
            f"{named_shares(table.coverage[is_broken].sort_values())}. {_CAUSES}"
        )
    if (is_unlucky := is_far & ~is_broken).any():
        notes.append(
            f"The sets cover only {named_shares(table.coverage[is_unlucky].sort_values())}, which "
            "the luck of few calibration rows can explain. Calibrate with more rows of theirs."
        )
    return notes


def _of_values(fields: dict[str, np.ndarray], truth: np.ndarray) -> tuple[Any, ...]:
    """As `_of_classes`, for intervals. A regressor has no table by class, and no warnings."""
    counts = ~np.isnan(truth)
    values, lower, upper = (fields[name] for name in ("prediction", "lower", "upper"))
    summary = {
        "rmse": math.sqrt(_mean(np.square(values - truth))),
        "width": metrics.interval_width(lower[counts], upper[counts]),
    }
    return np.where(counts, (lower <= truth) & (truth <= upper), np.nan), summary, None, []


def _mean(values: np.ndarray) -> float:
    """The mean of the values that are not NaN; NaN if there are none."""
    return float(trees.row_means(values.astype(float)[None])[0])


def _settings(guard: GuardState) -> dict[str, str]:
    monitor, abstainer, rows = guard.monitor_, guard.abstainer_, guard.rows_
    settings = {
        "Model": getattr(guard.model, "name", type(guard.model).__name__),
        "Calibration": f"{rows['fits']:,} rows for the fits, {rows['thresholds']:,} for thresholds",
        "Monitor": f"{monitor.name}, with alarms above {monitor.threshold:.4g}" if monitor else "",
    }
    if guard.is_classifier:
        settings["Scaler"] = (
            guard.scaler_.name if guard.scaler_ else "None, as no scaler improved the log loss"
        )
    if guard.tolerance is not None:
        settings["Tolerance"] = f"A value is wrong if it is off by more than {guard.tolerance:g}"
    if abstainer is not None:
        settings["Abstainer"] = (
            f"Unsure above {abstainer.threshold_:.4g}, with confidence {guard.confidence:.0%}"
        )
    return {name: text for name, text in settings.items() if text}
