import pickle

import numpy as np
import pytest
from scipy import integrate, stats

import uncertainty_suite as us
from uncertainty_suite.calibration import Bounds
from uncertainty_suite.quantifiers import Head, NoiseVariance, PredictionInterval, TotalVariance

LEVELS = (0.1, 0.4, 0.8)


@pytest.fixture
def gaussians():
    rng = np.random.default_rng(0)
    return rng.normal(size=(20, 5, 2)), rng.uniform(0.5, 2, (20, 5, 2))


@pytest.mark.parametrize("head", [Head.GAUSSIAN, Head.of_quantiles(LEVELS)], ids=lambda h: h.name)
def test_a_head_is_read_as_the_mixture_of_its_samples(head, gaussians):
    means, stds = gaussians
    parts = [stats.norm.ppf(level, means, stds) for level in head.levels] or gaussians
    wanted = ["std", "model_variance", NoiseVariance, TotalVariance, PredictionInterval(0.95)]
    results = us.quantify(np.concatenate(parts, axis=-1), wanted, head=head)
    (mean, std), (_, model), (_, noise), (_, total), (bounds, width) = results

    second_moment = np.mean(means**2 + stds**2, axis=1)
    np.testing.assert_allclose(mean, means.mean(axis=1))
    np.testing.assert_allclose(total, second_moment - mean**2)
    np.testing.assert_allclose([std**2, noise + model], [total, total])
    np.testing.assert_allclose(model, means.var(axis=1))
    np.testing.assert_allclose(bounds.mean(axis=-1), mean)
    np.testing.assert_allclose(width, 2 * 1.96 * std, rtol=0.1 if head.levels else 1e-4)


def test_one_pass_of_skewed_quantiles_gives_its_own_interval():
    head = Head.of_quantiles((0.05, 0.5, 0.95))
    (bounds, _), (median, _) = us.quantify([[[1.0, 2.0, 9.0]]], ["interval", "std"], head=head)
    assert bounds.tolist() == [[[1, 9]]] and median.item() == 2


@pytest.mark.parametrize("head", [Head.GAUSSIAN, Head.of_quantiles((0.1, 0.9))], ids=str)
def test_a_negative_spread_is_no_small_one(head):
    assert np.isnan(us.quantify([[[0.0, -1e-3]]], "std", head=head)[1]).all()


def test_only_a_head_has_noise_and_only_samples_a_model_variance():
    with pytest.raises(ValueError, match="predicts its own noise"):
        us.quantify(np.ones((3, 4, 2)), NoiseVariance)
    with pytest.raises(ValueError, match="at least 2 samples"):
        us.quantify(np.ones((3, 1, 2)), "model_variance", head=Head.GAUSSIAN)


def test_large_values_keep_their_spread_in_single_precision():
    samples = (1e6 + np.random.default_rng(0).normal(size=(9, 4000)) / 8).astype("float32")
    np.testing.assert_allclose(us.quantify(samples, "std")[1], samples.astype(float).std(1), 1e-4)


def test_a_head_of_quantiles_is_one_object_wherever_it_comes_from():
    head = Head.of_quantiles(np.array(LEVELS))
    assert head is Head(head.value) is pickle.loads(pickle.dumps(head)) is head.decide(True)
    assert head.levels == LEVELS and head != Head.of_quantiles(LEVELS[:2])


@pytest.mark.parametrize(("target", "std"), [(0.3, 1.0), (-7.0, 0.5), (2.0, 30.0)])
def test_the_crps_is_its_integral(target, std):
    law = stats.norm(1, std)
    below = integrate.quad(lambda t: law.cdf(t) ** 2, -np.inf, target)[0]
    above = integrate.quad(lambda t: law.sf(t) ** 2, target, np.inf)[0]
    assert us.metrics.gaussian_crps([target], [1], std) == pytest.approx(below + above)


def test_the_crps_of_a_point_is_its_error():
    assert us.metrics.gaussian_crps([3, 1, 1], [1, 1, 2], [0, 0, 1e-320]) == 1


def test_judge_scores_an_interval_by_the_pinball_loss_of_its_ends():
    y, mean = np.random.default_rng(0).normal(size=(2, 200))
    lower, upper = stats.norm.interval(0.8, mean, 2)
    pinball = sum(np.mean((y - q) * (t - (y < q))) for q, t in ((lower, 0.1), (upper, 0.9)))
    of_pair = us.metrics.judge((mean, 2), y, coverage=0.8).table.loc["std"]
    of_bounds = us.metrics.judge(Bounds(lower, upper), y, coverage=0.8).table.loc["interval"]
    for row in (of_pair, of_bounds):
        assert row["interval_score"] == pytest.approx(pinball / 0.1)
        assert row["width"] == pytest.approx(np.mean(upper - lower))
        assert row["crps"] == pytest.approx(us.metrics.gaussian_crps(y, mean, 2))
