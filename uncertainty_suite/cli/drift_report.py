"""`uncertainty-suite drift report`: what has changed, and whether the model is worse."""

import argparse
from typing import Any

import uncertainty_suite as us
from uncertainty_suite import drift
from uncertainty_suite.cli.arguments.shared import table_options
from uncertainty_suite.cli.drift import DRIFT, NO_DRIFT
from uncertainty_suite.cli.opening import open_to_predict
from uncertainty_suite.core.checks import check_count
from uncertainty_suite.data.chunks import read_chunks

_PASSED_ON = (
    "label",
    "probability",
    "prediction",
    "time",
    "inputs",
    "ignore",
    "categorical",
    "numeric",
)
_SETTINGS = ("psi", "alpha", "tolerance", "dependent", "from_logits", "handles_nan")


def run(args: argparse.Namespace) -> int:
    """Write the page, and print the verdict or the JSON."""
    if args.last is not None:
        check_count("--last", args.last)
    if args.guard and not args.model:
        raise ValueError("A guard's file holds no model. Pass the guard's model with --model.")
    options: dict[str, Any] = {name: getattr(args, name) for name in _PASSED_ON + _SETTINGS}
    model = args.model and open_to_predict(args.model)
    options |= {"guard": us.Guard.load(args.guard, model)} if args.guard else {"model": model}
    reference, new = (
        read_chunks(path, **table_options(args)) for path in (args.reference, args.new)
    )
    by = int(args.by) if args.by and args.by.isdecimal() else args.by
    found = drift.report(reference, new, by, **options)
    page = found.write_html(args.output)
    print(found.to_json() if args.json else f"{found}\nReport: {page}")
    return DRIFT if found.is_drift_in_last(args.last or len(found.table)) else NO_DRIFT
