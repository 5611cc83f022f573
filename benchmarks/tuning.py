"""Tune the energy monitor for 100 episodes, here and in Monitizer, on the same weights and data.

Both maximise the share of noisy digits caught at a TNR of at least 95%, by random search, on
5,000 images a split. Neither clock includes imports or making the noisy images.
"""

import contextlib
import io
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import MagicMock

import harness
import numpy as np

NOISE, TARGET = "Noise/Gaussian", 50
INI = f"""
[Optimization.Objective]
type = single-objective
function = OptimalForOODClassSubjectToFNR
[Optimization.Objective.Specification]
ood_classes = {NOISE}
tnr_minimum = 95
[Optimization.Optimizer]
type = random
[Optimization.Optimizer.Random]
episodes = {{episodes}}
"""


def episodes():
    return harness.size(100, 3)


def prepare(folder):
    """Write the model, the data and Monitizer's settings, for both sides to read."""
    import uncertainty_suite as us

    model, rows = harness.lenet(), harness.size(5000, 200)
    model.save(folder / "model.keras")
    data_folder = harness.options.data_folder
    data = us.data.load_dataset("mnist", data_folder, pixel_range=(0, 1), max_rows=rows)
    splits = {
        "train": data.get_ID_train(),
        "val": data.get_ID_val(),
        "ood": data.get_OOD_val(NOISE),
    }
    arrays = {name: split.x[..., None] for name, split in splits.items()}
    arrays["probs"] = model.predict(arrays["val"][:64], verbose=0)
    np.savez(folder / "data.npz", *model.get_weights(), **arrays)
    (folder / "objective.ini").write_text(INI.format(episodes=episodes()))


def ours(folder):
    import keras

    import uncertainty_suite as us

    arrays = dict(np.load(Path(folder, "data.npz")))
    model = keras.saving.load_model(Path(folder, "model.keras"))
    objective = us.tuning.Detection([NOISE], tnr_minimum=95)

    class Data(us.data.Dataset):
        def get_ID_train(self):
            return arrays["train"]

        def get_ID_val(self):
            return arrays["val"]

        get_ID_test = get_ID_train  # never scored

        def get_OOD_val(self, name):
            return arrays["ood"]

    def tune():
        monitor = us.monitors.get("energy", model)
        found.append(us.tuning.tune(monitor, Data(), objective, us.tuning.RandomSearch(episodes())))

    found = []
    first, again = harness.seconds(tune), harness.warm_seconds(tune)
    return {"first": first, "again": again, "caught": found[0].value}


def monitizer(folder):
    """Its search, warm and at its best batch size. What it imports but does not use is mocked."""
    for unused in ("onnx", "onnx2pytorch", "torchvision", "matplotlib", "matplotlib.pyplot"):
        sys.modules[unused] = MagicMock()
    sys.modules["monitizer.benchmark.dataset"] = MagicMock()
    sys.modules["monitizer.benchmark"] = MagicMock()
    import torch
    from monitizer.monitors.EnergyMonitor import Monitor
    from monitizer.network.neural_network import NeuralNetwork
    from monitizer.optimizers.optimization_config import OptimizationConfig
    from monitizer.optimizers.optimization_functions import optimize_monitor_random
    from monitizer.optimizers.single_objectives import OptimalForOODClassSubjectToFNR

    arrays = dict(np.load(Path(folder, "data.npz")))
    network = NeuralNetwork()
    network.set_pytorch_model(torch_lenet([arrays[f"arr_{i}"] for i in range(10)]))
    config = OptimizationConfig(str(Path(folder, "objective.ini")))

    def batches(name, size):  # ready tensors, which spares it a DataLoader's work
        x = torch.from_numpy(arrays[name]).permute(0, 3, 1, 2)
        return [(batch, None) for batch in x.split(size)]

    def one_pass(size):
        ready = batches("val", size)
        return harness.warm_seconds(lambda: Monitor(network, None).get_scores(ready))

    probs = network(batches("val", 64)[0][0]).softmax(1)
    np.testing.assert_allclose(probs, arrays["probs"], atol=1e-4)
    passes = {size: one_pass(size) for size in (64, 128, 256, 512, 1024)}
    size = min(passes, key=passes.get)
    train, val, ood = (batches(name, size) for name in ("train", "val", "ood"))
    data = SimpleNamespace(
        get_ID_train=lambda: train, get_ID_val=lambda: val, get_OOD_val=lambda name: ood
    )
    monitor = Monitor(network, data, ["threshold", "temperature"])
    objective = OptimalForOODClassSubjectToFNR(config)
    with contextlib.redirect_stdout(io.StringIO()):
        time = harness.seconds(lambda: optimize_monitor_random(monitor, objective, config))
    return {"seconds": time, "caught": float(objective(monitor))}


def torch_lenet(weights):
    """The LeNet of examples/networks.py, less its softmax."""
    import torch
    from torch import nn

    net = nn.Sequential(
        *(nn.Conv2d(1, 6, 5, padding=2), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(6, 16, 5), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()),
        *(nn.Linear(400, 120), nn.ReLU(), nn.Linear(120, 84), nn.ReLU(), nn.Linear(84, 10)),
    )
    weights[4] = weights[4].reshape(5, 5, 16, 120).transpose(2, 0, 1, 3).reshape(400, 120)
    for parameter, array in zip(net.parameters(), weights, strict=True):
        moved = array.transpose(3, 2, 0, 1) if array.ndim == 4 else array.T
        parameter.data = torch.from_numpy(moved.copy())
    return net.eval().to(memory_format=torch.channels_last)


def peers():
    """Our first call, which compiles the network, and later ones, against Monitizer warm."""
    with tempfile.TemporaryDirectory() as folder:
        prepare(Path(folder))
        peer = harness.call(monitizer, folder, peer="torch")
        runs = [harness.call(ours, folder) for _ in range(harness.size(3, 1))]
    own = {key: float(np.median([run[key] for run in runs])) for key in runs[0]}
    speeds = [
        harness.Speed("Tuning a monitor", case, "Monitizer", peer["seconds"], own[key], TARGET)
        for case, key in (("first call", "first"), ("later calls", "again"))
    ]
    shares = own["caught"], peer["caught"]  # negative if no episode met the TNR
    caught = " / ".join(f"{share:.1%}" if share >= 0 else "TNR not met" for share in shares)
    harness.print_speeds(speeds, {"Caught: ours / Monitizer": [caught] * len(speeds)})


if __name__ == "__main__":
    harness.main(peers)
