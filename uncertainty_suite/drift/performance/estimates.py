"""The types that lead from a model's outputs to an estimate of its performance.

A reader gives `Readings` of each row. A `Rule` adds them up to a `Tally`, and turns the tally into
an `Estimate`. Tallies can be added, so the rows may come in any parts and need not be kept.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from uncertainty_suite.core import trees
from uncertainty_suite.core.display import as_html
from uncertainty_suite.metrics.inputs import as_labels, as_targets

Z = 1.96
"""The standard errors on each side of a 95% interval."""

Tally = dict[str, np.ndarray]
"""Sums over rows, with a first axis for groups of rows. Those of several parts can be added."""

_USUAL = 0.9  # the share of the reference that counts as familiar
_WORTH_A_WARNING = 0.2


@dataclass(frozen=True)
class Estimate:
    """What the model's performance on some rows seems to be.

    Args:
        accuracy: The share of right answers; NaN for a regressor.
        low, high: A band around the accuracy, or around a regressor's `"mae"`. It holds the error
            of sampling, and grows with the signs of drift. It is no guarantee.
        metrics: `"accuracy"`, and for two classes `"precision"`, `"recall"`, `"f1"` and `"auroc"`
            of class 1; for a regressor `"mae"`, the mean absolute error.
        standard_error: The part of the uncertainty that comes from sampling alone.
        unfamiliar: The share of rows that are unlike the reference, beyond chance; None if nothing
            could tell.
        warnings: Why the truth may lie outside the band.
    """

    accuracy: float
    low: float
    high: float
    metrics: dict[str, float]
    standard_error: float
    unfamiliar: float | None = None
    warnings: list[str] = field(default_factory=list)

    @property
    def is_reliable(self) -> bool:
        """Whether there is no warning."""
        return not self.warnings

    def to_frame(self) -> pd.DataFrame:
        """A table of one row: the `metrics`, the band, `unfamiliar` and `is_reliable`."""
        main, *others = self.metrics.items()
        row = dict([main, ("low", self.low), ("high", self.high), *others])
        if self.unfamiliar is not None:
            row["unfamiliar"] = self.unfamiliar
        return pd.DataFrame(row | {"is_reliable": self.is_reliable}, ["estimate"])

    def _repr_html_(self) -> str:
        return as_html(self.to_frame(), self.warnings)


@dataclass(frozen=True)
class Readings:
    """What a model, its monitor or a guard says of each row. What it cannot say is None.

    Attributes:
        outputs: `(rows, classes)` probabilities or `(rows, values)` predictions; NaN if invalid.
        spread: How far off a regressor expects to be, in any unit, as `(rows,)`.
        scores: A monitor's scores; NaN for the rows that it was fitted on.
        features: What the model's last layer reads.
        alarms, accepted: A guard's decisions.
    """

    outputs: np.ndarray
    are_classes: bool
    spread: np.ndarray | None = None
    scores: np.ndarray | None = None
    features: np.ndarray | None = None
    alarms: np.ndarray | None = None
    accepted: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.outputs)

    @property
    def valid(self) -> np.ndarray:
        """Which rows have an output."""
        return trees.finite_rows([self.outputs, self.spread])

    def take(self, rows: Any) -> Self:
        """Some of the rows."""
        return replace(self, **trees.take_rows(self._arrays(), rows))

    @classmethod
    def join(cls, parts: Sequence[Self]) -> Self:
        """The rows of one part after another."""
        return replace(parts[0], **trees.join_rows(part._arrays() for part in parts))

    def _arrays(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "are_classes"}


@dataclass(kw_only=True)
class Rule(ABC):
    """The base of the ways to estimate performance: what they learn, and the sums that they take.

    Attributes:
        rows, width: How many rows the reference had, and how many outputs each row.
        reference: The reference's accuracy, or its mean error.
        usual: A monitor's score that few of the reference's rows exceed, the share that do exceed
            it, and how many rows were scored. None if nothing can tell unfamiliar rows.
    """

    rows: int
    width: int
    reference: float
    usual: tuple[float, float, int] | None

    @abstractmethod
    def _sums(self, readings: Readings, groups: np.ndarray, count: int) -> Tally:
        """This rule's sums over valid rows."""

    @abstractmethod
    def _estimate(self, tally: Tally, unfamiliar: float | None) -> Estimate:
        """The estimate for one group."""

    def tally(self, readings: Readings, groups: np.ndarray, count: int) -> Tally:
        """Sum up the rows of each of `count` groups. `groups` has each row's group number."""
        if readings.outputs.shape[1] != self.width:
            raise ValueError(
                f"Expected {self.width} outputs for each row, as in the reference, got "
                f"{readings.outputs.shape[1]}. Pass one input as a row, of shape (1, outputs)."
            )
        sums = {"rows": np.bincount(groups, minlength=count)}
        if not (valid := readings.valid).all():
            readings, groups = readings.take(valid), groups[valid]
        sums["valid"] = np.bincount(groups, minlength=count)
        if self.usual is not None:
            sums["unusual"] = np.bincount(groups[self._unusual(readings)], minlength=count)
        return sums | self._sums(readings, groups, count)

    def conclude(self, tally: Tally) -> Estimate:
        """The estimate from the sums of one group."""
        rows, valid, unfamiliar = int(tally["rows"]), int(tally["valid"]), None
        if self.usual is not None and valid:
            _, rate, scored = self.usual
            chance = Z * math.sqrt(max(rate * (1 - rate), 1 / scored) * (1 / valid + 1 / scored))
            unfamiliar = ramp(int(tally["unusual"]) / valid, rate + chance, 1)
        estimate, warnings = self._estimate(tally, unfamiliar), []
        if (unfamiliar or 0) >= _WORTH_A_WARNING:
            warnings.append(
                f"{unfamiliar:.0%} of the rows are unlike the reference. Without labels nobody can "
                "know how the model does on them, and the truth may lie outside the band."
            )
        if valid < rows:
            fate = "are left out" if math.isnan(estimate.accuracy) else "count as wrong"
            warnings.append(f"{rows - valid:,} of {rows:,} rows hold or give NaN, and {fate}.")
        return replace(estimate, warnings=warnings + estimate.warnings)

    def _unusual(self, readings: Readings) -> np.ndarray:
        assert self.usual is not None and readings.scores is not None
        return readings.scores > self.usual[0]


def predicted_classes(probs: np.ndarray, threshold: float) -> np.ndarray:
    """The likeliest class; of two, class 1 where its probability is above the threshold."""
    if probs.shape[1] == 2:
        return (probs[:, 1] > np.float64(threshold)).astype(int)
    return probs.argmax(axis=1)


def outcomes_of(readings: Readings, y: ArrayLike, threshold: float = 0.5) -> np.ndarray:
    """For each row, whether it is right, or its mean absolute error."""
    outputs = readings.outputs
    if not readings.are_classes:
        return abs(as_targets("y", y, outputs) - outputs).mean(axis=1, dtype=float)
    return (predicted_classes(outputs, threshold) == as_labels(y, outputs)) & readings.valid


def usual_scores(scores: np.ndarray | None) -> tuple[float, float, int] | None:
    """`Rule.usual`, from a monitor's scores of the reference."""
    if scores is None:
        return None
    known = scores[~np.isnan(scores)]
    limit = float(np.quantile(known, _USUAL, method="higher"))
    return limit, float(np.mean(known > limit)), len(known)


def grouped(
    groups: np.ndarray, count: int, cells: np.ndarray, size: int, weights: Any = None
) -> np.ndarray:
    """`(count, size)`: how many rows of each group fall in each cell, or their total weight."""
    return np.bincount(groups * size + cells, weights, count * size).reshape(count, size)


def ramp(value: float, start: float, end: float) -> float:
    """0 up to `start`, 1 from `end` on, and a straight line between."""
    return float(np.clip((value - start) / (end - start), 0, 1)) if start < end else 0.0
