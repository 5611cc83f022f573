"""Tables, as people and spreadsheets save them."""

import csv
import gzip
import io
import re
import zipfile
import zlib
from collections import Counter, deque
from collections.abc import Callable, Collection, Iterator
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from uncertainty_suite.core.files import PathLike, atomic_write
from uncertainty_suite.core.registry import spelling
from uncertainty_suite.data.cells import is_number, typed_columns
from uncertainty_suite.data.notes import note
from uncertainty_suite.data.table_layout import Layout, find_layout

_LINES_TO_INSPECT = 200
_MIDNIGHT = " 00:00:00"
_TOTAL = re.compile(r"(grand )?totals?:?|sum:?", re.IGNORECASE)
_FORMULA_TAG = re.compile(rb"[<:]f[ >]")
_FORMULA_START = ("=", "+", "-", "@", "\t", "\r")


@dataclass(frozen=True)
class TableOptions:
    """What a file may leave open.

    Attributes:
        decimal: "." or ",". It settles `1,234` and `1.234` where nothing else in the file does.
        header: Whether the first row has the columns' names.
        encoding: That of a text file.
        sheet: Which sheet of a workbook to read.
        keep_empty_rows: Whether a row of empty cells is a row of missing values, or is left out.
        as_text: The columns to leave as they are typed, such as IDs.
    """

    decimal: str | None = None
    header: bool | None = None
    encoding: str | None = None
    sheet: str | None = None
    keep_empty_rows: bool = False
    as_text: Collection[str] = ()


def read_table(path: PathLike, decimal: str | None = None, **options: Any) -> pd.DataFrame:
    """Read a file of one of the `FORMATS` into columns of numbers and columns of text.

    The separator, the header and the spelling of numbers are worked out from the file, or else
    asked for. Titles, units, empty rows, a row of sums and pandas's unnamed index are left out,
    each with a `FileNote`. With no header, the columns are numbered from 0.

    Args:
        decimal, options: Those of `TableOptions`.
    """
    if decimal not in (None, ".", ","):
        raise ValueError(f"decimal must be '.' or ',', got {decimal!r}.")
    read = FORMATS.get(suffix_of(path), _read_text)
    try:
        table, notes = read(Path(path), TableOptions(decimal, **options))
    except UnicodeError as error:
        raise ValueError(
            f"Expected {options.get('encoding') or 'UTF-8'} text in {path} ({error}). Name its "
            "encoding (--encoding cp1252 for Excel's CSV, utf-16 for its Unicode text), or save it "
            "as 'CSV UTF-8'."
        ) from error
    except (*_DAMAGE, ValueError, LookupError, csv.Error) as error:
        raise ValueError(f"Cannot read {path} as a table. {str(error).strip()}") from error
    for text in notes:
        note(f"{Path(path).name}: {text}")
    return table


def write_table(frame: pd.DataFrame, path: PathLike, missing: str = "") -> None:
    """Write CSV, or TSV for `.tsv`, with no index."""
    separator = "\t" if Path(path).suffix.lower() in (".tsv", ".tab") else ","
    with atomic_write(path) as partial:
        inert(frame).to_csv(partial, sep=separator, index=False, na_rep=missing, encoding="utf-8")


def inert(frame: pd.DataFrame) -> pd.DataFrame:
    """A copy in which text that a spreadsheet would take for a formula starts with `'`."""

    def safe(value: Any) -> Any:
        is_formula = isinstance(value, str) and value.lstrip(" ").startswith(_FORMULA_START)
        return f"'{value}" if is_formula and not re.fullmatch(r"[-+]\d+", value) else value

    copy = frame.rename(columns=safe)
    for position, dtype in enumerate(copy.dtypes):
        if not pd.api.types.is_numeric_dtype(dtype):
            copy.isetitem(position, copy.iloc[:, position].map(safe))
    return copy


def suffix_of(path: PathLike) -> str:
    """The suffix in lower case, with `.gz` if the file is compressed, as in ".csv.gz"."""
    suffixes = [each.lower() for each in Path(path).suffixes]
    return "".join(suffixes[-2:] if suffixes[-1:] == [".gz"] else suffixes[-1:])


_Read = tuple[pd.DataFrame, list[str]]  # a table, and what was skipped or assumed


def _read_text(path: Path, options: TableOptions) -> _Read:
    open_file: Any = gzip.open if path.suffix.lower() == ".gz" else open
    with open_file(path, "rt", encoding=options.encoding or "utf-8") as file:
        text = file.read().removeprefix("\ufeff")
    if "\0" in text:
        raise UnicodeError("it holds zero bytes")
    return _parse(text, options)


def _read_workbook(path: Path, options: TableOptions) -> _Read:
    sheets = pd.read_excel(
        path, None, header=None, dtype=object, na_filter=False, engine="openpyxl"
    )
    names = [name for name, sheet in sheets.items() if sheet.size] or [*sheets]
    if options.sheet is None and len(names) > 1:
        raise ValueError(f"It has several sheets: {', '.join(names)}. Give one with --key.")
    name = spelling(options.sheet or names[0], names, "sheet")
    if cell := _formula_without_result(path, name):
        raise ValueError(
            f"The cell {cell} holds a formula, but the file does not hold its result, as happens "
            "when a program wrote it. Open it in a spreadsheet and save it again, or write values."
        )
    sheet = sheets[name]
    sheet = sheet[(sheet != "").any(axis=1).cummax()]  # from the first row that is filled
    text = sheet.to_csv(header=False, index=False, lineterminator="\n")
    if set(re.findall(r" \d\d:\d\d:\d\d\b", text)) == {_MIDNIGHT}:  # a workbook has no plain dates
        text = text.replace(_MIDNIGHT, "")
    return _parse(text, replace(options, decimal=options.decimal or "."), separator=",")


def _formula_without_result(path: Path, sheet: str) -> str | None:
    """The first such cell, as in "B2". pandas would read it as empty."""
    import openpyxl

    with zipfile.ZipFile(path) as file:  # most files have no formula, and are not parsed again
        parts = (file.read(name) for name in file.namelist() if name.endswith(".xml"))
        if not any(map(_FORMULA_TAG.search, parts)):
            return None

    def cells(results: bool) -> Iterator[Any]:
        with closing(openpyxl.load_workbook(path, read_only=True, data_only=results)) as book:
            book[sheet].reset_dimensions()  # the size that a file states may be wrong
            yield from chain.from_iterable(book[sheet].rows)

    for typed, result in zip(cells(results=False), cells(results=True), strict=True):
        is_empty_text = result.data_type == "str"  # which is a result, as of =IF(A1, 1, "")
        if typed.data_type == "f" and result.value is None and not is_empty_text:
            return typed.coordinate
    return None


def _read_parquet(path: Path, options: TableOptions) -> _Read:
    return with_index_as_column(pd.read_parquet(path)), []


def with_index_as_column(table: pd.DataFrame) -> pd.DataFrame:
    """The table, whose index is a column unless it only numbers the rows."""
    return table.reset_index(drop=not any(table.index.names) and table.index.dtype.kind in "iu")


FORMATS: dict[str, Callable[[Path, TableOptions], _Read]] = {
    **{
        f"{text}{gz}": _read_text for text in (".csv", ".tsv", ".tab", ".txt") for gz in ("", ".gz")
    },
    ".xlsx": _read_workbook,
    ".parquet": _read_parquet,
}
"""The reader for each suffix of a table."""
_DAMAGE = (gzip.BadGzipFile, EOFError, zlib.error, zipfile.BadZipFile)


def _parse(text: str, options: TableOptions, separator: str | None = None) -> _Read:
    """Find the layout in the first lines, let pandas read the cells, and then type the columns."""
    lines = io.StringIO(text.rstrip("\r\n ").removesuffix("```").rstrip("\r\n "))
    layout = find_layout(list(islice(lines, _LINES_TO_INSPECT)), options.header, separator)
    notes = list(layout.notes)

    def read(dtype: Any) -> pd.DataFrame:
        lines.seek(0)
        for _ in range(layout.first_line):
            lines.readline()
        return pd.read_csv(
            lines,
            sep=r"\s+" if layout.separator == " " else layout.separator,
            names=range(layout.width),
            dtype=dtype,
            skipinitialspace=True,
            skip_blank_lines=layout.width > 1,
            keep_default_na=False,
            na_values=[""],
            low_memory=False,
        )

    wanted = {name.casefold() for name in options.as_text}
    labels = layout.names or map(str, range(layout.width))
    as_text = [place for place, name in enumerate(labels) if name.casefold() in wanted]
    frame = read(dict.fromkeys(as_text, str))
    if options.decimal == "," or _may_have_thousands(frame, layout.separator):
        frame = read(str)  # 1.234 may then be a thousand, so it has to be seen as it is typed
    _check_quotes(text, frame, layout.separator)
    is_empty = frame.isna().all(axis=1)
    marks_gaps = layout.width == 1 and '\n""' in text  # as pandas writes NaN in one column
    if is_empty.any() and not (options.keep_empty_rows or marks_gaps):
        frame = frame[~is_empty]
        notes.append(f"Skipped {is_empty.sum()} of its rows, whose cells are all empty.")
    names = _names(frame, layout, notes)

    def typed(rows: pd.DataFrame) -> pd.DataFrame:
        others = rows[[place for place in names if place not in as_text]].rename(columns=names)
        found = typed_columns(others, options.decimal, layout.separator)
        found = found.join(rows[as_text].rename(columns=names))
        return found[list(names.values())].reset_index(drop=True)

    table = typed(frame)
    if (last := _row_of_sums(table)) is not None:
        table = typed(frame.drop(frame.index[last]))
        notes.append("Skipped its last row, which holds the sums of the others.")
    return table, notes


def _check_quotes(text: str, frame: pd.DataFrame, separator: str) -> None:
    """Refuse a stray quote at the start of a cell, which would swallow the rows below it."""
    if '"' not in text:
        return
    for _, column in frame.select_dtypes(exclude=["number", "bool"]).items():
        cells = column.dropna().astype(str)
        if not len(long := cells[cells.str.contains("\n", regex=False)]):
            continue
        with suppress(csv.Error):
            deque(csv.reader(io.StringIO(text), delimiter=separator, strict=True), maxlen=0)
            if not long.str.contains(r"\t.*\n.*\t|\n.*\t.*\n").any():
                return
        raise ValueError(
            f"A quote at {long.iloc[0][:40]!r} is not closed on its line, and would join several "
            "rows. Put such cells in quotes and double their own, as pandas and spreadsheets do."
        )


def _may_have_thousands(frame: pd.DataFrame, separator: str) -> bool:
    """Whether pandas may have taken a point between thousands for a decimal mark."""
    for _, column in frame.select_dtypes(exclude=["number", "bool"]).items():
        cells = column.dropna().head(_LINES_TO_INSPECT).astype(str)
        if any(("," in cell or cell.count(".") > 1) and is_number(cell) for cell in cells):
            return True
    sizes = frame.select_dtypes("float").abs()
    fits = ((sizes >= 1) | (sizes == 0)) & (sizes < 1000) & (sizes.round(3) == sizes)
    return separator != "," and bool(sizes.size) and bool((fits | sizes.isna()).all(axis=None))


def _row_of_sums(table: pd.DataFrame) -> int | None:
    """The position of the last row that is not empty, if it is called a total and is one."""
    filled = table.dropna(how="all")
    if len(filled) < 2:
        return None
    last, numbers = filled.iloc[-1], filled.select_dtypes("number").astype(float)
    if not any(isinstance(cell, str) and _TOTAL.fullmatch(cell) for cell in last):
        return None
    stated = numbers.iloc[-1][numbers.iloc[:-1].any()].dropna()  # zeros alone prove nothing
    are_sums = np.isclose(stated, numbers.iloc[:-1].sum()[stated.index], rtol=2e-3)  # if rounded
    return filled.index[-1] if len(stated) and are_sums.mean() >= 0.5 else None


def _names(frame: pd.DataFrame, layout: Layout, notes: list[str]) -> dict[int, Any]:
    """The name of each column that is kept, by its position."""
    header, empty = layout.names, frame.isna().all().to_numpy()
    if header is None:
        if empty[:-1].any():
            notes.append(f"Skipped {empty.sum()} of its columns, whose cells are all empty.")
        return {place: number for number, place in enumerate(np.flatnonzero(~empty).tolist())}
    names = {}
    for position in range(frame.shape[1]):
        if position < len(header) and (name := header[position]):
            names[position] = name.removeprefix("# ") if position == 0 else name
        elif empty[position]:
            continue
        elif position >= len(header):
            raise ValueError(
                f"The header has {len(header)} names, but data row "
                f"{frame[position].first_valid_index() + 1} has more cells. "
                "Put quotes around cells that contain the separator."
            )
        elif position == 0 and _is_row_number(frame[0].dropna()):
            notes.append("Skipped its first column, which has no name and numbers the rows.")
        else:
            names[position] = f"column {position + 1}"
    repeated = [name for name, count in Counter(names.values()).items() if count > 1]
    if repeated:
        raise ValueError(f"Two columns are named {repeated[0]!r}. Give each a name of its own.")
    return names


def _is_row_number(column: pd.Series) -> bool:
    return column.is_unique and bool(column.astype(str).str.fullmatch(r"\d+(\.0)?").all())
