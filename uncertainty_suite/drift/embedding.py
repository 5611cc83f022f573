"""Rows as points, for the steps that measure distances; and reducers."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd

from uncertainty_suite.drift.samples import Sample, finite_numbers

_RARE_SHARE = 0.01
_RARE_COUNT = 3


@dataclass(frozen=True)
class Embedding:
    """Standardises a table's numbers and one-hot encodes its categories. Arrays stay as they are.

    Categories under 1% of the rows share one column.
    """

    centre: np.ndarray | float
    scale: np.ndarray | float
    categories: list[dict[str, int]]

    @classmethod
    def fit(cls, sample: Sample) -> Self:
        """Learn the scales and the common categories, whatever the order of the rows."""
        if sample.names is None:
            return cls(0.0, 1.0, [])
        least = max(_RARE_COUNT, _RARE_SHARE * len(sample))
        counts = [pd.Series(column).value_counts() for column in sample.labels.T]
        common = [sorted(count.index[count >= least]) for count in counts]
        varies = np.ptp(sample.numbers, axis=0) > 0
        scale = np.where(varies, sample.numbers.std(axis=0), 1.0)
        indices = [{label: index for index, label in enumerate(labels)} for labels in common]
        return cls(sample.numbers.mean(axis=0), scale, indices)

    def __call__(self, sample: Sample) -> np.ndarray:
        if sample.names is None:
            return sample.numbers
        parts = [(sample.numbers - self.centre) / self.scale]
        for column, indices in zip(sample.labels.T, self.categories, strict=True):
            codes = [indices.get(label, len(indices)) for label in column]
            parts.append(np.eye(len(indices) + 1)[codes])
        return np.hstack(parts)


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
        return Sample.of(finite_numbers(dense, "the reducer's output"))


def _reads_tables(reducer: Any) -> bool:
    """Whether the reducer's first step picks or encodes columns itself."""
    from sklearn.compose import ColumnTransformer
    from sklearn.preprocessing import OneHotEncoder, OrdinalEncoder

    if hasattr(reducer, "steps"):
        return _reads_tables(reducer.steps[0][1])
    if hasattr(reducer, "estimator"):
        return _reads_tables(reducer.estimator)
    return isinstance(reducer, ColumnTransformer | OneHotEncoder | OrdinalEncoder)
