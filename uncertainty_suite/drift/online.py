"""MMD on a sliding window, with a threshold set by the expected time to a false alarm."""

import threading
import warnings
from collections.abc import Hashable, Sequence
from dataclasses import KW_ONLY, dataclass
from numbers import Real
from typing import Any, Self

import numpy as np
import pandas as pd

from uncertainty_suite.core.checks import check_count
from uncertainty_suite.core.progress import progress
from uncertainty_suite.drift.base import Detector, takes_extractor_first
from uncertainty_suite.drift.kernels import Kernel, Points, get_kernel, with_lengthscale
from uncertainty_suite.drift.mmd import fit_embedding, mean_kernel
from uncertainty_suite.drift.results import StreamResult
from uncertainty_suite.drift.samples import Sample

_MOST_WORK = 10**7
_LARGEST_WINDOW = 1000
_SIMULATED_ROWS = 3000
_SAME_BASELINE = 1e-4
_FEWEST_RUNS, _MOST_RUNS = 800, 5000
_PAIRS_TO_SIMULATE = 10**8
_STEPS_AT_ONCE = 2**16
_FAR = 2.0  # how far an unseen category or gap moves a row from the others
_WINDOW_LOCK = threading.Lock()  # shared, since a detector with its own could not be pickled


@takes_extractor_first
@dataclass(eq=False, repr=False)
class OnlineMMDDriftDetector(Detector):
    """Watches a stream of independent rows, one at a time.

    The statistic is the unbiased MMD² between the last `window_size` rows and the reference. Rows
    that have not come yet count as no evidence, so a large drift is found before the window fills.

    Args:
        ert: The expected run time: the mean number of rows from a reset to a false alarm. A feature
            extractor may stand first instead, followed by `reducer`.
        window_size: A short window finds large drift sooner, and a long one finds smaller drift.
            The reference needs 5 windows of rows at least, and `ert` is kept best with 50.
        feature_extractor: What turns inputs into the features to compare: a Keras model or layer,
            `ModelFeatures`, `UncertaintyFeatures`, `UntrainedEncoder`, or any function of a batch.
        reducer: A scikit-learn transformer, such as `PCA(2)`. A copy is fitted on a random half of
            the reference, and new rows are compared with the other half.
        seed: With the same seed, two detectors give the same results. With None, `fit` draws one.
        kernel: "gaussian", "exponential", "rational_quadratic", or an object such as
            `GaussianKernel(lengthscale=2)`.
        categorical: Columns of a DataFrame to read as categories although they hold numbers.
        numeric: Columns to test as numbers although they look like IDs or times.

    Attributes:
        threshold_: Found in `fit`, from streams that are simulated by shuffling the reference.

    >>> x = np.random.default_rng(0).normal(size=(1030, 3))
    >>> detector = OnlineMMDDriftDetector(ert=200, window_size=10, seed=0).fit(x[:1000])
    >>> next(result.time for row in x[1000:] + 3 if (result := detector.update(row)).is_drift)
    4
    """

    ert: float = 1000
    window_size: int = 20
    feature_extractor: Any = None
    reducer: Any = None
    seed: int | None = None
    _: KW_ONLY
    kernel: str | Kernel = "gaussian"
    categorical: Sequence[Hashable] = ()
    numeric: Sequence[Hashable] = ()

    tests_gaps = True

    def __post_init__(self) -> None:
        super().__post_init__()
        get_kernel(self.kernel)
        window = check_count("window_size", self.window_size, minimum=2)
        if not isinstance(self.ert, Real) or not window <= self.ert:
            raise ValueError(
                f"ert is the mean number of rows to a false alarm, and must be at least the "
                f"window_size of {window}, got {self.ert!r}."
            )
        if window > _LARGEST_WINDOW or window * self.ert > _MOST_WORK:
            raise ValueError(
                f"The threshold is simulated, so window_size can be at most {_LARGEST_WINDOW:,} "
                f"and ert × window_size at most {_MOST_WORK:,}, got {self.ert} × {window}. For "
                "rarer alarms, test whole batches with KernelMMDDriftDetector."
            )

    def update(self, row: Any) -> StreamResult:
        """Add the next row of the stream to the window, and test the window.

        After an alarm the window slides on; call `reset` to start afresh. Several threads may call
        this method at once.

        Args:
            row: One input with no batch axis or, for a table, a dict or a Series.

        Returns:
            The `statistic`, the `threshold`, `is_drift`, and the `time` in rows since the reset.

        Raises:
            ValueError: If `row` is not one row like the reference's. The window stays as it was.
        """
        self.check_ready()
        sample = self._reduced(self._features_of(self._schema.as_batch(row), "the row"))
        if len(sample) != 1:
            raise ValueError(f"update takes one row, got {len(sample)}. Call it for each row.")
        is_unmarked = self._embedding.has_unmarked_gap(sample)
        return self._push(self._embedded(sample, _FAR * self._kernel.lengthscale * is_unmarked))

    def reset(self) -> Self:
        """Empty the window, set the time to 0, and return this detector."""
        self.check_ready()
        with _WINDOW_LOCK:
            self._time = 0
            size = self._fitted_window_size
            self._rows = np.zeros((size, len(self._points.centre)))
            self._likeness = np.zeros(size)  # each row's mean kernel with the reference
            self._pairs = np.zeros((size, size))
        return self

    def _warn_of_columns(self) -> None:
        super()._warn_of_columns()
        if self._possible_ids:
            warnings.warn(
                f"The reference is sorted by {list(self._possible_ids)}, which may be IDs, and "
                "single rows cannot show that. They are tested as numbers. Drop them if they are "
                "IDs, or else name them in numeric=.",
                stacklevel=4,
            )

    def _embedded(self, sample: Sample, gaps: np.ndarray, own: int = 0) -> np.ndarray:
        """The rows as points, with extra coordinates for what the reference never showed.

        Args:
            gaps: The coordinate for an empty cell in a column that the reference has complete.
            own: 1 for the reference's rows, since each of those is itself in the counts. A category
                is unseen if no other row of the reference has it.
        """
        columns = zip(sample.labels.T, self._counts, strict=False)
        unseen = [[_FAR * (counts.get(x, 0) <= own) for x in column] for column, counts in columns]
        return np.column_stack([self._embedding(sample), *unseen, gaps])

    def _least_reference(self) -> int:
        return 5 * self.window_size

    def _prepare(self, state: Any) -> None:
        count = len(self.reference_)
        self._fitted_window_size = self.window_size  # the threshold holds for this size only
        rng = self._rng("threshold")
        self._embedding = fit_embedding(self, self.reference_)
        counted: Any = self.reference_.labels.T if self.conventions.counts_rare_categories else []
        self._counts = [pd.Series(column).value_counts().to_dict() for column in counted]
        self._points = Points.of(self._embedded(self.reference_, np.zeros(count), own=1))
        self._kernel: Any = with_lengthscale(get_kernel(self.kernel), self._points, rng)
        self.reset()
        self._baseline = mean_kernel(self._points, self._kernel)
        if state is not None:
            self.threshold_, baseline, time, *window = state
            if abs(baseline - self._baseline) < _SAME_BASELINE:
                self._time, (rows, self._likeness, self._pairs) = time, window
                self._rows[:, : rows.shape[1]] = rows  # format 1 has no mark for gaps
                return
            warnings.warn(
                "The reference's features are not those that were saved, as after a change of "
                "reducer. The threshold is set anew, and the window starts empty.",
                stacklevel=4,
            )
        rows = rng.permutation(count)[: max(_SIMULATED_ROWS, self._least_reference())]
        some = self._points.take(rows)
        gram = self._kernel(some.squares(some))
        self.threshold_ = threshold_for(gram, count, self.window_size, float(self.ert), rng)

    def _state(self) -> Any:
        with _WINDOW_LOCK:
            window = [self._rows.copy(), self._likeness.copy(), self._pairs.copy()]
            return [self.threshold_, self._baseline, self._time, *window]

    def _push(self, row: np.ndarray) -> StreamResult:
        """Replace the oldest row. The statistic is the mean of the centred kernel over pairs."""
        likeness = self._kernel(Points.of(row, self._points.centre).squares(self._points)).mean()
        with _WINDOW_LOCK:
            size = len(self._rows)
            slot, time = self._time % size, self._time + 1
            self._time, self._rows[slot], self._likeness[slot] = time, row[0], likeness
            pairs = self._kernel(np.square(self._rows - row).sum(axis=1))
            pairs += self._baseline - self._likeness - likeness
            pairs[slot] = pairs[time:] = 0
            self._pairs[slot] = self._pairs[:, slot] = pairs
            statistic = float(self._pairs.sum()) / (size * (size - 1))
        return StreamResult(statistic, self.threshold_, statistic > self.threshold_, time)


def threshold_for(
    gram: np.ndarray, reference_rows: int, window: int, ert: float, rng: np.random.Generator
) -> float:
    """Find the lowest threshold whose mean time to a false alarm is `ert`, by simulation.

    `gram` is the kernel matrix of some rows of the reference, and each simulated stream (a run) is
    a shuffle of those rows.

    Each run is cut off a little after `ert` steps. The mean run length is then the number of steps
    watched over the number of alarms, and both follow, for every threshold at once, from the
    times at which a run's statistic sets a record.
    """
    pairs = _centred(gram)
    # A window of these rows is compared with the rest of them, and a real one with all the
    # reference. The spread of MMD² goes with 1/n + 1/m.
    scale = (1 + window / reference_rows) / (1 - window / len(gram)) / (window * (window - 1))
    length = int(ert) + 4 * window
    runs = int(np.clip(_PAIRS_TO_SIMULATE // (length * window), _FEWEST_RUNS, _MOST_RUNS))
    at_once = max(1, _STEPS_AT_ONCE // length)
    records = []
    with progress("Simulating streams to set the threshold", runs) as advance:
        for start in range(0, runs, at_once):
            streams = _shuffled_streams(len(gram), min(at_once, runs - start), length, rng)
            records.append(_records(scale * _window_sums(pairs, streams, window)))
            advance(len(streams))
    values, durations, is_last = (np.concatenate(part) for part in zip(*records, strict=True))
    order = np.argsort(values)
    alarms = runs - np.cumsum(is_last[order])
    watched = np.cumsum(durations[order]) + alarms
    threshold = values[order][np.argmax(watched >= ert * alarms)]
    return float(threshold + 1e-5 * abs(threshold) + 1e-9)  # a tie is no alarm


def _centred(gram: np.ndarray) -> np.ndarray:
    """The kernel with a zero diagonal and rows that sum to 0 (Székely and Rizzo, 2014)."""
    count = len(gram)
    np.fill_diagonal(gram, 0)
    means = gram.sum(axis=0) / (count - 2)
    gram += means.sum() / (count - 1) - means
    gram -= means[:, None]
    np.fill_diagonal(gram, 0)
    return gram.astype(np.float32)


def _shuffled_streams(rows: int, runs: int, length: int, rng: np.random.Generator) -> np.ndarray:
    """Shuffles laid end to end, so that a window hardly ever holds a row twice."""
    shuffles = rng.permuted(np.tile(np.arange(rows), (runs * length // rows + 1, 1)), axis=1)
    return shuffles.ravel()[: runs * length].reshape(runs, length)


def _window_sums(pairs: np.ndarray, streams: np.ndarray, window: int) -> np.ndarray:
    """After each step, the sum over ordered pairs of rows in the window."""
    changes = np.zeros(streams.shape)
    offsets = streams * len(pairs)
    for lag in range(1, window):
        values = pairs.take(offsets[:, lag:] + streams[:, :-lag])
        changes[:, lag:] += values
        changes[:, window:] -= values[:, : lag - window]
    return 2 * changes.cumsum(axis=1)


def _records(statistics: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each new maximum of a run: its value, how long it stands, and whether it is the last."""
    highest = np.maximum.accumulate(statistics, axis=1)
    starts = np.flatnonzero(np.diff(highest, axis=1, prepend=-np.inf))
    ends = np.append(starts[1:], highest.size)
    return highest.ravel()[starts], ends - starts, ends % highest.shape[1] == 0
