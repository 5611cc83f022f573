import runpy
from pathlib import Path

import numpy as np


def test_the_mnist_example_runs(digits, tmp_path, monkeypatch, capsys):
    examples = Path(__file__).parents[2] / "examples"
    monkeypatch.syspath_prepend(examples)
    images = np.kron(digits.x_train[:256].reshape(-1, 8, 8), np.ones((3, 3)))
    x, y = np.pad(images * 255, [(0, 0), (2, 2), (2, 2)]).astype("uint8"), digits.y_train[:256]
    np.savez(tmp_path / "mnist.npz", x_train=x, y_train=y, x_test=x[:64], y_test=y[:64])
    runpy.run_path(examples / "mnist_ensemble.py")["main"](tmp_path, tmp_path / "e", 2, 1, 0)
    assert capsys.readouterr().out.splitlines()[-1].startswith("ensemble of 2")
