import numpy as np
import pandas as pd
import pytest
from scipy import stats
from scipy.signal import lfilter

from uncertainty_suite import plots
from uncertainty_suite.drift import ConceptDriftCheckTimeSeries
from uncertainty_suite.drift.series import shifts
from uncertainty_suite.drift.series.cycles import strongest_cycle

TIMES = np.arange(3000)
check = ConceptDriftCheckTimeSeries().concept_check


def autoregressive(noise, weight):
    return lfilter([1], [1, -weight], noise)


def wave(periods):
    return np.sin(np.cumsum(2 * np.pi / np.broadcast_to(periods, TIMES.shape)))


def garch(noise):
    variance, values = 1.0, []
    for draw in noise.tolist():
        values.append(draw * variance**0.5)
        variance = 0.05 + 0.1 * values[-1] ** 2 + 0.85 * variance
    return np.array(values)


QUIET = {
    "noise": lambda noise: noise,
    "skewed noise": np.exp,
    "counts": lambda noise: noise > 1.5,
    "autoregressive": lambda noise: autoregressive(noise, 0.7),
    "heavy shocks": lambda noise: autoregressive(stats.t.ppf(stats.norm.cdf(noise), 3), 0.9),
    "slow wander under noise": lambda noise: autoregressive(noise, 0.9) + 2 * np.roll(noise, 1500),
    "sine": lambda noise: wave(40 + 5 * noise[0]),
    "noisy sine": lambda noise: wave(50) + 0.3 * noise,
    "square wave": lambda noise: np.sign(wave(70 + noise[0])) + 0.1 * noise,
    "sine of ten windows": lambda noise: wave(1000 + 30 * noise[0]),
    "walk with heavy steps": lambda noise: stats.t.ppf(stats.norm.cdf(noise), 3).cumsum(),
    "clustered volatility": garch,
    "growth": lambda noise: np.exp(TIMES / 1000 + 0.2 * wave(12) + 0.05 * noise),
    "scattered gaps": lambda noise: np.where(np.roll(noise, 1500) > 1.3, np.nan, noise),
    "trend": lambda noise: TIMES / 300 + noise,
}
CHANGES = {
    "mean": lambda noise, late: noise + 1.5 * late,
    "huge step": lambda noise, late: noise + 1000 * late,
    "variance": lambda noise, late: noise * (1 + late),
    "amplitude": lambda noise, late: wave(50) * (1 + 2 * late) + 0.2 * noise,
    "frequency": lambda noise, late: wave(np.where(late, 20, 40)) + 0.2 * noise,
    "autocorrelation": lambda noise, late: np.where(late, autoregressive(noise, 0.7), noise),
    "mean under autocorrelation": lambda noise, late: autoregressive(noise, 0.8) + 5 * late,
    "missing rate": lambda noise, late: np.where(
        np.roll(noise, 1500) > 2 - 1.5 * late, np.nan, noise
    ),
    "jump in a slow wander": lambda noise, late: autoregressive(noise, 0.9) + 9 * late,
}


@pytest.mark.parametrize("kind", QUIET)
def test_stationary_series_are_quiet(kind, rng):
    assert sum(bool(check(QUIET[kind](rng.normal(size=3000))).locations) for _ in range(5)) <= 1


@pytest.mark.parametrize("kind", CHANGES)
def test_each_change_is_found_once(kind, rng):
    hits = others = 0
    for start in rng.integers(300, 2700, size=6):
        locations = check(CHANGES[kind](rng.normal(size=3000), start <= TIMES)).locations
        hit = any(abs(location - start) <= 50 for location in locations)
        hits, others = hits + hit, others + len(locations) - hit
    assert hits >= 5
    assert others <= 1


MONTHS = np.arange(200)
SEASON = np.resize([3, 1, 0, -1, -2, -1, 0, 2, -3, 0, -3, 4], 200)
TEXTBOOK = {
    "early drop": (100, [28], 5, lambda noise: noise - 2 * (MONTHS[:100] >= 28)),
    "shifts in a season": (
        200,
        [60, 170],
        5,
        lambda noise: noise + SEASON - 3 * (MONTHS >= 60) - 4 * (MONTHS >= 170),
    ),
    "late fourfold jump": (
        200,
        [185],
        0,
        lambda noise: np.exp(MONTHS / 90 + SEASON / 15 + noise / 10) * np.where(MONTHS < 185, 1, 4),
    ),
    "slopes": (
        1000,
        [300, 700],
        40,
        lambda noise: np.repeat([0.1, 0.4, 0.8], [300, 400, 300]).cumsum() + 5 * noise,
    ),
}


@pytest.mark.parametrize("kind", TEXTBOOK)
def test_textbook_changes_are_found_with_no_settings(kind, rng):
    length, starts, margin, make = TEXTBOOK[kind]
    found = [check(make(rng.normal(size=length))).locations for _ in range(10)]
    right = [len(f) == len(starts) and np.allclose(f, starts, 0, margin) for f in found]
    assert sum(right) >= 9


def test_many_changes_do_not_hide_each_other(rng):
    locations = check(rng.normal(size=3000) + 4 * (TIMES // 250 % 2)).locations
    np.testing.assert_allclose(locations, np.arange(250, 3000, 250), atol=3)


def test_jumps_within_a_window_are_each_found(rng):
    starts = [500, 540, 610, 645, 740, 1800, 1860]
    levels = np.array([0, 10, 2, 14, 5, -6, 4, -6])[np.searchsorted(starts, TIMES, "right")]
    scores, threshold, locations = check(levels + rng.normal(size=3000))
    assert locations == starts
    assert (scores[starts] > threshold).all()


def test_changes_all_along_a_short_series_do_not_raise_the_threshold(rng):
    starts = [50, 95, 120, 175, 205, 260, 290, 345]
    x = 8 * (np.searchsorted(starts, np.arange(400), "right") % 2) * np.linspace(1, 3, 400)
    found = ConceptDriftCheckTimeSeries.for_length(400).concept_check(x + rng.normal(size=400))
    assert found.locations == starts


def test_the_threshold_is_the_fence_where_that_is_above_chance(rng):
    x = rng.normal(size=3000)
    scores, threshold, _ = ConceptDriftCheckTimeSeries(threshold_index=20).concept_check(x)
    first, third = np.quantile(scores, [0.25, 0.75])
    assert threshold == pytest.approx(third + 20 * (third - first), rel=0.05)
    assert ConceptDriftCheckTimeSeries(threshold_index=0).concept_check(x).threshold > scores.max()


def test_columns(rng):
    x = rng.normal(size=(3000, 6))
    x[:, 0] = 7
    assert check(x).locations == []
    x[1000:, 3] += 3
    np.testing.assert_allclose(check(pd.DataFrame(x)).locations, [1000], atol=5)
    flipped = np.where(TIMES < 2000, 1, -1) * x[:, 1] + 0.5 * x[:, 2]
    np.testing.assert_allclose(check(np.c_[x[:, 1], flipped]).locations, [2000], atol=20)


def test_series_with_no_noise():
    assert check(np.ones(400)).locations == check(np.arange(400)).locations == []
    assert check(TIMES >= 1234).locations == [1234]
    assert check(TIMES == 1234).locations == []


def test_units_change_nothing(rng):
    x = rng.normal(size=3000) * (1 + 2 * (TIMES > 900))
    for scaled in (1e-30 * x, 1e9 + 50 * x):
        np.testing.assert_allclose(check(scaled).drift_score, check(x).drift_score, atol=0.05)


def test_the_evidence_is_that_of_generalised_least_squares(rng):
    """Each explanation's errors, from its covariance written out. A bend gets no other term."""
    test, clock = shifts.ShiftTest(24), np.arange(24) + 0.5
    x = rng.normal(size=24).cumsum() + 3 * (clock - 10).clip(0)
    x = (x - x.mean()) / x.std()
    plain, bent = [], []
    for noise in shifts._noises(24):
        precision = np.linalg.inv(noise.covariance)
        precision *= np.exp(np.linalg.slogdet(noise.covariance)[1] / 24)

        def remainder(design, precision=precision):
            weighted = precision @ design
            return precision - weighted @ np.linalg.solve(design.T @ weighted, weighted.T)

        trend = np.vander(clock / 24, noise.degree + 1)
        floor = shifts._FAINTEST**2 * np.trace(remainder(trend))
        plain.append(x @ remainder(trend) @ x + floor)
        bent.append(x @ remainder(np.c_[trend, (clock - 10).clip(0)]) @ x + floor)
    place = 10 - shifts.MARGIN
    ratio = min(plain * test._factors) / min(bent * test._change_factors[shifts.BEND, :, place])
    found = test.evidence(x[None], 0, None, bends=True)[shifts.BEND, 0, place]
    assert found == pytest.approx(23 * np.log(ratio), abs=0.01)


@pytest.mark.parametrize("kind", [shifts.JUMP, shifts.BEND, shifts.BOTH])
def test_a_change_is_placed_between_the_blocks(kind, rng):
    since = np.arange(400) - 233 + 0.5
    x = [5 * (since > 0), since.clip(0), 9 * (since > 0) + since.clip(0) / 10][kind]
    assert shifts.locate(x + 0.1 * rng.normal(size=400), 225, 16, kind) == 233


@pytest.mark.parametrize("period", [7, 12, 52.18])
def test_a_cycle_is_learned_beside_a_trend_and_a_jump(period, rng):
    phases = 2 * np.pi * TIMES[:600] / period
    cycle = 3 * np.sin(phases) + 2 * np.cos(2 * phases)
    x = cycle + TIMES[:600] / 10 + 15 * (TIMES[:600] > 200) + 0.3 * rng.normal(size=600)
    found = strongest_cycle(x, 100)
    assert found.period == pytest.approx(period, rel=0.002)
    assert np.std(found.values - cycle) < 0.2


@pytest.mark.parametrize("as_flags", [False, True])
def test_labels_set_the_threshold(as_flags, rng):
    """Only the large change is known as one, so the threshold rises above the small one."""
    x = rng.normal(size=3000) * np.select([TIMES < 1000, TIMES < 2000], [1, 2.5], 50)
    assert len(check(x).locations) == 2
    labelled = ConceptDriftCheckTimeSeries(need_label=True)
    with pytest.raises(ValueError, match="pass the known changes"):
        labelled.concept_check(x)
    _, threshold, locations = labelled.concept_check(x, TIMES == 2010 if as_flags else [2010])
    np.testing.assert_allclose(locations, [2000], atol=5)
    assert labelled.concept_check(x[:1500])[1:] == (threshold, [])
    with pytest.raises(ValueError, match="indices from 0 to 2999"):
        labelled.concept_check(x, [3000])
    with pytest.raises(ValueError, match="need_label is False"):
        check(x, [2010])


@pytest.mark.parametrize("settings", [(10, 1, 1), (10, 10, 10), (40, 40, 40), (200, 1, 200)])
def test_the_ends_of_each_range_work(settings, rng):
    length = 3 * settings[0]
    scores, _, _ = ConceptDriftCheckTimeSeries(*settings, 2).concept_check(rng.normal(size=length))
    assert scores.shape == (length,)
    assert scores.max() < 30


def test_bad_input_says_what_is_needed(rng):
    x = rng.normal(size=(400, 2))
    with pytest.raises(ValueError, match=r"at least 300 points.*at most 83"):
        ConceptDriftCheckTimeSeries(100).concept_check(x[:250])
    with pytest.raises(ValueError, match="every cell is empty"):
        check(x * np.nan)
    x[17, 1] = np.inf
    with pytest.raises(ValueError, match="row 17, column 1"):
        check(x)
    with pytest.raises(ValueError, match="step must be at most the window_size"):
        ConceptDriftCheckTimeSeries(window_size=20, step=21)


def test_it_repeats_and_plots_only_on_request(rng, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    days = pd.date_range("2020-01-01", periods=3000)
    series = pd.Series(rng.normal(size=3000) + 4 * (TIMES >= 700), days, name="$ in $")
    result = check(series)
    np.testing.assert_array_equal(result.drift_score, check(series).drift_score)
    assert not list(tmp_path.iterdir())
    figure = plots.concept_drift(series, result, "out.pdf")
    assert (tmp_path / "out.pdf").read_bytes().startswith(b"%PDF")
    assert len(figure.axes[0].collections[0].get_segments()) == 1
