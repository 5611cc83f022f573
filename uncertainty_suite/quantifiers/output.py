"""Apply quantifiers to one output of a model."""

import math
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np

from uncertainty_suite.core import trees
from uncertainty_suite.quantifiers.arrays import Array, is_float, namespace, only
from uncertainty_suite.quantifiers.base import Quantifier
from uncertainty_suite.quantifiers.heads import Head

CHUNK_ELEMENTS = 2**18
"""How many values a formula gets at a time, so that its temporaries fit the processor's cache."""

FEW_CLASSES = 32
"""Up to this many classes, NumPy is faster if a row's classes lie apart in memory."""


def calculate(
    quantifiers: Sequence[Quantifier],
    head: Head,
    samples: Array,
    point: Array,
    check: Callable[[Array], None] = lambda outputs: None,
) -> list[tuple[Array, Array]]:
    """The result of each quantifier, for arrays or tensors. `point` may be None."""

    @cache
    def read(sampled: bool, as_probabilities: bool) -> Array:
        if not sampled and point is None:
            return namespace(samples).mean(read(True, as_probabilities), axis=1)
        outputs = samples if sampled else point
        if not as_probabilities:
            return outputs
        if len(outputs.shape) == 1 + sampled:  # one sigmoid unit that has lost its axis
            outputs = namespace(outputs).expand_dims(outputs, -1)
        check(outputs)
        return head.probabilities(outputs)

    try:
        return [
            each.calculate(read(each.takes_samples, each.reads == "probabilities"))
            for each in (quantifier.for_head(head) for quantifier in quantifiers)
        ]
    finally:
        read.cache_clear()  # `read` refers to itself, so its arrays would wait for the collector


def score(
    quantifiers: Sequence[Quantifier],
    head: Head,
    samples: np.ndarray | None,
    point: np.ndarray | None,
    unknown: np.ndarray,
    first_row: int,
) -> list[tuple[Array, Array]]:
    """`calculate` on NumPy arrays. The values are checked, except in the `unknown` rows.

    Our own formulas treat each pixel or token by itself, so large maps are scored in stripes.
    """

    def whole(*outputs: np.ndarray | None) -> list[tuple[Array, Array]]:
        samples, point = for_arithmetic(outputs, unknown, any_order=ours)
        return calculate(quantifiers, head, samples, point, lambda x: head.check(x, first_row))

    largest, axis = (point, 1) if samples is None else (samples, 2)
    assert largest is not None
    ours = all(q._has_our_formula() for q in quantifiers)
    if not ours or largest.ndim < axis + 2 or largest.size <= CHUNK_ELEMENTS:
        return whole(samples, point)
    step = math.ceil(largest.shape[axis] * CHUNK_ELEMENTS / largest.size)
    stripes = [
        whole(
            None if samples is None else samples[:, :, stripe],
            None if point is None else point[:, stripe],
        )
        for stripe in trees.row_slices(largest.shape[axis], step)
    ]
    return trees.map_leaves(lambda *parts: np.concatenate(parts, axis=1), *stripes)


def without_padding(
    apply: Callable[[Array, Array], list[Any]], samples: Array, point: Array, real: Array
) -> list[Any]:
    """`apply(samples, point)`, with NaN, or the class -1, at the positions that are not `real`."""
    if real is None:
        return apply(samples, point)
    xp, rank = namespace(real), len(real.shape)

    def uniform(x: Array, mask: Array) -> Array:
        """Padded outputs may be anything, which would fail the check for probabilities."""
        return None if x is None else only(mask, x, 1 / x.shape[-1])

    def blanked(x: Array) -> Array:
        has_positions = tuple(x.shape[1:rank]) == tuple(real.shape[1:])
        return only(real, x, math.nan if is_float(x) else -1) if has_positions else x

    pairs = apply(uniform(samples, xp.expand_dims(real, 1)), uniform(point, real))
    return trees.map_leaves(blanked, pairs)


def for_arithmetic(outputs: trees.Tree, unknown: np.ndarray, any_order: bool = False) -> trees.Tree:
    """Prepare outputs for formulas: at least single precision, and NaN in the `unknown` rows.

    Arrays with few classes also get a layout in memory in which NumPy reduces over them quickly.

    Args:
        any_order: Allow a still faster layout, in which the rounding of a row's sums may depend on
            the number of rows. Conformal sets cannot allow it: their random draws are a hash of the
            mean probabilities, and so would depend on the batch.
    """

    def convert(array: np.ndarray) -> np.ndarray:
        dtype = np.float64 if array.dtype.itemsize > 4 else np.float32
        if array.shape[-1] > FEW_CLASSES:
            return array.astype(dtype, copy=False)
        if any_order and array.ndim == 3 and len(array) > array.shape[1]:
            return np.asfortranarray(array, dtype)  # so the inner loops run over inputs
        return np.moveaxis(np.ascontiguousarray(np.moveaxis(array, -1, 0), dtype), 0, -1)

    return trees.blank_rows(trees.map_leaves(convert, outputs), unknown)
