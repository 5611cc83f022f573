"""Tune a monitor's parameters and threshold for an objective."""

import json
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from uncertainty_suite.compat.names import parameter_name
from uncertainty_suite.core.checks import check_fraction
from uncertainty_suite.core.display import as_html, as_text
from uncertainty_suite.core.progress import Verbosity, bars_hidden_if, progress
from uncertainty_suite.monitors import Monitor, threshold_at
from uncertainty_suite.monitors.thresholds import clear_of_ties, set_learned_threshold
from uncertainty_suite.tuning.candidate import Candidate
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
from uncertainty_suite.tuning.study import Study

Searched = Iterable[str] | Mapping[str, Any] | None
_SHOWN_TRIALS = 5


@dataclass(frozen=True, repr=False)
class Tuned:
    """The outcome of `tune`. It prints as a table of the best points that were tried.

    Args:
        monitor: The monitor, fitted, with the best parameters and threshold.
        value: The objective there, on validation data. It was maximised, so it flatters.
        history: A row for each point tried, in order: its parameters, `threshold` and `objective`.
    """

    monitor: Monitor
    value: float
    history: pd.DataFrame

    def to_frame(self) -> pd.DataFrame:
        """The `history`, with the best point first."""
        return self.history.sort_values("objective", ascending=False, kind="stable")

    def __repr__(self) -> str:
        return as_text(self.to_frame().head(_SHOWN_TRIALS), self._notes())

    def _repr_html_(self) -> str:
        return as_html(self.to_frame().head(_SHOWN_TRIALS), self._notes())

    def _notes(self) -> list[str]:
        return [
            f"Best of {len(self.history)} tried: {self.monitor!r}",
            f"At its final threshold, {self.monitor.threshold:.6g}, the objective is "
            f"{self.value:.4g} on validation data.",
        ]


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
    """Fit a monitor, and give it the parameters and threshold that do best on validation data.

    >>> import keras
    >>> import uncertainty_suite as us
    >>> model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(3, "softmax")])
    >>> x = np.random.default_rng(0).normal(size=(400, 4))
    >>> data = us.data.load_dataset({"x_train": x[:200], "x_test": x[200:]}, ood={"far": x + 9})
    >>> tune(us.monitors.MDS(model), data, Detection(["far"])).value
    1.0

    Args:
        monitor: The monitor to tune. It is changed in place.
        data: A `Dataset`, a `Study`, or whatever `load_dataset` opens. Test data is not looked at.
        objective: What to maximise: a function from a monitor to a number, which finds the data set
            at `monitor.data`. The default is `Detection()`, the mean share of OOD inputs caught.
        search: A `RandomSearch`, `GridSearch` or `GradientSearch`. The default is the first.
        parameters: The names to search, or a dict from names to bounds (None for the monitor's
            own). The default is those that the monitor suggests. Unless bounds are given, the
            present values are tried first, so that they win a tie.
        fixed: Values that are set and not searched. A `threshold` may be among them.
        false_alarm_rate: Sets the threshold, if the objective does not bound false alarms itself.
        seed: For the search's random draws.
        verbose: 1 shows a progress bar, 0 shows none, and "auto" shows one if it takes long.

    Returns:
        The monitor, the objective's value, and all the points that were tried.

    Raises:
        ValueError: If the data has no OOD class, or the search cannot handle a parameter's bounds.
    """
    with bars_hidden_if(verbose == 0):
        study = study_for(monitor, data)
        tuner = Tuner(monitor, study, search, parameters, fixed, false_alarm_rate, seed)
        return tuner.run(Detection() if objective is None else objective, verbose)


def study_for(monitor: Monitor, data: Any) -> Study:
    """`data` if it is a study; else a new one that reads the model as the monitor does."""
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
        self._fixed_threshold = monitor.threshold if any(map(_is_threshold, fixed)) else None
        parameters = with_bounds(parameters)
        if any(bounds and _is_threshold(name) for name, bounds in (parameters or {}).items()):
            raise ValueError(
                "The threshold takes no bounds, since the best one is read off the scores. Leave "
                "them out, and steer it with tnr_minimum or false_alarm_rate, or hold it fixed."
            )
        study.watch([monitor], every_layer=any(n in LAYER_PARAMETERS for n in parameters or ()))
        study.fit(monitor)
        if self._fixed_threshold is not None:
            study.check_threshold(monitor, self._fixed_threshold)
        if parameters is None:
            suggested = monitor.get_parameter_bounds()
            parameters = {name: None for name in suggested if self.search.accepts(suggested[name])}
        given = {n: b for n, b in parameters.items() if n not in fixed and not _is_threshold(n)}
        self.space = Space(monitor, given)
        self._check_bounds()
        present = monitor.get_parameters()
        self._start = None if any(given.values()) else {n: present[n] for n in self.space.names}
        # A point's rates do not depend on the weights of a `Detection`, so all runs share them.
        self._rates: dict[tuple[str, bool], tuple[float, Rates]] = {}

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
        self.monitor.set_parameters(self._fixed | point)
        if self._fixed_threshold is None:
            # The threshold is one of the cached scores. A later call may round that row upwards.
            normal = self._candidate(point).normal_scores()
            set_learned_threshold(self.monitor, clear_of_ties(threshold, normal, least=1))
        return Tuned(self.monitor, result, pd.DataFrame(rows))

    def _check_bounds(self) -> None:
        for name, bounds in self.space.bounds(self.space.names).items():
            if not hasattr(bounds, "get_random_draw") or not self.search.accepts(bounds):
                raise ValueError(
                    f"A {self.search.title} cannot move {name!r} within {bounds!r}. It takes "
                    "bounds such as FloatBounds(low, high); a random search takes lists too."
                )

    def _measure(self, point: Parameters, objective: Objective, final: bool) -> tuple[float, float]:
        """The best threshold at `point`, and the objective there."""
        if not isinstance(objective, Detection):
            return self._scan(self._candidate(point), objective, final)
        if (key := (_key(point), final)) not in self._rates:
            candidate = self._candidate(point)
            best = objective.best_threshold(candidate.normal_scores())
            rate = objective.false_alarm_rate or self.false_alarm_rate
            candidate.threshold = self._choose_threshold(candidate, best, rate, final)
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

        best = self._fixed_threshold
        if best is None:
            best = scan_thresholds(value_at, candidate.normal_scores(), exact=final)
        threshold = self._choose_threshold(candidate, best, self.false_alarm_rate, final)
        return threshold, value_at(threshold)

    def _choose_threshold(
        self, candidate: Candidate, best: float | None, rate: float, final: bool
    ) -> float:
        """The user's threshold, or else the objective's best, or else one held at `rate`."""
        if self._fixed_threshold is not None:
            return self._fixed_threshold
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
