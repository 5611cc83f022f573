"""Equal values that rounding has parted.

A network or a reducer rounds differently for each size of batch. Where the reference repeats a
value, the same input then lies just beside it in a new batch, which a test would take for drift.
"""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from uncertainty_suite.drift.samples import Sample

_SHARES = 200
_CANCELLING = 100
_ROUNDING = {4: 1e-5, 8: 1e-11}  # by the bytes of a float


@dataclass(frozen=True)
class Ties:
    """Each feature's values that fill about 1% of the reference or more, padded with NaN."""

    levels: np.ndarray
    tolerance: np.ndarray

    @classmethod
    def fit(cls, sample: Sample) -> Self:
        """Find the repeated values. A 0 is left out, since it comes exactly, as from a ReLU."""
        ordered = np.sort(sample.numbers, axis=0)
        marks = ordered[:: max(1, len(ordered) // _SHARES)]
        repeats = (marks[1:] == marks[:-1]) & (marks[1:] != 0)
        repeats[1:] &= ~repeats[:-1]
        levels = np.sort(np.where(repeats, marks[1:], np.nan), axis=0)
        size = np.abs(marks[[len(marks) // 100, -1 - len(marks) // 100]]).max(axis=0)
        if size.size:  # a value near 0 is a difference of usual ones, and has their error
            size = np.clip(np.median(size), size, _CANCELLING * size)
        most = repeats.sum(axis=0).max(initial=0)
        return cls(levels[:most], _ROUNDING[ordered.itemsize] * size)

    def __call__(self, sample: Sample) -> Sample:
        """Move each value that is within rounding of a repeated one onto it."""
        numbers = sample.numbers
        for level in self.levels:
            numbers = np.where(np.abs(numbers - level) <= self.tolerance, level, numbers)
        return replace(sample, numbers=numbers)
