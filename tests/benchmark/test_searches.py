import math

import numpy as np
import pytest

from uncertainty_suite import tuning
from uncertainty_suite.tuning import FloatBounds, IntegerBounds, UniqueList
from uncertainty_suite.tuning.objectives import Detection, Rates, held_threshold, scan_thresholds
from uncertainty_suite.tuning.searches import Space
from uncertainty_suite.tuning.trade_offs import weightings


class NoBounds:
    def get_parameter_bounds(self, names):
        return {}


def tried(search, function, seed=0, ceiling=math.inf, **bounds):
    points = []

    def value(point):
        points.append(point)
        return function(**point)

    search.run(Space(NoBounds(), bounds), value, np.random.default_rng(seed), ceiling)
    return points


def test_random_search_draws_its_episodes_within_bounds_by_seed():
    def draws(seed):
        bounds = {"a": FloatBounds(1, 2), "b": UniqueList(["x", "y"])}
        return tried(tuning.RandomSearch(30), lambda a, b: 0, seed, **bounds)

    assert len(draws(0)) == 30
    assert draws(0) == draws(0) != draws(1)
    assert all(1 <= point["a"] <= 2 for point in draws(0))
    assert {point["b"] for point in draws(0)} == {"x", "y"}


def test_grid_search_is_the_cartesian_product():
    points = tried(tuning.GridSearch(3), lambda a, b: 0, a=FloatBounds(0, 1), b=IntegerBounds(1, 2))
    assert points == [{"a": a, "b": b} for a in (0, 0.5, 1) for b in (1, 2)]


def test_a_huge_grid_is_refused_at_once():
    bounds = dict.fromkeys("abc", FloatBounds(0, 1))
    with pytest.raises(ValueError, match="A grid may have 1,000,000 points"):
        tried(tuning.GridSearch(101), max, **bounds)


@pytest.mark.parametrize("seed", range(8))
def test_gradient_search_climbs_a_hill(seed):
    def hill(a, b):
        return 1 - abs(math.log10(a) - 1) / 8 - abs(b - 30) / 200

    bounds = {"a": FloatBounds(0.01, 100, log=True), "b": IntegerBounds(0, 100)}
    points = tried(tuning.GradientSearch(20, 0.5), hill, seed, **bounds)
    assert max(hill(**point) for point in points) > 0.97
    assert all(isinstance(p["b"], int) and 0.01 <= p["a"] <= 100 for p in points)


def test_gradient_search_stops_on_a_plateau_and_at_the_ceiling():
    search, bounds = tuning.GradientSearch(1000), FloatBounds(0, 1)
    assert len(tried(search, lambda a: 0.5, a=bounds)) == 1 + 3 * 5
    assert len(tried(search, lambda a: 1, ceiling=1, a=bounds)) == 1


def test_weightings_miss_no_vector():
    vectors = list(weightings(3, 10))
    assert len({tuple(vector) for vector in vectors}) == len(vectors) == 66
    np.testing.assert_allclose(np.sum(vectors, axis=1), 1)


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize("minimum", [70, 95, 97.3, 100])
def test_the_threshold_is_the_best_of_all_that_meet_the_bound(seed, minimum):
    rng = np.random.default_rng(seed)
    normal = rng.normal(size=rng.choice([57, 100, 1000])).round(rng.integers(1, 4))
    ood = rng.normal(2, size=300)

    def value(threshold):
        rates = Rates(np.mean(normal <= threshold), {"ood": np.mean(ood > threshold)})
        return objective.value(rates)

    objective = Detection(["ood"], tnr_minimum=minimum)
    best = max(map(value, [*normal, *ood]))
    assert value(objective.best_threshold(normal)) == best >= 0
    assert value(scan_thresholds(value, normal, exact=True)) == best
    assert value(scan_thresholds(value, normal, exact=False)) == best


@pytest.mark.parametrize("exact", [True, False])
def test_an_objective_that_always_alarming_would_win_has_no_best_threshold(exact):
    normal, ood = np.arange(1.0, 1000), np.arange(500.0, 1500)
    assert scan_thresholds(lambda t: np.mean(ood > t), normal, exact) is None
    assert scan_thresholds(lambda t: 0.7, normal, exact) is None


def test_picking_the_luckiest_of_many_points_does_not_raise_false_alarms():
    rng = np.random.default_rng(0)
    rates = []
    for _ in range(200):
        points = rng.random((20, 200))  # uniform scores: a threshold t has the rate 1 − t
        luckiest = min(points, key=lambda scores: held_threshold(scores, 0.05, searching=True))
        rates.append(1 - held_threshold(luckiest, 0.05, searching=False))
    assert 0.04 < np.mean(rates) < 0.053
    with pytest.raises(ValueError, match="needs about 40 normal validation rows, got 37"):
        held_threshold(np.arange(37.0), 0.05, searching=True)


def test_the_objective_weighs_classes_and_punishes_false_alarms():
    objective = Detection(["a", "b"], [0.25, 0.75], tnr_minimum=95)
    assert objective.value(Rates(0.95, {"a": 1, "b": 0.2})) == pytest.approx(0.4)
    assert objective.value(Rates(0.9, {"a": 1, "b": 0.2})) == pytest.approx(0.4 + 0.9 - 10)


@pytest.mark.parametrize(
    "options",
    [{"tnr_minimum": 0.95}, {"weights": [1]}, {"weights": [0, 0]}, {"weights": [2, -1]}],
)
def test_bad_objectives_are_refused(options):
    with pytest.raises(ValueError, match=r"Write 95 for 95%|Expected a weight"):
        Detection(["a", "b"], **options)
