import json
import re
import tracemalloc

import keras
import numpy as np
import pandas as pd
import pytest
from scipy import signal, stats
from scipy.special import expit

from uncertainty_suite import cli, drift

AWKWARD = "<b>$x_1$ & 50%"
ANSWERS = {"label": "churned", "probability": "score"}


def customers(rows, seed=0, start="2024-01-01", spread=2.5):
    rng = np.random.default_rng(seed)
    score = expit(rng.normal(0, spread, rows))
    return pd.DataFrame(
        {
            "id": np.arange(rows) + seed * rows,
            "date": pd.Timestamp(start) + pd.to_timedelta(np.arange(rows) * 56 // rows, "D"),
            "age": rng.normal(40, 10, rows),
            "calls": rng.poisson(0.5, rows),
            AWKWARD: rng.choice(["a", AWKWARD, "c"], rows, p=[0.7, 0.29, 0.01]),
            "score": score,
            "churned": (rng.random(rows) < score) * 1.0,
        }
    )


@pytest.fixture(scope="module")
def reference():
    return customers(8000)


@pytest.fixture(scope="module")
def current():
    table = customers(8000, 1, "2024-03-04")
    table.loc[2000:2999, "age"] += 8
    table.loc[4000:4999, AWKWARD] = table[AWKWARD].mask(table.index % 5 == 0)
    table.loc[7000:, ["score", "churned"]] = customers(8000, 2, spread=1)[["score", "churned"]]
    table.loc[6000:, "churned"] = np.nan
    return table


@pytest.fixture(scope="module")
def weekly(reference, current):
    return drift.report(reference, current, "week", **ANSWERS)


def test_it_says_what_moved_when_and_by_how_much(reference, current, weekly):
    table = weekly.table
    assert list(table.index[:2]) == ["2024-03-04", "2024-03-11"]
    assert list(table["moved"]) == [[], [], ["age"], [], [AWKWARD], [], [], ["predictions"]]
    assert weekly.left_out == {"id": "id"}
    assert "Not tested: id (an ID)." in str(weekly)
    assert list(weekly.columns.index) == [AWKWARD, "age", "calls"]
    old, new = reference["age"], current["age"][2000:3000]
    edges = [-np.inf, *np.quantile(old, np.arange(11) / 10), np.inf]
    p, q = (np.histogram(values, edges)[0] / len(values) for values in (old, new))
    p, q = np.maximum(p, 0.5 / len(old))[q > 0], q[q > 0]
    age = weekly.columns.loc["age"]
    assert age["psi"] == pytest.approx(np.sum((q - p) * np.log(q / p)), rel=0.02)
    assert age["distance"] == pytest.approx(stats.wasserstein_distance(old, new))
    assert weekly.columns.loc[AWKWARD, "missing"] == 200 / 8000


def test_accuracy_is_estimated_and_measured_where_labels_have_come(current, weekly):
    table, right = weekly.table, (current["score"] > 0.5) == current["churned"]
    assert list(table["accuracy"][:6]) == pytest.approx(right.to_numpy().reshape(8, -1).mean(1)[:6])
    assert table["accuracy"][6:].isna().all()
    assert list(table["is_worse"]) == [False] * 7 + [True]
    true = np.maximum(current["score"], 1 - current["score"]).to_numpy().reshape(8, -1).mean(1)
    assert list(table["estimated_accuracy"]) == pytest.approx(true, abs=0.015)
    assert weekly.verdict.startswith("The model seems worse in 1 of 8 periods. Accuracy is an est")


def test_a_rare_class_that_the_model_stops_finding_is_named(rng):
    old, same, blind = (expit(rng.normal(-3.5, spread, 3000)) for spread in (2.5, 2.5, 1.2))
    labelled = pd.DataFrame({"score": old, "churned": rng.random(3000) < old})
    found = drift.report(labelled, pd.DataFrame({"score": np.r_[same, blind]}), 3000, **ANSWERS)
    assert found.table["estimated_accuracy"].is_monotonic_increasing
    assert re.search(r"recall of class 1 is an estimated \d% in 3000–5999", found.verdict)
    assert "no sign" not in found.verdict
    assert "recall" not in drift.report(labelled, pd.DataFrame({"score": same}), **ANSWERS).verdict


def test_labels_show_what_no_estimate_can(reference):
    current = customers(2000, 1).assign(churned=lambda t: t["churned"].to_numpy()[::-1])
    found = drift.report(reference, current, **ANSWERS)
    assert found.verdict.startswith("The model is worse. Accuracy is ")
    assert found.is_drift
    assert not found.table["is_drift"].any()


def test_the_form_and_the_order_of_the_rows_do_not_matter(reference, current, weekly):
    shuffled = current.sample(frac=1, random_state=0).iloc[:, ::-1]
    forms = [
        (shuffled[start : start + 3000] for start in range(0, 8000, 3000)),
        current.assign(date=current["date"].dt.strftime("%Y%m%d").astype(int)),
        current.assign(date=current["date"].dt.strftime("%d/%m/%Y")),
        current.assign(date=(current["date"] - pd.Timestamp(0)).dt.total_seconds()),
        current.rename(columns={"age": "Age"}).set_index("date"),
    ]
    for form in forms:
        pd.testing.assert_frame_equal(
            drift.report(reference, form, "week", **ANSWERS).table, weekly.table
        )
    keys = np.arange(8000) // 1000
    for rows, by in (current, 1000), (current, keys), (current.assign(batch=keys), "batch"):
        found = drift.report(reference, rows, by, **ANSWERS)
        assert list(found.table["psi"]) == pytest.approx(list(weekly.table["psi"]))


def test_a_verdict_needs_size_as_well_as_significance():
    old, new = np.random.default_rng(0).normal([[0], [0.1]], size=(2, 50_000))
    found = drift.report(old, new)
    assert found.changes["p_value"][0] < 1e-9
    assert found.verdict.startswith("No drift found")
    assert drift.report(old, new, psi=0.005).is_drift


@pytest.mark.parametrize("rows", [15, 200])
def test_false_alarms_are_held_over_columns_and_periods(rows):
    def draw(rng, n):
        codes = {"code": rng.zipf(1.5, n).astype(str), "rare": (rng.random(n) < 0.002) * 1}
        return pd.DataFrame({"x": rng.exponential(size=n), "n": rng.poisson(2, n)} | codes)

    alarms = 0
    for rng in map(np.random.default_rng, range(25)):
        options = {"psi": 0, "categorical": ["code"]}
        alarms += drift.report(draw(rng, 1500), draw(rng, 20 * rows), rows, **options).is_drift
    assert alarms <= 3


def test_dependent_rows_are_judged_by_the_references_own_periods():
    found = []
    for rng in map(np.random.default_rng, range(10)):
        old, new = np.split(signal.lfilter([0.2], [1, -0.98], rng.normal(size=16_000)), 2)
        shifted = np.r_[new[:-400], new[-400:] + 3]
        found.append(
            [
                drift.report(old, new, 400).is_drift,
                drift.report(old, new, 400, dependent=False).is_drift,
                drift.report(old, shifted, 400).table["is_drift"].iloc[-1],
            ]
        )
    false, naive, caught = np.sum(found, axis=0)
    assert (false <= 1, naive, caught >= 9) == (True, 10, True)


def test_a_sorted_reference_hides_no_drift():
    old, new = np.random.default_rng(0).normal([[0], [0.6]], size=(2, 3000))
    assert drift.report(np.sort(old), new).is_drift


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ([f"c{i // 2}" for i in range(400)], [f"d{i}" for i in range(100)]),
        ([f"a sentence on {i} things" for i in range(300)], [f"zz{i}" for i in range(300)]),
        ([5.0] * 200, [4.0] * 200),
        ([0.0] * 200, [np.nan] * 200),
        ([np.nan] * 200, [1.5] * 200),
        ([0, 1] * 200, [0.5] * 200),
        ([1e12 + 0.25, 1e12 + 0.5] * 200, [1e12 + 0.5] * 200),
    ],
)
def test_awkward_columns(old, new):
    old, new = pd.DataFrame({"x": old}), pd.DataFrame({"x": new})
    found = drift.report(old, new)
    assert json.loads(found.to_json())["is_drift"]
    assert not drift.report(old, old[::-1]).is_drift


@pytest.mark.parametrize(
    ("draw", "change"),
    [
        (lambda rng: rng.random(2000) * (rng.random(2000) < 0.08), lambda x: x * 1000),
        (lambda rng: rng.random(2000) * (rng.random(2000) < 0.08), lambda x: x / 1000),
        (lambda rng: rng.exponential(size=2000), lambda x: np.where(x < 0.1, -999, x)),
        (lambda rng: rng.normal(size=2000), lambda x: np.r_[x[60:], [-99999] * 60]),
        (lambda rng: rng.normal(size=2000), lambda x: np.where(x > 1.5, 10 * x, x)),
    ],
)
def test_a_change_within_an_outer_decile_is_found(draw, change, rng):
    old, new = draw(rng), draw(rng)
    assert list(drift.report(old, np.r_[new, change(new)], 2000).table["is_drift"]) == [False, True]


def test_values_beyond_a_small_references_range_are_no_alarm():
    tables = np.random.default_rng(0).normal(size=(30, 2050, 5))
    assert sum(drift.report(rows[:50], rows[50:]).is_drift for rows in tables) <= 3


def test_class_one_is_named_and_swapped_classes_are_refused(reference):
    table = reference[:500].assign(churned=np.where(reference["churned"][:500], "churn", "stay"))
    with pytest.raises(ValueError, match=r"worse than chance.*class 1 is 'stay'"):
        drift.report(table, table, **ANSWERS)
    table["score"] = 1 - table["score"]
    assert "class 1 is 'stay'" in str(drift.report(table, table, **ANSWERS))
    found = drift.report(table.assign(churned=0), table.assign(churned=0), **ANSWERS)
    assert ("only one class" in str(found), "low" in found.table) == (True, False)


def test_columns_and_periods_are_matched_by_their_names(reference):
    old = reference[:400][["date", "age"]].assign(Age=reference["score"], tags=[[1]] * 400)
    new = old.assign(Age=old["Age"] + (old.index >= 200))
    with pytest.raises(ValueError, match="'tags' holds lists"):
        drift.report(old, new)
    for rows in new, new.drop(columns="age"):
        assert drift.report(old, rows, "week", ignore=["age", "tags"]).table["moved"].iloc[0] == [
            "Age"
        ]
    by = pd.Series(np.arange(400) // 200)[::-1]
    found = drift.report(old, new, by, ignore=["tags"], dependent=False)
    assert found.table["psi"].idxmax() == "1"


def test_named_classes_a_threshold_of_ones_own_and_regression(reference):
    def named(table):
        words = np.array(["no", "yes"])
        return table.assign(
            said=words[(table["score"] > 0.8) * 1], churned=words[table["churned"].astype(int)]
        )

    old, new = named(reference), named(customers(3000, 1))
    real = np.mean(new["said"] == new["churned"])
    found = drift.report(old, new, prediction="said", **ANSWERS).table.iloc[0]
    assert (found["accuracy"], found["estimated_accuracy"]) == (real, pytest.approx(real, abs=0.02))
    found = drift.report(old, new, prediction="said", label="churned").table.iloc[0]
    assert (found["accuracy"], "low" in found) == (real, False)
    old, new = (
        reference.assign(guess=reference["age"] + reference["score"]),
        new.assign(guess=new["age"] + 2),
    )
    found = drift.report(old, new, prediction="guess", label="age")
    assert found.table["mae"].iloc[0] == pytest.approx(2)
    assert "The mean error is 2, against 0.49" in found.verdict


def test_the_page_is_one_file_and_the_json_is_strict(weekly, tmp_path):
    page = weekly.write_html(tmp_path / "report.html").read_text()
    assert "<h1>The model seems worse in 1 of 8 periods</h1>" in page
    assert "<b>$x" not in page
    assert "</b>estimated recall<br>" in page
    assert "&lt;b&gt;$x_1$ &amp; 50%" in page
    assert all(link.startswith("data:") for link in re.findall('(?:src|href)="(.*?)"', page))
    weekly.to_json(tmp_path / "report.json")
    saved = json.loads((tmp_path / "report.json").read_text(), parse_constant=pytest.fail)
    assert saved["periods"][2]["moved"] == ["age"]
    assert saved["periods"][-1]["accuracy"] is None


@pytest.mark.parametrize("has_model", [False, True])
def test_images_go_through_features_and_show_their_strangest(has_model, tmp_path):
    rng = np.random.default_rng(0)
    old, new = rng.random((2, 400, 8, 8, 1), "float32")
    new[250:, :4] = 0
    layers = [
        keras.layers.Conv2D(
            4, 3, activation="relu", kernel_initializer=keras.initializers.HeNormal(0)
        ),
        keras.layers.Flatten(),
    ]
    head = keras.layers.Dense(3, "softmax", kernel_initializer=keras.initializers.HeNormal(1))
    model = keras.Sequential([keras.Input((8, 8, 1)), *layers, head]) if has_model else None
    found = drift.report((old, np.arange(400) % 3), new, 200, model=model, alpha=0.001)
    assert list(found.table["is_drift"]) == [False, True]
    assert "features" in found.table["moved"].iloc[1]
    assert (found.unfamiliar.index >= 250).all()
    assert ("alarms" in found.table) == ("estimated_accuracy" in found.table) == has_model
    if has_model:
        assert found.write_html(tmp_path / "report.html").read_text().count('alt="Row ') == 10


def test_named_inputs_of_one_value_are_columns_and_others_get_a_note(rng):
    old, new = ({name: rng.normal(size=(400, 1)) for name in "ab"} for _ in range(2))
    new["b"] += 2
    assert drift.report(old, new).table["moved"].iloc[0] == ["b"]
    old["a"], new["a"] = rng.normal(size=(2, 400, 3))
    model = keras.Model(
        inputs := {name: keras.Input(x.shape[1:], name=name) for name, x in old.items()},
        keras.layers.Dense(2, "softmax")(keras.layers.Concatenate()(list(inputs.values()))),
    )
    assert any("not one by one" in note for note in drift.report(old, new, model=model).notes)


def test_memory_does_not_grow_with_the_rows(reference):
    part, peaks = customers(20_000, 1), []
    for parts in 2, 12:
        tracemalloc.start()
        drift.report(
            reference[:500],
            (part for _ in range(parts)),
            40_000,
            ignore=[AWKWARD, "date"],
            **ANSWERS,
        )
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.2 * peaks[0]


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        (lambda t: t.drop(columns="age"), {}, r"lack the reference's columns \['age'\]"),
        (lambda t: t.assign(age=[[1]] * 200), {}, "'age' holds lists"),
        (lambda t: t, {"by": pd.Series(0, range(1, 201))}, "index of by"),
        (lambda t: t[:0], {}, "Expected new rows"),
        (lambda t: t.drop(columns="date"), {"by": "week"}, "needs one column of dates"),
        (lambda t: t, {"by": "weak"}, "Or split by hour"),
        (lambda t: t, {"by": 0}, "at least 1"),
        (lambda t: t, {"by": [1, 2]}, "an entry of by for each"),
        (lambda t: t, {"label": "churn"}, "churned"),
        (lambda t: t, {"probability": "age"}, "Expected probabilities"),
        (lambda t: t, {"probability": "score", "model": object()}, "one source"),
        (lambda t: t, {"ignore": ["age", "calls", AWKWARD, "score", "churned"]}, "No column can"),
        (lambda t: t.assign(churned=2), ANSWERS, "from 0 to 1"),
    ],
)
def test_bad_input_is_refused(reference, change, options, message):
    with pytest.raises(ValueError, match=message):
        drift.report(reference[:200], change(reference[:200]), **options)


def test_the_command_gives_a_page_json_and_a_status(reference, current, tmp_path, capsys):
    old, new, page = (str(tmp_path / name) for name in ("old.csv", "new.csv", "out.html"))
    reference[["date", "age"]].to_csv(old, index=False)
    current[["date", "age"]].to_csv(new, index=False)
    command = ["drift", "report", old, new, "-o", page]
    assert cli.main([*command, "--by", "week", "--json"]) == 1
    assert json.loads(capsys.readouterr().out)["periods"][2]["moved"] == ["age"]
    assert cli.main([*command, "--by", "1000", "--last", "2"]) == 0
    assert capsys.readouterr().out.startswith("Drift in 1 of 8 periods. What moved: age")
    assert "Drift in 1 of 8" in (tmp_path / "out.html").read_text()
    assert cli.main([*command[:-1], new]) == 2
