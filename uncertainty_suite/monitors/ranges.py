"""Monitors that learn the ranges or clusters in which the training rows' activations lie.

Those with a range for each class check that of the predicted class, and always raise an alarm on a
class that the training data lacks.
"""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from keras import ops

from uncertainty_suite.core.checks import check_count
from uncertainty_suite.features import Activation, Layers, Signal
from uncertainty_suite.monitors.base import Monitor
from uncertainty_suite.monitors.distances import Layerwise
from uncertainty_suite.monitors.numerics import groups, held_out
from uncertainty_suite.monitors.parameters import (
    FloatBounds,
    IntegerBounds,
    ListOfBounds,
    layer_parameter,
    layers_parameter,
    list_of,
    number,
    per_layer,
    tunable,
)

Ranges = dict[str, np.ndarray]
"""The `classes` that occur, and for each a row of `low` and of `high` values."""
_MAX_CLUSTERS = 100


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

    names = ("gauss",)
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


def _k_means(rows: np.ndarray, k: int) -> Any:
    from sklearn.cluster import KMeans
    from sklearn.exceptions import ConvergenceWarning

    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)  # fewer distinct rows than clusters
        return KMeans(k, n_init=1, random_state=0).fit(rows)


class Box(Layerwise):
    """Boxes around the clusters of each class and layer (Henzinger et al., 2020).

    The number of clusters grows until one more would lower the inertia by less than the share
    `clustering_threshold`. The score is the L1 distance to the nearest box of the predicted class,
    in units of the layer's summed standard deviations, at the layer where it is largest. So a
    threshold of 0 raises an alarm if, in any layer, the input is outside every box.
    """

    names = ("box",)
    clustering_threshold: float = tunable(
        0.07, FloatBounds(0.03, 0.8, log=True), number(0, 1, above=True), refit=True
    )

    def learn(self, layers: list[np.ndarray], classes: np.ndarray) -> None:
        self.scales_ = [float(rows.std(axis=0).sum()) or 1.0 for rows in layers]
        self.boxes_ = [
            {str(label): self._boxes(rows[members]) for label, members in groups(classes)}
            for rows in layers
        ]

    def score(self, layers: list[np.ndarray], predicted: np.ndarray) -> np.ndarray:
        distances = np.full((len(layers), len(predicted)), np.inf)
        for label, members in groups(predicted):
            for nearest, rows, boxes in zip(distances, layers, self.boxes_, strict=True):
                rows = rows[members]
                for low, high in boxes.get(str(label), ()):
                    beyond = np.abs(rows - rows.clip(low, high)).sum(axis=1)
                    nearest[members] = np.minimum(nearest[members], beyond)
        return (distances / np.array(self.scales_)[:, None]).max(axis=0)

    def _boxes(self, rows: np.ndarray) -> np.ndarray:
        """The lowest and highest corner of each cluster, as `(clusters, 2, width)`."""
        clusters, inertia = (
            np.zeros(len(rows), int),
            len(rows) * rows.var(axis=0, dtype=float).sum(),
        )
        for k in range(2, min(len(rows), _MAX_CLUSTERS) + 1):
            finer = _k_means(rows, k)
            if finer.inertia_ >= (1 - self.clustering_threshold) * inertia:
                break
            clusters, inertia = finer.labels_, finer.inertia_
        return np.array([(rows[m].min(axis=0), rows[m].max(axis=0)) for _, m in groups(clusters)])


class FeatureCluster(Monitor):
    """MindArmour's detector: min over k-means centres c of Σ |c_i − f_i| / Σ |c_i|.

    The sums run over the `n_cluster` largest coordinates of each centre. By default there is one
    cluster for each class, from 2 to 100.
    """

    names = ("feature_cluster", "featurecluster")
    n_cluster: int | None = tunable(
        None,
        lambda m: IntegerBounds(2, min(_MAX_CLUSTERS, m.rows_)),
        lambda name, value: check_count(name, value, 2),
        refit=True,
    )
    layer: str | int | None = layer_parameter(refit=True)

    @property
    def reads(self) -> Sequence[Signal]:
        return (Activation(self.layer),)

    def learn(self, rows: np.ndarray) -> None:
        k = self.n_cluster or int(np.clip(self.network.classes, 2, _MAX_CLUSTERS))
        if k > len(rows):
            raise ValueError(
                f"n_cluster={k} needs at least {k} training rows, got {len(rows)}. "
                "Fit on more rows, or lower it."
            )
        centres = _k_means(rows, k).cluster_centers_.astype(float)
        self.units_ = np.argsort(-centres, axis=1, kind="stable")[:, :k]
        self.centres_ = np.take_along_axis(centres, self.units_, axis=1)
        self.rows_ = len(rows)

    def score(self, rows: np.ndarray) -> np.ndarray:
        nearest = np.full(len(rows), np.inf)
        for units, centre in zip(self.units_, self.centres_, strict=True):
            distance = np.abs(rows[:, units] - centre).sum(axis=1)
            np.minimum(nearest, distance / max(np.abs(centre).sum(), 1e-12), out=nearest)
        return nearest
