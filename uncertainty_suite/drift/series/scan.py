"""The scores of one series, its peaks, and the level that they reach by chance."""

from typing import NamedTuple

import numpy as np
from scipy import ndimage, special

from uncertainty_suite.core.progress import progress
from uncertainty_suite.drift.series import jumps, readouts
from uncertainty_suite.drift.series.reservoir import Reservoir, prepare

_CHANCE = 0.08
_LOOKS_IN_A_WINDOW = 10
_WIDER = 3
_WIDE_DISCOUNT = 0.9  # a second look is a second chance of a false alarm


class Peak(NamedTuple):
    """A candidate change: where it is, its score, and whether it is a break, not a bend."""

    location: int
    score: float
    abrupt: bool


class _Sweep:
    """The read-outs' scores for one length of window, and where each highest score comes from."""

    def __init__(self, length: int, window: int, step: int, reservoir: Reservoir) -> None:
        self.window, self._length, self._step, self._reservoir = window, length, step, reservoir
        self.positions = np.arange(window + reservoir.settling, length - window + 1, step)
        self._channels: list[np.ndarray] = []
        self._found: list[np.ndarray] = []

    def add(self, channel: np.ndarray, rows: np.ndarray) -> tuple[np.ndarray, float]:
        """Score one more channel. Return its first read-out's scores, and their persistence."""
        found, persistence = readouts.readout_scores(rows, self.positions, self.window)
        self._found.append(found)
        self._channels.append(channel)
        return found[0], persistence

    def scores(self, rolling: int) -> np.ndarray:
        """The highest score for each time, as a moving average; 0 near the two ends."""
        scores = np.zeros(self._length)
        if not self._found:
            return scores
        times = np.arange(self.positions[0], self.positions[-1] + 1)
        between = np.interp(times, self.positions, np.max(self._found, axis=(0, 1)))
        scores[times] = ndimage.uniform_filter1d(between, rolling, mode="nearest").clip(0)
        return scores

    def breaks(self, rolling: int, above: float, among: np.ndarray) -> np.ndarray:
        """Each run of scores above a level, if a cut explains it better than a curve; else 0."""
        scores = self.scores(rolling) * _WIDE_DISCOUNT
        kept = np.zeros(self._length)
        for (run,) in ndimage.find_objects(ndimage.label(among & (scores > above))[0]):
            if self.cut(run.start + int(scores[run].argmax())).abrupt:
                kept[run] = scores[run]
        return kept

    def cut(self, time: int) -> readouts.Cut:
        """Where the read-out that scores highest at a time would cut its two windows."""
        at = round((time - self.positions[0]) / self._step)
        found = np.array([scores[:, at] for scores in self._found])
        channel, readout = np.unravel_index(found.argmax(), found.shape)
        start = time - self.window
        rows = self._reservoir.rows(self._channels[channel], start, time + self.window)
        cut, abrupt = readouts.best_cut(rows[: found.shape[1] - 1], int(readout))
        return readouts.Cut(start + cut, abrupt)


class Scan:
    """Compares adjacent windows all along a series of shape `(times, columns)`.

    Each column is a channel. So is their sum, which shows a change in how they move together.
    Besides the windows, short stretches are compared for jumps. Where neither finds anything, so
    are windows three times as long, for the changes that need more evidence.

    Attributes:
        scores: For each time, the highest score of any channel and read-out; 0 near the two ends.
    """

    def __init__(self, values: np.ndarray, window: int, step: int, rolling: int) -> None:
        length = len(values)
        self._window, self._reservoir = window, Reservoir(window)
        self._blur = step + rolling // 2
        self._near = _Sweep(length, window, step, self._reservoir)
        self._positions = self._near.positions
        wide = min(_WIDER * window, length // 3)
        self._far = _Sweep(length, wide, _WIDER * step, self._reservoir)
        channels = _channels(values, window)
        self._fast = np.zeros((max(1, len(channels)), len(self._positions)))
        self._jumps = np.zeros(length)
        with progress("Columns", len(channels)) as advance:
            for index, channel in enumerate(channels):
                rows = self._reservoir.rows(channel)
                self._fast[index], persistence = self._near.add(channel, rows)
                if wide >= 2 * window:
                    self._far.add(channel, rows[:1])
                found = jumps.jump_scores(channel, window, above=self.chance_level * persistence)
                self._jumps = np.maximum(self._jumps, found / persistence)
                advance(1)
        self._of_windows = self._near.scores(rolling)
        close = np.maximum(self._of_windows, self._jumps)
        reach = wide + _WIDER * self._blur
        explained = ndimage.maximum_filter1d(close > self.chance_level, 2 * reach + 1)
        self._of_wide = self._far.breaks(rolling, self.chance_level, ~explained)
        widened = ndimage.maximum_filter1d(self._jumps, rolling)  # so that a plot shows them
        self.scores = np.max([self._of_windows, widened, self._of_wide], axis=0)

    @property
    def chance_level(self) -> float:
        """What the highest score of a stationary series stays under, at least 9 times in 10."""
        span = self._positions[-1] - self._positions[0]
        looks = min(len(self._positions), _LOOKS_IN_A_WINDOW * span / self._window)
        chance = _CHANCE / (looks + _LOOKS_IN_A_WINDOW) / len(self._fast)
        return float(special.chdtri(readouts.DEGREES_OF_FREEDOM, chance))

    def peaks(self, above: float) -> list[Peak]:
        """The peaks above a score, highest first. Windows that hold one make no other."""
        window, side = self._window, jumps.side_of(self._window)
        free, taken = np.ones(len(self.scores), bool), np.zeros(len(self.scores), bool)
        found = []
        is_highest = self._jumps == ndimage.maximum_filter1d(self._jumps, 2 * side + 1)
        for time in np.flatnonzero(is_highest & (self._jumps > above)).tolist():
            found.append(Peak(time, float(self.scores[time]), abrupt=True))
            taken[time], free[self._around(time)] = True, False
        scores = np.maximum(self._of_windows, self._of_wide)
        high = np.flatnonzero(scores > above)
        for time in high[np.argsort(-scores[high], kind="stable")].tolist():
            if not free[time]:
                continue
            sweep = self._far if self._of_wide[time] > self._of_windows[time] else self._near
            location, abrupt = sweep.cut(time)
            if not taken[max(0, location - window // 2) : location + window // 2].any():
                found.append(Peak(location, float(scores[time]), abrupt))
                taken[location] = True
            free[self._around(location, sweep.window)] = False
        return sorted(found, key=lambda peak: -peak.score)

    def threshold(self, peaks: list[Peak], index: float) -> float:
        """Q3 + index × IQR of the scores, and at least the level that they reach by chance.

        The scores around abrupt changes count as ordinary, or many changes would hide each other.
        Where the rest run higher than χ², so does the chance level.
        """
        quiet = np.ones(len(self.scores), bool)
        for peak in peaks:
            quiet[self._around(peak.location)] &= not peak.abrupt
        scores = np.vstack([self._of_windows[self._positions], self._fast])
        scores[:, ~quiet[self._positions]] = readouts.DEGREES_OF_FREEDOM
        first, third = np.quantile(scores[0], [0.25, 0.75])
        usual = np.quantile(scores[1:], 0.75, axis=1).max()
        excess = max(1.0, usual / special.chdtri(readouts.DEGREES_OF_FREEDOM, 0.2))
        return float(max(third + index * (third - first), excess * self.chance_level))

    def _around(self, location: int, window: int = 0) -> slice:
        """The times whose scores a change reaches, through windows, memory and smoothing."""
        reach = max(window, self._window) + self._blur
        return slice(max(0, location - reach), location + reach + self._reservoir.settling)


def _channels(values: np.ndarray, window: int) -> list[np.ndarray]:
    varying = [column for column in values.T if np.ptp(column) > 1e-13 * np.abs(column).max()]
    channels = [prepare(column, window) for column in varying]
    return [*channels, prepare(np.sum(channels, axis=0), window)] if len(channels) > 1 else channels
