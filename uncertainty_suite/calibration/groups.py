"""A threshold for each group of rows (Mondrian conformal prediction; Vovk et al., 2003).

Groups with too few rows for a threshold of their own share one, which comes last in every array.
A group that `fit` never saw gets that one too.
"""

import warnings
from collections.abc import Sequence
from itertools import compress
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from uncertainty_suite.calibration.ranks import least_inputs

_MOST_NAMED = 10


class Groups(NamedTuple):
    """How `fit` divided its rows.

    Attributes:
        own: The groups that have a threshold of their own, in order. None without groups.
        shared: The others.
        members: The rows of each of `own`, and last those of all others, which may be too few.
    """

    own: list[Any] | None
    shared: list[Any]
    members: list[np.ndarray]


def learn_groups(groups: ArrayLike | None, rows: int, alpha: float, everything: str) -> Groups:
    """Divide the rows of a fit, with a warning that names the groups that are too small.

    >>> learn_groups(["a", "b", "a", "b"], 4, 0.5, "all classes").members[:2]
    [array([0, 2]), array([1, 3])]

    Args:
        groups: A name or number for each of the `rows`, or None.
        everything: For the warning: what a row gets if there is no threshold for it.
    """
    if groups is None:
        return Groups(None, [], [np.arange(rows)])
    names, numbers = _distinct(groups, rows)
    is_own, members = divide(numbers, len(names), least_inputs(alpha))
    own, shared = list(compress(names, is_own)), list(compress(names, ~is_own))
    if shared:
        is_pooled = len(members[-1]) >= least_inputs(alpha)
        warn_of_small("groups", shared, alpha, None if is_pooled else f"get {everything}")
    return Groups(own, shared, members)


def find_groups(
    groups: ArrayLike | None, rows: int | None, own: list[Any] | None, shared: Sequence[Any]
) -> np.ndarray | None:
    """For each new row, the number of its group's `members`. None if there are no groups.

    Args:
        rows: How many rows there are, if that is known.
        own, shared: As `learn_groups` gave them.
    """
    if (groups is None) != (own is None):
        raise ValueError(
            f"This was fitted {'without' if own is None else 'with'} groups. "
            "Pass groups= to both fit and predict, or to neither."
        )
    if groups is None or own is None:
        return None
    names, numbers = _distinct(groups, rows)
    known = dict.fromkeys(shared, len(own)) | {name: index for index, name in enumerate(own)}
    if unseen := [name for name in names if name not in known]:
        warnings.warn(
            f"The groups {listed(unseen)} had no calibration rows, so they are treated like those "
            "that were too small for a threshold of their own.",
            stacklevel=3,
        )
    return np.array([known.get(name, len(own)) for name in names], int)[numbers]


def check_groups(numbers: np.ndarray, rows: int) -> None:
    """Require a group for each of the `rows`, which `find_groups` may not have known."""
    if len(numbers) != rows:
        raise ValueError(
            f"groups must hold one entry for each of the {rows} inputs, got {len(numbers)}."
        )


def divide(numbers: np.ndarray, count: int, least: int) -> tuple[np.ndarray, list[np.ndarray]]:
    """Divide rows by their `numbers`, which run from 0 to `count − 1`.

    Returns:
        For each number, whether at least `least` rows have it. And a list with the rows of each
        such number, and lastly all other rows.
    """
    sizes = np.bincount(numbers, minlength=count)
    is_own = sizes >= least
    places = np.where(is_own, is_own.cumsum() - 1, is_own.sum()).astype(np.min_scalar_type(count))
    return is_own, np.split(places[numbers].argsort(kind="stable"), sizes[is_own].cumsum())


def warn_of_small(kind: str, names: list[Any], alpha: float, outcome: str | None) -> None:
    """Warn that these classes or groups have too few rows, with the `outcome` for them.

    Without an `outcome`, it says that they share one threshold.
    """
    warnings.warn(
        f"The {kind} {listed(names)} have fewer than the {least_inputs(alpha)} calibration rows "
        f"that alpha={alpha:g} needs, so they "
        f"{outcome or 'share one threshold, which promises nothing for each of them'}. "
        "Add rows of theirs, or raise alpha.",
        stacklevel=4,
    )


def listed(names: list[Any]) -> str:
    """The first few names, for a message."""
    more = len(names) - _MOST_NAMED
    return ", ".join(map(repr, names[:_MOST_NAMED])) + (f" and {more} more" if more > 0 else "")


def _distinct(groups: ArrayLike, rows: int | None) -> tuple[list[Any], np.ndarray]:
    """The names, in a form that a file can hold, and the number of each row's name."""
    import pandas as pd

    values = np.asarray(groups, object if isinstance(groups, list | tuple) else None)
    if values.ndim == 0 or values.size != len(values):
        raise ValueError(
            f"groups must hold one name or number for each input, got shape {values.shape}. "
            "Join several attributes into one string."
        )
    check_groups(values, rows or len(values))
    numbers, found = pd.factorize(values.reshape(-1), sort=True)
    if (numbers < 0).any():
        raise ValueError(
            f"groups must hold no missing values, but row {numbers.argmin()} does. "
            "Give those rows a name of their own."
        )
    names = [each.item() if isinstance(each, np.generic) else each for each in pd.Index(found)]
    return [each if isinstance(each, str | int | float) else str(each) for each in names], numbers
