"""One test for each feature: Kolmogorov–Smirnov for numbers, and χ² for categories."""

import warnings
from bisect import bisect_left
from collections.abc import Callable, Hashable, Sequence
from dataclasses import KW_ONLY, dataclass, field
from functools import cached_property, partial
from typing import Any, NamedTuple, cast

import numpy as np
import pandas as pd
import scipy

from uncertainty_suite.core.display import as_html
from uncertainty_suite.core.registry import spelling
from uncertainty_suite.drift.base import BatchDetector
from uncertainty_suite.drift.categories import chi2_p_value, count_table
from uncertainty_suite.drift.results import DriftResult
from uncertainty_suite.drift.samples import MISSING, Sample
from uncertainty_suite.drift.text import text_measures

_CORRECTIONS = ("bonferroni", "fdr")


@dataclass(frozen=True)
class FeatureDriftResult(DriftResult):
    """The result of a `KSDriftDetector`, which also says where the drift is.

    `features` and `missing` are tables with a row for each feature.

    Args:
        statistic: The largest distance of any feature, from 0 to 1.
        p_value: The smallest p-value of any feature, corrected for the number of features.
        is_drift: Whether any feature moved.
        moved: The features that drifted, most significant first: names for a DataFrame, and
            otherwise indices into a flattened row of features.
        _tests: Internal: the tests from which the tables are computed when they are first read.
        left_out: The columns that were not tested, each with what it holds: "id" or "time".
    """

    moved: list[Any]
    _tests: "_Tests" = field(repr=False, compare=False)

    @cached_property
    def missing(self) -> pd.DataFrame:
        """Each feature's share of empty cells in the `reference` and in the `batch`."""
        reference, batch = (sample.missing_rates() for sample in self._tests.samples)
        return pd.DataFrame({"reference": reference, "batch": batch})

    @cached_property
    def features(self) -> pd.DataFrame:
        """Each feature's `test`, `distance`, uncorrected `p_value` and whether it `moved`.

        Of a feature's several tests ("ks", "chi2", "text", "missing"), the clearest is named.
        """
        tests = self._tests
        features = range(len(tests.names))
        table = pd.DataFrame(
            {
                "test": [*map(tests.clearest, features)],
                "distance": tests.distances,
                "p_value": [*map(tests.p_value, features)],
            },
            index=pd.Index(tests.names, name="feature", tupleize_cols=False),
        )
        return table.assign(moved=table.index.isin(self.moved))

    def _repr_html_(self) -> str:
        clearest_first = self.features.sort_values("p_value", kind="stable")
        return as_html(self.to_frame()) + as_html(clearest_first, self._notes())


@dataclass(eq=False, repr=False)
class KSDriftDetector(BatchDetector):
    """Tests each feature alone, and says which ones moved.

    Numbers get the two-sample Kolmogorov–Smirnov test, exact up to 10,000 rows a side and on the
    safe side with ties. A DataFrame's columns of text, booleans or categories get Pearson's χ²
    test. The statistic is the largest distance of any feature, from 0 to 1: the widest gap between
    the two distribution functions, or the total variation between the categories' shares.
    Text that seldom repeats is also tested by its lengths and characters, and the share of empty
    cells by Fisher's exact test.

    Args:
        feature_extractor: What turns inputs into the features to compare: a Keras model or layer,
            `ModelFeatures`, `UncertaintyFeatures`, `UntrainedEncoder`, or any function of a batch.
        reducer: A scikit-learn transformer, such as `PCA(2)`. A copy is fitted on a random half of
            the reference, and new rows are compared with the other half.
        alpha: The highest chance of a false alarm on a batch from the reference's distribution.
        correction: "bonferroni" holds the chance of naming any feature wrongly to `alpha`. "fdr"
            (Benjamini–Hochberg) holds the expected share of wrong names to it, and finds more.
        categorical: Columns of a DataFrame to read as categories although they hold numbers.
        numeric: Columns to test as numbers although they look like IDs or times.
        seed: For the reducer, and for the simulated p-values of rare categories.

    >>> x = np.random.default_rng(0).normal(size=(400, 3))
    >>> KSDriftDetector().fit(x[:200]).test(x[200:] + [0, 1, 0]).moved
    [1]
    """

    feature_extractor: Any = None
    reducer: Any = None
    alpha: float = 0.05
    _: KW_ONLY
    correction: str = "bonferroni"
    categorical: Sequence[Hashable] = ()
    numeric: Sequence[Hashable] = ()
    seed: int | None = 0

    tests_gaps = True

    def __post_init__(self) -> None:
        super().__post_init__()
        spelling(self.correction, _CORRECTIONS, "correction")

    def test(self, batch: Any) -> FeatureDriftResult:
        """Test whether a batch has drifted from the reference, and in which features.

        Args:
            batch: Two new rows or more, in any form that `fit` takes.

        Returns:
            `is_drift`, the `statistic` and its `p_value`, the features that `moved`, and a table of
            all `features`.

        Raises:
            ValueError: Before `fit`, if the model has changed since, or if the rows differ in shape
                or columns from the reference's.
        """
        return cast(FeatureDriftResult, super().test(batch))

    def _prepare(self, state: Any) -> None:
        self._sorted = _sorted_columns(self.reference_.numbers)

    def _statistic(self, batch: Sample) -> float:
        return float(self._tests(batch).distances.max())

    def _test(self, batch: Sample) -> FeatureDriftResult:
        is_bonferroni = spelling(self.correction, _CORRECTIONS, "correction") == "bonferroni"
        self._warn_if_powerless(len(batch), ways=2 * (batch.width if is_bonferroni else 1))
        tests = self._tests(batch)
        decide = tests.bonferroni if is_bonferroni else tests.fdr
        p_value, moved = decide(self.alpha)
        p_value = max(p_value, np.finfo(float).tiny)
        names = [tests.names[feature] for feature in moved]
        return FeatureDriftResult(
            float(tests.distances.max()), float(p_value), bool(moved), names, tests
        )

    def _tests(self, batch: Sample) -> "_Tests":
        reference, rng = self.reference_, self._rng("test")
        old, new = self._sorted, _sorted_columns(batch.numbers)
        if old.dtype != new.dtype:  # 0.1 in single and in double precision is one value
            old, new = (x.astype(np.float32, copy=False) for x in (old, new))
        gappy = np.flatnonzero(np.isnan(old[:, -1]) | np.isnan(new[:, -1])).tolist()
        parts = {feature: _tests_of_gappy_numbers(old[feature], new[feature]) for feature in gappy}
        for column, pair in enumerate(zip(reference.labels.T, batch.labels.T, strict=True)):
            parts[len(old) + column] = self._tests_of_labels(*pair, column in reference.text, rng)
        return _Tests((reference, batch), old, new, parts)

    def _tests_of_labels(
        self, old: np.ndarray, new: np.ndarray, is_text: bool, rng: np.random.Generator
    ) -> list["_Part"]:
        counts_rare, parts = self.conventions.counts_rare_categories, []
        if counts_rare:
            parts = _tests_of_gaps(old == MISSING, new == MISSING)
            old, new = old[old != MISSING], new[new != MISSING]
        if not (len(old) and len(new)):
            return parts
        if is_text:
            measures = (_sorted_columns(text_measures(each)) for each in (old, new))
            parts.append(_test_of_widest("text", *measures))
        table = count_table(old, new, least=2 if counts_rare else 3)
        if table.shape[1] == 1 and parts:
            return parts
        before, after = table / table.sum(axis=1, keepdims=True)
        tests = self.reference_.width * (len(parts) + 1)
        p_value = partial(chi2_p_value, table, self.alpha, tests, rng, bounded=counts_rare)
        return [*parts, _Part("chi2", np.abs(before - after).sum() / 2, p_value)]


class _Part(NamedTuple):
    """One of the tests of a feature."""

    test: str
    distance: float
    p_value: Callable[[], float]


class _Tests:
    """The tests of one batch. An exact p-value is costly, so each is computed when first needed.

    Args:
        reference, batch: The sorted columns of numbers.
        parts: The tests of categories, of text, and of numbers with empty cells. The remaining
            features all have the same sample sizes, so a wider gap always means a lower p-value,
            and a binary search finds those that moved.
    """

    def __init__(
        self,
        samples: tuple[Sample, Sample],
        reference: np.ndarray,
        batch: np.ndarray,
        parts: dict[int, list[_Part]],
    ) -> None:
        self.samples, self.names = samples, samples[1].names or list(range(samples[1].width))
        self._reference, self._batch, self._parts = reference, batch, parts
        self._known: dict[tuple[str, int], list[float]] = {}
        self._gaps = _widest_gaps(reference, batch)
        self.distances = np.zeros(len(self.names))
        self.distances[: len(batch)] = self._gaps / (reference.shape[1] * batch.shape[1])
        for feature, own in parts.items():
            self.distances[feature] = max(part.distance for part in own)

    def p_value(self, feature: int) -> float:
        p_values = self._p_values(feature)
        return min(1.0, len(p_values) * min(p_values))

    def clearest(self, feature: int) -> str:
        parts = self._parts.get(feature)
        return parts[np.argmin(self._p_values(feature))].test if parts else "ks"

    def _p_values(self, feature: int) -> list[float]:
        parts = self._parts.get(feature)
        key = ("parts", feature) if parts else ("gap", int(self._gaps[feature]))
        if key not in self._known:
            self._known[key] = (
                [part.p_value() for part in parts]
                if parts
                else [_ks_p_value(self._reference[feature], self._batch[feature])]
            )
        return self._known[key]

    def bonferroni(self, alpha: float) -> tuple[float, list[int]]:
        """The corrected p-value of the whole batch, and the features that moved."""

        def corrected(feature: int) -> float:
            return min(1.0, len(self.names) * self.p_value(feature))

        others = list(self._parts)
        order = np.argsort(-self._gaps, kind="stable").tolist()
        widest_first = [feature for feature in order if feature not in self._parts]
        count = 0
        if widest_first and corrected(widest_first[0]) <= alpha:
            count = bisect_left(widest_first, True, key=lambda feature: corrected(feature) > alpha)
        moved = widest_first[:count] + [each for each in others if corrected(each) <= alpha]
        best = min(map(corrected, widest_first[:1] + others))
        return best, sorted(moved, key=corrected) if others else moved

    def fdr(self, alpha: float) -> tuple[float, list[int]]:
        """As `bonferroni`, by the method of Benjamini and Hochberg."""
        p_values = np.array([self.p_value(feature) for feature in range(len(self.names))])
        adjusted = scipy.stats.false_discovery_control(p_values)
        order = np.argsort(p_values, kind="stable")
        return adjusted.min(), order[adjusted[order] <= alpha].tolist()


def _tests_of_gappy_numbers(old: np.ndarray, new: np.ndarray) -> list[_Part]:
    """The tests of a sorted column that has empty cells."""
    parts = _tests_of_gaps(np.isnan(old), np.isnan(new))
    old, new = old[~np.isnan(old)], new[~np.isnan(new)]
    return [_test_of_widest("ks", old[None], new[None]), *parts] if len(old) and len(new) else parts


def _tests_of_gaps(old: np.ndarray, new: np.ndarray) -> list[_Part]:
    """Fisher's test of the share of empty cells, given which are empty. If none is, no test."""
    if not (old.any() or new.any()):
        return []
    table = [[gaps.sum(), (~gaps).sum()] for gaps in (old, new)]
    return [_Part("missing", abs(old.mean() - new.mean()), partial(_fisher_p_value, table))]


def _test_of_widest(test: str, old: np.ndarray, new: np.ndarray) -> _Part:
    """The Kolmogorov–Smirnov test of whichever of some sorted columns differs most."""
    gaps = _widest_gaps(old, new)
    widest = gaps.argmax()
    p_value = partial(_ks_p_value, old[widest], new[widest], len(gaps))
    return _Part(test, gaps[widest] / (old.shape[1] * new.shape[1]), p_value)


def _sorted_columns(numbers: np.ndarray) -> np.ndarray:
    columns = np.array(numbers.T, order="C")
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


def _ks_p_value(reference: np.ndarray, batch: np.ndarray, tests: int = 1) -> float:
    # SciPy warns when it leaves the exact formula, as it does for p-values that round to 1.
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        p_value = scipy.stats.ks_2samp(reference.astype(float), batch.astype(float)).pvalue
    return min(1.0, tests * float(p_value))


def _fisher_p_value(table: list[list[int]]) -> float:
    return float(scipy.stats.fisher_exact(table).pvalue)
