"""Time an exported MC dropout model in each runtime, and compare its scores with ours."""

import tempfile
from functools import partial
from pathlib import Path

import harness
import keras
import workloads

import uncertainty_suite as us
from uncertainty_suite.deploy import runtimes

RUNTIMES = {"model": runtimes.saved_model, "m.onnx": runtimes.onnx, "m.tflite": runtimes.litert}
ARGUMENTS = {"quantifier": "mutual_information", "num_samples": 32, "seed": 0}


def measure(workload, folder):
    keras.utils.set_random_seed(0)
    network, x = workload(keras)
    model = us.models.stochastic_from_keras(network)
    served = us.deploy.to_keras(model, **ARGUMENTS)
    opened = [load(us.deploy.export(served, folder / name)) for name, load in RUNTIMES.items()]
    for rows in (1, 100):
        ours = partial(model.predict_quantified, x[:rows], **ARGUMENTS)
        calls = [partial(run, {served.inputs[0].name: x[:rows]}) for run in opened]
        times = [harness.duration(harness.warm_seconds(call, 9)) for call in (ours, *calls)]
        gap = max(abs(call()["score"] - ours()[1]).max() for call in calls)
        yield [workload.__name__, rows, *times, f"{gap:.0e}"]


def requests():
    """One warm request of 1 and of 100 inputs, with each runtime's default settings."""
    cases = harness.size((workloads.convnet, workloads.tabular), (workloads.tabular,))
    with tempfile.TemporaryDirectory() as folder:
        table = [row for workload in cases for row in measure(workload, Path(folder))]
    header = ["Network", "Inputs", "`predict_quantified`", "SavedModel", "ONNX Runtime", "LiteRT"]
    harness.print_table([*header, "Largest difference"], table)


if __name__ == "__main__":
    harness.main(requests)
