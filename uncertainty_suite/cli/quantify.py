"""`uncertainty-suite quantify`: predictions and their scores for a file of inputs."""

import argparse
import math
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

import uncertainty_suite as us
from uncertainty_suite.cli.arguments import MissingCode, name_and_file, open_model
from uncertainty_suite.core.files import atomic_write
from uncertainty_suite.core.registry import lookup
from uncertainty_suite.data.cells import as_numbers
from uncertainty_suite.data.files import read_data
from uncertainty_suite.data.tables import write_table

_MOST_COLUMNS = 16_384  # what a spreadsheet can open
_SUFFIXES = (".csv", ".tsv", ".npz")


def run(args: argparse.Namespace) -> int:
    quantifiers = [us.quantifiers.get(name) for name in args.quantifier or ["var_ratio"]]
    names, paths = zip(*map(_name_and_path, args.data), strict=True)
    check_output(args.output, paths)
    arrays = [_read(path, name, args) for name, path in zip(names, paths, strict=True)]
    in_order = arrays[0] if len(arrays) == 1 else arrays
    try:
        model = open_model(args.model)
    except MissingCode:  # perhaps only a custom loss or metric, which predicting can do without
        model = open_model(args.model, compile=False)
    if not isinstance(model, us.models.Predictor):
        raise ValueError(
            f"{args.model} was made by deploy.to_keras and has its quantifiers built in. "
            "Pass the model that it was made from."
        )
    pairs = model.predict_quantified(
        dict(zip(names, arrays, strict=True)) if any(names) else in_order,
        quantifiers,
        num_samples=args.num_samples,
        batch_size=args.batch_size,
        as_confidence=args.as_confidence,
        seed=args.seed,
        from_logits=args.from_logits,
        multi_label=args.multi_label,
        handles_nan=args.handles_nan,
    )
    results: dict[str, Any] = {}
    for quantifier, (predictions, scores) in zip(quantifiers, pairs, strict=True):
        prefix = f"{quantifier.name}_" if len(quantifiers) > 1 else ""
        results.update(_named(f"{prefix}prediction", predictions))
        results.update(_named(quantifier.name, scores))
    write_results(results, args.output)
    return 0


def _name_and_path(word: str) -> tuple[str, Path]:
    name, file = name_and_file(word)
    return name, Path(file)


def check_output(output: Path | None, data: Sequence[Path]) -> None:
    """Refuse a file that `write_results` cannot write, or that holds the data."""
    if output is None:
        return
    if output.suffix.lower() not in _SUFFIXES:
        raise ValueError(f"Expected an output file that ends in one of {_SUFFIXES}, got {output}.")
    if output.exists() and any(path.exists() and output.samefile(path) for path in data):
        raise ValueError(f"The scores would overwrite the data in {output}. Choose another name.")


def _read(path: Path, name: str, args: argparse.Namespace) -> Any:
    shared = sum(_name_and_path(word)[1] == path for word in args.data) > 1
    data = read_data(path, args.key or (name if shared else None), args.decimal)
    if not isinstance(data, pd.DataFrame):
        if args.drop or args.columns:
            raise ValueError(f"--drop and --columns are for CSV files, but {path} is an array.")
        return data
    columns = {str(column): column for column in data.columns}
    dropped = [lookup(each, columns, "column") for each in args.drop]
    taken = [lookup(each, columns, "column") for each in args.columns or columns]
    return as_numbers(data[[column for column in taken if column not in dropped]])


def _named(name: str, result: Any) -> Iterator[tuple[str, Any]]:
    """The arrays of a result that has the structure of a model's outputs."""
    if isinstance(result, dict | list | tuple):
        for key, part in result.items() if isinstance(result, dict) else enumerate(result):
            yield from _named(f"{name}_{key}", part)
    else:
        yield name, result


def write_results(results: dict[str, Any], output: Path | None) -> None:
    """Write arrays by name to an archive, or as columns to a table or to standard output."""
    if output is not None and output.suffix.lower() == ".npz":
        with atomic_write(output) as partial, partial.open("wb") as file:
            np.savez(file, **results)
        return
    if (width := sum(math.prod(array.shape[1:]) for array in results.values())) > _MOST_COLUMNS:
        raise ValueError(
            f"A table can have {_MOST_COLUMNS} columns, but the results need {width}. "
            "Write them to an .npz file with -o."
        )
    columns = {}
    for name, array in results.items():
        for index in np.ndindex(array.shape[1:]):
            single = math.prod(array.shape[1:]) == 1
            columns[name if single else "_".join(map(str, (name, *index)))] = array[:, *index]
    # A spreadsheet takes an empty cell for 0, which would read as "certain".
    if output is None:
        pd.DataFrame(columns).to_csv(sys.stdout, index=False, na_rep="NaN")
    else:
        write_table(pd.DataFrame(columns), output, missing="NaN")
