"""Rows of numbers, categories, text and gaps as points, for kernels and reducers."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd

from uncertainty_suite.drift.samples import Sample, checked_numbers
from uncertainty_suite.drift.text import MEASURES, text_measures

_RARE_SHARE = 0.01
_RARE_COUNT = 3


@dataclass(frozen=True)
class Embedding:
    """Standardises numbers and the measures of text, and one-hot encodes categories.

    Categories under 1% of the rows share one column. An empty cell counts as its column's mean,
    and each column that has one in the fit gets another that marks them.

    Attributes:
        centre, scale: Each column's mean and spread. `scale` is None if numbers stay as they are.
        marks: For each column of numbers, the size of the mark of an empty cell, or 0 for no mark.
        categories: For each column of labels, the position of each common one in its one-hot code.
    """

    centre: np.ndarray
    scale: np.ndarray | None
    marks: np.ndarray
    categories: list[dict[str, int]]

    @classmethod
    def fit(cls, sample: Sample, standardise: bool = False) -> Self:
        """Learn the scales and the common categories, whatever the order of the rows.

        Args:
            standardise: Whether to standardise an array. A table is always standardised.
        """
        numbers = _measured(sample)
        gaps = np.isnan(numbers)
        rates = gaps.mean(axis=0)
        if rates.any():
            sums = np.nansum(numbers, axis=0, dtype=float)
            numbers = np.where(gaps, sums / np.maximum((~gaps).sum(axis=0), 1), numbers)
        spread = numbers.std(axis=0, dtype=float) / np.sqrt(np.where(rates < 1, 1 - rates, 1))
        with np.errstate(over="ignore"):  # 0.1 in single and in double precision is one value
            low, high = (end(numbers, axis=0).astype(np.float32) for end in (np.min, np.max))
        scale = np.where((low < high) | (np.isinf(high) & (spread > 0)), spread, 1.0)
        scale[sample.numbers.shape[1] :] *= np.sqrt(len(MEASURES))  # a text weighs as one column
        marks = (rates > 0) / np.sqrt(np.where(rates % 1, rates * (1 - rates), 1))
        is_scaled = standardise or sample.names is not None
        if not is_scaled:
            marks *= np.sqrt(np.mean(spread**2)) or 1
        counts = [pd.Series(column).value_counts() for column in sample.labels.T]
        common = [sorted(count.index[is_common(count.to_numpy())]) for count in counts]
        indices = [{label: index for index, label in enumerate(labels)} for labels in common]
        return cls(numbers.mean(axis=0, dtype=float), scale if is_scaled else None, marks, indices)

    def __call__(self, sample: Sample) -> np.ndarray:
        numbers = _measured(sample)
        gaps = np.isnan(numbers)
        if gaps.any():
            numbers = np.where(gaps, self.centre, numbers)
        parts = [numbers if self.scale is None else (numbers - self.centre) / self.scale]
        if (marked := self.marks > 0).any():
            parts.append(gaps[:, marked] * self.marks[marked])
        for column, indices in zip(sample.labels.T, self.categories, strict=True):
            codes = [indices.get(label, len(indices)) for label in column]
            parts.append(np.eye(len(indices) + 1)[codes])
        return np.hstack(parts) if len(parts) > 1 else parts[0]

    def has_unmarked_gap(self, sample: Sample) -> np.ndarray:
        """For each row, whether it lacks a number in a column that was complete in the fit."""
        complete = self.marks[: sample.numbers.shape[1]] == 0
        return (np.isnan(sample.numbers) & complete).any(axis=1)


def is_common(counts: np.ndarray) -> np.ndarray:
    """Which of the categories with these counts get a column of their own."""
    return counts >= max(_RARE_COUNT, _RARE_SHARE * counts.sum())


def _measured(sample: Sample) -> np.ndarray:
    """The numbers, followed by the measures of each column of text."""
    measures = [text_measures(sample.labels[:, column]) for column in sample.text]
    return np.hstack([sample.numbers, *measures]) if measures else sample.numbers


class Reduction:
    """A copy of a scikit-learn transformer, fitted on rows that take no part in the test.

    A reducer picks the directions in which its own rows happen to spread most. New rows spread
    less along them, so a test against those same rows would find drift where there is none.
    """

    def __init__(self, reducer: Any, sample: Sample, seed: int) -> None:
        from sklearn.base import clone

        self._transformer = clone(reducer, safe=False)
        if hasattr(reducer, "get_params"):
            unseeded = [
                name
                for name, value in self._transformer.get_params().items()
                if name.endswith("random_state") and value is None
            ]
            self._transformer.set_params(**dict.fromkeys(unseeded, seed % 2**32))
        reads_table = sample.names is not None and _reads_tables(reducer)
        self._points = Sample.frame if reads_table else Embedding.fit(sample)
        try:
            self._transformer.fit(self._points(sample))
        except ValueError as error:
            raise ValueError(
                f"The reducer is fitted on half of the reference, {len(sample)} rows, and failed: "
                f"{error}"
            ) from error

    def __call__(self, sample: Sample) -> Sample:
        reduced = self._transformer.transform(self._points(sample))
        dense = reduced.toarray() if hasattr(reduced, "toarray") else np.asarray(reduced)
        numbers = checked_numbers(dense, "the reducer's output", gaps=bool(sample.missing().any()))
        if isinstance(self._points, Embedding):
            # The embedding filled these gaps unmarked. Put them back, so that they are tested.
            numbers = np.where(self._points.has_unmarked_gap(sample)[:, None], np.nan, numbers)
        return Sample.of(numbers)


def _reads_tables(reducer: Any) -> bool:
    """Whether the reducer's first step picks or encodes columns itself."""
    from sklearn.compose import ColumnTransformer
    from sklearn.preprocessing import OneHotEncoder, OrdinalEncoder

    if hasattr(reducer, "steps"):
        return _reads_tables(reducer.steps[0][1])
    if hasattr(reducer, "estimator"):
        return _reads_tables(reducer.estimator)
    return isinstance(reducer, ColumnTransformer | OneHotEncoder | OrdinalEncoder)
