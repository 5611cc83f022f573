"""`uncertainty-suite quantify`: predictions and their scores for a file of inputs."""

import argparse
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd

import uncertainty_suite as us
from uncertainty_suite.cli.arguments.shared import name_and_file
from uncertainty_suite.cli.opening import open_to_predict
from uncertainty_suite.cli.rows import (
    as_inputs,
    check_output,
    find_columns,
    read_rows,
    write_results,
)


def run(args: argparse.Namespace) -> int:
    """Write each quantifier's prediction and score for each row."""
    quantifiers = [us.quantifiers.get(name) for name in args.quantifier or ["var_ratio"]]
    names, paths = zip(*map(_name_and_path, args.data), strict=True)
    check_output(args.output)
    model = open_to_predict(args.model)
    if not isinstance(model, us.models.Predictor):
        raise ValueError(
            f"{args.model} was made by deploy.to_keras and has its quantifiers built in. "
            "Pass the model that it was made from."
        )
    arrays, kept = zip(*map(partial(_read, args, model), paths, names), strict=True)
    in_order = arrays[0] if len(arrays) == 1 else list(arrays)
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
    write_results(results, args.output, kept[0])
    return 0


def _name_and_path(word: str) -> tuple[str, Path]:
    name, file = name_and_file(word)
    return name, Path(file)


def _read(args: argparse.Namespace, model: Any, path: Path, name: str) -> tuple[Any, Any]:
    """One input of the model, and the columns that `--keep` copies from the first file."""
    paths = [_name_and_path(word)[1] for word in args.data]
    key = args.key or (name if paths.count(path) > 1 else None)
    data, kept = read_rows(path, args, key, args.keep if path == paths[0] else [])
    if not isinstance(data, pd.DataFrame):
        if args.drop or args.columns:
            raise ValueError(f"--drop and --columns are for tables, but {path} is an array.")
        return data, kept
    left_out = find_columns(data, args.drop) + ([] if args.columns or kept is None else [*kept])
    taken = find_columns(data, args.columns) if args.columns else data.columns
    return as_inputs(data[[column for column in taken if column not in left_out]], model), kept


def _named(name: str, result: Any) -> Iterator[tuple[str, Any]]:
    """The arrays of a result that has the structure of a model's outputs."""
    if isinstance(result, dict | list | tuple):
        for key, part in result.items() if isinstance(result, dict) else enumerate(result):
            yield from _named(f"{name}_{key}", part)
    else:
        yield name, result
