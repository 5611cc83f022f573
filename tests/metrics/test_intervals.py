import numpy as np
import pandas as pd
import pytest
from scipy import stats

from uncertainty_suite import metrics
from uncertainty_suite.compat.tables import ood_table
from uncertainty_suite.metrics.intervals import (
    aupr_interval,
    auroc_interval,
    auroc_variance,
    fpr95_interval,
    rate_interval,
)


def test_intervals_by_formula_and_never_without_width():
    assert rate_interval(80, 100) == pytest.approx((0.8 - 1.96 * 0.04, 0.8 + 1.96 * 0.04))
    for count in (0, 3, 100):
        assert rate_interval(count, 100) == pytest.approx(
            stats.binomtest(count, 100).proportion_ci()
        )
    half = 1.96 * (201 / 12 / 100**2) ** 0.5  # the variance of Mann and Whitney's U at chance
    assert auroc_interval(0.5, 100, 100) == pytest.approx((0.5 - half, 0.5 + half))
    assert auroc_interval(1, 100, 500) == pytest.approx((0.97, 1))


def test_the_observed_variance_is_the_jackknifes():
    rng = np.random.default_rng(0)
    normal, ood = rng.integers(0, 9, 40), rng.integers(3, 12, 15)
    wins = (ood[:, None] > normal) + 0.5 * (ood[:, None] == normal)
    left_out = [
        [np.delete(wins, i, axis).mean() for i in range(wins.shape[axis])] for axis in (0, 1)
    ]
    expected = sum((len(areas) - 1) * np.var(areas) for areas in left_out)
    assert auroc_variance(normal, ood) == pytest.approx(expected)


def test_the_counts_alone_give_the_spread_of_exponential_scores():
    rng = np.random.default_rng(0)
    labels = np.repeat([0, 1], [5000, 500])
    areas = [metrics.auroc(labels, rng.exponential(1 + 8.0 * labels)) for _ in range(400)]
    low, high = auroc_interval(0.9, 5000, 500)
    assert (high - low) / 2 == pytest.approx(1.96 * np.std(areas), rel=0.12)


@pytest.mark.parametrize("counts", [(2000, 200), (400, 40), (60, 600)])
@pytest.mark.parametrize(("shift", "spread"), [(0, 1), (1.5, 1), (3, 1), (3, 3), (1.5, 0.3)])
def test_the_intervals_of_rankings_hold_the_true_values(shift, spread, counts):
    rng = np.random.default_rng(0)
    true = np.linspace(0, 1, 20001)[1:-1]
    false = stats.norm.sf(stats.norm.isf(true, shift, spread))
    truths = [
        stats.norm.cdf(shift / np.hypot(1, spread)),
        np.mean(counts[1] * true / (counts[1] * true + counts[0] * false)),
        stats.norm.sf(stats.norm.isf(0.95, shift, spread)),
    ]
    labels, found = np.repeat([0, 1], counts), []
    for _ in range(200):
        scores = rng.normal(shift * labels, np.where(labels, spread, 1))
        groups = np.split(scores, counts[:1])
        roc, pr, rate = (
            f(labels, scores) for f in (metrics.auroc, metrics.aupr, metrics.fpr_at_tpr)
        )
        found.append(
            [
                (roc, *auroc_interval(roc, *counts, auroc_variance(*groups))),
                (pr, *aupr_interval(pr, *groups)),
                (rate, *fpr95_interval(rate, *groups)),
            ]
        )
    values, low, high = np.transpose(found, (2, 0, 1))
    assert ((low <= truths) & (high >= truths)).mean(axis=0).min() > 0.92
    assert (high - low).mean(axis=0)[1] < 6 * values.std(axis=0)[1] + 3 / min(counts)


@pytest.mark.parametrize("total", [20, 500, 5000])
def test_the_interval_of_a_rate_holds_every_true_rate(total):
    counts, rates = np.arange(total + 1), np.linspace(0.002, 0.998, 150)[:, None]
    low, high = np.transpose([rate_interval(count, total) for count in counts])
    coverage = (stats.binom.pmf(counts, total, rates) * ((low <= rates) & (rates <= high))).sum(1)
    assert coverage.min() > 0.92
    assert coverage.mean() > 0.945


@pytest.mark.parametrize(("normal", "ood"), [(5000, 500), (200, 2000)])
def test_the_interval_of_precision_holds_the_true_value(normal, ood):
    rng = np.random.default_rng(0)
    rates = {
        "TPR": rng.binomial(ood, 0.3, 400) / ood,
        "TNR": rng.binomial(normal, 0.95, 400) / normal,
    }
    rows = pd.DataFrame({"data": "noise", "ID_inputs": normal, "OOD_inputs": ood} | rates)
    low, high = ood_table(rows, rate_interval).filter(like="Precision-").to_numpy().T
    truth = 100 * 0.3 * ood / (0.3 * ood + 0.05 * normal)
    assert np.mean((low <= truth) & (truth <= high)) > 0.93
