"""Read labels and probabilities of any layout as rows of decisions, a few inputs at a time.

A decision is one input, pixel, token or sigmoid unit that has a class. Reading in pieces bounds the
memory that large maps take.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from uncertainty_suite.core import trees
from uncertainty_suite.metrics.inputs import as_array, as_labels, as_probabilities, check_rows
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
    """The decisions of some inputs, without those that are ignored.

    Attributes:
        truth, probs: The class and the probabilities of each decision.
        inputs: Which inputs these are.
        counted: For each of their positions or units, whether it is among the decisions.
        of_units: Whether the probabilities came from sigmoid units, one for each decision.
        multi_label: Whether the last axis of `counted` is that of several units.
    """

    truth: np.ndarray
    probs: np.ndarray
    inputs: slice
    counted: np.ndarray
    of_units: bool
    multi_label: bool = False


def pieces(labels: ArrayLike, probs: ArrayLike, ignore_class: int | None) -> Iterator[Piece]:
    """Check the arguments of a metric of classes, and yield them in pieces."""
    outputs, given = as_array("outputs", probs), as_array("labels", labels)
    outputs = outputs[:, None] if outputs.ndim == 1 else outputs
    layout = layout_of(outputs, given)
    of_units = layout.multi_label or outputs.shape[-1] == 1
    if layout.is_flat and ignore_class is None:
        p = as_probabilities(outputs, _REMEDY)
        yield Piece(as_labels(given, p), p, slice(None), np.ones(len(p), bool), of_units)
        return
    shape = (len(outputs), *layout.positions, outputs.shape[-1])
    for truth, rows, counted in labelled_positions(
        given, outputs, shape, layout.multi_label, ignore_class
    ):
        part = outputs[rows][..., None] if layout.multi_label else outputs[rows]
        part = np.moveaxis(part, 1, -2) if layout.sampled else part
        p = as_probabilities(part[counted], _REMEDY)
        yield Piece(truth, p, rows, counted, of_units, layout.multi_label)


def labelled_positions(
    labels: np.ndarray,
    outputs: np.ndarray,
    shape: tuple[int, ...],
    multi_label: bool,
    ignore_class: int | None,
) -> Iterator[tuple[np.ndarray, slice, np.ndarray]]:
    """For a few inputs at a time, yield the `truth`, `inputs` and `counted` of a `Piece`."""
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
