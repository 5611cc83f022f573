"""The flags that several commands have."""

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeAlias

Commands: TypeAlias = "argparse._SubParsersAction[argparse.ArgumentParser]"
AddFlag = Callable[..., Any]
"""The `add_argument` of a parser, or of one of its groups."""

YES_OR_NO = argparse.BooleanOptionalAction
DATA_FILE = "a table (CSV, TSV, .xlsx, .parquet) or an array (.npy, .npz, .h5)"


def add_model(add: AddFlag) -> None:
    """The model's file, as a positional argument."""
    add("model", type=Path, metavar="MODEL", help="a .keras file, or an ensemble's folder")


def add_model_flags(add: AddFlag, logits: bool = True) -> None:
    """The flags that say what a model's file leaves open."""
    if logits:
        add(
            "--from-logits",
            action=YES_OR_NO,
            help="whether the model's outputs are logits (default: its last layer and loss tell)",
        )
    add(
        "--handles-nan",
        action="store_true",
        help="the model copes with missing values, so rows that have some are not invalid",
    )


def add_multi_label(add: AddFlag) -> None:
    add(
        "--multi-label",
        action=YES_OR_NO,
        help="whether each output is a yes-or-no label of its own (default: the model tells)",
    )


def add_batch_size(add: AddFlag) -> None:
    add("--batch-size", type=int, metavar="N", help="rows at a time (default: chosen to fit)")


def add_columns(add: AddFlag, flag: str, help: str) -> None:
    """A flag that takes the names of columns, and may be repeated."""
    add(flag, nargs="+", action="extend", default=[], metavar="COLUMN", help=help)


def add_drop(add: AddFlag) -> None:
    add_columns(add, "--drop", "columns that are not inputs of the model")


def add_keep(add: AddFlag) -> None:
    add_columns(add, "--keep", "columns to copy to the output, such as an ID")


def add_table_flags(parser: argparse.ArgumentParser) -> None:
    """The flags that say what a data file leaves open."""
    add = parser.add_argument_group("reading files (only needed where an error asks)").add_argument
    add("--key", metavar="NAME", help="the array or sheet to read from a file that holds several")
    add("--decimal", choices=".,", metavar="MARK", help="the decimal mark, '.' or ','")
    add("--header", action=YES_OR_NO, help="whether the first row has the names of the columns")
    add("--encoding", metavar="NAME", help="that of a text file, such as cp1252 (default: UTF-8)")


def table_options(args: argparse.Namespace) -> dict[str, Any]:
    """The values of the flags of `add_table_flags`."""
    return {name: getattr(args, name) for name in ("key", "decimal", "header", "encoding")}


def name_and_file(word: str, default_name: str = "") -> tuple[str, str]:
    """Split `NAME=FILE`. The name of a file that exists is never split."""
    name, equals, file = word.partition("=")
    return (name, file) if equals and not Path(word).exists() else (default_name, word)
