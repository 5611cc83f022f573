"""What each column of a table is, decided once on the reference, and how its cells are read."""

import re
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace
from decimal import Decimal, InvalidOperation
from typing import Any, Literal, Self

import numpy as np
import pandas as pd

from uncertainty_suite.data import cells
from uncertainty_suite.drift.samples import MISSING, Sample, checked_numbers

Kind = Literal["number", "category", "text", "id", "time"]
UNTESTED = ("id", "time")
"""The kinds that differ between any two periods, and so say nothing about drift."""

_FEWEST_ROWS = 10  # fewer are in order, or all different, by chance
_MOST_CODES = 20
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


@dataclass(frozen=True)
class TableSchema:
    """The kind of each column of a DataFrame, or of an array of shape `(rows, columns)`.

    Attributes:
        kinds: By the column's name, or its position in an array. Text is a column whose values
            mostly occur once, so that their counts say little.

    >>> table = pd.DataFrame({"date": [20220101, 20220102], "plan": ["a", None], "x": [0.5, 2]})
    >>> schema = TableSchema.infer(table)
    >>> schema.tested, schema.left_out
    (['plan', 'x'], {'date': 'time'})
    >>> schema.sample(table).missing_rates().to_dict()
    {'x': 0.0, 'plan': 0.5}
    """

    kinds: dict[Any, Kind]
    _spellings: dict[Any, dict[Any, str]] = field(default_factory=dict, repr=False)
    _codes: frozenset[Any] = field(default=frozenset(), repr=False)

    @classmethod
    def infer(
        cls, reference: Any, categorical: Sequence[Hashable] = (), numeric: Sequence[Hashable] = ()
    ) -> Self:
        """The schema of a reference. The arguments are those of `column_kinds`."""
        schema = cls(column_kinds(reference, categorical, numeric))
        return schema.matched_to(schema.sample(reference, "the reference"))

    def matched_to(self, reference: Sample) -> Self:
        """A schema that reads codes as the reference has them, whatever type a file gave them.

        One stray word makes text of a file's `01` and `02`, which another file has as 1 and 2.
        """
        if reference.names is None:
            return self
        numbers = zip(reference.names, reference.numbers.T, strict=False)
        labels = zip(reference.categorical, reference.labels.T, strict=True)
        return replace(
            self,
            _spellings={name: _spellings(column) for name, column in labels},
            _codes=frozenset(name for name, column in numbers if _holds_codes(column)),
        )

    @property
    def tested(self) -> list[Any]:
        """The columns of numbers, categories and text."""
        return self.of_kind("number", "category", "text")

    @property
    def left_out(self) -> dict[Any, Kind]:
        """The columns of IDs and times, each with its kind."""
        return {name: kind for name, kind in self.kinds.items() if kind in UNTESTED}

    def of_kind(self, *kinds: Kind) -> list[Any]:
        """The columns of these kinds, in the table's order."""
        return [name for name, kind in self.kinds.items() if kind in kinds]

    def sample(self, rows: Any, what: str = "the rows") -> Sample:
        """The tested columns of some rows. An empty cell is NaN, or among labels `MISSING`.

        Raises:
            ValueError: If no column can be tested, or one of numbers holds infinity or text. Among
                a few whole numbers, which may be codes, text counts as missing.
        """
        numeric, labelled = self.of_kind("number"), self.of_kind("category", "text")
        if self.kinds and not numeric + labelled:
            raise ValueError(
                f"No column can be tested, since all hold IDs or times: {self.left_out}. Pass "
                "columns that describe the rows, or name these in numeric= or categorical=."
            )
        if not isinstance(rows, pd.DataFrame) and not labelled:
            if len(numeric) == len(self.kinds):
                return Sample.of(checked_numbers(rows, what, gaps=True))
            return replace(
                Sample.of(checked_numbers(rows[:, numeric], what, numeric, gaps=True)),
                names=numeric,
            )
        table = pd.DataFrame(rows)
        for name in numeric + labelled:
            _check_single_values(table[name])
        numbers = checked_numbers(self._numbers(table[numeric]), what, numeric, gaps=True)
        labels = np.empty((len(table), len(labelled)), object)
        for position, name in enumerate(labelled):
            labels[:, position] = _labels(table[name], self._spellings.get(name, {}))
        return self.described(Sample(numbers, labels, [*numeric, *labelled]))

    def described(self, sample: Sample) -> Sample:
        """The sample, with its columns of text marked."""
        kinds = [self.kinds[name] for name in sample.categorical]
        return replace(sample, text=tuple(i for i, kind in enumerate(kinds) if kind == "text"))

    def _numbers(self, table: pd.DataFrame) -> np.ndarray:
        for position, (name, dtype) in enumerate(table.dtypes.items()):
            if dtype.kind not in "biuf":
                table = table.copy(deep=False)
                table.isetitem(position, _readable(table[name], name in self._codes))
        return cells.as_numbers(table)


def column_kinds(
    reference: Any, categorical: Sequence[Hashable] = (), numeric: Sequence[Hashable] = ()
) -> dict[Any, Kind]:
    """Decide what each column is, from its type, its values and its name.

    Args:
        reference: A DataFrame, or an array of shape `(rows,)` or `(rows, columns)`.
        categorical: Columns to read as categories, whatever they hold.
        numeric: Columns to read as numbers, even if they look like IDs or times.
    """
    is_array = not isinstance(reference, pd.DataFrame) and reference.dtype.kind not in "OUSMm"
    if is_array:
        rows = reference if reference.ndim == 2 else reference[:, None]
        kinds: dict[Any, Kind] = dict.fromkeys(range(rows.shape[1]), "number")
        head = rows[:_FEWEST_ROWS].astype(float)
        is_odd = ((head == head.round()) | ~(head < _EPOCH_SECONDS[0])).all(axis=0)
        is_odd &= ~(np.diff(np.sort(head, axis=0), axis=0) == 0).any(0) | (head > 1e7).any(0)
        kinds |= {j: _kind_of_numbers(rows[:, j], "") for j in np.flatnonzero(is_odd).tolist()}
    else:
        kinds = {name: _kind(column) for name, column in pd.DataFrame(reference).items()}
    if (is_array or not any(map(_words, kinds))) and not set(kinds.values()) - set(UNTESTED):
        table = pd.DataFrame(reference)  # with no name to say so, these are taken for the data
        kinds |= dict.fromkeys(table.select_dtypes("number"), "number")
    for argument, names in (("categorical", categorical), ("numeric", numeric)):
        if unknown := [name for name in names if name not in kinds]:
            raise ValueError(f"{argument} names {unknown}, but the columns are {list(kinds)}.")
    for name in categorical:
        kinds[name] = "text" if _lone_share(pd.DataFrame(reference)[name]) > 0.5 else "category"
    return kinds | dict.fromkeys(numeric, "number")


def is_named_as_id_or_time(name: Any) -> bool:
    """Whether a column's name alone suggests that it holds IDs or times."""
    return is_named_as_time(name) or _ID_NAME.search(_words(name)) is not None


def is_named_as_time(name: Any) -> bool:
    """Whether a column's name alone suggests that it holds times."""
    return any(pattern.search(_words(name)) for pattern in (_CLOCK_NAME, _TIME_WORD))


def as_times(column: pd.Series, known: pd.Series | None = None) -> pd.Series:
    """A column of times, as text, as 20220131 or since 1970, as datetimes. An empty cell is NaT.

    Args:
        known: More of the same column, which may settle whether the day or the month comes first.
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


def _check_single_values(column: pd.Series) -> None:
    if holds_collections(column):
        raise ValueError(
            f"Expected one value in each cell, but the column {column.name!r} holds lists or the "
            "like. Spread them over columns, make text of them, or leave the column out."
        )


def _kind(column: pd.Series) -> Kind:
    _check_single_values(column)
    name, present = _words(column.name), column.dropna()
    is_declared = isinstance(column.dtype, pd.CategoricalDtype)
    if is_declared and 0 < present.nunique() <= _MOST_CODES:  # no more need be read of so few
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
        if kind in UNTESTED:
            return kind
    # Many different numbers with a stray word among them are a fault to report, not categories.
    if numbers > _MOST_CODES and numbers >= 0.8 * len(values) and not is_declared:
        return "number"
    lone = _lone_share(present)
    are_keys = (
        all(re.fullmatch(r"[\w:#/.-]+", value) for value in values)
        and np.mean([any(map(str.isdigit, value)) for value in values]) >= _NEARLY_ALL
    )
    if lone >= _NEARLY_ALL and (are_keys or _ID_NAME.search(name)):
        return "id"
    return "text" if lone > 0.5 else "category"


def _kind_of_numbers(column: np.ndarray, name: str) -> Kind:
    values = column[np.isfinite(column)]
    if not len(values):
        return "number"
    is_ordered = len(values) >= _FEWEST_ROWS and (
        (values[1:] >= values[:-1]).all() or (values[1:] <= values[:-1]).all()
    )
    low, high = float(values.min()), float(values.max())
    is_whole, is_dated = bool((values % 1 == 0).all()), bool(_TIME_WORD.search(name))
    first, last = _EPOCH_SECONDS
    is_epoch = any(first * unit < low and high < last * unit for unit in (1, 1e3, 1e6, 1e9))
    is_id, is_measure = _ID_NAME.search(name), _MEASURE_WORD.search(name)
    if is_epoch and (is_dated or (is_ordered and low < high and not (is_id or is_measure))):
        return "time"
    if (is_whole and _are_dates(values, is_dated)) or (is_ordered and _CLOCK_NAME.search(name)):
        return "time"
    if not is_whole or len(values) < _FEWEST_ROWS:
        return "number"
    count, distinct = len(values), len(pd.unique(values))
    if is_id and distinct >= (_MOST_CODES if is_ordered else _NEARLY_ALL * count):
        return "id"
    if distinct < count or (is_measure and high - low >= count):  # then only a full count will do
        return "number"
    # Measurements this dense would repeat. Sorted ones thin out at the ends, unlike a counter.
    would_repeat = count**2 / (2 * (high - low + 1)) >= _EXPECTED_REPEATS
    bend = np.abs((np.sort(values) - low) / (high - low) - np.linspace(0, 1, count)).max()
    counts_rows = is_ordered and bend < max(0.12, 1.6 / count**0.5)
    return "id" if would_repeat or counts_rows else "number"


def _are_dates(values: np.ndarray, is_dated: bool) -> bool:
    """Whether whole numbers spell dates, as 20220131 does. With no name, a few do so by chance."""
    low, high = (str(int(value)) for value in (values.min(), values.max()))
    if len(low) != len(high) or len(low) not in _DATE_FORMATS or not "1900" <= low <= high < "2100":
        return False
    some = pd.unique(values)[:_CELLS_TO_INSPECT].astype(np.int64).astype(str)
    dates = pd.to_datetime(some, format=_DATE_FORMATS[len(low)], errors="coerce")
    return bool(dates.notna().all()) and (is_dated or (len(low) >= 8 and len(some) >= 3))


def _words(name: Any) -> str:
    """`orderID` and `order_id` as "order id". A position is no name."""
    last = name[-1] if isinstance(name, tuple) else name
    words = re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", last) if isinstance(last, str) else []
    return " ".join(words).lower()


def _lone_share(column: pd.Series) -> float:
    """The share of the cells whose value occurs once; 0 if there are too few to tell."""
    counts = column.value_counts()
    return float((counts == 1).sum() / counts.sum()) if counts.sum() >= _FEWEST_ROWS else 0.0


def _holds_codes(column: np.ndarray) -> bool:
    values = pd.unique(column[~np.isnan(column)])
    return len(values) <= min(_MOST_CODES, len(column) / 2) and bool((values % 1 == 0).all())


def _readable(column: pd.Series, holds_codes: bool) -> pd.Series:
    """A column that should hold numbers, with durations as seconds and empty text as NaN."""
    if column.dtype.kind == "m":
        return column.dt.total_seconds()
    column = column.astype(object)
    if holds_codes:
        return pd.to_numeric(column, errors="coerce")
    return column.mask(column.isna() | column.isin([MISSING]), np.nan)


def _labels(column: pd.Series, spellings: dict[Any, str]) -> np.ndarray:
    codes, values = pd.factorize(column)
    labels = [_label(value) for value in values]
    if spellings:
        labels = [spellings.get(each) or spellings.get(_value(each), each) for each in labels]
    return np.array([*labels, MISSING], object)[codes]


def _label(value: object) -> str:
    is_whole = isinstance(value, float | np.floating) and float(value).is_integer()
    return f"{value:.0f}" if is_whole else str(value)


def _spellings(labels: np.ndarray) -> dict[Any, str]:
    """The labels that stand for numbers or booleans, each under itself and under its value."""
    values = {label: value for label in pd.unique(labels) if (value := _value(label)) is not None}
    return {value: label for label, value in values.items()} | {label: label for label in values}


def _value(label: str) -> Decimal | None:
    try:
        value = Decimal({"false": "0", "true": "1"}.get(label.lower(), label))
    except InvalidOperation:
        return None
    return value if value.is_finite() else None
