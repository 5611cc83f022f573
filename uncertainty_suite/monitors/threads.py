"""How NumPy work on many rows is spread over the cores."""

import contextvars
import functools
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, TypeVar

import numpy as np
from threadpoolctl import ThreadpoolController

from uncertainty_suite.core.trees import row_slices
from uncertainty_suite.quantifiers.arrays import Array, namespace

T = TypeVar("T")


class _BlasLimit:
    """Holds BLAS to one thread while monitors compute in NumPy.

    After each matrix product, BLAS's threads spin for a while, and so take the cores from the
    network's next batch. They also leave everything but the products to one core. It is faster to
    run BLAS on one thread, and to split the rows among as many threads of our own.

    The limit holds for the whole process, so it lasts until its last user is done. Another thread
    may set or lift a limit of its own meanwhile. So a count is put back only if it is still our 1.
    """

    def __init__(self) -> None:
        self._lock, self._users = threading.Lock(), 0
        self._lowered: list[tuple[Any, int]] = []

    @functools.cached_property
    def _libraries(self) -> list[Any]:
        return ThreadpoolController().select(user_api="blas").lib_controllers

    @contextmanager
    def __call__(self) -> Iterator[int]:
        """Hold BLAS to one thread, and yield how many it had."""
        with self._lock:
            if not self._users:
                counts = [(library, library.num_threads or 1) for library in self._libraries]
                self._lowered = [(library, count) for library, count in counts if count > 1]
                for library, _ in self._lowered:
                    library.set_num_threads(1)
            self._users += 1
        try:
            yield max((count for _, count in self._lowered), default=1)
        finally:
            with self._lock:
                self._users -= 1
                for library, count in [] if self._users else self._lowered:
                    if library.num_threads == 1:
                        library.set_num_threads(count)


one_blas_thread = _BlasLimit()


def over_rows(function: Callable[[slice], T], rows: int, step: int) -> Iterator[T]:
    """Yield `function(part)`, in order, for consecutive slices of `step` rows."""
    parts = row_slices(rows, step)
    if len(parts) < 2:
        yield from map(function, parts)
        return
    context = contextvars.copy_context()  # NumPy keeps its error settings there
    with one_blas_thread() as threads, ThreadPoolExecutor(threads) as pool:
        yield from pool.map(lambda part: context.copy().run(function, part), parts)


def by_chunks(function: Callable[..., Array], *arrays: Array, width: int = 0) -> Array:
    """`function(*arrays)`, on all cores and with temporaries that fit in their caches.

    `width` is that of the widest temporary, if it is wider than the first array. Tensors go whole.
    """
    if namespace(arrays[0]) is not np:
        return function(*arrays)
    width = max(width, arrays[0].shape[1])
    step = max(2**17 // width, min(2**22 // width, 256), 1)
    parts = over_rows(lambda part: function(*(x[part] for x in arrays)), len(arrays[0]), step)
    return np.concatenate([*parts])
