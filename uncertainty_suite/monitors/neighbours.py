"""Monitors that compare an input's features h with those of the nearest training rows."""

import numpy as np

from uncertainty_suite.monitors.base import Monitor
from uncertainty_suite.monitors.bounds import IntegerBounds
from uncertainty_suite.monitors.numerics import energy, unit
from uncertainty_suite.monitors.parameters import tunable
from uncertainty_suite.support.checks import check_count

_BLOCK_VALUES = 2**23


def largest_products(queries: np.ndarray, bank: np.ndarray, k: int) -> np.ndarray:
    """Each query's k largest dot products with the rows of `bank`, exactly and in no order.

    The products are dealt into columns. The k largest must lie in the k columns with the largest
    maxima, and a maximum costs far less than a selection, so only those columns are searched.
    """
    depth = max(int(np.sqrt(len(bank) / k) / 2), 1)
    columns = -(-len(bank) // depth)
    step = min(max(_BLOCK_VALUES // len(bank), 128), len(queries))
    buffer = np.empty((step, depth * columns), bank.dtype)
    buffer[:, len(bank) :] = -np.inf
    found = np.empty((len(queries), k), bank.dtype)
    for start in range(0, len(queries), step):
        part = queries[start : start + step]
        products = buffer[: len(part)]
        np.matmul(part, bank.T, out=products[:, : len(bank)])
        if depth > 1:
            maxima = products.reshape(-1, depth, columns).max(axis=1)
            best = np.argpartition(maxima, -k, axis=1)[:, None, -k:]
            places = best + columns * np.arange(len(part) * depth).reshape(-1, depth, 1)
            products = products.take(places).reshape(len(part), -1)
        products.partition(-k, axis=1)
        found[start : start + step] = products[:, -k:]
    return found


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
