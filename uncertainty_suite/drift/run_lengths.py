"""The threshold at which simulated streams raise a false alarm after the wanted time."""

import numpy as np

from uncertainty_suite.core.progress import progress

_FEWEST_RUNS, _MOST_RUNS = 800, 5000
_PAIRS_TO_SIMULATE = 10**8
_STEPS_AT_ONCE = 2**16


def threshold_for(
    gram: np.ndarray, reference_rows: int, window: int, ert: float, rng: np.random.Generator
) -> float:
    """The lowest threshold whose mean run length is `ert`, given some reference rows' kernel.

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
    with progress("Setting the threshold", runs) as advance:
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
