"""Decides what each column of a table holds: numbers, categories, text, IDs or times."""

import re
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, Literal

import numpy as np
import pandas as pd

from uncertainty_suite.data import cells
from uncertainty_suite.drift.samples import MISSING

Kind = Literal["number", "category", "text", "id", "time"]
UNTESTED = ("id", "time")
"""The kinds that differ between any two periods, and so say nothing about drift."""

MOST_CODES = 20
"""A column with more different whole numbers than this is not taken for codes of categories."""

_Guess = Kind | Literal["number or id"]

_FEWEST_ROWS = 10  # fewer values may be in order, or all different, by chance
_MOST_STEP_RATIO = 10  # how much faster or slower IDs may rise in new rows than in the reference
_MOST_END_STEPS = 2.25  # the steps at the ends of IDs, over their mean; exceeded 0.3% of the time
_USUAL_EPOCH_SPAN = 0.1  # as a share of the first time, which is about five years
_CELLS_TO_INSPECT = 1000
_NEARLY_ALL = 0.9
_EXPECTED_REPEATS = 10
_EPOCH_SECONDS = (6e8, 4.2e9)  # from 1989 to 2103
_DATE_FORMATS = {6: "%Y%m", 8: "%Y%m%d", 10: "%Y%m%d%H", 12: "%Y%m%d%H%M", 14: "%Y%m%d%H%M%S"}
_ID_NAME = re.compile(
    r"(^| )(id|uid|uuid|guid|key|idx|row|serial|no|nr|number)$|^id |^(row )?index$"
)
_MEASURE_WORD = re.compile(
    r"\b(price|amount|cost|fee|value|total|sum|count|quantity|qty|balance|income|salary|wage|"
    r"revenue|profit|sale|spend|budget|debt|score|size|length|width|height|weight|area|volume|"
    r"distance|mileage|duration|latency|speed|age|population|view|click|byte|cent|usd|eur)s?\b"
)
_CLOCK_NAME = re.compile(r"^(time|year|ts|epoch)$|(^| )(date|datetime|timestamp)$")
_TIME_WORD = re.compile(
    r"(?<!per )"
    r"\b(date|datetime|time|timestamp|ts|dt|epoch|unix|day|month|period|at|created|updated)\b"
)


def column_kinds(
    reference: Any,
    categorical: Sequence[Hashable] = (),
    numeric: Sequence[Hashable] = (),
    new: pd.DataFrame | None = None,
) -> dict[Any, Kind]:
    """Decide what each column is, from its type, its values and its name.

    Args:
        reference: A DataFrame, or an array of shape `(rows,)` or `(rows, columns)`.
        categorical: Columns to read as categories, whatever they hold.
        numeric: Columns to read as numbers, even if they look like IDs or times.
        new: New rows, which settle the columns that `guess_kinds` leaves in doubt.
    """
    kinds, possible_ids = guess_kinds(reference, categorical, numeric)
    for name in possible_ids:
        if new is not None and name in new and len(kinds) > 1:
            pair = (pd.to_numeric(table[name], errors="coerce") for table in (reference, new))
            if continues_count(*(column.to_numpy(float, na_value=np.nan) for column in pair)):
                kinds[name] = "id"
    return kinds


def guess_kinds(
    reference: Any, categorical: Sequence[Hashable] = (), numeric: Sequence[Hashable] = ()
) -> tuple[dict[Any, Kind], list[Any]]:
    """The kind of each column, and the columns of kind "number" that may yet be IDs.

    IDs with random gaps look exactly like a measurement by which the table was sorted. Such a
    column counts as numbers until new rows show otherwise: see `continues_count`. The arguments
    are those of `column_kinds`.
    """
    is_array = not isinstance(reference, pd.DataFrame) and reference.dtype.kind not in "OUSMm"
    if is_array:
        guesses = _guesses_for_array(reference if reference.ndim == 2 else reference[:, None])
    else:
        guesses = {name: _kind(column) for name, column in pd.DataFrame(reference).items()}
    has_names = not is_array and any(map(_words, guesses))
    if not has_names and set(guesses.values()) <= set(UNTESTED):
        # Nothing would be left to test, and no name says that these numbers are IDs or times.
        guesses |= dict.fromkeys(pd.DataFrame(reference).select_dtypes("number"), "number")
    for argument, names in (("categorical", categorical), ("numeric", numeric)):
        if unknown := [name for name in names if name not in guesses]:
            raise ValueError(f"{argument} names {unknown}, but the columns are {list(guesses)}.")
    for name in categorical:
        guesses[name] = "text" if _lone_share(pd.DataFrame(reference)[name]) > 0.5 else "category"
    for name in numeric:
        guesses[name] = "number"
    return (
        {name: "number" if guess == "number or id" else guess for name, guess in guesses.items()},
        [name for name, guess in guesses.items() if guess == "number or id"],
    )


def continues_count(reference: np.ndarray, new: np.ndarray) -> bool:
    """Whether new values go on as IDs would: in order, outside the old range, at a similar pace.

    A measurement that has moved far does all that too, but it thins out towards its ends.
    """
    reference, new = (values[np.isfinite(values)].astype(float) for values in (reference, new))
    if len(new) < 2 or not _is_sorted(new):
        return False
    if new.min() <= reference.max() and reference.min() <= new.max():
        return False
    old_steps, new_steps = (np.abs(np.diff(values)) for values in (reference, new))
    if not 1 / _MOST_STEP_RATIO < new_steps.mean() / old_steps.mean() < _MOST_STEP_RATIO:
        return False
    ends = [np.r_[steps[:2], steps[-2:]].mean() / steps.mean() for steps in (old_steps, new_steps)]
    return bool(np.mean(ends) < _MOST_END_STEPS)


def as_names(names: Any) -> list[Any]:
    """A list of columns, from an argument that may be None, one name, or several."""
    if names is None:
        return []
    return [names] if isinstance(names, str) or not isinstance(names, Iterable) else list(names)


def is_named_as_id_or_time(name: Any) -> bool:
    """Whether a column's name alone suggests that it holds IDs or times."""
    return is_named_as_time(name) or _ID_NAME.search(_words(name)) is not None


def is_named_as_time(name: Any) -> bool:
    """Whether a column's name alone suggests that it holds times."""
    return any(pattern.search(_words(name)) for pattern in (_CLOCK_NAME, _TIME_WORD))


def as_times(column: pd.Series, known: pd.Series | None = None) -> pd.Series:
    """Convert a column of dates to datetimes. An empty cell becomes NaT.

    Args:
        column: Dates as text, as numbers like 20220131, or as the time since 1970.
        known: More values of the same column, which may show whether the day or the month is first.
    """
    codes, distinct = pd.factorize(column.mask(column.isin([MISSING])))
    values = pd.Series(distinct).infer_objects()
    if not len(values):
        return pd.to_datetime(values).reindex(codes)
    if values.dtype.kind not in "iuf":
        more = values
        if known is not None and len(cells.date_readings(values)) > 1:
            more = pd.concat([known.dropna().drop_duplicates(), values], ignore_index=True)
        times = cells.as_dates(more.rename(column.name)).tail(len(values))
        return times.reset_index(drop=True).reindex(codes)
    if (values % 1 == 0).all() and _are_dates(values.to_numpy(), True):
        digits = values.astype(np.int64).astype(str)
        return pd.to_datetime(digits, format=_DATE_FORMATS[len(digits[0])]).reindex(codes)
    for unit, in_a_second in (("ns", 1e9), ("us", 1e6), ("ms", 1e3), ("s", 1)):
        if values.median() > _EPOCH_SECONDS[0] * in_a_second:
            return pd.to_datetime(values, unit=unit).reindex(codes)
    raise ValueError(
        f"Expected dates in {column.name!r}, got numbers such as {values[0]}. Write them as "
        "2024-01-31, or split by this column itself."
    )


def holds_collections(column: pd.Series) -> bool:
    """Whether any cell is a list, a dict, an array or the like."""
    if column.dtype.kind != "O" or pd.api.types.infer_dtype(column) in ("string", "categorical"):
        return False
    return not all(map(pd.api.types.is_hashable, column))


def check_single_values(column: pd.Series) -> None:
    """Refuse a column whose cells are lists or the like."""
    if holds_collections(column):
        raise ValueError(
            f"Expected one value in each cell, but the column {column.name!r} holds lists or the "
            "like. Spread them over columns, make text of them, or leave the column out."
        )


def _guesses_for_array(rows: np.ndarray) -> dict[Any, _Guess]:
    """Arrays can be wide, so only columns whose first rows could be IDs or times are read whole."""
    head = rows[:_FEWEST_ROWS].astype(float)
    is_whole_or_huge = ((head == head.round()) | ~(head < _EPOCH_SECONDS[0])).all(axis=0)
    repeats = (np.diff(np.sort(head, axis=0), axis=0) == 0).any(axis=0)
    may_be_dates = (head > 1e7).any(axis=0)  # unlike IDs, dates such as 20220131 do repeat
    guesses: dict[Any, _Guess] = dict.fromkeys(range(rows.shape[1]), "number")
    for column in np.flatnonzero(is_whole_or_huge & (~repeats | may_be_dates)).tolist():
        guesses[column] = _kind_of_numbers(rows[:, column], "")
    return guesses


def _kind(column: pd.Series) -> _Guess:
    check_single_values(column)
    name, present = _words(column.name), column.dropna()
    is_declared = isinstance(column.dtype, pd.CategoricalDtype)
    if is_declared and 0 < present.nunique() <= MOST_CODES:  # a sample of the rows will do
        present = present.iloc[:: max(1, len(present) // _CELLS_TO_INSPECT)]
    if column.dtype.kind not in "biufMm":
        present = present[present != MISSING].astype(object).infer_objects()
    if not len(present) or present.dtype.kind == "b":
        return "category"
    if present.dtype.kind == "m":
        return "number"
    is_date = pd.api.types.infer_dtype(present.head(100)) in ("date", "datetime", "period", "time")
    if is_date or cells.holds_dates(present):
        return "time"
    if present.dtype.kind in "iuf" and not is_declared:
        return _kind_of_numbers(np.asarray(present), name)
    values = [str(value) for value in present.unique()[:_CELLS_TO_INSPECT]]
    numbers = sum(map(cells.is_number, values))
    if numbers == len(values):
        kind = _kind_of_numbers(np.asarray(pd.to_numeric(present, errors="coerce")), name)
        if kind != "number":
            return kind
    # Many different numbers with a stray word among them are a fault to report, not categories.
    if numbers > MOST_CODES and numbers >= 0.8 * len(values) and not is_declared:
        return "number"
    lone = _lone_share(present)
    are_keys = (
        all(re.fullmatch(r"[\w:#/.-]+", value) for value in values)
        and np.mean([any(map(str.isdigit, value)) for value in values]) >= _NEARLY_ALL
    )
    if lone >= _NEARLY_ALL and (are_keys or _ID_NAME.search(name)):
        return "id"
    return "text" if lone > 0.5 else "category"


def _kind_of_numbers(column: np.ndarray, name: str) -> _Guess:
    values = column[np.isfinite(column)]
    if not len(values):
        return "number"
    is_ordered = len(values) >= _FEWEST_ROWS and _is_sorted(values)
    low, high = float(values.min()), float(values.max())
    is_whole, has_time_name = bool((values % 1 == 0).all()), bool(_TIME_WORD.search(name))
    has_id_name, has_measure_name = _ID_NAME.search(name), _MEASURE_WORD.search(name)
    first, last = _EPOCH_SECONDS
    is_epoch = any(first * unit < low and high < last * unit for unit in (1, 1e3, 1e6, 1e9))
    if is_epoch and has_time_name:
        return "time"
    if (is_whole and _are_dates(values, has_time_name)) or (
        is_ordered and _CLOCK_NAME.search(name)
    ):
        return "time"
    if is_epoch and is_ordered and low < high and not (has_id_name or has_measure_name):
        is_time = high - low < _USUAL_EPOCH_SPAN * low or _has_regular_steps(values)
        return "time" if is_time else "number or id"
    if not is_whole or len(values) < _FEWEST_ROWS:
        return "number"
    count, distinct = len(values), len(pd.unique(values))
    if has_id_name and distinct >= (MOST_CODES if is_ordered else _NEARLY_ALL * count):
        return "id"
    # Under the name of a measurement, only a count with no gaps is taken for IDs.
    if distinct < count or (has_measure_name and high - low >= count):
        return "number"
    if count**2 / (2 * (high - low + 1)) >= _EXPECTED_REPEATS:  # measurements would have repeated
        return "id"
    # IDs rise along a straight line, while most measurements thin out towards their ends.
    bend = np.abs((np.sort(values) - low) / (high - low) - np.linspace(0, 1, count)).max()
    if not is_ordered or bend >= max(0.12, 1.6 / count**0.5):
        return "number"
    return "id" if _has_regular_steps(values) else "number or id"


def _is_sorted(values: np.ndarray) -> bool:
    return bool((values[1:] >= values[:-1]).all() or (values[1:] <= values[:-1]).all())


def _has_regular_steps(values: np.ndarray) -> bool:
    """Whether the steps of sorted values are too alike for a sorted random sample.

    In such a sample, the variance of the steps is at least their squared mean, and the log of that
    ratio has a standard error of about 2 / √n (Greenwood, 1946). This asks for four of them.
    """
    steps = np.diff(values.astype(float))
    return bool(steps.var() < steps.mean() ** 2 * np.exp(-8 / np.sqrt(len(steps))))


def _are_dates(values: np.ndarray, has_time_name: bool) -> bool:
    """Whether whole numbers spell dates, as 20220131 does.

    A few short numbers may do so by chance, so those also need a name that suggests times.
    """
    low, high = (str(int(value)) for value in (values.min(), values.max()))
    if len(low) != len(high) or len(low) not in _DATE_FORMATS or not "1900" <= low <= high < "2100":
        return False
    some = pd.unique(values)[:_CELLS_TO_INSPECT].astype(np.int64).astype(str)
    dates = pd.to_datetime(some, format=_DATE_FORMATS[len(low)], errors="coerce")
    return bool(dates.notna().all()) and (has_time_name or (len(low) >= 8 and len(some) >= 3))


def _words(name: Any) -> str:
    """Split a name into words: `orderID` and `order_id` give "order id". A position has none."""
    last = name[-1] if isinstance(name, tuple) else name
    words = re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", last) if isinstance(last, str) else []
    return " ".join(words).lower()


def _lone_share(column: pd.Series) -> float:
    """The share of the cells whose value occurs once; 0 if there are too few to tell."""
    counts = column.value_counts()
    return float((counts == 1).sum() / counts.sum()) if counts.sum() >= _FEWEST_ROWS else 0.0
