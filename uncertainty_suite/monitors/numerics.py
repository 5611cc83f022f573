"""The array operations that several monitors share. Rows are inputs."""

from collections.abc import Callable, Iterator

import numpy as np

from uncertainty_suite.core.trees import row_slices
from uncertainty_suite.features import NotApplicable
from uncertainty_suite.metrics.inputs import fast_order
from uncertainty_suite.monitors.threads import over_rows

NARROW = 1024
"""Up to this width, factorising a covariance gains little from BLAS's own threads."""

MAX_WIDTH = 8192
"""The widest features whose covariance is formed: 0.5 GB, and a minute to factorise."""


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
