"""How NumPy work on many rows is spread over the cores."""

import contextvars
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import numpy as np

from uncertainty_suite.core.blas import one_blas_thread
from uncertainty_suite.core.trees import row_slices
from uncertainty_suite.quantifiers.arrays import Array, namespace

T = TypeVar("T")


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
