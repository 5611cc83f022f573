"""The bins (cells) in which a variable is counted, as learned on the reference.

The last cell always counts the missing values.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from uncertainty_suite.drift.performance.estimates import Tally, grouped
from uncertainty_suite.drift.samples import MISSING

_PARTS, _FEWEST_IN_PART = 10, 5
_MOST_CATEGORIES = 200
_COMMON_COUNT, _COMMON_SHARE, _LEAST_COUNT = 20, 0.02, 3
_POOLS = 10


class NumberBins:
    """Bins for numbers: the reference's deciles, with one cell below its range and one above.

    A value that alone fills a decile gets its own cell. The deciles are then those of the rest.
    """

    def __init__(self, reference: np.ndarray) -> None:
        known = reference[np.isfinite(reference)].astype(float)
        known = known if len(known) else np.zeros(1)
        marks, tied = _deciles(known)
        # Sums are taken of the distances from this value, so that large values keep their digits.
        self._centre = marks[len(marks) // 2]
        if len(tied) and len(others := known[~np.isin(known, tied)]):
            marks, also_tied = _deciles(others)
            tied = np.union1d(tied, also_tied)
        marks = np.union1d(marks, tied)
        slack = np.maximum(abs(marks) * 1e-7, np.finfo(np.float32).tiny)  # single precision rounds
        slack = np.minimum(slack, np.diff(marks).min(initial=np.inf) / 4)
        is_tied, below, above = np.isin(marks, tied), marks - slack, marks + slack
        self._tied = dict(zip(above[is_tied].tolist(), tied.tolist(), strict=True))
        self._marks = dict(zip(below[is_tied].tolist(), tied.tolist(), strict=True)) | self._tied
        self._marks[float(below[0])] = float(marks[0])
        self.edges = np.unique([*self._marks, *above[1:]])
        self.size = len(self.edges) + 2

    def tally(self, values: np.ndarray, groups: np.ndarray, count: int, own: bool = False) -> Tally:
        """For each group and cell, the number of values and their sum."""
        known = np.isfinite(values)
        cells = np.where(known, self.edges.searchsorted(values), self.size - 1)
        offsets = np.where(known, values - self._centre, 0)
        by_cell = groups, count, cells, self.size
        return {"counts": grouped(*by_cell), "sums": grouped(*by_cell, offsets)}

    def means(self, tally: Tally) -> np.ndarray:
        """The mean value in each group."""
        return self._centre + tally["sums"].sum(axis=-1) / _known(tally).sum(axis=-1)

    def distances(self, reference: Tally, new: Tally) -> np.ndarray:
        """How far the values moved on average (Wasserstein's distance), seen cell by cell."""
        return abs(self._areas(new) - self._areas(reference)).sum(axis=-1)

    def _areas(self, tally: Tally) -> np.ndarray:
        """The area under the distribution function in each cell.

        The last cell has no upper end, so it gets minus the area above the function.
        """
        counts, edges = _known(tally), self.edges - self._centre
        total = counts.sum(axis=-1, keepdims=True)
        below = (counts.cumsum(axis=-1) - counts) * np.r_[0, np.diff(edges), 0]
        return (below + counts * np.r_[edges, edges[-1]] - tally["sums"][..., :-1]) / total

    @property
    def labels(self) -> list[str]:
        """What is in each cell."""
        marks = [self._marks.get(edge, edge) for edge in self.edges.tolist()]
        digits = next((d for d in range(3, 16) if _are_distinct(marks, d)), 16)
        shown = [
            f"{mark:,.0f}" if 1e3 <= abs(mark) < 1e15 and digits < 5 else f"{mark:.{digits}g}"
            for mark in marks
        ]
        signs = ["=" if e in self._tied else "<" if e in self._marks else "≤" for e in self.edges]
        return [*map("{} {}".format, signs, shown), f"> {shown[-1]}", "missing"]


class CategoryBins:
    """A cell for each common category, a few that the rare ones share, and one for new ones.

    A category that the reference holds once counts there as new, as it would be without that row.
    """

    def __init__(self, reference: np.ndarray) -> None:
        codes, distinct = pd.factorize(reference)
        counts = pd.Series(np.bincount(codes), pd.Index(distinct, dtype=object))
        counts = counts[counts.index != MISSING]
        least = max(min(_COMMON_COUNT, _COMMON_SHARE * len(reference)), _LEAST_COUNT)
        common = counts[counts >= least].nlargest(_MOST_CATEGORIES).index
        rare = counts.index.difference(common, sort=False)
        pools = min(len(rare), _POOLS)
        shared = [f"rare ({i + 1})" for i in range(pools)] if len(rare) > pools else list(rare)
        self.labels = [*map(str, [*common, *shared]), "new", "missing"]
        self.size = len(self.labels)
        self._names = pd.Index([*common, *rare, MISSING], dtype=object)
        pooled = len(common) + np.arange(len(rare)) % max(pools, 1)
        missing, new = self.size - 1, self.size - 2  # an unknown name has the index -1
        self._cells = np.r_[np.arange(len(common)), pooled, missing, new].astype(int)
        self._is_lone = np.append(counts.reindex(self._names).to_numpy() == 1, False)

    def tally(self, values: np.ndarray, groups: np.ndarray, count: int, own: bool = False) -> Tally:
        """Count the values in each group and cell. `own` says that they are the reference's."""
        codes, distinct = pd.factorize(values)
        places = self._names.get_indexer(pd.Index(distinct, dtype=object))
        cells = np.where(own & self._is_lone[places], self.size - 2, self._cells[places])
        return {"counts": grouped(groups, count, cells[codes], self.size)}

    def distances(self, reference: Tally, new: Tally) -> np.ndarray:
        """The share of the rows that would have to change their category."""
        old, now = (_known(t) / _known(t).sum(axis=-1, keepdims=True) for t in (reference, new))
        return abs(now - old).sum(axis=-1) / 2


Bins = NumberBins | CategoryBins


def bins_for(reference: np.ndarray) -> Bins:
    """Bins for categories if the array holds objects, and otherwise for numbers."""
    return CategoryBins(reference) if reference.dtype == object else NumberBins(reference)


def _deciles(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The deciles with both ends, or fewer parts of few values; and the values that fill one."""
    parts = int(np.clip(len(values) // _FEWEST_IN_PART, 1, _PARTS))
    marks = np.quantile(values, np.linspace(0, 1, parts + 1), method="lower")
    return marks, np.unique(marks[1:][marks[1:] == marks[:-1]])


def _known(tally: Tally) -> Any:
    return tally["counts"][..., :-1]


def _are_distinct(marks: Sequence[float], digits: int) -> bool:
    marks = [*marks, 1.0] if max(marks) < 1 else marks  # no probability is "> 1"
    return len({f"{mark:.{digits}g}" for mark in marks}) == len(set(marks))
