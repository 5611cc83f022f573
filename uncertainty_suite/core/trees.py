"""Nested lists, tuples and dicts of arrays that share their first axis, the rows."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import optree

Tree = Any
"""An array, or nested lists, tuples and dicts of arrays."""

FLOAT32_MAX = float(np.finfo(np.float32).max)


def leaves(tree: Tree) -> list[Any]:
    """The arrays of a tree, in Keras's order: dicts by sorted key."""
    return [tree] if isinstance(tree, np.ndarray) else optree.tree_leaves(tree)


def map_leaves(function: Callable[..., Any], tree: Tree, *others: Tree) -> Tree:
    """Apply `function` to each array, and to whatever stands in its place in `others`."""
    if isinstance(tree, np.ndarray):  # the usual case, in a fifth of the time
        return function(tree, *others)
    return optree.tree_map(function, tree, *others)


def structure(tree: Tree) -> Any:
    """A hashable value that is equal for trees that differ in their leaves alone."""
    return optree.tree_structure(tree)


def shaped_like(tree: Tree, values: Iterable[Any]) -> Tree:
    """Put `values` in the places of the tree's leaves."""
    return optree.tree_structure(tree).unflatten(values)


def count_rows(tree: Tree) -> int:
    """The length of the first axis."""
    return leaves(tree)[0].shape[0]


def take_rows(tree: Tree, rows: Any) -> Tree:
    """Index the first axis of each array."""
    return map_leaves(lambda leaf: leaf[rows], tree)


def pad_rows(array: np.ndarray, rows: int) -> np.ndarray:
    """Lengthen an array to `rows` by repeating its last row, which the model is sure to accept."""
    if len(array) >= rows:
        return array
    if len(array) == 0:
        return np.full((rows, *array.shape[1:]), "" if array.dtype == object else 0, array.dtype)
    return np.concatenate([array, np.repeat(array[-1:], rows - len(array), axis=0)])


def row_slices(rows: int, size: int) -> list[slice]:
    """Consecutive slices of `size` rows that cover `rows`. The last may reach past the end."""
    return [slice(start, start + size) for start in range(0, rows, size)]


def slices_within(tree: Tree, elements: int) -> list[slice]:
    """Slices of the rows that hold about so many `elements` each. No rows give one slice."""
    rows, total = count_rows(tree), sum(leaf.size for leaf in leaves(tree))
    return row_slices(max(rows, 1), max(1, rows * elements // max(1, total)))


def finite_rows(tree: Tree) -> np.ndarray:
    """One bool for each row: whether it is free of NaN and infinity in every array.

    A number that single precision would turn into infinity counts as infinity.
    """
    finite = np.ones(count_rows(tree), dtype=bool)
    for leaf in leaves(tree):
        if leaf.dtype == object:  # text, in which anything else is a gap
            elements = is_text(leaf)
        elif leaf.dtype.kind in "fV":  # V is bfloat16
            elements = np.abs(leaf) <= FLOAT32_MAX if leaf.itemsize > 4 else np.isfinite(leaf)
        else:
            continue
        if not elements.all():
            finite &= elements.all(axis=tuple(range(1, leaf.ndim)))
    return finite


def is_text(array: np.ndarray) -> np.ndarray:
    """Which elements of an array of objects are strings."""
    return np.vectorize(lambda each: isinstance(each, str | bytes), otypes=[bool])(array)


def blank_rows(tree: Tree, rows: np.ndarray) -> Tree:
    """Mark the rows where `rows` is true as unknown: -1 in classes, NaN in all else."""

    def blank(leaf: np.ndarray) -> np.ndarray:
        unknown = np.int8(-1) if leaf.dtype.kind in "iub" else np.float32(np.nan)
        return np.where(rows.reshape(-1, *[1] * (leaf.ndim - 1)), unknown, leaf)

    return map_leaves(blank, tree) if rows.any() else tree


def join_rows(chunks: Iterable[Tree], total: int | None = None) -> Tree:
    """Concatenate chunks. Given the `total` of rows, it needs no memory beyond the result."""
    joined, pieces, start = None, [], 0
    for chunk in chunks:
        if joined is None:
            joined = map_leaves(lambda x: np.empty((total or 0, *x.shape[1:]), x.dtype), chunk)
        stop = start + count_rows(chunk)
        for whole, part in zip(leaves(joined), leaves(chunk), strict=True):
            if whole.shape[1:] != part.shape[1:]:
                raise ValueError(
                    f"Expected results of one shape, but row {start} gives {part.shape[1:]} after "
                    f"{whole.shape[1:]}. Pad the inputs to one length, or make a call for each."
                )
            if total is not None:
                whole[start:stop] = part
        if total is None:
            pieces.append(chunk)
        start = stop
    return map_leaves(lambda *parts: np.concatenate(parts), *pieces) if pieces else joined


def to_numpy(x: Any) -> np.ndarray:
    """A NumPy array from a tensor, a table, a sparse matrix or nested lists."""
    if type(x).__name__ == "EagerTensor":  # TensorFlow's, on which `hasattr` is slow
        return np.asarray(x)
    if isinstance(x, np.ma.MaskedArray) and np.ma.is_masked(x):
        array = np.where(x.mask, np.nan, x.data)
    elif isinstance(x, np.ndarray):
        array = np.asarray(x)
    elif hasattr(x, "iloc"):  # pandas
        array = x.to_numpy()
        if array.dtype == object:
            array = np.where(x.isna(), np.nan, array)
    elif hasattr(x, "detach"):  # PyTorch, whose bfloat16 NumPy cannot read
        narrow = x.is_floating_point() and x.element_size() < 4
        array = (x.float() if narrow else x).detach().cpu().to_dense().numpy()
    elif hasattr(x, "todense"):  # SciPy and JAX
        array = np.asarray(x.todense())
    elif hasattr(x, "dense_shape"):  # TensorFlow
        values = np.asarray(x.values)
        array = np.zeros(np.asarray(x.dense_shape), values.dtype)
        array[tuple(np.asarray(x.indices).T)] = values
    else:
        array = np.asarray(x)
    if array.dtype == object and not is_text(array).any():
        return array.astype(float)
    return array


def row_means(scores: np.ndarray) -> np.ndarray:
    """The mean of each row's scores, less those of padding, which are NaN. NaN if all of them are.

    >>> row_means(np.array([[1, 3, np.nan], [np.nan] * 3]))
    array([ 2., nan])
    """
    is_real, axes = ~np.isnan(scores), tuple(range(1, scores.ndim))
    with np.errstate(invalid="ignore"):
        means = np.where(is_real, scores, 0).sum(axis=axes, dtype=float) / is_real.sum(axis=axes)
    return means.astype(np.result_type(scores, np.float32))
