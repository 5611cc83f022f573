import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest

import uncertainty_suite as us
from uncertainty_suite.calibration import AdaptiveConformal, Bounds


def fitted(rng, shape=(), scale=1.0, **options):
    errors = scale * rng.normal(size=(200, *shape))
    return AdaptiveConformal(**options).fit(0 * errors, errors)


def stream(online, targets, late=0, first=0, **where):
    """The upper bounds around forecasts of 0, whose targets arrive `late` steps after the next."""
    reaches = []
    for now in range(first, len(targets)):
        reaches.append(online.predict(0.0, step=now, **where).upper)
        if now >= late:
            online.update(0.0, targets[now - late], step=now - late, **where)
    return np.array(reaches)


@pytest.mark.parametrize(
    ("factor", "shift", "late"), [(2, 0, 0), (2, 0, 24), (1000, 0, 0), (0.5, 0, 0), (1, 5, 3)]
)
@pytest.mark.parametrize("unit", [1e-6, 1e6])
def test_coverage_returns_within_500_steps_of_a_change(factor, shift, late, unit):
    rng = np.random.default_rng(int(unit))
    targets = unit * (shift + factor * rng.normal(size=500))
    reaches = stream(fitted(rng, scale=unit), targets, late)
    assert np.mean(abs(targets) <= reaches) == pytest.approx(0.9, abs=0.03)
    assert reaches.max() <= 2 * max(abs(targets).max(), 4 * unit)
    assert np.median(reaches[-200:]) < 1.3 * np.quantile(abs(targets), 0.9)


def test_it_follows_the_published_recursion():
    rng = np.random.default_rng(0)
    errors = list(abs(rng.normal(size=100)))
    targets = rng.normal(size=300) * np.linspace(1, 1.5, 300)
    online = AdaptiveConformal(0.3, gamma=0.013, window=100).fit(np.zeros(100), errors)
    level, expected = 0.3, []
    for target in targets:
        expected.append(np.sort(errors[-100:])[int(np.ceil(101 * (1 - level))) - 1])
        level += 0.013 * (0.3 - (abs(target) > expected[-1]))
        errors.append(abs(target))
    np.testing.assert_allclose(stream(online, targets), expected)


@pytest.mark.parametrize(
    "pattern",
    [lambda t: 1.01**t, lambda t: 1 + 50 * (t % 300 < 40), lambda t: t > 1000],
    ids=["growth", "bursts", "perfect at first"],
)
def test_misses_stay_near_alpha_in_the_long_run(pattern):
    rng = np.random.default_rng(0)
    targets = pattern(np.arange(2000)) * rng.uniform(0.5, 1, 2000)
    reaches = stream(fitted(rng), targets)
    assert np.isfinite(reaches).all() and np.mean(targets > reaches) < 0.115


def test_a_late_target_is_held_against_the_interval_that_was_issued():
    online = fitted(np.random.default_rng(0), gamma=0.004)
    issued = online.predict(0.0, step="early").upper
    for _ in range(20):
        online.update(0.0, 100.0)
    by_step, as_now = copy.deepcopy(online), online
    by_step.update(0.0, issued + 1, step="early")
    as_now.update(0.0, issued + 1)
    assert by_step._series[None][0].level == pytest.approx(as_now._series[None][0].level - 0.004)
    with pytest.raises(ValueError, match="Each is used once"):
        by_step.update(0.0, 1.0, step="early")


def test_each_horizon_has_its_own_state():
    rng = np.random.default_rng(0)
    online, targets = fitted(rng), rng.normal(size=300)
    alone = stream(copy.copy(online), targets, horizon=1)
    assert np.median(stream(online, 5 * targets, late=6, horizon="week")) > 5
    np.testing.assert_array_equal(stream(online, targets, horizon=1), alone)


def test_columns_are_horizons_whose_targets_come_one_by_one():
    rng = np.random.default_rng(0)
    online, targets = fitted(rng, (3,)), rng.normal(size=(500, 3)) * [1, 2, 4]
    reaches = []
    for now in range(500):
        reaches.append(online.predict(np.zeros(3), step=now).upper)
        for ahead in range(1, min(now, 3) + 1):
            online.update(0.0, targets[now - ahead, ahead - 1], step=now - ahead, horizon=ahead)
    np.testing.assert_allclose(np.mean(abs(targets) <= reaches, axis=0), 0.9, atol=0.03)
    with pytest.raises(ValueError, match="count from 1"):
        online.predict(0.0, horizon=0)


def test_whole_days_of_targets_do_not_make_it_swing():
    rng = np.random.default_rng(0)
    online, zeros, covered = fitted(rng), np.zeros((400, 1)), []
    for day in pd.date_range("2020-01-01", periods=30):
        targets, (lower, upper) = rng.normal(size=400), online.predict(zeros, step=day)
        covered.append(us.metrics.interval_coverage(targets, lower, upper))
        online.update(zeros, targets, step=day)
    assert min(covered) > 0.8 and np.mean(covered) == pytest.approx(0.9, abs=0.01)


@pytest.mark.parametrize("form", [lambda std: (0 * std, std), lambda std: Bounds(-std, std)])
def test_intervals_follow_a_predicted_spread(form):
    std = np.arange(1.0, 10.0)
    online = AdaptiveConformal().fit(form(std), 2 * std).update(form(3.0), 1.0)
    np.testing.assert_allclose(
        online.predict(form(np.array([0, 50, np.nan]))).upper, [2, 100, np.inf]
    )
    with pytest.raises(TypeError, match="with a spread"):
        online.predict(1.0)


def test_it_saves_and_pickles_in_mid_stream(tmp_path):
    rng = np.random.default_rng(0)
    online, targets = fitted(rng), 3 * rng.normal(size=120)
    stream(online, targets[:60], late=5, horizon=2)
    online.save(tmp_path / "online.h5")
    copies = [load(tmp_path / "online.h5") for load in (us.load, us.calibration.load)]
    copies.append(pickle.loads(pickle.dumps(online)))
    expected = stream(online, targets, 5, 60, horizon=2)
    for each in copies:
        np.testing.assert_array_equal(stream(each, targets, 5, 60, horizon=2), expected)


def test_threads_lose_no_target():
    online = fitted(np.random.default_rng(0), gamma=1e-4)

    def serve(step):
        online.predict(0.0, step=step)
        online.update(0.0, 0.0, step=step)
        return step % 100 or pickle.dumps(online)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(serve, range(2000)))
    [series] = online._series[None]
    assert series.level == pytest.approx(0.1 + 2000 * 1e-5) and not series.pending


@pytest.mark.parametrize(
    ("act", "message"),
    [
        (lambda online: online.update(0.0, np.nan), "no NaN"),
        (lambda online: online.update([0.0, np.inf], [1.0, 1.0]), "no NaN"),
        (lambda online: online.update([0.0, 0.0], [1.0]), "one row of each"),
        (lambda online: online.update(0.0, 9.0, step=3), "No interval waits"),
        (lambda online: online.predict([0.0, 0.0], step=[1]), "one for each of 2 rows"),
        (lambda online: online.predict(np.zeros((4, 2))), "Expected 1 predicted value"),
        (lambda online: online.fit([0.0] * 8, [1.0] * 8), "at least 9"),
        (lambda online: AdaptiveConformal().predict(0.0), "not fitted"),
        (lambda online: AdaptiveConformal(window=5), "window must be at least 9"),
    ],
)
def test_a_mistake_is_named_and_changes_nothing(act, message):
    online = fitted(np.random.default_rng(0))
    before = pickle.dumps(online)
    with pytest.raises(ValueError, match=message):
        act(online)
    assert pickle.dumps(online) == before


@pytest.mark.parametrize(
    ("issued", "asked"),
    [
        (pd.Timestamp("2020-01-01"), np.datetime64("2020-01-01")),
        (pd.Timestamp("2020-01-01").date(), np.datetime64("2020-01-01", "ns")),
        (pd.Timestamp("2020-01-01 01:00+01:00"), pd.Timestamp("2020-01-01", tz="UTC")),
        (pd.date_range("2020", periods=1, tz="CET"), np.array(["2019-12-31T23"], "M8[s]")),
        (pd.Timedelta(hours=1), np.timedelta64(3600 * 10**9, "ns")),
        (np.array(7), 7),
    ],
)
def test_a_step_is_found_again_in_another_type(issued, asked):
    online = fitted(np.random.default_rng(0))
    before = online.predict(0.0, step=issued).upper
    assert online.update(0.0, 100.0, step=asked).predict(0.0).upper > before


def test_the_columns_of_a_head_are_refused_with_the_remedy():
    with pytest.raises(ValueError, match=r"\(mean, std\).*Bounds"):
        AdaptiveConformal().fit(np.ones((20, 2)), np.ones(20))
