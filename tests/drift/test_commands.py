import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from uncertainty_suite import cli


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Runs a drift command, and returns its status with its JSON or its text."""
    monkeypatch.chdir(tmp_path)

    def run(line):
        status = cli.main(["drift", *line.split()])
        out, err = capsys.readouterr()
        return status, json.loads(out) if "--json" in line and status < 2 else out + err

    return run


@pytest.fixture
def prices(rng):
    close = (50 + rng.normal(size=600) + 8 * (np.arange(600) >= 366)).round(2)
    return pd.DataFrame(
        {"date": pd.date_range("2020-01-01", periods=600), "close": close, "n": "X"}
    )


def test_series_reports_and_plots_a_change(run, prices):
    prices.to_csv("a.csv", index=False)
    status, report = run("series a.csv --column close --plot out.pdf --json")
    assert (status, report["locations"], report["changes"][0]["time"]) == (1, [366], "2021-01-01")
    assert Path("out.pdf").read_bytes().startswith(b"%PDF")
    assert "2021-01-01" in run("series a.csv")[1]
    assert [run(f"series a.csv --last {rows}")[0] for rows in (234, 233)] == [1, 0]


def test_series_is_the_same_however_it_is_saved(run, prices):
    prices.to_csv("a.csv", index=False)
    prices[::-1].to_csv("newest.csv")
    prices.to_csv("europe.csv", sep=";", decimal=",", date_format="%d.%m.%Y", index=False)
    prices.to_csv("america.csv", date_format="%m/%d/%Y", index=False)
    names = ("a", "newest", "europe", "america")
    first, *others = (run(f"series {name}.csv --column CLOSE --json") for name in names)
    assert others == [first] * 3
    np.save("a.npy", prices["close"])
    assert run("series a.npy --json")[1]["locations"] == [366]


def test_series_takes_gaps_and_a_running_total(run, prices):
    total = 10**9 + np.cumsum(1000 * prices["close"] * (1 + (prices.index >= 100))).round()
    prices.assign(close=prices["close"].mask(prices.index == 5), total=total).to_csv("a.csv")
    assert run("series a.csv --column close --json")[1]["locations"] == [366]
    assert run("series a.csv --json")[1]["columns"] == ["close", "total"]


def test_series_names_what_is_wrong(run, prices):
    pd.concat([prices, prices]).to_csv("stacked.csv", index=False)
    prices[:20].to_csv("short.csv", index=False)
    prices.assign(close=prices["close"].mask(prices.index == 5, np.inf)).to_csv(
        "gap.csv", index=False
    )
    for line, message in (
        ("stacked.csv", "several series"),
        ("short.csv", "at least 30 points"),
        ("short.csv --column clos", "Did you mean 'close'"),
        ("gap.csv", "row 5, column 'close'"),
        ("nowhere.csv", "no such file"),
    ):
        status, text = run(f"series {line}")
        assert status == 2
        assert message in text


def test_compare_names_the_columns_that_moved(run, customers):
    days = pd.date_range("2020-01-01", periods=600)
    for name, rows, age in (("old", slice(300), 40), ("new", slice(300, 600), 55)):
        table = customers(300, age=age).assign(day=days[rows], id=np.arange(600)[rows])
        table.to_csv(f"{name}.csv", index=False)
    status, report = run("compare old.csv new.csv --json")
    assert (status, report["moved"], report["left_out"]) == (1, ["age"], ["day", "id"])
    assert run("compare old.csv new.csv --ignore age")[0] == 0
    assert run("compare old.csv new.csv --test mmd --permutations 99 --json")[1]["p_value"] == 0.01
    assert run("compare old.csv new.csv --permutations 99")[0] == 2


def test_compare_reads_codes_times_and_gaps(run, rng):
    rows = np.arange(400)
    table = pd.DataFrame(
        {
            "customer": np.cumsum(rng.integers(1, 9, 400)),
            "timestamp": 1_700_000_000 + 60 * rows,
            "date": 20220101 + rows // 20,
            "code": np.where(rows == 5, "X", ["01", "02"] * 200),
            "x": np.where(rows == 300, np.nan, np.sin(rows % 200)),
        }
    )
    table[:200].to_csv("a.csv", index=False)
    table[200:].to_csv("b.csv", index=False)
    for line in ("a.csv b.csv", "b.csv a.csv", "a.csv b.csv --test mmd"):
        status, report = run(f"compare {line} --json")
        assert (status, report["left_out"]) == (0, ["customer", "timestamp", "date"])
    assert "Empty cells: x 0.0% to 0.5%" in run("compare a.csv b.csv")[1]
    assert run("compare a.csv b.csv --column customer")[0] == 1
    assert "No column of a.csv can be tested" in run("compare a.csv b.csv --ignore code x")[1]


def test_compare_arrays_through_a_model(run, digits):
    import keras

    weights = keras.initializers.HeNormal(0)
    layers = [keras.layers.Dense(units, kernel_initializer=weights) for units in (6, 2)]
    keras.Sequential([keras.Input((64,)), *layers]).save("model.keras")
    np.save("old.npy", digits.x_train[:300])
    np.savetxt("same.csv", digits.x_test[:100], delimiter=",")
    np.savez("new.npz", x=1 - digits.x_test[:100])
    for options in ("", "--model model.keras", "--encoder --pca 4"):
        assert run(f"compare old.npy same.csv {options}")[0] == 0
        assert run(f"compare old.npy new.npz {options}")[0] == 1


DAYS = pd.bdate_range("2020-01-01", periods=300)
TIMES = {
    "Datum": DAYS.strftime("%Y%m%d"),
    "t": (DAYS - pd.Timestamp(0)).total_seconds().astype(int),
    "quarter": pd.period_range("1950Q1", periods=300, freq="Q").astype(str),
    "day": range(300),
    "index": DAYS,
}


@pytest.mark.parametrize("name", TIMES)
@pytest.mark.filterwarnings("error:Parsing .* quarterly")
def test_a_recent_change_is_found_with_the_newest_row_first(tmp_path, name):
    values = np.random.default_rng(0).normal(size=300) + 5 * (np.arange(300) >= 240)
    table = pd.DataFrame({"v": values}, TIMES[name])[::-1]
    if name == "index":
        table.to_parquet(path := tmp_path / "x.parquet")
    else:
        table.to_csv(path := tmp_path / "x.csv", index_label=name)
    assert cli.main(["drift", "series", str(path), "--last", "100"]) == 1
    assert cli.main(["drift", "series", str(path), "--last", "30"]) == 0
