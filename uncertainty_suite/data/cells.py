"""Numbers and dates, as they are spelled in the cells of a table."""

import re
import unicodedata
import warnings

import numpy as np
import pandas as pd

from uncertainty_suite.data.notes import note

_MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_QUARTER = r"(\d{4})-?Q([1-4])"
_BAD_DATE = "a date is empty or spelled otherwise"
_MISSING = (
    *("", "-", ".", "?", "\\n", "na", "n/a", "nan", "null", "none"),
    *("#n/a", "#div/0!", "#num!", "#value!", "#ref!"),  # a spreadsheet's errors
)
_OTHER_DATES = {  # those whose format pandas does not infer
    rf"{_MONTH}-\d\d": "%b-%y",
    r"\d\d?/\d{4}": "%m/%Y",
    r"\d{4}M\d\d": "%YM%m",
    _QUARTER: "mixed",
    r"[a-z]{3}, \d\d? [a-z]{3} \d{4} .*|\d\d?:\d\d(?::\d\d)?": "mixed",
    r"\d{8}T\d{4}.*|\d{4}-\d\d-\d\d(?:[T ]\d\d:.*)?": "ISO8601",
}
DATE = re.compile(
    r"(?:\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.]\d\d?[-/.](?:\d\d|\d{4})|\d{4}-\d\d"
    rf"|\d\d?[ -]{_MONTH}[ -]\d{{2,4}}|{_MONTH} (?:\d\d?,? )?\d{{4}})(?:[T ]\d\d?:\d\d.*)?"
    f"|{'|'.join(_OTHER_DATES)}",
    re.IGNORECASE,
)
_DECORATION = re.compile(r"^[$€£¥] ?|(?<=^-)[$€£¥]| ?[$€£¥%]$|(?<=\d)[ '’](?=\d{3}(?!\d))")
_SPELLING = {
    mark: re.compile(
        rf"[-+]?(?:(?:\d+|[1-9]\d{{0,2}}(?:[{group}]\d{{3}})+)(?:[{mark}]\d*)?|[{mark}]\d+)"
        r"(?:e[-+]?\d+)?|[-+]?inf(?:inity)?|nan",
        re.IGNORECASE,
    )
    for mark, group in (".,", ",.")
}


def is_number(cell: str) -> bool:
    """Whether a cell is a number, with either decimal mark."""
    bare = _bare(cell)
    return any(spelling.fullmatch(bare) for spelling in _SPELLING.values())


def is_missing(cell: str) -> bool:
    """Whether a cell is empty, or says that a number is missing."""
    return cell.strip().lower() in _MISSING


def typed_columns(frame: pd.DataFrame, decimal: str | None, separator: str = ",") -> pd.DataFrame:
    """Turn each column of text that holds only numbers into numbers, and trim the other text."""
    columns = dict(frame.items())
    numeric = {}
    for name, column in frame.select_dtypes(exclude=["number", "bool"]).items():
        cells = column.dropna().astype(str)
        sample = [cell for cell in cells.head(100) if not is_missing(cell)]
        if all(map(is_number, sample)):
            bare = cells.map(_bare)
            bare = bare[~bare.str.lower().isin(_MISSING)]
            marks = [mark for mark in _SPELLING if bare.str.fullmatch(_SPELLING[mark]).all()]
            if marks and len(bare):
                numeric[name] = bare, marks
                continue
        columns[name] = cells.str.strip().str.normalize("NFC").reindex(frame.index)
    evident = {marks[0] for _, marks in numeric.values() if len(marks) == 1}
    usual = decimal or (evident.pop() if len(evident) == 1 else None)
    for name, (bare, marks) in numeric.items():
        mark = marks[0] if len(marks) == 1 else usual or _default_mark(name, bare, separator)
        plain = bare.str.replace("," if mark == "." else ".", "").str.replace(",", ".")
        columns[name] = pd.to_numeric(plain).reindex(frame.index)
    return pd.DataFrame(columns, index=frame.index)


def first_non_number(column: pd.Series) -> int | None:
    """The position of the first cell that is neither empty nor a number."""
    for position, cell in enumerate(column):
        if pd.isna(cell) is not True and not (is_number(str(cell)) or is_missing(str(cell))):
            return position
    return None


def as_numbers(frame: pd.DataFrame) -> np.ndarray:
    """Return a table's values as floats, or raise an error that names a cell that holds text."""
    for name, column in frame.select_dtypes(exclude=["number", "bool"]).items():
        if all(pd.isna(cell) is True or is_missing(str(cell)) for cell in column):
            frame = frame.copy()
            frame[name] = np.nan
            continue
        position = first_non_number(column)
        if position is not None:
            raise ValueError(
                f"Expected numbers in column {name!r}, but row {position} (counting from 0) holds "
                f"{column.iloc[position]!r}. Correct the cell, or leave the column out."
            )
    try:
        return frame.to_numpy(dtype=float, na_value=np.nan)
    except ValueError as error:
        raise ValueError(
            f"Expected numbers, got text with a comma or a sign ({error}). Convert it first."
        ) from error


def holds_dates(column: pd.Series) -> bool:
    """Whether a column is of dates, parsed or as text."""
    if pd.api.types.is_datetime64_any_dtype(column):
        return True
    cells = column.dropna().head(100)
    return len(cells) > 0 and all(isinstance(c, str) and DATE.fullmatch(c) for c in cells)


def date_readings(column: pd.Series) -> list[pd.Series]:
    """Each way to read a whole column as dates: two where day and month could be swapped."""
    first = str(column.iloc[0])
    if isinstance(column.dtype, pd.PeriodDtype):
        column = column.dt.to_timestamp()
    elif re.fullmatch(_QUARTER, first, re.IGNORECASE):  # which pandas will cease to read as dates
        column = column.str.replace(_QUARTER, _first_month, case=False, regex=True)
    known = (
        form for text, form in _OTHER_DATES.items() if re.fullmatch(text, first, re.IGNORECASE)
    )
    form, readings = next(known, None), list[pd.Series]()
    for day_first in (False,) if form or re.match(r"\d{4}", first) else (False, True):
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            dates = pd.to_datetime(column, "coerce", day_first, utc=True, format=form)
        if dates.notna().all() and not any(dates.equals(other) for other in readings):
            readings.append(dates)
    return readings


def as_dates(column: pd.Series) -> pd.Series:
    """A column's dates. Where day and month could be swapped, their order and spacing decide."""
    readings = date_readings(column)
    readings = [dates for dates in readings if is_ordered(dates)] or readings
    if len(readings) > 1 and np.array_equal(*(dates.argsort(kind="stable") for dates in readings)):
        readings = [min(readings, key=_irregularity)]  # as for 01/02, 01/03, ...
        note(f"Read {column.iloc[-1]!r} in {column.name!r} as {readings[0].iloc[-1]:%d %B %Y}.")
    if len(readings) != 1:
        cause = "day and month could be either way round" if readings else _BAD_DATE
        raise ValueError(
            f"Cannot put the rows in order by {column.name!r}, which starts with "
            f"{column.iloc[0]!r}: {cause}. Write every date as 2024-01-31."
        )
    return readings[0].dt.tz_localize(None)


def is_ordered(times: pd.Series | pd.Index) -> bool:
    """Whether times only rise, or only fall."""
    return times.is_monotonic_increasing or times.is_monotonic_decreasing


def _first_month(quarter: re.Match[str]) -> str:
    return f"{quarter[1]}-{3 * int(quarter[2]) - 2:02}"


def _irregularity(dates: pd.Series) -> float:
    steps = dates.drop_duplicates().sort_values().diff().dropna()
    return steps.max() / steps.min() if len(steps) else 1.0


def _bare(cell: str) -> str:
    """A cell without its currency or percent sign and its spaces between thousands."""
    return _DECORATION.sub("", unicodedata.normalize("NFKC", cell).strip().replace("−", "-"))


def _default_mark(name: object, cells: pd.Series, separator: str) -> str:
    """The decimal mark of a column that both marks fit, where no other column tells."""
    with_comma, with_point = (cells[cells.str.contains(mark, regex=False)] for mark in ",.")
    is_mixed = separator != "," and len(with_point) < len(cells)  # as in 1.109 and 910
    doubtful = with_point if not len(with_comma) and (is_mixed or separator == ";") else with_comma
    if len(doubtful):
        raise ValueError(
            f"In column {name!r}, the {'comma' if len(with_comma) else 'point'} of "
            f"{doubtful.iloc[0]} could be a decimal mark or stand between thousands. State the "
            "decimal mark with --decimal, or save the numbers without groups."
        )
    return "."
