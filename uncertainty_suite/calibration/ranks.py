"""Which of the sorted held-out scores makes a threshold with a conformal guarantee."""

import math
from typing import Any

import numpy as np


def share_rank(inputs: int, share: float) -> int:
    """The least k for which a new score is at most the k-th lowest with probability `share`.

    It is `inputs + 1` if even the highest of so many scores is not enough.
    """
    return max(math.ceil(round((inputs + 1) * share, 8)), 1)


def least_inputs(alpha: float) -> int:
    """The fewest calibration inputs that can give a threshold for `alpha`: 1 / alpha − 1."""
    return math.ceil(round(1 / alpha, 8)) - 1


def covering_rank(inputs: int, alpha: float, name: str = "alpha") -> int:
    """⌈(inputs + 1)(1 − alpha)⌉, counted from 1; or an error if there are too few inputs.

    `name` is what the user calls `alpha`.

    >>> covering_rank(19, 0.1)
    18
    """
    rank = share_rank(inputs, 1 - alpha)
    if rank > inputs:
        raise ValueError(
            f"{name}={alpha:g} needs at least {least_inputs(alpha)} calibration "
            f"inputs, got {inputs}. Add data, or raise {name}."
        )
    return rank


def tie_slack(threshold: Any) -> Any:
    """How far a probability may be from this threshold and still count as equal to it.

    A network rounds differently in each batch, which must not move a row across the threshold.
    """
    return 1e-5 * np.maximum(np.minimum(threshold, 1 - threshold), 0)
