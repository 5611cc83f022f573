"""Numbers and dates, as they are spelled in the cells of a table."""

import re
import unicodedata
import warnings

import numpy as np
import pandas as pd

_MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
DATE = re.compile(
    r"(?:\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.]\d\d?[-/.](?:\d\d|\d{4})|\d{4}-\d\d"
    rf"|\d\d?[ -]{_MONTH}[ -]\d{{2,4}}|{_MONTH} (?:\d\d?,? )?\d{{4}})(?:[T ]\d\d?:\d\d.*)?",
    re.IGNORECASE,
)
_MISSING = ("", "-", "?", "na", "n/a", "#n/a", "nan", "null", "none")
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


def typed_columns(frame: pd.DataFrame, decimal: str | None) -> pd.DataFrame:
    """Turn each column of text that holds only numbers into numbers, and trim the other text."""
    columns = dict(frame.items())
    numeric = {}
    for name, column in frame.select_dtypes(exclude=["number", "bool"]).items():
        cells = column.dropna().astype(str)
        sample = [cell for cell in cells.head(100) if cell.strip().lower() not in _MISSING]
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
        mark = marks[0] if len(marks) == 1 else usual or _default_mark(name, bare)
        plain = bare.str.replace("," if mark == "." else ".", "").str.replace(",", ".")
        columns[name] = pd.to_numeric(plain).reindex(frame.index)
    return pd.DataFrame(columns, index=frame.index)


def first_non_number(column: pd.Series) -> int | None:
    """The position of the first cell that is neither empty nor a number."""
    for position, cell in enumerate(column):
        if not pd.isna(cell) and not is_number(str(cell)):
            return position
    return None


def as_numbers(frame: pd.DataFrame) -> np.ndarray:
    """Return a table's values as floats, or raise an error that names a cell that holds text."""
    for name, column in frame.select_dtypes(exclude=["number", "bool"]).items():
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
    year_first = bool(re.match(r"\d{4}", str(column.iloc[0])))
    readings: list[pd.Series] = []
    for day_first in (False,) if year_first else (False, True):
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            dates = pd.to_datetime(column, dayfirst=day_first, errors="coerce", utc=True)
        if dates.notna().all() and not any(dates.equals(other) for other in readings):
            readings.append(dates)
    return readings


def _bare(cell: str) -> str:
    """A cell without its currency or percent sign and its spaces between thousands."""
    return _DECORATION.sub("", unicodedata.normalize("NFKC", cell).strip().replace("−", "-"))


def _default_mark(name: object, cells: pd.Series) -> str:
    with_comma = cells[cells.str.contains(",")]
    if len(with_comma):
        raise ValueError(
            f"In column {name!r}, the comma of {with_comma.iloc[0]} could be a decimal mark or "
            "stand between thousands. State the decimal mark, or save the numbers without groups."
        )
    return "."
