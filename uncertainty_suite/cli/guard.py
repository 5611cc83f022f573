"""`uncertainty-suite guard`: fit a guard, judge a file of inputs with it, or export it."""

import argparse
from contextlib import suppress
from pathlib import Path
from typing import Any

import pandas as pd

import uncertainty_suite as us
from uncertainty_suite.cli.arguments import MissingCode, open_model
from uncertainty_suite.cli.quantify import check_output, write_results
from uncertainty_suite.core import trees
from uncertainty_suite.core.registry import lookup
from uncertainty_suite.data.cells import as_numbers
from uncertainty_suite.data.files import read_data
from uncertainty_suite.engine import Network
from uncertainty_suite.guard.running import keras_model_of

BROKEN_PROMISE = 1

_SETTINGS = (
    *("alpha", "false_alarm_rate", "max_error", "tolerance", "monitor", "quantifier"),
    *("ignore_class", "multi_label", "from_logits", "handles_nan", "batch_size"),
)


def fit(args: argparse.Namespace) -> int:
    if args.report and not args.test:
        raise ValueError("--report needs rows that the guard has not seen. Pass them as --test.")
    _refuse_overwriting([args.output, args.report], [args.model, args.data, args.train, args.test])
    given = {name: getattr(args, name) for name in _SETTINGS if getattr(args, name) is not None}
    guard = us.Guard(model := _open(args.model), **given)
    held_out, train, test = (
        path and _read(path, model, args, args.labels)
        for path in (args.data, args.train, args.test)
    )
    if train:
        guard.fit(*train)
    guard.calibrate(*held_out).save(args.output)
    print(f"Wrote {args.output}.")
    if not test:
        return 0
    print(found := guard.evaluate(*test))
    if args.report:
        print(f"Wrote {found.write_html(args.report)}.")
    return 0 if found.is_kept else BROKEN_PROMISE


def predict(args: argparse.Namespace) -> int:
    check_output(args.output, [args.data])
    guard = us.Guard.load(args.guard, model := _open(args.model))
    x, _ = _read(args.data, model, args, columns=guard.columns_)
    write_results(guard.predict(x, batch_size=args.batch_size).to_dict(), args.output)
    return 0


def export(args: argparse.Namespace) -> int:
    _refuse_overwriting([args.output], [args.model, args.guard])
    guard = us.Guard.load(args.guard, _open(args.model))
    try:
        print(f"Wrote {us.deploy.export(guard, args.output, args.format, verify=args.verify)}.")
    except (RuntimeError, ImportError) as error:  # which say what the format or the machine lacks
        raise ValueError(str(error)) from error
    return 0


def _open(path: Path) -> Any:
    try:
        return open_model(path)
    except MissingCode:  # perhaps only a custom loss or metric
        return open_model(path, compile=False)


def _read(
    path: Path, model: Any, args: argparse.Namespace, labels: str | None = None, columns: Any = None
) -> tuple[Any, Any]:
    """The inputs and the labels in a file. Given the `columns` of a fit, only those are read."""
    data = _inputs_in(path, args)
    if not isinstance(data, pd.DataFrame):
        return data, labels and read_data(path, labels)
    names = {str(column): column for column in data.columns}
    target = labels and lookup(labels, names, "column")
    left_out = [target, *(lookup(each, names, "column") for each in args.drop)]
    x = data[[lookup(str(each), names, "column") for each in columns or names]]
    x = x[[column for column in x if column not in left_out]]
    return _as_inputs(x, model), labels and as_numbers(data[[target]])


def _inputs_in(path: Path, args: argparse.Namespace) -> Any:
    """The array that `--key` names; else `x`; else all that the file holds."""
    with suppress(ValueError):
        return read_data(path, args.key or "x", args.decimal)
    return read_data(path, args.key, args.decimal)


def _as_inputs(table: pd.DataFrame, model: Any) -> Any:
    """Numbers, unless the model takes text."""
    inner = keras_model_of(model)
    row = [] if inner is None else trees.leaves(Network.of(inner).made_up_row())
    if all(x.dtype != object for x in row):
        return pd.DataFrame(as_numbers(table), columns=table.columns)
    return table.iloc[:, 0] if table.shape[1] == len(row) == row[0].ndim == 1 else table


def _refuse_overwriting(outputs: list[Path | None], read: list[Path | None]) -> None:
    for output in filter(None, outputs):
        if output.exists() and any(p.exists() and output.samefile(p) for p in filter(None, read)):
            raise ValueError(f"{output} is an input of this command. Choose another name.")
