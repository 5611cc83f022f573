"""Tables as they come: codes, text, IDs, times and empty cells."""

import itertools
import pickle
from functools import partial

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from sklearn.decomposition import PCA

from uncertainty_suite import drift
from uncertainty_suite.drift import categories
from uncertainty_suite.drift.kinds import column_kinds
from uncertainty_suite.drift.schema import TableSchema

MMD = partial(drift.KernelMMDDriftDetector, n_perm=199, seed=0)
KS = drift.KSDriftDetector
ONLINE = partial(drift.OnlineMMDDriftDetector, ert=100, window_size=10, seed=0)
each_detector = pytest.mark.parametrize("make", [MMD, KS], ids=["mmd", "ks"])
WORDS = ["the", "order", "came", "late", "and", "was", "cold", "please", "refund", "my", "money"]


def codes(prefix, count, times):
    return pd.DataFrame({"code": [f"{prefix}{i}" for i in range(count)] * times})


def sentences(rng, rows):
    return [" ".join(rng.choice(WORDS, rng.integers(5, 12))) for _ in range(rows)]


def alarms_within(detector, rows):
    return any(detector.update(row).is_drift for row in rows.to_dict("records"))


@each_detector
@pytest.mark.parametrize(("count", "times"), [(100, 1), (100, 2), (40, 3)])
@pytest.mark.parametrize("others", [0, 5])
def test_codes_never_seen_are_drift(make, count, times, others, rng):
    old, new = (
        table.join(pd.DataFrame(rng.normal(size=(len(table), others))))
        for table in (codes("a", 200, 2), codes("b", count, times))
    )
    result = make().fit(old).test(new)
    assert result.is_drift
    assert result.statistic > 0


def test_codes_never_seen_are_drift_in_a_stream():
    detector = ONLINE().fit(codes("a", 200, 2))
    assert not alarms_within(detector, codes("a", 10, 1))
    assert alarms_within(detector, codes("b", 10, 1))


@each_detector
def test_rare_codes_text_and_gaps_raise_no_false_alarms(make, rng):
    alarms = 0
    for _ in range(60):
        x = pd.DataFrame({"code": rng.zipf(1.3, 150).astype(str), "x": rng.normal(size=150)})
        x = x.assign(code="c" + x["code"], note=sentences(rng, 150))
        x = x.mask(rng.random(x.shape) < 0.1)
        alarms += make().fit(x[:100]).test(x[100:]).is_drift
    assert alarms <= stats.binom.ppf(0.995, 60, 0.05)


@each_detector
def test_text_is_tested_by_its_lengths_and_characters(make, rng):
    detector = make().fit(pd.DataFrame({"code": sentences(rng, 300)}))
    assert detector.column_kinds == {"code": "text"}
    assert detector.test(codes("zz", 300, 1)).is_drift
    assert detector.test(pd.DataFrame({"code": [*map(str.upper, sentences(rng, 50))]})).is_drift


@each_detector
def test_a_table_with_nothing_to_test_is_an_error(make):
    with pytest.raises(ValueError, match=r"No column can be tested.*'code': 'id'"):
        make().fit(codes("zz", 300, 1))


@each_detector
@pytest.mark.parametrize("column", ["plan", "income", "active", "size"])
def test_empty_cells_get_a_verdict_and_their_rate_is_tested(make, column, customers):
    old, new = customers(300), customers(200)
    detector = make().fit(old)
    for rows, is_drift in ((1, False), (100, True), (200, True)):
        batch = new.assign(**{column: new[column].mask(new.index < rows)})
        assert detector.test(batch).is_drift == is_drift
        assert make().fit(batch).test(old).is_drift == is_drift


@each_detector
@pytest.mark.parametrize("reducer", [None, PCA(2)], ids=["plain", "pca"])
@pytest.mark.parametrize("shape", [(4,), (2, 2)])
def test_nan_in_an_array_is_an_empty_cell(make, reducer, shape, rng):
    old, new = rng.normal(size=(2, 200, *shape))
    old[3, 0] = new[7, 1] = np.nan
    detector = make(reducer=reducer).fit(old)
    assert not detector.test(new).is_drift
    assert detector.test(new + 1).is_drift
    new[:100, 1] = np.nan
    assert detector.test(new).is_drift


def test_values_and_gaps_agree_with_scipy(rng):
    old, new = rng.normal(size=(2, 100, 2))
    old[:5], new[:25, 0], new[:6, 1] = np.nan, np.nan, np.nan
    new[:, 1] += 0.6
    result = KS().fit(old).test(new)
    expected = stats.fisher_exact([[5, 95], [25, 75]]), stats.ks_2samp(old[5:, 1], new[6:, 1])
    assert result.features["test"].tolist() == ["missing", "ks"]
    np.testing.assert_allclose(result.features["p_value"], [2 * each.pvalue for each in expected])
    np.testing.assert_allclose(result.missing, [[0.05, 0.25], [0.05, 0.06]])


@pytest.mark.parametrize("column", ["plan", "income"])
def test_a_stream_tests_the_rate_of_empty_cells(column, customers):
    detector, rows = ONLINE().fit(customers(300)), customers(10)
    assert not alarms_within(detector, rows.assign(**{column: rows[column].mask(rows.index == 3)}))
    assert alarms_within(detector, rows.assign(**{column: None}))


def test_columns_in_different_units_weigh_the_same_in_an_array(rng):
    old, new = rng.normal([50_000, 0], [10_000, 0.01], size=(2, 200, 2))
    new[:, 1] += 0.45
    result = MMD().fit(old).test(new)
    assert result.p_value == 0.005
    assert result.statistic == pytest.approx(MMD().fit(pd.DataFrame(old)).score(pd.DataFrame(new)))
    stream = ONLINE().fit(old)
    assert any(stream.update(row).is_drift for row in new[:10])
    for settings in ({"feature_extractor": np.array}, {"kernel": drift.GaussianKernel(1e4)}):
        assert not MMD(**settings).fit(old).test(new).is_drift
    assert not MMD().fit(old[..., None]).test(new[..., None]).is_drift


ROWS = np.arange(400)
DAYS = pd.date_range("2022-01-01", periods=400)
GAPPY = 1000 + np.cumsum(1 + ROWS * 7 % 5)
SHUFFLED = np.r_[ROWS[:200] * 77 % 200, 200 + ROWS[:200] * 77 % 200]


@pytest.mark.parametrize(
    ("name", "values", "kind"),
    [
        ("customer", GAPPY, "id"),
        ("customer", GAPPY[SHUFFLED], "id"),
        ("orderID", (GAPPY**2)[SHUFFLED], "id"),
        ("order_id", ROWS // 3, "id"),
        ("ref", [f"INV-{row}" for row in GAPPY], "id"),
        ("ref", [f"{row:06}" for row in GAPPY], "id"),
        ("timestamp", 1.7e9 + 60.5 * SHUFFLED, "time"),
        ("created_at", 1_700_000_000_000 + 1000 * SHUFFLED, "time"),
        ("when", 1_700_000_000 + ROWS // 2, "time"),
        ("date", DAYS.strftime("%Y%m%d").astype(int)[SHUFFLED], "time"),
        ("date", 20220101 + ROWS // 200, "time"),
        ("month", DAYS.strftime("%Y%m").astype(int), "time"),
        ("year", 2020 + ROWS // 200, "time"),
        ("when", DAYS, "time"),
        ("when", DAYS.date, "time"),
        ("when", DAYS.to_period("M"), "time"),
        ("when", DAYS.strftime("%d.%m.%Y"), "time"),
    ],
)
@each_detector
def test_ids_and_times_are_left_out_and_said(make, name, values, kind):
    table = pd.DataFrame({name: values, "x": np.sin(ROWS % 200)})
    with pytest.warns(UserWarning, match=f"Left out.*'{name}': '{kind}'"):
        detector = make().fit(table[:200])
    result = detector.test(table[200:])
    assert (result.is_drift, result.left_out) == (False, {name: kind})


def test_measurements_are_not_taken_for_ids_or_times(rng):
    table = pd.DataFrame(
        {
            "salary": np.sort(rng.lognormal(15, 0.5, 300).astype(int)),
            "amount": np.sort(rng.choice(800_000, 300, replace=False)),
            "totalSales": np.sort(rng.integers(10**9, 2 * 10**9, 300)),
            "revenue": rng.integers(10**9, 2 * 10**9, 300),
            "price": rng.integers(20_000_000, 20_300_000, 300),
            "response_time": np.sort(rng.exponential(size=300)),
            "store_id": rng.integers(30, size=300),
            "year": rng.integers(1990, 2020, 300),
            "wait": pd.to_timedelta(rng.random(300), "h"),
        }
    )
    assert TableSchema.infer(table).of_kind("number") == list(table)


SORTED_MEASUREMENTS = {
    "uniform": lambda rng, rows: rng.choice(10**6, rows, replace=False) + 10**6,
    "normal": lambda rng, rows: rng.normal(10**7, 10**6, rows).astype(int),
    "as large as epoch times": lambda rng, rows: rng.integers(10**9, 2 * 10**9, rows),
}


@pytest.mark.parametrize("form", [pd.DataFrame, lambda table: table[::-1], np.array])
@pytest.mark.parametrize("draw", SORTED_MEASUREMENTS.values(), ids=SORTED_MEASUREMENTS)
def test_a_measurement_is_tested_although_the_table_is_sorted_by_it(draw, form, rng):
    def table(rows, factor=1):
        values = (factor * np.sort(draw(rng, rows))).round()
        return form(pd.DataFrame({"level": values, "x": np.sin(ROWS[:rows])}))

    for rows, growth in ((40, 1.3), (80, 1.8)):  # the second leaves the range of a normal one
        for detector in (KS(alpha=0.01).fit(table(rows)), MMD(alpha=0.01).fit(table(rows))):
            assert set(detector.column_kinds.values()) == {"number"}
            found = [detector.test(table(rows, factor)) for factor in (1, growth, 100)]
            assert [(r.is_drift, r.left_out) for r in found] == [(i > 0, {}) for i in range(3)]
    assert drift.report(table(80), table(80, 1.8)).is_drift


@pytest.mark.parametrize("make", [MMD, KS, partial(KS, reducer=PCA(1))], ids=["mmd", "ks", "pca"])
@pytest.mark.parametrize(("form", "name"), [(pd.DataFrame, "customer"), (np.array, 0)])
def test_ids_with_random_gaps_are_told_by_the_new_rows(make, form, name, rng, tmp_path):
    ids = np.sort(rng.choice(10**6, 400, replace=False))
    table = pd.DataFrame({"customer": ids, "x": np.sin(ROWS % 200)})
    old, new = form(table[:200]), form(table[200:])
    make().fit(old).save(tmp_path / "detector.h5")
    detector = drift.load(tmp_path / "detector.h5")
    with pytest.warns(UserWarning, match="Left out"):
        result = detector.test(new)
    without = make().fit(table[["x"]][:200]).test(table[["x"]][200:])
    assert (result.left_out, result.p_value) == ({name: "id"}, without.p_value)
    assert detector.test(old).left_out == {}
    assert make(numeric=[name]).fit(old).test(new).is_drift
    assert drift.report(old, new).left_out == {name: "id"}
    assert drift.DriftDetectionExperiment(detector).evaluate(new, form(table[200:] + 9), 5).auc == 1


def test_a_stream_says_that_a_sorted_column_may_be_ids(rng):
    table = pd.DataFrame({"level": np.sort(rng.choice(10**6, 60, replace=False)), "x": 1.5})
    with pytest.warns(UserWarning, match=r"sorted by \['level'\]"):
        assert ONLINE(ert=10).fit(table).column_kinds["level"] == "number"


def test_an_array_has_the_kinds_of_its_table(rng):
    x = np.c_[GAPPY, rng.normal(size=400) + (ROWS >= 200), 1.7e9 + ROWS / 3]
    assert column_kinds(x) == column_kinds(pd.DataFrame(x)) == {0: "id", 1: "number", 2: "time"}
    with pytest.warns(UserWarning, match="Left out"):
        assert KS().fit(x[:200]).test(x[200:]).moved == [1]
    assert sorted(KS(numeric=[0, 2]).fit(x[:200]).test(x[200:]).moved) == [0, 1, 2]
    words = rng.choice(["a", "b"], (50, 2))
    assert KS().fit(words).test(np.full((50, 2), "a")).is_drift


@each_detector
@pytest.mark.parametrize(
    ("text", "values"),
    [(["01", "02"], [1, 2]), (["1.50", "2"], [1.5, 2]), (["TRUE", "FALSE"], [True, False])],
)
def test_one_stray_word_does_not_make_other_codes(make, text, values):
    spelled, typed = (pd.DataFrame({"code": each}) for each in (text * 100 + ["X"], values * 100))
    assert not make().fit(spelled).test(typed).is_drift
    if values[0] == 1:
        assert not make().fit(typed).test(spelled).is_drift
        assert make().fit(typed).test(spelled.replace(text[0], "X")).is_drift


@pytest.mark.parametrize("make", [MMD, KS, ONLINE], ids=["mmd", "ks", "online"])
def test_kinds_and_gaps_are_saved(make, rng, tmp_path):
    table = pd.DataFrame({"id": GAPPY, "note": sentences(rng, 400), "x": rng.normal(size=400)})
    table = table.mask(rng.random(table.shape) < 0.1)
    with pytest.warns(UserWarning, match="Left out"):
        detector = make().fit(table[:200])
    detector.save(tmp_path / "detector.h5")
    copies = [drift.load(tmp_path / "detector.h5"), pickle.loads(pickle.dumps(detector)), detector]
    if make is ONLINE:
        found = [[*map(each.update, table[200:220].to_dict("records"))] for each in copies]
    else:
        found = [each.test(table[200:]) for each in copies]
    assert found[0] == found[1] == found[2]


def test_the_bound_is_above_the_exact_p_value():
    totals = np.array([2, 2, 3, 7, 12])
    tables = np.array([c for c in itertools.product(*map(range, totals + 1)) if sum(c) == 9])
    chances = stats.multivariate_hypergeom.pmf(tables, totals, 9)
    statistics = categories.pearson(tables, totals, 9 / 26).sum(axis=1)
    for observed in np.quantile(statistics, [0.2, 0.5, 0.9, 1]):
        exact = chances[statistics >= observed - 1e-9].sum()
        assert exact <= categories._upper_bound(totals, 9, observed)


def test_clear_drift_in_rare_categories_needs_no_draws(rng):
    table = categories.count_table(rng.integers(200, size=600), rng.integers(100, 300, size=300))
    assert categories.chi2_p_value(table, 0.05, 1000, rng=None) < 1e-10


def test_work_without_end_is_refused_with_the_limit():
    with pytest.raises(ValueError, match="at most 1,000,000"):
        MMD(n_perm=10**9)
    with pytest.raises(ValueError, match="reaches an alpha of 1e-06"):
        MMD(alpha=1e-9)
    with pytest.raises(ValueError, match="at least 1e-07"):
        KS(alpha=1e-9).fit(codes("a", 200, 2)).test(codes("b", 100, 1))


@pytest.mark.parametrize("kind", [drift.KernelMMDDriftDetector, drift.OnlineMMDDriftDetector])
def test_the_extractor_may_come_first(kind):
    first, reducer = next(iter(kind().get_params())), PCA(2)
    found = kind(np.tanh, reducer, **{first: 200}).get_params()
    assert found == kind(200, feature_extractor=np.tanh, reducer=reducer).get_params()
