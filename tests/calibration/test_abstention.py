import contextlib

import numpy as np
import pytest

from uncertainty_suite.calibration import Abstainer, load

GRID = (np.arange(10_000) + 0.5) / 10_000
CHANCES_OF_ERROR = {
    "rising": lambda s: 0.4 * s**2,
    "just too high everywhere": lambda s: 0.101 + 0 * s,
    "confidently wrong": lambda s: np.where(s < 0.05, 0.3, 0.3 * s**3),
    "slowly rising": lambda s: 0.08 + 0.08 * s,
}


@pytest.mark.parametrize("chance", CHANCES_OF_ERROR.values(), ids=CHANCES_OF_ERROR)
@pytest.mark.parametrize("digits", [1, 9])
def test_the_promise_holds_with_the_stated_confidence(chance, digits):
    rng, broken = np.random.default_rng(0), []
    for _ in range(200):
        scores = rng.random(1000)
        abstainer = Abstainer(max_error=0.1, confidence=0.8)
        try:
            abstainer.fit_scores(scores.round(digits), rng.random(1000) < chance(scores))
        except ValueError:
            broken.append(False)
        else:
            broken.append(chance(GRID[abstainer.accept_scores(GRID.round(digits))]).mean() > 0.1)
    assert np.mean(broken) <= 0.2 + 2 * (0.2 * 0.8 / 200) ** 0.5


@pytest.mark.parametrize(("name", "best"), [("rising", 0.866), ("confidently wrong", 1)])
def test_it_accepts_nearly_all_that_it_could(name, best):
    rng = np.random.default_rng(0)
    scores = rng.random(20_000)
    wrong = rng.random(20_000) < CHANCES_OF_ERROR[name](scores)
    assert best - 0.04 < Abstainer(max_error=0.1).fit_scores(scores, wrong).coverage_ <= best


def test_a_model_well_within_the_error_passes_with_scores_that_say_nothing():
    rng, accepted = np.random.default_rng(0), []
    for _ in range(200):
        with contextlib.suppress(ValueError):
            scores, wrong = rng.random(1000), rng.random(1000) < 0.03
            accepted.append(Abstainer(max_error=0.05).fit_scores(scores, wrong).coverage_)
    assert accepted.count(1) > 0.8 * 200  # one test with all the risk passes 94% of the time


def test_confidences_and_uncertainties_both_reject_the_doubtful(simulate):
    held_out, (probs, labels) = simulate(5000), simulate(5000)
    for quantifier in ("max_softmax", "softmax_entropy"):
        classes, accepted = Abstainer(quantifier, max_error=0.2).fit(*held_out).predict(probs)
        assert 0.16 < np.mean(classes[accepted] != labels[accepted]) <= 0.2
        share = Abstainer(quantifier, coverage=0.7).fit(held_out[0]).accept(probs).mean()
        assert share == pytest.approx(0.7, abs=0.03)


def test_regression_counts_errors_beyond_the_tolerance():
    rng = np.random.default_rng(0)
    std = rng.uniform(0, 2, 5000)
    outputs, targets = (np.zeros((5000, 1)), std), std * rng.normal(size=5000)
    abstainer = Abstainer("std", max_error=0.1, tolerance=1).fit(outputs, targets)
    assert 0.07 < np.mean(abs(targets[abstainer.accept(outputs)]) > 1) == abstainer.error_ < 0.1
    with pytest.raises(ValueError, match="set tolerance"):
        Abstainer("std", max_error=0.1).fit(outputs, targets)


def test_ties_that_defeat_the_share_are_reported():
    with pytest.warns(UserWarning, match="accepts 90% of the inputs, not 50%"):
        Abstainer(coverage=0.5).fit_scores([0] * 90 + [1] * 10)


def test_what_cannot_be_promised_is_an_error():
    abstainer = Abstainer(max_error=0.05)
    assert abstainer.fit_scores(np.arange(60), np.zeros(60)).coverage_ == 1
    with pytest.raises(ValueError, match="at least 60 validation inputs, got 59"):
        abstainer.fit_scores(np.arange(59), np.zeros(59))
    with pytest.raises(ValueError, match="No threshold can promise"):
        abstainer.fit_scores(np.arange(500), np.arange(500) % 2)
    with pytest.raises(ValueError, match="Pass labels"):
        abstainer.fit([[0.9, 0.1]] * 100)


def test_scores_and_outputs_are_never_taken_for_each_other(tmp_path):
    scores = np.linspace(0, 1, 100)
    with pytest.raises(ValueError, match="could be a score or a probability"):
        Abstainer(max_error=0.1).fit(scores, scores > 0.9)
    Abstainer(coverage=0.5).fit_scores(scores).save(tmp_path / "saved.h5")
    loaded = load(tmp_path / "saved.h5")
    assert loaded.accept_scores([0.4, 0.6]).tolist() == [True, False]
    with pytest.raises(ValueError, match="Use accept_scores"):
        loaded.accept([[0.9, 0.1]])
