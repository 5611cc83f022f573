import runpy
import sys
from pathlib import Path

import keras
import numpy as np

EXAMPLES = Path(__file__).parents[2] / "examples"


def test_the_cifar10_example_at_toy_size(tmp_path, monkeypatch, capsys, rng):
    """Blur is plain to see in images of noise, so each set-up must notice it."""
    monkeypatch.syspath_prepend(EXAMPLES)
    monkeypatch.chdir(tmp_path)
    x, y = rng.integers(0, 256, (200, 8, 8, 3), "uint8"), np.arange(200) % 10
    np.savez("cifar10.npz", x_train=x, y_train=y, x_test=x, y_test=y)
    layers = [keras.layers.GlobalMaxPooling2D(), keras.layers.Dense(10, "softmax")]
    keras.Sequential([keras.Input((8, 8, 3)), *layers]).save("cifar10-0.keras")
    flags = "--data-folder . --model-folder . --reference 100 --runs 10"
    monkeypatch.setattr(sys, "argv", ["drift_cifar10.py", *flags.split()])
    runpy.run_path(str(EXAMPLES / "drift_cifar10.py"), run_name="__main__")
    lines = [line for line in capsys.readouterr().out.splitlines() if "AUC" in line]
    assert [float(line.split()[-1]) > 0.9 for line in lines] == [True] * 3
    assert Path("drift_cifar10.png").read_bytes().startswith(b"\x89PNG")
