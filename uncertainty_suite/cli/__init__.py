"""The `uncertainty-suite` command.

Each command is a module, which is imported only when it runs, so that `--help` answers at once.
"""

import importlib
import sys
import traceback
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from uncertainty_suite.cli.arguments import inputs_of, outputs_of, parse
from uncertainty_suite.cli.quiet import quiet_back_end
from uncertainty_suite.core.files import check_writable, protecting
from uncertainty_suite.data.notes import FileNote

BAD_INPUT = 2
CRASHED = 3
INTERRUPTED = 130


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command, by default that of `sys.argv`, and return its exit status."""
    args = parse(argv)
    module, function = args.run
    try:
        with quiet_back_end(), protecting(inputs_of(args)), _notes_as_lines():
            for output in outputs_of(args):
                check_writable(output)
            return getattr(importlib.import_module(f"{__name__}.{module}"), function)(args)
    except (ValueError, TypeError, OSError) as error:
        return _refuse(str(error))
    except KeyboardInterrupt:
        return INTERRUPTED
    except Exception as error:  # Python's own status would be 1, which `drift` gives for drift
        errors = sys.modules.get("uncertainty_suite.models.ensemble")  # it imports Keras
        if errors and isinstance(error, errors.EnsembleError):
            return _refuse(error.summary)
        traceback.print_exc()
        return CRASHED


@contextmanager
def _notes_as_lines() -> Iterator[None]:
    """Print each `FileNote` as one line, without the source line that Python would add."""

    def show(message: Any, category: type, *where: Any) -> None:
        if issubclass(category, FileNote):
            print(f"uncertainty-suite: note: {message}", file=sys.stderr)
        else:
            usual(message, category, *where)

    usual: Any = warnings.showwarning
    with warnings.catch_warnings():
        warnings.simplefilter("default", FileNote)
        warnings.showwarning = show  # type: ignore[assignment]
        yield


def _refuse(message: str) -> int:
    print(f"uncertainty-suite: error: {message}", file=sys.stderr)
    return BAD_INPUT
