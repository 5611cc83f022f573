"""Files of inputs, and files with one line of results for each of their rows."""

import argparse
import math
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from uncertainty_suite.cli.arguments.shared import table_options
from uncertainty_suite.core import trees
from uncertainty_suite.core.display import as_columns
from uncertainty_suite.core.files import PathLike, atomic_write
from uncertainty_suite.core.registry import lookup
from uncertainty_suite.data.cells import as_numbers
from uncertainty_suite.data.files import read_data
from uncertainty_suite.data.tables import inert, write_table

_MOST_COLUMNS = 16_384  # what a spreadsheet can open
_SUFFIXES = (".csv", ".tsv", ".npz")


def read_file(path: PathLike, args: argparse.Namespace, **options: Any) -> Any:
    """An array or a table, read as the command line says."""
    return read_data(path, **table_options(args) | options)


def read_rows(
    path: Path, args: argparse.Namespace, key: str | None, keep: Sequence[str]
) -> tuple[Any, pd.DataFrame | None]:
    """An array or a table with all its rows, even empty ones; and the columns to `keep`, if any."""
    data = read_file(path, args, key=key, keep_empty_rows=True, as_text=keep)
    if keep and not isinstance(data, pd.DataFrame):
        raise ValueError(f"--keep is for tables, but {path} is an array.")
    return data, data[find_columns(data, keep)] if keep else None


def find_columns(table: pd.DataFrame, names: Iterable[str]) -> list[Any]:
    """The columns that a user has named, in any letter case, each once."""
    columns = {str(name): name for name in table}
    return list(dict.fromkeys(lookup(name, columns, "column") for name in names))


def as_inputs(table: pd.DataFrame, model: Any) -> Any:
    """A table's cells as numbers, unless the model takes text."""
    from uncertainty_suite.engine import Network
    from uncertainty_suite.guard.wrapped import keras_model_of

    inner = keras_model_of(model)
    row = [] if inner is None else trees.leaves(Network.of(inner).made_up_row())
    if all(x.dtype != object for x in row):
        return pd.DataFrame(as_numbers(table), columns=table.columns)
    return table.iloc[:, 0] if table.shape[1] == len(row) == row[0].ndim == 1 else table


def check_output(output: Path | None) -> None:
    """Refuse a format that `write_results` lacks, before there is any waiting."""
    if output is not None and output.suffix.lower() not in _SUFFIXES:
        raise ValueError(f"Expected an output file that ends in one of {_SUFFIXES}, got {output}.")


def write_results(
    results: dict[str, np.ndarray], output: Path | None, kept: pd.DataFrame | None = None
) -> None:
    """Write arrays, or else a table that starts with each row's number. None is standard output."""
    carried = {} if kept is None else {str(name): column for name, column in kept.items()}
    for name in carried.keys() & {"row", *results}:
        raise ValueError(f"The results have a column {name!r} too. Rename the one to keep.")
    if output is not None and output.suffix.lower() == ".npz":
        texts = {
            name: column.astype("string").fillna("").to_numpy(str)
            for name, column in carried.items()
        }
        arrays: dict[str, Any] = texts | results
        with atomic_write(output) as partial, partial.open("wb") as file:
            np.savez(file, **arrays)
        return
    if (width := sum(math.prod(array.shape[1:]) for array in results.values())) > _MOST_COLUMNS:
        raise ValueError(
            f"A table can have {_MOST_COLUMNS} columns, but the results need {width}. "
            "Write them to an .npz file with -o."
        )
    columns = {"row": np.arange(len(next(iter(results.values()))))} | carried
    for name, array in results.items():
        columns |= as_columns(name, array)
    # A spreadsheet takes an empty cell for 0, which would read as "certain".
    if output is None:
        inert(pd.DataFrame(columns)).to_csv(sys.stdout, index=False, na_rep="NaN")
    else:
        write_table(pd.DataFrame(columns), output, missing="NaN")
