"""Tune the energy monitor for 100 episodes, here and in Monitizer, on the same weights and data.

    python benchmarks/tuning.py --data-folder data --model-folder models

Both maximise the share of noisy digits caught at a TNR of at least 95%, by random search, on
5,000 images a split. Neither clock includes imports or making the noisy images.
"""

import argparse
import contextlib
import io
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import MagicMock

import harness
import numpy as np

sys.path.append(str(Path(__file__).parent.parent / "examples"))

NOISE = "Noise/Gaussian"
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


def prepare(args, folder):
    import networks

    import uncertainty_suite as us

    model = networks.trained("mnist", args.data_folder, args.model_folder)
    model.save(folder / "model.keras")
    data = us.data.load_dataset("mnist", args.data_folder, pixel_range=(0, 1), max_rows=args.rows)
    splits = {
        "train": data.get_ID_train(),
        "val": data.get_ID_val(),
        "ood": data.get_OOD_val(NOISE),
    }
    arrays = {name: split.x[..., None] for name, split in splits.items()}
    arrays["probs"] = model.predict(arrays["val"][:64], verbose=0)
    np.savez(folder / "data.npz", *model.get_weights(), **arrays)
    (folder / "objective.ini").write_text(INI.format(episodes=args.episodes))


def ours(folder):
    import keras

    import uncertainty_suite as us
    from uncertainty_suite.cli.benchmark import objective_of, search_of
    from uncertainty_suite.compat.configs import OptimizationConfig

    arrays = dict(np.load(folder / "data.npz"))
    model = keras.saving.load_model(folder / "model.keras")
    config = OptimizationConfig(folder / "objective.ini")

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
        found.append(us.tuning.tune(monitor, Data(), objective_of(config, None), search_of(config)))

    found = []
    first, again = harness.seconds(tune), harness.warm_seconds(tune)
    return {"first": first, "again": again, "caught": found[0].value}


def monitizer(folder):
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

    arrays = dict(np.load(folder / "data.npz"))
    network = NeuralNetwork()
    network.set_pytorch_model(torch_lenet([arrays[f"arr_{i}"] for i in range(10)]))
    config = OptimizationConfig(str(folder / "objective.ini"))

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
    return {"first": time, "caught": float(objective(monitor)), "pass": passes[size], "batch": size}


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


def main():
    import networks

    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    networks.add_folders(parser)
    parser.add_argument("--rows", type=int, default=5000)
    parser.add_argument("--episodes", type=int, default=100)
    args = parser.parse_args()
    python = harness.torch_python(no_deps=["monitizer==0.0.1", "tabulate"])
    with tempfile.TemporaryDirectory() as folder:
        prepare(args, Path(folder))
        peer = harness.run(__file__, "monitizer", folder, python=python)
        runs = [harness.run(__file__, "ours", folder) for _ in range(3)]
    own = {key: float(np.median([run[key] for run in runs])) for key in runs[0]}
    print(f"Monitizer's pass takes {peer['pass']:.3f} s at its best batch size, {peer['batch']}.")
    rows = [["Monitizer", peer["first"], "", f"{peer['caught']:.1%}"]]
    for label, key in (("first call", "first"), ("later calls", "again")):
        ratio = harness.verdict(peer["first"] / own[key], 50)
        rows.append([f"uncertainty-suite, {label}", own[key], ratio, f"{own['caught']:.1%}"])
    harness.print_table(["Tuning energy", "Seconds", "Speed-up", "Caught"], rows)


if __name__ == "__main__":
    if sys.argv[1:2] in (["ours"], ["monitizer"]):
        harness.answer(globals()[sys.argv[1]](Path(sys.argv[2])))
    else:
        main()
