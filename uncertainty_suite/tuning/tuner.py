"""Tune a monitor's parameters and threshold: for one objective, or each weighting of several."""

import itertools
import json
import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from uncertainty_suite.compat.names import parameter_name
from uncertainty_suite.core.checks import check_count, check_fraction
from uncertainty_suite.core.progress import Verbosity, progress
from uncertainty_suite.monitors import Monitor, threshold_at
from uncertainty_suite.monitors.thresholds import clear_of_ties, set_learned_threshold
from uncertainty_suite.tuning.objectives import (
    FALSE_ALARM_RATE,
    Detection,
    Objective,
    Rates,
    held_threshold,
    scan_thresholds,
)
from uncertainty_suite.tuning.searches import (
    LAYER_PARAMETERS,
    Parameters,
    RandomSearch,
    Search,
    Space,
)
from uncertainty_suite.tuning.study import Candidate, Study

Searched = Iterable[str] | Mapping[str, Any] | None
MAX_WEIGHTINGS = 20_000


@dataclass(frozen=True)
class Tuned:
    """The outcome of `tune`.

    Attributes:
        monitor: The monitor, fitted, with the best parameters and threshold.
        value: The objective there, on validation data.
        history: A row for each point tried: its parameters, `threshold` and `objective`.
    """

    monitor: Monitor
    value: float
    history: pd.DataFrame


def tune(
    monitor: Monitor,
    data: Any,
    objective: Objective | None = None,
    search: Search | None = None,
    *,
    parameters: Searched = None,
    fixed: Mapping[str, Any] | None = None,
    false_alarm_rate: float = FALSE_ALARM_RATE,
    seed: int = 42,
    verbose: Verbosity = "auto",
) -> Tuned:
    """Fit `monitor`, and give it the parameters and threshold that maximise `objective`.

    Args:
        data: A `Dataset`, or whatever `load_dataset` opens. Its test data is not looked at.
        objective: A callable from a monitor to a float, which finds the data set at
            `monitor.data`. The default is `Detection()`: the mean share of OOD inputs caught.
        search: The default is `RandomSearch(100)`.
        parameters: The names to search, or a dict from names to bounds (None for the monitor's
            own). The default is those that the monitor suggests. Unless bounds are given, the
            present values are tried first, so that they win a tie.
        fixed: Values that are set and not searched. A `threshold` may be among them.
        false_alarm_rate: Where the threshold is held if the objective does not bound false alarms.
    """
    study = _study_for(monitor, data)
    tuner = Tuner(monitor, study, search, parameters, fixed, false_alarm_rate, seed)
    return tuner.run(Detection() if objective is None else objective, verbose)


def _study_for(monitor: Monitor, data: Any) -> Study:
    if isinstance(data, Study):
        return data
    from_logits = monitor.network.from_logits
    return Study(monitor.model, data, from_logits=from_logits, handles_nan=monitor.handles_nan)


def with_bounds(parameters: Searched) -> dict[str, Any] | None:
    """The parameters to search, each with its bounds or None."""
    if parameters is None or isinstance(parameters, Mapping):
        return parameters if parameters is None else dict(parameters)
    return dict.fromkeys([parameters] if isinstance(parameters, str) else parameters)


class Tuner:
    """Searches one monitor's parameters, for one objective after another."""

    def __init__(
        self,
        monitor: Monitor,
        study: Study,
        search: Search | None,
        parameters: Searched,
        fixed: Mapping[str, Any] | None,
        false_alarm_rate: float,
        seed: int,
    ) -> None:
        self.false_alarm_rate = check_fraction("false_alarm_rate", false_alarm_rate)
        self.monitor, self.study, self.seed = monitor, study, seed
        self.search = RandomSearch() if search is None else search
        if not isinstance(self.search, Search):
            raise TypeError(f"Expected a search such as RandomSearch(100), got {search!r}.")
        self._fixed = fixed = dict(fixed or {})
        if fixed:
            monitor.set_parameters(fixed)
        self._given = monitor.threshold if any(map(_is_threshold, fixed)) else None
        parameters = with_bounds(parameters)
        if any(bounds and _is_threshold(name) for name, bounds in (parameters or {}).items()):
            raise ValueError(
                "The threshold takes no bounds, since the best one is read off the scores. Leave "
                "them out, and steer it with tnr_minimum or false_alarm_rate, or hold it fixed."
            )
        study.watch([monitor], every_layer=any(n in LAYER_PARAMETERS for n in parameters or ()))
        study.fit(monitor)
        if self._given is not None:
            study.check_threshold(monitor, self._given)
        if parameters is None:
            suggested = monitor.get_parameter_bounds()
            parameters = {name: None for name in suggested if self.search.accepts(suggested[name])}
        given = {n: b for n, b in parameters.items() if n not in fixed and not _is_threshold(n)}
        self.space = Space(monitor, given)
        for name, bounds in self.space.bounds(self.space.names).items():
            if not hasattr(bounds, "get_random_draw") or not self.search.accepts(bounds):
                raise ValueError(
                    f"A {self.search.title} cannot move {name!r} within {bounds!r}. It takes "
                    "bounds such as FloatBounds(low, high); a random search takes lists too."
                )
        present = monitor.get_parameters()
        self._start = None if any(given.values()) else {n: present[n] for n in self.space.names}
        self._rates: dict[tuple[str, bool], tuple[float, Rates]] = {}  # the same for all weights

    def run(self, objective: Objective, verbose: Verbosity) -> Tuned:
        """Search, and leave the monitor at the first of the best points."""
        if not callable(objective) or isinstance(objective, type):
            raise TypeError(f"Expected an objective, monitor -> float, got {objective!r}.")
        tried: dict[str, tuple[Parameters, float, float]] = {}
        rows = []
        bar = progress(f"Tuning {self.monitor.name}", None, verbose)
        with self.monitor.network.assume_unchanged(), bar as advance:

            def value(point: Parameters) -> float:
                if (key := _key(point)) not in tried:
                    tried[key] = point, *self._measure(point, objective, final=False)
                _, threshold, result = tried[key]
                rows.append(point | {"threshold": threshold, "objective": result})
                advance(1)
                return result

            if self._start is not None:
                value(self._start)
            if self.space.names:
                ceiling = 1.0 if isinstance(objective, Detection) else math.inf
                self.search.run(self.space, value, np.random.default_rng(self.seed), ceiling)
            point = max(tried.values(), key=lambda trial: trial[2])[0]
            threshold, result = self._measure(point, objective, final=True)
        if result == -math.inf:
            raise ValueError("The objective was NaN or -inf for all parameters and thresholds.")
        if self._given is None:  # these scores are of cached activations, and later ones are not
            threshold = clear_of_ties(threshold, self._candidate(point).normal_scores(), least=1)
        self.monitor.set_parameters(self._fixed | point)
        if self._given is None:
            set_learned_threshold(self.monitor, threshold)
        return Tuned(self.monitor, result, pd.DataFrame(rows))

    def _measure(self, point: Parameters, objective: Objective, final: bool) -> tuple[float, float]:
        """The best threshold at `point`, and the objective there."""
        if not isinstance(objective, Detection):
            return self._scan(self._candidate(point), objective, final)
        if (key := (_key(point), final)) not in self._rates:
            candidate = self._candidate(point)
            best = objective.best_threshold(candidate.normal_scores())
            rate = objective.false_alarm_rate or self.false_alarm_rate
            candidate.threshold = self._settle(candidate, best, rate, final)
            self._rates[key] = candidate.threshold, objective.rates(candidate)
        threshold, rates = self._rates[key]
        return threshold, objective.value(rates)

    def _scan(self, candidate: Candidate, objective: Objective, final: bool) -> tuple[float, float]:
        def value_at(threshold: float) -> float:
            candidate.threshold = threshold
            result = objective(candidate)
            if result is None or np.ndim(result):
                raise TypeError(f"An objective must return one number, got {result!r}.")
            return -math.inf if math.isnan(result) else float(result)

        best = self._given
        if best is None:
            best = scan_thresholds(value_at, candidate.normal_scores(), exact=final)
        threshold = self._settle(candidate, best, self.false_alarm_rate, final)
        return threshold, value_at(threshold)

    def _settle(self, candidate: Candidate, best: float | None, rate: float, final: bool) -> float:
        """The user's threshold, or else the objective's best, or else one held at `rate`."""
        if self._given is not None:
            return self._given
        if best is not None:
            return best
        if not self.space.names:
            return threshold_at(candidate.normal_scores(), rate)
        return held_threshold(candidate.normal_scores(), rate, searching=not final)

    def _candidate(self, point: Parameters) -> Candidate:
        self.monitor.set_parameters(self._fixed | point)
        return Candidate(self.monitor, self.study)


def _is_threshold(name: str) -> bool:
    return parameter_name(name) == "threshold"


def _key(point: Parameters) -> str:
    return json.dumps(point, default=repr)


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
    study = _study_for(monitor, data)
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
