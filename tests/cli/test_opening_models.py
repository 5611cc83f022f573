from pathlib import Path

import keras
import numpy as np
import pytest

import uncertainty_suite as us
from uncertainty_suite.cli import main


class Unregistered(keras.layers.Dense):
    pass


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("x.npy", np.eye(3))


@pytest.mark.parametrize(
    "command",
    [
        "quantify own.keras x.npy",
        "benchmark -nn own.keras -d digits",
        "drift compare x.npy x.npy --model own.keras",
    ],
)
def test_every_command_names_the_code_that_a_model_lacks(command, capsys):
    keras.Sequential([keras.Input((3,)), Unregistered(2)]).save("own.keras")
    assert main(command.split()) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert "needs code that this command does not have" in line
    assert "Unregistered" in line


def test_an_ensemble_is_refused_where_one_model_is_needed(capsys):
    us.models.LazyEnsemble(2, Path("members"))
    assert main(["drift", "compare", "x.npy", "x.npy", "--model", "members"]) == 2
    assert "Watch one of its members" in capsys.readouterr().err
