"""The commands' flags, and the values that several of them take: a model's file, and `NAME=FILE`.

The flags of `benchmark` include all of Monitizer's.
"""

import argparse
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from uncertainty_suite import __version__
from uncertainty_suite.core.files import PathLike

_STATUS = "Exit status: 0 no drift, 1 drift, 2 bad input."
_OUTPUTS = ("output", "plot", "log", "report")
_INPUTS = (
    *("model", "neural_network", "ensemble", "guard"),
    *("data", "dataset", "ood", "file", "reference", "new", "train", "test"),
    *("monitor_by_user", "monitor_config", "optimization_objective"),
)


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    """Read a command line. Its `run` names the module and the function that carry it out."""
    parser = argparse.ArgumentParser(
        prog="uncertainty-suite", description="Know when not to trust a Keras model."
    )
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for add_command in (_add_demo, _add_quantify, _add_guard, _add_benchmark, _add_drift):
        add_command(commands)
    return parser.parse_args(argv)


def outputs_of(args: argparse.Namespace) -> list[str]:
    """The files that a command line names for writing."""
    outputs = [str(value) for name in _OUTPUTS if (value := getattr(args, name, None))]
    if len({Path(each).resolve() for each in outputs}) < len(outputs):
        raise ValueError(f"Expected a file for each output, got {outputs}. Choose another name.")
    return outputs


def inputs_of(args: argparse.Namespace) -> list[Path]:
    """The files and folders that a command line names for reading."""
    values = (getattr(args, name, None) for name in _INPUTS)
    words = [
        str(x) for value in values if value for x in (value if isinstance(value, list) else [value])
    ]
    files = (re.sub(r"(?<=\.py):\w*$", "", name_and_file(word)[1]) for word in words)
    return [path for file in files if (path := Path(file).expanduser()).exists()]


def add_table_flags(add: Any) -> None:
    """The flags that say what a data file leaves open. `read_file` heeds them."""
    add("--key", help="the array or sheet to read from a file that holds several")
    add("--decimal", choices=".,", metavar="MARK", help="'.' or ',', where a table is ambiguous")
    add("--header", action=argparse.BooleanOptionalAction, help="whether the first row has names")
    add("--encoding", metavar="NAME", help="of a text file, such as cp1252 (default: UTF-8)")


def read_file(path: PathLike, args: argparse.Namespace, **options: Any) -> Any:
    """An array or a table, read as the command line says."""
    from uncertainty_suite.data.files import read_data

    return read_data(path, **table_options(args) | options)


def table_options(args: argparse.Namespace) -> dict[str, Any]:
    """The values of the flags of `add_table_flags`."""
    return {name: getattr(args, name) for name in ("key", "decimal", "header", "encoding")}


def _add_demo(commands: Any) -> None:
    parser = commands.add_parser(
        "demo",
        help="train on small digits, and show that the doubtful predictions are the wrong ones",
    )
    parser.add_argument(
        "-o", "--output", type=Path, default="demo-output", help="a folder (default: %(default)s)"
    )
    parser.set_defaults(run=("demo", "run"))


def _add_quantify(commands: Any) -> None:
    parser = commands.add_parser(
        "quantify",
        help="predict, and score each prediction",
        description="Write a prediction and a score for each row of DATA. "
        "The data go to the model as they are, so scale them as you did for training.",
    )
    add = parser.add_argument
    add("model", type=Path, metavar="MODEL", help="a .keras file, or an ensemble's folder")
    add(
        "data",
        nargs="+",
        metavar="DATA",
        help="a table, .npy, .npz or .h5; or NAME=FILE for each input",
    )
    add("-q", "--quantifier", nargs="+", action="extend", metavar="NAME", help="default: var_ratio")
    add("-o", "--output", type=Path, help=".csv, .tsv or .npz (default: CSV on standard output)")
    add("-n", "--num-samples", type=int, default=64, metavar="N", help="default: %(default)s")
    add("--batch-size", type=int, metavar="N")
    add("--seed", type=int, help="makes the samples repeatable")
    add("--drop", nargs="+", default=[], metavar="COLUMN", help="columns that are not inputs")
    add("--columns", nargs="+", metavar="COLUMN", help="columns to take, in the model's order")
    _add_keep(add)
    add_table_flags(add)
    flag = {"action": argparse.BooleanOptionalAction, "default": None}
    add("--as-confidence", **flag, help="make all scores confidences, or all uncertainties")
    add("--multi-label", **flag, help="whether each unit is a two-class problem")
    _add_model_flags(add)
    parser.set_defaults(run=("quantify", "run"))


def _add_guard(commands: Any) -> None:
    parser = commands.add_parser("guard", help="say for each input whether to trust the model")
    kinds = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    status = "Exit status: 0 done, 1 a promise is broken on --test, 2 bad input."
    fit = kinds.add_parser("fit", help="fit and calibrate a guard", epilog=status)
    predict = kinds.add_parser("predict", help="write a verdict for each row")
    export = kinds.add_parser("export", help="write one file for another runtime")
    for name, each in {"fit": fit, "predict": predict, "export": export}.items():
        each.set_defaults(run=("guard", name))
        add = each.add_argument
        add("model", type=Path, metavar="MODEL", help="a .keras file, or an ensemble's folder")
        if each is not fit:
            add("guard", type=Path, metavar="GUARD", help="what guard fit wrote")
        if each is not export:
            rows = "labelled rows that the model was not trained on" if each is fit else "inputs"
            add("data", type=Path, metavar="DATA", help=f"{rows}: a table, or x in an archive")
            add("--drop", nargs="+", default=[], metavar="COLUMN", help="these are not inputs")
            add_table_flags(add)
            add("--batch-size", type=int, metavar="N")

    add = fit.add_argument
    add("-o", "--output", type=Path, default="guard.h5", help="default: %(default)s")
    add("--labels", default="y", metavar="NAME", help="their column or array (default: y)")
    add("--train", type=Path, metavar="DATA", help="training rows, for the monitor")
    add("--test", type=Path, metavar="DATA", help="rows on which to measure the promises")
    add("--report", type=Path, metavar="FILE", help="with --test: write an HTML page")
    add("--alpha", type=float, help="the share of sets or intervals that may miss (default: 0.1)")
    add("--false-alarm-rate", type=float, metavar="RATE", help="default: 0.05")
    add("--max-error", type=float, metavar="RATE", help="among the accepted predictions")
    add("--tolerance", type=float, help="for regression, the largest error that counts as right")
    add("--monitor", metavar="NAME", help="default: auto")
    add("--quantifier", metavar="NAME", help="what gives the uncertainty")
    add("--ignore-class", type=int, metavar="LABEL", help="that of void pixels or tokens")
    add("--multi-label", action=argparse.BooleanOptionalAction, help="each unit is a label")
    _add_model_flags(add)

    predict.add_argument("-o", "--output", type=Path, help="a table or .npz (default: print CSV)")
    _add_keep(predict.add_argument)
    add = export.add_argument
    add("-o", "--output", type=Path, required=True, help=".onnx, .tflite or a SavedModel's folder")
    add("--format", help="tf_saved_model, onnx or litert, to overrule the suffix")
    add("--no-verify", dest="verify", action="store_false", help="do not run the new file")


def _add_keep(add: Any) -> None:
    add("--keep", nargs="+", default=[], metavar="COLUMN", help="columns to copy to the output")


def _add_model_flags(add: Any, logits: bool = True) -> None:
    if logits:
        either = argparse.BooleanOptionalAction
        add("--from-logits", action=either, help="whether the model's outputs are logits")
    add("--handles-nan", action="store_true", help="trust the model with missing values")


def _add_benchmark(commands: Any) -> None:
    parser = commands.add_parser(
        "benchmark",
        help="compare OOD monitors on a model, and recommend one",
        description="Fit OOD monitors to a model, set them on validation data, compare them on "
        "test data, and write a report, tables and the recommended monitor.",
        epilog="Example: uncertainty-suite benchmark -nn model.keras -d data.npz",
    )
    parser.set_defaults(run=("benchmark", "run"))

    add = parser.add_argument_group("model and data").add_argument
    add("-nn", "--neural-network", metavar="FILE", help="the model, a .keras file")
    add(
        "-d",
        "--dataset",
        metavar="DATA",
        help="an .npz or .h5 file, a folder of IDX files or images, FILE.py:Class, or a name: "
        "digits, mnist, fashion-mnist, cifar10, cifar100",
    )
    add("--data-folder", metavar="DIR", default="data", help="holds named sets (default: data)")
    add("--setup", metavar="NAME", nargs="+", help="download these sets, or ALL, into that folder")
    add("--ood", metavar="[NAME=]DATA", nargs="+", action="extend", help="further OOD classes")
    add("--held-out", metavar="LABEL", nargs="+", help="classes that the model was not trained on")
    add(
        "--pixel-range",
        metavar=("BLACK", "WHITE"),
        nargs=2,
        type=numbers,
        help="the pixel values that the model was trained on, such as 0 1 or 0 255",
    )
    add("--image-shape", metavar="N", nargs="+", type=int, help="height, width and channels")
    add("--tabular", action="store_true", default=None, help="the inputs are not images")
    add("--max-rows", metavar="N", type=int, help="use at most this many rows of each split")
    _add_model_flags(add)

    add = parser.add_argument_group("monitors (default: all)").add_argument
    add("-m", "--monitor-template", metavar="NAME", nargs="+", help="built-in monitors, or all")
    add("-mu", "--monitor-by-user", metavar="FILE", help="a Python file with a Monitor subclass")
    add("-mu-name", "--monitor-by-user-name", metavar="CLASS", default="Monitor", help="its name")
    add("-mc", "--monitor-config", metavar="FILE", help="a monitor INI; -m and -mu come first")
    add("-p", "--parameters", metavar="JSON", help="""values to hold fixed: '{"k": 10}'""")
    add("-q", "--quantifiers", metavar="NAME", nargs="+", help="add these under MC dropout")
    add("--ensemble", metavar="DIR", help="take -q from this ensemble instead")

    add = parser.add_argument_group("tuning").add_argument
    add("-op", "--optimize", action="store_true", help="search the monitors' parameters")
    add("-oo", "--optimization-objective", metavar="FILE", help="an optimisation INI; implies -op")
    add("--false-alarm-rate", metavar="RATE", type=float, default=0.05, help="(default: 0.05)")
    add("-s", "--seed", type=int, default=42, help="(default: 42)")

    add = parser.add_argument_group("results").add_argument
    add("-e", "--evaluate", action="store_true", help="always on: results come from test data")
    add(
        "-ec",
        "--evaluation-criteria",
        nargs="+",
        type=str.lower,
        default=["full"],
        choices=["full", "auroc", "short", "test"],
        help="auroc writes no rates; short and test keep three classes; full (the default) wins",
    )
    add("-ed", "--evaluation-datasets", metavar="TEXT", nargs="+", help="parts of class names")
    add("-c", "--confidence-intervals", action="store_true", help="add them to the tables")
    add("-l", "--output-latex", action="store_true", help="write LaTeX beside each table")
    add("-o", "--output", metavar="PREFIX", default="results", help="(default: results)")
    add("--log", metavar="FILE", nargs="?", const="", help="write a debug log")


def numbers(text: str) -> list[float]:
    """One number, or one for each channel with commas between."""
    return [float(number) for number in text.split(",")]


def _add_drift(commands: Any) -> None:
    parser = commands.add_parser("drift", help="test data for drift", epilog=_STATUS)
    kinds = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)

    series = kinds.add_parser("series", help="find the changes in a time series", epilog=_STATUS)
    series.add_argument("file", help="a table, .npy, .npz or .h5, with one row for each time")
    series.add_argument("--time", help="the column to sort by (default: the first one of dates)")
    series.add_argument("--window", type=int, help="default: a tenth of the series, 10 to 100")
    series.add_argument("--step", type=int, help="default: a tenth of the window")
    series.add_argument("--rolling-window", type=int, help="default: a tenth of the window")
    series.add_argument("--threshold-index", type=float, help="default: 1.5")
    series.add_argument(
        "--last",
        type=int,
        metavar="ROWS",
        help="exit with 1 only for a change in the last ROWS rows",
    )
    series.add_argument("--plot", metavar="FILE", help="draw the result as PDF, PNG or SVG")
    series.set_defaults(run=("drift", "series"))

    compare = kinds.add_parser("compare", help="test new data against a reference", epilog=_STATUS)
    compare.add_argument("reference", help="a table, .npy, .npz or .h5")
    compare.add_argument("new", help="the same kind of rows")
    compare.add_argument(
        "--test",
        type=str.lower,
        choices=("ks", "mmd"),
        default="ks",
        help="ks (default) tests each feature and names those that moved; mmd tests them jointly",
    )
    compare.add_argument("--alpha", type=float, default=0.05, help="chance of a false alarm (0.05)")
    compare.add_argument("--correction", help="for ks: bonferroni (default) or fdr")
    compare.add_argument("--permutations", type=int, help="for mmd (default: 1000)")
    compare.add_argument(
        "--categorical",
        nargs="+",
        action="extend",
        default=[],
        metavar="NAME",
        help="columns whose numbers stand for categories",
    )
    source = compare.add_mutually_exclusive_group()
    source.add_argument("--model", help="a .keras file: compare what enters its last layer")
    source.add_argument(
        "--encoder", action="store_true", help="compare an untrained encoder's features"
    )
    compare.add_argument("--layer", help="with --model: compare this layer's output instead")
    _add_model_flags(compare.add_argument, logits=False)
    compare.add_argument("--pca", type=int, metavar="N", help="reduce to N components first")
    compare.add_argument("--seed", type=int, default=0, help="default: 0")
    compare.set_defaults(run=("drift", "compare"))

    report = kinds.add_parser(
        "report", help="write a page on drift and performance over time", epilog=_STATUS
    )
    _add_report_flags(report.add_argument)
    report.set_defaults(run=("drift_report", "run"))

    for each in (series, compare, report):
        names: dict[str, Any] = {"nargs": "+", "action": "extend", "default": [], "metavar": "NAME"}
        if each is not report:
            each.add_argument("--column", help="use only these columns", **names)
        each.add_argument("--ignore", help="leave these columns out", **names)
        add_table_flags(each.add_argument)
        each.add_argument("--json", action="store_true", help="print the result as JSON")


def _add_report_flags(add: Any) -> None:
    names: dict[str, Any] = {"nargs": "+", "action": "extend", "metavar": "NAME"}
    add("reference", help="CSV, TSV, Parquet, .npy, .npz or .h5")
    add("new", help="the same kind of rows")
    add("-o", "--output", type=Path, default="drift-report.html", help="(default: %(default)s)")
    add("--by", help="a column; hour, day, week, month, quarter or year; or a number of rows")
    add("--time", metavar="NAME", help="the column of dates, if there are several")
    add("--label", metavar="NAME", help="the column of true classes or targets")
    add("--probability", help="the column of class 1's probability, or one for each class", **names)
    add("--prediction", metavar="NAME", help="the column of predicted classes or values")
    add("--model", metavar="FILE", help="a model to run on the rows")
    add("--guard", metavar="FILE", help="a saved guard of that model")
    add("--inputs", help="the columns that the model takes", **names)
    add("--categorical", default=[], help="columns whose numbers stand for categories", **names)
    add("--numeric", default=[], help="columns of numbers that look like IDs or times", **names)
    add("--psi", type=float, default=0.1, help="the least change that counts as drift (0.1)")
    add("--alpha", type=float, default=0.05, help="the chance of any false alarm (0.05)")
    add("--tolerance", type=float, help="the least loss of accuracy that counts as worse (0.02)")
    either = argparse.BooleanOptionalAction
    add("--dependent", action=either, help="whether rows depend on each other (default: tested)")
    add("--last", type=int, metavar="N", help="exit with 1 only for the last N periods")
    _add_model_flags(add)


class MissingCode(ValueError):
    """A saved model needs a class or function of its author's."""


def open_model(path: PathLike, compile: bool = True) -> Any:
    """`models.load_model`, with one line in place of Keras's dump of what it cannot build."""
    from uncertainty_suite.models import load_model

    try:
        return load_model(path, compile=compile)
    except TypeError as error:
        cause = str(error).rpartition("Exception encountered: ")[2].partition(". ")[0]
        raise MissingCode(
            f"{path} needs code that this command does not have ({cause[:200]}). "
            "Load it in Python, with us.models.load_model(path, custom_objects)."
        ) from error


def open_to_predict(path: PathLike) -> Any:
    """`open_model`, which can do without the code of a custom loss or metric."""
    try:
        return open_model(path)
    except MissingCode:
        return open_model(path, compile=False)


def name_and_file(word: str, default_name: str = "") -> tuple[str, str]:
    """Split `NAME=FILE`. The name of a file that exists is never split."""
    name, equals, file = word.partition("=")
    return (name, file) if equals and not Path(word).exists() else (default_name, word)
