"""A classifier's accuracy from its probabilities.

Calibrated confidence is right while the model knows its inputs, however their mix changes. On
inputs that it does not know it stays too sure, and piles its answers on a few classes. So a
second, cautious estimate lets no class have more right answers than it had in the reference. That
one is wrong when only the mix of classes changes. The result moves from the first to the second
with the evidence that the inputs are of a new kind.
"""

import math
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from uncertainty_suite.drift.performance.estimates import (
    Estimate,
    Readings,
    Rule,
    Tally,
    Z,
    grouped,
    outcomes_of,
    predicted_classes,
    ramp,
    usual_scores,
)
from uncertainty_suite.metrics.inputs import as_labels

# These were chosen on a ResNet-20, under the corruptions `CHOSEN_ON` of benchmarks/. A pair is the
# start and the end of a `ramp`, between which a sign of drift goes from 0 to its full weight.
_MORE_DOUBT = (1.2, 1.8)  # the expected errors, over those that the mix of classes explains
_FEWER_ERRORS = (1.5, 2.5)  # the reference's errors, over the expected ones
_MOSTLY_UNFAMILIAR = (0.4, 0.9)  # the share of unfamiliar rows, for moving the estimate
_SURELY_UNFAMILIAR = (0.0, 0.25)  # the same share, for moving the top of the band
_LOST_FOR_DOUBT = 3  # the most points of accuracy that go with each lost point of confidence
_BELOW, _ABOVE = 0.25, 0.1  # how the band widens for each point by which confidence has fallen
_UNKNOWN = 0.15  # the bottom of the band drops by this share of the unfamiliar rows' right answers
_TRUSTED = 0.9  # the share of the estimate's drop that the top follows, once the monitor agrees

_TINY = float(np.finfo(np.float32).tiny)
_LOG_TEMPERATURES = (-7.0, 9.0)
_PRIOR_ROWS = 5
_CELLS = 300
_ROUNDING = 1e-12


@dataclass(kw_only=True)
class Accuracy(Rule):
    """The rule for a classifier with three classes or more.

    Attributes:
        threshold: With two classes, the probability above which class 1 is predicted.
        temperature, scale: They calibrate confidence, so that its mean on the reference equals the
            accuracy there.
        cut: The confidence that as many rows of the reference reach as are right (average
            thresholded confidence: Garg et al. 2022, arXiv:2201.04234).
        cut_scale: Corrects the share of rows that reach `cut` for ties at that value.
        predicted, confident: For each predicted class, its rows in the reference, and the sum of
            their confidences.
    """

    threshold: float = 0.5
    temperature: float = 1.0
    scale: float = 1.0
    cut: float = 0.0
    cut_scale: float = 1.0
    predicted: np.ndarray = field(default_factory=lambda: np.empty(0))
    confident: np.ndarray = field(default_factory=lambda: np.empty(0))

    @classmethod
    def fit(cls, readings: Readings, y: ArrayLike) -> Self:
        """Learn from the reference and its labels."""
        from scipy.optimize import brentq

        rule = cls._with_accuracy(readings, y)
        logits = _shifted_logits(readings.outputs)
        wanted = (rule.reference * rule.rows + 0.5) / (rule.rows + 1)  # never quite certain

        def excess(log_temperature: float) -> float:
            return _top_probability(logits, math.exp(log_temperature)).mean() - wanted

        low, high = _LOG_TEMPERATURES
        found = low if excess(low) < 0 else high if excess(high) > 0 else None
        found = brentq(excess, low, high, xtol=1e-4) if found is None else found
        rule.temperature, rule.scale = math.exp(found), wanted / (wanted + excess(found))
        return rule._learn_confidence(readings)

    @classmethod
    def _with_accuracy(cls, readings: Readings, y: ArrayLike, **fields: Any) -> Self:
        rows, width = readings.outputs.shape
        usual = usual_scores(readings.scores)
        rule = cls(rows=rows, width=width, reference=0.0, usual=usual, **fields)
        rule.reference = float(outcomes_of(readings, y, rule.threshold).mean())
        return rule

    def _learn_confidence(self, readings: Readings) -> Self:
        classes, confidence = self.classes(readings.outputs), self._confidence(readings.outputs)
        self.cut = float(np.quantile(confidence, 1 - self.reference, method="lower"))
        self.cut_scale = self.reference / float(np.mean(confidence >= self.cut))
        self.predicted = np.bincount(classes, minlength=self.width)
        self.confident = np.bincount(classes, confidence, self.width)
        return self

    def classes(self, probs: np.ndarray) -> np.ndarray:
        """The predicted classes."""
        return predicted_classes(probs, self.threshold)

    def _confidence(self, probs: np.ndarray) -> np.ndarray:
        return np.minimum(
            self.scale * _top_probability(_shifted_logits(probs), self.temperature), 1
        )

    def _sums(self, readings: Readings, groups: np.ndarray, count: int) -> Tally:
        confidence = self._confidence(readings.outputs)
        by_class = groups, count, self.classes(readings.outputs), self.width
        return {
            "predicted": grouped(*by_class),
            "confident": grouped(*by_class, confidence),
            "above_cut": grouped(*by_class, confidence >= self.cut),
            "squares": np.bincount(groups, confidence**2, count),
        }

    def _estimate(self, tally: Tally, unfamiliar: float | None) -> Estimate:
        if not (rows := int(tally["valid"])):
            return Estimate(0.0, 0.0, 0.0, {"accuracy": 0.0}, 0.0)
        plain, unlike = tally["confident"].sum() / rows, unfamiliar or 0.0
        doubt, unexplained = self._doubt(tally)
        cautious, too_sure = self._cautious(tally), self._too_sure(tally)
        gap = max(plain - cautious, 0)
        by_outputs = doubt * min(gap, _LOST_FOR_DOUBT * unexplained)
        by_monitor = ramp(unlike, *_MOSTLY_UNFAMILIAR) * gap
        most = max(by_outputs, by_monitor)
        # With two classes, lopsided and less sure answers are what any ordinary shift looks like.
        lost = most if self.width > 2 else by_monitor
        error, fall = self._standard_error(tally), max(self.reference - plain, 0)
        unknown = doubt if unfamiliar is None else unfamiliar
        least = plain - max(most, too_sure * (plain - min(cautious, self.reference)))
        low = least * (1 - _UNKNOWN * unknown) - _BELOW * fall - Z * error
        trusted = _TRUSTED * ramp(unlike, *_SURELY_UNFAMILIAR)
        high = plain - trusted * lost + _ABOVE * fall + Z * error
        answered = rows / tally["rows"]
        accuracy, low, high = (answered * np.clip([plain - lost, low, high], 0, 1)).tolist()
        warnings = []
        if max(doubt, too_sure) >= 0.5:
            warnings.append(
                f"The model is far {'less' if doubt else 'more'} sure than on the reference. If "
                "its inputs are of a new kind, its confidence says little, and the truth may lie "
                "outside the band."
            )
        metrics = {"accuracy": accuracy} | self._metrics(tally, 1 - lost / plain)
        return Estimate(accuracy, low, high, metrics, error, unfamiliar, warnings)

    def _doubt(self, tally: Tally) -> tuple[float, float]:
        """Compare confidence with what the mix of predicted classes explains.

        Returns:
            How clearly it is lower, from 0 to 1; and by how much it is lower.
        """
        rows, explained = tally["valid"], self._explained(tally)
        plain = tally["confident"].sum() / rows
        variance = max(tally["squares"] / rows - plain**2, 0) * (1 / rows + 1 / self.rows)
        ratio = (1 - plain - Z * math.sqrt(variance)) / explained
        return ramp(ratio, *_MORE_DOUBT), max(1 - plain - explained, 0)

    def _too_sure(self, tally: Tally) -> float:
        """How clearly, from 0 to 1, confidence is higher than the reference can explain."""
        rows, usual = tally["valid"], min(self._explained(tally), 1 - self.reference)
        fewest = usual - Z * math.sqrt(usual * (1 - usual) * (1 / rows + 1 / self.rows))
        expected = max(1 - tally["confident"].sum() / rows, _ROUNDING)
        return ramp(fewest / expected, *_FEWER_ERRORS)

    def _explained(self, tally: Tally) -> float:
        """The share of errors that the reference would have with this mix of predicted classes."""
        usual = self.confident.sum() / self.rows
        by_class = (self.confident + _PRIOR_ROWS * usual) / (self.predicted + _PRIOR_ROWS)
        return max(1 - tally["predicted"] @ by_class / tally["valid"], 0.5 / self.rows)

    def _cautious(self, tally: Tally) -> float:
        """The accuracy if no class has more right answers than in the reference, but for chance."""
        rows, right = tally["valid"], self.confident / self.rows
        most = right + np.sqrt((right + 1 / self.rows) * (1 / rows + 1 / self.rows))
        claimed = np.stack([tally["confident"], self.cut_scale * tally["above_cut"]]) / rows
        return float(np.minimum(claimed, most).sum(axis=1).mean())

    def _standard_error(self, tally: Tally) -> float:
        """The error from sampling both these rows and the reference's rows of their classes."""
        rows = tally["valid"]
        variance = max((tally["confident"].sum() - tally["squares"]) / rows, 2 / self.rows)
        weight = np.sum((tally["predicted"] / rows) ** 2 / np.maximum(self.predicted, 1))
        return math.sqrt(variance * (1 / rows + weight))

    def _metrics(self, tally: Tally, kept: float) -> dict[str, float]:
        """The metrics besides accuracy. `kept` is the share of confidence that is believed."""
        return {}


@dataclass(kw_only=True)
class BinaryAccuracy(Accuracy):
    """For two classes, where the chance of class 1 gives the whole confusion matrix.

    Attributes:
        edges, chances: Narrow cells of the probability of class 1, and its frequency in each.
    """

    edges: np.ndarray
    chances: np.ndarray

    @classmethod
    def fit(cls, readings: Readings, y: ArrayLike, threshold: float = 0.5) -> Self:
        from uncertainty_suite.calibration import IsotonicScaler

        probs = readings.outputs
        scaler = IsotonicScaler(from_logits=False).fit(probs[:, 1], as_labels(y, probs))
        corners = scaler.curves_[1][0] * (1 + _ROUNDING)  # so that no cell straddles a step
        quantiles = np.quantile(probs[:, 1], np.linspace(0, 1, _CELLS), method="lower")
        edges = np.unique([*quantiles, *corners.clip(0, 1), *np.linspace(0, 1, 21), threshold])[:-1]
        cells, bounds = edges.searchsorted(probs[:, 1]), np.r_[0, edges, 1]
        counts = np.bincount(cells, minlength=len(edges) + 1)
        means = np.bincount(cells, probs[:, 1], len(counts)) / np.maximum(counts, 1)
        typical = np.where(counts, means, (bounds[:-1] + bounds[1:]) / 2)
        fields = {"threshold": threshold, "edges": edges, "chances": scaler.predict(typical)[:, 1]}
        return cls._with_accuracy(readings, y, **fields)._learn_confidence(readings)

    def _confidence(self, probs: np.ndarray) -> np.ndarray:
        chance = self.chances[self.edges.searchsorted(probs[:, 1])]
        return np.where(self.classes(probs), chance, 1 - chance)

    def _sums(self, readings: Readings, groups: np.ndarray, count: int) -> Tally:
        cells = self.edges.searchsorted(readings.outputs[:, 1])
        counts = grouped(groups, count, cells, len(self.chances))
        return super()._sums(readings, groups, count) | {"cells": counts}

    def _estimate(self, tally: Tally, unfamiliar: float | None) -> Estimate:
        estimate = super()._estimate(tally, unfamiliar)
        unknown = dict.fromkeys(("accuracy", "precision", "recall", "f1", "auroc"), math.nan)
        return replace(estimate, metrics=unknown | estimate.metrics)

    def _metrics(self, tally: Tally, kept: float) -> dict[str, float]:
        says_yes = np.arange(len(self.chances)) > self.edges.searchsorted(self.threshold)
        chances = np.where(says_yes, kept * self.chances, 1 - kept * (1 - self.chances))
        positives, negatives = tally["cells"] * chances, tally["cells"] * (1 - chances)
        found, claimed, total = positives @ says_yes, tally["cells"] @ says_yes, positives.sum()
        ordered = positives @ (negatives.cumsum() - negatives / 2)
        ratios = {
            "precision": (found, claimed),
            "recall": (found, total),
            "f1": (2 * found, claimed + total),
            "auroc": (ordered, total * negatives.sum()),
        }
        return {name: float(a / b) if b else math.nan for name, (a, b) in ratios.items()}


def _shifted_logits(probs: np.ndarray) -> np.ndarray:
    """Logits, less each row's largest."""
    logits = np.log(np.maximum(probs, _TINY), dtype=float)
    return logits - logits.max(axis=1, keepdims=True)


def _top_probability(logits: np.ndarray, temperature: float) -> np.ndarray:
    return 1 / np.exp(np.maximum(logits / temperature, -70)).sum(axis=1)
