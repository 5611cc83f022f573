"""Tuning for several OOD classes at once: one search for each way to weigh them."""

import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from uncertainty_suite.core.checks import check_count
from uncertainty_suite.core.progress import Verbosity, progress
from uncertainty_suite.monitors import Monitor
from uncertainty_suite.tuning.candidate import Candidate
from uncertainty_suite.tuning.objectives import FALSE_ALARM_RATE, Detection
from uncertainty_suite.tuning.searches import Search
from uncertainty_suite.tuning.study import Study
from uncertainty_suite.tuning.tuner import Searched, Tuner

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
    """Tune `monitor` for each weighting of several OOD classes, and return a row for each.

    `objective` is a list of OOD classes, a `Detection`, or a callable that also has
    `get_num_objectives()`, `set_weights(weights)`, `get_columns()` and `evaluate(monitor)`, whose
    first result is the row. The other arguments are those of `tune`.

    The columns are `weight-<class>`, `result-id` (the TNR), `result-<class>` (the TPR),
    `param-<name>`, then `test-id` and `test-<class>`, and `optimal`: whether no other row is
    at least as good in every result and better in one. Results are on validation data.
    """
    study = Study.of(monitor.model, data)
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
    tuner = Tuner(monitor, study, search, parameters, fixed, false_alarm_rate, seed)
    rows, measured = [], {}
    with progress(f"Tuning {monitor.name}", total, verbose) as advance:
        for weights in weightings(count, num_splits):
            if isinstance(objective, Detection):
                tuner.run(replace(objective, weights=weights), verbose=0)
                if (key := repr(monitor.get_parameters())) not in measured:
                    measured[key] = _measure(monitor, study, classes)
                rows.append(_columns("weight", dict(zip(classes, weights, strict=True))))
                rows[-1] |= measured[key]
            else:
                objective.set_weights(weights)
                tuner.run(objective, verbose=0)
                row = objective.evaluate(Candidate(monitor, study))[0]
                rows.append(dict(zip(objective.get_columns(), row, strict=True)))
                rows[-1] |= _columns("param", monitor.get_parameters())
            advance(1)
    table = pd.DataFrame(rows)
    results = table.filter(regex="^result-(?!id$)").to_numpy()
    if not results.size:
        return table
    beaten = [((results >= row).all(1) & (results > row).any(1)).any() for row in results]
    return table.assign(optimal=~np.array(beaten))


def _columns(prefix: str, values: Mapping[str, Any]) -> dict[str, Any]:
    return {f"{prefix}-{name}": value for name, value in values.items()}


def _measure(monitor: Monitor, study: Study, classes: list[str]) -> dict[str, Any]:
    def rates(usecase: str) -> dict[str, float]:
        passed = ~monitor.evaluate(study.activations(usecase))
        caught = {name: monitor.evaluate(study.activations(usecase, name)) for name in classes}
        return {name: float(flags.mean()) for name, flags in ({"id": passed} | caught).items()}

    return (
        _columns("result", rates("val"))
        | _columns("param", monitor.get_parameters())
        | _columns("test", rates("test"))
    )
