"""Monitors that compare an input's features h with those of the nearest training rows."""

import numpy as np

from uncertainty_suite.core.checks import check_count
from uncertainty_suite.monitors.base import Monitor
from uncertainty_suite.monitors.bounds import IntegerBounds
from uncertainty_suite.monitors.numerics import energy, unit
from uncertainty_suite.monitors.parameters import tunable
from uncertainty_suite.monitors.threads import over_rows

_TILE_ROWS = 2**15


def largest_products(queries: np.ndarray, bank: np.ndarray, k: int) -> np.ndarray:
    """Each query's k largest dot products with the rows of `bank`, exactly and in no order."""
    tiles = np.array_split(bank, -(-len(bank) // _TILE_ROWS))

    def search(part: slice) -> np.ndarray:
        found = np.hstack([_candidates(queries[part], tile, k) for tile in tiles])
        found.partition(-k, axis=1)
        return found[:, -k:].copy()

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
        self.bank_ = unit(features)

    def score(self, features: np.ndarray) -> np.ndarray:
        cosine = largest_products(unit(features), self.bank_, self.k).min(axis=1)
        return np.sqrt(np.maximum(2 - 2 * cosine.astype(float), 0))


class NNGuide(Neighbours):
    """−E(z) times the mean of the k largest E(z_i) · cos(h, h_i) (Park et al., 2023)."""

    names = ("nnguide",)
    reads = ("features", "logits")
    k: int = tunable(10, Neighbours._k_bounds, check_count)

    def learn(self, features: np.ndarray, logits: np.ndarray) -> None:
        self.bank_ = unit(features) * energy(logits).astype(features.dtype)[:, None]

    def score(self, features: np.ndarray, logits: np.ndarray) -> np.ndarray:
        return -energy(logits) * largest_products(unit(features), self.bank_, self.k).mean(axis=1)
