"""Checked rows of numbers and categories, and the steps that prepare them for a test."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pandas as pd

from uncertainty_suite.core import trees
from uncertainty_suite.data import Source, cells

MISSING = ""
"""The label of an empty cell."""

_ROWS_AT_ONCE = 2**16
_LARGEST = 1e150  # above it, squares overflow
_QUANTILES = 200
_MOST_CANCELLATION = 100  # how many times larger than a feature the terms of its sum may be
_ROUNDING = {4: 1e-5, 8: 1e-11}  # the relative error, by the bytes of a float


@dataclass(frozen=True)
class Sample:
    """Rows to compare.

    Attributes:
        numbers: Floats, as `(rows, columns)`. NaN is an empty cell.
        labels: Categories and text as strings, as `(rows, columns)`.
        names: In a table, the columns of `numbers`, then those of `labels`.
        text: Which columns of `labels` hold text, whose values seldom repeat.
    """

    numbers: np.ndarray
    labels: np.ndarray
    names: list[Any] | None = None
    text: tuple[int, ...] = ()

    @classmethod
    def of(cls, numbers: np.ndarray) -> Self:
        """A sample with no categories and no names."""
        return cls(numbers, np.empty((len(numbers), 0), object))

    def __len__(self) -> int:
        return len(self.numbers)

    @property
    def width(self) -> int:
        """How many features a row has."""
        return self.numbers.shape[1] + self.labels.shape[1]

    @property
    def categorical(self) -> list[Any]:
        """The names of the columns of categories."""
        return (self.names or [])[self.numbers.shape[1] :]

    def missing(self) -> np.ndarray:
        """Which cells are empty, as `(rows, features)`."""
        return np.hstack([np.isnan(self.numbers), self.labels == MISSING])

    def missing_rates(self) -> pd.Series:
        """The share of empty cells in each feature."""
        index = pd.Index(self.names or range(self.width), name="feature", tupleize_cols=False)
        return pd.Series(self.missing().mean(axis=0), index)

    def take(self, rows: Any) -> Self:
        """Some of the rows."""
        return replace(self, numbers=self.numbers[rows], labels=self.labels[rows])

    def column(self, name: Any) -> np.ndarray:
        """One column of `numbers`, by its name in a table or its position in an array."""
        return self.numbers[:, self.names.index(name) if self.names else name]

    def without(self, columns: Sequence[Any]) -> Self:
        """The same rows without these columns of `numbers`."""
        names = self.names or list(range(self.width))
        numbers = np.delete(self.numbers, [names.index(name) for name in columns], axis=1)
        return replace(self, numbers=numbers, names=[name for name in names if name not in columns])

    def join(self, other: Self) -> Self:
        """These rows, then the other's."""
        numbers = np.concatenate([self.numbers, other.numbers])
        return replace(self, numbers=numbers, labels=np.concatenate([self.labels, other.labels]))

    def frame(self) -> pd.DataFrame:
        """The rows as a table."""
        return pd.DataFrame(
            dict(
                zip(self.names or range(self.width), [*self.numbers.T, *self.labels.T], strict=True)
            )
        )


def as_array(x: Any) -> np.ndarray:
    """Read any input of one array in full."""
    if isinstance(x, np.ndarray) and x.ndim and not np.ma.is_masked(x):
        return np.asarray(x)
    if np.ma.isMaskedArray(x):
        return np.ma.filled(x.astype(float), np.nan)
    if isinstance(x, list | tuple):
        rows = [trees.to_numpy(row) for row in x]
        if len(shapes := {row.shape for row in rows}) > 1:
            raise ValueError(
                f"Expected rows of one shape, got {sorted(shapes)[:3]}. Pass the inputs alone, "
                "without labels, and pad them to one size."
            )
        return np.asarray(rows)
    batches = list(Source(x).batches(_ROWS_AT_ONCE))
    if not all(isinstance(batch, np.ndarray) for batch in batches):
        raise TypeError(
            "Expected one array or a DataFrame, got several arrays. Make a DataFrame of them, or "
            "pass the model that takes them as feature_extractor."
        )
    return np.concatenate(batches) if batches else np.empty((0, 0))


def checked_numbers(
    x: np.ndarray, what: str, names: Sequence[Any] | None = None, *, gaps: bool = False
) -> np.ndarray:
    """Flatten each row to floats, or raise an error that names the first cell that is no number.

    Args:
        gaps: Let NaN through, as an empty cell.
    """
    if x.dtype.kind not in "biufO" and x.dtype.name != "bfloat16":
        raise TypeError(
            f"Expected numbers in {what}, got {x.dtype}. Pass categories in a DataFrame."
        )
    rows = x.reshape(len(x), int(np.prod(x.shape[1:])))
    if rows.dtype.kind == "O":
        rows = cells.as_numbers(pd.DataFrame(rows, columns=names))
    elif rows.dtype != np.float32:
        rows = rows.astype(float, copy=False)
    low, high = (np.fmin, np.fmax) if gaps else (np.minimum, np.maximum)
    size = max(-float(low.reduce(rows, None, initial=0)), float(high.reduce(rows, None, initial=0)))
    if not size < _LARGEST:
        is_bad = ~(np.abs(rows, dtype=float) < _LARGEST) & ~(gaps & np.isnan(rows))
        row, column = np.argwhere(is_bad)[0].tolist()
        place = tuple(map(int, np.unravel_index(column, x.shape[1:]))) if x.ndim > 2 else column
        raise ValueError(
            f"Found {str(rows[row, column]).replace('nan', 'NaN')} in {what} at row {row}, column "
            f"{place if names is None else names[column]!r} (counting from 0), where a finite "
            "value is needed. Drop the row or fill the cell."
        )
    return rows


@dataclass(frozen=True)
class Ties:
    """Undoes rounding errors around the values that the reference repeats.

    A network or a reducer rounds differently for each size of batch. Where the reference repeats a
    value, the same input then lies just beside it in a new batch, which would look like drift.

    Attributes:
        levels: For each feature, the values that fill about 1% of the reference or more. The shape
            is `(values, features)`, padded with NaN.
        tolerance: For each feature, how far rounding may move a value.
    """

    levels: np.ndarray
    tolerance: np.ndarray

    @classmethod
    def fit(cls, sample: Sample) -> Self:
        """Find the repeated values. 0 is skipped, since a ReLU gives it with no rounding error."""
        ordered = np.nan_to_num(np.sort(sample.numbers, axis=0), copy=False)
        quantiles = ordered[:: max(1, len(ordered) // _QUANTILES)]
        repeats = (quantiles[1:] == quantiles[:-1]) & (quantiles[1:] != 0)
        repeats[1:] &= ~repeats[:-1]
        levels = np.sort(np.where(repeats, quantiles[1:], np.nan), axis=0)
        size = np.abs(quantiles[[len(quantiles) // 100, -1 - len(quantiles) // 100]]).max(axis=0)
        # A feature near 0 is a difference of usual-sized terms, and has their rounding error.
        if size.size:
            size = np.clip(np.median(size), size, _MOST_CANCELLATION * size)
        most = repeats.sum(axis=0).max(initial=0)
        return cls(levels[:most], _ROUNDING[ordered.itemsize] * size)

    def __call__(self, sample: Sample) -> Sample:
        """Move each value that is within rounding of a repeated one onto it."""
        numbers = sample.numbers
        for level in self.levels:
            numbers = np.where(np.abs(numbers - level) <= self.tolerance, level, numbers)
        return replace(sample, numbers=numbers)
