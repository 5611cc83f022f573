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
from uncertainty_suite.calibration.conformity import AdaptiveConformity
from uncertainty_suite.calibration.draws import SLACK, hashed_draws
from uncertainty_suite.calibration.groups import (
    check_groups,
    find_groups,
    learn_groups,
    warn_of_small,
)
from uncertainty_suite.calibration.probabilities import unknown_rows
from uncertainty_suite.calibration.ranks import covering_rank, least_inputs, tie_slack
from uncertainty_suite.calibration.reader import Reader
from uncertainty_suite.calibration.thresholds import ALWAYS, Cut, CutFinder
from uncertainty_suite.core import trees
from uncertainty_suite.core.checks import (
    check_count,
    check_fraction,
    check_number,
    check_optional_flag,
)
from uncertainty_suite.core.conventions import VERSION_1
from uncertainty_suite.core.registry import lookup
from uncertainty_suite.metrics.inputs import pick
from uncertainty_suite.metrics.layout import IGNORED
from uncertainty_suite.quantifiers import Head
from uncertainty_suite.quantifiers.arrays import (
    Array,
    SameArray,
    argmax,
    cast_like,
    is_top,
    namespace,
)

_METHODS = {"thr": "thr", "lac": "thr", "aps": "aps", "raps": "raps"}


@dataclass(eq=False, repr=False)
class ConformalClassifier(ClassCalibrator):
    """Sets of classes that hold the true one with probability `1 − alpha`.

    The guarantee is an average over inputs that are drawn like those of `fit`. If a rare class
    matters, pass `by_class=True`.

    >>> probs = [[0.6, 0.3, 0.1]] * 9
    >>> conformal = ConformalClassifier(0.2, "thr").fit(probs, [0] * 7 + [1, 2])
    >>> conformal.predict([[0.5, 0.4, 0.1]])
    array([[ True,  True, False]])

    Args:
        alpha: The share of sets that may miss the truth.
        method: `"thr"` (or `"lac"`) keeps the classes above a probability, and gives the smallest
            sets (Sadinle et al., 2019). `"aps"` adds classes, the likeliest first, up to a total,
            and covers hard inputs better (Romano et al., 2020). `"raps"` is `"aps"` with a
            penalty on long sets (Angelopoulos et al., 2021).
        penalty: What `"raps"` charges for each class after the first `free_classes`.
        free_classes: How many classes `"raps"` admits without a penalty.
        allow_empty: If False, every set holds the likeliest class, which raises the coverage.
        by_class: True covers each class at `1 − alpha`. False covers only all inputs together.
            None covers all inputs together, and each class with at least 5 calibration rows at
            half that level.
        randomized: Whether `"aps"` and `"raps"` admit the class at the boundary by a random draw,
            which follows from the row's probabilities and `seed`. If not, they always admit it.
        model: A model to run on `x`. Without one, `x` holds outputs that you already have.
        num_samples, batch_size, seed, from_logits, handles_nan: See `Calibrator`.
        ignore_class, multi_label, sampled, max_positions: For maps, sequences and multi-label
            outputs. See `Calibrator`.

    Attributes:
        threshold_: The threshold that would cover all inputs together. For `"thr"` it is a
            probability, and for the others the total probability that a set may leave out.
        thresholds_: Those in use: `(groups, classes)`, or `(groups, units, 2)` if multi-label.
        groups_: The groups that have thresholds of their own.
        shared_groups_: The groups that have too few rows, and share the last thresholds.
        shared_classes_: With `by_class=True`, the classes that have too few rows for a threshold
            of their own, in some group. If multi-label, the units with such a class.
    """

    # Files of version 1 have one threshold, and none of these.
    groups_ = thresholds_ = phase_ = None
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
        """Find the thresholds, on data that nothing else was fitted on.

        Classes and groups with too few rows for a threshold of their own are named in a warning.

        Args:
            x: Probabilities or samples of them, or the inputs of `model`.
            labels: The true classes, unless `x` is a data set of `(x, y)` batches.
            groups: A name or number for each input. Each group then has the guarantee by itself.

        Returns:
            This object.

        Raises:
            ValueError: If there are fewer than `1 / alpha − 1` rows, or a row has NaN.
        """
        with self._learning(x, labels) as (reader, _):
            probs, truth = reader.probabilities(), reader.truth()
            covering_rank(len(probs), self.alpha)
            self.classes_ = probs.shape[1]
            self.phase_ = np.random.default_rng(self.seed or 0).random()
            found = learn_groups(groups, reader.count, self.alpha, "all classes")
            self.groups_, self.shared_groups_, members = found
            if reader.inputs is not None:  # the rows are positions, and a group's size is in inputs
                members = [np.flatnonzero(np.isin(reader.inputs, each)) for each in members]
                if groups is not None and len(found.members[-1]) < least_inputs(self.alpha):
                    members[-1] = members[-1][:0]
            self._learn(probs, truth, members)
        return self

    def predict(self, x: Any, groups: ArrayLike | None = None) -> np.ndarray:
        """Give a set of classes for each input.

        Args:
            x: New data, of the kind that `fit` was given.
            groups: The group of each input, if `fit` had groups.

        Returns:
            Booleans of shape `(inputs, ..., classes)`, True for the classes in each set. Several
            sigmoid units give `(inputs, ..., units, 2)`, for absent and present. A row or position
            with NaN or infinity gets all classes, and so does padding.

        Raises:
            ValueError: If the number of classes differs from that of `fit`, or the model changed.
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

    def formula(self, probs: SameArray, groups: Array = None) -> SameArray:
        """`predict` without checks, for use inside a Keras layer or an exported graph.

        Args:
            probs: An array or a tensor `(inputs, ..., units)`, with no axis of samples.
            groups: Each input's position in `groups_`, or `len(groups_)` for any other group.

        Returns:
            The sets, as an array or a tensor likewise.

        Raises:
            ValueError: For `"aps"` and `"raps"` from a file of version 0.1.0.
        """
        if self._hashes_outputs:
            raise ValueError(
                "This was saved by version 0.1.0, whose random draws hash the bits of the "
                "outputs. No formula can repeat those, so fit it again."
            )
        head = Head.SIGMOID if self.layout.multi_label else Head.UNKNOWN
        return self._sets(head.probabilities(probs), self._cuts(), groups)

    @property
    def _hashes_outputs(self) -> bool:
        """Whether it comes from a file of version 1, and so needs `hashed_draws`."""
        return self.conventions == VERSION_1 and self.method != "thr"

    @property
    def _conformity(self) -> AdaptiveConformity:
        """That of `aps` and `raps`. For `thr`, a class's conformity is its probability."""
        penalty = self.penalty if self.method == "raps" else 0.0
        phase = self.phase_ if self.randomized else None
        return AdaptiveConformity(penalty, self.free_classes, phase)

    def _reader(self, x: Any, **options: Any) -> Reader:
        return super()._reader(x, by_keras=self._hashes_outputs, **options)

    def _learn(self, probs: np.ndarray, truth: np.ndarray, members: list[np.ndarray]) -> None:
        """Find the cuts of each group and unit. `members` holds the rows of each group."""
        units, classes = truth[0].size, probs.shape[-1]
        shape, probs, truth = probs.shape[1:], probs.reshape(-1, classes), truth.reshape(-1)
        if self.method == "thr":
            conformity = pick(truth, probs)
        else:
            of_truth = self._conformity.of_truth
            parts = [of_truth(probs[rows], truth[rows]) for rows in row_chunks(probs)]
            conformity = np.concatenate(parts)

        def place(rows: np.ndarray) -> np.ndarray:
            return (truth[rows] - probs[rows].argmax(axis=1)) % classes

        finder = CutFinder(conformity, truth, classes, self.alpha, place, self._slack)
        cuts: list[Cut] = []
        is_shared = np.zeros((len(members), units, classes), bool)
        for group, unit in np.ndindex(len(members), units):
            rows = members[group]
            if units > 1:
                rows = (rows * units + unit)[truth[rows * units + unit] != IGNORED]
            if self.by_class is None:
                cuts += finder.for_all_and_half_of_each(rows)
            elif not self.by_class or not len(rows):
                cuts += finder.for_all(rows)
            else:
                found, is_shared[group, unit] = finder.for_each(rows)
                void = self.ignore_class  # it never has rows, and need not be in every set
                if units == 1 and void is not None and 0 <= void < classes:
                    found[void] = finder.cut(rows, 1 - self.alpha)
                    is_shared[group, unit, void] = False
                cuts += found
        self.thresholds_, self.last_tied_ = (
            np.reshape(each, (-1, *shape)) for each in zip(*cuts, strict=True)
        )
        if len(members) == units == 1 and not self.by_class:
            self.threshold_ = float(self.thresholds_.max())
        else:
            self.threshold_ = finder.cut(np.flatnonzero(truth != IGNORED), 1 - self.alpha).threshold
        self._report_shared(is_shared.reshape(self.thresholds_.shape))

    def _report_shared(self, is_shared: np.ndarray) -> None:
        """Keep and warn of the classes that had too few rows for a threshold of their own."""
        self.shared_classes_ = np.unique(is_shared.nonzero()[1]).tolist()
        kind = "classes" if is_shared.ndim == 2 else "classes of the units"
        is_always = is_shared & (self.thresholds_ == ALWAYS)
        for which, outcome in ((is_always, "are in every set"), (is_shared & ~is_always, None)):
            if which.any():
                warn_of_small(kind, np.unique(which.nonzero()[1]).tolist(), self.alpha, outcome)

    def _slack(self, threshold: Any) -> Any:
        """How far from a threshold a conformity still ties with it, to allow for rounding."""
        if self.conventions == VERSION_1:
            return 0
        return tie_slack(threshold) if self.method == "thr" else 1e-5 * abs(threshold)

    def _cuts(self) -> tuple[np.ndarray, ...]:
        """Arrays with an entry for each group and class, by which `_sets` admits a class.

        The first is the least conformity. If not all ties are admitted, two more follow: the
        highest conformity that still ties, and the last place that is admitted (see `Cut`).
        """
        thresholds = self.thresholds_
        if thresholds is None:
            thresholds = np.full((1, self.classes_), self.threshold_)
        slack = self._slack(thresholds)
        if self.thresholds_ is None or self.last_tied_.min() >= thresholds.shape[-1] - 1:
            return (thresholds - slack,)
        return thresholds - slack, thresholds + slack, self.last_tied_

    def _sets_in_parts(self, probs: np.ndarray, groups: np.ndarray | None) -> np.ndarray:
        """`_sets` for an array, in parts that stay in the processor's cache."""
        cuts = self._cuts()
        if self.method == "thr" and groups is None and len(cuts) == 1:  # a single comparison
            return self._sets(probs, cuts, None)
        hashed = hashed_draws(probs, self.get_learned()) if self._hashes_outputs else None
        sets = np.empty(probs.shape, bool)
        for rows in row_chunks(probs):
            sets[rows] = self._sets(probs[rows], cuts, *trees.take_rows((groups, hashed), rows))
        return sets

    def _sets(
        self, probs: Array, cuts: tuple[np.ndarray, ...], groups: Array, hashed: Array = None
    ) -> Array:
        """The sets of an array or a tensor. `hashed` holds the draws of a file of version 1."""
        xp, classes = namespace(probs), probs.shape[-1]
        # The thresholds get the conformity's type, which for arrays of `aps` and `raps` is float64.
        like = probs if xp is not np or self.method == "thr" else np.empty((0,) * probs.ndim)
        least, *ties = (_of_groups(each, groups, like) for each in cuts)
        is_one_cut = xp is np and not ties and cuts[0].min() == cuts[0].max()
        if self.method == "thr":
            conformity = probs
            sets = probs >= (least.flat[0] if is_one_cut else least)
        else:
            ascending = xp.sort(probs, axis=-1)
            draws = self._conformity.draws(ascending) if hashed is None else hashed
            spare = SLACK if self.randomized and hashed is None else 0.0
            if is_one_cut and probs.ndim == 2:
                sets = self._conformity.at_least(least.flat[0], probs, ascending, draws + spare)
            else:
                conformity = self._conformity.by_class(probs, ascending, draws)
                sets = conformity + spare * probs >= least
        if ties:  # see `Cut`
            highest, last = ties
            top = cast_like(xp.expand_dims(argmax(probs), -1), probs)
            after = cast_like(np.arange(classes), probs) - top
            place = xp.where(after < 0, after + classes, after)
            sets = xp.logical_and(sets, xp.logical_or(conformity > highest, place <= last))
        return sets if self.allow_empty else xp.logical_or(sets, is_top(probs))


def _of_groups(values: np.ndarray, groups: Array, like: Array) -> Array:
    """Each input's row of `values`, in a shape and type to be compared with `like`."""
    xp = namespace(like)
    if groups is None:
        return cast_like(values[0], like)
    found = xp.take(cast_like(values, like), groups, axis=0)
    for _ in range(len(like.shape) - values.ndim):
        found = xp.expand_dims(found, 1)
    return found
