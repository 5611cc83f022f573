"""The least conformity that admits each class to a prediction set."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from uncertainty_suite.calibration.groups import divide
from uncertainty_suite.calibration.ranks import least_inputs, share_rank

ALWAYS = -1e30
"""The threshold of a class that is in every set."""

_ENOUGH_FOR_HALF = 5  # with fewer rows, chance often puts a class's median among the misses
_FEW_TIES = 500  # up to one tie in so many rows, all ties are admitted


class Cut(NamedTuple):
    """The rule by which a class enters a set: a threshold, and a way to break ties.

    A class is admitted if its conformity is above `threshold`. If it is equal, the class is
    admitted if its *place* is at most `last_tied`. The place is `(class − likeliest class) modulo
    classes`. Unlike the class's own number, it differs among the rows of one true class, so it can
    break their ties too.
    """

    threshold: float
    last_tied: int


class CutFinder:
    """Finds cuts for the rows of one fit.

    Args:
        conformity, truth: For each row, the conformity of its true class, and that class.
        place: Gives, for some rows, the place of the true class.
        slack: Gives how far from a threshold a conformity still ties with it.
    """

    def __init__(
        self,
        conformity: np.ndarray,
        truth: np.ndarray,
        classes: int,
        alpha: float,
        place: Callable[[np.ndarray], np.ndarray],
        slack: Callable[[float], float],
    ) -> None:
        self._conformity, self._truth = conformity, truth
        self._classes, self._alpha = classes, alpha
        self._place, self._slack = place, slack

    def cut(self, rows: np.ndarray, share: float) -> Cut:
        """The strictest cut that admits the truth of a new row like these with chance `share`."""
        values = self._conformity if len(rows) == len(self._truth) else self._conformity[rows]
        if (rank := share_rank(len(values), share)) > len(values):
            return Cut(ALWAYS, self._classes)
        threshold = float(np.partition(values, -rank)[-rank])
        admitted = values >= threshold - self._slack(threshold)
        tied = rows[admitted & (values <= threshold + self._slack(threshold))]
        if threshold != 0 and len(tied) <= 1 + len(values) // _FEW_TIES:
            return Cut(threshold, self._classes)
        spare = np.count_nonzero(admitted) - rank
        return Cut(threshold, int(np.sort(self._place(tied))[-1 - spare]))

    def for_all(self, rows: np.ndarray) -> list[Cut]:
        """The same cut for every class, which covers these rows together at `1 − alpha`."""
        return [self.cut(rows, 1 - self._alpha)] * self._classes

    def for_all_and_half_of_each(self, rows: np.ndarray) -> list[Cut]:
        """`for_all`, loosened for each class that it covers at less than half of `1 − alpha`."""
        cuts, half = self.for_all(rows), (1 - self._alpha) / 2
        rows_or_all = slice(None) if len(rows) == len(self._truth) else rows
        truth = self._truth[rows_or_all]
        may_be_missed = self._conformity[rows_or_all] <= cuts[0].threshold
        sizes = np.bincount(truth, minlength=self._classes)
        covered = sizes - np.bincount(truth[may_be_missed], minlength=self._classes)
        is_short = (sizes >= _ENOUGH_FOR_HALF) & (covered < (sizes + 1) * half)
        for number in np.flatnonzero(is_short):
            own = self.cut(rows[truth == number], half)
            cuts[number] = min(cuts[number], own, key=lambda cut: (cut.threshold, -cut.last_tied))
        return cuts

    def for_each(self, rows: np.ndarray) -> tuple[list[Cut], np.ndarray]:
        """A cut for each class, and which classes have so few rows that they share one."""
        is_own, members = divide(self._truth[rows], self._classes, least_inputs(self._alpha))
        *own, shared = (self.cut(rows[each], 1 - self._alpha) for each in members)
        found = iter(own)
        return [next(found) if has_own else shared for has_own in is_own], ~is_own
