"""The conformity of each class in adaptive prediction sets (`aps` and `raps`).

A class's conformity is higher the more plausible the class is, and a set holds the classes whose
conformity reaches a threshold.
"""

from typing import NamedTuple

import numpy as np

from uncertainty_suite.calibration.draws import smooth_draws
from uncertainty_suite.metrics.inputs import fast_order, pick
from uncertainty_suite.quantifiers.arrays import Array, cast_like, namespace
from uncertainty_suite.quantifiers.output import FEW_CLASSES


class AdaptiveConformity(NamedTuple):
    """The probability of all less likely classes, plus a random part of the class's own.

    That is 1 less the published score. Summed from the small end, it keeps the digits that tell an
    overconfident network's unlikely classes apart. In the methods, `ascending` is each row's
    probabilities in rising order, and `draws` is the random part, from 0 to 1, for each row.

    Attributes:
        penalty: What `raps` takes off for each class after the first `free_classes`; 0 for `aps`.
        phase: That of `smooth_draws`; None to count all of a class's own probability.
    """

    penalty: float
    free_classes: int
    phase: float | None

    def draws(self, ascending: Array) -> Array:
        """The share of a class's own probability that counts, for each row."""
        if self.phase is None:
            return namespace(ascending).ones_like(ascending[..., 0])
        return smooth_draws(ascending[..., -1], ascending[..., -2], self.phase)

    def by_rank(self, ascending: Array, draws: Array) -> Array:
        """The conformity of each class, from the least likely to the likeliest."""
        xp, classes = namespace(ascending), ascending.shape[-1]
        if xp is not np:
            conformity = xp.cumsum(ascending, axis=-1) - ascending * xp.expand_dims(1 - draws, -1)
        else:
            order = fast_order(ascending)
            conformity = np.multiply(ascending, draws[..., None], order=order, dtype=float)
            if classes > FEW_CLASSES:
                conformity[..., 1:] += ascending[..., :-1].cumsum(axis=-1, dtype=np.float64)
            else:  # the same sums, without cumsum's cost for each row
                less_likely = np.zeros(draws.shape)
                for rank in range(1, classes):
                    less_likely += ascending[..., rank - 1]
                    conformity[..., rank] += less_likely
        if self.penalty:
            penalties = self.penalty * np.maximum(np.arange(classes, 0, -1) - self.free_classes, 0)
            conformity -= cast_like(penalties, conformity)
        return conformity

    def by_class(self, probs: Array, ascending: Array, draws: Array) -> Array:
        """The conformity of each class, in the order of `probs`."""
        return namespace(probs).take_along_axis(self.by_rank(ascending, draws), _ranks(probs), -1)

    def of_truth(self, probs: np.ndarray, truth: np.ndarray) -> np.ndarray:
        """The conformity of each row's true class."""
        own = pick(truth, probs)[:, None]
        columns = np.asarray(probs, order=fast_order(probs))
        rank = _count(columns < own)
        if np.count_nonzero(equal := columns == own) > len(probs):  # break ties as `_ranks` does
            rank += _count(equal & (np.arange(probs.shape[1]) > truth[:, None] % probs.shape[1]))
        ascending = np.sort(probs)
        return pick(rank, self.by_rank(ascending, self.draws(ascending)))

    def at_least(
        self, threshold: float, probs: np.ndarray, ascending: np.ndarray, draws: np.ndarray
    ) -> np.ndarray:
        """`by_class(...) >= threshold` for `(rows, classes)` arrays, several times faster.

        With one threshold, a set is the likeliest few classes, so no class needs its rank.
        """
        size = _count(self.by_rank(ascending, draws) >= threshold)
        least = np.where(size > 0, pick(-size, ascending), np.inf)[:, None]
        sets = probs >= least
        if np.count_nonzero(sets) > size.sum():  # break ties as `_ranks` does
            above, equal = probs > least, probs == least
            sets = above | (equal & (equal.cumsum(axis=1) <= (size - _count(above))[:, None]))
        return sets


def _ranks(probs: Array) -> Array:
    """How many classes are less likely than each. Among equals, a lower class ranks higher."""
    xp = namespace(probs)
    order = np.argsort(-probs, kind="stable") if xp is np else xp.argsort(-probs, axis=-1)
    return probs.shape[-1] - 1 - xp.argsort(order, axis=-1)


def _count(flags: np.ndarray) -> np.ndarray:
    """How many flags are set in each row."""
    return np.einsum("nc->n", flags, dtype=np.int32)
