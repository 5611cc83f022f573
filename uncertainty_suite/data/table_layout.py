"""Where the table is in a text file: its separator, its header and its first row of data."""

import csv
import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import pairwise

from uncertainty_suite.data.cells import DATE, is_missing, is_number

Row = list[str]

_SEPARATORS = "\t;|,"
_QUOTED = re.compile(rf'(?<![^\n{_SEPARATORS} ])"(?:[^"]|"")*"')
_LONGEST_UNIT = 5  # characters; a longer word that fills a row, such as "unknown", is not a unit
_FEWEST_FOR_A_RANGE = 10  # with fewer cells, a first row far from the others may well be data


@dataclass(frozen=True)
class Layout:
    """What the first lines of a file show.

    Attributes:
        names: The header's cells; None if there is no header.
        first_line: Where the data start, counting from 0.
        notes: What was skipped or assumed above that.
    """

    separator: str
    names: Row | None
    first_line: int
    width: int
    notes: list[str]


def find_layout(lines: list[str], header: bool | None, separator: str | None = None) -> Layout:
    """The layout of a file that starts with these lines. `header` overrules what the cells show."""
    separator = separator or _find_separator(lines)
    rows = _split(lines, separator)
    filled = {line: row for line, row in rows.items() if any(row)}
    if not filled:
        raise ValueError("It is empty.")
    width = _usual(map(len, filled.values()))
    cells = _usual(sum(map(bool, row)) for row in filled.values())
    table = {line: row for line, row in filled.items() if len(row) >= min(width, cells)}
    above = [line for line in filled if line < min(table)]
    if above and _lacks_first_name(filled[above[-1]], list(table.values())):
        filled[above[-1]] = ["", *filled[above[-1]]]
        table = {above[-1]: filled[above[-1]]} | table
    starts, body = list(table), list(table.values())
    count, names, doubt = (
        (0, None, False) if header is False else _heading(body, width, cells, header)
    )
    if count == len(body):
        raise ValueError("It has a header, but no rows of data.")
    if count:  # all below the heading is data, even a row that is short or empty
        first_line = starts[count - 1] + 1 + "".join(body[count - 1]).count("\n")
    elif above:
        first_line = starts[0]
    else:
        first_line = min(line for line, row in rows.items() if line in table or len(row) >= width)
    notes = [
        f"Skipped line {line + 1}, above the data: {separator.join(filter(None, row))[:60]!r}."
        for line, row in filled.items()
        if line < first_line and row is not names
    ]
    if doubt and names:
        notes.append(f"Took {separator.join(names)[:60]!r} for the header. See --no-header.")
    widest = max(*map(len, body[count:]), len(names or ()))
    return Layout(separator, names, first_line, widest, notes)


def _lacks_first_name(names: Row, rows: list[Row]) -> bool:
    """Whether this is R's header, which has no cell above the names of the rows."""
    is_short = len(names) == len(rows[0]) - 1 > 1 and all(names) and not any(map(_is_value, names))
    return (
        is_short and any(map(_is_value, rows[0][1:])) and len({row[0] for row in rows}) == len(rows)
    )


def _heading(
    rows: list[Row], width: int, cells: int, header: bool | None
) -> tuple[int, Row | None, bool]:
    """How many rows come before the data, which of them has the names, and whether that is a guess.

    Args:
        rows: The table's rows, from the first that is about as wide as the rest.
        width: How many cells a row usually has.
        cells: How many of a row's cells are usually filled.
    """
    later = rows[len(rows) // 2 :]

    def holds_values(column: int) -> bool:
        present = [cell for row in later if not is_missing(cell := _cell(row, column))]
        return 2 * sum(map(_is_value, present)) > len(present)

    def tally(row: Row) -> tuple[int, int]:
        """How many numbers or dates, and how many words, a row has in the columns of values."""
        present = [cell for column in valued if not is_missing(cell := _cell(row, column))]
        return (values := sum(map(_is_value, present))), len(present) - values

    def is_units(row: Row) -> bool:
        """Whether a row of words below the names holds units, and is not data such as `<0.1`."""
        words = [cell for column in valued if not is_missing(cell := _cell(row, column))]
        others = (cell for column, cell in enumerate(row) if column not in valued)
        is_repeated = len(set(words)) == 1 and len(words[0]) > _LONGEST_UNIT
        return not (any(others) or is_repeated or any(x[0] in "<>" or _is_value(x) for x in words))

    if not (valued := [*filter(holds_values, range(width))]):
        place = next(i for i, row in enumerate(rows) if sum(map(bool, row)) >= cells)
        return place + 1, rows[place], header is None
    clean = next(
        (i for i, row in enumerate(rows) if tally(row)[0] and not tally(row)[1]), len(rows)
    )
    worded = [i for i in range(clean) if tally(rows[i])[1]]
    if worded:
        # Titles, names of groups and units repeat, so the names have the most distinct cells.
        best = max(
            worded[::-1] if width == 1 else worded,
            key=lambda i: (_distinct(rows[i]), not rows[i][0].startswith("#")),
        )
        count = best + 1
        while count in worded and is_units(rows[count]):
            count += 1
        if 2 * _distinct(rows[best]) < cells:  # only titles
            count = worded[-1] + 1
        else:
            values, words = tally(rows[best])
            if header is None and best == 0 and values > words and _has_fraction(rows[0]):
                raise _header_or_data(rows[0])  # it may be data, with a word for one number
            return count, rows[best], header is None and values >= words
    else:
        count = 0
    if header or (count == 0 and _counts_columns(rows[0], later)):
        return count + 1, rows[count], not header
    if _may_be_names(rows[count], rows[count + 1 :], valued):
        raise _header_or_data(rows[count])
    return count, None, False


def _header_or_data(row: Row) -> ValueError:
    return ValueError(
        f"The row {', '.join(row)[:60]} could be a header or data. Say which, with --header or "
        "--no-header; or give the columns names that are not numbers."
    )


def _has_fraction(row: Row) -> bool:
    return not all(value.is_integer() for value in _numbers(row))


def _counts_columns(row: Row, body: list[Row]) -> bool:
    """Whether `row` is the header 0, 1, 2, ... that pandas gives to an array."""
    names = row[1:] if row[0] == "" else row
    if names != [str(number) for number in range(len(names))]:
        return False
    has_fractions = any(not cell.lstrip("-").isdigit() for other in body for cell in other)
    return has_fractions or len(names) > 3 or row[0] == ""


def _may_be_names(top: Row, body: list[Row], valued: list[int]) -> bool:
    """Whether numbers run in order, as years or wavelengths do, and are unlike those below."""
    columns = [_numbers(_cell(row, column) for row in body) for column in valued]
    names = _numbers(_cell(top, column) for column in valued)
    if len(names) < max(2, len(valued)) or not all(columns):
        return False
    if {(a < b) - (a > b) for a, b in pairwise(names)} not in ({1}, {-1}):
        return False
    pairs = zip(names, columns, strict=True)
    is_far = all(abs(name - min(x)) > 3 * (max(x) - min(x)) for name, x in pairs)
    below = [value for column in columns for value in column]
    are_whole = all(_cell(top, column).isdigit() for column in valued)
    if are_whole and all(1900 <= name <= 2100 for name in names) and _has_even_steps(names):
        return not all(1900 <= value <= 2100 for value in below)
    if are_whole and sum(not value.is_integer() for value in below) >= 0.75 * len(below):
        return is_far or len(names) > 2
    return is_far and len(body) > 2 and len(below) + len(names) >= _FEWEST_FOR_A_RANGE


def _has_even_steps(values: list[float]) -> bool:
    return len({b - a for a, b in pairwise(values)}) == 1


def _numbers(cells: Iterable[str]) -> list[float]:
    plain = (cell.replace(",", ".") for cell in cells)
    return [float(cell) for cell in plain if re.fullmatch(r"-?\d*\.?\d+(e[-+]?\d+)?", cell)]


def _find_separator(lines: list[str]) -> str:
    """The separator that the most lines have equally often, outside quotes."""
    if lines and (hint := re.fullmatch(r'"?sep=(.)"?\n', lines[0])):
        return hint[1]
    bare = [line for line in _QUOTED.sub("q", "".join(lines)).split("\n") if line.strip()]

    def agreeing(separator: str) -> int:
        counts = [line.count(separator) for line in bare]
        return counts.count(usual) if counts and (usual := _usual(counts)) else 0

    best = max(_SEPARATORS, key=agreeing)
    if agreeing(best):
        return ";" if best == "," and _is_decimal_comma_column(bare) else best
    rows = list(_split(lines, " ").values())
    is_spaced = rows and _usual(map(len, rows)) > 1 and "\xa0" not in lines[-1]
    return " " if is_spaced and all(map(is_number, rows[-1])) else ";"


def _is_decimal_comma_column(lines: list[str]) -> bool:
    """Whether cells like `12,5` stand below one name, or among cells with no comma."""
    has_name = not is_number(lines[0]) and "," not in lines[0]
    are_numbers = all(is_number(line) or is_missing(line) for line in lines[has_name:])
    return are_numbers and not all("," in line for line in lines)


def _split(lines: list[str], separator: str) -> dict[int, Row]:
    """The rows of the lines that are not blank, by the index of their first line."""
    if separator == " ":
        lines = [line.removeprefix("#").strip() + "\n" for line in lines]
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    rows, start = {}, 0
    for row in reader:
        if row and not row[0].startswith(("```", "sep=")):
            rows[start] = [cell.strip() for cell in row]
        start = reader.line_num
    return rows


def _usual(counts: Iterable[int]) -> int:
    """The most frequent count; of equally frequent ones, the highest."""
    tally = Counter(counts)
    return max(tally, key=lambda count: (tally[count], count))


def _cell(row: Row, position: int) -> str:
    return row[position] if position < len(row) else ""


def _distinct(row: Row) -> int:
    return len(set(row) - {""})


def _is_value(cell: str) -> bool:
    return is_number(cell) or DATE.fullmatch(cell) is not None
