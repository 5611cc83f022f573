"""The `uncertainty-suite` command.

Each command is a module with `add_parser(commands)`, which sets `run(args) -> exit status` as a
default. The modules import the library inside `run`, so that `--help` answers at once.
"""

import argparse
import sys
import traceback
from collections.abc import Sequence

from uncertainty_suite import __version__
from uncertainty_suite.cli import benchmark, demo, drift, quantify

BAD_INPUT = 2
CRASHED = 3
INTERRUPTED = 130


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command and return its exit status."""
    parser = argparse.ArgumentParser(
        prog="uncertainty-suite", description="Know when not to trust a Keras model."
    )
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for command in (demo, quantify, benchmark, drift):
        command.add_parser(commands)
    args = parser.parse_args(argv)
    try:
        return args.run(args)
    except (ValueError, TypeError, OSError) as error:
        return _refuse(str(error))
    except KeyboardInterrupt:
        return INTERRUPTED
    except Exception as error:  # Python's own status would be 1, which `drift` gives for drift
        errors = sys.modules.get("uncertainty_suite.models.ensemble.errors")  # it imports Keras
        if errors and isinstance(error, errors.EnsembleError):
            return _refuse(error.summary)
        traceback.print_exc()
        return CRASHED


def _refuse(message: str) -> int:
    print(f"uncertainty-suite: error: {message}", file=sys.stderr)
    return BAD_INPUT
