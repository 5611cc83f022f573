"""The model's side of a report: its answers, how good they are, and what it finds unfamiliar."""

import math
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from uncertainty_suite.calibration.probabilities import to_probabilities
from uncertainty_suite.core import trees
from uncertainty_suite.data import cells
from uncertainty_suite.drift.performance.estimates import (
    Estimate,
    Readings,
    Rule,
    Tally,
    outcomes_of,
)
from uncertainty_suite.drift.performance.estimator import FEWEST_ROWS, fit_rule, has_one_class
from uncertainty_suite.drift.performance.readers import RowReader
from uncertainty_suite.drift.reporting.batches import Batch
from uncertainty_suite.drift.reporting.roles import Roles
from uncertainty_suite.drift.schema import TableSchema

_MOST_OUTPUTS = 4
_FALSE_ALARM_RATE = 0.05  # for a monitor that has no threshold of its own


class Answers:
    """Reads the model's answers, from columns or by running it, and sums up how good they are.

    Attributes:
        reference: The readings of the reference; None if there are only predicted classes.
        rule: What estimates performance; None if the reference cannot teach it.
        notes: What the reader of the report should know.
    """

    def __init__(self, reference: Batch, roles: Roles, reader: RowReader | None) -> None:
        self.roles, self.reader = roles, reader
        self.rule: Rule | None = None
        self.notes: list[str] = []
        self._classes: pd.Index | None = None
        self._threshold, self._limit, self._are_values = 0.5, math.inf, False
        table: Any = reference.table
        labels = self._labels(reference)
        if reader is not None:
            is_usable = labels is not None and labels.dtype != object and _present(labels).all()
            self.reference = reader.fit(self.inputs(reference), labels if is_usable else None)[0]
        else:
            if roles.prediction is not None:
                column = table[roles.prediction]
                are_fractions = column.dtype.kind == "f" and bool((column.dropna() % 1).any())
                self._are_values = are_fractions and not roles.probability
                if not self._are_values:
                    self._spelling = TableSchema.infer(column.to_frame(0), categorical=[0])
            self.reference = self.read(reference)
        if self.reference is not None:
            self._learn(self.reference, labels, table)

    @property
    def metric(self) -> str:
        """What performance is measured by."""
        return "accuracy" if self.reference is None or self.reference.are_classes else "mae"

    def inputs(self, batch: Batch) -> Any:
        """What the model takes."""
        if not isinstance(batch.x, pd.DataFrame):
            return batch.x
        chosen = batch.x[self.roles.inputs]
        is_text = chosen.shape[1] == 1 and pd.api.types.is_string_dtype(chosen.iloc[:, 0].dropna())
        return trees.to_numpy(chosen.iloc[:, 0]) if is_text else chosen

    def read(self, batch: Batch) -> Any:
        """The `Readings` of a batch; None if there are only predicted classes."""
        table: Any = batch.table
        if self.reader is not None:
            return self.reader.read_all(self.inputs(batch))
        if self.roles.probability:
            outputs = cells.as_numbers(table[self.roles.probability])
            outputs = trees.blank_rows(outputs, ~trees.finite_rows(outputs))
            return Readings(to_probabilities(outputs, False, False), True)
        if self._are_values:
            return Readings(cells.as_numbers(table[[self.roles.prediction]]), False)
        return None

    def variables(self, batch: Batch, readings: Readings | None) -> dict[tuple[str, str], Any]:
        """The model's variables to test for drift, each under a pair of its name and its part."""
        if readings is None:
            return {("predictions", "class"): self._spelled(batch, self.roles.prediction)}
        outputs, valid = readings.outputs, readings.valid
        found: dict[tuple[str, str], Any] = {}
        if not readings.are_classes:
            few = outputs.T if outputs.shape[1] <= _MOST_OUTPUTS else [outputs.mean(axis=1)]
            for number, values in enumerate(few, 1):
                found["predictions", f"output {number}" if len(few) > 1 else ""] = values
        elif outputs.shape[1] == 2:
            found["predictions", "probability of class 1"] = outputs[:, 1]
        else:
            names = range(outputs.shape[1]) if self._classes is None else self._classes
            names = np.array([*map(str, names), ""], object)
            found["predictions", "class"] = names[np.where(valid, outputs.argmax(axis=1), -1)]
            found["predictions", "confidence"] = outputs.max(axis=1)
        if readings.scores is not None:
            unscored = np.isnan(readings.scores)
            alarms = readings.scores > self._limit if readings.alarms is None else readings.alarms
            found["alarms", ""] = np.ma.array(alarms.astype(float), mask=unscored)
        if readings.accepted is not None:
            found["rejected", ""] = 1.0 - readings.accepted
        return found

    def tally(
        self, batch: Batch, readings: Readings | None, groups: np.ndarray, count: int
    ) -> dict[str, Tally]:
        """The sums of the estimate, and of the rows whose labels have come."""
        outcomes = self._outcomes(batch, readings)
        known = ~np.isnan(outcomes)
        real = {
            name: np.bincount(groups[known], outcomes[known] ** power, count)
            for power, name in enumerate(("rows", "sums", "squares"))
        }
        if self.rule is None or readings is None:
            return {"real": real}
        return {"real": real, "estimated": self.rule.tally(readings, groups, count)}

    def estimates(self, sums: dict[str, Tally]) -> list[Estimate]:
        """The estimate of each period, or an empty list if performance cannot be estimated."""
        periods = range(len(sums["real"]["rows"]))
        rule = self.rule
        return [rule.conclude(trees.take_rows(sums["estimated"], i)) for i in periods if rule]

    def _learn(self, readings: Readings, labels: Any, table: Any) -> None:
        """Learn the limit for alarms, the names of the classes, and the rule for estimates."""
        if readings.scores is not None:
            scored = readings.scores[np.isfinite(readings.scores)]
            self._limit = float(np.quantile(scored, 1 - _FALSE_ALARM_RATE, method="higher"))
        if self.reader is not None and not self.reader.has_one_answer:
            self.notes.append("Performance is left out: the model has several answers for a row.")
            return
        width = readings.outputs.shape[1]
        if labels is not None and labels.ndim == 1 and readings.are_classes:
            self._classes = _classes(labels[_present(labels)], width)
        if order := _order_in_words(self._classes):
            self.notes.append(order)
        if self.roles.prediction is not None and readings.are_classes and width == 2:
            self._threshold = _threshold(readings.outputs[:, 1], table[self.roles.prediction])
        known = np.zeros(len(readings), bool) if labels is None else _present(labels)
        if (known := known & readings.valid).sum() >= FEWEST_ROWS:
            targets = self._numbered(labels[known])
        elif readings.are_classes and readings.accepted is not None:
            # A guard's probabilities are calibrated, so labels drawn from them can stand in.
            known = readings.valid
            draws = np.random.default_rng(0).random((known.sum(), 1))
            targets = (readings.outputs[known].cumsum(axis=1)[:, :-1] < draws).sum(axis=1)
            self.notes.append(
                "The reference has no labels, so the estimate rests on the guard's calibration."
            )
        else:
            self.notes.append(
                f"Performance is not estimated: that needs {FEWEST_ROWS} or more labelled rows in "
                "the reference."
            )
            return
        if has_one_class(readings := readings.take(known), targets):
            self.notes.append("Performance is not estimated: the reference has only one class.")
        else:
            self.rule = fit_rule(readings, targets, self._threshold, order)

    def _labels(self, batch: Batch) -> Any:
        table = batch.table
        if self.roles.label is None or table is None or self.roles.label not in table:
            return (
                batch.y if batch.y is None or batch.y.dtype.kind != "U" else batch.y.astype(object)
            )
        return trees.to_numpy(table[self.roles.label])

    def _numbered(self, labels: np.ndarray) -> np.ndarray:
        if self._classes is None:
            return labels
        numbers = self._classes.get_indexer(labels)
        if (numbers < 0).any():
            raise ValueError(
                f"Expected the labels {list(self._classes)[:20]}, as in the reference, got "
                f"{labels[numbers.argmin()]!r}. Leave a label that has not come empty."
            )
        return numbers

    def _outcomes(self, batch: Batch, readings: Readings | None) -> np.ndarray:
        """Whether each row is right, or its absolute error; NaN where no label has come."""
        outcomes, labels = np.full(len(batch), np.nan), self._labels(batch)
        is_judged = self.reader is None or self.reader.has_one_answer
        if labels is None or not is_judged or not (known := _present(labels)).any():
            return outcomes
        table = batch.table
        if readings is None or (
            readings.are_classes and table is not None and self.roles.prediction in table
        ):
            truth = self._spelled(replace(batch, x=pd.DataFrame({0: labels})), 0)
            outcomes[known] = (truth == self._spelled(batch, self.roles.prediction))[known]
            return outcomes
        readings, labels = readings.take(known), self._numbered(labels[known])
        outcomes[known] = outcomes_of(readings, labels, self._threshold)
        return outcomes

    def _spelled(self, batch: Batch, column: Any) -> np.ndarray:
        """A column of classes, spelled as the reference's predictions are."""
        table: Any = batch.table
        return self._spelling.sample(table[column].to_frame(0)).labels[:, 0]


def _present(labels: np.ndarray) -> np.ndarray:
    gaps = pd.isna(labels) | (labels == "" if labels.dtype == object else False)
    return ~gaps.reshape(len(labels), -1).any(axis=1)


def _classes(labels: np.ndarray, count: int) -> pd.Index | None:
    """The names of the classes in their order; None if the labels are their numbers."""
    names = np.sort(pd.unique(labels))
    if names.dtype != object and np.isin(names, np.arange(count)).all():
        return None
    if len(names) != count:
        raise ValueError(
            f"Expected the labels 0 to {count - 1}, or {count} names that sort into the order of "
            f"the probabilities, got {list(names[:20])}. Number the classes as the model does."
        )
    return pd.Index(names)


def _order_in_words(classes: pd.Index | None) -> str:
    """Which name goes with which probability."""
    if classes is None:
        return ""
    if len(classes) == 2:
        return f"The labels count in sorted order, so class 1 is {str(classes[1])!r}."
    return f"The labels count in sorted order, from {str(classes[0])!r} to {str(classes[-1])!r}."


def _threshold(chances: np.ndarray, predictions: pd.Series) -> float:
    """The probability above which the reference's predictions are of the second class."""
    codes, _ = pd.factorize(predictions, sort=True)
    low, high = (chances[(codes == code) & ~np.isnan(chances)] for code in (0, 1))
    if not (len(low) and len(high)) or low.max() <= 0.5 <= high.min():
        return 0.5
    if low.max() > high.min():
        raise ValueError(
            f"Expected {predictions.name!r} to be the second class wherever its probability is "
            "above some threshold, but it is not. Give the probability of that class, or leave "
            "prediction out."
        )
    return float(low.max() + high.min()) / 2
