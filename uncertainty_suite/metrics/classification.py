"""How good a classifier's probabilities and prediction sets are.

`probs` is `(inputs, classes)`; `(inputs, samples, classes)`, which is averaged; or one probability
of class 1 for each input. `labels` holds class indices or one-hot rows. For maps and sequences,
both have further axes after the inputs and samples, and every position counts alike. So does each
of several sigmoid units, with a 0 or 1 for each as `labels`. What has the label `ignore_class`
is left out.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from uncertainty_suite.core import trees
from uncertainty_suite.core.checks import check_count
from uncertainty_suite.metrics.inputs import as_array, as_labels, as_probabilities, check_rows, pick
from uncertainty_suite.metrics.layout import (
    IGNORED,
    check_ignored,
    layout_of,
    nothing_counts,
    position_labels,
)
from uncertainty_suite.quantifiers.output import CHUNK_ELEMENTS

_REMEDY = "Pass the labels first, and apply a softmax to logits."


class Piece(NamedTuple):
    """The decisions that count among some `inputs`, one in each row of `truth` and `probs`.

    Attributes:
        counted: Which of their positions or units those are.
        of_units: Whether the probabilities came from sigmoid units, one for each decision.
        multi_label: Whether the last axis of `counted` is that of several units.
    """

    truth: np.ndarray
    probs: np.ndarray
    inputs: slice
    counted: np.ndarray
    of_units: bool
    multi_label: bool = False


class Reliability(NamedTuple):
    """The mean top probability, the accuracy and the size of each bin that holds an input.

    For sigmoid units, they are the mean probability of class 1 and the share that is of class 1.
    """

    confidence: np.ndarray
    accuracy: np.ndarray
    inputs: np.ndarray

    @property
    def error(self) -> float:
        """The gap between confidence and accuracy, averaged over the inputs."""
        return float(np.average(abs(self.confidence - self.accuracy), weights=self.inputs))


def accuracy(labels: ArrayLike, probs: ArrayLike, *, ignore_class: int | None = None) -> float:
    """The share of inputs whose most probable class is the true one."""
    return _mean(lambda truth, p: p.argmax(axis=1) == truth, labels, probs, ignore_class)


def nll(labels: ArrayLike, probs: ArrayLike, *, ignore_class: int | None = None) -> float:
    """The mean of −ln p(true class), in nats.

    A probability below float32's smallest normal number, 0 included, costs 87.3.

    >>> round(nll([0, 1], [[0.5, 0.5], [0.5, 0.5]]), 3)
    0.693
    """

    def loss(truth: np.ndarray, p: np.ndarray) -> np.ndarray:
        return -np.log(pick(truth, p).clip(np.finfo(np.float32).tiny), dtype=np.float64)

    return _mean(loss, labels, probs, ignore_class)


def brier_score(labels: ArrayLike, probs: ArrayLike, *, ignore_class: int | None = None) -> float:
    """The mean of Σ (p − one-hot label)², from 0 to 2 whatever the number of classes.

    >>> brier_score([0], [[0.5, 0.5]])
    0.5
    """

    def loss(truth: np.ndarray, p: np.ndarray) -> np.ndarray:
        return np.einsum("nc,nc->n", p, p, dtype=np.float64) - 2 * pick(truth, p) + 1

    return _mean(loss, labels, probs, ignore_class)


def reliability_curve(
    labels: ArrayLike,
    probs: ArrayLike,
    bins: int = 15,
    adaptive: bool = False,
    *,
    ignore_class: int | None = None,
) -> Reliability:
    """Bin the inputs by their top probability, and measure the accuracy in each bin.

    With one probability for each decision, it is that probability and how often class 1 is true.
    Bins split [0, 1] evenly or, if `adaptive`, hold equal numbers of inputs. Equal probabilities
    always share a bin, so the order of the rows does not matter.
    """
    bins = check_count("bins", bins)

    def claims() -> Iterator[tuple[np.ndarray, np.ndarray]]:
        for piece in pieces(labels, probs, ignore_class):
            claimed = np.ones_like(piece.truth) if piece.of_units else piece.probs.argmax(axis=1)
            yield pick(claimed, piece.probs), claimed == piece.truth

    edges, found = np.arange(1, bins) / bins, list(claims()) if adaptive else claims()
    if adaptive:
        ordered = np.concatenate([confidence for confidence, _ in found])
        ordered.sort()
        edges = np.array([part[0] for part in np.array_split(ordered, min(bins, len(ordered)))[1:]])
    totals = np.zeros((3, bins))
    for confidence, hits in found:
        index = edges.astype(confidence.dtype).searchsorted(confidence, side="right")
        totals += [np.bincount(index, weights, bins) for weights in (confidence, hits, None)]
    confidence, hits, sizes = totals[:, totals[2] > 0]
    return Reliability(confidence / sizes, hits / sizes, sizes.astype(np.int64))


def calibration_error(
    labels: ArrayLike,
    probs: ArrayLike,
    bins: int = 15,
    adaptive: bool = False,
    *,
    ignore_class: int | None = None,
) -> float:
    """The expected calibration error: the mean |confidence − accuracy| of `reliability_curve`.

    One probability for each input is judged as it is. Of several classes, the highest is.

    >>> round(calibration_error([0, 1], [[0.9, 0.1], [0.9, 0.1]]), 3)
    0.4
    """
    return reliability_curve(labels, probs, bins, adaptive, ignore_class=ignore_class).error


def set_coverage(labels: ArrayLike, sets: ArrayLike, *, ignore_class: int | None = None) -> float:
    """The share of boolean `(inputs, ..., classes)` prediction sets that hold the true class."""
    members = as_sets(sets)
    if members.ndim == 2 and ignore_class is None:
        return float(pick(as_labels(labels, members), members).mean())
    found = _counted(as_array("labels", labels), members, members.shape, False, ignore_class)
    counts = [
        (pick(truth, members[rows][counted]).sum(), len(truth)) for truth, rows, counted in found
    ]
    return float(np.divide(*np.sum(counts, axis=0)))


def set_size(sets: ArrayLike) -> float:
    """The mean number of classes in boolean `(inputs, ..., classes)` prediction sets."""
    members = as_sets(sets)
    return float(np.count_nonzero(members) * members.shape[-1] / members.size)


def pieces(labels: ArrayLike, probs: ArrayLike, ignore_class: int | None) -> Iterator[Piece]:
    """Checked labels and probabilities, in pieces that bound the memory that maps take."""
    outputs, given = as_array("outputs", probs), as_array("labels", labels)
    outputs = outputs[:, None] if outputs.ndim == 1 else outputs
    layout = layout_of(outputs, given)
    of_units = layout.multi_label or outputs.shape[-1] == 1
    if layout.is_flat and ignore_class is None:
        p = as_probabilities(outputs, _REMEDY)
        yield Piece(as_labels(given, p), p, slice(None), np.ones(len(p), bool), of_units)
        return
    shape = (len(outputs), *layout.positions, outputs.shape[-1])
    for truth, rows, counted in _counted(given, outputs, shape, layout.multi_label, ignore_class):
        part = outputs[rows][..., None] if layout.multi_label else outputs[rows]
        p = as_probabilities(
            (np.moveaxis(part, 1, -2) if layout.sampled else part)[counted], _REMEDY
        )
        yield Piece(truth, p, rows, counted, of_units, layout.multi_label)


def as_sets(sets: ArrayLike) -> np.ndarray:
    """Return prediction sets as an array, if they are booleans with the classes last."""
    members = trees.to_numpy(sets)
    if members.dtype != bool or members.ndim < 2 or members.size == 0:
        raise ValueError(
            f"sets must be booleans of shape (inputs, classes), as ConformalClassifier.predict "
            f"returns, got {members.dtype} of shape {members.shape}."
        )
    return members


def _counted(
    labels: np.ndarray,
    outputs: np.ndarray,
    shape: tuple[int, ...],
    multi_label: bool,
    ignore_class: int | None,
) -> Iterator[tuple[np.ndarray, slice, np.ndarray]]:
    """The classes that count among some inputs, those inputs, and where the classes are."""
    check_ignored(ignore_class)
    check_rows(labels=labels, outputs=outputs)
    is_empty = True
    for rows in trees.slices_within(outputs, CHUNK_ELEMENTS):
        part = labels[rows]
        truth = position_labels(
            part, (len(part), *shape[1:]), multi_label, ignore_class, rows.start
        )
        if (counted := truth != IGNORED).any():
            is_empty = False
            yield truth[counted], rows, counted
    if is_empty:
        raise nothing_counts()


def _mean(
    loss: Callable[[np.ndarray, np.ndarray], Any],
    labels: ArrayLike,
    probs: ArrayLike,
    ignore_class: int | None,
) -> float:
    found = pieces(labels, probs, ignore_class)
    totals = [(loss(piece.truth, piece.probs).sum(), len(piece.truth)) for piece in found]
    return float(np.divide(*np.sum(totals, axis=0)))
