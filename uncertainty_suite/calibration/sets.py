"""Split conformal prediction: sets of classes that hold the truth with probability 1 − alpha.

The guarantee is on average over calibration sets and new inputs that are drawn alike. It says
nothing of one particular input, or of data that has drifted.
"""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from uncertainty_suite.calibration.base import Calibrator, check_classes, covering_rank, row_chunks
from uncertainty_suite.calibration.draws import SLACK, hashed_draws, smooth_draws
from uncertainty_suite.calibration.reader import Reader, unknown_rows
from uncertainty_suite.core.checks import check_count, check_fraction, check_number
from uncertainty_suite.core.conventions import VERSION_1
from uncertainty_suite.core.registry import lookup
from uncertainty_suite.metrics.inputs import as_labels, fast_order, pick
from uncertainty_suite.quantifiers.output import FEW_CLASSES

_METHODS = {"thr": "thr", "lac": "thr", "aps": "aps", "raps": "raps"}


@dataclass(eq=False)
class ConformalClassifier(Calibrator):
    """Sets of classes that hold the true one with probability `1 − alpha`.

    >>> probs = [[0.6, 0.3, 0.1]] * 9
    >>> conformal = ConformalClassifier(0.2, "thr").fit(probs, [0] * 7 + [1, 2])
    >>> conformal.predict([[0.5, 0.4, 0.1]])
    array([[ True,  True, False]])

    Attributes:
        alpha: The share of sets that may miss the truth.
        method: `"thr"` keeps the classes above a probability, and gives the smallest sets
            (Sadinle et al., 2019). `"aps"` adds classes, the likeliest first, up to a total, and
            covers hard inputs better (Romano et al., 2020). `"raps"` is that with a `penalty` on
            each class after the first `free_classes` (Angelopoulos et al., 2021). The last two
            admit the class at the boundary by a draw, which follows from the row's probabilities
            and `seed`.
        allow_empty: If False, an empty set gets the likeliest class, which raises the coverage.
    """

    alpha: float = 0.1
    method: str = "aps"
    penalty: float = 0.1
    free_classes: int = 1
    allow_empty: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        check_fraction("alpha", self.alpha)
        self.method = lookup(self.method, _METHODS, "conformal method")
        check_count("free_classes", self.free_classes, minimum=0)
        check_number("penalty", self.penalty, low=0)

    def fit(self, x: Any, labels: ArrayLike | None = None) -> Self:
        """Learn from probabilities (or the model's inputs) that nothing else was fitted on."""
        with self.learning(x, labels) as (reader, given):
            probs = reader.probabilities()
            truth = as_labels(given.all(), probs)
            rank = covering_rank(len(probs), self.alpha)
            if self.method == "thr":
                conformity = pick(truth, probs)
            else:
                self.phase_ = np.random.default_rng(self.seed or 0).random()
                parts = [self._of_truth(probs[rows], truth[rows]) for rows in row_chunks(probs)]
                conformity = np.concatenate(parts)
            self.threshold_ = float(np.partition(conformity, -rank)[-rank])
            self.classes_ = probs.shape[1]
        return self

    def predict(self, x: Any) -> np.ndarray:
        """Return booleans of shape `(inputs, classes)`: True for the classes in each set.

        A row with NaN or infinity gets all classes.
        """
        probs = check_classes(self.reader(x).probabilities(), self.classes_)
        is_old = self.conventions == VERSION_1
        if self.method == "thr":  # rounding must not shut out a tie with the threshold
            slack = 0 if is_old else 1e-5 * min(self.threshold_, 1 - self.threshold_)
            sets = probs >= probs.dtype.type(self.threshold_ - slack)
        else:
            hashed = hashed_draws(probs, self.get_learned()) if is_old else None
            sets = np.empty(probs.shape, bool)
            for rows in row_chunks(probs):
                ascending = np.sort(probs[rows])
                draws = self._draws(ascending) + SLACK if hashed is None else hashed[rows]
                sets[rows] = self._likeliest(probs[rows], ascending, draws)
        if not self.allow_empty:
            sets[np.arange(len(sets)), probs.argmax(axis=1)] = True
        sets[unknown_rows(probs)] = True
        return sets

    def _reader(self, x: Any, **options: Any) -> Reader:
        hashes_outputs = self.conventions == VERSION_1 and self.method != "thr"
        return super()._reader(x, by_keras=hashes_outputs)

    def _draws(self, ascending: np.ndarray) -> np.ndarray:
        return smooth_draws(ascending[:, -1], ascending[:, -2], self.phase_)

    def _by_rank(self, ascending: np.ndarray, draws: np.ndarray) -> np.ndarray:
        """The conformity of each class: the mass of the less likely ones, and a part of its own.

        That is 1 less the published score. Summed from the small end, it keeps the digits that
        tell an overconfident network's unlikely classes apart.
        """
        conformity = np.multiply(ascending, draws[:, None], order=fast_order(ascending))
        if ascending.shape[1] > FEW_CLASSES:
            conformity[:, 1:] += ascending[:, :-1].cumsum(axis=1, dtype=np.float64)
        else:  # the same sums, without cumsum's cost for each row
            behind = np.zeros(len(ascending))
            for less_likely, column in zip(ascending.T, conformity.T[1:], strict=False):
                behind += less_likely
                column += behind
        if self.method == "raps":
            rank = np.arange(ascending.shape[1], 0, -1)
            conformity -= self.penalty * np.maximum(rank - self.free_classes, 0)
        return conformity

    def _of_truth(self, probs: np.ndarray, truth: np.ndarray) -> np.ndarray:
        own = pick(truth, probs)[:, None]
        columns = np.asarray(probs, order=fast_order(probs))
        behind = _count(columns < own)
        if np.count_nonzero(equal := columns == own) > len(probs):
            behind += _count(equal & (np.arange(probs.shape[1]) > truth[:, None]))
        ascending = np.sort(probs)
        return pick(behind, self._by_rank(ascending, self._draws(ascending)))

    def _likeliest(self, probs: np.ndarray, ascending: np.ndarray, draws: np.ndarray) -> np.ndarray:
        """Conformity falls with rank, so a set is its first few classes; of equals, the lowest."""
        size = _count(self._by_rank(ascending, draws) >= self.threshold_)
        least = np.where(size > 0, pick(-size, ascending), np.inf)[:, None]
        sets = probs >= least
        if np.count_nonzero(sets) > size.sum():
            above, equal = probs > least, probs == least
            sets = above | (equal & (equal.cumsum(axis=1) <= (size - _count(above))[:, None]))
        return sets


def _count(flags: np.ndarray) -> np.ndarray:
    return np.einsum("nc->n", flags, dtype=np.int32)
