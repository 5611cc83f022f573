import runpy
from pathlib import Path

import numpy as np

EXAMPLES = Path(__file__).parents[2] / "examples"


def test_the_cifar10_example_runs_on_made_up_images(tmp_path, monkeypatch, capsys):
    rng = np.random.default_rng(0)
    x, y = rng.integers(256, size=(20, 32, 32, 3), dtype="uint8"), np.arange(20) % 10
    for name in ("cifar10", "cifar100"):
        np.savez(tmp_path / f"{name}.npz", x_train=x, y_train=y, x_test=x, y_test=y)
    monkeypatch.syspath_prepend(EXAMPLES)
    main = runpy.run_path(str(EXAMPLES / "packed_cifar10.py"))["main"]
    main(["--data-folder", str(tmp_path), "--steps", "1"])
    printed = capsys.readouterr().out
    assert "63,552 parameters" in printed
    for model in ("Plain", "MC dropout", "Packed", "Deep ensemble"):
        assert f"| {model} |" in printed
