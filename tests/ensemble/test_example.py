import runpy
from pathlib import Path

import numpy as np
import pytest


@pytest.fixture
def example(digits, tmp_path, monkeypatch):
    """Gives an example's `main`, and leaves a tiny stand-in for MNIST in `tmp_path`."""
    examples = Path(__file__).parents[2] / "examples"
    monkeypatch.syspath_prepend(examples)
    images = np.kron(digits.x_train[:320].reshape(-1, 8, 8), np.ones((3, 3)))
    x, y = np.pad(images * 255, [(0, 0), (2, 2), (2, 2)]).astype("uint8"), digits.y_train[:320]
    np.savez(tmp_path / "mnist.npz", x_train=x, y_train=y, x_test=x[:64], y_test=y[:64])
    return lambda name: runpy.run_path(examples / name)["main"]


def test_the_mnist_example_runs(example, tmp_path, capsys):
    example("mnist_ensemble.py")(tmp_path, tmp_path / "e", 2, 1, 0)
    assert capsys.readouterr().out.splitlines()[-1].startswith("ensemble of 2")


def test_the_snapshots_example_runs(example, tmp_path, capsys):
    example("mnist_snapshots.py")(tmp_path, 2, 2, 1)
    assert capsys.readouterr().out.splitlines()[-1].startswith("2 snapshots")
