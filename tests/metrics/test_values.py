import itertools

import numpy as np
import pytest
from scipy import special, stats
from sklearn import calibration as reference_bins
from sklearn import metrics as reference

from uncertainty_suite import metrics


@pytest.fixture(params=[2, 3, 10])
def classified(request):
    rng = np.random.default_rng(request.param)
    logits = rng.normal(size=(600, request.param)) * 2
    return (logits + rng.gumbel(size=logits.shape)).argmax(1), special.softmax(2 * logits, axis=1)


def test_proper_scores_are_those_of_scikit_learn(classified):
    labels, probs = classified
    one_hot = np.eye(probs.shape[1])[labels]
    assert metrics.accuracy(labels, probs) == reference.accuracy_score(labels, probs.argmax(1))
    assert metrics.nll(labels, probs) == pytest.approx(reference.log_loss(labels, probs))
    by_class = [reference.brier_score_loss(*pair) for pair in zip(one_hot.T, probs.T, strict=True)]
    assert metrics.brier_score(labels, probs) == pytest.approx(sum(by_class))
    assert metrics.nll(one_hot, probs) == metrics.nll(labels[:, None], probs.tolist())


@pytest.mark.parametrize("strategy", ["uniform", "quantile"])
def test_reliability_is_that_of_scikit_learn(classified, strategy):
    labels, probs = classified
    accuracy, confidence = reference_bins.calibration_curve(
        probs.argmax(1) == labels, probs.max(1), n_bins=15, strategy=strategy
    )
    curve = metrics.reliability_curve(labels, probs, adaptive=strategy == "quantile")
    np.testing.assert_allclose(curve[:2], (confidence, accuracy))
    assert curve.inputs.sum() == len(labels)


def test_calibration_error_weighs_bins_by_size():
    probs, labels = [0.9, 0.9, 0.9, 0.6], [1, 1, 0, 1]
    assert metrics.calibration_error(labels, probs) == pytest.approx((3 * (0.9 - 2 / 3) + 0.4) / 4)


@pytest.mark.parametrize("adaptive", [False, True])
def test_equal_confidences_share_a_bin(adaptive):
    calibrated = metrics.calibration_error([1] * 80 + [0] * 20, [0.8] * 100, adaptive=adaptive)
    assert calibrated == pytest.approx(0)
    assert metrics.calibration_error([1, 0], [1.0, 1.0], adaptive=adaptive) == 0.5


def test_samples_are_averaged_and_one_unit_is_two_classes():
    assert metrics.nll([0], [[[0.2, 0.8], [0.6, 0.4]]]) == pytest.approx(-np.log(0.4))
    assert metrics.nll([0], [[0.3]]) == metrics.nll([0], [0.3]) == pytest.approx(-np.log(0.7))
    assert metrics.nll([0], [[0.0, 1.0]]) == pytest.approx(87.3, abs=0.1)


def test_risk_under_ties_is_the_mean_over_their_orders():
    losses, scores = np.array([0, 1, 0, 1, 1, 0.5]), np.array([1, 1, 2, 2, 2, np.inf])
    orders = [o for o in map(list, itertools.permutations(range(6))) if _rises(scores[o])]
    expected = np.mean([losses[order].cumsum() / np.arange(1, 7) for order in orders], axis=0)
    share, risk = metrics.risk_coverage_curve(losses, scores)
    np.testing.assert_allclose(share, np.arange(1, 7) / 6)
    np.testing.assert_allclose(risk, expected)
    assert metrics.aurc(losses, scores) == pytest.approx(expected.mean())


def _rises(values):
    return (values[1:] >= values[:-1]).all()


def test_regression_metrics_do_not_broadcast_a_column():
    rng = np.random.default_rng(0)
    targets, mean, std = rng.normal(size=50), rng.normal(size=50), rng.uniform(0.5, 2, 50)
    assert metrics.gaussian_nll(targets, mean[:, None], std) == pytest.approx(
        -stats.norm.logpdf(targets, mean, std).mean()
    )
    assert metrics.gaussian_nll([1], [2], [0]) == np.inf
    assert metrics.interval_coverage([0, 1, 5, -1], [[0]] * 4, [[1]] * 4) == 0.5
    assert metrics.interval_width([0, 1], [1, 4]) == 2


def test_sets():
    sets = [[True, True, False], [False, False, False]]
    assert (metrics.set_coverage([1, 1], sets), metrics.set_size(sets)) == (0.5, 1)


@pytest.mark.parametrize(
    ("metric", "arguments", "message"),
    [
        (metrics.nll, ([0], [[np.nan, 1]]), "no NaN"),
        (metrics.nll, ([2], [[0.5, 0.5]]), "from 0 to 1.*row 0 is 2"),
        (metrics.nll, ([-1], [[0.5, 0.5]]), "row 0 is -1"),
        (metrics.nll, ([0.5], [[0.5, 0.5]]), "whole numbers"),
        (metrics.nll, (["cat"], [[0.5, 0.5]]), "array of numbers"),
        (metrics.nll, ([0, 1], [[0.5, 0.5]]), "2 rows of labels and 1 rows"),
        (metrics.nll, ([0], [[2.0, -1.0]]), "softmax"),
        (metrics.nll, ([0], [[0.9, 0.9]]), "row 0 sums to 1.8"),
        (metrics.nll, ([[0.4, 0.6]], [1]), "order of the arguments"),
        (metrics.set_size, ([[0.4, 0.6]],), "booleans"),
        (metrics.gaussian_nll, ([0], [0], [-1]), "negative"),
        (metrics.gaussian_nll, ([[0, 1]], [0], [1]), r"shape \(1,\)"),
        (metrics.interval_width, ([1], [0]), "lower exceeds upper"),
    ],
)
def test_bad_input_is_named(metric, arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        metric(*arguments)
