"""The progress bar of long calls."""

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

Verbosity = int | str
Advance = Callable[[int], None]
"""Moves a progress bar by so many steps."""

_QUIET_SECONDS = 2.0


@contextmanager
def progress(description: str, total: int | None, verbose: Verbosity = "auto") -> Iterator[Advance]:
    """Yield `advance(count)`, which moves a bar on standard error.

    With `verbose="auto"` the bar appears once the job has run for two seconds and has work left.
    0 never shows it, and 1 shows it at once.
    """
    if verbose not in ("auto", 0, 1, 2):
        raise ValueError(f"verbose must be 'auto', 0, 1 or 2, got {verbose!r}.")
    due = time.monotonic() + _QUIET_SECONDS
    done = 0
    with ExitStack() as stack:
        show = _open_bar(stack, description, total) if verbose in (1, 2) else None

        def advance(count: int) -> None:
            nonlocal done, show
            done += count
            if show is None and verbose == "auto" and done != total and time.monotonic() > due:
                show = _open_bar(stack, description, total)
            if show is not None:
                show(done)

        yield advance


def _open_bar(stack: ExitStack, description: str, total: int | None) -> Callable[[int], None]:
    from rich import progress as bars
    from rich.console import Console

    console = Console(stderr=True)
    if console.is_jupyter:  # rich would draw nothing without ipywidgets, but text needs none
        console = Console(stderr=True, force_jupyter=False, force_terminal=True)
    bar = bars.Progress(
        bars.TextColumn("{task.description}", markup=False),
        bars.BarColumn(),
        bars.MofNCompleteColumn(),
        bars.TimeRemainingColumn(),
        console=console,
        redirect_stdout=False,
        redirect_stderr=False,
    )
    task = stack.enter_context(bar).add_task(description, total=total)
    return lambda done: bar.update(task, completed=done)
