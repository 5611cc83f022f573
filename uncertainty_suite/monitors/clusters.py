"""Monitors that cluster the training rows' activations with k-means."""

import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

from uncertainty_suite.core.checks import check_count
from uncertainty_suite.features import Activation, Signal
from uncertainty_suite.monitors.base import Monitor
from uncertainty_suite.monitors.bounds import FloatBounds, IntegerBounds
from uncertainty_suite.monitors.layerwise import Layerwise
from uncertainty_suite.monitors.numerics import groups
from uncertainty_suite.monitors.parameters import layer_parameter, number, tunable

_MAX_CLUSTERS = 100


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
