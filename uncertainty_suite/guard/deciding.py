"""From what the model and the monitor give for a batch, to the fields of a verdict.

The same functions run on the host, in a compiled program, and in an exported graph.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from uncertainty_suite.calibration import Abstainer, ConformalRegressor
from uncertainty_suite.core.trees import Tree
from uncertainty_suite.guard.classes import Classes
from uncertainty_suite.guard.running import Reading, Runner
from uncertainty_suite.guard.state import GuardState, quantifier_of, request_of
from uncertainty_suite.guard.values import Values
from uncertainty_suite.guard.verdict import REASONS, Fields, blanked
from uncertainty_suite.monitors import Monitor
from uncertainty_suite.quantifiers import Head
from uncertainty_suite.quantifiers.arrays import (
    Array,
    cast_like,
    finite_rows,
    namespace,
    only,
    other_axes,
)
from uncertainty_suite.quantifiers.reduction import formula_key

Task = Any
"""`Classes` or `Values`. They have methods of the same names, each for its own `Estimate`."""


def task_of(guard: GuardState) -> Task:
    """The steps for the guard's kind of output, with the parts that it has fitted so far."""
    head, quantifier = Head(guard.head_), quantifier_of(guard)
    if not head.is_regression:
        return Classes(head, quantifier, guard.multi_label_, guard.scaler_, guard.conformal_)
    conformal = guard.conformal_ or ConformalRegressor(guard.alpha)
    return Values(head, quantifier, conformal, guard.tolerance, guard.error_size_ is not None)


def runner_of(guard: GuardState) -> Runner:
    """What gives a calibrated guard's verdicts. The guard keeps it, for its compiled programs."""
    if guard._runner is None:
        judge = partial(_judged, task_of(guard), guard.monitor_, guard.abstainer_)
        guard._runner = new_runner(guard, judge)
    return guard._runner


def new_runner(guard: GuardState, finish: Callable[[Reading], Tree]) -> Runner:
    """What runs the guard's model and monitors, and passes each batch's `Reading` to `finish`."""
    monitors = [each for each in (guard.monitor_, guard.error_size_) if each is not None]
    quantifier = quantifier_of(guard)
    can_trace = quantifier is None or formula_key(quantifier) is not None
    return Runner(guard.model, request_of(guard, guard.is_sampled_), monitors, finish, can_trace)


def with_decisions(
    fields: Fields,
    real: Array,
    scores: list[Array],
    monitor: Monitor | None,
    abstainer: Abstainer | None,
) -> Fields:
    """A task's fields, and those that accept or reject each whole input.

    Args:
        real, scores: As in a `Reading`. The first of the scores is the monitor's.
    """
    uncertainty = mean_over_positions(fields["uncertainty"], real)
    xp = namespace(uncertainty)
    score = xp.zeros_like(uncertainty) if monitor is None else scores[0]
    is_ood = score > 0 if monitor is None else monitor.alarms(score)
    reason = xp.zeros_like(score, "int32")
    if abstainer is not None:
        reason = only(abstainer.formula(uncertainty), reason, REASONS.index("unsure"))
    reason = only(xp.logical_not(is_ood), reason, REASONS.index("unfamiliar"))
    whole = {"ood_score": score, "is_ood": is_ood, "accepted": xp.equal(reason, 0)}
    return blanked(fields, real) | whole | {"reason": reason}


def mean_over_positions(uncertainty: Array, real: Array) -> Array:
    """One number for each input: the mean over its pixels or tokens that are not padding."""
    xp, axes = namespace(uncertainty), other_axes(uncertainty)
    if real is None:
        return xp.mean(uncertainty, axis=axes) if axes else uncertainty
    count = xp.sum(cast_like(real, uncertainty), axis=axes)
    return xp.sum(only(real, uncertainty, 0), axis=axes) / count


def _judged(
    task: Task, monitor: Monitor | None, abstainer: Abstainer | None, reading: Reading
) -> Fields:
    estimate = task.estimate(reading)
    fields = with_decisions(task.fields(estimate), reading.real, reading.scores, monitor, abstainer)
    return blanked(fields, finite_rows(estimate, reading.known))
