"""Monitors of the distance from features h to the nearest training rows, or to their classes.

M_c = (h − μ_c)ᵀ Σ⁻¹ (h − μ_c) is the squared Mahalanobis distance to class c, with the class's mean
μ_c and one covariance Σ for all classes.
"""

import functools
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy.linalg import lapack

from uncertainty_suite.core.checks import check_count
from uncertainty_suite.features import Layers, NotApplicable, Reduced, Signal
from uncertainty_suite.features.logits import energy
from uncertainty_suite.features.probes import after_step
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
from uncertainty_suite.quantifiers.arrays import Array, SameArray, argmax, namespace

_TILE_ROWS = 2**15
Gaussians = dict[str, Array]
"""An `origin`, a matrix that `whitens` rows measured from it, and the whitened class `means`."""


class Layerwise(Monitor):
    """The base of monitors that learn something about each class, in each of several layers.

    Args:
        layer_indices: A list of layers, each by name, path or position; or "all" for every
            non-linear hidden layer. None reads the features that enter the last layer.
    """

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

    selects_largest = True
    k: int = tunable(1, check=check_count)

    @property
    def _bank_size(self) -> int:
        return len(self.get_learned()["bank_"])

    def _k_bounds(self) -> IntegerBounds:
        return IntegerBounds(1, min(self._bank_size, 200))

    def _apply_parameters(self) -> None:
        super()._apply_parameters()
        if self._fitted and self.k > self._bank_size:
            raise ValueError(
                f"k={self.k} neighbours need as many training rows, got {self._bank_size}. "
                "Fit on more rows, or lower k."
            )


class KNN(Neighbours):
    """The distance from the features to those of the k-th nearest training row (Sun et al., 2022).

    All features are first scaled to length 1. The monitor keeps those of every training row.

    Args:
        k: Which neighbour counts. `fit` needs at least that many rows.
    """

    names = ("knn",)
    reads = ("features",)
    k: int = tunable(50, Neighbours._k_bounds, check_count)

    def learn(self, features: np.ndarray) -> None:
        require_directions(features, self.name)
        self.bank_ = unit(features)

    def score(self, features: SameArray) -> SameArray:
        xp = namespace(features)
        cosine = xp.min(largest_products(unit(features), self.bank_, self.k), axis=1)
        return xp.sqrt(xp.maximum(2 - 2 * cosine, 0.0))


class NNGuide(Neighbours):
    """The energy, weighted by the similarity to confident training rows (Park et al., 2023).

    With features h and E = log Σ exp z, the score is −E times the mean of the k largest
    E_i · cos(h, h_i) over the training rows i. The monitor keeps the features of all of them.

    Args:
        k: How many neighbours count. `fit` needs at least that many rows.
    """

    names = ("nnguide",)
    reads = ("features", Reduced("logits", energy))
    k: int = tunable(10, Neighbours._k_bounds, check_count)

    def learn(self, features: np.ndarray, energies: np.ndarray) -> None:
        self.bank_ = unit(features) * energies.astype(features.dtype)[:, None]

    def score(self, features: SameArray, energies: SameArray) -> SameArray:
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
    """Each row's squared Mahalanobis distance to the nearest class mean."""

    def squared(part: Array) -> Array:
        return norm(from_nearest(whitened(part, gaussians), gaussians["means"])) ** 2

    return by_chunks(squared, rows, width=gaussians["means"].shape[0])


class MDS(Layerwise):
    """The squared Mahalanobis distance to the nearest class mean (Lee et al., 2018).

    The classes share one covariance. Maps are averaged over their positions.

    Args:
        weights: The score is a weighted sum over the layers. Give one weight for each, or one for
            all. A change of `layer_indices` puts them back to 1.
        perturbation: The input first takes a step of this size, in its own units, along the sign
            of the gradient that lowers the distance. That costs further passes for each layer.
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

    def score(self, layers: list[SameArray], inputs: Any = None) -> SameArray:
        if inputs is not None:
            layers = [self._perturbed(inputs, place, rows) for place, rows in enumerate(layers)]
        distances = [distance(*pair) for pair in zip(layers, self.gaussians_, strict=True)]
        weights = per_layer("weights", self.weights, len(layers))
        return functools.reduce(operator.add, map(operator.mul, weights, distances))

    def _perturbed(self, inputs: Any, place: int, rows: Array) -> Array:
        gaussians = self.gaussians_[place]
        offsets = from_nearest(whitened(rows, gaussians), gaussians["means"])
        downhill = -offsets @ namespace(rows).transpose(gaussians["whitens"])
        layer = self.network.expand(Layers(self.layer_indices))[place]
        return after_step(self.network, inputs, layer, unit(downhill), self.perturbation)

    def _apply_parameters(self) -> None:
        super()._apply_parameters()
        if self._fitted:
            per_layer("weights", self.weights, len(self.gaussians_))


class RMD(Layerwise):
    """Relative Mahalanobis distance, summed over the layers (Ren et al., 2021).

    It is the score of `MDS`, less the same distance to one Gaussian over all training rows.
    """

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

    def score(self, layers: list[SameArray]) -> SameArray:
        pairs = zip(layers, self.gaussians_, strict=True)
        relative = (distance(rows, each) - distance(rows, whole) for rows, (each, whole) in pairs)
        return functools.reduce(operator.add, relative)


class MahalanobisPlusPlus(Monitor):
    """The score of `MDS`, on features that are scaled to length 1 (Müller and Hein, 2025)."""

    names = ("mahalanobis++", "mds++")
    reads = ("features",)
    learns_from = ("features", "classes")

    def learn(self, features: np.ndarray, classes: np.ndarray) -> None:
        require_directions(features, self.name)
        self.gaussians_ = fit_gaussians(unit(features), classes)

    def score(self, features: SameArray) -> SameArray:
        return distance(unit(features), self.gaussians_)
