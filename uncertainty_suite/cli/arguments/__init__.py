"""The flags of each command. Nothing here imports Keras or pandas, so `--help` answers at once."""

import argparse
import re
from collections.abc import Sequence
from pathlib import Path

from uncertainty_suite import __version__
from uncertainty_suite.cli.arguments import benchmark, drift, guard, quantify
from uncertainty_suite.cli.arguments.shared import Commands, name_and_file

# The flags, of any command, whose values are files to write, and those whose values are read.
_OUTPUTS = ("output", "plot", "log", "report")
_INPUTS = (
    *("model", "neural_network", "ensemble", "guard"),
    *("data", "dataset", "ood", "file", "reference", "new", "train", "test"),
    *("monitor_by_user", "monitor_config", "optimization_objective"),
)


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    """Read a command line. Its `run` names the module and the function that carry it out."""
    parser = argparse.ArgumentParser(
        prog="uncertainty-suite",
        description="Know when not to trust a Keras model.",
        epilog="Start with 'uncertainty-suite demo'. Each command has its own --help. "
        "The logs of Keras's back end are hidden; set TF_CPP_MIN_LOG_LEVEL=0 to see them.",
    )
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    _add_demo(commands)
    for module in (guard, quantify, benchmark, drift):
        module.add_command(commands)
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


def _add_demo(commands: Commands) -> None:
    parser = commands.add_parser(
        "demo",
        help="take a short tour, which needs no files and no download",
        description="Train a small network on handwritten digits, and show that its doubtful "
        "predictions are the wrong ones. Then compare monitors of unfamiliar inputs on it, and "
        "test two batches for drift.",
    )
    parser.add_argument(
        "-o",
        "--output",
        type=Path,
        default="demo-output",
        metavar="DIR",
        help="the folder for the picture and the report (default: %(default)s)",
    )
    parser.set_defaults(run=("demo", "run"))
