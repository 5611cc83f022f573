"""The rows and columns that the drift commands take from their files."""

import argparse
from typing import Any

import numpy as np
import pandas as pd

from uncertainty_suite.core.names import lookup
from uncertainty_suite.data import cells
from uncertainty_suite.data.files import read_data
from uncertainty_suite.drift import samples

_TIME_NAMES = ("date", "time", "datetime", "timestamp", "year")
_FEWEST_TO_COUNT = 10


def read_series(args: argparse.Namespace) -> tuple[pd.DataFrame, list[str] | None]:
    """The columns to check, oldest row first, and each row's time as text if the file has one."""
    content = read_data(args.file, args.key, args.decimal)
    if content.ndim not in (1, 2):
        raise ValueError(f"Expected the shape (times,) or (times, columns), got {content.shape}.")
    table = pd.DataFrame(content)
    time = _find(table, [args.time])[0] if args.time else _time_column(table)
    chosen = _chosen(table, args)
    if not args.column:
        chosen = [name for name in chosen if name != time and _holds_values(table[name])]
    if not chosen:
        raise ValueError(f"Found no column of numbers in {args.file}. Columns: {list(table)}.")
    numbers = samples.finite_numbers(cells.as_numbers(table[chosen]), args.file, chosen)
    values = pd.DataFrame(numbers, columns=chosen)
    if time is None:
        return values, None
    values.index = _times(table[time])
    if values.index.nunique() <= len(values) / 2 and not _is_ordered(values.index):
        raise ValueError(
            f"The times in {time!r} repeat and start again, as if {args.file} held several series "
            "one below another. Give each series a file or a column of its own."
        )
    is_reversed = values.index[0] > values.index[-1]
    values = values.iloc[:: -1 if is_reversed else 1].sort_index(kind="stable")
    return values, values.index.astype(str).tolist()


def read_pair(args: argparse.Namespace) -> tuple[Any, Any, tuple[Any, ...], list[Any]]:
    """The reference, the new rows, the declared categories, and the columns that were left out."""
    pair = [read_data(path, args.key, args.decimal) for path in (args.reference, args.new)]
    names_columns = args.column or args.ignore or args.categorical
    if not (names_columns or any(isinstance(content, pd.DataFrame) for content in pair)):
        return pair[0], pair[1], (), []
    if any(content.ndim > 2 for content in pair):
        raise ValueError(
            f"Expected two tables, got the shapes {pair[0].shape} and {pair[1].shape}. Arrays with "
            "more axes can be compared only with each other, and have no columns to choose."
        )
    reference, new = map(pd.DataFrame, pair)
    if reference.shape[1] == new.shape[1] and not (_has_names(reference) and _has_names(new)):
        named = new if _has_names(new) else reference
        reference, new = (table.set_axis(named.columns, axis=1) for table in (reference, new))
    chosen = _chosen(reference, args, new)
    left_out = [] if args.column else [name for name in chosen if _is_position(reference[name])]
    kept = [name for name in chosen if name not in left_out]
    missing = [name for name in kept if str(name).casefold() not in _folded(new)]
    if missing:
        raise ValueError(
            f"{args.new} lacks the reference's columns {missing[:10]}. Add them, or use --ignore."
        )
    left_out += [name for name in new if str(name).casefold() not in _folded(reference)]
    new = new[_find(new, list(map(str, kept)))].set_axis(kept, axis=1)
    reference, categorical = reference[kept], tuple(_find(reference, args.categorical))
    if args.model is not None:
        return cells.as_numbers(reference), cells.as_numbers(new), categorical, left_out
    return reference, new, categorical, left_out


def _find(table: pd.DataFrame, names: list[str]) -> list[Any]:
    columns = {str(name): name for name in table}
    return list(dict.fromkeys(lookup(name, columns, "column") for name in names))


def _chosen(table: pd.DataFrame, args: argparse.Namespace, other: Any = ()) -> list[Any]:
    elsewhere = _folded(other) - _folded(table)
    ignored = _find(table, [name for name in args.ignore if name.casefold() not in elsewhere])
    return [name for name in _find(table, args.column) or table if name not in ignored]


def _folded(names: Any) -> set[str]:
    return {str(name).casefold() for name in names}


def _has_names(table: pd.DataFrame) -> bool:
    return all(isinstance(name, str) for name in table)


def _is_position(column: pd.Series) -> bool:
    """Whether a column holds dates or counts the rows, and so differs between any two files."""
    if cells.holds_dates(column):
        return True
    is_whole = pd.api.types.is_integer_dtype(column) and len(column) >= _FEWEST_TO_COUNT
    return is_whole and bool((np.diff(column) == 1).all())


def _holds_values(column: pd.Series) -> bool:
    """Whether a column is mostly numbers. A stray word in it is then reported, not skipped."""
    first = column.dropna().head(100)
    return 2 * sum(cells.is_number(str(cell)) for cell in first) > len(first) and not _is_position(
        column
    )


def _time_column(table: pd.DataFrame) -> Any:
    dated = [name for name in table if cells.holds_dates(table[name])]
    named = [
        name
        for name in table.select_dtypes("number")
        if str(name).casefold() in _TIME_NAMES and _is_ordered(table[name])
    ]
    return next(iter(dated + named), None)


def _is_ordered(times: pd.Series | pd.Index) -> bool:
    return times.is_monotonic_increasing or times.is_monotonic_decreasing


def _times(column: pd.Series) -> pd.Index:
    if pd.api.types.is_numeric_dtype(column) and column.notna().all():
        return pd.Index(column)
    readings = cells.date_readings(column)
    if len(readings) > 1:
        readings = [dates for dates in readings if _is_ordered(dates)] or readings
    if len(readings) != 1:
        cause = (
            "day and month could be either way round"
            if readings
            else "a date is empty or spelled otherwise"
        )
        raise ValueError(
            f"Cannot put the rows in order by {column.name!r}, which starts with "
            f"{column.iloc[0]!r}: {cause}. Write every date as 2024-01-31."
        )
    return pd.Index(readings[0].dt.tz_localize(None))
