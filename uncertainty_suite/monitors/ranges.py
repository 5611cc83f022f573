"""Monitors that learn a range for each unit and class, and check those of the predicted class.

A prediction of a class that the training data lacks always raises an alarm.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from keras import ops

from uncertainty_suite.core.checks import check_count
from uncertainty_suite.features import Layers, Signal
from uncertainty_suite.monitors.base import Monitor
from uncertainty_suite.monitors.bounds import IntegerBounds, ListOfBounds
from uncertainty_suite.monitors.layerwise import Layerwise
from uncertainty_suite.monitors.numerics import groups, held_out
from uncertainty_suite.monitors.parameters import layers_parameter, list_of, per_layer, tunable

Ranges = dict[str, np.ndarray]
"""The `classes` that occur, and for each a row of `low` and of `high` values."""


def _fit_ranges(rows: np.ndarray, classes: np.ndarray, ends: Callable[[np.ndarray], Any]) -> Ranges:
    low, high = np.stack([ends(rows[members]) for _, members in groups(classes)], axis=1)
    return {"classes": np.unique(classes), "low": low, "high": high}


def _against(
    ranges: Ranges, rows: np.ndarray, predicted: np.ndarray, excess: Callable[..., np.ndarray]
) -> np.ndarray:
    """Each row's sum over units of `excess(row, low, high)`."""
    totals = np.full(len(rows), np.inf)
    places = {label: place for place, label in enumerate(ranges["classes"].tolist())}
    for label, members in groups(predicted):
        if (place := places.get(label)) is not None:
            found = excess(rows[members], ranges["low"][place], ranges["high"][place])
            totals[members] = found.sum(axis=1, dtype=float)
    return totals


def _two_sigma(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    mean, spread = rows.mean(axis=0, dtype=float), 2 * rows.std(axis=0, dtype=float)
    return mean - spread, mean + spread


def _outside(rows: np.ndarray, low: np.ndarray, high: np.ndarray) -> np.ndarray:
    return (rows < low) | (rows > high)


class Gauss(Layerwise):
    """Counts the units outside mean ± 2 standard deviations (Hashemi et al., 2021).

    The score is the largest (count − t + 1) / width of any layer, with t = 1 by default. Given
    `thresholds`, one t for each layer, the threshold becomes 0: an alarm if a count reaches its t.
    """

    names = ("gauss", "gaussian")
    thresholds: list[int] | None = tunable(
        None,
        lambda m: ListOfBounds([IntegerBounds(0, r["low"].shape[1]) for r in m.ranges_]),
        list_of(lambda name, value: check_count(name, value, 0)),
        searched=False,
        follows="layer_indices",
    )

    def learn(self, layers: list[np.ndarray], classes: np.ndarray) -> None:
        self.ranges_ = [_fit_ranges(rows, classes, _two_sigma) for rows in layers]

    def score(self, layers: list[np.ndarray], predicted: np.ndarray) -> np.ndarray:
        limits = per_layer("thresholds", self.thresholds or [1], len(layers))
        shares = [
            (_against(ranges, rows, predicted, _outside) - limit + 1) / rows.shape[1]
            for rows, ranges, limit in zip(layers, self.ranges_, limits, strict=True)
        ]
        return np.max(shares, axis=0)

    def _settle(self) -> None:
        super()._settle()
        if self.thresholds is not None and self.threshold is None:
            self._values["threshold"] = 0.0
        if self.thresholds is not None and self._fitted:
            per_layer("thresholds", self.thresholds, len(self.ranges_))


class GaussOne(Monitor):
    """The number of logits outside mean ± 2 standard deviations (Hashemi et al., 2021)."""

    names = ("gauss-one", "gauss_one")
    reads = ("logits", "predicted")
    learns_from = ("logits", "classes")

    def learn(self, logits: np.ndarray, classes: np.ndarray) -> None:
        self.ranges_ = _fit_ranges(logits, classes, _two_sigma)

    def score(self, logits: np.ndarray, predicted: np.ndarray) -> np.ndarray:
        return _against(self.ranges_, logits, predicted, _outside)


def gram_sums(maps: Any) -> Any:
    """The signed r-th roots of the row sums of Fʳ Fʳᵀ for r = 1 to 5, F being channels × positions.

    A row sum is Fʳ times the sum of Fʳ over channels, so the matrix itself is never formed.
    """
    maps = maps[:, None] if len(maps.shape) == 2 else maps
    size = ops.maximum(ops.max(ops.abs(maps), axis=(1, 2), keepdims=True), 1e-15)
    base = power = maps / size  # so that the powers cannot overflow
    roots = []
    for order in range(1, 6):
        sums = ops.sum(power * ops.sum(power, axis=2, keepdims=True), axis=1)
        roots.append(ops.sign(sums) * ops.abs(sums) ** (1 / order))
        power = power * base
    return ops.concatenate(roots, axis=1) * size[:, 0] ** 2


def _extremes(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return rows.min(axis=0), rows.max(axis=0)


def _deviation(rows: np.ndarray, low: np.ndarray, high: np.ndarray) -> np.ndarray:
    below, above = (low - rows) / (np.abs(low) + 1e-6), (rows - high) / (np.abs(high) + 1e-6)
    return np.maximum(np.maximum(below, above), 0)


class Gram(Monitor):
    """How far the Gram matrices' row sums leave their training range (Sastry and Oore, 2020).

    Each layer's relative excess is divided by its mean on a held-out tenth of the training rows.
    """

    names = ("gram",)
    layer_indices: Any = layers_parameter("all")

    @property
    def learns_from(self) -> Sequence[Signal]:
        return Layers(self.layer_indices, gram_sums), "classes", "predicted"

    @property
    def reads(self) -> Sequence[Signal]:
        return Layers(self.layer_indices, gram_sums), "predicted"

    def learn(self, layers: list[np.ndarray], classes: np.ndarray, predicted: np.ndarray) -> None:
        held = held_out(classes, 10, self.name)
        self.ranges_ = [_fit_ranges(rows[~held], classes[~held], _extremes) for rows in layers]
        usual = self._deviations([rows[held] for rows in layers], predicted[held])
        self.scales_ = np.maximum(np.where(np.isfinite(usual), usual, 0).mean(axis=1), 1e-6)

    def score(self, layers: list[np.ndarray], predicted: np.ndarray) -> np.ndarray:
        return (self._deviations(layers, predicted) / self.scales_[:, None]).sum(axis=0)

    def _deviations(self, layers: list[np.ndarray], predicted: np.ndarray) -> np.ndarray:
        pairs = zip(self.ranges_, layers, strict=True)
        return np.array([_against(ranges, rows, predicted, _deviation) for ranges, rows in pairs])
