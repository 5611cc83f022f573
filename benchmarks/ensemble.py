"""LazyEnsemble against uncertainty-wizard's, and its memory from 5 to 50 members.

    python benchmarks/ensemble.py [predict] [predict-workers] [fit-tabular] [fit-convnet] [memory]

Each side runs in a fresh process, on six members. Only fit-convnet reads `--data-folder`.
"""

import argparse
import sys
import tempfile
from pathlib import Path

import harness
import numpy as np

MEMBERS = 6
TARGETS = {"predict": 3, "predict-workers": 8, "fit-tabular": 8, "fit-convnet": 1}


def keras_of(side):
    if side == "peer":
        from tensorflow import keras
    else:
        import keras
    return keras


class Create:
    """The create function, as an object that the peer's workers can unpickle."""

    def __init__(self, side, kind):
        self.side, self.kind = side, kind

    def __call__(self, member):
        keras = keras_of(self.side)
        layers = keras.layers
        if self.kind == "convnet":
            body = [keras.Input((28, 28, 1))]
            for filters in (32, 64):
                body += [layers.Conv2D(filters, 3, activation="relu"), layers.MaxPooling2D()]
            body += [layers.Flatten(), layers.Dropout(0.5), layers.Dense(10, "softmax")]
        else:
            body = [keras.Input((16,))]
            for _ in range(2):
                width = 512 if self.kind == "wide" else 64
                body += [layers.Dense(width, "relu"), layers.Dropout(0.1)]
            body += [layers.Dense(3, "softmax")]
        model = keras.Sequential(body)
        model.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"])
        return model, None


def created(side, kind, folder, members=MEMBERS):
    if side == "peer":
        from uncertainty_wizard.models import LazyEnsemble
    else:
        from uncertainty_suite.models import LazyEnsemble
    ensemble = LazyEnsemble(members, str(Path(folder, "ensemble")))
    ensemble.create(Create(side, kind), num_processes=0)
    return ensemble


def table(rows):
    x = np.random.default_rng(0).normal(size=(rows, 16)).astype("float32")
    return x, x[:, :3].argmax(axis=1)


def measure(case, side, folder, args):
    """Seconds for the first call and, for predictions, for a repeated one."""
    if case == "memory":
        ensemble, (x, y) = created("ours", "wide", folder, int(side)), table(2000)
        ensemble.fit(x[:64], y[:64], num_processes=args.workers, verbose=0)
        ensemble.predict_quantified(x, "var_ratio", num_processes=args.workers, verbose=0)
        return harness.peak_megabytes()
    ensemble = created(side, "tabular" if case == "fit-tabular" else "convnet", folder)
    # The peer is fastest in the caller on few cores; ours is left to choose.
    options = {"verbose": 0, "num_processes": 0 if side == "peer" else None}
    if side == "peer" and case.startswith("fit"):
        options["pickle_arrays"] = False
    if case == "fit-tabular":
        x, y = table(args.rows or 5000)
        return [harness.seconds(lambda: ensemble.fit(x, y, epochs=args.epochs or 25, **options))]
    if case == "fit-convnet":
        with np.load(Path(args.data_folder, "mnist.npz")) as mnist:
            x, y = (mnist[key][: args.rows or 10_000] for key in ("x_train", "y_train"))
        x, options = (x[..., None] / 255).astype("float32"), options | {"batch_size": 128}
        return [harness.seconds(lambda: ensemble.fit(x, y, epochs=args.epochs or 1, **options))]
    x = np.random.default_rng(0).random((args.rows or 2000, 28, 28, 1), dtype="float32")
    if case == "predict-workers":
        options["num_processes"] = 2
    if side == "peer":
        options["batch_size"] = 2000  # its best of 32, 128, 512 and 2,000

    def predict():
        ensemble.predict_quantified(x, "var_ratio", **options)

    return [harness.seconds(predict), min(harness.seconds(predict) for _ in range(2))]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("cases", nargs="*", default=[*TARGETS, "memory"])
    parser.add_argument("--data-folder", default="data")
    parser.add_argument("--rows", type=int, help="in place of the case's own number")
    parser.add_argument("--epochs", type=int, help="in place of the case's own number")
    parser.add_argument("--workers", type=int, default=0, help="for the memory case")
    parser.add_argument("--side", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.side:
        with tempfile.TemporaryDirectory() as folder:
            return harness.answer(measure(args.cases[0], args.side, folder, args))

    given = {key: value for key, value in vars(args).items() if value and key != "cases"}
    flags = [f"--{key.replace('_', '-')}={value}" for key, value in given.items()]

    def run(case, side):
        python = harness.wizard_python() if side == "peer" else sys.executable
        return harness.run(__file__, case, f"--side={side}", *flags, python=python)

    rows = []
    for case in (case for case in args.cases if case != "memory"):
        peer, ours = run(case, "peer"), run(case, "ours")
        if len(ours) > 1:
            rows.append([f"{case}, first call", peer[0], ours[0], f"{peer[0] / ours[0]:.3g}×"])
        rows.append([case, peer[-1], ours[-1], harness.verdict(peer[-1] / ours[-1], TARGETS[case])])
    if rows:
        harness.print_table(["Case", "uncertainty-wizard (s)", "Ours (s)", "Speed-up"], rows)
    if "memory" in args.cases:
        peaks = [[members, round(run("memory", members))] for members in (5, 50)]
        harness.print_table(["Members", "Peak memory of the caller (MB)"], peaks)
    return None


if __name__ == "__main__":
    main()
