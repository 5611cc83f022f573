"""Split conformal prediction: sets of classes that hold the truth with probability 1 − alpha.

The guarantee is on average over calibration sets and new inputs that are drawn alike. It says
nothing of one particular input, or of data that has drifted.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self, cast

import numpy as np
from numpy.typing import ArrayLike

from uncertainty_suite.calibration.base import (
    ClassCalibrator,
    check_classes,
    has_no_rows,
    row_chunks,
)
from uncertainty_suite.calibration.draws import SLACK, hashed_draws, smooth_draws
from uncertainty_suite.calibration.groups import (
    check_groups,
    find_groups,
    learn_groups,
    warn_of_small,
)
from uncertainty_suite.calibration.ranks import covering_rank, least_inputs, tie_slack
from uncertainty_suite.calibration.reader import Reader, unknown_rows
from uncertainty_suite.calibration.thresholds import ALWAYS, Cut, Cutter
from uncertainty_suite.core import trees
from uncertainty_suite.core.checks import (
    check_count,
    check_fraction,
    check_number,
    check_optional_flag,
)
from uncertainty_suite.core.conventions import VERSION_1
from uncertainty_suite.core.registry import lookup
from uncertainty_suite.metrics.inputs import fast_order, pick
from uncertainty_suite.metrics.layout import IGNORED
from uncertainty_suite.quantifiers import Head
from uncertainty_suite.quantifiers.arrays import Array, argmax, cast_like, is_top, namespace
from uncertainty_suite.quantifiers.output import FEW_CLASSES

_METHODS = {"thr": "thr", "lac": "thr", "aps": "aps", "raps": "raps"}


@dataclass(eq=False, repr=False)
class ConformalClassifier(ClassCalibrator):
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
            each class after the first `free_classes` (Angelopoulos et al., 2021).
        allow_empty: If False, every set holds the likeliest class, which raises the coverage.
        by_class: True covers each class at `1 − alpha`, and False only all inputs together. None
            does the latter, and also covers each class with 5 calibration rows at half that level.
        randomized: Whether `aps` and `raps` admit the class at the boundary by a draw, which
            follows from the row's probabilities and `seed`. If not, they always admit it.
        threshold_: The least conformity that covers all inputs together.
        thresholds_: Those in use: `(groups, classes)`, or `(groups, units, 2)` if multi-label.
        groups_, shared_groups_: The groups with thresholds of their own, and those that have too
            few rows and share the last.
        shared_classes_: With `by_class=True`, the classes that have too few rows for a threshold
            of their own, in some group. If multi-label, the units with such a class.
    """

    # A version-1 file has one threshold, and none of these.
    groups_ = thresholds_ = None
    shared_groups_ = shared_classes_ = cast(Sequence[Any], ())

    alpha: float = 0.1
    method: str = "aps"
    penalty: float = 0.1
    free_classes: int = 1
    allow_empty: bool = True
    by_class: bool | None = None
    randomized: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        check_fraction("alpha", self.alpha)
        self.method = lookup(self.method, _METHODS, "conformal method")
        check_count("free_classes", self.free_classes, minimum=0)
        check_number("penalty", self.penalty, low=0)
        check_optional_flag("by_class", self.by_class)

    def fit(self, x: Any, labels: ArrayLike | None = None, groups: ArrayLike | None = None) -> Self:
        """Learn from probabilities (or the model's inputs) that nothing else was fitted on.

        Args:
            x: Outputs, or the inputs of `model`.
            labels: The true classes, unless `x` is a data set that holds them.
            groups: A name or number for each input. Each group then has the guarantee by itself.

        Raises:
            ValueError: With fewer than `1 / alpha − 1` rows. Classes and groups that have too few
                are named in a warning.
        """
        with self._learning(x, labels) as (reader, _):
            probs, truth = reader.probabilities(), reader.truth()
            covering_rank(len(probs), self.alpha)
            self.classes_, self.phase_ = (
                probs.shape[1],
                np.random.default_rng(self.seed or 0).random(),
            )
            found = learn_groups(groups, reader.count, self.alpha, "all classes")
            self.groups_, self.shared_groups_, members = found
            if reader.inputs is not None:
                members = [np.flatnonzero(np.isin(reader.inputs, each)) for each in members]
                if groups is not None and len(found.members[-1]) < least_inputs(self.alpha):
                    members[-1] = members[-1][:0]
            self._learn(probs, truth, members)
        return self

    def predict(self, x: Any, groups: ArrayLike | None = None) -> np.ndarray:
        """Return booleans of shape `(inputs, ..., classes)`: True for the classes in each set.

        Several sigmoid units give `(inputs, ..., units, 2)`, for absent and present. A row or
        position with NaN or infinity gets all classes, and so does padding.

        Args:
            x: Outputs, or the inputs of `model`.
            groups: The group of each input, if `fit` had groups.
        """
        reader = self._reader_of_new_rows(x)
        if has_no_rows(x):
            return self._no_results(bool, self.classes_, *[2] * self.layout.multi_label)
        numbers = find_groups(groups, None, self.groups_, self.shared_groups_)

        def of_rows(probs: np.ndarray, inputs: Any) -> np.ndarray:
            check_classes(probs, self.classes_)
            if numbers is not None and (isinstance(inputs, slice) or reader.count > len(numbers)):
                check_groups(numbers, reader.count)
            sets = self._sets_in_parts(probs, None if numbers is None else numbers[inputs])
            sets[unknown_rows(probs)] = True
            return sets

        sets = reader.probabilities(of_rows)
        if numbers is not None:
            check_groups(numbers, len(sets))
        return sets

    def formula(self, probs: Array, groups: Array = None) -> Array:
        """`predict` on an array or tensor of probabilities, with no samples and no checks.

        Args:
            probs: `(inputs, ..., units)`, as at `fit`.
            groups: Each input's position in `groups_`, or their number for any other group.
        """
        if self.conventions == VERSION_1 and self.method != "thr":
            raise ValueError(
                "The draws of a file of version 0.1.0 follow from the bits of the outputs, which "
                "no formula can repeat. Fit it again."
            )
        head = Head.SIGMOID if self.layout.multi_label else Head.UNKNOWN
        return self._sets(head.probabilities(probs), self._cuts(), groups)

    def _reader(self, x: Any, **options: Any) -> Reader:
        hashes_outputs = self.conventions == VERSION_1 and self.method != "thr"
        return super()._reader(x, by_keras=hashes_outputs)

    def _learn(self, probs: np.ndarray, truth: np.ndarray, members: list[np.ndarray]) -> None:
        """Find the cuts of each group and unit. `members` holds the rows of each group."""
        units, classes = truth[0].size, probs.shape[-1]
        shape, probs, truth = probs.shape[1:], probs.reshape(-1, classes), truth.reshape(-1)
        if self.method == "thr":
            conformity = pick(truth, probs)
        else:
            parts = [self._of_truth(probs[rows], truth[rows]) for rows in row_chunks(probs)]
            conformity = np.concatenate(parts)

        def place(rows: np.ndarray) -> np.ndarray:
            return (truth[rows] - probs[rows].argmax(axis=1)) % classes

        cutter = Cutter(conformity, truth, classes, self.alpha, place, self._slack)
        cuts: list[Cut] = []
        is_shared = np.zeros((len(members), units, classes), bool)
        for group, unit in np.ndindex(len(members), units):
            rows = members[group]
            if units > 1:
                rows = (rows * units + unit)[truth[rows * units + unit] != IGNORED]
            if self.by_class is None:
                cuts += cutter.for_all_and_half_of_each(rows)
            elif not self.by_class or not len(rows):
                cuts += cutter.for_all(rows)
            else:
                found, is_shared[group, unit] = cutter.for_each(rows)
                void = self.ignore_class  # which needs no coverage
                if units == 1 and void is not None and 0 <= void < classes:
                    found[void] = cutter.cut(rows, 1 - self.alpha)
                    is_shared[group, unit, void] = False
                cuts += found
        self.thresholds_, self.last_tied_ = (
            np.reshape(each, (-1, *shape)) for each in zip(*cuts, strict=True)
        )
        if len(members) == units == 1 and not self.by_class:
            self.threshold_ = float(self.thresholds_.max())
        else:
            self.threshold_ = cutter.cut(np.flatnonzero(truth != IGNORED), 1 - self.alpha).threshold
        self._name_shared(is_shared.reshape(self.thresholds_.shape))

    def _name_shared(self, is_shared: np.ndarray) -> None:
        self.shared_classes_ = np.unique(is_shared.nonzero()[1]).tolist()
        kind = "classes" if is_shared.ndim == 2 else "classes of the units"
        is_always = is_shared & (self.thresholds_ == ALWAYS)
        for which, outcome in ((is_always, "are in every set"), (is_shared & ~is_always, None)):
            if which.any():
                warn_of_small(kind, np.unique(which.nonzero()[1]).tolist(), self.alpha, outcome)

    def _slack(self, threshold: Any) -> Any:
        """Rounding must not shut out a tie with the threshold."""
        if self.conventions == VERSION_1:
            return 0
        return tie_slack(threshold) if self.method == "thr" else 1e-5 * abs(threshold)

    def _cuts(self) -> tuple[np.ndarray, ...]:
        """For each group and class: the least conformity and, if ties are limited, their limits.

        Those are the highest conformity that still ties, and the last place that is admitted.
        """
        thresholds = self.thresholds_
        if thresholds is None:
            thresholds = np.full((1, self.classes_), self.threshold_)
        slack = self._slack(thresholds)
        if self.thresholds_ is None or self.last_tied_.min() >= thresholds.shape[-1] - 1:
            return (thresholds - slack,)
        return thresholds - slack, thresholds + slack, self.last_tied_

    def _sets_in_parts(self, probs: np.ndarray, groups: np.ndarray | None) -> np.ndarray:
        cuts, is_old = self._cuts(), self.conventions == VERSION_1 and self.method != "thr"
        if self.method == "thr" and groups is None and len(cuts) == 1:  # one comparison
            return self._sets(probs, cuts, None)
        hashed = hashed_draws(probs, self.get_learned()) if is_old else None
        sets = np.empty(probs.shape, bool)
        for rows in row_chunks(probs):
            sets[rows] = self._sets(probs[rows], cuts, *trees.take_rows((groups, hashed), rows))
        return sets

    def _sets(
        self, probs: Array, cuts: tuple[np.ndarray, ...], groups: Array, hashed: Array = None
    ) -> Array:
        xp, classes = namespace(probs), probs.shape[-1]
        like = probs if xp is not np or self.method == "thr" else np.empty((0,) * probs.ndim)
        least, *ties = (_of_groups(each, groups, like) for each in cuts)
        is_one_cut = xp is np and not ties and cuts[0].min() == cuts[0].max()
        if self.method == "thr":
            conformity = probs
            sets = probs >= (least.flat[0] if is_one_cut else least)
        else:
            ascending = xp.sort(probs, axis=-1)
            draws = self._draws(ascending) if hashed is None else hashed
            spare = SLACK if self.randomized and hashed is None else 0.0
            if is_one_cut and probs.ndim == 2:
                is_in = self._by_rank(ascending, draws + spare) >= least.flat[0]
                sets = _likeliest(probs, ascending, _count(is_in))
            else:
                conformity = xp.take_along_axis(self._by_rank(ascending, draws), _ranks(probs), -1)
                sets = conformity + spare * probs >= least
        if ties:
            highest, last = ties
            top = cast_like(xp.expand_dims(argmax(probs), -1), probs)
            after = cast_like(np.arange(classes), probs) - top
            place = xp.where(after < 0, after + classes, after)
            sets = xp.logical_and(sets, xp.logical_or(conformity > highest, place <= last))
        return sets if self.allow_empty else xp.logical_or(sets, is_top(probs))

    def _draws(self, ascending: Array) -> Array:
        if not self.randomized:
            return namespace(ascending).ones_like(ascending[..., 0])
        return smooth_draws(ascending[..., -1], ascending[..., -2], self.phase_)

    def _by_rank(self, ascending: Array, draws: Array) -> Array:
        """The conformity of each class: the mass of the less likely ones, and a part of its own.

        That is 1 less the published score. Summed from the small end, it keeps the digits that
        tell an overconfident network's unlikely classes apart.
        """
        xp, classes = namespace(ascending), ascending.shape[-1]
        if xp is not np:
            conformity = xp.cumsum(ascending, axis=-1) - ascending * xp.expand_dims(1 - draws, -1)
        else:
            conformity = np.multiply(
                ascending, draws[..., None], order=fast_order(ascending), dtype=float
            )
            if classes > FEW_CLASSES:
                conformity[..., 1:] += ascending[..., :-1].cumsum(axis=-1, dtype=np.float64)
            else:  # the same sums, without cumsum's cost for each row
                behind = np.zeros(draws.shape)
                for rank in range(1, classes):
                    behind += ascending[..., rank - 1]
                    conformity[..., rank] += behind
        if self.method == "raps":
            penalties = self.penalty * np.maximum(np.arange(classes, 0, -1) - self.free_classes, 0)
            conformity -= cast_like(penalties, conformity)
        return conformity

    def _of_truth(self, probs: np.ndarray, truth: np.ndarray) -> np.ndarray:
        own = pick(truth, probs)[:, None]
        columns = np.asarray(probs, order=fast_order(probs))
        behind = _count(columns < own)
        if np.count_nonzero(equal := columns == own) > len(probs):
            behind += _count(equal & (np.arange(probs.shape[1]) > truth[:, None] % probs.shape[1]))
        ascending = np.sort(probs)
        return pick(behind, self._by_rank(ascending, self._draws(ascending)))


def _of_groups(values: np.ndarray, groups: Array, like: Array) -> Array:
    """Each input's row of `values`, in a shape and type to be compared with `like`."""
    xp = namespace(like)
    if groups is None:
        return cast_like(values[0], like)
    found = xp.take(cast_like(values, like), groups, axis=0)
    for _ in range(len(like.shape) - values.ndim):
        found = xp.expand_dims(found, 1)
    return found


def _ranks(probs: Array) -> Array:
    """How many classes are less likely than each. Of equals, the lowest is the likeliest."""
    xp = namespace(probs)
    order = np.argsort(-probs, kind="stable") if xp is np else xp.argsort(-probs, axis=-1)
    return probs.shape[-1] - 1 - xp.argsort(order, axis=-1)


def _likeliest(probs: np.ndarray, ascending: np.ndarray, size: np.ndarray) -> np.ndarray:
    """The first `size` classes of each row, with no `_ranks`, which are several times slower."""
    least = np.where(size > 0, pick(-size, ascending), np.inf)[:, None]
    sets = probs >= least
    if np.count_nonzero(sets) > size.sum():
        above, equal = probs > least, probs == least
        sets = above | (equal & (equal.cumsum(axis=1) <= (size - _count(above))[:, None]))
    return sets


def _count(flags: np.ndarray) -> np.ndarray:
    return np.einsum("nc->n", flags, dtype=np.int32)
