"""Checked rows of numbers and categories, from arrays, tables and streams."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pandas as pd

from uncertainty_suite.core import trees
from uncertainty_suite.data import Source, cells

_ROWS_AT_ONCE = 2**16
_LARGEST = 1e150  # above it, squares overflow
_MOST_NUMBERS_AS_LABELS = 20


@dataclass(frozen=True)
class Sample:
    """Rows to compare. In a table, `names` lists the columns of `numbers`, then of `labels`."""

    numbers: np.ndarray
    labels: np.ndarray
    names: list[Any] | None = None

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

    def take(self, rows: Any) -> Self:
        """Some of the rows."""
        return replace(self, numbers=self.numbers[rows], labels=self.labels[rows])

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


def finite_numbers(x: np.ndarray, what: str, names: Sequence[Any] | None = None) -> np.ndarray:
    """Flatten each row to floats, or raise an error that names the first cell that is no number."""
    if x.dtype.kind not in "biufO" and x.dtype.name != "bfloat16":
        raise TypeError(
            f"Expected numbers in {what}, got {x.dtype}. Pass categories in a DataFrame."
        )
    rows = x.reshape(len(x), int(np.prod(x.shape[1:])))
    if rows.dtype.kind == "O":
        rows = cells.as_numbers(pd.DataFrame(rows, columns=names))
    elif rows.dtype != np.float32:
        rows = rows.astype(float, copy=False)
    if rows.size and not max(-float(rows.min()), float(rows.max())) < _LARGEST:
        row, column = np.argwhere(~(np.abs(rows, dtype=float) < _LARGEST))[0].tolist()
        place = tuple(map(int, np.unravel_index(column, x.shape[1:]))) if x.ndim > 2 else column
        raise _gap(what, row, place if names is None else names[column], rows[row, column])
    return rows


def from_table(frame: pd.DataFrame, categorical: Sequence[Hashable], what: str) -> Sample:
    """Read the named columns as categories and the others as numbers."""
    numeric = [name for name in frame if name not in categorical]
    numbers = finite_numbers(cells.as_numbers(frame[numeric]), what, numeric)
    labels = np.empty((len(frame), len(categorical)), object)
    for position, name in enumerate(categorical):
        codes, values = pd.factorize(frame[name])
        if (codes < 0).any():
            raise _gap(what, int(codes.argmin()), name, "NaN")
        labels[:, position] = np.array([_label(value) for value in values], object)[codes]
    return Sample(numbers, labels, [*numeric, *categorical])


def categorical_columns(frame: pd.DataFrame, declared: Sequence[Hashable]) -> list[Hashable]:
    """The declared columns, and those whose type is text, boolean or category."""
    unknown = [name for name in declared if name not in frame]
    if unknown:
        raise ValueError(f"categorical names {unknown}, but the columns are {list(frame)}.")
    return [name for name in frame if name in declared or _is_categorical(frame[name])]


def flag_columns(sample: Sample) -> list[int]:
    """Which columns of `labels` came from booleans."""
    return [i for i, column in enumerate(sample.labels.T) if set(column) <= {"False", "True"}]


def _is_categorical(column: pd.Series) -> bool:
    if isinstance(column.dtype, pd.CategoricalDtype) or pd.api.types.is_bool_dtype(column):
        return True
    if cells.holds_dates(column) or column.dtype.kind == "m":
        raise TypeError(
            f"Column {column.name!r} holds dates or durations, and later dates always differ from "
            "earlier ones. Drop it, or turn it into a number such as the hour of the day."
        )
    if pd.api.types.is_numeric_dtype(column):
        return False
    if column.infer_objects().dtype.kind in "iuf":
        return False
    # Many different numbers with a stray word among them are a fault to report, not categories.
    values = column.dropna().unique()[:1000]
    numbers = sum(cells.is_number(str(value)) for value in values)
    return numbers <= _MOST_NUMBERS_AS_LABELS or numbers < 0.8 * len(values)


def _label(value: object) -> str:
    is_whole = isinstance(value, float | np.floating) and float(value).is_integer()
    return f"{value:.0f}" if is_whole else str(value)


def _gap(what: str, row: int, column: object, value: object) -> ValueError:
    return ValueError(
        f"Found {str(value).replace('nan', 'NaN')} in {what} at row {row}, column {column!r} "
        "(counting from 0), where a finite value is needed. Drop the row or fill the cell."
    )
