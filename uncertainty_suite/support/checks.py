"""Checks of the scalar arguments that recur across the library."""

from numbers import Integral, Real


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
