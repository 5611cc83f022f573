"""`uncertainty-suite benchmark`: its flags, which include all of Monitizer's."""

import argparse
import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


def add_parser(commands: Any) -> None:
    """Register the command."""
    parser = commands.add_parser(
        "benchmark",
        help="compare OOD monitors on a model, and recommend one",
        description="Fit OOD monitors to a model, set them on validation data, compare them on "
        "test data, and write a report, tables and the recommended monitor.",
        epilog="Example: uncertainty-suite benchmark -nn model.keras -d data.npz",
    )
    parser.set_defaults(run=run)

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


def run(args: argparse.Namespace) -> int:
    """Run the command."""
    if not (args.setup and not args.neural_network) and not (args.neural_network and args.dataset):
        raise ValueError("Expected a model and its data: -nn MODEL.keras -d DATA.")
    from uncertainty_suite.cli import benchmark_job

    with _logging(args.log):
        if args.setup:
            benchmark_job.set_up(args.setup, args.data_folder)
        if args.neural_network:
            benchmark_job.run(args)
    return 0


@contextmanager
def _logging(file: str | None) -> Iterator[None]:
    if file is None:
        yield
        return
    log = logging.getLogger("uncertainty_suite")
    handler = logging.FileHandler(file or f"log_{int(time.time())}.log", encoding="utf-8")
    handler.setFormatter(logging.Formatter("%(asctime)s %(name)s: %(message)s"))
    level, propagate = log.level, log.propagate
    log.addHandler(handler)
    log.setLevel(logging.DEBUG)
    log.propagate = False
    try:
        yield
    except Exception:
        log.debug("Failed", exc_info=True)
        raise
    finally:
        log.removeHandler(handler)
        log.setLevel(level)
        log.propagate = propagate
        handler.close()
