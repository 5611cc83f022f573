import io
from pathlib import Path

import keras
import numpy as np
import pandas as pd
import pytest
from keras import layers

import uncertainty_suite as us
from uncertainty_suite.cli import main

X = np.random.default_rng(0).normal(size=(9, 3)).round(3)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path = tmp_path_factory.mktemp("quantify") / "model.keras"
    keras.Sequential([keras.Input((3,)), layers.Dropout(0.4), layers.Dense(2, "softmax")]).save(
        path
    )
    return str(path)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("x.npy", X)


def test_scores_match_the_library(saved):
    assert main(["quantify", saved, "x.npy", "-q", "var_ratio", "-o", "s.csv", "--seed", "1"]) == 0
    table = pd.read_csv("s.csv", index_col="row")
    assert list(table) == ["prediction", "var_ratio"]
    expected = us.models.load_model(saved).predict_quantified(X, "var_ratio", seed=1)
    np.testing.assert_allclose(table.to_numpy().T, expected)


def test_a_table_with_a_gap_and_several_quantifiers(saved, capsys):
    table = pd.DataFrame(X, columns=["a", "b", "c"]).assign(Label="cat")
    table.loc[4, "b"] = np.nan
    table.to_csv("x.csv", sep=";", decimal=",", index=False)
    command = ["quantify", saved, "x.csv", "--drop", "label", "--decimal", ",", "-q", "pcs", "std"]
    assert main(command) == 0
    text = capsys.readouterr().out
    assert text.startswith("row,pcs_prediction,pcs,std_prediction_0,std_prediction_1,std_0,std_1\n")
    assert text.splitlines()[5] == "4,-1,NaN,NaN,NaN,NaN,NaN"
    expected = us.models.load_model(saved).predict_quantified(table[["a", "b", "c"]], "pcs")[1]
    np.testing.assert_allclose(pd.read_csv(io.StringIO(text))["pcs"], expected, atol=1e-6)


def test_named_inputs_columns_and_a_custom_loss(capsys):
    inputs = {name: keras.Input((3,), name=name) for name in ("query", "doc")}
    model = keras.Model(inputs, layers.Dropout(1e-7)(inputs["query"] - inputs["doc"]))
    model.compile(loss=own_loss)
    model.save("two.keras")
    np.savez("both.npz", doc=X, query=3 * X)
    assert main(["quantify", "two.keras", "x.npy", "x.npy", "-q", "std"]) == 2
    assert "NAME=FILE" in capsys.readouterr().err
    assert main(["quantify", "two.keras", "query=both.npz", "doc=both.npz", "-q", "std"]) == 0
    found = pd.read_csv(io.StringIO(capsys.readouterr().out))
    np.testing.assert_allclose(found.iloc[:, 1:4], 2 * X, atol=1e-4)
    pd.DataFrame(X, columns=[*"abc"])[[*"cab"]].to_csv("x.csv", index=False)
    pd.DataFrame(0 * X, columns=[*"abc"]).to_csv("0.csv", index=False)
    assert (
        main(
            ["quantify", "two.keras", "query=x.csv", "doc=0.csv", "--columns", *"abc", "-q", "std"]
        )
        == 0
    )
    found = pd.read_csv(io.StringIO(capsys.readouterr().out))
    np.testing.assert_allclose(found.iloc[:, 1:4], X, atol=1e-4)


def own_loss(truth, predicted):
    return (truth - predicted) ** 2


def test_arrays_go_to_npz(saved):
    assert main(["quantify", saved, "x.npy", "-q", "std", "-o", "s.npz"]) == 0
    assert {key: x.shape for key, x in np.load("s.npz").items()} == {
        "prediction": (9, 2),
        "std": (9, 2),
    }


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["x.npy", "-q", "var_ration"], "Did you mean 'var_ratio'"),
        (["gone.npy"], "no such file"),
        (["x.npy", "x.npy"], "one array for each"),
        (["x.npy", "-o", "s.xlsx"], "ends in one of"),
        (["x.npz", "-o", "x.npz"], "would overwrite the data"),
    ],
)
def test_bad_input_is_one_line(saved, capsys, arguments, message):
    np.savez("x.npz", x=X)
    assert main(["quantify", saved, *arguments]) == 2
    assert message in capsys.readouterr().err
    np.testing.assert_array_equal(np.load("x.npz")["x"], X)


def test_each_row_gets_a_line_with_its_id_and_what_is_skipped_is_said(saved, capsys):
    Path("x.csv").write_text("Export\nid,a,b,c\n007,NA,NA,-5\n,,,\n=1+1,1,2,3\nTotal,4,5,6\n")
    assert main(["quantify", saved, "x.csv", "--keep", "ID", "-q", "pcs"]) == 0
    out, err = capsys.readouterr()
    table = pd.read_csv(io.StringIO(out), dtype={"id": str})
    assert table["row"].tolist() == [0, 1, 2, 3]
    assert table["id"].fillna("").tolist() == ["007", "", "'=1+1", "Total"]
    assert table["pcs"].isna().tolist() == [True, True, False, False]
    assert "note: x.csv: Skipped line 1" in err


def test_a_read_only_file_is_kept(saved, capsys):
    Path("s.csv").write_text("kept")
    Path("s.csv").chmod(0o444)
    assert main(["quantify", saved, "x.npy", "-o", "s.csv"]) == 2
    assert "read-only" in capsys.readouterr().err and Path("s.csv").read_text() == "kept"


@pytest.mark.parametrize("name", ["mds_z-ood.csv", "z-collective.csv", "z-monitor.h5"])
def test_the_benchmark_overwrites_no_input(saved, capsys, name):
    Path(name).write_text("1,2,3")
    command = ["benchmark", "-nn", saved, "-d", "digits", "--ood", name, "-m", "mds", "msp"]
    assert main([*command, "-o", "z"]) == 2
    assert "would overwrite" in capsys.readouterr().err and Path(name).read_text() == "1,2,3"
