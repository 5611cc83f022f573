"""The tutorials run, and what they say of their results is true.

The tutorial that needs KerasHub is in `hub/test_tutorial.py`.
"""

import numpy as np
import pandas as pd
from pytest import approx

from .snippets import TUTORIALS, picture_sources, run_page


def run_tutorial(name, folder):
    page = TUTORIALS / f"{name}.md"
    script = run_page(page, folder)
    assert picture_sources(page, folder)
    return script


def test_the_table_with_gaps(tmp_path):
    it = run_tutorial("table", tmp_path)
    left = it.test["left"].to_numpy() == 1
    assert it.calibration["left"].sum() == approx(350, abs=30)

    # Class weights spoil the probabilities, and the guard repairs them.
    assert it.plain.history.history["val_ece"][-1] < 0.025
    assert it.weighted.history.history["val_ece"][-1] == approx(0.17, abs=0.03)
    inflated = it.weighted.predict(it.batches(it.test), verbose=0)[:, 0]
    assert inflated.mean() == approx(0.24, abs=0.03)
    assert left[abs(inflated - 0.7) < 0.05].mean() == approx(0.2, abs=0.07)
    assert (it.chance.mean(), left.mean()) == approx((0.08, 0.065), abs=0.01)

    # The predictions miss most leavers, and the sets reach them.
    assert np.mean(it.verdict.prediction == left) == approx(0.94, abs=0.015)
    assert np.mean(it.verdict.prediction[left] == 0) == approx(0.7, abs=0.08)
    assert (it.call.mean(), it.reached) == approx((0.4, 0.9), abs=0.05)

    weeks = it.report.table
    moved = [sorted(set(names) & set(it.kinds)) for names in weeks["moved"]]
    assert moved == [[]] * 2 + [["hours"]] * 2 + [["hours", "plan"]] * 2
    assert weeks["is_drift"].tolist() == [False] * 2 + [True] * 4
    assert weeks["is_reliable"].tolist() == [True] * 4 + [False] * 2
    before, after = weeks.iloc[:4], weeks.iloc[4:]
    assert before["alarms"].max() < 0.025
    assert after["alarms"].mean() == approx(0.45, abs=0.08)
    assert after["estimated_accuracy"].mean() > before["estimated_accuracy"].mean()
    assert after["estimated_recall"].mean() < before["estimated_recall"].mean() / 2


def test_the_forecasts(tmp_path):
    it = run_tutorial("forecasts", tmp_path)

    # Each table has the cold days, the warm days, and all days.
    plain, head = it.plain_coverage, it.head_coverage
    assert plain["coverage"].tolist() == approx([0.75, 1, 0.9], abs=0.05)
    assert plain["width"].tolist() == approx([105] * 3, rel=0.1)
    assert head["coverage"].tolist() == approx([0.9] * 3, abs=0.06)
    assert head["width"].tolist()[:2] == approx([140, 40], rel=0.15)
    assert head.loc["all days", "width"] < plain.loc["all days", "width"]

    assert it.is_inside[:"2024-06"].mean() == approx(0.9, abs=0.04)
    assert it.is_inside["2024-07":].mean() == approx(0.55, abs=0.07)
    (change,) = it.errors.index[it.changes.locations]
    assert abs(change - pd.Timestamp("2024-07-01")).days <= 21

    assert it.y_new.between(*it.intervals["adaptive"]).mean() == approx(0.9, abs=0.02)
    fixed, adaptive = (np.mean((upper - lower)[-365:]) for lower, upper in it.intervals.values())
    assert adaptive / fixed == approx(2, abs=0.3)
