"""Checked rows of numbers and categories, and the steps that prepare them for a test."""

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
_RARE_SHARE = 0.01
_RARE_COUNT = 3
_SHARES = 200
_CANCELLING = 100
_ROUNDING = {4: 1e-5, 8: 1e-11}  # by the bytes of a float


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


@dataclass(frozen=True)
class Ties:
    """Each feature's values that fill about 1% of the reference or more, padded with NaN.

    A network or a reducer rounds differently for each size of batch. Where the reference repeats a
    value, the same input then lies just beside it in a new batch, which would look like drift.
    """

    levels: np.ndarray
    tolerance: np.ndarray

    @classmethod
    def fit(cls, sample: Sample) -> Self:
        """Find the repeated values. A 0 is left out, since it comes exactly, as from a ReLU."""
        ordered = np.sort(sample.numbers, axis=0)
        quantiles = ordered[:: max(1, len(ordered) // _SHARES)]
        repeats = (quantiles[1:] == quantiles[:-1]) & (quantiles[1:] != 0)
        repeats[1:] &= ~repeats[:-1]
        levels = np.sort(np.where(repeats, quantiles[1:], np.nan), axis=0)
        size = np.abs(quantiles[[len(quantiles) // 100, -1 - len(quantiles) // 100]]).max(axis=0)
        if size.size:  # a value near 0 is a difference of usual ones, and has their error
            size = np.clip(np.median(size), size, _CANCELLING * size)
        most = repeats.sum(axis=0).max(initial=0)
        return cls(levels[:most], _ROUNDING[ordered.itemsize] * size)

    def __call__(self, sample: Sample) -> Sample:
        """Move each value that is within rounding of a repeated one onto it."""
        numbers = sample.numbers
        for level in self.levels:
            numbers = np.where(np.abs(numbers - level) <= self.tolerance, level, numbers)
        return replace(sample, numbers=numbers)
