"""Uniform draws for randomised prediction sets, taken from each row's own probabilities.

A generator that is seeded anew in each call would give the same draw to every input that is
served alone, and coverage would be lost. One that keeps its state would not repeat its answers.
"""

from typing import Any

import numpy as np

from uncertainty_suite.quantifiers.arrays import Array, namespace

_STEEPNESS = 64

SLACK = 1e-3
"""Added to a new row's draw. Rounding moves a draw by less, so it cannot shut out a tie."""


def smooth_draws(top: Array, second: Array, phase: float) -> Array:
    """A number in [0, 1] from each row's two highest probabilities. Higher gives larger sets.

    It is a triangle wave of their log ratio. The wave is steep enough to be as good as random, but
    continuous, so a network's rounding, which differs with the batch, barely moves it. Any fixed
    function of the row keeps the guarantee, since held-out and new rows stay exchangeable.

    Rows that are wholly certain are common and all alike, so they get 1, and never an empty set.
    """
    xp, is_certain = namespace(top), second <= 0
    if xp is np:
        top, second = top.astype(np.float64), second.astype(np.float64)
    margin = xp.log(top) - xp.log(xp.where(is_certain, top, second))
    turns = margin * (_STEEPNESS / 2) + phase
    return xp.where(is_certain, xp.ones_like(top), 2 * xp.abs(turns - xp.round(turns)))


def hashed_draws(probs: np.ndarray, learned: dict[str, Any]) -> np.ndarray:
    """The draws of a version-1 file: a hash of each row's bits, at single precision.

    Rows that were repeated during calibration do not share one draw. The k copies of one get
    1/k, 2/k, ..., 1 in a random order, which for any k covers at least as often as uniform draws.
    """
    salt, repeated = learned["salt_"], learned["repeated_"]
    bits = np.ascontiguousarray(probs, np.float32).view(np.uint32)
    weights = _scramble(np.arange(1, bits.shape[1] + 1, dtype=np.uint64)) | 1
    keys = np.einsum("nc,c->n", bits, weights)
    draws = (_scramble(keys + np.uint64(salt)) >> 11) * 2.0**-53
    if len(repeated):
        common = repeated[repeated.searchsorted(keys).clip(max=len(repeated) - 1)] == keys
        rows = np.random.default_rng(salt).permutation(np.flatnonzero(common))
        rows = rows[keys[rows].argsort(kind="stable")]
        _, first, copies = np.unique(keys[rows], return_index=True, return_counts=True)
        draws[rows] = (np.arange(len(rows)) - first.repeat(copies) + 1) / copies.repeat(copies)
    return draws


def _scramble(x: np.ndarray) -> np.ndarray:
    """The output function of SplitMix64 (Steele et al., 2014)."""
    x = x * np.uint64(0x9E3779B97F4A7C15)
    x = (x ^ (x >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> 27)) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> 31)
