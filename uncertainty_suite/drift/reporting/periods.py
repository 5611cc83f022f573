"""Which period each row belongs to, and sums that grow with the periods."""

from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd

from uncertainty_suite.core import trees
from uncertainty_suite.core.checks import check_count
from uncertainty_suite.core.trees import Tree
from uncertainty_suite.data import cells
from uncertainty_suite.drift.kinds import as_times, column_kinds, holds_collections
from uncertainty_suite.drift.reporting.batches import Batch, find_columns

UNITS = {"hour": "h", "day": "D", "week": "W", "month": "M", "quarter": "Q", "year": "Y"}

_MOST_PERIODS = 10_000
_UNKNOWN = "(unknown)"


class Splitter:
    """Gives each row the key of its period.

    Args:
        by, time: As in `report`.
        reference, first: The reference, and the first of the new rows.

    Attributes:
        column: The column that holds the keys or the times; None if it is the index or absent.
        is_in_order: Whether periods follow each other, as times and numbers do and names do not.
    """

    def __init__(self, by: Any, time: Any, reference: Batch, first: Batch) -> None:
        self.by, self.column, self.unit = by, None, None
        self._keys = pd.Series(by) if np.ndim(by) else None
        self._reference, table = reference, first.table
        is_name = isinstance(by, str)
        if isinstance(by, Integral):
            check_count("by", by)
        elif is_name and table is None:
            raise ValueError(
                f"by={by!r} needs a table, but the rows are not one. Pass a number of rows, or an "
                "array with the period of each row."
            )
        elif is_name and table is not None and by.lower() in UNITS and (time or by not in table):
            self.unit, self.column = UNITS[by.lower()], _time_column(table, time, by)
        elif is_name and table is not None:
            try:
                (self.column,) = find_columns(table, [by])
            except ValueError as error:
                raise ValueError(f"{error} Or split by {', '.join(UNITS)}, or by rows.") from None
        elif by is not None and self._keys is None:
            raise TypeError(
                f"by must be a column, one of {', '.join(UNITS)}, a number of rows or an array "
                f"with an entry for each row, got {by!r}."
            )
        if time is not None and self.unit is None:
            raise ValueError(f"time= has no meaning unless by is one of {', '.join(UNITS)}.")
        keys = self._keys if self.column is None else self._column(first)
        are_words = keys is not None and not self.unit and keys.dtype.kind not in "iufM"
        self.is_in_order = not are_words or cells.holds_dates(keys)

    def keys(self, batch: Batch, start: int) -> tuple[np.ndarray, list[Any]]:
        """Find the periods of a batch whose first row has the position `start`.

        Returns:
            For each row, an index into the keys; and the keys of the periods in this batch.
        """
        if self.by is None:
            return np.zeros(len(batch), int), ["new data"]
        if self._keys is not None:
            column = self._keys.iloc[start : start + len(batch)]
        elif isinstance(self.by, Integral):
            column = np.arange(start, start + len(batch)) // self.by * self.by
        else:
            column = self._column(batch)
        if len(column) != len(batch):
            self.check_rows(start + len(batch))
        codes, keys = pd.factorize(self._periods(column) if self.unit else column)
        if (is_unknown := codes < 0).any():
            return np.where(is_unknown, len(keys), codes), [*keys, _UNKNOWN]
        return codes, list(keys)

    def of_reference(self) -> np.ndarray | None:
        """The number of each reference row's own period, if the same split applies to it."""
        table = self._reference.table
        if not isinstance(self.by, Integral):
            if table is None or not isinstance(self.by, str):
                return None
            if self.column not in table and not (self.column is None and _has_times(table.index)):
                return None
        return self.keys(self._reference, 0)[0]

    def check_rows(self, rows: int) -> None:
        """Require as many keys as there were rows, if the user gave them."""
        if self._keys is not None and len(self._keys) != rows:
            raise ValueError(f"Expected an entry of by for each new row, got {len(self._keys):,}.")

    def order(self, keys: list[Any]) -> list[int]:
        """The keys' order: numbers and dates rise, and other words stay as they came."""
        known = [i for i, key in enumerate(keys) if key is not _UNKNOWN]
        values = pd.Series([keys[i] for i in known])
        if all(isinstance(value, str) for value in values) and len(values):
            readings = cells.date_readings(values) if cells.holds_dates(values) else []
            are_codes = values.str.len().nunique() == 1 and values.str.match(r"\d{4}").all()
            values = readings[0] if len(readings) == 1 else values if are_codes else values[:0]
        if len(values) and (values.dtype != object or values.map(type).nunique() == 1):
            known = [known[i] for i in values.argsort(kind="stable")]
        return known + [i for i, key in enumerate(keys) if key is _UNKNOWN]

    def label(self, key: Any, rows: int) -> str:
        """What a period of so many rows is called."""
        if isinstance(self.by, Integral):
            return f"{key}–{key + rows - 1}"
        if isinstance(key, pd.Period):
            return str(key).partition("/")[0]  # a week is named after its Monday
        if isinstance(key, float) and key.is_integer():
            return f"{key:.0f}"
        return str(key).removesuffix(" 00:00:00")

    def __str__(self) -> str:
        if isinstance(self.by, Integral):
            return f"{self.by:,} rows at a time"
        return f"by {self.by}" if isinstance(self.by, str) else ""

    def _column(self, batch: Batch) -> pd.Series:
        table: Any = batch.table
        return table.index.to_series() if self.column is None else table[self.column]

    def _periods(self, column: pd.Series) -> pd.Series:
        table = self._reference.table
        known = table[self.column] if table is not None and self.column in table else None
        times = column if _has_times(column) else as_times(column, known)
        return times.dt.tz_localize(None).dt.to_period(self.unit)


class Totals:
    """The sums of each period, to which batches add theirs."""

    def __init__(self) -> None:
        self.numbers: dict[Any, int] = {}
        self.sums: Tree = None

    def add(self, keys: list[Any], sums: Tree) -> None:
        """Add sums that have a row for each of the keys."""
        places = [self.numbers.setdefault(key, len(self.numbers)) for key in keys]
        if self.sums is None:
            self.sums = trees.map_leaves(lambda part: part[:0], sums)

        def added(total: np.ndarray, part: np.ndarray) -> np.ndarray:
            if len(total) < len(self.numbers):
                room = np.zeros((len(self.numbers), *total.shape[1:]), total.dtype)
                total = np.concatenate([total, room])
            total = total.astype(np.result_type(total, part), copy=False)
            total[places] += part
            return total

        self.sums = trees.map_leaves(added, self.sums, sums)

    def check_room(self, keys: list[Any]) -> None:
        """Refuse a split into more periods than anyone could read."""
        if len(self.numbers.keys() | keys) > _MOST_PERIODS:
            raise ValueError(
                f"Expected at most {_MOST_PERIODS:,} periods, got more. Split by a longer period, "
                "such as by='week' with time= for the column of dates, or by more rows."
            )


def aligned(by: Any, current: Any) -> Any:
    """If `by` is a Series and the new rows have an index, put `by` into the order of the rows."""
    rows = current[0] if isinstance(current, tuple) and current else current
    if not (isinstance(by, pd.Series) and isinstance(rows, pd.DataFrame | pd.Series)):
        return by
    if by.index.equals(rows.index):
        return by
    if not (by.index.is_unique and rows.index.isin(by.index).all()):
        raise ValueError(
            "Expected the index of by to name each new row once, but it does not. Give it the "
            "index of the new rows, or pass by.to_numpy() to match them by position."
        )
    return by.reindex(rows.index)


def _has_times(values: Any) -> bool:
    return pd.api.types.is_datetime64_any_dtype(values)


def _time_column(table: pd.DataFrame, time: Any, by: str) -> Any:
    if time is not None:
        return find_columns(table, [time])[0]
    if _has_times(table.index):
        return None
    head = table.head(1000)
    head = head.loc[:, [not holds_collections(column) for _, column in head.items()]]
    times = [name for name, kind in column_kinds(head).items() if kind == "time"]
    if len(times) != 1:
        raise ValueError(
            f"by={by!r} needs one column of dates, but found {times or 'none'}. Name it with "
            "time= (--time), or split by a column or by a number of rows."
        )
    return times[0]
