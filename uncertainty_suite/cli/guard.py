"""`uncertainty-suite guard`: fit a guard, judge a file of inputs with it, or export it."""

import argparse
from pathlib import Path
from typing import Any

import pandas as pd

import uncertainty_suite as us
from uncertainty_suite.cli.opening import open_to_predict
from uncertainty_suite.cli.rows import (
    as_inputs,
    check_output,
    find_columns,
    read_file,
    read_rows,
    write_results,
)
from uncertainty_suite.data.arrays import ARCHIVES, archive
from uncertainty_suite.data.cells import as_numbers

BROKEN_PROMISE = 1

_SETTINGS = (
    *("alpha", "false_alarm_rate", "max_error", "tolerance", "monitor", "quantifier"),
    *("ignore_class", "multi_label", "from_logits", "handles_nan", "batch_size"),
)


def fit(args: argparse.Namespace) -> int:
    """Calibrate a guard, save it, and with `--test` measure its promises."""
    if args.report and not args.test:
        raise ValueError("--report needs rows that the guard has not seen. Pass them as --test.")
    given = {name: getattr(args, name) for name in _SETTINGS if getattr(args, name) is not None}
    if (args.monitor or "").casefold() == "none":
        given["monitor"] = None
    guard = us.Guard(model := open_to_predict(args.model), **given)
    held_out, train, test = (
        path and _labelled(path, model, args) for path in (args.data, args.train, args.test)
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
    """Write a verdict for each row of a file."""
    check_output(args.output)
    guard = us.Guard.load(args.guard, model := open_to_predict(args.model))
    x, kept = read_rows(args.data, args, _key(args.data, args), args.keep)
    if isinstance(x, pd.DataFrame):  # take the columns that the guard was fitted on, if known
        taken = find_columns(x, map(str, guard.columns_ or x))
        left_out = find_columns(x, [*args.drop, *([] if guard.columns_ else args.keep)])
        x = as_inputs(x[[column for column in taken if column not in left_out]], model)
    write_results(guard.predict(x, batch_size=args.batch_size).to_dict(), args.output, kept)
    return 0


def export(args: argparse.Namespace) -> int:
    """Write the model and its guard for another runtime."""
    guard = us.Guard.load(args.guard, open_to_predict(args.model))
    try:
        print(f"Wrote {us.deploy.export(guard, args.output, args.format, verify=args.verify)}.")
    except (RuntimeError, ImportError) as error:  # which say what the format or the machine lacks
        raise ValueError(str(error)) from error
    return 0


def _labelled(path: Path, model: Any, args: argparse.Namespace) -> tuple[Any, Any]:
    """The inputs and the labels in a file."""
    data = read_file(path, args, key=_key(path, args))
    if not isinstance(data, pd.DataFrame):
        with archive(path) as (names, _):
            if len(names) < 2:
                raise ValueError(
                    f"Expected inputs and labels in {path}, but it holds one array. Save both, as "
                    "with numpy.savez(file, x=x, y=y)."
                )
        return data, read_file(path, args, key=args.labels)
    labels = find_columns(data, [args.labels])
    x = data.drop(columns=[*labels, *find_columns(data, args.drop)])
    return as_inputs(x, model), as_numbers(data[labels])


def _key(path: Path, args: argparse.Namespace) -> str | None:
    """The array that `--key` names; else `x`, if the file has it."""
    if args.key or not (path.is_file() and path.suffix.lower() in ARCHIVES):
        return args.key
    with archive(path) as (names, _):
        return next((name for name in names if name.lower() == "x"), None)
