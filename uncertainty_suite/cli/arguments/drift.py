"""The flags of `uncertainty-suite drift report`, `compare` and `series`."""

import argparse
from pathlib import Path

from uncertainty_suite.cli.arguments import shared

_STATUS = "Exit status: 0 no drift, 1 drift, 2 bad input."
_CATEGORICAL = "columns whose numbers stand for categories"


def add_command(commands: shared.Commands) -> None:
    parser = commands.add_parser(
        "drift",
        help="test whether data have changed",
        description="Drift is a change in the data that reach a model.",
        epilog=_STATUS,
    )
    kinds = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for add_kind in (_add_report, _add_compare, _add_series):
        each = add_kind(kinds)
        shared.add_columns(each.add_argument, "--ignore", "columns to leave out")
        each.add_argument("--json", action="store_true", help="print the result as JSON")
        shared.add_table_flags(each)


def _add_report(kinds: shared.Commands) -> argparse.ArgumentParser:
    parser = kinds.add_parser(
        "report",
        help="write a page on drift and the model's performance, period by period",
        description="Compare each period of NEW with REFERENCE, and write an HTML page on the "
        "columns that have drifted. Given a model or its answers, the page also says whether the "
        "model has got worse, even where NEW has no labels.",
        epilog=_STATUS,
    )
    parser.set_defaults(run=("drift_report", "run"))
    add = parser.add_argument
    _add_pair(add)
    add(
        "-o",
        "--output",
        type=Path,
        default="drift-report.html",
        metavar="FILE",
        help="the page to write (default: %(default)s)",
    )
    add(
        "--by",
        metavar="PERIOD",
        help="what makes a period: hour, day, week, month, quarter or year; a column; or a number "
        "of rows (default: all of NEW is one period)",
    )
    add("--time", metavar="COLUMN", help="the column of dates, if there are several")
    add("--last", type=int, metavar="N", help="exit with 1 only for drift in the last N periods")
    shared.add_columns(add, "--categorical", _CATEGORICAL)
    shared.add_columns(add, "--numeric", "columns to test although they look like IDs or times")
    _add_answers(parser.add_argument_group("the model, or its answers").add_argument)
    _add_criteria(parser.add_argument_group("what counts as a change").add_argument)
    return parser


def _add_answers(add: shared.AddFlag) -> None:
    columns = {"nargs": "+", "action": "extend", "metavar": "COLUMN"}
    add("--label", metavar="COLUMN", help="the column of true classes or targets")
    add("--probability", **columns, help="the column of class 1's probability, or one a class")
    add("--prediction", metavar="COLUMN", help="the column of predicted classes or values")
    add("--model", metavar="FILE", help="a model to run on the rows, in place of those columns")
    add("--guard", metavar="FILE", help="with --model: that model's guard, from 'guard fit'")
    add("--inputs", **columns, help="the columns that the model takes")
    shared.add_model_flags(add)


def _add_criteria(add: shared.AddFlag) -> None:
    add(
        "--psi",
        type=float,
        default=0.1,
        metavar="INDEX",
        help="the least population stability index that counts as drift (default: %(default)s)",
    )
    _add_alpha(add, "any false alarm, over all columns and periods")
    add(
        "--tolerance",
        type=float,
        metavar="LOSS",
        help="the least loss that counts as worse: of accuracy (default: 0.02), or as a share of "
        "a regressor's error (default: 0.1)",
    )
    add(
        "--dependent",
        action=shared.YES_OR_NO,
        help="whether rows depend on their neighbours, as in a time series (default: tested)",
    )


def _add_compare(kinds: shared.Commands) -> argparse.ArgumentParser:
    parser = kinds.add_parser(
        "compare",
        help="test one batch of new data against a reference",
        description="Test whether the rows of NEW are drawn like those of REFERENCE.",
        epilog=_STATUS,
    )
    parser.set_defaults(run=("drift", "compare"))
    add = parser.add_argument
    _add_pair(add)
    add(
        "--test",
        type=str.lower,
        choices=("ks", "mmd"),
        default="ks",
        help="ks (Kolmogorov-Smirnov, the default) tests each feature and names those that moved; "
        "mmd (maximum mean discrepancy) tests them together",
    )
    _add_alpha(add, "a false alarm")
    add(
        "--correction",
        metavar="NAME",
        help="for ks: how to allow for testing many features, bonferroni (default) or fdr",
    )
    add(
        "--permutations",
        type=int,
        metavar="N",
        help="for mmd: how many shuffles give the p-value (default: 1000)",
    )
    add("--seed", type=int, default=0, metavar="N", help="for all that is random (default: 0)")
    shared.add_columns(add, "--categorical", _CATEGORICAL)
    shared.add_columns(add, "--column", "use only these columns")

    features = parser.add_argument_group("features to compare in place of the columns or pixels")
    add, one_of = features.add_argument, features.add_mutually_exclusive_group().add_argument
    one_of("--model", metavar="FILE", help="a .keras file: compare what enters its last layer")
    one_of("--encoder", action="store_true", help="compare the features of an untrained network")
    add("--layer", metavar="NAME", help="with --model: compare this layer's output instead")
    shared.add_model_flags(add, logits=False)
    add("--pca", type=int, metavar="N", help="reduce to N principal components first")
    return parser


def _add_series(kinds: shared.Commands) -> argparse.ArgumentParser:
    parser = kinds.add_parser(
        "series",
        help="find the changes in a time series",
        description="List the times at which a series changes its level, slope, spread or cycle.",
        epilog=_STATUS,
    )
    parser.set_defaults(run=("drift", "series"))
    add = parser.add_argument
    add("file", metavar="FILE", help=f"one row for each time: {shared.DATA_FILE}")
    add("--time", metavar="COLUMN", help="the column to sort by (default: the first of dates)")
    add("--last", type=int, metavar="ROWS", help="exit with 1 only for a change in the last ROWS")
    add("--plot", metavar="FILE", help="draw the result as PDF, PNG or SVG")
    shared.add_columns(add, "--column", "use only these columns")

    add = parser.add_argument_group("the search").add_argument
    for flag, help in {
        "--window": "the time scale: gradual changes lie at least half a window apart (default: a "
        "tenth of the series, from 10 to 100)",
        "--step": "the fewest rows from which a spread or a correlation is measured (default: a "
        "tenth of the window)",
        "--rolling-window": "a row's score is the highest among so many neighbours (default: a "
        "tenth of the window)",
    }.items():
        add(flag, type=int, metavar="ROWS", help=help)
    add(
        "--threshold-index",
        type=float,
        metavar="K",
        help="a change must score K interquartile ranges above the upper quartile (default: 1.5)",
    )
    return parser


def _add_pair(add: shared.AddFlag) -> None:
    add("reference", metavar="REFERENCE", help=f"rows from when all was well: {shared.DATA_FILE}")
    add("new", metavar="NEW", help="the rows to test, of the same kind")


def _add_alpha(add: shared.AddFlag, event: str) -> None:
    help = f"the chance of {event} (default: %(default)s)"
    add("--alpha", type=float, default=0.05, metavar="RATE", help=help)
