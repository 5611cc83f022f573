import numpy as np
import pytest
from scipy import special, stats

from uncertainty_suite import metrics
from uncertainty_suite.calibration import ConformalClassifier, ConformalRegressor
from uncertainty_suite.calibration.draws import SLACK, hashed_draws, smooth_draws
from uncertainty_suite.core.conventions import VERSION_1
from uncertainty_suite.quantifiers import MeanVariance, Quantifier

METHODS = ["thr", "aps", "raps"]


def assert_covers(coverages, expected):
    """Within four standard errors of the exact value."""
    assert abs(np.mean(coverages) - expected) < 4 * np.std(coverages) / len(coverages) ** 0.5


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(("rows", "expected"), [(9, 9 / 10), (15, 15 / 16), (29, 27 / 30)])
def test_small_sets_cover_as_theory_says(simulate, method, rows, expected):
    coverages = []
    for _ in range(200):
        conformal = ConformalClassifier(0.1, method).fit(*simulate(rows, temperature=2))
        probs, labels = simulate(100, temperature=2)
        coverages.append(metrics.set_coverage(labels, conformal.predict(probs)))
    assert_covers(coverages, expected)


@pytest.mark.parametrize(("method", "penalty"), [("aps", 0), ("raps", 0.05)])
@pytest.mark.parametrize("classes", [5, 40])
def test_sets_follow_the_published_score(simulate, method, penalty, classes):
    conformal = ConformalClassifier(0.1, method, 0.05, free_classes=2).fit(*simulate(500, classes))
    probs, _ = simulate(100, classes)
    *_, second, top = np.sort(probs).T
    draws = smooth_draws(top, second, conformal.phase_) + SLACK
    for row, draw, members in zip(probs, draws, conformal.predict(probs), strict=True):
        for p, member in zip(row, members, strict=True):
            score = row[row > p].sum() + (1 - draw) * p + penalty * max((row >= p).sum() - 2, 0)
            assert member == (score <= 1 - conformal.threshold_)


@pytest.mark.parametrize("method", METHODS[1:])
def test_sets_do_not_depend_on_the_batch(simulate, method):
    held_out, (probs, _) = simulate(500), simulate(300)
    conformal = ConformalClassifier(0.1, method, seed=1).fit(*held_out)
    sets = conformal.predict(probs)
    np.testing.assert_array_equal([conformal.predict([row])[0] for row in probs], sets)
    for seed in (1, 2):
        other = ConformalClassifier(0.1, method, seed=seed).fit(*held_out).predict(probs)
        assert np.array_equal(other, sets) == (seed == 1)


@pytest.mark.parametrize("method", METHODS[1:])
@pytest.mark.parametrize("row", [[0.25] * 4, [0.97, 0.03, 0, 0], [0.4, 0.4, 0.1, 0.1]])
def test_identical_rows_get_the_smallest_one_set_that_covers(method, row):
    probs, labels = np.tile(row, (20_000, 1)), np.random.default_rng(0).choice(4, 20_000, p=row)
    sets = ConformalClassifier(0.05, method, by_class=False).fit(probs, labels).predict(probs)
    assert (sets == sets[0]).all()
    assert sets[0].sum() == np.searchsorted(np.cumsum(row), 0.95) + 1


def test_version_1_spreads_the_draws_of_repeated_rows_evenly():
    probs = np.array([[0.5, 0.5]] * 4 + [[0.9, 0.1]], "f")
    key = np.uint64(7140727368477310976)  # that of the first row
    draws = hashed_draws(probs, {"salt_": 1, "repeated_": np.array([key])})
    assert sorted(draws[:4]) == [0.25, 0.5, 0.75, 1]


def with_true_draws(held_out, probs, rng):
    """APS at alpha = 0.1 as published, with a new random number for each row."""

    def scores(p):
        above = (p[:, None, :] * (p[:, None, :] > p[:, :, None])).sum(axis=-1)
        return above + rng.random((len(p), 1)) * p

    own = np.take_along_axis(scores(held_out[0]), held_out[1][:, None], axis=1)
    return scores(probs) <= np.quantile(own, 0.9, method="higher")


@pytest.mark.parametrize("distinct", [40_000, 1000, 200])
@pytest.mark.parametrize("sharpness", [0.1, 2, 6])
def test_sets_are_as_good_as_with_true_draws_also_if_rows_repeat(distinct, sharpness):
    rng = np.random.default_rng(0)
    logits = sharpness * rng.normal(size=(distinct, 6))[rng.integers(distinct, size=40_000)]
    labels = np.split((logits + rng.gumbel(size=logits.shape)).argmax(axis=1), 2)
    old, new = np.split(special.softmax(logits, axis=1), 2)
    sets = ConformalClassifier(0.1).fit(old, labels[0]).predict(new)
    expected = with_true_draws((old, labels[0]), new, rng)
    assert metrics.set_coverage(labels[1], sets) == pytest.approx(0.9, abs=0.01)
    scatter = max(0.01, 0.4 / distinct**0.5)  # of the mean size: each distinct row has one draw
    assert metrics.set_size(sets) == pytest.approx(metrics.set_size(expected), rel=3 * scatter)
    if distinct == 40_000:  # hard and easy inputs alike
        for rows in np.array_split(new.max(axis=1).argsort(), 5):
            assert (sets * new)[rows].sum(axis=1).mean() == pytest.approx(0.9, abs=0.02)


def test_draws_are_uniform_and_ignore_rounding(simulate):
    probs, labels = simulate(20_000, 10)
    *_, second, top = np.sort(probs).T
    assert stats.kstest(smooth_draws(top, second, 0.3), "uniform").pvalue > 0.01
    rounded = probs * (1 + 1e-6 * np.random.default_rng(1).normal(size=probs.shape))
    conformal = ConformalClassifier().fit(probs, labels)
    assert (conformal.predict(probs) != conformal.predict(rounded)).any(axis=1).mean() < 5e-4


@pytest.mark.parametrize("method", METHODS)
def test_rounding_does_not_shut_out_the_rows_that_tie_with_the_threshold(method):
    row, rng = np.array([0.7, 0.25, 0.05]), np.random.default_rng(0)
    conformal = ConformalClassifier(0.1, method, by_class=False)
    conformal.fit([row] * 999, rng.choice(3, 999, p=row))
    sets = conformal.predict(row * (1 + 1e-6 * rng.normal(size=(100, 3))))
    assert (sets == [True, True, False]).all()


def test_a_row_that_is_wholly_certain_never_gets_an_empty_set(simulate):
    for seed in range(30):
        conformal = ConformalClassifier(0.3, seed=seed).fit(*simulate(100))
        assert (conformal.predict(np.eye(5)) == np.eye(5)).all()


def test_an_overconfident_network_in_single_precision_is_covered_closely(simulate):
    (probs, labels), (new, truth) = (simulate(20_000, 10, temperature=10) for _ in range(2))
    sets = ConformalClassifier(0.02).fit(probs.astype("f"), labels).predict(new.astype("f"))
    assert metrics.set_coverage(truth, sets) == pytest.approx(0.98, abs=0.005)


def test_empty_sets_can_be_forbidden(simulate):
    held_out, (probs, _) = simulate(500), simulate(500)
    free, filled = (
        ConformalClassifier(0.3, allow_empty=allowed).fit(*held_out).predict(probs)
        for allowed in (True, False)
    )
    assert not free.any(axis=1).all()
    np.testing.assert_array_equal(filled, free | np.eye(5, dtype=bool)[probs.argmax(1)])


@pytest.mark.parametrize(("alpha", "least"), [(0.1, 9), (0.05, 19), (0.3, 3), (0.01, 99)])
def test_too_small_a_set_is_an_error(simulate, alpha, least):
    ConformalClassifier(alpha).fit(*simulate(least))
    with pytest.raises(ValueError, match=f"at least {least} calibration inputs, got {least - 1}"):
        ConformalClassifier(alpha).fit(*simulate(least - 1))
    with pytest.raises(ValueError, match=f"at least {least} calibration inputs"):
        ConformalRegressor(alpha).fit((np.zeros(least - 1), 1), np.zeros(least - 1))


@pytest.mark.parametrize(("rows", "expected"), [(9, 9 / 10), (15, 15 / 16), (29, 27 / 30)])
def test_intervals_cover_as_theory_says(rows, expected):
    rng, coverages = np.random.default_rng(0), []
    for _ in range(200):
        std = rng.uniform(1, 1.5, rows + 100)
        targets = 3 * std**2 * rng.standard_t(3, len(std))
        conformal = ConformalRegressor(0.1).fit((0 * std[:rows], std[:rows]), targets[:rows])
        bounds = conformal.predict((0 * std[rows:], std[rows:]))
        coverages.append(metrics.interval_coverage(targets[rows:], *bounds))
    assert_covers(coverages, expected)


def test_each_output_has_an_interval_that_widens_with_the_spread():
    rng = np.random.default_rng(0)
    spread = rng.uniform(0.1, 2, (6000, 1, 1))
    samples = spread * rng.normal(size=(6000, 30, 2))
    targets = spread[:, 0] * rng.normal(size=(6000, 2)) * [1, 50]
    lower, upper = ConformalRegressor(0.2).fit(samples[:3000], targets[:3000]).predict(samples)
    inside = (lower <= targets) & (targets <= upper)
    for rows in (spread.ravel() < 1, spread.ravel() > 1):
        np.testing.assert_allclose(inside[rows].mean(axis=0), 0.8, atol=0.03)
    assert np.corrcoef((upper - lower)[:, 0], spread.ravel())[0, 1] > 0.9


def test_a_variance_is_read_as_a_variance():
    head, outputs = MeanVariance(mean=0, variance=1), [[[0.0, 4.0]]] * 9
    conformal = ConformalRegressor(0.1, head.total_variance).fit(outputs, [2] * 9)
    np.testing.assert_allclose(conformal.predict([[[1.0, 9.0]]]), [[-2], [4]])


def intervals_by(**attributes):
    own = {"takes_samples": True, "reads": "values", "calculate": lambda _, x: (x[:, 0], x[:, 1])}
    quantifier = type("Own", (Quantifier,), own | attributes)()
    return ConformalRegressor(0.1, quantifier).fit([[0.0, 1.0]] * 9, [1] * 9)


@pytest.mark.parametrize(
    ("attributes", "reach"),
    [({}, 4), ({"is_variance": True}, 2), ({"names": "root_variance", "is_variance": False}, 4)],
)
def test_a_quantifier_says_whether_its_score_is_a_variance(attributes, reach):
    found = intervals_by(**attributes).predict([[0.0, 4.0]])
    np.testing.assert_allclose(found, [[-reach], [reach]])


def test_a_name_makes_a_variance_only_in_an_old_file():
    with pytest.warns(UserWarning, match="is_variance = True"):
        conformal = intervals_by(names="my_variance")
        np.testing.assert_allclose(conformal.predict([[0.0, 4.0]]), [[-4], [4]])
    conformal.conventions = VERSION_1
    np.testing.assert_allclose(conformal.predict([[0.0, 4.0]]), [[-2], [2]])


@pytest.mark.parametrize("outputs", [np.ones(20), np.ones((20, 1)), [np.ones(20), np.ones(20)]])
def test_what_is_neither_samples_nor_a_pair_is_refused(outputs):
    with pytest.raises(ValueError, match=r"or the tuple \(mean, std\)"):
        ConformalRegressor().fit(outputs, np.ones(20))


def test_no_spread_is_not_certainty():
    zeros, targets = np.zeros(20), np.arange(20)
    lower, upper = ConformalRegressor().fit((zeros, zeros + 1), targets).predict(([0], [0]))
    np.testing.assert_allclose([lower, upper], [[-18], [18]])
    with pytest.raises(ValueError, match="is 0 for 100% of the outputs"):
        ConformalRegressor().fit((zeros, zeros), targets)
    assert ConformalRegressor(min_std=2).fit((zeros, zeros), targets).factor_ == 9
