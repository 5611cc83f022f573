"""Keep the threads of NumPy's matrix products from competing with those of the network."""

import functools
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from threadpoolctl import ThreadpoolController


class _BlasLimit:
    """Holds BLAS to one thread while NumPy computes between the passes of a network.

    After each matrix product, BLAS's threads spin for a while, and so take the cores from the
    network's next batch. They also leave everything but the products to one core. It is faster to
    run BLAS on one thread and, for much work, to split the rows among threads of our own.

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
