import runpy
import sys
from pathlib import Path

import numpy as np

EXAMPLES = Path(__file__).parents[2] / "examples"


def test_compare_monitors_at_toy_size(tmp_path, monkeypatch, capsys):
    monkeypatch.syspath_prepend(EXAMPLES)
    monkeypatch.chdir(tmp_path)
    import networks

    monkeypatch.setattr(networks, "DEBIAN_DATA", tmp_path / "absent")
    x, y = np.random.default_rng(0).integers(0, 256, (60, 28, 28), "uint8"), np.arange(60) % 10
    for name in ("mnist", "fashion-mnist", "notmnist", "cifar10"):
        np.savez(f"{name}.npz", x_train=x, y_train=y, x_test=x, y_test=y)
    for member in range(3):
        networks.lenet().save(f"mnist-{member}.keras")
    flags = "mnist --data-folder . --model-folder . --monitors energy"
    monkeypatch.setattr(sys, "argv", ["compare_monitors.py", *flags.split()])
    runpy.run_path(str(EXAMPLES / "compare_monitors.py"), run_name="__main__")
    header, _, *rows = [line for line in capsys.readouterr().out.splitlines() if "|" in line]
    assert "notMNIST" in header
    assert len(rows) == 5
    assert Path("report.html").exists()
