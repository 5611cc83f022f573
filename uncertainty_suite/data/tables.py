"""CSV and TSV files, as people and spreadsheets save them."""

import csv
import io
import re
from collections import Counter
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import pandas as pd

from uncertainty_suite.core.files import PathLike, atomic_write
from uncertainty_suite.data.cells import DATE, is_number, typed_columns

_LINES_TO_INSPECT = 200
_TOTAL = re.compile(r"(grand )?totals?:?|sum:?", re.IGNORECASE)
_FORMULA_START = ("=", "+", "-", "@", "\t", "\r")


@dataclass(frozen=True)
class _Format:
    separator: str
    names: list[str] | None
    first_line: int
    width: int


def read_table(path: PathLike, decimal: str | None = None) -> pd.DataFrame:
    """Read a UTF-8 table into columns of numbers and columns of text.

    The separator, the header and the spelling of numbers are worked out from the file. Titles,
    units, empty rows, a row of totals and pandas's unnamed index are left out. With no header,
    the columns are numbered from 0. `decimal` ("." or ",") settles what `1,234` means where
    nothing else in the file does.
    """
    if decimal not in (None, ".", ","):
        raise ValueError(f"decimal must be '.' or ',', got {decimal!r}.")
    try:
        text = Path(path).read_text(encoding="utf-8-sig")
        return _parse(text, decimal)
    except UnicodeDecodeError as error:
        raise ValueError(
            f"Expected UTF-8 text in {path}, but byte {error.start} is not. Save it as 'CSV UTF-8'."
        ) from error
    except (ValueError, csv.Error) as error:
        raise ValueError(f"Cannot read {path} as a table. {str(error).strip()}") from error


def write_table(frame: pd.DataFrame, path: PathLike, missing: str = "") -> None:
    """Write CSV, or TSV for `.tsv`, with no index. Text that looks like a formula gets a `'`."""
    safe = frame.rename(columns=_inert)
    for position, dtype in enumerate(safe.dtypes):
        if not pd.api.types.is_numeric_dtype(dtype):
            safe.isetitem(position, safe.iloc[:, position].map(_inert))
    separator = "\t" if Path(path).suffix.lower() in (".tsv", ".tab") else ","
    with atomic_write(path) as partial:
        safe.to_csv(partial, sep=separator, index=False, na_rep=missing, encoding="utf-8")


def _inert(value: Any) -> Any:
    is_formula = isinstance(value, str) and value.lstrip(" ").startswith(_FORMULA_START)
    return f"'{value}" if is_formula else value


def _parse(text: str, decimal: str | None) -> pd.DataFrame:
    lines = io.StringIO(text.rstrip().removesuffix("```"))
    form = _find_format(list(islice(lines, _LINES_TO_INSPECT)))
    lines.seek(0)
    for _ in range(form.first_line):
        lines.readline()
    start = lines.tell()

    def read(**options: Any) -> pd.DataFrame:
        lines.seek(start)
        return pd.read_csv(
            lines,
            sep=r"\s+" if form.separator == " " else form.separator,
            names=range(form.width),
            skipinitialspace=True,
            keep_default_na=False,
            na_values=[""],
            low_memory=False,
            **options,
        )

    frame = read()
    text_columns = frame.select_dtypes(exclude=["number", "bool"])
    if any(_has_comma_number(text_columns[name]) for name in text_columns) or decimal == ",":
        frame = read(dtype=str)  # 1.234 may then be a thousand, so it has to be seen as it is typed
    frame = _without_total(frame.dropna(how="all"))
    return typed_columns(_named(frame, form.names).reset_index(drop=True), decimal)


def _has_comma_number(column: pd.Series) -> bool:
    cells = column.dropna().head(_LINES_TO_INSPECT).astype(str)
    return any(("," in cell or cell.count(".") > 1) and is_number(cell) for cell in cells)


def _find_format(lines: list[str]) -> _Format:
    separator = _find_separator(lines)
    rows = _split(lines, separator)
    if not rows:
        raise ValueError("It is empty.")
    width = _usual(len(row) for row in rows.values())
    filled = _usual(sum(map(bool, row)) for row in rows.values())
    table = {line: row for line, row in rows.items() if len(row) >= min(width, filled)}
    body = list(table.values())[len(table) // 2 :]
    valued = [
        j for j in range(width) if 2 * sum(_is_value(_cell(row, j)) for row in body) > len(body)
    ]

    def is_data(row: list[str]) -> bool:
        cells = [_cell(row, j) for j in valued if _cell(row, j)]
        return 2 * sum(map(_is_value, cells)) >= max(1, len(cells))

    starts = list(table)
    if valued:
        first = next((i for i, line in enumerate(starts) if is_data(table[line])), 0)
        top = table[starts[first]]
        has_words = any(_cell(top, j)[:1].isalpha() and not is_number(top[j]) for j in valued)
        if first == 0 and (_counts_columns(top, body) or (has_words and len(set(top)) == len(top))):
            first = 1
    else:
        first = 1 + next(i for i, row in enumerate(table.values()) if sum(map(bool, row)) >= filled)
    if first == len(starts):
        raise ValueError("It has a header, but no rows of data.")
    heads = [table[line] for line in starts[:first]]
    # Of titles, group names, names and units, the names are the row that tells most columns apart.
    names = max(heads[::-1] if width == 1 else heads, key=_distinct, default=None)
    if names is not None and 2 * _distinct(names) < filled:
        names = None
    widest = max(len(table[line]) for line in starts[first:])
    return _Format(separator, names, starts[first], max(widest, len(names or ())))


def _find_separator(lines: list[str]) -> str:
    if lines and (hint := re.fullmatch(r'"?sep=(.)"?\n', lines[0])):
        return hint[1]
    for separator in "\t;|, ":
        rows = list(_split(lines, separator).values())
        if not rows or _usual(map(len, rows)) == 1:
            continue
        if separator == "," and _is_decimal_comma_column(rows):
            break
        if separator != " " or ("\xa0" not in lines[-1] and all(map(is_number, rows[-1]))):
            return separator
    return ";"


def _is_decimal_comma_column(rows: list[list[str]]) -> bool:
    """Whether one name stands above cells like `12,5`, as one column is saved in Europe."""
    return len(rows[0]) == 1 and all(
        re.fullmatch(r"-?\d+(,\d+)?", ",".join(row)) for row in rows[1:]
    )


def _split(lines: list[str], separator: str) -> dict[int, list[str]]:
    """The rows that hold anything, by the index of their first line."""
    if separator == " ":
        lines = [line.removeprefix("#").strip() + "\n" for line in lines]
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    rows, start = {}, 0
    for row in reader:
        cells = [cell.strip() for cell in row]
        if any(cells) and not cells[0].startswith(("```", "sep=")):
            rows[start] = cells
        start = reader.line_num
    return rows


def _usual(counts: Any) -> int:
    tally = Counter(counts)
    return max(tally, key=lambda count: (tally[count], count))


def _cell(row: list[str], position: int) -> str:
    return row[position] if position < len(row) else ""


def _distinct(row: list[str]) -> int:
    return len(set(row) - {""})


def _is_value(cell: str) -> bool:
    return is_number(cell) or DATE.fullmatch(cell) is not None


def _counts_columns(row: list[str], body: list[list[str]]) -> bool:
    """Whether `row` is the header 0, 1, 2, ... that pandas gives to an array."""
    names = row[1:] if row[0] == "" else row
    if names != [str(number) for number in range(len(names))]:
        return False
    has_fractions = any(not cell.lstrip("-").isdigit() for other in body for cell in other)
    return has_fractions or len(names) > 3 or row[0] == ""


def _without_total(frame: pd.DataFrame) -> pd.DataFrame:
    for name, cell in frame.iloc[-1].items():
        is_label = isinstance(cell, str) and _TOTAL.fullmatch(cell.strip())
        if is_label and (frame[name] == cell).sum() == 1:
            return frame.iloc[:-1]
    return frame


def _named(frame: pd.DataFrame, header: list[str] | None) -> pd.DataFrame:
    empty = frame.isna().all().to_numpy()
    if header is None:
        kept = frame.loc[:, ~empty]
        return kept.set_axis(range(kept.shape[1]), axis=1)
    names = {}
    for position in range(frame.shape[1]):
        name = _cell(header, position)
        if name:
            names[position] = name.removeprefix("# ") if position == 0 else name
        elif position >= len(header) and not empty[position]:
            raise ValueError(
                f"The header has {len(header)} names, but data row "
                f"{frame[position].first_valid_index() + 1} has more cells. "
                "Put quotes around cells that contain the separator."
            )
        elif not empty[position] and (position or not _is_row_number(frame[position])):
            names[position] = f"column {position + 1}"
    repeated = [name for name, count in Counter(names.values()).items() if count > 1]
    if repeated:
        raise ValueError(f"Two columns are named {repeated[0]!r}. Give each a name of its own.")
    return frame[list(names)].rename(columns=names)


def _is_row_number(column: pd.Series) -> bool:
    return column.is_unique and bool(column.astype(str).str.fullmatch(r"\d+(\.0)?").all())
