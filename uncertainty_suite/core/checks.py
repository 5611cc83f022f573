"""Checks of the scalar arguments that recur across the library."""

import math
from numbers import Integral, Real
from typing import Any

import numpy as np


def check_count(name: str, value: object, minimum: int = 1) -> int:
    """Return `value` as an int, if it is a whole number of at least `minimum`."""
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(f"{name} must be an integer of at least {minimum}, got {value!r}.")
    if int(value) < minimum:
        raise ValueError(f"{name} must be at least {minimum}, got {value}.")
    return int(value)


def check_fraction(name: str, value: object) -> float:
    """Return `value` as a float, if it lies strictly between 0 and 1."""
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{name} must be a number between 0 and 1, got {value!r}.")
    if not 0 < float(value) < 1:
        raise ValueError(
            f"{name} must lie strictly between 0 and 1, got {value}. Write 5% as 0.05."
        )
    return float(value)


def check_number(
    name: str, value: Any, low: float = -math.inf, high: float = math.inf, *, above: bool = False
) -> Any:
    """Return `value`, if it is a finite number from `low` (or strictly `above` it) to `high`."""
    is_number = isinstance(value, Real) and not isinstance(value, bool)
    is_within = is_number and math.isfinite(value) and low <= float(value) <= high
    if is_within and not (above and value == low):
        return value
    limits = [f"{'above' if above else 'at least'} {low:g}"] if low > -math.inf else []
    limits += [f"at most {high:g}"] if high < math.inf else []
    wanted = ", ".join(["a finite number", *limits])
    raise (ValueError if is_number else TypeError)(f"{name} must be {wanted}, got {value!r}.")


def check_optional_flag(name: str, value: object) -> None:
    """Require True, False or None."""
    if not (value is None or isinstance(value, bool | np.bool_)):
        raise TypeError(f"{name} must be True, False or None, got {value!r}.")


def check_seed(seed: object) -> int | None:
    """Return `seed` as an int, if it is a whole number of at least 0. None stays None."""
    return None if seed is None else check_count("seed", seed, minimum=0)


def check_fits_in_memory(size: int, what: str) -> None:
    """Refuse to load so many bytes, if the machine has fewer."""
    import psutil

    if size > (most := psutil.virtual_memory().total):
        raise ValueError(
            f"{what} takes {size / 2**30:,.0f} GiB, and the limit is this machine's memory, "
            f"{most / 2**30:,.0f} GiB. If the file is not damaged, split it, or save it as .npy, "
            "which is read a part at a time."
        )
