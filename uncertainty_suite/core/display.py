"""How objects and results look in a terminal and in a notebook."""

import html
import math
import textwrap
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from uncertainty_suite.core.trees import to_numpy

if TYPE_CHECKING:
    import pandas as pd

_FOUR_DIGITS = "{:.4g}".format
_MOST_ROWS = 60
_ROWS_OF_A_LONG_TABLE = 10
_MOST_CHARACTERS = 120


def describe(value: Any) -> str:
    """A `repr` of one short line. A Keras model or layer shows as its class and name."""
    if hasattr(value, "trainable_weights") and not isinstance(value, type):
        return f"<{type(value).__name__} {value.name!r}>"
    if hasattr(value, "__qualname__"):  # a function or a class
        return str(value.__qualname__)
    text = repr(value)
    is_short = "\n" not in text and len(text) <= _MOST_CHARACTERS
    return text if is_short else textwrap.shorten(text, _MOST_CHARACTERS, placeholder=" ...")


def frame_of(arrays: Mapping[str, Any], row_name: str = "input") -> "pd.DataFrame":
    """A table with a column for each of some arrays of one shape, and a row for each element.

    The first level of the index is called `row_name`. Each further axis adds a level.
    """
    import pandas as pd

    columns = {name: np.atleast_1d(to_numpy(values)) for name, values in arrays.items()}
    rows, *others = next(iter(columns.values())).shape
    index = pd.RangeIndex(rows, name=row_name)
    if levels := [pd.RangeIndex(n, name=f"axis {i}") for i, n in enumerate(others, 1) if n != 1]:
        index = pd.MultiIndex.from_product([index, *levels])
    return pd.DataFrame({name: values.ravel() for name, values in columns.items()}, index)


def as_columns(name: str, array: np.ndarray) -> dict[str, np.ndarray]:
    """A column for each element of the array's rows: `name` if there is one, else `name_0`, ..."""
    if math.prod(array.shape[1:]) == 1:
        return {name: array.reshape(-1)}
    return {"_".join(map(str, (name, *at))): array[:, *at] for at in np.ndindex(array.shape[1:])}


def as_text(table: "pd.DataFrame", notes: Iterable[str] = ()) -> str:
    """A result's `repr`: its table, of which a long one shows both ends, and lines under it."""
    return "\n".join([table.to_string(**_layout(table)), *notes])


def as_html(table: "pd.DataFrame", notes: Iterable[str] = ()) -> str:
    """A result's `_repr_html_`, laid out as by `as_text`. Cells and notes stay text."""
    paragraphs = "".join(f"<p>{html.escape(note)}</p>" for note in notes)
    return str(table.to_html(**_layout(table))) + paragraphs


def _layout(table: "pd.DataFrame") -> dict[str, Any]:
    is_long = len(table) > _MOST_ROWS
    return {
        "float_format": _FOUR_DIGITS,
        "max_rows": _ROWS_OF_A_LONG_TABLE if is_long else None,
        "show_dimensions": is_long,
    }
