"""Cuts a series at its clearest change, and then each part again."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy import ndimage

from uncertainty_suite.core.progress import progress
from uncertainty_suite.core.trees import row_slices
from uncertainty_suite.drift.series.shifts import BEND, JUMP, SIZES, locate, shift_test
from uncertainty_suite.drift.series.signals import Column, Signal

_BASE = 14.5  # lifts the highest scores of a quiet series above 0
_CHANCE = 24.0
_PART_COST = 3.5  # taken off the score of a stretch that is only a part of what is searched
_SHORT_COSTS = {16: 5.0, 32: 3.0}  # and this too if it has few blocks, which often mimic a change
_NEARLY_ALL = 0.8
_SHOCK_DISCOUNT = 5.5
_LONGEST_CYCLE = 60
_STRETCHES_AT_ONCE = 96


class Change(NamedTuple):
    """The first index after a change, its score, and what changed."""

    location: int
    score: float
    kind: str


class _Stretches(NamedTuple):
    """Stretches of one signal and one length. `scores` is `(kinds, stretches, times)`."""

    signal: Signal
    starts: np.ndarray
    size: int
    block: int
    times: np.ndarray
    scores: np.ndarray


class Segmentation:
    """Binary segmentation on overlapping stretches of every scale (seeded intervals).

    Besides the columns, their sum is searched, which shows a change in how they move together.

    Args:
        values: `(times, columns)`, with NaN for an empty cell.
        window: Changes other than jumps of level keep half of it from each other and the ends.
        block: The fewest values from which to measure a spread or a correlation.

    Attributes:
        chance_level: What the highest score of a series with no change seldom exceeds.
    """

    def __init__(self, values: np.ndarray, window: int, block: int) -> None:
        self._length, self._window, self._block = len(values), window, block
        self._columns = [Column.of(column, window) for column in values.T]
        varying = [column.values for column in self._columns if column.floor]
        if len(varying) > 1:
            self._columns.append(Column.of(np.sum(varying, axis=0), window))
        scales = np.clip(1.2 * np.log(len(values) / 100), 0, 5)
        self.chance_level = float(_CHANCE + scales + 2 * np.log(len(self._columns)))

    def search(self, above: float) -> tuple[list[Change], np.ndarray, np.ndarray]:
        """Find all changes whose score exceeds `above`.

        Returns:
            The changes, with the highest score first; for each time, the score of a change nearby;
            and for each time, its score once the series has been cut at all the changes.
        """
        changes, (peaks, rest) = [], np.zeros((2, self._length))
        parts = [(0, self._length, self._columns)]
        with progress("Searching the series for changes", self._length) as advance:
            while parts:
                start, stop, columns = parts.pop()
                best, columns = self._scan(columns, rest[start:stop])
                if best is None or best.scores.max() <= above:
                    advance(stop - start)
                    continue
                rest[start:stop] = 0
                cut, score, kind = self._change(best, peaks[start:stop])
                changes.append(Change(start + cut, score, kind))
                # Only a jump is placed exactly. Around any other change, skip a few values: on the
                # wrong side of the cut they would look like a second change.
                blur = 0 if kind == "level" else min(best.block + 2, cut, stop - start - cut)
                for first, last in ((0, cut - blur), (cut + blur, stop - start)):
                    kept = [each.part(slice(first, last)) for each in columns]
                    parts.append((start + first, start + last, kept))
                advance(2 * blur)
        return sorted(changes, key=lambda change: -change.score), peaks, rest

    def _scan(
        self, columns: list[Column], scores: np.ndarray
    ) -> tuple[_Stretches | None, list[Column]]:
        """Score all stretches of one part of the series, and write each time's best into `scores`.

        Returns:
            The stretches that hold the highest score, and the columns with the cycles found here.
        """
        best, highest, learned = None, -np.inf, []
        for column in columns if len(scores) >= SIZES[0] else []:
            column, signals = column.signals(max(2 * self._window, _LONGEST_CYCLE), self._block)
            learned.append(column)
            for signal in signals:
                for found in self._score(signal):
                    np.maximum.at(scores, found.times, by_time := found.scores.max(axis=0))
                    if by_time.max() > highest:
                        best, highest = found, by_time.max()
        return best, learned

    def _score(self, signal: Signal) -> Iterator[_Stretches]:
        """Score overlapping stretches of one signal, from the shortest to the longest."""
        length = len(signal.values)
        sums = np.r_[0, np.cumsum(signal.values)]
        is_level = signal.name == "level"
        noise_sums = _noise_sums(signal) if is_level else None
        for size, block in _scales(length, signal.block):
            test, span = shift_test(size), size * block
            count = 1 + -(-(length - span) // (span // 2))
            every_start = np.linspace(0, length - span, count).astype(int)
            # A short stretch is one of many, and each of them is a chance of a false alarm.
            offset = _BASE - 2 * np.log(self._length / span)
            if span < _NEARLY_ALL * length:
                offset -= _PART_COST + _SHORT_COSTS.get(size, 0)
            shocks = signal.shocks
            if shocks is not None:
                shocks = ndimage.maximum_filter1d(shocks, 2 * block - 1) - _SHOCK_DISCOUNT
            for some in row_slices(count, _STRETCHES_AT_ONCE):
                starts = every_start[some]
                edges = starts[:, None] + block * np.arange(size + 1)
                blocks = np.diff(sums[edges]) / block
                blocks = np.log(blocks) if signal.is_size else blocks
                times = starts[:, None] + block * test.places
                costs = None if shocks is None else shocks[times]
                scores = test.evidence(blocks, signal.floor**2 / block, costs, bends=is_level)
                if noise_sums is not None:
                    scores /= test.unevenness(np.diff(noise_sums[edges]))
                scores += offset
                is_near_end = np.minimum(times, length - times) < self._window / 2
                scores[(BEND if signal.block == 1 else JUMP) :, is_near_end] = 0
                yield _Stretches(signal, starts, size, block, times, scores)

    def _change(self, found: _Stretches, peaks: np.ndarray) -> tuple[int, float, str]:
        """Place the best change of these stretches exactly, and write its scores into `peaks`.

        Returns:
            Its index, its score, and what changed.
        """
        kind, row, place = map(int, np.unravel_index(found.scores.argmax(), found.scores.shape))
        signal, start, time = found.signal, found.starts[row], found.times[row, place]
        scores, cut = found.scores[kind, row], time
        if found.block > 1:
            values = signal.values[start : start + found.size * found.block]
            values = np.log(values) if signal.is_size else values
            cut = start + locate(values, time - start, 2 * found.block, kind)
        near = np.arange(max(0, cut - self._window // 2), min(len(peaks), cut + self._window // 2))
        around = np.interp(near - cut + time, found.times[row], scores, left=0, right=0)
        peaks[near] = np.maximum(peaks[near], around)
        return int(cut), float(scores[place]), "slope" if kind == BEND else signal.name


def _noise_sums(signal: Signal) -> np.ndarray:
    """The running sum of the noise's variance.

    Each value counts the smaller of the steps before and after it, so that a jump, which makes only
    one large step, does not count as noise.
    """
    steps = np.diff(signal.values, prepend=signal.values[0], append=signal.values[-1])
    squares = np.square(steps - np.median(steps))
    return np.r_[0, np.cumsum(np.minimum(squares[1:], squares[:-1]) + signal.floor**2)]


def _scales(length: int, block: int) -> list[tuple[int, int]]:
    """The numbers of blocks and their lengths, from short stretches to nearly all the values."""
    doubling = [(64, block * 2**power) for power in range((length // block).bit_length())]
    short = [(size, 1) for size in _SHORT_COSTS] if block == 1 else []
    scales = [(size, each) for size, each in short + doubling if size * each < _NEARLY_ALL * length]
    widest = [(size, length // size) for size in SIZES if length // size >= block]
    return scales + sorted(widest[-3:], key=lambda scale: scale[0] * scale[1])[-1:]
