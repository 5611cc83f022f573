"""The scores of one series, its peaks, and the level that they reach by chance."""

from typing import NamedTuple

import numpy as np
from scipy import ndimage, special

from uncertainty_suite.drift.series import readouts
from uncertainty_suite.drift.series.reservoir import Reservoir, prepare
from uncertainty_suite.support.progress import progress

_CHANCE = 0.08
_LOOKS_IN_A_WINDOW = 10


class Peak(NamedTuple):
    """A candidate change: where it is, its score, and whether it is a break, not a bend."""

    location: int
    score: float
    abrupt: bool


class Scan:
    """Compares adjacent windows all along a series of shape `(times, columns)`.

    Each column is a channel. So is their sum, which shows a change in how they move together.

    Attributes:
        scores: For each time, the highest score of any channel and read-out; 0 near the two ends.
    """

    def __init__(self, values: np.ndarray, window: int, step: int, rolling: int) -> None:
        self._window, self._step, self._reservoir = window, step, Reservoir(window)
        self._positions = np.arange(
            window + self._reservoir.settling, len(values) - window + 1, step
        )
        self._reach = window + step + rolling // 2
        self._channels = _channels(values, window)
        highest = np.zeros(len(self._positions))
        self._source = np.zeros((2, len(highest)), int)
        self._fast = np.zeros((max(1, len(self._channels)), len(highest)))
        with progress("Columns", len(self._channels)) as advance:
            for index, channel in enumerate(self._channels):
                found = readouts.readout_scores(
                    self._reservoir.rows(channel), self._positions, window
                )
                higher = found.max(axis=0) > highest
                highest[higher] = found.max(axis=0)[higher]
                self._source[0, higher], self._source[1, higher] = (
                    index,
                    found.argmax(axis=0)[higher],
                )
                self._fast[index] = found[0]
                advance(1)
        times = np.arange(self._positions[0], self._positions[-1] + 1)
        between = np.interp(times, self._positions, highest)
        self.scores = np.zeros(len(values))
        self.scores[times] = ndimage.uniform_filter1d(between, rolling, mode="nearest").clip(0)

    @property
    def chance_level(self) -> float:
        """What the highest score of a stationary series stays under, at least 9 times in 10."""
        span = self._positions[-1] - self._positions[0]
        looks = min(len(self._positions), _LOOKS_IN_A_WINDOW * span / self._window)
        chance = _CHANCE / (looks + _LOOKS_IN_A_WINDOW) / len(self._fast)
        return float(special.chdtri(readouts.DEGREES_OF_FREEDOM, chance))

    def peaks(self, above: float) -> list[Peak]:
        """The peaks above a score, highest first. Windows that hold one make no other."""
        window = self._window
        free, taken = np.ones(len(self.scores), bool), np.zeros(len(self.scores), bool)
        high = np.flatnonzero(self.scores > above)
        found = []
        for time in high[np.argsort(-self.scores[high], kind="stable")].tolist():
            if not free[time]:
                continue
            channel, readout = self._source[:, round((time - self._positions[0]) / self._step)]
            rows = self._reservoir.rows(self._channels[channel], time - window, time + window)
            split = readouts.best_split(rows, readout)
            location = time - window + split.cut
            if not taken[max(0, location - window // 2) : location + window // 2].any():
                found.append(Peak(location, float(self.scores[time]), split.abrupt))
                taken[location] = True
            free[self._around(location)] = False
        return found

    def threshold(self, peaks: list[Peak], index: float) -> float:
        """Q3 + index × IQR of the scores, and at least the level that they reach by chance.

        The scores around abrupt changes are left out, or many changes would hide each other.
        Where the rest run higher than χ², so does the chance level.
        """
        quiet = np.ones(len(self.scores), bool)
        for peak in peaks:
            quiet[self._around(peak.location)] &= not peak.abrupt
        kept = quiet[self._positions]
        if not kept.any():
            return self.chance_level
        first, third = np.quantile(self.scores[self._positions[kept]], [0.25, 0.75])
        usual = np.quantile(self._fast[:, kept], 0.75, axis=1).max()
        excess = max(1.0, usual / special.chdtri(readouts.DEGREES_OF_FREEDOM, 0.2))
        return float(max(third + index * (third - first), excess * self.chance_level))

    def _around(self, location: int) -> slice:
        """The times whose scores a change reaches, through windows, memory and smoothing."""
        stop = location + self._reach + self._reservoir.settling
        return slice(max(0, location - self._reach), stop)


def _channels(values: np.ndarray, window: int) -> list[np.ndarray]:
    varying = [column for column in values.T if np.ptp(column) > 1e-13 * np.abs(column).max()]
    channels = [prepare(column, window) for column in varying]
    return [*channels, prepare(np.sum(channels, axis=0), window)] if len(channels) > 1 else channels
