"""Concept drift in time series: the scores, their peaks, and the level reached by chance."""

from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd
from numpy.lib.stride_tricks import sliding_window_view
from scipy import ndimage, special

from uncertainty_suite.core.checks import check_count, check_number
from uncertainty_suite.core.progress import progress
from uncertainty_suite.data import cells
from uncertainty_suite.drift import samples
from uncertainty_suite.drift.echo_state import (
    DEGREES_OF_FREEDOM,
    Cut,
    Reservoir,
    best_cut,
    prepare,
    readout_scores,
)

_CHANCE = 0.08
_LOOKS_IN_A_WINDOW = 10
_WIDER = 3
_WIDE_DISCOUNT = 0.9  # a second look is a second chance of a false alarm
_SHORTEST_SIDE = 8
_SAME_SHAPE = 0.8
SHORTEST_WINDOW = 10
_MOST_WORK = 2 * 10**9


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
        found, persistence = readout_scores(rows, self.positions, self.window)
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

    def cut(self, time: int) -> Cut:
        """Where the read-out that scores highest at a time would cut its two windows."""
        at = round((time - self.positions[0]) / self._step)
        found = np.array([scores[:, at] for scores in self._found])
        channel, readout = np.unravel_index(found.argmax(), found.shape)
        start = time - self.window
        rows = self._reservoir.rows(self._channels[channel], start, time + self.window)
        cut, abrupt = best_cut(rows[: found.shape[1] - 1], int(readout))
        return Cut(start + cut, abrupt)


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
                found = jump_scores(channel, window, above=self.chance_level * persistence)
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
        return float(special.chdtri(DEGREES_OF_FREEDOM, chance))

    def peaks(self, above: float) -> list[Peak]:
        """The peaks above a score, highest first. Windows that hold one make no other."""
        window, side = self._window, side_of(self._window)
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
        scores[:, ~quiet[self._positions]] = DEGREES_OF_FREEDOM
        first, third = np.quantile(scores[0], [0.25, 0.75])
        usual = np.quantile(scores[1:], 0.75, axis=1).max()
        excess = max(1.0, usual / special.chdtri(DEGREES_OF_FREEDOM, 0.2))
        return float(max(third + index * (third - first), excess * self.chance_level))

    def _around(self, location: int, window: int = 0) -> slice:
        """The times whose scores a change reaches, through windows, memory and smoothing."""
        reach = max(window, self._window) + self._blur
        return slice(max(0, location - reach), location + reach + self._reservoir.settling)


def _channels(values: np.ndarray, window: int) -> list[np.ndarray]:
    varying = [column for column in values.T if np.ptp(column) > 1e-13 * np.abs(column).max()]
    channels = [prepare(column, window) for column in varying]
    return [*channels, prepare(np.sum(channels, axis=0), window)] if len(channels) > 1 else channels


def side_of(window: int) -> int:
    """How many values on each side of a jump must be level."""
    return max(_SHORTEST_SIDE, window // 4)


def jump_scores(values: np.ndarray, window: int, above: float) -> np.ndarray:
    """2 log of the likelihood ratio of two levels to a line or one autoregression, at each jump.

    It is 0 at all other times, where it is not `above` a score, and at the edges of a rhythm.
    A pooled read-out follows a jump at the cost of one bad prediction, and a second jump spoils the
    separate ones. So the windows' own comparison can miss what anyone sees in a plot.
    """
    side = side_of(window)
    clock, last = np.arange(len(values)), np.r_[values[0], values[:-1]]

    def mean(terms: np.ndarray) -> np.ndarray:
        return ndimage.uniform_filter1d(terms, 2 * side)

    def weighted(weights: np.ndarray) -> np.ndarray:
        return ndimage.correlate1d(values, weights / (2 * side * weights.std()))

    ramp = np.arange(2 * side) - side + 0.5
    step, slope = weighted(np.sign(ramp)), weighted(ramp)
    least = 1e-15 * len(values)  # the rounding of the running sums
    spread = mean(values**2) - mean(values) ** 2
    shared = mean(values * last) - mean(values) * mean(last)
    by_last = shared**2 / np.maximum(mean(last**2) - mean(last) ** 2, least)
    of_one = np.maximum(spread - np.maximum(by_last, slope**2), least)
    scores = (2 * side - 3) * np.log(of_one / np.maximum(spread - step**2, least))
    is_peak = (scores > above) & (scores == ndimage.maximum_filter1d(scores, 2 * side + 1))
    is_peak &= (clock >= window) & (clock <= len(values) - window)
    for time in np.flatnonzero(is_peak).tolist():
        is_peak[time] = not _repeats(step, time, window)
    return np.where(is_peak, scores, 0)


def _repeats(steps: np.ndarray, time: int, window: int) -> bool:
    """Whether the steps around a time come again within two windows, as a square wave's do."""
    start = max(0, time - 3 * window)
    stretches = sliding_window_view(steps[start : time + 3 * window], 2 * window)
    lags = np.arange(len(stretches)) + start - (time - window)
    own, others = steps[time - window : time + window], stretches[abs(lags) >= 2 * side_of(window)]
    return bool((others @ own > _SAME_SHAPE * np.maximum(own @ own, (others**2).sum(axis=1))).any())


class SeriesResult(NamedTuple):
    """A score for each time, the threshold, and the first index after each change, ascending."""

    drift_score: np.ndarray
    threshold: float
    locations: list[int]


@dataclass(eq=False)
class ConceptDriftCheckTimeSeries:
    """Finds changes of mean, variance, frequency and autocorrelation in a time series.

    An echo state network is driven through the series. Ridge read-outs of its state predict the
    next value. The score at a time is the likelihood ratio (as 2 log) of two read-outs, fitted on
    the windows before and after it, against one fitted on both. With no drift it is about 4.
    Jumps of level within a window, and changes that take three windows to show, raise it too.

    Args:
        window_size: From 10 to a third of the series. Changes under 1.5 windows apart may merge,
            unless they are sharp jumps.
        rolling_window: The length of a moving average of the score, from 1 to `window_size`.
        step: The distance between the times that are scored, from 1 to `window_size`.
        threshold_index: The threshold is Q3 + `threshold_index` × IQR of the scores, and never
            below what a stationary series reaches by chance. Abrupt changes do not raise it.
        need_label: Set the threshold from the known change points given to `concept_check`.

    Attributes:
        threshold_: With `need_label`, the threshold that the last labels gave.

    >>> x = np.random.default_rng(0).normal(size=1000)
    >>> x[600:] += 5
    >>> ConceptDriftCheckTimeSeries().concept_check(x).locations
    [600]
    """

    window_size: int = 100
    rolling_window: int = 10
    step: int = 10
    threshold_index: float = 1.5
    need_label: bool = False

    def __post_init__(self) -> None:
        check_count("window_size", self.window_size, minimum=SHORTEST_WINDOW)
        for name in ("rolling_window", "step"):
            if check_count(name, getattr(self, name)) > self.window_size:
                raise ValueError(
                    f"{name} must be at most the window_size of {self.window_size}, got "
                    f"{getattr(self, name)}."
                )
        check_number("threshold_index", self.threshold_index, low=0)

    @classmethod
    def for_length(cls, length: int, window_size: int | None = None, **settings: Any) -> Self:
        """A check whose window is a tenth of the series, from 10 to 100, with ten steps in it."""
        if window_size is None:
            window_size = min(100, max(SHORTEST_WINDOW, length // 10))
        tenth = max(1, window_size // 10)
        settings = {"rolling_window": tenth, "step": tenth} | settings
        return cls(window_size, **settings)

    def concept_check(self, data: Any, labels: Any = None) -> SeriesResult:
        """Return `(drift_score, threshold, locations)`. `plots.concept_drift` draws them.

        Args:
            data: One series `(times,)` or several `(times, columns)`, oldest first.
            labels: With `need_label`: the indices of the known changes, or one 0 or 1 for each
                time. The threshold that finds them best (by F1, within half a window) is taken,
                and kept for later calls without labels.
        """
        self.__post_init__()
        values = self._values(data)
        known = self._known(labels, len(values))
        scan = Scan(values, self.window_size, self.step, self.rolling_window)
        if known is not None:
            peaks = scan.peaks(above=0)
            threshold = _best_threshold(peaks, known, self.window_size / 2, scan.chance_level)
            self.threshold_ = threshold
        elif self.need_label:
            peaks, threshold = scan.peaks(self.threshold_), self.threshold_
        else:
            peaks = scan.peaks(scan.chance_level)
            threshold = scan.threshold(peaks, float(self.threshold_index))
        locations = sorted(peak.location for peak in peaks if peak.score > threshold)
        return SeriesResult(scan.scores, threshold, locations)

    def _values(self, data: Any) -> np.ndarray:
        table = data.to_frame() if isinstance(data, pd.Series) else data
        names = table.columns.tolist() if isinstance(table, pd.DataFrame) else None
        array = samples.as_array(table) if names is None else cells.as_numbers(table)
        if array.ndim not in (1, 2) or 0 in array.shape[1:]:
            raise ValueError(f"Expected the shape (times,) or (times, columns), got {array.shape}.")
        if len(array) < 3 * self.window_size:
            fits = len(array) >= 3 * SHORTEST_WINDOW
            remedy = f"a window_size of at most {len(array) // 3}" if fits else "a longer series"
            raise ValueError(
                f"A window of {self.window_size} needs a series of at least {3 * self.window_size} "
                f"points, with time down the rows, got {len(array)}. Use {remedy}."
            )
        if array.size * self.window_size / self.step > _MOST_WORK:
            raise ValueError(
                f"values × window_size / step can be at most {_MOST_WORK:,}, got {array.size:,} × "
                f"{self.window_size} / {self.step}. Use a step of a tenth of the window."
            )
        return samples.checked_numbers(array, "the series", names).astype(float, copy=False)

    def _known(self, labels: Any, length: int) -> np.ndarray | None:
        if labels is None:
            if self.need_label and not hasattr(self, "threshold_"):
                raise ValueError(
                    "With need_label=True, pass the known changes: concept_check(data, labels)."
                )
            return None
        if not self.need_label:
            raise ValueError("Got labels, but need_label is False. Set it to True to use them.")
        known = np.asarray(labels, float).ravel()
        if len(known) == length and np.isin(known, (0, 1)).all():
            return np.flatnonzero(np.diff(known, prepend=0) > 0)
        wrong = known[~((known >= 0) & (known < length) & (known == known.round()))]
        if wrong.size or len(np.unique(known)) < len(known):
            raise ValueError(
                f"labels must be distinct indices from 0 to {length - 1}, or one 0 or 1 for each "
                f"of the {length} times, got {len(known)} values such as {(*wrong, *known)[0]:g}."
            )
        return known


def _best_threshold(peaks: list[Peak], known: np.ndarray, margin: float, chance: float) -> float:
    """Halfway between the last peak to keep and the first to drop, for the highest F1."""
    unmatched = known.astype(float)
    hits = [0]
    for peak in peaks:
        distances = np.abs(unmatched - peak.location)
        is_hit = distances.size > 0 and distances.min() <= margin
        if is_hit:
            unmatched[distances.argmin()] = np.inf
        hits.append(hits[-1] + is_hit)
    kept = int(np.argmax(np.array(hits) / np.maximum(np.arange(len(hits)) + len(known), 1)))
    scores = [*(peak.score for peak in peaks), 0.0]
    return max(chance, scores[0]) if kept == 0 else (scores[kept - 1] + scores[kept]) / 2
