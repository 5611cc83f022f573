"""Time adaptive sampling on trained networks that have dropout after each block.

    python benchmarks/adaptive.py mnist cifar10 --data-folder data --model-folder models

The networks are trained on first use. Times are for the first `TIMED` test images at up to 64
samples, beside uncertainty-wizard with the same weights. The AUROC is over all test images, and is
the mean over three seeds.
"""

import argparse
import sys
import tempfile
from functools import partial
from pathlib import Path

import harness
import numpy as np
import sampling
import workloads

NETWORKS = {"mnist": (workloads.block_convnet, 3), "cifar10": (workloads.vgg, 8)}  # and epochs
TIMED = {"mnist": 1000, "cifar10": 256}
TOLERANCES, SEEDS = {"pred_entropy": 0.1, "var_ratio": 0.07}, (20, 21, 22)
TARGET, AUROC_MARGIN = 3, 0.005


def load(name, data_folder):
    sys.path.append(str(Path(__file__).parent.parent / "examples"))
    import networks

    return networks.load(name, data_folder)


def trained(name, data_folder, model_folder):
    import keras

    path = Path(model_folder) / f"{name}-block-dropout.keras"
    if not path.exists():
        (build, epochs), data = NETWORKS[name], load(name, data_folder)
        keras.utils.set_random_seed(0)
        model = build(keras)[0]
        model.compile("adam", "sparse_categorical_crossentropy")
        model.fit(data["x_train"], data["y_train"], batch_size=128, epochs=epochs, verbose=2)
        path.parent.mkdir(exist_ok=True)
        model.save(path)
    return keras.saving.load_model(path, compile=False)


def wizard(name, file):
    from tensorflow import keras

    plain = NETWORKS[name][0](keras)[0]
    *weights, x = np.load(file).values()
    plain.set_weights(weights)
    model = sampling.as_wizard(plain)

    def call(size):
        model.predict_quantified(x, "var_ratio", sample_size=64, batch_size=size, verbose=0)

    return sampling.best(call, (128, 512))["warm"]


def compare(name, data_folder, model_folder, only):
    import uncertainty_suite as us

    plain, data = trained(name, data_folder, model_folder), load(name, data_folder)
    model = us.models.stochastic_from_keras(plain)
    order = np.random.default_rng(0).permutation(len(data["x_test"]))
    x, y = data["x_test"][order], data["y_test"][order]
    if only != "quality":
        with tempfile.TemporaryDirectory() as folder:
            np.savez(file := Path(folder) / "job.npz", *plain.get_weights(), x[: TIMED[name]])
            peer = harness.run(__file__, name, "--wizard", file, python=harness.wizard_python())
    call = partial(model.predict_quantified, verbose=0)

    def auroc(found, doubt):
        return us.metrics.auroc(found != y, doubt)

    if only != "time":
        full = np.mean([[auroc(*p) for p in call(x, [*TOLERANCES], seed=s)] for s in SEEDS], axis=0)
    for index, (quantifier, tolerance) in enumerate(TOLERANCES.items()):
        adaptive = partial(call, quantifier=quantifier, tolerance=tolerance)
        row = [name, quantifier, tolerance, *[""] * 6]
        if only != "quality":
            ours = harness.warm_seconds(partial(adaptive, x[: TIMED[name]], seed=0))
            row[3:6] = ours, peer, harness.verdict(peer / ours, TARGET)
        if only != "time":
            early = np.mean([auroc(*adaptive(x, seed=seed)) for seed in SEEDS])
            missed = ", missed" if full[index] - early > AUROC_MARGIN else ""
            row[6:] = f"{early:.4f}", f"{full[index]:.4f}", f"{early - full[index]:+.4f}{missed}"
        yield row


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", default=list(NETWORKS))
    parser.add_argument("--data-folder", default="data")
    parser.add_argument("--model-folder", default="models")
    parser.add_argument("--only", choices=["time", "quality"])
    parser.add_argument("--wizard", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.wizard:
        harness.answer(wizard(*args.names, args.wizard))
    else:
        header = ["Data", "Quantifier", "Tolerance", "Ours (s)", "uncertainty-wizard (s)", "Ratio"]
        rows = (compare(n, args.data_folder, args.model_folder, args.only) for n in args.names)
        harness.print_table(
            [*header, "AUROC", "With all samples", "Difference"], (r for each in rows for r in each)
        )
