"""What the axes of a classifier's outputs hold: samples, pixels or tokens, and classes or units."""

from typing import NamedTuple

import numpy as np

from uncertainty_suite.core import trees
from uncertainty_suite.core.checks import check_count
from uncertainty_suite.quantifiers.heads import SUM_TOLERANCE

IGNORED = -1
"""The class number of a position that does not count."""

_FIRST_ELEMENTS = 2**16


class Layout(NamedTuple):
    """Outputs are `(inputs, [samples], *positions, units)`.

    Attributes:
        positions: The shape of one input's map or sequence.
        sampled: Whether axis 1 holds samples.
        multi_label: Whether each unit is a problem of two classes, absent and present.
    """

    positions: tuple[int, ...] = ()
    sampled: bool = False
    multi_label: bool = False

    @property
    def is_flat(self) -> bool:
        """Whether each input has one class."""
        return not (self.positions or self.multi_label)


def layout_of(
    outputs: np.ndarray,
    labels: np.ndarray | None,
    sampled: bool | None = None,
    multi_label: bool | None = None,
) -> Layout:
    """The layout of these outputs. Labels decide `sampled` and `multi_label` if those are None.

    A few rows of labels are enough.

    >>> layout_of(np.zeros((5, 8, 3)), labels=np.zeros(5))
    Layout(positions=(), sampled=True, multi_label=False)
    >>> layout_of(np.zeros((5, 8, 3)), labels=np.zeros((5, 8)))
    Layout(positions=(8,), sampled=False, multi_label=False)
    """
    if outputs.ndim < 3:
        sampled = False
    elif sampled is None:
        if labels is None:
            raise unknown_axis(outputs.shape)
        sampled = _are_samples(outputs, labels)
    one_each = outputs[:, 0] if sampled else outputs
    if multi_label is None:
        multi_label = labels is not None and _are_units(one_each, labels)
    has_several = outputs.ndim > 1 and outputs.shape[-1] > 1
    return Layout(one_each.shape[1:-1], sampled, multi_label and has_several)


def unknown_axis(shape: tuple[int, ...]) -> ValueError:
    """The error for outputs whose axis 1 could be samples or positions."""
    return ValueError(
        f"Axis 1 of shape {shape} could be samples, or tokens or pixels. Set sampled=True or "
        "sampled=False. Give one map or sequence an axis for the inputs, as outputs[None]."
    )


def sum_to_one(outputs: np.ndarray) -> bool:
    """Whether the first rows, but for those of NaN or zeros, are distributions over classes."""
    if outputs.ndim < 2 or outputs.shape[-1] < 2:
        return False
    rows = first_rows(outputs).reshape(-1, outputs.shape[-1])[:100]
    rows = rows[np.isfinite(rows).all(axis=1) & rows.any(axis=1)]
    are_shares = len(rows) and rows.min() >= 0 and rows.max() <= 1 + SUM_TOLERANCE
    return bool(are_shares and np.allclose(rows.sum(axis=-1, dtype=float), 1))


def first_rows(array: np.ndarray) -> np.ndarray:
    """The first rows of an array: enough to see what it holds, and few enough to be quick."""
    return array[trees.slices_within(array, _FIRST_ELEMENTS)[0]]


def check_ignored(ignore_class: int | None) -> None:
    """Require None or a whole number."""
    if ignore_class is not None:
        check_count("ignore_class", ignore_class, minimum=np.iinfo(np.int64).min)


def position_labels(
    labels: np.ndarray,
    shape: tuple[int, ...],
    multi_label: bool,
    ignore_class: int | None,
    first_row: int = 0,
    real: np.ndarray | None = None,
) -> np.ndarray:
    """The checked class of each position, or of each unit if `multi_label`.

    What is void or padding gets `IGNORED`.

    Args:
        labels: Class numbers, or one-hot rows. With `ignore_class`, a row of zeros is ignored too.
        shape: That of the outputs, `(inputs, *positions, units)`.
        multi_label: Whether `labels` has a 0 or 1 for each unit.
        ignore_class: The label of what is void.
        first_row: The number of the first of these inputs, for error messages.
        real: False for the positions that are padding.
    """
    places, classes = shape[:-1], 2 if multi_label else max(shape[-1], 2)
    ignored = np.zeros((), bool)
    if multi_label:
        if labels.shape != shape:
            raise ValueError(
                f"With several sigmoid units, labels must have shape {shape[1:]} for each input, "
                f"a 0 or 1 for each unit, got {labels.shape[1:]}."
            )
    elif labels.shape in (places, (*places, 1)):
        labels = labels.reshape(places)
    elif labels.shape == (*places, classes):
        ones = np.count_nonzero(labels, axis=-1)
        ignored = ones == 0
        is_empty = (ignored if real is None else ignored & real).any()
        if (is_empty and ignore_class is None) or ones.max() > 1 or not _are_flags(labels):
            raise ValueError(
                f"labels of shape {labels.shape[1:]} for each input must be one-hot. If each unit "
                "is a sigmoid of its own, pass multi_label=True; if rows of zeros are void, "
                "pass ignore_class=-1."
            )
        labels = labels.argmax(axis=-1)
    else:
        raise ValueError(
            f"labels must have shape {places[1:]} for each input, or {(*places[1:], classes)} if "
            f"one-hot, got {labels.shape[1:]}. The classes must be on the outputs' last axis."
        )
    if ignore_class is not None:
        ignored = ignored | (labels == np.int64(ignore_class))
    if real is not None:
        ignored = ignored | ~(real[..., None] if multi_label else real)
    is_class = (labels >= 0) & (labels <= np.int64(classes - 1))
    if labels.dtype.kind == "f":
        is_class &= labels == np.floor(labels)
    if (other := ~(is_class | ignored)).any():
        at = tuple(np.argwhere(other)[0])
        as_mask = f"If that marks the foreground of a mask, pass labels == {labels[at]:g}. "
        raise ValueError(
            f"labels must be whole numbers from 0 to {classes - 1}, but row {first_row + at[0]} "
            f"holds {labels[at]:g}. {as_mask if classes == 2 and labels[at] > 1 else ''}"
            "If that marks void or padding, pass it as ignore_class=, which leaves it out."
        )
    return np.where(ignored, np.int8(IGNORED), labels).astype(np.int32)


def nothing_counts() -> ValueError:
    """The error for labels that are all ignored."""
    return ValueError("Every label is void or padding. Pass other rows, or check ignore_class.")


def _are_samples(outputs: np.ndarray, labels: np.ndarray) -> bool:
    """Whether the labels suit the outputs better if axis 1 holds samples than positions."""

    def labels_suit(row: tuple[int, ...]) -> bool:
        return labels.shape[1:] in (row[:-1], (*row[:-1], 1), (*row[:-1], max(row[-1], 2)))

    as_samples, as_positions = labels_suit(outputs.shape[2:]), labels_suit(outputs.shape[1:])
    if not (as_samples and as_positions):
        return as_samples or (not as_positions and labels.ndim == 1)
    if outputs.shape[1] == 1:
        return True
    if labels.shape[-1] != outputs.shape[-1]:
        return False
    first = first_rows(labels)  # a sequence may be as long as there are classes
    is_one_hot = _are_flags(first) and (first.sum(axis=-1) == 1).all()
    return bool(is_one_hot or (_are_flags(first) and _are_units(outputs[:, 0], labels)))


def _are_units(outputs: np.ndarray, labels: np.ndarray) -> bool:
    """Whether the outputs are separate sigmoids: labels are not one-hot, nor do rows sum to 1."""
    if outputs.ndim < 2 or labels.shape[1:] != outputs.shape[1:] or outputs.shape[-1] < 2:
        return False
    first = first_rows(labels)
    if (np.count_nonzero(first == 1, axis=-1) == 1).all() or (first != first.round()).any():
        return False
    totals = first_rows(outputs).sum(axis=-1, dtype=float)
    return bool((abs(totals[totals != 0] - 1) > SUM_TOLERANCE).any())


def _are_flags(labels: np.ndarray) -> bool:
    return bool(((labels == 0) | (labels == 1)).all())
