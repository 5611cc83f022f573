"""Fit, tune and test many monitors on one model and data set."""

import copy
import logging
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from uncertainty_suite import metrics
from uncertainty_suite import monitors as registry
from uncertainty_suite.benchmark.results import ID, Results, weighted_by_harm, with_labels
from uncertainty_suite.compat.names import parameter_name
from uncertainty_suite.core.checks import check_fraction
from uncertainty_suite.core.progress import Verbosity, progress
from uncertainty_suite.monitors import Monitor, NotApplicable
from uncertainty_suite.tuning import Study, tune
from uncertainty_suite.tuning.objectives import FALSE_ALARM_RATE, Detection, Objective
from uncertainty_suite.tuning.searches import LAYER_PARAMETERS, RandomSearch, Search
from uncertainty_suite.tuning.study import FGSM
from uncertainty_suite.tuning.tuner import Searched, with_bounds

_PICTURES = 4

_log = logging.getLogger(__name__)


def run(
    model: Any,
    data: Any,
    monitors: Any = "all",
    *,
    ood_classes: Iterable[str] | None = None,
    false_alarm_rate: float = FALSE_ALARM_RATE,
    search: Search | None = None,
    objective: Objective | None = None,
    parameters: Searched = None,
    fixed: Mapping[str, Any] | None = None,
    from_logits: bool | None = None,
    handles_nan: bool = False,
    seed: int = 42,
    verbose: Verbosity = "auto",
) -> Results:
    """Fit monitors on training data, set them on validation data, and compare them on test data.

    Args:
        data: A `Dataset`, or whatever `load_dataset` opens.
        monitors: Names, classes or monitors, alone, in a list, or in a dict by the names to show.
            `"all"` stands for every built-in one that applies. Monitors are copied, and the copies
            fitted afresh; one that is ready and has a threshold is tested as it is, unless tuned.
        ood_classes: The classes to report on. The default is all.
        false_alarm_rate: Sets the thresholds, unless the objective has a bound of its own.
        search, objective, parameters: Giving any of them tunes each monitor, as in `tuning.tune`.
        fixed: Parameter values, each set in the monitors that have it and never searched.
        from_logits, handles_nan: As for a monitor. The data's labels count as its targets.
    """
    check_fraction("false_alarm_rate", false_alarm_rate)
    study = Study.of(model, data, from_logits, handles_nan)
    classes = study.resolve(ood_classes)
    if not classes:
        raise ValueError("A benchmark needs an OOD class, but there is none. Add one with ood=.")
    if ID in classes:
        raise ValueError(f"{ID!r} stands for the normal inputs. Give the OOD class another name.")
    for name in set(classes) & set(study.data.get_all_subset_names()):
        study.split("val", name)  # a bad file shows now, and not after the fitting
    tuning = not (search is None and objective is None and parameters is None)
    if tuning and objective is None:
        objective = Detection(classes)
    if isinstance(objective, Detection):
        objective = replace(
            objective,
            ood_classes=study.resolve(objective.ood_classes),
            false_alarm_rate=objective.false_alarm_rate or false_alarm_rate,
        )
    compared = MonitorSet(model, monitors, fixed, parameters)
    study.watch(compared.monitors.values(), every_layer=compared.searches_layers)

    histories = {}
    steps = len(compared.monitors) + 2 * len(classes)
    with progress("Benchmark", steps, verbose) as advance:
        for name, monitor in list(compared.monitors.items()):
            with compared.skipping(name):
                if tuning:
                    histories[name] = tune(
                        monitor,
                        study,
                        objective,
                        search,
                        **compared.settings(name),
                        false_alarm_rate=false_alarm_rate,
                        seed=seed,
                        verbose=0,
                    ).history
                else:
                    _set_up(monitor, study, false_alarm_rate)
                _log.debug("Set up %s as %r", name, monitor)
            advance(1)
        ready = compared.monitors
        if not ready:
            name, reason = next(iter(compared.skipped.items()))
            raise ValueError(f"No monitor could be set up. For {name}: {reason}")
        study.unwatch_all_but(ready.values())
        chosen_on = classes if len(ready) > 1 else []
        validation = _score(ready, study, "val", chosen_on, advance)
        advance(len(classes) - len(chosen_on))
        test = _score(ready, study, "test", classes, advance)

    areas = {
        name: weighted_by_harm(
            {c: metrics.auroc(*with_labels(own[ID], own[c])) for c in chosen_on},
            validation.accuracies,
        )
        for name, own in validation.scores.items()
        if chosen_on
    }
    mistakes = _mistakes(study)
    how = f"thresholds for {100 * false_alarm_rate:g}% false alarms, unless given"
    if tuning:
        aim = objective if isinstance(objective, Detection) else "the user's objective"
        how = f"{search or RandomSearch()} for {aim}"
    setup = _describe(study, mistakes) | {"Set on validation data": how}
    warnings = _doubts(study, mistakes)
    return Results(
        ready,
        test.scores,
        areas,
        histories,
        compared.skipped,
        setup,
        warnings,
        mistakes,
        test.pictures,
        test.accuracies,
    )


def _set_up(monitor: Monitor, study: Study, false_alarm_rate: float) -> None:
    given = monitor.threshold
    monitor.data = study.data
    if given is None or not monitor.is_initialized:
        study.fit(monitor)
    if given is not None:
        study.check_threshold(monitor, given)
        if monitor.threshold != given:  # the fit has cleared it
            monitor.threshold = given
    elif monitor.threshold is None:  # fitting may set one that follows from other parameters
        monitor.calibrate(study.activations("val"), false_alarm_rate)


@dataclass
class _Scored:
    """What the validation or test data showed. The fields are as in `Results`."""

    scores: dict[str, dict[str, np.ndarray]]
    pictures: dict[str, np.ndarray] = field(default_factory=dict)
    accuracies: dict[str, float] = field(default_factory=dict)


def _score(
    monitors: dict[str, Monitor], study: Study, usecase: str, classes: list[str], advance: Any
) -> _Scored:
    """Score one class after another, holding only one in memory."""
    scored = _Scored({name: {} for name in monitors})
    for ood in [None, *classes] if classes else ():
        found = registry.score_all(list(monitors.values()), study.activations(usecase, ood))
        for name, values in zip(monitors, found, strict=True):
            scored.scores[name][ood or ID] = values
        if (wrong := _mistakes(study, usecase, ood)) is not None:
            scored.accuracies[ood or ID] = float(1 - wrong.mean())
        if study.data.image_dims and usecase == "test":
            x = study.split(usecase, ood).x
            shown = x[:: max(1, len(x) // _PICTURES)][:_PICTURES]
            if shown[0].size == np.prod(study.data.image_dims):
                images = study.data.as_images(shown)
                scored.pictures[ood or ID] = study.data.pixel_scale.to_unit(images)
        if ood:
            study.release(usecase, ood)
            advance(1)
    return scored


def _mistakes(study: Study, usecase: str = "test", ood: str | None = None) -> np.ndarray | None:
    """Which inputs the model gets wrong. Only a class made from the normal inputs has labels."""
    labels = study.split(usecase).y
    if labels is None or ood not in (None, FGSM, *study.data.get_generated_ood_names()):
        return None
    predicted = np.asarray(study.activations(usecase, ood)["predicted"])
    return predicted != labels if len(predicted) == len(labels) else None


def _describe(study: Study, mistakes: np.ndarray | None) -> dict[str, str]:
    data = study.data
    validation, test = (len(data.held_back(usecase)) for usecase in ("val", "test"))
    accuracy = "" if mistakes is None else f", {1 - mistakes.mean():.1%} accurate on test data"
    setup = {
        "Model": getattr(study.model, "name", type(study.model).__name__) + accuracy,
        "Data": f"{data.name or type(data).__name__}, {validation:,} normal inputs for validation "
        f"and {test:,} for test (seed {data.seed})",
    }
    return setup | {"Inputs": data.describe_inputs()}


def _doubts(study: Study, mistakes: np.ndarray | None) -> list[str]:
    if mistakes is None:
        return []
    guessing = np.bincount(study.split("test").y).max() / len(mistakes)
    if 1 - mistakes.mean() > guessing + (1 - guessing) / 4:
        return []
    return [
        f"The model gets {1 - mistakes.mean():.1%} of the test inputs right, and always naming "
        f"one class would get {guessing:.1%}. Check that the inputs are scaled, and the classes "
        "numbered, as in training."
    ]


class MonitorSet:
    """The monitors of a benchmark by name, each with the settings that are meant for it."""

    def __init__(
        self, model: Any, wanted: Any, fixed: Mapping[str, Any] | None, parameters: Searched
    ) -> None:
        self.monitors: dict[str, Monitor] = {}
        self.skipped: dict[str, str] = {}
        self._optional: set[str] = set()
        self._fixed = dict(fixed or {})
        self._searched = with_bounds(parameters)
        self.searches_layers = any(name in LAYER_PARAMETERS for name in self._searched or ())
        for label, template in self._expand(wanted):
            with self.skipping(label):
                own = isinstance(template, Monitor)
                monitor = copy.copy(template) if own else registry.get(template, model)
                name = label or monitor.name
                if own and name in self.monitors:
                    name = f"{name} ({len(self.monitors) + 1})"
                self.monitors.setdefault(name, monitor)
        if not self.monitors and not self.skipped:
            raise ValueError("Expected at least one monitor, such as 'auto' or 'all', got none.")
        for key in [*self._fixed, *(self._searched or ())]:
            if not any(_has(monitor, key) for monitor in self.monitors.values()):
                known = dict.fromkeys(p for m in self.monitors.values() for p in m.get_parameters())
                raise ValueError(f"No monitor has a parameter {key!r}. They have: {[*known]}.")
        for name, monitor in list(self.monitors.items()):
            with self.skipping(name):
                monitor.set_parameters(self.settings(name)["fixed"])

    def settings(self, name: str) -> dict[str, Any]:
        """The `fixed` and `parameters` that this monitor has."""

        def own(values: Mapping[str, Any]) -> dict[str, Any]:
            return {key: value for key, value in values.items() if _has(self.monitors[name], key)}

        searched = None if self._searched is None else own(self._searched)
        return {"fixed": own(self._fixed), "parameters": searched}

    @contextmanager
    def skipping(self, name: str) -> Iterator[None]:
        """Drop a monitor that cannot work here, unless it was asked for by name."""
        try:
            yield
        except ValueError as error:
            if name not in self._optional:
                raise
            self.monitors.pop(name, None)
            self.skipped[name] = str(error)
            _log.debug("Skipped %s", name, exc_info=not isinstance(error, NotApplicable))

    def _expand(self, wanted: Any) -> Iterator[tuple[str, Any]]:
        """Pairs of a label, which may be empty, and what to build."""
        if isinstance(wanted, Mapping):
            yield from ((str(label), template) for label, template in wanted.items())
            return
        for template in wanted if isinstance(wanted, list | tuple) else [wanted]:
            if isinstance(template, str) and template.strip().casefold() == "all":
                self._optional.update(registry.names())
                yield from zip(registry.names(), registry.names(), strict=True)
            else:
                yield template.strip().casefold() if isinstance(template, str) else "", template


def _has(monitor: Monitor, key: str) -> bool:
    name = parameter_name(key) if monitor.name == "odin" else key  # as in Monitizer
    return name in monitor.get_parameters()
