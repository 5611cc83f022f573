import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from sklearn.decomposition import PCA

from uncertainty_suite import drift
from uncertainty_suite.drift import OnlineMMDDriftDetector


def run_length(detector, rows):
    detector.reset()
    return next(result.time for row in rows if (result := detector.update(row)).is_drift)


@pytest.mark.parametrize(("reducer", "width"), [(None, 5), (PCA(2), 300)], ids=["plain", "pca"])
def test_false_alarms_come_after_the_expected_time(reducer, width, rng):
    def rows():
        while True:
            yield from rng.normal(size=(100, width))

    stream, times = rows(), []
    for seed in range(4):
        detector = OnlineMMDDriftDetector(ert=25, window_size=5, reducer=reducer, seed=seed)
        detector.fit(rng.normal(size=(400, width)))
        times += [run_length(detector, stream) for _ in range(45)]
    assert np.mean(times) == pytest.approx(25, rel=0.15)


def test_a_full_window_gives_the_batch_statistic(rng):
    x, kernel = rng.normal(size=(123, 3)), drift.ExpKernel(lengthscale=2)
    detector = OnlineMMDDriftDetector(50, 10, kernel=kernel).fit(x[:100])
    *_, last = map(detector.update, x[100:])
    batch = drift.KernelMMDDriftDetector(kernel=kernel).fit(x[:100])
    assert (last.statistic, last.time) == (pytest.approx(batch.score(x[-10:])), 23)


def test_drift_is_found_within_a_window(rng):
    detector = OnlineMMDDriftDetector(500, 20, seed=0).fit(rng.normal(size=1000))
    assert run_length(detector, rng.normal(2, size=20).tolist()) <= 12


def test_rows_of_a_table(customers):
    detector = OnlineMMDDriftDetector(200, 10, seed=0).fit(customers(500))
    drifted = customers(30, plans=(0, 0, 1), age=70)
    times = {
        run_length(detector, rows)
        for rows in (
            drifted.to_dict("records"),
            (row for _, row in drifted.iterrows()),
            drifted.itertuples(index=False),
            (drifted[row : row + 1] for row in range(30)),
        )
    }
    assert len(times) == 1
    assert times.pop() <= 10


def test_a_constant_stream_is_quiet_until_it_moves():
    detector = OnlineMMDDriftDetector(20, 5).fit(np.full((50, 2), 0.1))
    assert run_length(detector, [[0.1, 0.1]] * 100 + [[1, 1]] * 5) == 102


def test_a_refused_row_changes_nothing(rng):
    x = rng.normal(size=(60, 3))
    first, second = (OnlineMMDDriftDetector(20, 5, seed=1).fit(x[:50]) for _ in range(2))
    for row, message in (([0, np.inf, 0], "column 1"), (x[:2], "one row"), ([1, 2], r"\(3,\)")):
        with pytest.raises(ValueError, match=message):
            first.update(row)
    assert list(map(first.update, x[50:])) == list(map(second.update, x[50:]))


def test_threads_lose_no_step(rng):
    x = rng.normal(size=(700, 3))
    shared, alone = (OnlineMMDDriftDetector(20, 5, seed=1).fit(x[:100]) for _ in range(2))
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(6) as pool:
            results = list(pool.map(shared.update, x[100:]))
    finally:
        sys.setswitchinterval(interval)
    order = np.argsort([result.time for result in results])
    assert [results[row] for row in order] == [*map(alone.update, x[100:][order])]


def test_bad_settings_say_what_is_needed():
    with pytest.raises(ValueError, match="at least 100 rows"):
        OnlineMMDDriftDetector().fit(np.zeros((99, 2)))
    with pytest.raises(ValueError, match="at least the window_size"):
        OnlineMMDDriftDetector(ert=0.05)
    with pytest.raises(ValueError, match="at most 10,000,000"):
        OnlineMMDDriftDetector(ert=10**9)
