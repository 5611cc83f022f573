"""`us.select` against chances that are worked out by hand."""

import itertools

import numpy as np
import pytest

import uncertainty_suite as us

DRAWS = 1000


def shares(draw, outcomes):
    found = [tuple(draw(seed)) for seed in range(DRAWS)]
    return np.array([found.count(each) for each in outcomes]) / DRAWS


def near(found, chances):
    assert (abs(found - chances) <= 4 * np.sqrt(chances * (1 - chances) / DRAWS) + 1e-9).all()


@pytest.mark.parametrize(
    ("scores", "power", "weights"),
    [([1, 2, 5], 1, [1, 2, 5]), ([-4, -3, -1], 1, [0, 1, 3]), ([1, 2, 3], 2, [1, 4, 9])],
)
def test_rows_are_drawn_in_proportion_to_their_scores(scores, power, weights):
    found = shares(lambda seed: us.select(scores, 1, seed=seed, power=power), [(0,), (1,), (2,)])
    near(found, np.divide(weights, sum(weights)))


def test_with_features_a_chance_is_the_score_times_the_squared_distance():
    scores, places = np.array([1.0, 2, 3, 2]), np.array([0.0, 1, 1.5, 4])

    def chance(order):
        total = 1.0
        for step, row in enumerate(order):
            gaps = np.square(places[:, None] - places[list(order[:step])])
            weights = scores * (gaps.min(axis=1) if step else 1)
            total *= weights[row] / weights.sum()
        return total

    orders = list(itertools.permutations(range(4), 3))
    found = shares(lambda seed: us.select(scores, 3, places, seed), orders)
    near(found, np.array([*map(chance, orders)]))


def test_near_copies_are_not_picked_twice():
    rng = np.random.default_rng(0)
    features = 1e3 + np.repeat(rng.normal(size=(300, 8)), 3, axis=0) + rng.normal(0, 1e-3, (900, 8))
    scores = np.repeat(rng.exponential(size=300) ** 3, 3)
    picks = us.select(scores, 100, features.astype("float32"), seed=0)
    assert len(set(np.argsort(-scores)[:100] // 3)) == 34
    assert len(set(picks // 3)) == 100
    assert scores[picks].mean() > 2 * scores.mean()


@pytest.mark.parametrize("features", [None, np.zeros((6, 2, 2)), np.eye(6)])
@pytest.mark.parametrize("scores", [[0] * 6, [-2] * 6, [0, 1e-300, 0, 0, 1e300, 0]])
def test_all_rows_can_be_picked_and_those_without_a_score_come_last(scores, features):
    picks = us.select(scores, 6, features, seed=1)
    assert sorted(picks) == list(range(6))
    assert np.take(scores, picks).tolist() == sorted(scores, reverse=True)
    assert np.array_equal(picks, us.select(scores, 6, features, seed=1))
    assert us.select(scores, 0, features).shape == (0,)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([1, np.nan], 1), "NaN"),
        (([1, np.inf], 1), "infinity"),
        (([1, 2], 3), "Lower k"),
        (([1, 2], 1.5), "integer"),
        ((np.ones((4, 2)), 1), "one number for each"),
        (((np.ones(4), np.ones(4)), 1), "pass the second"),
        (([1, 2], 1, np.ones((3, 2))), "3 rows of features"),
        (([1, 2], 1, [[0], [np.nan]]), "NaN"),
    ],
)
def test_bad_input_is_refused(arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        us.select(*arguments)
