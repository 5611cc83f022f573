"""The flags of `uncertainty-suite guard fit`, `predict` and `export`."""

import argparse
from pathlib import Path

from uncertainty_suite.cli.arguments import shared

_ROWS = "a table, or an .npz or .h5 file with an array named x"


def add_command(commands: shared.Commands) -> None:
    parser = commands.add_parser(
        "guard",
        help="say for each input whether to trust the model's prediction",
        description="A guard rejects inputs that are invalid, unfamiliar to the model, or too "
        "uncertain. Fit it once; then predict with it, or export it together with the model.",
    )
    kinds = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for add_kind in (_add_fit, _add_predict, _add_export):
        add_kind(kinds)


def _add_fit(kinds: shared.Commands) -> None:
    parser = kinds.add_parser(
        "fit",
        help="make a guard from labelled rows, and save it",
        description="Calibrate a guard on labelled rows that the model was not trained on, and "
        "save it. The data go to the model as they are, so scale them as you did for training.",
        epilog="Exit status: 0 done, 1 a promise is broken on --test, 2 bad input.",
    )
    parser.set_defaults(run=("guard", "fit"))
    add = parser.add_argument
    shared.add_model(add)
    add("data", type=Path, metavar="DATA", help=f"the rows to calibrate on: {_ROWS}")
    add(
        "-o",
        "--output",
        type=Path,
        default="guard.h5",
        metavar="FILE",
        help="where to save the guard (default: %(default)s)",
    )
    add("--labels", default="y", metavar="NAME", help="the labels' column or array (default: y)")
    shared.add_drop(add)
    add(
        "--train",
        type=Path,
        metavar="DATA",
        help="training rows, from which the monitor learns what is familiar (default: a third of "
        "the rows to calibrate on)",
    )
    add("--test", type=Path, metavar="DATA", help="further rows, on which to measure the promises")
    add("--report", type=Path, metavar="FILE", help="with --test: write the measurements as HTML")
    _add_promises(parser.add_argument_group("promises").add_argument)

    add = parser.add_argument_group("the model and its scores").add_argument
    add("--monitor", metavar="NAME", help="what finds unfamiliar inputs, or none (default: auto)")
    add(
        "--quantifier",
        metavar="NAME",
        help="what scores the uncertainty (default: 1 less the top probability, or a regressor's "
        "standard deviation)",
    )
    add("--ignore-class", type=int, metavar="LABEL", help="the label of pixels or tokens to skip")
    shared.add_multi_label(add)
    shared.add_model_flags(add)
    shared.add_batch_size(add)
    shared.add_table_flags(parser)


def _add_promises(add: shared.AddFlag) -> None:
    for flag, help in {
        "--alpha": "sets of classes, or intervals, that may miss the truth (default: 0.1)",
        "--false-alarm-rate": "normal inputs that may be called unfamiliar (default: 0.05)",
        "--max-error": "accepted predictions that may be wrong (default: no limit)",
    }.items():
        add(flag, type=float, metavar="RATE", help=f"the share of {help}")
    add(
        "--tolerance",
        type=float,
        metavar="ERROR",
        help="for a regressor with --max-error: the largest error that counts as right",
    )


def _add_predict(kinds: shared.Commands) -> None:
    parser = kinds.add_parser(
        "predict",
        help="write a prediction for each row, and whether to accept it",
        description="Write a line for each row of DATA: the prediction, its probabilities or "
        "interval, its uncertainty, whether it is accepted, and the reason if it is not.",
    )
    parser.set_defaults(run=("guard", "predict"))
    _add_model_and_guard(parser)
    add = parser.add_argument
    add("data", type=Path, metavar="DATA", help=f"the inputs: an .npy file, {_ROWS}")
    add(
        "-o",
        "--output",
        type=Path,
        metavar="FILE",
        help="a .csv, .tsv or .npz file (default: print CSV)",
    )
    shared.add_drop(add)
    shared.add_keep(add)
    shared.add_batch_size(add)
    shared.add_table_flags(parser)


def _add_export(kinds: shared.Commands) -> None:
    parser = kinds.add_parser(
        "export",
        help="write the model and its guard for ONNX Runtime, LiteRT or TensorFlow Serving",
        description="Write the model and its guard as one file, which runs without this package. "
        "The file is run once, and is refused if it does not agree with Keras.",
    )
    parser.set_defaults(run=("guard", "export"))
    _add_model_and_guard(parser)
    add = parser.add_argument
    add(
        "-o",
        "--output",
        type=Path,
        required=True,
        metavar="PATH",
        help="an .onnx file, a .tflite file, or the folder of a SavedModel",
    )
    add("--format", metavar="NAME", help="tf_saved_model, onnx or litert (default: by the suffix)")
    add("--no-verify", dest="verify", action="store_false", help="do not run the new file")


def _add_model_and_guard(parser: argparse.ArgumentParser) -> None:
    shared.add_model(parser.add_argument)
    parser.add_argument("guard", type=Path, metavar="GUARD", help="the file that 'guard fit' wrote")
