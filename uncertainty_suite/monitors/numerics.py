"""The array operations that monitors share.

Each row stands for one input. A function that takes an `Array` takes a tensor too.
"""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from keras import ops

from uncertainty_suite.core import trees
from uncertainty_suite.core.trees import Tree, row_slices
from uncertainty_suite.features import NotApplicable
from uncertainty_suite.features.logits import below_top, odds_against
from uncertainty_suite.monitors.threads import over_rows
from uncertainty_suite.quantifiers.arrays import Array, namespace

NARROW = 1024
"""Up to this width, factorising a covariance gains little from BLAS's own threads."""

MAX_WIDTH = 8192
"""The widest features whose covariance is formed: 0.5 GB, and a minute to factorise."""


_SMALLEST = 1e-37  # it and its inverse are normal numbers in single precision


class LastStep(NamedTuple):
    """A score that is yet to be made, as `function(*values)`, from a few numbers for each row."""

    function: Callable[..., Array]
    values: tuple[Array, ...]


def last_step(function: Callable[..., Array], *values: Array) -> Array:
    """`function(*values)` in double precision, for a score that single precision would blur.

    A compiled program has only single precision. There, this returns a `LastStep`: the program
    outputs the values, and NumPy applies the function later. So `function` must capture no tensors.
    """
    if namespace(values[0]) is np:
        return function(*(each.astype(float) for each in values))
    return LastStep(function, values)


def minus_max_softmax(logits: Array, temperature: float) -> Array:
    """−max softmax(z / T), computed so that different rows do not round to the same score.

    That would happen to very sure rows, and to the nearly uniform ones of a high T.
    """
    xp, classes, (_, shifted) = namespace(logits), logits.shape[1], below_top(logits, temperature)
    half = xp.tanh(shifted / 2)  # for 1 − exp, as the export formats have no expm1
    short = xp.sum(2 * half / (half - 1), axis=1)

    def step(odds: Array, short: Array) -> Array:
        return -1 / namespace(odds).where(odds < short, 1 + odds, classes - short)

    return last_step(step, odds_against(shifted), short)


def largest(values: Array, k: int) -> Array:
    """The k largest of each row, in no order."""
    if k >= values.shape[1]:
        return values
    if namespace(values) is np:
        return np.partition(values, -k, axis=1)[:, -k:]
    return ops.top_k(values, k, sorted=False)[0]


def norm(rows: Array) -> Array:
    """Each row's Euclidean length, also where its square would overflow or underflow."""
    if namespace(rows) is not np:
        size, scaled = _scaled(rows)
        return size[:, 0] * ops.sqrt(ops.sum(ops.square(scaled), axis=1))
    with np.errstate(over="ignore"):
        squares = np.vecdot(rows, rows).astype(float)
    if (extreme := ~((squares > 1e-30) & (squares < 1e38))).any():
        squares[extreme] = np.square(rows[extreme], dtype=float).sum(axis=1)
    return np.sqrt(squares)


def unit(rows: Array) -> Array:
    """Each row scaled to length 1. A row of zeros stays as it is."""
    if namespace(rows) is np:
        return rows * (1 / np.maximum(norm(rows), _SMALLEST)).astype(rows.dtype)[:, None]
    _, scaled = _scaled(rows)
    squares = ops.sum(ops.square(scaled), axis=1, keepdims=True)
    return scaled / ops.sqrt(ops.maximum(squares, _SMALLEST))


def _scaled(rows: Array) -> tuple[Array, Array]:
    size = ops.clip(ops.max(ops.abs(rows), axis=1, keepdims=True), _SMALLEST, 1 / _SMALLEST)
    return size, rows / size


def require_directions(rows: np.ndarray, monitor: str) -> None:
    """Refuse rows on one line through 0, for a monitor that scales them to length 1."""
    first = rows[norm(rows).argmax()][None]
    for part in row_slices(len(rows), 1024):
        found, line = unit(rows[part]), unit(first)
        if norm(found - (found @ line.T) * line).max() > 1e-6:
            return
    if rows.shape[1] == 1 or (rows != first).any():
        raise NotApplicable(
            f"{monitor} looks at the direction of the features alone, and this model's "
            f"{rows.shape[1]} all lie on one line, so it would be blind. Choose auto or mds."
        )


def widest_row(learned: Tree) -> int:
    """About how many values a formula computes for one row, from the shapes of what it has learned.

    A row is either compared with every entry of a table, or it looks up one whole entry.
    """
    shapes = [tuple(x.shape) for x in trees.leaves(learned) if len(getattr(x, "shape", ())) > 1]
    return max((max(shape[0], math.prod(shape[1:])) for shape in shapes), default=1)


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
    """A fixed random mask of one row in `one_in`: of each class, if they are large enough."""
    if len(classes) < 2 * one_in:
        raise ValueError(
            f"{monitor} holds out one row in {one_in} to learn its scales, so it needs at least "
            f"{2 * one_in} rows, got {len(classes)}. Fit on more rows."
        )
    rng, held = np.random.default_rng(0), np.zeros(len(classes), bool)
    for _, members in groups(classes):
        held[rng.choice(members, len(members) // one_in, replace=False)] = True
    if held.sum() < max(len(classes) // one_in / 2, 2):
        return rng.permutation(len(classes)) < len(classes) // one_in
    return held
