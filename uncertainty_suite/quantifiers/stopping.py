"""Adaptive sampling: stop for each input once its scores have settled.

The error of each score is computed by a further quantifier, so it runs wherever the score does: on
the host, or inside a compiled program.
"""

import functools
import math
from collections.abc import Collection, Iterator
from numbers import Real

import numpy as np

from uncertainty_suite.core import trees
from uncertainty_suite.core.trees import Tree
from uncertainty_suite.quantifiers.arrays import (
    Array,
    cast_like,
    mean_and_variance,
    namespace,
    other_axes,
    softmax,
)
from uncertainty_suite.quantifiers.base import Quantifier
from uncertainty_suite.quantifiers.classification import VariationRatio
from uncertainty_suite.quantifiers.heads import Head
from uncertainty_suite.quantifiers.scoring import Pair, Scorer

_GROUPS = 8  # the jackknife splits the samples into so many; each round draws a multiple of it
_MISSED = 0.02  # the accepted chance that a regressor's first round never drops a given unit
_WIDENING, _WIDENED_ERRORS = 16, 3  # chosen on perceptrons for digits; see `_error_of_rare_doubt`


def check_tolerance(tolerance: float) -> None:
    """Refuse anything but a positive number."""
    if isinstance(tolerance, bool) or not (isinstance(tolerance, Real) and tolerance > 0):
        raise ValueError(
            f"tolerance must be a number above 0, such as 0.05, got {tolerance!r}. "
            "Leave it out to draw all samples."
        )


class StoppingRule:
    """Says how many samples to draw in each round, and which inputs need a further one.

    Args:
        scorer: The user's quantifiers.
        tolerance: The error at which an input stops.
        most: The most samples that any input gets.
        fixed: The positions of the outputs that no noise reaches.
        rarest: The chance of the rarest event in the noise, such as a unit's being dropped.

    Attributes:
        scorer: Gives the scores, and their errors, from fewer than `most` samples.
    """

    def __init__(
        self,
        scorer: Scorer,
        tolerance: float,
        most: int,
        fixed: Collection[int],
        rarest: float = 0.5,
    ) -> None:
        def with_error(each: Quantifier) -> list[Quantifier]:
            if not each.takes_samples:
                return [each]
            return [_ExpectedVotes(most) if _counts_votes(each) else each, _Error(each)]

        self._tolerance, self._most = tolerance, most
        self.scorer = scorer.replacing(with_error, _NoNoiseYet(fixed))
        sampling = [each for each in self.scorer.quantifiers if each.takes_samples]
        self._least = max(each.min_samples for each in sampling)
        if any(each.takes_samples and each.reads != "probabilities" for each in scorer.quantifiers):
            # A regressor's value may rest on one unit. Nothing shows that until it is dropped,
            # so the first round must be long enough to drop almost any unit.
            self._least = max(self._least, math.ceil(math.log(_MISSED) / math.log1p(-rarest)))

    def rounds(self) -> Iterator[range]:
        """The numbers of the samples of each round. Later rounds are longer."""
        start, stop = 0, _GROUPS * math.ceil(self._least / _GROUPS)
        while start < self._most:
            yield range(start, min(stop, self._most))
            start, stop = stop, stop + _GROUPS * max(1, stop // (2 * _GROUPS))

    def split(self, pairs: list[Pair]) -> tuple[list[Pair], np.ndarray]:
        """Split the results of `self.scorer` into the user's, and which rows need more samples."""
        results, unsettled = [], np.zeros(trees.count_rows(pairs), bool)
        for quantifier, pair in zip(self.scorer.quantifiers, pairs, strict=True):
            if not isinstance(quantifier, _Error | _NoNoiseYet):
                results.append(pair)
                continue
            for error in trees.leaves(pair[1]):  # NaN will stay NaN, and so has settled
                unsettled |= (abs(error) > self._tolerance).any(axis=other_axes(error))
        return results, unsettled


class _NoNoiseYet(Quantifier):
    """An infinite error while a noisy output has been equal in all samples, so more are drawn."""

    takes_samples = True
    reads = "outputs"

    def __init__(self, fixed: Collection[int]) -> None:
        self._fixed = sorted(fixed)

    def calculate(self, outputs: Tree) -> Pair:
        noisy = [x for place, x in enumerate(trees.leaves(outputs)) if place not in self._fixed]
        xp = namespace(noisy[0])
        alike = (xp.all(xp.equal(x, x[:, :1]), axis=other_axes(x)) for x in noisy)
        error = xp.where(functools.reduce(xp.logical_or, alike), math.inf, 0.0)
        return error, error

    def __repr__(self) -> str:
        return f"_NoNoiseYet({self._fixed})"


class _Error(Quantifier):
    """How far another quantifier's score may be from that of many samples."""

    takes_samples = True

    def __init__(self, quantifier: Quantifier) -> None:
        self._quantifier = quantifier
        self.reads = quantifier.reads
        self.min_samples = math.ceil(quantifier.min_samples * _GROUPS / (_GROUPS - 1))

    def for_head(self, head: Head) -> Quantifier:
        return _Error(self._quantifier.for_head(head))

    def _has_our_formula(self) -> bool:
        return self._quantifier._has_our_formula()

    def calculate(self, samples: Tree) -> Pair:
        if _counts_votes(self._quantifier):
            error = _vote_error(samples)
        elif self.reads == "probabilities":
            errors = self._jackknife(samples), self._error_of_rare_doubt(samples)
            error = trees.map_leaves(namespace(samples).maximum, *errors)
        else:
            error = self._jackknife(samples)
        return error, error

    def _jackknife(self, samples: Tree) -> Tree:
        """The standard error, from the scores without each group of samples in turn."""
        first = trees.leaves(samples)[0]
        xp, size = namespace(first), first.shape[1] // _GROUPS

        def without_each(x: Array) -> Array:
            starts = range(0, x.shape[1], size)
            return xp.concatenate([xp.roll(x, -start, axis=1)[:, size:] for start in starts])

        def error(scores: Array) -> Array:
            by_group = xp.moveaxis(xp.reshape(scores, (_GROUPS, -1, *scores.shape[1:])), 0, 1)
            return xp.sqrt((_GROUPS - 1) * mean_and_variance(by_group)[1])

        rest = trees.map_leaves(without_each, samples)  # the groups become further rows
        return trees.map_leaves(error, self._quantifier.calculate(rest)[1])

    def _error_of_rare_doubt(self, probs: Array) -> Tree:
        """A share of how far the score moves if the logits scatter more widely, to both sides.

        Doubt often rests on one sample in ten. A few samples that all missed it agree in their
        probabilities, so the jackknife finds no error; but their logits still show the scatter.
        """
        xp, logits = namespace(probs), _logits(probs)
        centre = xp.mean(logits, axis=1, keepdims=True)
        reach = (1 + _WIDENING / probs.shape[1]) * (logits - centre)
        widened = softmax(xp.concatenate([centre + reach, centre - reach], axis=1))
        scores = (self._quantifier.calculate(each)[1] for each in (widened, probs))
        return trees.map_leaves(lambda a, b: xp.abs(a - b) / _WIDENED_ERRORS, *scores)


def _counts_votes(quantifier: Quantifier) -> bool:
    return type(quantifier) is VariationRatio


class _ExpectedVotes(VariationRatio):
    """The variation ratio to expect of `most` samples, given the first few.

    Counting those alone would give 0 to every input whose dissent is rare.
    """

    def __init__(self, most: int) -> None:
        self._most = most

    def calculate(self, probs: Array) -> tuple[Array, Array]:
        xp, (vote, seen) = namespace(probs), super().calculate(probs)
        winner, undrawn = _winning_entries(vote, probs), 1 - probs.shape[1] / self._most
        # Markov's inequality: a sample that dissents gives the other classes at least one half.
        bound = 2 * xp.mean(xp.sum(xp.where(winner, 0.0, probs), axis=-1), axis=1)
        chance = xp.minimum(_chance_of_dissent(probs, winner), bound)
        expected = xp.minimum(seen + undrawn * (chance - seen), 1 - 1 / probs.shape[-1])
        return vote, cast_like(expected, seen)


def _vote_error(probs: Array) -> Array:
    """The binomial error of a share of votes. It is above 0 for unanimous but narrow votes."""
    xp, (vote, seen) = namespace(probs), VariationRatio().calculate(probs)
    dissent = xp.minimum(
        xp.maximum(_chance_of_dissent(probs, _winning_entries(vote, probs)), seen), 0.5
    )
    return xp.sqrt(dissent * (1 - dissent) / probs.shape[1])


def _logits(probs: Array) -> Array:
    xp = namespace(probs)
    return xp.log(xp.maximum(probs, 1e-37))


def _winning_entries(vote: Array, probs: Array) -> Array:
    """Which of the entries of `probs` belong to the class that won the vote."""
    xp = namespace(probs)
    return xp.equal(xp.expand_dims(xp.expand_dims(vote, 1), -1), xp.arange(probs.shape[-1]))


def _chance_of_dissent(probs: Array, winner: Array) -> Array:
    """The chance that the next sample votes for another class.

    The winner's lead in logits is taken to follow Student's distribution.
    """
    xp, count, logits = namespace(probs), probs.shape[1], _logits(probs)
    own, other = (xp.where(each, logits, -1e3) for each in (winner, xp.logical_not(winner)))
    mean, variance = mean_and_variance(xp.max(own, axis=-1) - xp.max(other, axis=-1))
    spread = xp.sqrt(variance * ((count + 1) / (count - 1)))
    return student_tail(mean / xp.maximum(spread, 1e-12), count - 1)


def student_tail(t: Array, freedom: int) -> Array:
    """P(T > t) within 0.001, by Wallace's (1959) normal deviate and Page's (1977) logistic form."""
    xp = namespace(t)
    z = xp.sqrt(freedom * xp.log1p(t * t / freedom)) * ((8 * freedom + 1) / (8 * freedom + 3))
    return 1 / (1 + xp.exp(xp.minimum(xp.sign(t) * 1.5976 * z * (1 + 0.04417 * z * z), 80.0)))
