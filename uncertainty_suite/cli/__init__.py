"""The `uncertainty-suite` command.

Each command is a module, which is imported only when it runs, so that `--help` answers at once.
"""

import importlib
import sys
import traceback
from collections.abc import Sequence

from uncertainty_suite.cli.arguments import parse

BAD_INPUT = 2
CRASHED = 3
INTERRUPTED = 130


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command and return its exit status."""
    args = parse(argv)
    module, function = args.run
    try:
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


def _refuse(message: str) -> int:
    print(f"uncertainty-suite: error: {message}", file=sys.stderr)
    return BAD_INPUT
