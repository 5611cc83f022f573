"""The kernel two-sample test of Gretton et al. (2012)."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np
import pandas as pd

from uncertainty_suite.core.checks import check_count
from uncertainty_suite.core.progress import progress
from uncertainty_suite.core.trees import row_slices
from uncertainty_suite.drift.base import BatchDetector, takes_extractor_first
from uncertainty_suite.drift.categories import category_codes, pearson
from uncertainty_suite.drift.embedding import Embedding, is_common
from uncertainty_suite.drift.kernels import Kernel, Points, get_kernel, with_lengthscale
from uncertainty_suite.drift.results import DriftResult
from uncertainty_suite.drift.samples import Sample

_MOST_ROWS = 250_000
_MOST_PERMUTATIONS = 10**6
_RARE_WEIGHT = 0.3  # about how much the statistic of one column of numbers varies by chance
_SMALL_SHARE = 0.02
_DOUBLE_PRECISION_ROWS = 1024
_INDICATORS_AT_ONCE = 2**26
_VALUES_AT_ONCE = 2**18


@takes_extractor_first
@dataclass(eq=False, repr=False)
class KernelMMDDriftDetector(BatchDetector):
    """Tests whether a batch and the reference have the same joint distribution.

    The statistic is the unbiased estimate of MMD²: the mean kernel within the reference, plus that
    within the batch, minus twice that between them. The p-value is (1 + k) / (1 + n_perm), where k
    of `n_perm` random relabellings of the pooled rows reach that statistic. Categories under 1%
    of the rows add a term of their own, from Pearson's statistic. The time grows with the square of
    the number of rows, of which there can be 250,000. See Gretton et al. (2012).

    Args:
        n_perm: How many relabellings to draw, up to a million. A feature extractor may stand first
            instead, followed by `reducer` and `alpha`, as for `KSDriftDetector`.
        feature_extractor: What turns inputs into the features to compare: a Keras model or layer,
            `ModelFeatures`, `UncertaintyFeatures`, `UntrainedEncoder`, or any function of a batch.
        reducer: A scikit-learn transformer, such as `PCA(2)`. A copy is fitted on a random half of
            the reference, and new rows are compared with the other half.
        alpha: The highest chance of a false alarm on a batch from the reference's distribution.
        seed: With the same seed, two detectors give the same results. With None, `fit` draws one.
        kernel: "gaussian", "exponential", "rational_quadratic", or an object such as
            `GaussianKernel(lengthscale=2)`.
        categorical: Columns of a DataFrame to read as categories although they hold numbers.
        numeric: Columns to test as numbers although they look like IDs or times.

    >>> x = np.random.default_rng(0).normal(size=(200, 3))
    >>> detector = KernelMMDDriftDetector(n_perm=99, seed=0).fit(x[:100])
    >>> detector.test(x[100:]).is_drift, detector.test(x[100:] + 5).p_value
    (False, 0.01)
    """

    n_perm: int = 1000
    feature_extractor: Any = None
    reducer: Any = None
    alpha: float = 0.05
    seed: int | None = None
    _: KW_ONLY
    kernel: str | Kernel = "gaussian"
    categorical: Sequence[Hashable] = ()
    numeric: Sequence[Hashable] = ()

    tests_gaps = True

    def __post_init__(self) -> None:
        super().__post_init__()
        get_kernel(self.kernel)
        least_alpha = 1 / (1 + _MOST_PERMUTATIONS)
        if check_count("n_perm", self.n_perm) > _MOST_PERMUTATIONS or self.alpha < least_alpha:
            raise ValueError(
                f"n_perm can be at most {_MOST_PERMUTATIONS:,}, which reaches an alpha of "
                f"{least_alpha:.0e}, got n_perm={self.n_perm:,} and alpha={self.alpha}. For "
                "smaller p-values, use KSDriftDetector."
            )
        if 1 / (1 + self.n_perm) > self.alpha:
            raise ValueError(
                f"With n_perm={self.n_perm} no p-value is below {1 / (1 + self.n_perm):.3g}, so "
                f"alpha={self.alpha} can never be reached. Set n_perm to at least "
                f"{int(np.ceil(1 / self.alpha)) - 1}."
            )

    def _statistic(self, batch: Sample) -> float:
        return float(self._relabelled(batch, 0)[0])

    def _statistics(self, batches: list[Sample]) -> Iterator[float]:
        """Score an experiment's batches.

        A small batch hardly moves the median distance. Such batches therefore all use the
        reference's length scale, and the kernel's mean within the reference is computed only once.
        """
        reference = self.reference_
        is_plain = reference.names is None and not any(b.missing().any() for b in batches)
        if not is_plain or len(batches[0]) > _SMALL_SHARE * len(reference):
            yield from super()._statistics(batches)
            return
        embedding = fit_embedding(self, reference)
        points = Points.of(embedding(reference))
        kernel = with_lengthscale(get_kernel(self.kernel), points, self._rng("test"))
        baseline = mean_kernel(points, kernel)
        for batch in batches:
            own = Points.of(embedding(batch), points.centre)
            parts = map(points.take, row_slices(len(points), _VALUES_AT_ONCE // len(own)))
            between = sum(kernel(own.squares(part)).sum() for part in parts)
            yield baseline + mean_kernel(own, kernel) - 2 * between / (len(own) * len(points))

    def _test(self, batch: Sample) -> DriftResult:
        self._warn_if_powerless(len(batch), ways=1 + (len(batch) == len(self.reference_)))
        observed, *others = statistics = self._relabelled(batch, self.n_perm)
        rounding = 1e-4 * statistics.std() + 1e-13  # equal statistics must count as equal
        p_value = (1 + int(np.sum(np.array(others) >= observed - rounding))) / (1 + self.n_perm)
        return DriftResult(float(observed), p_value, bool(p_value <= self.alpha))

    def _relabelled(self, batch: Sample, count: int) -> np.ndarray:
        """The statistic as the rows are labelled, then under `count` random labellings."""
        small, large = sorted([batch, self.reference_], key=len)
        size, total = len(small), len(small) + len(large)
        _check_size(total)
        pooled = small.join(large)
        points = Points.of(fit_embedding(self, pooled)(pooled))
        rare = _RareCategories(pooled) if self.conventions.counts_rare_categories else None
        rng = self._rng("test")
        kernel = with_lengthscale(get_kernel(self.kernel), points, rng)
        statistics = []
        at_once = max(1, _INDICATORS_AT_ONCE // total)
        for start in range(0, count + 1, at_once):
            groups = [
                rng.choice(total, size, replace=False, shuffle=False) if index else np.arange(size)
                for index in range(start, min(start + at_once, count + 1))
            ]
            statistics.append(squared_mmd(points, kernel, np.array(groups)))
            if rare and rare.columns:
                statistics[-1] += [*map(rare.term, groups)]
        return np.concatenate(statistics)


def fit_embedding(detector: Any, sample: Sample) -> Embedding:
    """Fit the map from rows to points.

    The columns of an array are standardised, unless they come from an extractor or a reducer, or
    the kernel has a `lengthscale`, which is in their own units.
    """
    has_columns = bool(detector.column_kinds) and detector.reducer is None
    return Embedding.fit(sample, has_columns and get_kernel(detector.kernel).lengthscale is None)


class _RareCategories:
    """The part of the statistic for the categories that the embedding does not tell apart.

    Each column's χ² is standardised, and weighted so that by chance it varies no more than a
    column of numbers. It depends on the pooled rows and the labelling alone, so the test is exact.
    """

    def __init__(self, pooled: Sample) -> None:
        self.columns = []
        for labels in pooled.labels.T:
            codes = category_codes(labels)
            common = is_common(np.bincount(own := pd.factorize(labels)[0]))[own]
            codes = np.unique(np.where(common, -1, codes), return_inverse=True)[1]
            if freedom := int(codes.max()):
                weight = _RARE_WEIGHT * (1 - common.mean()) / np.sqrt(2 * freedom * pooled.width)
                self.columns.append((codes, np.bincount(codes), freedom, weight))

    def term(self, group: np.ndarray) -> float:
        """What to add to MMD² between these rows and the others. Its mean by chance is 0."""
        total, term = len(self.columns[0][0]), 0.0
        for codes, totals, freedom, weight in self.columns:
            counts = np.bincount(codes[group], minlength=len(totals))
            chi2 = pearson(counts, totals, len(group) / total).sum()
            term += weight * (chi2 - freedom * total / (total - 1))
        return term * (1 / len(group) + 1 / (total - len(group)))


def _check_size(rows: int) -> None:
    """Refuse more rows than a kernel can be summed over in minutes."""
    if rows > _MOST_ROWS:
        raise ValueError(
            f"MMD takes time in the square of the rows, so it accepts at most {_MOST_ROWS:,}, got "
            f"{rows:,}. Pass a random subset, or use KSDriftDetector."
        )


def squared_mmd(points: Points, kernel: Kernel, groups: np.ndarray) -> np.ndarray:
    """The unbiased MMD² between the points that each row of `groups` lists and all the others.

    With the diagonal left out, the three sums of the statistic follow from the kernel's sum within
    the group and its row sums. A small group's sum is computed directly. For larger groups, all
    sums come from one product of the kernel matrix with their indicators, a tile at a time.
    """
    total, m = len(points), groups.shape[1]
    n, share = total - m, m / total
    dtype = np.float64 if total <= _DOUBLE_PRECISION_ROWS else np.float32
    direct = m**2 * (4 * points.left.shape[1] + 1000) < total**2 and m**2 <= _VALUES_AT_ONCE
    # Centred indicators keep the sums small, so that single precision is enough.
    centred = np.full((total, 0 if direct else len(groups)), -share, dtype)
    if not direct:
        centred[groups, np.arange(len(groups))[:, None]] = 1 - share
    row_sums, forms = _kernel_sums(points, kernel, centred)
    touching, whole = row_sums[groups].sum(axis=1), row_sums.sum()
    if direct:
        within = _sums_within(points, kernel, groups)
    else:
        within = forms + 2 * share * touching - share**2 * whole
    return (
        (whole - 2 * touching + within) / (n * (n - 1))
        + within / (m * (m - 1))
        - 2 * (touching - within) / (n * m)
    )


def mean_kernel(points: Points, kernel: Kernel) -> float:
    """The mean over all pairs of different points."""
    count = len(points)
    _check_size(count)
    return float(
        _kernel_sums(points, kernel, np.empty((count, 0)))[0].sum() / (count * (count - 1))
    )


def _kernel_sums(points: Points, kernel: Kernel, vectors: np.ndarray) -> tuple[np.ndarray, ...]:
    """The row sums of the kernel matrix K, and vᵀKv for each column v, with K's diagonal at 0."""
    row_sums, forms = np.zeros(len(points)), np.zeros(vectors.shape[1])
    tiles = list(points.tiles())
    with progress("Comparing all pairs of rows", len(tiles)) as advance, np.errstate(over="ignore"):
        for rows, columns in tiles:
            block = kernel(points.take(rows).squares(points.take(columns), vectors.dtype.type))
            if rows == columns:
                block = np.triu(block, 1)
            row_sums[rows] += block.sum(axis=1, dtype=float)
            row_sums[columns] += block.sum(axis=0, dtype=float)
            forms += 2 * np.einsum("ip,ip->p", vectors[rows], block @ vectors[columns])
            advance(1)
    return row_sums, forms


def _sums_within(points: Points, kernel: Kernel, groups: np.ndarray) -> np.ndarray:
    size = groups.shape[1]
    at_once = max(1, _VALUES_AT_ONCE // (size * max(size, points.left.shape[1])))
    chunks = (points.take(groups[part]) for part in row_slices(len(groups), at_once))
    return np.concatenate([2 * np.triu(kernel(c.squares(c)), 1).sum(axis=(1, 2)) for c in chunks])
