import io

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
    table = pd.read_csv("s.csv")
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
    assert (
        text.splitlines()[0] == "pcs_prediction,pcs,std_prediction_0,std_prediction_1,std_0,std_1"
    )
    assert text.splitlines()[5] == "-1,NaN,NaN,NaN,NaN,NaN"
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
    np.testing.assert_allclose(found.iloc[:, :3], 2 * X, atol=1e-4)
    pd.DataFrame(X, columns=[*"abc"])[[*"cab"]].to_csv("x.csv", index=False)
    pd.DataFrame(0 * X, columns=[*"abc"]).to_csv("0.csv", index=False)
    assert (
        main(
            ["quantify", "two.keras", "query=x.csv", "doc=0.csv", "--columns", *"abc", "-q", "std"]
        )
        == 0
    )
    found = pd.read_csv(io.StringIO(capsys.readouterr().out))
    np.testing.assert_allclose(found.iloc[:, :3], X, atol=1e-4)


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
