"""Adaptive sampling: stop for each input once its scores have settled."""

import math
from collections.abc import Callable, Collection
from numbers import Real

import numpy as np

from uncertainty_suite.core import trees
from uncertainty_suite.core.trees import Tree
from uncertainty_suite.quantifiers.arrays import Array
from uncertainty_suite.quantifiers.base import Quantifier
from uncertainty_suite.quantifiers.classification import VariationRatio
from uncertainty_suite.quantifiers.heads import Head
from uncertainty_suite.quantifiers.scoring import Padding, Pair, Scorer

_ROUND = 8  # samples at a time, and the groups of the jackknife


class StoppingRule:
    """Draws samples in rounds until each score's standard error is within `tolerance`.

    Attributes:
        first_samples: What every input gets; None if there is no room to stop early.
    """

    def __init__(self, scorer: Scorer, tolerance: float, most: int) -> None:
        is_number = isinstance(tolerance, Real) and not isinstance(tolerance, bool)
        if not (is_number and tolerance > 0):
            raise ValueError(
                f"tolerance must be a number above 0, such as 0.05, got {tolerance!r}. "
                "Leave it out to draw all samples."
            )
        self._tolerance, self._most = tolerance, most
        self._scorer = scorer.replacing(lambda q: _ExpectedVotes(most) if _counts_votes(q) else q)
        self.first_samples = None
        if scorer.needs_samples:
            self._errors = scorer.replacing(
                lambda q: _StandardError(q) if q.takes_samples else None
            )
            least = max(each.min_samples for each in self._errors.quantifiers)
            first = _ROUND * math.ceil(least / _ROUND)
            self.first_samples = first if first < most else None

    def score(
        self,
        heads: Tree,
        samples: Tree,
        point: Tree,
        valid: np.ndarray | None,
        first_row: int,
        more: Callable[[np.ndarray, range], Tree],
        fixed: Collection[int],
        padding: Padding,
    ) -> list[Pair]:
        """`Scorer.score`, where `more(positions, samples)` serves the inputs that need more.

        `fixed` holds the positions of the outputs that no noise reaches.
        """
        active = np.arange(trees.count_rows(samples))
        valid = np.ones(len(active), bool) if valid is None else valid
        results = self._scorer.score(heads, samples, point, valid, first_row, padding)
        while (count := trees.leaves(samples)[0].shape[1]) < self._most:
            unsettled = np.zeros(len(active), bool)
            masks = trees.take_rows(padding, active)
            for _, errors in self._errors.score(heads, samples, None, valid[active], 0, masks):
                for error in trees.leaves(errors):  # NaN will stay NaN, and so has settled
                    unsettled |= (abs(error) > self._tolerance).any(tuple(range(1, error.ndim)))
            noisy = [x for place, x in enumerate(trees.leaves(samples)) if place not in fixed]
            unsettled |= _all_alike(noisy) & valid[active]  # rare noise has yet to show
            active = active[unsettled]
            if not len(active):
                break
            drawn = more(active, range(count, min(count + _ROUND, self._most)))
            samples = trees.map_leaves(
                lambda *parts: np.concatenate(parts, axis=1),
                trees.take_rows(samples, unsettled),
                drawn,
            )
            its_point, masks = trees.take_rows((point, padding), active)
            better = self._scorer.score(heads, samples, its_point, valid[active], 0, masks)
            for whole, part in zip(trees.leaves(results), trees.leaves(better), strict=True):
                whole[active] = part
        return results


def _all_alike(samples: Tree) -> np.ndarray:
    """For each input, whether some output has had the same value in every sample."""
    alike = [(x == x[:, :1]).all(axis=tuple(range(1, x.ndim))) for x in trees.leaves(samples)]
    return np.any(alike, axis=0)


class _StandardError(Quantifier):
    """The standard error of another quantifier's score, by a jackknife over groups of samples."""

    takes_samples = True

    def __init__(self, quantifier: Quantifier) -> None:
        self._quantifier = quantifier
        self.reads = quantifier.reads
        self.min_samples = math.ceil(quantifier.min_samples * _ROUND / (_ROUND - 1))

    def for_head(self, head: Head) -> Quantifier:
        return _StandardError(self._quantifier.for_head(head))

    def _is_per_position(self) -> bool:
        return self._quantifier._is_per_position()

    def calculate(self, samples: Tree) -> Pair:
        if _counts_votes(self._quantifier):
            error = _vote_error(samples)
            return error, error
        group = np.arange(trees.leaves(samples)[0].shape[1]) % _ROUND
        without = (trees.take_rows(samples, np.s_[:, group != each]) for each in range(_ROUND))
        scores = [self._quantifier.calculate(rest)[1] for rest in without]
        error = trees.map_leaves(lambda *x: math.sqrt(_ROUND - 1) * np.std(x, axis=0), *scores)
        return error, error


def _counts_votes(quantifier: Quantifier) -> bool:
    return type(quantifier) is VariationRatio


class _ExpectedVotes(VariationRatio):
    """The variation ratio to expect of `most` samples, given the first few.

    Counting those alone would give 0 to every input whose dissent is rare.
    """

    def __init__(self, most: int) -> None:
        self._most = most

    def calculate(self, probs: Array) -> tuple[Array, Array]:
        vote, seen = super().calculate(probs)
        if not (undrawn := 1 - probs.shape[1] / self._most):
            return vote, seen
        winner = _mark(vote, probs)
        bound = 2 * np.where(winner, 0, probs).sum(axis=-1).mean(axis=1)  # Markov's inequality
        chance = np.minimum(_chance_of_dissent(probs, winner), bound)
        expected = np.minimum(seen + undrawn * (chance - seen), 1 - 1 / probs.shape[-1])
        return vote, expected.astype(seen.dtype)


def _vote_error(probs: np.ndarray) -> np.ndarray:
    """The binomial error of a share of votes, which is above 0 if all were won narrowly."""
    vote, seen = VariationRatio().calculate(probs)
    dissent = np.minimum(np.maximum(_chance_of_dissent(probs, _mark(vote, probs)), seen), 0.5)
    return np.sqrt(dissent * (1 - dissent) / probs.shape[1])


def _mark(vote: np.ndarray, probs: np.ndarray) -> np.ndarray:
    """Which of the entries of `probs` belong to the class that won the vote."""
    return vote[:, None, ..., None] == np.arange(probs.shape[-1])


def _chance_of_dissent(probs: np.ndarray, winner: np.ndarray) -> np.ndarray:
    """That the next sample votes otherwise, by Student's distribution of the winning log-odds."""
    from scipy.special import stdtr

    count = probs.shape[1]
    odds = np.log(np.maximum(probs, 1e-37))
    margins = np.where(winner, odds, -np.inf).max(-1) - np.where(winner, -np.inf, odds).max(-1)
    spread = margins.std(axis=1, ddof=1) * math.sqrt(1 + 1 / count)
    return stdtr(count - 1, -margins.mean(axis=1) / np.maximum(spread, 1e-12))
