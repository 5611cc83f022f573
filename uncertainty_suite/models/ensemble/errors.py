"""What is raised when some members fail."""

from collections.abc import Mapping
from typing import Any

_LISTED = 8


class EnsembleError(RuntimeError):
    """Some members failed, or cannot be read. What the others did has been kept.

    Attributes:
        failed: The ids of those members, in order.
        tracebacks: For each of them, the traceback or the reason, as text.
        results: For each member that finished, its report or result.
    """

    def __init__(
        self,
        message: str,
        tracebacks: Mapping[int, str] | None = None,
        results: Mapping[int, Any] | None = None,
    ) -> None:
        super().__init__(message)
        self.tracebacks = dict(sorted((tracebacks or {}).items()))
        self.failed = list(self.tracebacks)
        self.results = dict(sorted((results or {}).items()))

    @property
    def summary(self) -> str:
        """The message on one line, without the traceback that may follow it."""
        first, *rest = (line.strip() for line in str(self).partition("\n\n")[0].split("\n"))
        return " ".join([first, *(line.removesuffix(".") + "." for line in rest)])


def itemize(reasons: Mapping[int, str]) -> str:
    """A line for each of the first few members."""
    lines = [f"  member {id_}: {reasons[id_]}" for id_ in sorted(reasons)[:_LISTED]]
    if len(reasons) > _LISTED:
        lines.append(f"  and {len(reasons) - _LISTED} more")
    return "\n".join(lines)
