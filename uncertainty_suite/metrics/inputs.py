"""Checks of the arrays that metrics and calibrators take."""

import numpy as np
from numpy.typing import ArrayLike


def as_numbers(name: str, values: ArrayLike, infinite: bool = False) -> np.ndarray:
    """Return a non-empty array of float32 or float64 with no NaN and, by default, no infinity."""
    try:
        array = np.asarray(values)
        if array.dtype.kind in "USMmc":
            raise TypeError(f"its type is {array.dtype}")
        if array.dtype not in (np.float32, np.float64):
            array = array.astype(np.float32 if array.dtype.itemsize == 2 else np.float64)
    except (TypeError, ValueError) as error:
        raise TypeError(
            f"{name} must be an array of numbers, got a {type(values).__name__} "
            f"that is not one ({error})."
        ) from error
    if array.ndim == 0 or array.size == 0:
        raise ValueError(f"{name} must have at least one row, got shape {array.shape}.")
    if not (np.isfinite(array.min()) and np.isfinite(array.max())):
        bad = np.isnan(array) if infinite else ~np.isfinite(array)
        if bad.any():
            rows = np.flatnonzero(bad.reshape(len(array), -1).any(axis=1))
            raise ValueError(
                f"{name} must hold no NaN{'' if infinite else ' or infinity'}, but {len(rows)} of "
                f"{len(array)} rows do, starting with row {rows[0]}. Remove or repair those rows."
            )
    return array


def as_column(name: str, values: ArrayLike, infinite: bool = False) -> np.ndarray:
    """Return one number for each input, as `(inputs,)`."""
    array = as_numbers(name, values, infinite)
    if array.size != len(array):
        raise ValueError(f"{name} must hold one number for each input, got shape {array.shape}.")
    return array.reshape(-1)


def as_flags(name: str, values: ArrayLike) -> np.ndarray:
    """Return one bool for each input, from booleans or zeros and ones."""
    array = as_column(name, values)
    flags = array == 1
    other = ~flags & (array != 0)
    if other.any():
        row = other.argmax()
        raise ValueError(f"{name} must be 0 or 1, but row {row} is {array[row]:g}.")
    return flags


def check_rows(**arrays: np.ndarray) -> None:
    """Require the arrays to have the same length."""
    if len({len(array) for array in arrays.values()}) > 1:
        found = " and ".join(f"{len(array)} rows of {name}" for name, array in arrays.items())
        raise ValueError(f"Expected one row of each for every input, got {found}.")


def as_labels(labels: ArrayLike, outputs: np.ndarray) -> np.ndarray:
    """Return a class index for each row of `outputs`, from indices or one-hot rows."""
    array, classes = as_numbers("labels", labels), outputs.shape[-1]
    check_rows(labels=array, outputs=outputs)
    if array.shape[1:] == (classes,):
        if not (((array == 0) | (array == 1)).all() and (array.sum(axis=1) == 1).all()):
            raise ValueError(
                f"labels of shape {array.shape} must be one-hot, a single 1 in each row. "
                "Pass class indices, and check the order of the arguments."
            )
        return array.argmax(axis=1)
    if array.size != len(array):
        raise ValueError(
            f"labels must have shape ({len(array)},), or ({len(array)}, {classes}) if one-hot, "
            f"got {array.shape}. With a label for each token or pixel, make each one a row."
        )
    array = array.reshape(-1)
    bad = (array < 0) | (array >= classes) | (array != np.floor(array))
    if bad.any():
        raise ValueError(
            f"labels must be whole numbers from 0 to {classes - 1}, as the outputs have {classes} "
            f"classes, but row {bad.argmax()} is {array[bad.argmax()]:g}."
        )
    return array.astype(np.intp)
