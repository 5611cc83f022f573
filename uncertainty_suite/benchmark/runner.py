"""Fit, tune and test many monitors on one model and data set."""

import logging
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from uncertainty_suite import metrics
from uncertainty_suite.benchmark.monitor_set import MonitorSet
from uncertainty_suite.benchmark.results import ID, Results, weighted_by_harm, with_labels
from uncertainty_suite.core.checks import check_fraction
from uncertainty_suite.core.progress import Advance, Verbosity, bars_hidden_if, progress
from uncertainty_suite.monitors import Monitor, score_all
from uncertainty_suite.tuning import Study
from uncertainty_suite.tuning.objectives import FALSE_ALARM_RATE, Detection, Objective
from uncertainty_suite.tuning.searches import RandomSearch, Search
from uncertainty_suite.tuning.study import FGSM
from uncertainty_suite.tuning.tuner import Searched, Tuner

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

    >>> import keras
    >>> import uncertainty_suite as us
    >>> model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(3, "softmax")])
    >>> x = np.random.default_rng(0).normal(size=(400, 4))
    >>> data = us.data.load_dataset({"x_train": x[:200], "x_test": x[200:]}, ood={"far": x + 9})
    >>> run(model, data, ["msp", "mds"], ood_classes=["far"]).recommended
    'mds'

    Args:
        model: A trained Keras model.
        data: A `Dataset`, a `tuning.Study`, or whatever `load_dataset` opens.
        monitors: Names, classes or monitors: one, a list, or a dict by the names to show. "all"
            stands for every built-in one that can work on the model. Monitors are copied, and the
            copies fitted afresh. One that is fitted and has a threshold is tested as it is.
        ood_classes: The classes to report on. The default is all.
        false_alarm_rate: Sets the thresholds, unless the objective has a bound of its own.
        search, objective, parameters: Giving any of them tunes each monitor, as in `tuning.tune`.
        fixed: Parameter values, each set in the monitors that have it and never searched.
        from_logits, handles_nan: As for a monitor. The data's labels count as its targets.
        seed: For the random draws of a search.
        verbose: 1 shows a progress bar, 0 shows none, and "auto" shows one if it takes long.

    Returns:
        The figures of each monitor, and the recommended one, ready for use.

    Raises:
        ValueError: If the data has no OOD class, or no monitor can be set up.
        NotApplicable: If a monitor that was asked for by name cannot work on the model.
    """
    check_fraction("false_alarm_rate", false_alarm_rate)
    with bars_hidden_if(verbose == 0):
        study = Study.of(model, data, from_logits, handles_nan)
        classes = _checked_classes(study, ood_classes)
        how = f"thresholds for {100 * false_alarm_rate:g}% false alarms, unless given"
        if not (search is None and objective is None and parameters is None):
            objective = _completed(objective, study, classes, false_alarm_rate)
            aim = objective if isinstance(objective, Detection) else "the user's objective"
            how = f"{search or RandomSearch()} for {aim}"
        compared = MonitorSet(model, monitors, fixed, parameters)
        study.watch(compared.monitors.values(), every_layer=compared.searches_layers)

        steps = len(compared.monitors) + 2 * len(classes)
        with progress("Comparing monitors", steps, verbose) as advance:
            histories = {}
            for name, monitor in list(compared.monitors.items()):
                with compared.skipping(name):
                    if objective is None:
                        _set_up(monitor, study, false_alarm_rate)
                    else:
                        own = compared.settings(name)
                        tuner = Tuner(
                            monitor,
                            study,
                            search,
                            own["parameters"],
                            own["fixed"],
                            false_alarm_rate,
                            seed,
                        )
                        histories[name] = tuner.run(objective, verbose=0).history
                    _log.debug("Set up %s as %r, threshold %s", name, monitor, monitor.threshold)
                advance(1)
            if not (ready := compared.monitors):
                name, reason = next(iter(compared.skipped.items()))
                raise ValueError(f"No monitor could be set up. For {name}: {reason}")
            study.unwatch_all_but(ready.values())
            validation_auroc = _validation_auroc(ready, study, classes, advance)
            test = _score(ready, study, "test", classes, advance)

    mistakes = _mistakes(study)
    return Results(
        monitors=ready,
        scores=test.scores,
        validation_auroc=validation_auroc,
        histories=histories,
        skipped=compared.skipped,
        setup=_describe(study, mistakes) | {"Set on validation data": how},
        warnings=_doubts(study, mistakes),
        mistakes=mistakes,
        pictures=test.pictures,
        accuracies=test.accuracies,
    )


def _checked_classes(study: Study, names: Iterable[str] | None) -> list[str]:
    classes = study.resolve(names)
    if not classes:
        raise ValueError("A benchmark needs an OOD class, but there is none. Add one with ood=.")
    if ID in classes:
        raise ValueError(f"{ID!r} stands for the normal inputs. Give the OOD class another name.")
    for name in set(classes) & set(study.data.get_all_subset_names()):
        study.split("val", name)  # so that a bad file shows now, and not after the fitting
    return classes


def _completed(
    objective: Objective | None, study: Study, classes: list[str], false_alarm_rate: float
) -> Objective:
    """The objective to tune for, with the call's classes and rate where it leaves them open."""
    objective = Detection(classes) if objective is None else objective
    if not isinstance(objective, Detection):
        return objective
    return replace(
        objective,
        ood_classes=study.resolve(objective.ood_classes),
        false_alarm_rate=objective.false_alarm_rate or false_alarm_rate,
    )


def _validation_auroc(
    monitors: dict[str, Monitor], study: Study, classes: list[str], advance: Advance
) -> dict[str, float]:
    """What the recommendation goes by. A single monitor is recommended without it."""
    if len(monitors) == 1:
        advance(len(classes))
        return {}
    found = _score(monitors, study, "val", classes, advance)
    return {
        name: weighted_by_harm(
            {ood: metrics.auroc(*with_labels(own[ID], own[ood])) for ood in classes},
            found.accuracies,
        )
        for name, own in found.scores.items()
    }


def _set_up(monitor: Monitor, study: Study, false_alarm_rate: float) -> None:
    """Fit and calibrate a monitor, unless it came ready and with a threshold."""
    given = monitor.threshold
    monitor.data = study.data
    if given is None or not monitor.is_fitted:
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
    monitors: dict[str, Monitor], study: Study, usecase: str, classes: list[str], advance: Advance
) -> _Scored:
    """Score one class after another, holding only one in memory."""
    scored = _Scored({name: {} for name in monitors})
    for ood in [None, *classes]:
        found = score_all(list(monitors.values()), study.activations(usecase, ood))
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
    """A warning if the model does little better than guessing, as it does on misread data."""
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
