import pickle

import numpy as np
import pytest

import uncertainty_suite as us
from uncertainty_suite.calibration import Bounds, ConformalRegressor
from uncertainty_suite.metrics import interval_coverage
from uncertainty_suite.quantifiers import MeanVariance


@pytest.mark.parametrize("reach", [0.2, 3.0])
def test_quantiles_move_out_or_in_by_the_conformal_quantile_of_their_misses(reach):
    rng = np.random.default_rng(0)
    y, lower, upper = rng.normal(size=99), -reach - rng.random(99), reach + rng.random(99)
    margin = np.sort(np.maximum(lower - y, y - upper))[89]
    conformal = ConformalRegressor(0.1).fit(Bounds(lower, upper), y)
    assert (margin < 0) == (reach > 1)
    found = conformal.predict(Bounds([-5.0, np.nan], [4.0, 1.0]))
    np.testing.assert_allclose(found, [[-5 - margin, -np.inf], [4 + margin, np.inf]])


def test_an_interval_that_is_moved_in_is_never_empty():
    conformal = ConformalRegressor(0.1).fit(Bounds([-5] * 9, [5] * 9), [1] * 9)
    np.testing.assert_allclose(conformal.predict(Bounds([6], [8])), [[6], [8]])


def test_no_rows_get_no_bounds():
    conformal = ConformalRegressor(0.1).fit((np.zeros((9, 2)), 1), np.ones((9, 2)))
    assert conformal.predict((np.zeros((0, 2)), 1)).lower.shape == (0, 2)


def test_bounds_are_never_taken_for_a_mean_and_a_deviation():
    conformal = ConformalRegressor(0.1).fit((np.zeros(9), 1), np.ones(9))
    with pytest.raises(TypeError, match="Pass Bounds to both"):
        conformal.predict(conformal.predict(([5.0], 1)))


@pytest.mark.parametrize("form", [lambda *pair: pair, Bounds], ids=["deviations", "quantiles"])
def test_each_group_is_covered(form, tmp_path):
    rng = np.random.default_rng(0)
    groups = rng.choice(["calm", "wild"], 12_000, p=[0.85, 0.15])
    y = rng.normal(size=(12_000, 2)) * np.where(groups == "wild", 10, 1)[:, None] * [1, 5]
    x = form(np.zeros((6000, 2)), np.ones((6000, 2)))
    ConformalRegressor(0.1).fit(x, y[:6000], groups[:6000]).save(tmp_path / "groups.h5")
    lower, upper = us.load(tmp_path / "groups.h5").predict(x, groups[6000:])
    inside = (lower <= y[6000:]) & (y[6000:] <= upper)
    for name in ("calm", "wild"):
        np.testing.assert_allclose(inside[groups[6000:] == name].mean(axis=0), 0.9, atol=0.04)


@pytest.mark.parametrize("form", [lambda *pair: pair, Bounds], ids=["deviations", "quantiles"])
def test_a_group_with_too_few_rows_gets_no_bounds(form):
    with pytest.warns(UserWarning, match="infinite intervals"):
        conformal = ConformalRegressor(0.1).fit(
            form([0] * 12, [1] * 12), [2] * 12, [0] * 9 + [1] * 3
        )
    np.testing.assert_allclose(conformal.predict(form([0, 0], [1, 1]), [0, 1]).upper, [2, np.inf])
    with pytest.raises(ValueError, match="groups= to both"):
        conformal.predict(form([0], [1]))


def test_conformalised_quantiles_cover_as_theory_says():
    rng, coverages = np.random.default_rng(0), []
    for _ in range(300):
        std = rng.uniform(1, 3, 119)
        y = std * rng.standard_t(3, len(std))
        conformal = ConformalRegressor(0.1).fit(Bounds(-std[:19], 2 * std[:19]), y[:19])
        coverages.append(
            interval_coverage(y[19:], *conformal.predict(Bounds(-std[19:], 2 * std[19:])))
        )
    assert np.mean(coverages) == pytest.approx(18 / 20, abs=0.012)


@pytest.mark.parametrize("name", ["total_std", "noise_variance", "model_variance", "interval"])
def test_it_pickles_with_a_head_of_ones_own(name):
    head, samples = (
        MeanVariance(0, log_variance=1),
        np.random.default_rng(0).normal(size=(20, 3, 2)),
    )
    quantifier = head.interval(0.8) if name == "interval" else getattr(head, name)
    conformal = ConformalRegressor(0.1, quantifier).fit(samples, np.arange(20))
    copy = pickle.loads(pickle.dumps(conformal))
    np.testing.assert_array_equal(copy.predict(samples), conformal.predict(samples))


@pytest.mark.parametrize("read", [ConformalRegressor(0.1).fit, us.metrics.judge])
@pytest.mark.parametrize(("shift", "unit"), [(5e4, 300), (0, 1), (-3, 1)])
def test_the_columns_of_a_head_are_not_taken_for_samples(read, shift, unit):
    rng = np.random.default_rng(0)
    mean, std = shift + unit * rng.normal(size=200), unit * rng.uniform(0.2, 0.4, 200)
    y = rng.normal(mean, std)
    with pytest.raises(ValueError, match=r"\(mean, std\).*Bounds.*model="):
        read(np.c_[mean, std], y)
    with pytest.warns(UserWarning, match="as quantiles do.*Bounds"):
        read(np.c_[mean - 1.6 * std, mean, mean + 1.6 * std], y)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("noises", [(0.1, 0.1), (0.01, 0.3), (0.1, 0.1, 0.5), (3, 3), (3, 3, 3)])
def test_samples_of_small_ensembles_are_taken(noises):
    rng = np.random.default_rng(0)
    for rows in (9, 30, 300) * 10:
        y = rng.normal(size=rows)
        samples = y[:, None] + rng.normal(0, noises, (rows, len(noises)))
        lower, upper = ConformalRegressor(0.1).fit(samples, y).predict(samples)
        np.testing.assert_allclose((lower + upper) / 2, samples.mean(axis=1), atol=1e-5)
