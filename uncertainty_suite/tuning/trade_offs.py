"""Tune a monitor for each weighting of several OOD classes, to see how they trade off."""

import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from uncertainty_suite.core.checks import check_count
from uncertainty_suite.core.progress import Verbosity, bars_hidden_if, progress
from uncertainty_suite.monitors import Monitor
from uncertainty_suite.tuning.candidate import Candidate
from uncertainty_suite.tuning.objectives import FALSE_ALARM_RATE, Detection
from uncertainty_suite.tuning.searches import Search
from uncertainty_suite.tuning.study import Study
from uncertainty_suite.tuning.tuner import Searched, Tuner, study_for

MAX_WEIGHTINGS = 20_000


def weightings(count: int, num_splits: int) -> Iterator[list[float]]:
    """Every `count` multiples of 1/`num_splits` that sum to 1.

    >>> list(weightings(2, 2))
    [[0.0, 1.0], [0.5, 0.5], [1.0, 0.0]]
    """
    for cuts in itertools.combinations_with_replacement(range(num_splits + 1), count - 1):
        yield [(b - a) / num_splits for a, b in itertools.pairwise((0, *cuts, num_splits))]


def pareto(
    monitor: Monitor,
    data: Any,
    objective: Any,
    search: Search | None = None,
    *,
    num_splits: int = 4,
    parameters: Searched = None,
    fixed: Mapping[str, Any] | None = None,
    false_alarm_rate: float = FALSE_ALARM_RATE,
    seed: int = 42,
    verbose: Verbosity = "auto",
) -> pd.DataFrame:
    """Tune a monitor once for each way to weigh several OOD classes.

    Args:
        monitor, data, search, parameters, fixed, false_alarm_rate, seed, verbose: As for `tune`.
        objective: A list of OOD classes or a `Detection`. Or an objective of your own that also has
            `get_num_objectives()`, `set_weights(weights)`, `get_columns()` and `evaluate(monitor)`,
            whose first result is the table's row.
        num_splits: The weights are the multiples of 1 / `num_splits` that sum to 1.

    Returns:
        A row for each weighting: `weight-<class>` and the best `param-<name>`; the shares of normal
        inputs passed and of each class caught, on validation data (`result-id`, `result-<class>`)
        and on test data (`test-id`, `test-<class>`); and `optimal`, which is False if another row
        is at least as good on every class and better on one.

    Raises:
        ValueError: If there are under two classes, or over 20,000 weightings.
        TypeError: If the objective is none of the above.
    """
    study = study_for(monitor, data)
    if isinstance(objective, list | tuple):
        objective = Detection(objective)
    if isinstance(objective, Detection):
        classes = study.resolve(objective.ood_classes)
        objective, count = replace(objective, ood_classes=classes, weights=None), len(classes)
    elif hasattr(objective, "get_num_objectives"):
        count = objective.get_num_objectives()
    else:
        raise TypeError(
            "Expected OOD classes, a Detection, or an objective with get_num_objectives, "
            f"set_weights, get_columns and evaluate, got {objective!r}."
        )
    check_count("The number of OOD classes to trade off", count, minimum=2)
    total = math.comb(check_count("num_splits", num_splits) + count - 1, count - 1)
    if total > MAX_WEIGHTINGS:
        raise ValueError(
            f"{count} classes in {num_splits} splits give {total:,} weightings, but the limit is "
            f"{MAX_WEIGHTINGS:,}. Lower num_splits."
        )
    with bars_hidden_if(verbose == 0):
        tuner = Tuner(monitor, study, search, parameters, fixed, false_alarm_rate, seed)
        rows = []
        known: dict[str, Any] = {}
        with progress(f"Tuning {monitor.name}", total, verbose) as advance:
            for weights in weightings(count, num_splits):
                if isinstance(objective, Detection):
                    rows.append(
                        _row_of_detection(tuner, replace(objective, weights=weights), known)
                    )
                else:
                    rows.append(_row_of_own_objective(tuner, objective, weights))
                advance(1)
    return _with_optimal(pd.DataFrame(rows))


def _row_of_detection(tuner: Tuner, objective: Any, known: dict[str, Any]) -> dict[str, Any]:
    """Several weightings often lead to the same parameters, whose results are `known` then."""
    monitor, classes = tuner.run(objective, verbose=0).monitor, objective.ood_classes
    if (key := repr(monitor.get_parameters())) not in known:
        known[key] = _results_of(monitor, tuner.study, classes)
    return _columns("weight", dict(zip(classes, objective.weights, strict=True))) | known[key]


def _row_of_own_objective(tuner: Tuner, objective: Any, weights: list[float]) -> dict[str, Any]:
    objective.set_weights(weights)
    monitor = tuner.run(objective, verbose=0).monitor
    values = objective.evaluate(Candidate(monitor, tuner.study))[0]
    row = dict(zip(objective.get_columns(), values, strict=True))
    return row | _columns("param", monitor.get_parameters())


def _with_optimal(table: pd.DataFrame) -> pd.DataFrame:
    results = table.filter(regex="^result-(?!id$)").to_numpy()
    if not results.size:
        return table
    beaten = [((results >= row).all(1) & (results > row).any(1)).any() for row in results]
    return table.assign(optimal=~np.array(beaten))


def _columns(prefix: str, values: Mapping[str, Any]) -> dict[str, Any]:
    return {f"{prefix}-{name}": value for name, value in values.items()}


def _results_of(monitor: Monitor, study: Study, classes: list[str]) -> dict[str, Any]:
    def rates(usecase: str) -> dict[str, float]:
        passed = ~monitor.evaluate(study.activations(usecase))
        caught = {name: monitor.evaluate(study.activations(usecase, name)) for name in classes}
        return {name: float(flags.mean()) for name, flags in ({"id": passed} | caught).items()}

    return (
        _columns("result", rates("val"))
        | _columns("param", monitor.get_parameters())
        | _columns("test", rates("test"))
    )
