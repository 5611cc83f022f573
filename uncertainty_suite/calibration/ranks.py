"""Which of some held-out scores bounds a new one."""

import math


def share_rank(inputs: int, share: float) -> int:
    """The least k for which a new score is at most the k-th lowest with chance `share`.

    It is `inputs + 1` if even the highest is not enough.
    """
    return max(math.ceil(round((inputs + 1) * share, 8)), 1)


def covering_rank(inputs: int, alpha: float, name: str = "alpha") -> int:
    """⌈(inputs + 1)(1 − alpha)⌉, counted from 1. `name` is what the user calls `alpha`.

    >>> covering_rank(19, 0.1)
    18
    """
    rank = share_rank(inputs, 1 - alpha)
    if rank > inputs:
        raise ValueError(
            f"{name}={alpha:g} needs at least {math.ceil(round(1 / alpha, 8)) - 1} calibration "
            f"inputs, got {inputs}. Add data, or raise {name}."
        )
    return rank
