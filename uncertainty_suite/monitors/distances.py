"""Monitors of the distance from features h to the nearest training rows, or to their classes.

M_c = (f − μ_c)ᵀ Σ⁻¹ (f − μ_c) is that of Mahalanobis, with class means μ_c and one covariance Σ.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy.linalg import lapack

from uncertainty_suite.core.checks import check_count
from uncertainty_suite.features import Layers, NotApplicable, Reduced
from uncertainty_suite.features.logits import energy
from uncertainty_suite.features.probes import after_step
from uncertainty_suite.features.signals import Signal
from uncertainty_suite.monitors.base import Monitor
from uncertainty_suite.monitors.bounds import FloatBounds, IntegerBounds, ListOfBounds
from uncertainty_suite.monitors.numerics import (
    class_means,
    largest,
    norm,
    require_directions,
    scatter,
    unit,
)
from uncertainty_suite.monitors.parameters import (
    layers_parameter,
    list_of,
    number,
    per_layer,
    tunable,
)
from uncertainty_suite.monitors.threads import by_chunks, over_rows
from uncertainty_suite.quantifiers.arrays import Array, argmax, namespace

_TILE_ROWS = 2**15
Gaussians = dict[str, Array]
"""An `origin`, a matrix that `whitens` rows measured from it, and the whitened class `means`."""


class Layerwise(Monitor):
    """Learns from `layer_indices` and the classes, and scores those layers and the prediction."""

    layer_indices: Any = layers_parameter()

    @property
    def learns_from(self) -> Sequence[Signal]:
        return Layers(self.layer_indices), "classes"

    @property
    def reads(self) -> Sequence[Signal]:
        return Layers(self.layer_indices), "predicted"


def largest_products(queries: Array, bank: Array, k: int) -> Array:
    """Each query's k largest dot products with the rows of `bank`, exactly and in no order."""
    if (xp := namespace(queries)) is not np:
        return largest(queries @ xp.transpose(bank), k)
    tiles = np.array_split(bank, -(-len(bank) // _TILE_ROWS))

    def search(part: slice) -> np.ndarray:
        return largest(np.hstack([_candidates(queries[part], tile, k) for tile in tiles]), k).copy()

    step = max(2**21 // len(tiles[0]), min(bank.shape[1], 256))
    return np.concatenate([*over_rows(search, len(queries), step)])


def _candidates(queries: np.ndarray, bank: np.ndarray, k: int) -> np.ndarray:
    """A few of each query's products, among which are its k largest.

    The products are dealt into columns. The k largest must lie in the k columns with the largest
    maxima, and a maximum costs far less than a selection.
    """
    depth = int(np.sqrt(len(bank) / k) / 2)
    if depth < 2:
        return queries @ bank.T
    columns = -(-len(bank) // depth)
    products = np.empty((len(queries), depth * columns), bank.dtype)
    products[:, len(bank) :] = -np.inf
    np.matmul(queries, bank.T, out=products[:, : len(bank)])
    maxima = products.reshape(-1, depth, columns).max(axis=1)
    best = np.argpartition(maxima, -k, axis=1)[:, None, -k:]
    places = best + columns * np.arange(len(queries) * depth).reshape(-1, depth, 1)
    return products.take(places).reshape(len(queries), -1)


class Neighbours(Monitor):
    """The base of monitors that keep a `bank_` of training rows, and search it for `k` of them."""

    selects = True
    bank_: np.ndarray
    k: int

    def _k_bounds(self) -> IntegerBounds:
        return IntegerBounds(1, min(len(self.bank_), 200))

    def _settle(self) -> None:
        super()._settle()
        if self._fitted and self.k > len(self.bank_):
            raise ValueError(
                f"k={self.k} neighbours need as many training rows, got {len(self.bank_)}. "
                "Fit on more rows, or lower k."
            )


class KNN(Neighbours):
    """The distance to the k-th nearest training row, each h of length 1 (Sun et al., 2022)."""

    names = ("knn",)
    reads = ("features",)
    k: int = tunable(50, Neighbours._k_bounds, check_count)

    def learn(self, features: np.ndarray) -> None:
        require_directions(features, self.name)
        self.bank_ = unit(features)

    def score(self, features: Array) -> Array:
        xp = namespace(features)
        cosine = xp.min(largest_products(unit(features), self.bank_, self.k), axis=1)
        return xp.sqrt(xp.maximum(2 - 2 * cosine, 0.0))


class NNGuide(Neighbours):
    """−E(z) times the mean of the k largest E(z_i) · cos(h, h_i) (Park et al., 2023)."""

    names = ("nnguide",)
    reads = ("features", Reduced("logits", energy))
    k: int = tunable(10, Neighbours._k_bounds, check_count)

    def learn(self, features: np.ndarray, energies: np.ndarray) -> None:
        self.bank_ = unit(features) * energies.astype(features.dtype)[:, None]

    def score(self, features: Array, energies: Array) -> Array:
        guides = largest_products(unit(features), self.bank_, self.k)
        return -energies * namespace(guides).mean(guides, axis=1)


def fit_gaussians(
    rows: np.ndarray, classes: np.ndarray | None = None, ridge: float = 1e-6
) -> Gaussians:
    """Class means and their pooled covariance, or one Gaussian if there are no classes.

    `ridge` times the mean variance is added in every direction. So a singular covariance gives
    finite distances, and leaving the space that the training rows span gives large ones.
    """
    classes = np.zeros(len(rows), int) if classes is None else classes
    means = class_means(rows, classes)
    covariance = scatter(rows, means, np.unique(classes, return_inverse=True)[1])
    floor = max(ridge * covariance.diagonal().mean(), 1e-12 * np.square(means).mean()) or 1e-30
    covariance[np.diag_indices_from(covariance)] += floor
    whitens = lapack.dtrtri(np.linalg.cholesky(covariance), lower=True)[0].T
    origin = means.mean(axis=0).astype(np.float32).astype(float)  # as a program will hold it
    return {
        "origin": origin,
        "whitens": np.ascontiguousarray(whitens),
        "means": (means - origin) @ whitens,
    }


def in_single_precision(gaussians: Gaussians) -> Gaussians:
    """The same Gaussians, in half the memory and twice as fast."""
    return {name: array.astype(np.float32) for name, array in gaussians.items()}


def whitened(rows: Array, gaussians: Gaussians) -> Array:
    """The rows in the units of the Gaussians, where M_c is a plain squared distance."""
    return (rows - gaussians["origin"]) @ gaussians["whitens"]


def from_nearest(white: Array, means: Array) -> Array:
    """Each whitened row minus the nearest class mean."""
    xp = namespace(white)
    nearness = white @ xp.transpose(means) - xp.sum(xp.square(means), axis=1) / 2
    return white - xp.take(means, argmax(nearness), axis=0)


def distance(rows: Array, gaussians: Gaussians) -> Array:
    """min over c of M_c."""

    def squared(part: Array) -> Array:
        return norm(from_nearest(whitened(part, gaussians), gaussians["means"])) ** 2

    return by_chunks(squared, rows, width=gaussians["means"].shape[0])


class MDS(Layerwise):
    """Σ over layers of weight · min M_c (Lee et al., 2018). Maps are averaged over positions.

    With a `perturbation` ε, the input first takes a step ε · sign(−∇ min M_c) for each layer.
    """

    names = ("mds", "mahalanobis")
    weights: list[float] = tunable(
        [1.0],
        lambda m: ListOfBounds([FloatBounds(-10, 10)] * len(m.gaussians_)),
        list_of(number()),
        searched=False,
        follows="layer_indices",
    )
    perturbation: float = tunable(0.0, FloatBounds(0, 0.1), number(0), searched=False)

    @property
    def reads(self) -> Sequence[Signal]:
        return (Layers(self.layer_indices), *(["inputs"] if self.perturbation else []))

    def learn(self, layers: list[np.ndarray], classes: np.ndarray) -> None:
        self.gaussians_ = [fit_gaussians(rows, classes) for rows in layers]

    def score(self, layers: list[Array], inputs: Any = None) -> Array:
        if inputs is not None:
            layers = [self._perturbed(inputs, place, rows) for place, rows in enumerate(layers)]
        distances = [distance(*pair) for pair in zip(layers, self.gaussians_, strict=True)]
        weights = per_layer("weights", self.weights, len(layers))
        return sum(weight * each for weight, each in zip(weights, distances, strict=True))

    def _perturbed(self, inputs: Any, place: int, rows: Array) -> Array:
        gaussians = self.gaussians_[place]
        offsets = from_nearest(whitened(rows, gaussians), gaussians["means"])
        downhill = -offsets @ namespace(rows).transpose(gaussians["whitens"])
        layer = self.network.expand(Layers(self.layer_indices))[place]
        return after_step(self.network, inputs, layer, unit(downhill), self.perturbation)

    def _settle(self) -> None:
        super()._settle()
        if self._fitted:
            per_layer("weights", self.weights, len(self.gaussians_))


class RMD(Layerwise):
    """Σ over layers of min M_c − M₀, with M₀ from one Gaussian over all rows (Ren et al., 2021)."""

    names = ("rmd",)

    @property
    def reads(self) -> Sequence[Signal]:
        return (Layers(self.layer_indices),)

    def learn(self, layers: list[np.ndarray], classes: np.ndarray) -> None:
        if self.network.classes == 1 or (np.ptp(classes) == 0 and np.ptp(layers[0], axis=0).any()):
            raise NotApplicable(
                "rmd compares the distance to a class with that to all rows, which is the same "
                "where there is one class or none, so it would be blind. Choose auto or mds."
            )
        self.gaussians_ = [[fit_gaussians(rows, classes), fit_gaussians(rows)] for rows in layers]

    def score(self, layers: list[Array]) -> Array:
        pairs = zip(layers, self.gaussians_, strict=True)
        return sum(distance(f, each) - distance(f, whole) for f, (each, whole) in pairs)


class MahalanobisPlusPlus(Monitor):
    """min M_c of the penultimate features scaled to length 1 (Müller and Hein, 2025)."""

    names = ("mahalanobis++", "mds++")
    reads = ("features",)
    learns_from = ("features", "classes")

    def learn(self, features: np.ndarray, classes: np.ndarray) -> None:
        require_directions(features, self.name)
        self.gaussians_ = fit_gaussians(unit(features), classes)

    def score(self, features: Array) -> Array:
        return distance(unit(features), self.gaussians_)
