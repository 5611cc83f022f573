"""Checks of the arrays that metrics and calibrators take."""

from typing import Literal

import numpy as np
from numpy.typing import ArrayLike

from uncertainty_suite.core.trees import to_numpy
from uncertainty_suite.quantifiers.heads import SUM_TOLERANCE
from uncertainty_suite.quantifiers.output import FEW_CLASSES

_MOST_FLAGS = 2**22  # a flag for each element is the faster check, but takes memory


def as_array(name: str, values: ArrayLike) -> np.ndarray:
    """Return a non-empty array of numbers or booleans, with no copy if `values` is one."""
    try:
        array = to_numpy(values)
        if array.dtype.kind in "OUSMmc":
            raise TypeError(f"its type is {array.dtype}")
        if array.dtype.kind == "V":  # bfloat16
            array = array.astype(np.float32)
    except (TypeError, ValueError) as error:
        raise TypeError(
            f"{name} must be an array of numbers, got a {type(values).__name__} "
            f"that is not one ({error})."
        ) from error
    if array.ndim == 0 or array.size == 0:
        raise ValueError(f"{name} must have at least one row, got shape {array.shape}.")
    return array


def as_numbers(name: str, values: ArrayLike) -> np.ndarray:
    """Return a non-empty array of float32 or float64."""
    array = as_array(name, values)
    if array.dtype in (np.float32, np.float64):
        return array
    return array.astype(np.float64 if array.dtype.kind in "iub" else np.float32)


def is_all_finite(array: np.ndarray) -> bool:
    """Whether a non-empty array is free of NaN and infinity, found with little memory."""
    if array.size <= _MOST_FLAGS:
        return bool(np.isfinite(array).all())
    return bool(np.isfinite(array.min()) and np.isfinite(array.max()))


def as_floats(name: str, values: ArrayLike, infinite: bool = False, hint: str = "") -> np.ndarray:
    """`as_numbers`, with no NaN and, by default, no infinity. A `hint` adds to the error."""
    array = as_numbers(name, values)
    if not is_all_finite(array):
        bad = np.isnan(array) if infinite else ~np.isfinite(array)
        if bad.any():
            rows = np.flatnonzero(bad.reshape(len(array), -1).any(axis=1))
            raise ValueError(
                f"{name} must hold no NaN{'' if infinite else ' or infinity'}, but {len(rows)} of "
                f"{len(array)} rows do, starting with row {rows[0]}. Remove or repair those rows."
                + hint
            )
    return array


def as_column(name: str, values: ArrayLike, infinite: bool = False) -> np.ndarray:
    """Return one number for each input, as `(inputs,)`."""
    return one_each(name, as_floats(name, values, infinite))


def one_each(name: str, array: np.ndarray) -> np.ndarray:
    """Return an array that has one number for each input as `(inputs,)`."""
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


def class_numbers(labels: ArrayLike) -> np.ndarray:
    """Return integers for whole numbers, a column of them, or one-hot rows.

    Other targets stay as they are, but for the axis of a single column.

    >>> class_numbers([[0, 1], [1, 0]]), class_numbers([[2.0], [0.0]]), class_numbers([0.5])
    (array([1, 0]), array([2, 0]), array([0.5]))
    """
    array = to_numpy(labels)
    if array.ndim == 2 and array.shape[1] == 1:
        array = array[:, 0]
    if array.dtype.kind not in "biuf":
        return array
    if array.ndim == 2 and ((array == 0) | (array == 1)).all() and (array.sum(axis=1) == 1).all():
        return array.argmax(axis=1)
    is_whole = array.dtype.kind != "f" or (np.isfinite(array) & (array == np.floor(array))).all()
    return array.astype(np.int64) if is_whole else array


def as_labels(labels: ArrayLike, outputs: np.ndarray) -> np.ndarray:
    """Return `class_numbers`, after checking that each row of `outputs` has a valid one."""
    array, classes = as_floats("labels", labels), outputs.shape[-1]
    check_rows(labels=array, outputs=outputs)
    if array.size != len(array) and array.shape[1:] != (classes,):
        raise ValueError(
            f"labels must have shape ({len(array)},), or ({len(array)}, {classes}) if one-hot, "
            f"got {array.shape}. Labels of tokens or pixels need outputs for each of them."
        )
    numbers = class_numbers(array.reshape(len(array), -1))
    if numbers.ndim != 1:
        raise ValueError(
            f"labels of shape {array.shape} must be one-hot, a single 1 in each row. "
            "Pass class indices, and check the order of the arguments."
        )
    if numbers.dtype.kind == "f" or numbers.min() < 0 or numbers.max() >= classes:
        row = np.isin(numbers, np.arange(classes)).argmin()
        raise ValueError(
            f"labels must be whole numbers from 0 to {classes - 1}, as the outputs have {classes} "
            f"classes, but row {row} is {numbers[row]:g}."
        )
    return numbers


def as_probabilities(probs: ArrayLike, remedy: str = "Apply a softmax first.") -> np.ndarray:
    """Return `(inputs, classes)` probabilities.

    One number for each input is the probability of class 1 of two, and
    `(inputs, samples, classes)` is averaged over the samples.
    """
    array = as_numbers("outputs", probs)
    if not (array.min() >= 0 and array.max() <= 1):
        check_probabilities(as_floats("outputs", array), remedy)
    array = array.reshape(len(array), 1) if array.ndim == 1 else array
    array = array.mean(axis=1) if array.ndim == 3 else array
    if array.shape[1] == 1:
        return np.hstack([(1 - array).clip(0), array])
    totals = np.einsum("nc->n", array)
    row = abs(totals - 1).argmax()
    if abs(totals[row] - 1) > SUM_TOLERANCE:
        raise ValueError(
            f"Expected the probabilities of classes that exclude each other, but row {row} sums "
            f"to {totals[row]:.3g}. Independent sigmoid units need a 0 or 1 for each as "
            "labels, or multi_label=True."
        )
    return array


def check_probabilities(array: np.ndarray, remedy: str) -> None:
    """Require values from 0 to 1. NaN passes."""
    low, high = (extreme.reduce(array, axis=None) for extreme in (np.fmin, np.fmax))
    if low < 0 or high > 1 + 1e-6:
        raise ValueError(
            f"Expected probabilities, but the outputs run from {low:.3g} to {high:.3g}. {remedy}"
        )


def as_targets(name: str, values: ArrayLike, like: np.ndarray) -> np.ndarray:
    """Return `values` in the shape of the outputs `like`, after checking that they are finite."""
    return shaped_like(name, as_floats(name, values), like)


def shaped_like(name: str, array: np.ndarray, like: np.ndarray) -> np.ndarray:
    """Return `array` in the shape of `like`. The shapes may differ only in axes of size 1."""
    check_rows(**{name: array, "outputs": like})
    if np.squeeze(array[0]).shape != np.squeeze(like[0]).shape:
        raise ValueError(
            f"{name} must have shape {like.shape}, like the outputs, got {array.shape}."
        )
    return array.reshape(like.shape)


def as_spread(std: ArrayLike, mean: np.ndarray, finite: bool = True) -> np.ndarray:
    """Return a standard deviation for each element of `mean`, from as many or from one number."""
    values = np.full(mean.shape, std) if np.ndim(std) == 0 else std
    array = shaped_like("std", (as_floats if finite else as_numbers)("std", values), mean)
    if (array < 0).any():
        raise ValueError(
            f"std must not be negative, got {np.nanmin(array):.3g}. "
            "Convert a log-variance with exp(v / 2), and leave as_confidence unset."
        )
    return array


def fast_order(values: np.ndarray) -> Literal["C", "F"]:
    """The memory order in which NumPy is fast along the classes of `(inputs, classes)` values."""
    return "C" if values.shape[1] > FEW_CLASSES else "F"


def pick(classes: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Return the entry of the given class from each row of `(inputs, classes)` values."""
    return values[np.arange(len(values)), classes]
