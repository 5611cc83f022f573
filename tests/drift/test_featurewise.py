import numpy as np
import pandas as pd
import pytest
from scipy import stats

from uncertainty_suite.drift import KSDriftDetector


@pytest.mark.parametrize(("n", "m"), [(50, 50), (200, 13), (17, 120)])
@pytest.mark.parametrize("decimals", [0, 9], ids=["ties", "distinct"])
def test_features_agree_with_scipy(n, m, decimals, rng):
    x = rng.normal(size=(n, 12)).round(decimals)
    y = (rng.normal(size=(m, 12)) + np.linspace(-1.5, 1.5, 12)).round(decimals)
    oracle = stats.ks_2samp(x, y, method="exact")
    result = KSDriftDetector().fit(x).test(y)
    np.testing.assert_allclose(result.features["distance"], oracle.statistic)
    np.testing.assert_allclose(result.features["p_value"], oracle.pvalue)
    assert result.statistic == pytest.approx(oracle.statistic.max())
    assert result.p_value == pytest.approx(12 * oracle.pvalue.min())
    assert sorted(result.moved) == np.flatnonzero(oracle.pvalue <= 0.05 / 12).tolist()

    ordered = np.sort(oracle.pvalue)
    cut = ordered[ordered <= 0.05 * np.arange(1, 13) / 12].max()
    result = KSDriftDetector(correction="fdr").fit(x).test(y)
    assert sorted(result.moved) == np.flatnonzero(oracle.pvalue <= cut).tolist()


def test_a_gap_on_the_boundary_counts():
    result = KSDriftDetector().fit(np.arange(50)).test(np.arange(50) + 13.5)
    assert (result.statistic, round(result.p_value, 4)) == (0.28, 0.0392)


def table(*counts):
    return pd.DataFrame({"kind": np.repeat(list("abc")[: len(counts)], counts)})


def test_categories_get_pearsons_test():
    result = KSDriftDetector().fit(table(100, 60, 40)).test(table(35, 35, 30))
    assert result.p_value == pytest.approx(stats.chi2_contingency([[100, 60, 40], [35, 35, 30]])[1])
    assert result.statistic == pytest.approx(0.15)


def test_small_counts_get_an_exact_test():
    """The χ² distribution would give p = 0.009 here."""
    found = [
        KSDriftDetector(seed=seed).fit(table(197, 3)).test(table(5, 1)).p_value
        for seed in range(30)
    ]
    assert np.mean(found) == pytest.approx(stats.hypergeom.sf(0, 206, 4, 6), rel=0.15)


def test_a_new_category_is_drift_in_a_small_batch():
    assert KSDriftDetector().fit(table(500, 500)).test(table(2, 2, 4)).moved == ["kind"]


def test_the_columns_that_moved_are_named(customers):
    result = KSDriftDetector().fit(customers(500)).test(customers(300, (0.3, 0.3, 0.4), age=50))
    assert set(result.moved) == {"age", "plan"}
    assert result.features.loc[["age", "plan", "active"], "test"].tolist() == ["ks", "chi2", "chi2"]


def test_numbers_can_be_declared_categories(rng):
    codes = pd.DataFrame({"zip": rng.integers(5, size=300)})
    result = KSDriftDetector(categorical=["zip"]).fit(codes).test(codes.astype(float))
    assert result.features.loc["zip"].tolist() == ["chi2", 0, 1, False]
