"""One test for each feature: Kolmogorov–Smirnov for numbers, and χ² for categories."""

import warnings
from bisect import bisect_left
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, field
from functools import cached_property, partial
from typing import Any, cast

import numpy as np
import pandas as pd
import scipy

from uncertainty_suite.core.registry import spelling
from uncertainty_suite.drift.base import BatchDetector, DriftResult
from uncertainty_suite.drift.samples import Sample

_CORRECTIONS = ("bonferroni", "fdr")
_LEAST_EXPECTED = 5
_ENOUGH_HITS = 30


@dataclass(frozen=True)
class FeatureDriftResult(DriftResult):
    """A verdict that says where the drift is.

    Attributes:
        moved: The features that drifted, most significant first: names for a DataFrame, and
            otherwise indices into a flattened row of features.
    """

    moved: list[Any]
    _tests: "_Tests" = field(repr=False, compare=False)

    @cached_property
    def features(self) -> pd.DataFrame:
        """Each feature's `test`, `distance`, uncorrected `p_value` and whether it `moved`."""
        tests = self._tests
        table = pd.DataFrame(
            {
                "test": ["ks"] * len(tests.gaps) + ["chi2"] * len(tests.tables),
                "distance": tests.distances,
                "p_value": [tests.p_value(feature) for feature in range(len(tests.names))],
            },
            index=pd.Index(tests.names, name="feature", tupleize_cols=False),
        )
        return table.assign(moved=table.index.isin(self.moved))


@dataclass(eq=False)
class KSDriftDetector(BatchDetector):
    """Tests each feature alone, and says which ones moved.

    Numbers get the two-sample Kolmogorov–Smirnov test, exact up to 10,000 rows a side and on the
    safe side with ties. A DataFrame's columns of text, booleans or categories get Pearson's χ²
    test. The statistic is the largest distance of any feature, from 0 to 1: the widest gap between
    the two distribution functions, or the total variation between the categories' shares.

    Args:
        correction: "bonferroni" holds the chance of naming any feature wrongly to `alpha`. "fdr"
            (Benjamini–Hochberg) holds the expected share of wrong names to it, and finds more.

    See `Detector` and `BatchDetector` for the other arguments.

    >>> x = np.random.default_rng(0).normal(size=(400, 3))
    >>> KSDriftDetector().fit(x[:200]).test(x[200:] + [0, 1, 0]).moved
    [1]
    """

    feature_extractor: Any = None
    reducer: Any = None
    alpha: float = 0.05
    _: KW_ONLY
    correction: str = "bonferroni"
    categorical: tuple[Any, ...] = ()
    seed: int | None = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        self.correction = spelling(self.correction, _CORRECTIONS, "correction")

    def test(self, batch: Any) -> FeatureDriftResult:
        """Test whether `batch`, of two rows or more, has drifted from the reference, and where."""
        return cast(FeatureDriftResult, super().test(batch))

    def _prepare(self, state: Any) -> None:
        self._sorted = _sorted_columns(self.reference_)

    def _statistic(self, batch: Sample) -> float:
        return float(self._tests(batch).distances.max())

    def _test(self, batch: Sample) -> FeatureDriftResult:
        shares_alpha = batch.width if self.correction == "bonferroni" else 1
        self._warn_if_powerless(len(batch), ways=2 * shares_alpha)
        tests = self._tests(batch)
        decide = tests.bonferroni if self.correction == "bonferroni" else tests.fdr
        p_value, moved = decide(self.alpha)
        p_value = max(p_value, np.finfo(float).tiny)
        names = [tests.names[feature] for feature in moved]
        return FeatureDriftResult(
            float(tests.distances.max()), float(p_value), bool(moved), names, tests
        )

    def _tests(self, batch: Sample) -> "_Tests":
        pairs = zip(self.reference_.labels.T, batch.labels.T, strict=True)
        draws = int(_ENOUGH_HITS * batch.width / self.alpha)
        tables = [_count(*pair) for pair in pairs]
        names = batch.names or list(range(batch.width))
        of_table = partial(_chi2_p_value, most_draws=draws, rng=self._rng("test"))
        return _Tests(names, self._sorted, _sorted_columns(batch), tables, of_table)


class _Tests:
    """The tests of one batch. An exact p-value is costly, so each is computed when first needed."""

    def __init__(
        self,
        names: list[Any],
        reference: np.ndarray,
        batch: np.ndarray,
        tables: list[np.ndarray],
        of_table: Callable[[np.ndarray], float],
    ) -> None:
        if reference.dtype != batch.dtype:  # 0.1 in single and in double precision is one value
            reference, batch = (x.astype(np.float32, copy=False) for x in (reference, batch))
        self.names, self.tables = names, tables
        self._reference, self._batch, self._of_table = reference, batch, of_table
        self._known: dict[tuple[str, int], float] = {}
        self.gaps = _widest_gaps(reference, batch)
        shares = [table / table.sum(axis=1, keepdims=True) for table in tables]
        variations = [np.abs(old - new).sum() / 2 for old, new in shares]
        self.distances = np.append(self.gaps / (reference.shape[1] * batch.shape[1]), variations)

    def p_value(self, feature: int) -> float:
        is_numeric = feature < len(self.gaps)
        key = ("gap", int(self.gaps[feature])) if is_numeric else ("table", feature)
        if key not in self._known:
            self._known[key] = (
                _ks_p_value(self._reference[feature], self._batch[feature])
                if is_numeric
                else self._of_table(self.tables[feature - len(self.gaps)])
            )
        return self._known[key]

    def bonferroni(self, alpha: float) -> tuple[float, list[int]]:
        def corrected(feature: int) -> float:
            return min(1.0, len(self.names) * self.p_value(feature))

        widest_first = np.argsort(-self.gaps, kind="stable").tolist()
        categorical = list(range(len(self.gaps), len(self.names)))
        count = 0
        if widest_first and corrected(widest_first[0]) <= alpha:
            count = bisect_left(widest_first, True, key=lambda feature: corrected(feature) > alpha)
        moved = widest_first[:count] + [each for each in categorical if corrected(each) <= alpha]
        best = min(map(corrected, widest_first[:1] + categorical))
        return best, sorted(moved, key=corrected) if categorical else moved

    def fdr(self, alpha: float) -> tuple[float, list[int]]:
        p_values = np.array([self.p_value(feature) for feature in range(len(self.names))])
        adjusted = scipy.stats.false_discovery_control(p_values)
        order = np.argsort(p_values, kind="stable")
        return adjusted.min(), order[adjusted[order] <= alpha].tolist()


def _sorted_columns(sample: Sample) -> np.ndarray:
    columns = np.array(sample.numbers.T, order="C")
    columns.sort()
    return columns


def _widest_gaps(reference: np.ndarray, batch: np.ndarray) -> np.ndarray:
    """For each pair of sorted columns, n·m times the widest gap between their step functions.

    The gap is widest just before or just after a value of the smaller sample, ties or not.
    """
    small, large = sorted([reference, batch], key=lambda columns: columns.shape[1])
    m, n = small.shape[1], large.shape[1]
    steps = n * np.arange(m)
    gaps = np.empty(len(small), np.int64)
    for feature, (few, many) in enumerate(zip(small, large, strict=True)):
        below = many.searchsorted(few)
        lead = m * below - steps
        before, lowest = lead.max(), lead.argmin()
        if below[lowest] < n and many[below[lowest]] == few[lowest]:  # ties only raise the lead
            lead = m * many.searchsorted(few, side="right") - steps
            lowest = lead.argmin()
        gaps[feature] = max(before, n - lead[lowest])
    return gaps


def _ks_p_value(reference: np.ndarray, batch: np.ndarray) -> float:
    # SciPy warns when it leaves the exact formula, as it does for p-values that round to 1.
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        return float(scipy.stats.ks_2samp(reference.astype(float), batch.astype(float)).pvalue)


def _count(reference: np.ndarray, batch: np.ndarray) -> np.ndarray:
    """The counts of each category in both samples. Categories seen under 3 times count as one."""
    codes, labels = pd.factorize(np.concatenate([reference, batch]), sort=True)
    parts = np.split(codes, [len(reference)])
    table = np.array([np.bincount(part, minlength=len(labels)) for part in parts])
    rare = table.sum(axis=0) < 3
    table = np.column_stack([table[:, ~rare], table[:, rare].sum(axis=1)])
    return table[:, table.any(axis=0)]


def _chi2_p_value(table: np.ndarray, most_draws: int, rng: np.random.Generator) -> float:
    """The p-value of Pearson's statistic for a table of two rows.

    Where counts are too small for the χ² distribution, tables with the same margins are drawn until
    enough reach the statistic (Besag and Clifford, 1991), which is exact.
    """
    if table.shape[1] == 1:
        return 1.0
    totals, counts = table.sum(axis=0), table[table.sum(axis=1).argmin()]
    share = counts.sum() / totals.sum()
    expected = share * totals

    def pearson(found: np.ndarray) -> np.ndarray:
        return ((found - expected) ** 2 / expected).sum(axis=-1) / (1 - share)

    observed = pearson(counts)
    if expected.min() >= _LEAST_EXPECTED:
        return float(scipy.stats.chi2.sf(observed, len(totals) - 1))
    drawn = hits = 0
    while drawn < most_draws:
        size = min(max(100, drawn), most_draws - drawn, max(1, 2**20 // len(totals)))
        tables = rng.multivariate_hypergeometric(totals, counts.sum(), size)
        reached = np.flatnonzero(pearson(tables) >= observed * (1 - 1e-9))
        if hits + len(reached) >= _ENOUGH_HITS:
            return _ENOUGH_HITS / (drawn + int(reached[_ENOUGH_HITS - hits - 1]) + 1)
        drawn, hits = drawn + size, hits + len(reached)
    return (1 + hits) / (1 + drawn)
