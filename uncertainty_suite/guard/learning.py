"""The steps of `Guard.calibrate`. Each sets some of the guard's learned attributes.

The rows are divided at random. The first part fits what has parameters: the scaler, a monitor that
`fit` has not trained, and a regressor's error size. The second part sets the thresholds, whose
guarantees hold only on rows that no fit has seen.
"""

import warnings
from typing import Any

import keras
import numpy as np

from uncertainty_suite.calibration import Abstainer
from uncertainty_suite.core import trees
from uncertainty_suite.core.trees import Tree
from uncertainty_suite.features import NotApplicable
from uncertainty_suite.guard import deciding, meaning
from uncertainty_suite.guard.classes import Classes
from uncertainty_suite.guard.rows import LabelledRows, check_enough, rows_for_fits
from uncertainty_suite.guard.running import Reading, Runner
from uncertainty_suite.guard.state import GuardState, request_of
from uncertainty_suite.guard.verdict import Fields
from uncertainty_suite.monitors import Monitor
from uncertainty_suite.monitors.error_size import ErrorSize
from uncertainty_suite.monitors.thresholds import clear_of_ties, set_learned_threshold, threshold_at
from uncertainty_suite.quantifiers import Head
from uncertainty_suite.quantifiers.arrays import finite_rows

# A score differs by this share between batch sizes and runtimes. The threshold lies at least as far
# above the score that gave it, so that rounding does not turn rows that tie with it into alarms.
_ROUNDING = 1e-5


def find_task(guard: GuardState, first_rows: Tree, y: np.ndarray) -> None:
    """Note what the model's outputs mean, and whether the model is to be sampled."""
    head, guard.multi_label_ = meaning.find_head(guard, first_rows, y)
    if head.is_regression and guard.max_error is not None and guard.tolerance is None:
        raise ValueError(
            "For regression, max_error needs tolerance=, the largest error that counts as right."
        )
    guard.head_ = head.value
    guard.is_sampled_ = meaning.should_sample(guard, head, first_rows)


def learn(guard: GuardState, rows: LabelledRows) -> None:
    """Fit all parts that `fit` has not, and set all thresholds."""
    for_fits = _draw_rows_for_fits(guard, rows)
    if _needs_monitor_fit(guard):
        guard.monitor_.fit(rows.inputs(for_fits), rows.y[for_fits], batch_size=guard.batch_size)
        guard.has_monitor_seen_calibration_ = True
    if _needs_error_size(guard):
        guard.error_size_ = _fit_error_size(guard, rows, for_fits)

    task = deciding.task_of(guard)
    estimate, real, scores, valid = _run_model(guard, task, rows)
    truth = task.truth(rows.y, estimate[0], real, guard.ignore_class)
    fits, held = valid & for_fits, valid & ~for_fits
    guard.rows_ = {"fits": int(fits.sum()), "thresholds": int(held.sum())}
    if isinstance(task, Classes):
        task.fit_scaler(estimate.probabilities[fits], truth[fits])
        task.fit_sets(estimate.probabilities[held], truth[held], guard.alpha, guard.by_class)
        guard.scaler_ = task.scaler
        guard.class_rows_ = task.rows_by_class(truth[held], estimate.probabilities.shape[-1])
    else:
        task.fit_intervals(*trees.take_rows((estimate, truth, real), held))
    guard.conformal_ = task.conformal

    estimate, truth, real, scores = trees.take_rows((estimate, truth, real, scores), held)
    fields, passed = task.fields(estimate), np.ones(len(truth), bool)
    if guard.monitor_ is not None:
        passed = _set_alarm(guard.monitor_, scores[0], guard.false_alarm_rate)
    if guard.max_error is not None:
        guard.abstainer_ = _fit_abstainer(guard, fields, real, task.errors(fields, truth), passed)
    fields = deciding.with_decisions(fields, real, scores, guard.monitor_, guard.abstainer_)
    guard.no_rows_ = {name: array[:0].copy() for name, array in fields.items()}


def _needs_monitor_fit(guard: GuardState) -> bool:
    return guard.monitor_ is not None and not guard.monitor_.is_fitted


def _needs_error_size(guard: GuardState) -> bool:
    """Whether the model is a Keras regressor that gives no spread in any other way."""
    has_spread = guard.head_ != Head.VALUES.value or guard.is_sampled_
    return not has_spread and guard.quantifier is None and isinstance(guard.model, keras.Model)


def _draw_rows_for_fits(guard: GuardState, rows: LabelledRows) -> np.ndarray:
    """Which rows go to the fits: a third if the monitor needs some, a quarter if others do."""
    has_fits = _needs_error_size(guard) or not Head(guard.head_).is_regression
    one_in = 3 if _needs_monitor_fit(guard) else 4 if has_fits else None
    valid = np.flatnonzero(rows.finite() | guard.handles_nan)
    check_enough(len(valid), one_in, guard)
    drawn = np.random.default_rng(guard.seed_).permutation(valid)
    return np.isin(np.arange(len(rows)), drawn[: rows_for_fits(len(valid), one_in)])


def _fit_error_size(guard: GuardState, rows: LabelledRows, chosen: np.ndarray) -> ErrorSize | None:
    """None for a model that has no hidden features, whose intervals then all have one width."""
    request = request_of(guard, samples=False)
    runner = Runner(guard.model, request, [], lambda read: (read.point, read.real), can_trace=False)
    (point, real), _ = runner.run(runner.open(rows.inputs(chosen)), guard.batch_size, "auto")
    truth = deciding.task_of(guard).truth(rows.y[chosen], point, real, None)
    errors = trees.row_means(abs(truth - point))
    try:
        sizes = ErrorSize(guard.model, from_logits=False, handles_nan=guard.handles_nan)
        return sizes.fit_errors(rows.inputs(chosen), np.nan_to_num(errors))
    except NotApplicable:
        return None


def _run_model(
    guard: GuardState, task: deciding.Task, rows: LabelledRows
) -> tuple[Any, Any, list[np.ndarray], np.ndarray]:
    """The task's estimate, the `real` and `scores` of a `Reading`, and which rows are valid."""

    def finish(reading: Reading) -> Tree:
        estimate = task.estimate(reading)
        return estimate, reading.real, reading.scores, finite_rows(estimate, reading.known)

    runner = deciding.new_runner(guard, finish)
    source = runner.open(rows.inputs())
    compiles = runner.is_worth_compiling(source, len(rows))
    found, has_finite_input = runner.run(source, guard.batch_size, "auto", compiles)
    estimate, real, scores, has_finite_output = found
    valid = has_finite_input & has_finite_output
    if not valid.all():
        warnings.warn(
            f"{np.sum(~valid)} of the {len(valid)} calibration rows hold or give NaN or "
            f"infinity, starting with row {valid.argmin()}, and are left out.",
            stacklevel=4,
        )
    return estimate, real, scores, valid


def _set_alarm(monitor: Monitor, scores: np.ndarray, false_alarm_rate: float) -> np.ndarray:
    """Set the monitor's threshold, and return which rows are a fair sample of those that pass it.

    The row whose score became the threshold is not among them, as it was picked for that score.
    """
    threshold = threshold_at(scores, false_alarm_rate)
    raised = max(threshold + _ROUNDING * abs(threshold), clear_of_ties(threshold, scores))
    set_learned_threshold(monitor, raised)
    passed = ~monitor.alarms(scores)
    passed[np.argmax(scores == threshold)] = False
    return passed


def _fit_abstainer(
    guard: GuardState, fields: Fields, real: Any, errors: np.ndarray, passed: np.ndarray
) -> Abstainer:
    """Find the highest uncertainty that keeps `max_error`, among the rows that the monitor passed.

    The abstainer needs each row to be right or wrong. So a map or a sequence counts as wrong at
    random, with the share of its positions that are wrong as the chance.
    """
    shares = trees.row_means(errors)
    scores = deciding.mean_over_positions(fields["uncertainty"], real)
    wrong = np.random.default_rng([guard.seed_ or 0, 1]).random(len(shares)) < shares
    counted = passed & ~np.isnan(shares)
    abstainer = Abstainer(max_error=guard.max_error, confidence=guard.confidence, seed=0)
    abstainer.fit_scores(scores[counted], wrong[counted])
    abstainer.threshold_ = clear_of_ties(abstainer.threshold_, scores[counted])
    return abstainer
