"""Concept drift in time series."""

from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd

from uncertainty_suite.core.checks import check_count, check_number
from uncertainty_suite.data import cells
from uncertainty_suite.drift import samples
from uncertainty_suite.drift.series.scan import Peak, Scan

SHORTEST_WINDOW = 10
_MOST_WORK = 2 * 10**9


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
        return samples.finite_numbers(array, "the series", names).astype(float, copy=False)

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
