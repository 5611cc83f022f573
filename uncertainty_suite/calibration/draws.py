"""Uniform draws for randomised prediction sets, taken from each row's own probabilities.

A generator that is seeded anew in each call would give the same draw to every input that is
served alone, and coverage would be lost. One that keeps its state would not repeat its answers.
"""

import numpy as np


def row_keys(probs: np.ndarray) -> np.ndarray:
    """A 64-bit hash of each row, at single precision."""
    bits = np.ascontiguousarray(probs, np.float32).view(np.uint32)
    weights = _scramble(np.arange(1, bits.shape[1] + 1, dtype=np.uint64)) | 1
    return np.einsum("nc,c->n", bits, weights)


def draws_for(keys: np.ndarray, salt: int, repeated: np.ndarray) -> np.ndarray:
    """A number in [0, 1] for each key. Higher draws give larger sets.

    Rows that `repeated` during calibration are too common to share one draw. The k copies of one
    get 1/k, 2/k, ..., 1 in a random order, which for any k covers at least as often as uniform
    draws do.
    """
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
