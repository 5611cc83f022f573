"""Share NumPy's work between threads of our own.

After each product, BLAS's threads spin for a while, and take the cores from the network's next
batch. They also leave all but the products to one core. So BLAS runs on one thread, and rows are
dealt out to as many threads as it had.
"""

import contextvars
import functools
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from typing import Any, TypeVar

from threadpoolctl import ThreadpoolController

T = TypeVar("T")


class _Limit:
    """The limit holds for the whole process, so it lasts until its last user is done."""

    def __init__(self) -> None:
        self._lock, self._restore = threading.Lock(), ExitStack()
        self._users, self._threads = 0, 1

    @functools.cached_property
    def _blas(self) -> Any:
        return ThreadpoolController().select(user_api="blas")

    @contextmanager
    def __call__(self) -> Iterator[int]:
        """Hold BLAS to one thread, and yield how many it had."""
        with self._lock:
            if not self._users:
                self._threads = max(
                    (lib.num_threads for lib in self._blas.lib_controllers), default=1
                )
                self._restore.enter_context(self._blas.limit(limits=1))
            self._users += 1
        try:
            yield self._threads
        finally:
            with self._lock:
                self._users -= 1
                if not self._users:
                    self._restore.close()


one_blas_thread = _Limit()


def over_rows(function: Callable[[slice], T], rows: int, step: int) -> Iterator[T]:
    """Yield `function(part)`, in order, for consecutive slices of `step` rows."""
    parts = [slice(start, start + step) for start in range(0, rows, step)]
    if len(parts) < 2:
        yield from map(function, parts)
        return
    context = contextvars.copy_context()  # NumPy keeps its error settings there
    with one_blas_thread() as threads, ThreadPoolExecutor(threads) as pool:
        yield from pool.map(lambda part: context.copy().run(function, part), parts)
