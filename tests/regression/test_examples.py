import importlib
from pathlib import Path

import numpy as np


def test_the_examples_run(noisy_line, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples")
    uci, intervals = map(importlib.import_module, ("uci_gaussian_ensemble", "regression_intervals"))
    monkeypatch.setattr(uci, "MEMBERS", 2)
    x, y, std = noisy_line(1200)
    judged = uci.study(x, 1000 * y, np.arange(800), np.arange(800, 1200), 300, seed=0)
    assert judged["nll"] < np.mean(np.log(1000 * std)) + 1.42 + 0.2  # 1.42 is for the true noise

    for row in intervals.in_time_order(x, y, 100):
        assert 0.8 < row["coverage"] < 0.97
