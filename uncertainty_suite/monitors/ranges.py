"""Monitors that learn the ranges or clusters in which the training rows' activations lie.

Those with a range for each class check that of the predicted class, and always raise an alarm on a
class that the training data lacks.
"""

import functools
import math
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from keras import ops

from uncertainty_suite.core import trees
from uncertainty_suite.core.checks import check_count
from uncertainty_suite.core.trees import FLOAT32_MAX
from uncertainty_suite.features import Activation, Layers, Signal
from uncertainty_suite.monitors.base import Monitor
from uncertainty_suite.monitors.bounds import FloatBounds, IntegerBounds, ListOfBounds
from uncertainty_suite.monitors.distances import Layerwise
from uncertainty_suite.monitors.numerics import groups, held_out, last_step, widest_row
from uncertainty_suite.monitors.parameters import (
    layer_parameter,
    layers_parameter,
    list_of,
    number,
    per_layer,
    tunable,
)
from uncertainty_suite.monitors.threads import by_chunks
from uncertainty_suite.quantifiers.arrays import Array, SameArray, argmax, cast_like, namespace

Ranges = dict[str, Array]
"""The `classes` that occur, and for each its `low` and its `high` values."""
_MAX_CLUSTERS = 100


def _fit_ranges(rows: np.ndarray, classes: np.ndarray, ends: Callable[[np.ndarray], Any]) -> Ranges:
    return _as_ranges(np.unique(classes), (ends(rows[members]) for _, members in groups(classes)))


def _as_ranges(classes: np.ndarray, ends: Iterable[Any]) -> Ranges:
    pairs = (
        [end.clip(-FLOAT32_MAX, FLOAT32_MAX).astype(np.float32)[None] for end in each]
        for each in ends
    )
    low, high = trees.join_rows(pairs, len(classes))
    return {"classes": classes, "low": low, "high": high}


def _excess_over(
    ranges: Ranges, rows: Array, predicted: Array, excess: Callable[..., Array]
) -> Array:
    """`excess(rows, low, high)`, with the ranges of each row's class; infinity if it has none."""
    xp = namespace(rows)

    def found(part: Array, own: Array) -> Array:
        matches = cast_like(xp.equal(own[:, None], ranges["classes"]), part)
        low, high = (xp.take(ranges[end], argmax(matches), axis=0) for end in ("low", "high"))
        return xp.where(xp.max(matches, axis=1) > 0, excess(part, low, high), np.inf)

    return by_chunks(found, rows, predicted, width=widest_row(ranges))


def _two_sigma(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    mean, spread = rows.mean(axis=0, dtype=float), 2 * rows.std(axis=0, dtype=float)
    return mean - spread, mean + spread


def _outside(rows: Array, low: Array, high: Array) -> Array:
    return namespace(rows).sum(cast_like((rows < low) | (rows > high), rows), axis=1)


def _largest_of(scores: list[Array]) -> Array:
    return functools.reduce(namespace(scores[0]).maximum, scores)


class Gauss(Layerwise):
    """Counts the units outside the predicted class's mean ± 2σ (Hashemi et al., 2021).

    The score is the largest (count − t + 1) / width of any layer, with t = 1 by default.

    Args:
        thresholds: A count t for each layer. With them, `threshold` defaults to 0, which gives the
            published verdict: an alarm if any layer's count reaches its t.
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

    def score(self, layers: list[SameArray], predicted: SameArray) -> SameArray:
        limits = per_layer("thresholds", self.thresholds or [1], len(layers))
        widths = [rows.shape[1] for rows in layers]

        def largest_share(*counts: Array) -> Array:
            each = zip(counts, limits, widths, strict=True)
            return _largest_of([(count - limit + 1) / width for count, limit, width in each])

        pairs = zip(self.ranges_, layers, strict=True)
        return last_step(
            largest_share, *(_excess_over(*pair, predicted, _outside) for pair in pairs)
        )

    def _apply_parameters(self) -> None:
        super()._apply_parameters()
        if self.thresholds is not None and self.threshold is None:
            self._values["threshold"] = 0.0
        if self.thresholds is not None and self._fitted:
            per_layer("thresholds", self.thresholds, len(self.ranges_))


class GaussOne(Monitor):
    """The number of logits outside the predicted class's mean ± 2σ (Hashemi et al., 2021)."""

    names = ("gauss-one", "gauss_one")
    reads = ("logits", "predicted")
    learns_from = ("logits", "classes")

    def learn(self, logits: np.ndarray, classes: np.ndarray) -> None:
        self.ranges_ = _fit_ranges(logits, classes, _two_sigma)

    def score(self, logits: SameArray, predicted: SameArray) -> SameArray:
        return _excess_over(self.ranges_, logits, predicted, _outside)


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


def _deviation(rows: Array, low: Array, high: Array) -> Array:
    xp = namespace(rows)
    below, above = (low - rows) / (xp.abs(low) + 1e-6), (rows - high) / (xp.abs(high) + 1e-6)
    return xp.sum(xp.maximum(xp.maximum(below, above), 0.0), axis=1)


class Gram(Monitor):
    """How far the Gram matrices' row sums leave their training range (Sastry and Oore, 2020).

    Each layer's relative excess is divided by its mean on a held-out tenth of the training rows.

    Args:
        layer_indices: A list of layers, each by name, path or position; or "all" for every
            non-linear hidden layer.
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
        usual = np.where(np.isfinite(usual), usual, 0).mean(axis=0, dtype=float)
        self.scales_ = np.maximum(usual, 1e-6)

    def score(self, layers: list[SameArray], predicted: SameArray) -> SameArray:
        return namespace(predicted).sum(self._deviations(layers, predicted) / self.scales_, axis=1)

    def _deviations(self, layers: list[Array], predicted: Array) -> Array:
        pairs = zip(self.ranges_, layers, strict=True)
        each = [_excess_over(*pair, predicted, _deviation) for pair in pairs]
        return namespace(predicted).stack(each, axis=1)


def _k_means(rows: np.ndarray, k: int) -> Any:
    from sklearn.cluster import KMeans
    from sklearn.exceptions import ConvergenceWarning

    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)  # fewer distinct rows than clusters
        is_usual = 1e-12 < np.abs(rows).max() < 1e12  # or else squares need double precision
        return KMeans(k, n_init=1, random_state=0).fit(rows if is_usual else rows.astype(float))


def _box_ranges(boxes: dict[Any, np.ndarray]) -> Ranges:
    """Each class's boxes, with the last one repeated until all classes have as many."""
    most = max(map(len, boxes.values()))
    ends = (trees.pad_rows(own, most).swapaxes(0, 1) for own in boxes.values())
    return _as_ranges(np.array([*map(int, boxes)]), ends)


def _to_boxes(rows: Array, low: Array, high: Array) -> Array:
    xp, rows = namespace(rows), rows[:, None]
    return xp.min(xp.sum(xp.maximum(xp.maximum(low - rows, rows - high), 0.0), axis=2), axis=1)


class Box(Layerwise):
    """The distance to boxes around the clusters of each class and layer (Henzinger et al., 2020).

    The score is the L1 distance to the nearest box of the predicted class, in units of the layer's
    summed standard deviations, at the layer where it is largest. So a threshold of 0 raises an
    alarm if, in any layer, the input is outside every box.

    Args:
        clustering_threshold: k-means gets more clusters until one more would lower the inertia by
            less than this share. So a lower value gives more and tighter boxes.
    """

    names = ("box",)
    clustering_threshold: float = tunable(
        0.07, FloatBounds(0.03, 0.8, log=True), number(0, 1, above=True), refit=True
    )

    def learn(self, layers: list[np.ndarray], classes: np.ndarray) -> None:
        self.scales_ = [float(rows.std(axis=0, dtype=float).sum()) or 1.0 for rows in layers]
        self.ranges_ = [
            _box_ranges({label: self._boxes(rows[members]) for label, members in groups(classes)})
            for rows in layers
        ]

    def score(self, layers: list[SameArray], predicted: SameArray) -> SameArray:
        each = zip(self.ranges_, layers, self.scales_, strict=True)
        return _largest_of([_excess_over(r, rows, predicted, _to_boxes) / s for r, rows, s in each])

    def _restore(self, learned: dict[str, Any]) -> None:
        if "boxes_" in learned:  # as files of version 1 hold them
            learned["ranges_"] = [*map(_box_ranges, learned.pop("boxes_"))]
        super()._restore(learned)

    def _boxes(self, rows: np.ndarray) -> np.ndarray:
        """The lowest and highest corner of each cluster, as `(clusters, 2, width)`."""
        clusters = np.zeros(len(rows), int)
        inertia = len(rows) * rows.var(axis=0, dtype=float).sum()
        for k in range(2, min(len(rows), _MAX_CLUSTERS) + 1):
            finer = _k_means(rows, k)
            if finer.inertia_ >= (1 - self.clustering_threshold) * inertia:
                break
            clusters, inertia = finer.labels_, finer.inertia_
        return np.array([(rows[m].min(axis=0), rows[m].max(axis=0)) for _, m in groups(clusters)])


class FeatureCluster(Monitor):
    """MindArmour's detector: the relative distance from a layer's output f to k-means centres c.

    The score is the least Σ |c_i − f_i| / Σ |c_i|, over the `n_cluster` largest coordinates of c.

    Args:
        n_cluster: The number of centres. None takes one for each class, from 2 to 100.
        layer: A name, path or position. None reads the features that enter the last layer.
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

    def learn(self, activations: np.ndarray) -> None:
        k = self.n_cluster or int(np.clip(self.network.classes, 2, _MAX_CLUSTERS))
        if k > len(activations):
            raise ValueError(
                f"n_cluster={k} needs at least {k} training rows, got {len(activations)}. "
                "Fit on more rows, or lower it."
            )
        centres = _k_means(activations, k).cluster_centers_.astype(float)
        self.units_ = np.argsort(-centres, axis=1, kind="stable")[:, :k]
        self.centres_ = np.take_along_axis(centres, self.units_, axis=1)
        self.rows_ = len(activations)

    def score(self, activations: SameArray) -> SameArray:
        xp = namespace(activations)
        sizes = xp.maximum(xp.sum(xp.abs(self.centres_), axis=1), 1e-37)

        def nearest(part: Array) -> Array:
            offsets = xp.take(part, self.units_, axis=1) - self.centres_
            return xp.min(xp.sum(xp.abs(offsets), axis=2) / sizes, axis=1)

        return by_chunks(nearest, activations, width=math.prod(self.units_.shape))
