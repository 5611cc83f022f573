"""The array operations that monitors share, the threads that run them, and thresholds.

Rows are inputs. An alarm is `score > threshold`.
"""

import contextvars
import functools
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, TypeVar

import numpy as np
from numpy.typing import ArrayLike
from threadpoolctl import ThreadpoolController

from uncertainty_suite.calibration.base import covering_rank
from uncertainty_suite.core.checks import check_fraction
from uncertainty_suite.core.trees import row_slices
from uncertainty_suite.features import NotApplicable
from uncertainty_suite.metrics.inputs import fast_order

T = TypeVar("T")
NARROW = 1024
"""Up to this width, factorising a covariance gains little from BLAS's own threads."""

MAX_WIDTH = 8192
"""The widest features whose covariance is formed: 0.5 GB, and a minute to factorise."""


class _Limit:
    """The limit holds for the whole process, so it lasts until its last user is done.

    After each product, BLAS's threads spin for a while, and take the cores from the network's next
    batch. They also leave all but the products to one core. So BLAS runs on one thread, and rows
    are dealt out to as many threads as it had.

    Another thread may set or lift a limit of its own meanwhile. So only a count that was lowered
    here, and is still 1, is put back.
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


one_blas_thread = _Limit()


def over_rows(function: Callable[[slice], T], rows: int, step: int) -> Iterator[T]:
    """Yield `function(part)`, in order, for consecutive slices of `step` rows."""
    parts = row_slices(rows, step)
    if len(parts) < 2:
        yield from map(function, parts)
        return
    context = contextvars.copy_context()  # NumPy keeps its error settings there
    with one_blas_thread() as threads, ThreadPoolExecutor(threads) as pool:
        yield from pool.map(lambda part: context.copy().run(function, part), parts)


def by_chunks(function: Callable[[np.ndarray], np.ndarray], rows: np.ndarray) -> np.ndarray:
    """`function(rows)`, on all cores and with temporaries that fit in their caches."""
    step = max(2**17 // rows.shape[1], 256)
    return np.concatenate([*over_rows(lambda part: function(rows[part]), len(rows), step)])


def energy(logits: np.ndarray, temperature: float = 1.0) -> np.ndarray:
    """E(z) = T · log Σ exp(z / T)."""
    top, total = _softmax_parts(logits, temperature)
    return top + temperature * np.log(total)


def max_softmax(logits: np.ndarray, temperature: float) -> np.ndarray:
    """max softmax(z / T)."""
    return 1 / _softmax_parts(logits, temperature)[1]


def _softmax_parts(logits: np.ndarray, temperature: float) -> tuple[np.ndarray, np.ndarray]:
    """max z and Σ exp((z − max z) / T), in double precision so that confident rows do not tie."""
    values = logits.astype(float, order=fast_order(logits))
    top = values.max(axis=1)
    values -= top[:, None]
    values /= temperature
    return top, np.exp(values, out=values).sum(axis=1)


def norm(rows: np.ndarray) -> np.ndarray:
    """Each row's Euclidean length, in double precision where single would overflow or underflow."""
    with np.errstate(over="ignore"):
        squares = np.vecdot(rows, rows).astype(float)
    if (extreme := ~((squares > 1e-30) & (squares < 1e38))).any():
        squares[extreme] = np.square(rows[extreme], dtype=float).sum(axis=1)
    return np.sqrt(squares)


def unit(rows: np.ndarray) -> np.ndarray:
    """Each row scaled to length 1. A row of zeros stays as it is."""
    return rows * (1 / np.maximum(norm(rows), 1e-30)).astype(rows.dtype)[:, None]


def groups(classes: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    """Yield each class that occurs, with the indices of its rows."""
    order = np.argsort(classes, kind="stable")
    present, starts = np.unique(classes[order], return_index=True)
    return zip(present.tolist(), np.split(order, starts[1:]), strict=False)


def class_means(rows: np.ndarray, classes: np.ndarray) -> np.ndarray:
    """The mean row of each class that occurs, in rising order of class."""
    return np.stack([rows[members].mean(axis=0, dtype=float) for _, members in groups(classes)])


def scatter(
    rows: np.ndarray, centres: np.ndarray, centre_of: np.ndarray | None = None
) -> np.ndarray:
    """The mean of (h − c)(h − c)ᵀ, for one centre c or the centre `centre_of` each row."""
    width = rows.shape[1]
    if width > MAX_WIDTH:
        raise NotApplicable(
            f"A covariance takes at most {MAX_WIDTH} features, got {width}. Choose a narrower or a "
            "convolutional layer, or a monitor without one, such as knn or auto."
        )

    def part_of(part: slice) -> np.ndarray:
        offsets = rows[part] - (centres if centre_of is None else centres[centre_of[part]])
        return offsets.T @ offsets

    if width > NARROW:  # a sum for each thread would take too much memory
        return sum(map(part_of, row_slices(len(rows), 2048)), np.zeros(())) / len(rows)
    return sum(over_rows(part_of, len(rows), 1024), np.zeros(())) / len(rows)


def held_out(classes: np.ndarray, one_in: int, monitor: str) -> np.ndarray:
    """A fixed random mask of one row in `one_in` of each class, rounded down."""
    rng, held = np.random.default_rng(0), np.zeros(len(classes), bool)
    for _, members in groups(classes):
        held[rng.choice(members, len(members) // one_in, replace=False)] = True
    if held.sum() < 2:
        raise ValueError(
            f"{monitor} holds out one row in {one_in} of each class to learn its scales, and "
            f"{len(classes)} rows are too few for that. Fit on more rows."
        )
    return held


def threshold_at(scores: ArrayLike, false_alarm_rate: float = 0.05) -> float:
    """The lowest threshold that fresh normal rows exceed at most at this rate, in expectation.

    It is the ⌈(n + 1)(1 − rate)⌉-th smallest of n scores of normal rows that the monitor was not
    fitted on. Ties can only lower the rate.

    >>> threshold_at(range(1, 20), false_alarm_rate=0.1)
    18.0
    """
    rate = check_fraction("false_alarm_rate", false_alarm_rate)
    scores = np.sort(np.asarray(scores, dtype=float))
    threshold = float(scores[covering_rank(len(scores), rate, "false_alarm_rate") - 1])
    if not np.isfinite(threshold):
        raise ValueError(
            f"{np.sum(~np.isfinite(scores))} of {len(scores)} rows always raise an alarm (they "
            "hold NaN or infinity, or fall in a class that the training data lacks), which is "
            f"more than a false-alarm rate of {rate:g} allows. Calibrate on clean, normal rows."
        )
    return threshold


def most_accurate_threshold(labels: ArrayLike, scores: np.ndarray) -> float:
    """The lowest of the thresholds that tell label 1 from label 0 most accurately.

    It lies halfway between two neighbouring scores, where there are two.

    >>> most_accurate_threshold([0, 0, 1, 1], np.array([1.0, 2.0, 4.0, 5.0]))
    3.0
    """
    labels = np.ravel(labels)
    if len(labels) != len(scores):
        raise ValueError(f"Expected one label for each of {len(scores)} rows, got {len(labels)}.")
    if set(np.unique(labels).tolist()) != {0, 1}:
        raise ValueError(
            "Expected labels of both kinds, 0 for in-distribution and 1 for out-of-distribution, "
            f"got {np.unique(labels)[:10].tolist()}. With normal rows alone, use calibrate."
        )
    finite = np.isfinite(scores)
    if not finite.any():
        raise ValueError("Every row holds NaN or infinity, so no threshold tells them apart.")
    values, place = np.unique(scores[finite], return_inverse=True)
    gain = np.cumsum(np.bincount(place, np.where(labels[finite], -1, 1)))
    best = int(gain.argmax())
    if gain[best] <= 0:
        return float(np.nextafter(values[0], -np.inf))
    middle = values[best : best + 2].mean()
    return float(middle if middle < values[min(best + 1, len(values) - 1)] else values[best])
