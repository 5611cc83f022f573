"""The progress bar of long calls."""

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar

Verbosity = int | str
Advance = Callable[[int], None]
"""Moves a progress bar by so many steps."""

_QUIET_SECONDS = 2.0
_LABEL: ContextVar[str | None] = ContextVar("label", default=None)
_IS_HIDDEN = ContextVar("is_hidden", default=False)


@contextmanager
def bars_labelled(label: str) -> Iterator[None]:
    """Give this label to every bar that opens inside the block. An outer block's label wins.

    Shared code, such as the loop that computes features, does not know what it is run for. Its
    caller does, and says so here: "Fitting knn", or "Reading the reference".
    """
    token = _LABEL.set(_LABEL.get() or label)
    try:
        yield
    finally:
        _LABEL.reset(token)


@contextmanager
def bars_hidden_if(condition: bool) -> Iterator[None]:
    """Pass a user's `verbose=0` on to the bars of inner calls that take no such argument."""
    token = _IS_HIDDEN.set(_IS_HIDDEN.get() or condition)
    try:
        yield
    finally:
        _IS_HIDDEN.reset(token)


@contextmanager
def progress(description: str, total: int | None, verbose: Verbosity = "auto") -> Iterator[Advance]:
    """Yield `advance(count)`, which moves a bar on standard error.

    With `verbose="auto"` the bar appears once the job has run for two seconds and has work left.
    0 never shows it, and 1 shows it at once.
    """
    if verbose not in ("auto", 0, 1, 2):
        raise ValueError(f"verbose must be 'auto', 0, 1 or 2, got {verbose!r}.")
    description, verbose = _LABEL.get() or description, 0 if _IS_HIDDEN.get() else verbose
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
