"""What a mask, or a set of labels, misses of the truth."""

import numpy as np
from numpy.typing import ArrayLike

from uncertainty_suite.core import trees
from uncertainty_suite.metrics.inputs import as_array, check_rows
from uncertainty_suite.metrics.layout import check_ignored, position_labels
from uncertainty_suite.quantifiers.output import CHUNK_ELEMENTS


def missed_shares(
    truth: ArrayLike, masks: ArrayLike, *, ignore_class: int | None = None
) -> np.ndarray:
    """For each input, the share of its true elements that its mask lacks; 0 if it has none.

    `RiskController` bounds the mean of these.

    >>> missed_shares([[1, 1, 0], [0, 0, 0]], [[True, False, True]] * 2)
    array([0.5, 0. ])

    Args:
        truth: A 0 or 1 for each element of `masks`, or the true class of each of their positions.
        masks: Booleans of shape `(inputs, ...)`.
        ignore_class: The value in `truth` of what does not count.

    Returns:
        An array of shape `(inputs,)`.

    Raises:
        ValueError: If `masks` are no booleans, or the shapes disagree.
    """
    check_ignored(ignore_class)
    labels, kept = as_array("truth", truth), as_array("masks", masks)
    if kept.dtype != bool:
        raise ValueError(f"masks must be booleans, got {kept.dtype}. Pass the truth first.")
    check_rows(truth=labels, masks=kept)

    def of_rows(rows: slice) -> np.ndarray:
        is_true = true_elements(labels[rows], kept[rows].shape, ignore_class, rows.start)
        return count_each(is_true & ~kept[rows]) / count_each(is_true).clip(1)

    return np.concatenate([*map(of_rows, trees.slices_within(kept, CHUNK_ELEMENTS))])


def true_elements(
    truth: np.ndarray,
    shape: tuple[int, ...],
    ignore_class: int | None,
    first_row: int = 0,
    real: np.ndarray | None = None,
) -> np.ndarray:
    """Which elements of outputs of this `shape` are true. `position_labels` has the arguments."""
    if np.squeeze(truth[0]).shape == tuple(size for size in shape[1:] if size > 1):
        flags = truth.reshape(shape)
        if flags.dtype == bool and ignore_class is None and real is None:
            return flags
        return position_labels(flags, shape, True, ignore_class, first_row, real) == 1
    if shape[-1] == 1:
        raise ValueError(
            f"Expected a 0 or 1 for each output, in the shape {shape[1:]} for each input, got "
            f"{truth.shape[1:]}."
        )
    classes = position_labels(truth, shape, False, ignore_class, first_row, real)
    return classes[..., None] == np.arange(shape[-1])


def count_each(flags: np.ndarray) -> np.ndarray:
    """How many of each input's flags are set."""
    return np.einsum("nk->n", flags.reshape(len(flags), -1), dtype=np.int64)
