"""The array operations that monitors share, and thresholds.

Rows are inputs. An alarm is `score > threshold`. What takes an `Array` takes a tensor too.
"""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from keras import ops
from numpy.typing import ArrayLike

from uncertainty_suite.calibration.ranks import covering_rank
from uncertainty_suite.core import trees
from uncertainty_suite.core.checks import check_fraction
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

    A program hands the values to the host, which takes the step. So `function` holds no tensors.
    """
    if namespace(values[0]) is np:
        return function(*(each.astype(float) for each in values))
    return LastStep(function, values)


def minus_max_softmax(logits: Array, temperature: float) -> Array:
    """−max softmax(z / T), in which neither sure rows tie, nor the nearly even ones of a high T."""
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
    """About how many values a formula makes for one row, from the shapes of what it has learned.

    A row meets each entry of a table, or takes one entry whole.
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


def clear_of_ties(threshold: float, scores: np.ndarray, least: int = 2) -> float:
    """A hair above the threshold if `least` scores are equal to it, but below the next score.

    A program rounds otherwise than NumPy, and must not turn all those rows into alarms.

    >>> clear_of_ties(2.0, np.array([1.0, 2.0, 2.0, 3.0]))
    2.00002
    """
    if (tied := np.count_nonzero(scores == threshold)) < least:
        return threshold
    gap = scores[scores > threshold].min(initial=np.inf) - threshold
    hair = 1e-5 if tied > 1 else 8e-7  # one row is worth only a few roundings
    return float(threshold + min(hair * abs(threshold), gap / 2))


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
