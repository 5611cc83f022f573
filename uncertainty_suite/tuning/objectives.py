"""What tuning maximises. An objective is any callable from a monitor to a float."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from uncertainty_suite.compat.names import NAMED_OBJECTIVES
from uncertainty_suite.core.checks import check_fraction
from uncertainty_suite.core.display import as_html
from uncertainty_suite.core.registry import lookup
from uncertainty_suite.monitors import threshold_at

Objective = Callable[[Any], float]

FALSE_ALARM_RATE = 0.05
_PENALTY = 10
_COARSE_STEPS = 32


class Rates(NamedTuple):
    """The share of normal inputs let through, and of each OOD class caught."""

    tnr: float
    tpr: dict[str, float]


@dataclass(frozen=True)
class Detection:
    """The usual objective: the share of OOD inputs caught, while false alarms stay bounded.

    Called with a tuned monitor, it returns that share on validation data, averaged over classes.

    >>> print(Detection(["Noise/Gaussian"], tnr_minimum=95))
    the share caught of Noise/Gaussian, at a TNR of at least 95%

    Args:
        ood_classes: The names of the classes. None takes all that the data set has.
        weights: One for each class. None weighs them alike.
        tnr_minimum: The percentage of normal validation inputs that must pass (the true negative
            rate). The threshold is the lowest that meets it. A monitor with a fixed threshold that
            misses it scores TPR + TNR − 10, which is below that of any that meets it.
        false_alarm_rate: Without a `tnr_minimum`, the threshold is set so that at most this share
            of fresh normal inputs alarm, on average. None takes the rate of the call that tunes.
    """

    ood_classes: Sequence[str] | None = None
    weights: Sequence[float] | None = None
    tnr_minimum: float | None = None
    false_alarm_rate: float | None = None

    def __post_init__(self) -> None:
        if self.false_alarm_rate is not None:
            check_fraction("false_alarm_rate", self.false_alarm_rate)
        if isinstance(self.ood_classes, str):
            object.__setattr__(self, "ood_classes", [self.ood_classes])
        if self.tnr_minimum is not None and not 1 < self.tnr_minimum <= 100:
            raise ValueError(
                f"tnr_minimum is a percentage above 1 and up to 100, got {self.tnr_minimum}. "
                "Write 95 for 95%."
            )
        if self.weights is not None and not (
            len(self.weights) == len(self.ood_classes or ())
            and all(weight >= 0 for weight in self.weights)
            and 0 < sum(self.weights) < math.inf
        ):
            raise ValueError(
                f"Expected a weight of 0 or more for each of the ood_classes {self.ood_classes}, "
                f"not all 0, got {self.weights}."
            )

    def __call__(self, monitor: Any) -> float:
        return self.value(self.rates(monitor))

    def __str__(self) -> str:
        bound = f"{100 * (self.false_alarm_rate or FALSE_ALARM_RATE):g}% false alarms"
        if self.tnr_minimum is not None:
            bound = f"a TNR of at least {self.tnr_minimum:g}%"
        return f"the share caught of {', '.join(self.ood_classes or ['all classes'])}, at {bound}"

    def _repr_html_(self) -> str:
        classes = self.ood_classes or ["all classes"]
        weights = np.ones(len(classes)) if self.weights is None else np.array(self.weights)
        return as_html(
            pd.DataFrame({"weight": weights / weights.sum()}, classes), [f"Aim: {self}."]
        )

    def best_threshold(self, normal: np.ndarray) -> float | None:
        """The lowest threshold that meets `tnr_minimum`.

        Args:
            normal: The scores of normal inputs.

        Returns:
            One of those scores, or None if there is no `tnr_minimum`.
        """
        if self.tnr_minimum is None:
            return None
        passing = math.ceil(Fraction(str(self.tnr_minimum)) * len(normal) / 100)
        return float(np.partition(normal, passing - 1)[passing - 1])

    def rates(self, monitor: Any) -> Rates:
        """Measure a monitor on validation data.

        Args:
            monitor: It has a threshold, and its `data` is the data set.

        Returns:
            The share of normal inputs that pass, and of each OOD class that is caught.

        Raises:
            ValueError: If there is no OOD class.
        """
        data = monitor.data
        names = data.ood_names() if self.ood_classes is None else self.ood_classes
        if not names:
            raise ValueError("Tuning needs an OOD class, but there is none. Add one with ood=.")
        passed = float(np.mean(~monitor.evaluate(data.held_back("val"))))
        caught = {name: float(monitor.evaluate(data.get_OOD_val(name)).mean()) for name in names}
        return Rates(passed, caught)

    def value(self, rates: Rates) -> float:
        """The objective, from measured rates.

        Args:
            rates: The result of `rates`.

        Returns:
            The weighted mean share caught, with the penalty if `tnr_minimum` is missed.
        """
        caught = float(np.average(list(rates.tpr.values()), weights=self.weights))
        if self.tnr_minimum is not None and round(100 * rates.tnr, 9) < self.tnr_minimum:
            return caught + rates.tnr - _PENALTY
        return caught


def named_objective(
    name: str, ood_classes: Sequence[str], tnr_minimum: float | None = None
) -> Detection:
    """One of Monitizer's objectives. For the generated classes, list them as `ood_classes`.

    >>> named_objective("OptimalForOODClass", ["Noise/Gaussian", "Perturbation/Light"]).ood_classes
    ['Noise/Gaussian']
    """
    kind = lookup(name, NAMED_OBJECTIVES, "objective")
    if not ood_classes:
        raise ValueError(f"{name} needs ood_classes, such as Noise/Gaussian, but got none.")
    if kind.bounded and tnr_minimum is None:
        raise ValueError(f"{name} needs a tnr_minimum, such as 95, but got none.")
    classes = list(ood_classes[:1] if kind.classes == "first" else ood_classes)
    return Detection(classes, None, tnr_minimum if kind.bounded else None)


def held_threshold(normal: np.ndarray, false_alarm_rate: float, searching: bool) -> float:
    """The threshold for a false-alarm rate, during a search of parameters or after it.

    A search favours parameters whose threshold came out low by luck. So it sees only every other
    normal score, and the others set the final threshold, which keeps the rate on fresh inputs.
    """
    if len(normal) // 2 + 1 < 1 / false_alarm_rate - 1e-9:
        raise ValueError(
            f"Tuning at a false-alarm rate of {false_alarm_rate:g} needs about "
            f"{2 / false_alarm_rate:.0f} normal validation rows, got {len(normal)}. "
            "Give more, or allow a higher rate."
        )
    if searching:
        return threshold_at(normal[::2], false_alarm_rate)
    return max(threshold_at(rows, false_alarm_rate) for rows in (normal[1::2], normal))


def scan_thresholds(
    value_at: Callable[[float], float], normal: np.ndarray, exact: bool
) -> float | None:
    """The best threshold for an objective of unknown form.

    Only the scores of normal inputs are tried. Between two of them, a lower threshold catches more
    and raises no further false alarm.

    Args:
        value_at: The objective at a threshold.
        normal: The scores of the normal validation inputs.
        exact: Try all of them. If not, a coarse grid is narrowed around its best point.

    Returns:
        The threshold; or None if always alarming is as good as any, which means that the objective
        puts no bound on false alarms.
    """
    candidates = np.unique(normal[np.isfinite(normal)])[::-1]
    always = value_at(-math.inf)
    while True:
        stride = 1 if exact else max(1, len(candidates) // _COARSE_STEPS)
        values = [value_at(float(threshold)) for threshold in candidates[::stride]]
        if not values or (stride == 1 and always >= max(values)):
            return None
        best = stride * int(np.argmax(values))
        if stride == 1:
            return float(candidates[best])
        candidates = candidates[max(0, best - stride) : best + stride + 1]
