"""The array operations that several monitors share. Rows are inputs."""

from collections.abc import Iterator

import numpy as np

from uncertainty_suite.features import NotApplicable

MAX_WIDTH = 8192
"""The widest features whose covariance is formed: 0.5 GB, and a minute to factorise."""

_CHUNK_VALUES = 2**21


def chunks(rows: int, width: int) -> Iterator[slice]:
    """Slices of rows that keep a temporary of this width at a few megabytes."""
    step = max(_CHUNK_VALUES // max(width, 1), 64)
    return (slice(start, start + step) for start in range(0, rows, step))


def energy(logits: np.ndarray) -> np.ndarray:
    """E(z) = log Σ exp z."""
    top = logits.max(axis=1, keepdims=True).astype(float)
    return top[:, 0] + np.log(np.exp(logits - top).sum(axis=1))


def norm(rows: np.ndarray) -> np.ndarray:
    """Each row's Euclidean length, summed in double precision so that it cannot overflow."""
    return np.sqrt(np.einsum("ij,ij->i", rows, rows, dtype=float))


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
    total = np.zeros((width, width))
    for part in chunks(len(rows), min(width, 1024)):
        offsets = rows[part] - (centres if centre_of is None else centres[centre_of[part]])
        total += offsets.T @ offsets
    return total / len(rows)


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
