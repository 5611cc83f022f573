from itertools import combinations

import numpy as np
import pytest
from scipy.spatial.distance import cdist

from uncertainty_suite import drift
from uncertainty_suite.drift import mmd
from uncertainty_suite.drift.kernels import Points

KERNELS = {
    "gaussian": lambda r: np.exp(-(r**2) / 2),
    "exponential": lambda r: np.exp(-r),
    drift.RationalQuadraticKernel(alpha=3): lambda r: (1 + r**2 / 6) ** -3,
}


def gram(rows, profile=KERNELS["gaussian"], scale=None):
    distances = cdist(rows, rows)
    return profile(distances / (scale or np.quantile(distances, 0.5, method="lower")))


def unbiased(kernel, group):
    y = np.isin(np.arange(len(kernel)), group)
    within = [k[~np.eye(len(k), dtype=bool)].mean() for k in (kernel[y][:, y], kernel[~y][:, ~y])]
    return sum(within) - 2 * kernel[y][:, ~y].mean()


@pytest.mark.parametrize("kernel", KERNELS, ids=["gaussian", "exponential", "quadratic"])
@pytest.mark.parametrize(("n", "m"), [(9, 4), (20, 31), (500, 5), (700, 600)])
def test_the_statistic_is_the_unbiased_estimate(kernel, n, m, rng):
    rows = rng.normal(size=(n + m, 5)) + 1e6
    rows[n:] += 0.3
    found = drift.KernelMMDDriftDetector(kernel=kernel).fit(rows[:n]).score(rows[n:])
    assert found == pytest.approx(
        unbiased(gram(rows / rows.std(axis=0), KERNELS[kernel]), range(n)), rel=1e-5
    )


@pytest.mark.parametrize(("total", "size"), [(40, 15), (400, 4), (2400, 900)])
def test_each_relabelling_gets_its_own_statistic(total, size, rng):
    rows = rng.normal(size=(total, 3))
    groups = np.array([rng.choice(total, size, replace=False) for _ in range(3)])
    found = mmd.squared_mmd(Points.of(rows), drift.GaussianKernel(lengthscale=2), groups)
    kernel = gram(rows, scale=2)
    np.testing.assert_allclose(found, [unbiased(kernel, group) for group in groups], atol=2e-8)


def test_p_is_that_of_all_relabellings_also_with_ties():
    rows = np.array([0.0, 0, 0, 0, 1, 2, 0, 1, 1, 2, 2])[:, None]
    kernel = gram(rows)
    everyone = np.array([unbiased(kernel, group) for group in combinations(range(11), 5)])
    exact = np.mean(everyone >= everyone[-1] - 1e-12)
    result = drift.KernelMMDDriftDetector(20000, seed=0).fit(rows[:6]).test(rows[6:])
    assert result.p_value == pytest.approx(exact, abs=0.012)


def test_p_is_never_zero(rng):
    x = rng.normal(size=(60, 3))
    result = drift.KernelMMDDriftDetector(99, alpha=0.01).fit(x[:30]).test(x[30:] + 100)
    assert (result.p_value, result.is_drift) == (0.01, True)


def test_an_alpha_out_of_reach_is_an_error():
    with pytest.raises(ValueError, match="n_perm to at least 999"):
        drift.KernelMMDDriftDetector(n_perm=99, alpha=0.001)


def test_chunks_of_relabellings_change_nothing(rng, monkeypatch):
    x = rng.normal(size=(50, 3))
    detector = drift.KernelMMDDriftDetector(200).fit(x[:30])
    whole = detector.test(x[30:]).p_value
    monkeypatch.setattr(mmd, "_INDICATORS_AT_ONCE", 50 * 7)
    assert detector.test(x[30:]).p_value == whole


def test_one_wild_row_hides_no_drift(rng):
    x = rng.normal(size=(200, 3))
    x[100:] += 1
    x[0] = 1e14
    assert drift.KernelMMDDriftDetector(seed=0).fit(x[:100]).test(x[100:]).p_value == 1 / 1001


def test_too_many_rows_are_refused_at_once():
    with pytest.raises(ValueError, match="at most 250,000"):
        drift.KernelMMDDriftDetector().fit(np.zeros(250_000)).test(np.zeros(5))
