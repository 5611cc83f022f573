import numpy as np
import pytest

from uncertainty_suite import metrics
from uncertainty_suite.calibration import ConformalClassifier, ConformalRegressor
from uncertainty_suite.calibration.draws import draws_for, row_keys
from uncertainty_suite.quantifiers import MeanVariance

METHODS = ["thr", "aps", "raps"]


def assert_covers(coverages, expected):
    """Within four standard errors of the exact value."""
    assert abs(np.mean(coverages) - expected) < 4 * np.std(coverages) / len(coverages) ** 0.5


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(("rows", "expected"), [(9, 9 / 10), (15, 15 / 16), (29, 27 / 30)])
def test_small_sets_cover_as_theory_says(simulate, method, rows, expected):
    coverages = []
    for _ in range(500):
        conformal = ConformalClassifier(0.1, method).fit(*simulate(rows, temperature=2))
        probs, labels = simulate(100, temperature=2)
        coverages.append(metrics.set_coverage(labels, conformal.predict(probs)))
    assert_covers(coverages, expected)


@pytest.mark.parametrize(("method", "penalty"), [("aps", 0), ("raps", 0.05)])
@pytest.mark.parametrize("classes", [5, 40])
def test_sets_follow_the_published_score(simulate, method, penalty, classes):
    conformal = ConformalClassifier(0.1, method, 0.05, free_classes=2).fit(*simulate(500, classes))
    probs, _ = simulate(100, classes)
    draws = draws_for(row_keys(probs), conformal.salt_, conformal.repeated_)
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
def test_identical_rows_are_covered_closely_together_and_safely_alone(method, row):
    rng = np.random.default_rng(0)
    probs, labels = np.tile(row, (20_000, 1)), rng.choice(4, (2, 20_000), p=row)
    conformal = ConformalClassifier(0.1, method).fit(probs, labels[0])
    sets = conformal.predict(probs)
    assert metrics.set_coverage(np.sort(labels[1]), sets) == pytest.approx(0.9, abs=0.01)
    for size in (1, 2, 3):
        assert (conformal.predict(probs[:size]) @ row).mean() >= 0.89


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
    for _ in range(500):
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
