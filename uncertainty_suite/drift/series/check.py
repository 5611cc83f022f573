"""Concept drift in time series: the check, its settings and its threshold."""

from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd
from scipy import ndimage

from uncertainty_suite.core.checks import check_count, check_number
from uncertainty_suite.core.display import as_html, as_text
from uncertainty_suite.core.parameters import HasParameters
from uncertainty_suite.data import cells
from uncertainty_suite.drift import samples
from uncertainty_suite.drift.series.segments import Change, Segmentation

_SHORTEST_WINDOW, _USUAL_WINDOW = 10, 100
_SHORTEST_BLOCK = 4
_WEAKEST_LABELLED = 0.8  # labels may lower the threshold to this share of the chance level


class SeriesResult(NamedTuple):
    """The changes in a time series. It unpacks as `drift_score, threshold, locations`.

    Args:
        drift_score: For each time, the evidence for a change there. Higher means clearer.
        threshold: The score above which a change is reported.
        locations: The first index after each change, in ascending order.
    """

    drift_score: np.ndarray
    threshold: float
    locations: list[int]

    def to_frame(self) -> pd.DataFrame:
        """A row for each change, with its `location` and its `drift_score`."""
        locations = np.array(self.locations, int)
        return pd.DataFrame({"location": locations, "drift_score": self.drift_score[locations]})

    def __repr__(self) -> str:
        return as_text(self.to_frame(), [self._summary()]) if self.locations else self._summary()

    def _repr_html_(self) -> str:
        return as_html(self.to_frame(), [self._summary()])

    def _summary(self) -> str:
        count = len(self.locations)
        changes = {0: "No change", 1: "1 change"}.get(count, f"{count} changes")
        return f"{changes} in {len(self.drift_score):,} points (threshold {self.threshold:.1f})."


@dataclass(eq=False, repr=False)
class ConceptDriftCheckTimeSeries(HasParameters):
    """Finds changes of level, slope, spread, cycle, autocorrelation and missing rate in a series.

    Stretches of every length are searched. The score at a time is a penalised likelihood ratio
    (as 2 log) of a change there against the best explanation without one: noise that may be
    correlated, a random walk, a trend, a smooth curve or a cycle. By chance it seldom reaches 24.

    Args:
        window_size: From 10 to a third of the series; by default a tenth of it, up to 100. Changes
            other than jumps keep half a window apart. A pattern that repeats within two windows
            is a cycle, and a longer one if it comes seven times.
        rolling_window: The score is the highest of so many neighbouring times.
        step: The fewest values, and at least 4, from which a spread or a correlation is measured.
            It and `rolling_window` are at most a window, and by default a tenth of one.
        threshold_index: The threshold is Q3 + `threshold_index` × IQR of the scores between the
            changes, and never below what a series with no change reaches by chance.
        need_label: Set the threshold from the known change points given to `concept_check`.

    Attributes:
        threshold_: With `need_label`, the threshold that the last labels gave.

    >>> x = np.random.default_rng(0).normal(size=1000)
    >>> x[600:] += 5
    >>> ConceptDriftCheckTimeSeries().concept_check(x).locations
    [600]
    """

    window_size: int | None = None
    rolling_window: int | None = None
    step: int | None = None
    threshold_index: float = 1.5
    need_label: bool = False

    def __post_init__(self) -> None:
        if self.window_size is not None:
            check_count("window_size", self.window_size, minimum=_SHORTEST_WINDOW)
        window = self.window_size or _USUAL_WINDOW
        for name in ("rolling_window", "step"):
            if (value := getattr(self, name)) is not None and check_count(name, value) > window:
                raise ValueError(
                    f"{name} must be at most the window_size of {window}, got {value}."
                )
        check_number("threshold_index", self.threshold_index, low=0)

    @classmethod
    def for_length(
        cls,
        length: int,
        window_size: int | None = None,
        *,
        rolling_window: int | None = None,
        step: int | None = None,
        threshold_index: float = 1.5,
        need_label: bool = False,
    ) -> Self:
        """Make a check whose defaults are filled in, so that you can read them or keep them fixed.

        Args:
            length: The number of points in the series.
            window_size, rolling_window, step, threshold_index, need_label: As for the class.

        Returns:
            A check in which no setting is None.
        """
        if window_size is None:
            window_size = _window_for(length)
        tenth = max(1, window_size // 10)
        rolling_window, step = (tenth if each is None else each for each in (rolling_window, step))
        return cls(window_size, rolling_window, step, threshold_index, need_label)

    def concept_check(self, data: Any, labels: Any = None) -> SeriesResult:
        """Find the changes in a series.

        Args:
            data: One series `(times,)` or several `(times, columns)`, oldest first. NaN is an
                empty cell.
            labels: With `need_label`: the indices of the known changes, or one 0 or 1 for each
                time. The threshold that finds them best (by F1, within half a window) is taken,
                and kept for later calls without labels.

        Returns:
            `drift_score, threshold, locations`, which `plots.concept_drift` draws.

        Raises:
            ValueError: If the series is shorter than 30 points or three windows, if it holds
                infinity, or if `labels` and `need_label` disagree.
        """
        self.__post_init__()
        values = self._values(data)
        known = self._known_changes(labels, len(values))
        window = self.window_size or _window_for(len(values))
        tenth = window // 10
        segmentation = Segmentation(values, window, max(_SHORTEST_BLOCK, self.step or tenth))
        chance = segmentation.chance_level
        changes, peaks, rest = segmentation.search(
            _WEAKEST_LABELLED * chance if self.need_label else chance
        )
        peaks, rest = ndimage.maximum_filter1d([peaks, rest], self.rolling_window or tenth)
        if known is not None:
            self.threshold_ = _best_threshold(changes, known, window / 2, chance)
        if self.need_label:
            threshold = self.threshold_
        else:
            first, third = np.quantile(rest, [0.25, 0.75])
            threshold = max(chance, float(third + self.threshold_index * (third - first)))
        locations = sorted(change.location for change in changes if change.score > threshold)
        return SeriesResult(np.maximum(peaks, rest), threshold, locations)

    def _values(self, data: Any) -> np.ndarray:
        table = data.to_frame() if isinstance(data, pd.Series) else data
        names = table.columns.tolist() if isinstance(table, pd.DataFrame) else None
        array = samples.as_array(table) if names is None else cells.as_numbers(table)
        if array.ndim not in (1, 2) or 0 in array.shape[1:]:
            raise ValueError(f"Expected the shape (times,) or (times, columns), got {array.shape}.")
        window = self.window_size or _SHORTEST_WINDOW
        if len(array) < 3 * window:
            fits = len(array) >= 3 * _SHORTEST_WINDOW
            remedy = f"a window_size of at most {len(array) // 3}" if fits else "a longer series"
            raise ValueError(
                f"A window of {window} needs a series of at least {3 * window} points, with time "
                f"down the rows, got {len(array)}. Use {remedy}."
            )
        values = samples.checked_numbers(array, "the series", names, gaps=True)
        if np.isnan(values).all():
            raise ValueError("Expected numbers in the series, but every cell is empty.")
        return values.astype(float, copy=False)

    def _known_changes(self, labels: Any, length: int) -> np.ndarray | None:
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


def _window_for(length: int) -> int:
    return min(_USUAL_WINDOW, max(_SHORTEST_WINDOW, length // 10))


def _best_threshold(peaks: list[Change], known: np.ndarray, margin: float, chance: float) -> float:
    """The threshold with the best F1: halfway between the last peak to keep and the next one."""
    unmatched = known.astype(float)
    hits = [0]
    for peak in peaks:
        distances = np.abs(unmatched - peak.location)
        is_hit = distances.size > 0 and distances.min() <= margin
        if is_hit:
            unmatched[distances.argmin()] = np.inf
        hits.append(hits[-1] + is_hit)
    kept = int(np.argmax(np.array(hits) / np.maximum(np.arange(len(hits)) + len(known), 1)))
    scores = [*(peak.score for peak in peaks), _WEAKEST_LABELLED * chance]
    return max(chance, scores[0]) if kept == 0 else (scores[kept - 1] + scores[kept]) / 2
