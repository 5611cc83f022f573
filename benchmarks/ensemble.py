"""Time `LazyEnsemble` beside uncertainty-wizard's, with six members.

Each side runs each case in a fresh process.
"""

import tempfile
from pathlib import Path

import harness
import numpy as np

MEMBERS = 6
CASES = {  # how the table names each case, and its target
    "predict": ("predicting", 3),
    "predict-workers": ("predicting in two workers", 8),
    "fit-tabular": ("training, tabular", 8),
    "fit-convnet": ("training, convnet", 1),
}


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


def created(side, kind, folder, members):
    """An untrained ensemble of "ours" or the "peer", of "convnet", "tabular" or "wide" members."""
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


def measure(case, side, folder):
    """Seconds for the first call and, for predictions, for a repeated one."""
    kind = "tabular" if case == "fit-tabular" else "convnet"
    ensemble = created(side, kind, folder, harness.size(MEMBERS, 2))
    # The peer is fastest in the caller on few cores; ours is left to choose.
    options = {"verbose": 0, "num_processes": 0 if side == "peer" else None}
    if side == "peer" and case.startswith("fit"):
        options["pickle_arrays"] = False
    if case == "fit-tabular":
        x, y = table(harness.size(5000, 64))
        return [harness.seconds(lambda: ensemble.fit(x, y, epochs=harness.size(25, 1), **options))]
    if case == "fit-convnet":
        with np.load(harness.options.data_folder / "mnist.npz") as mnist:
            x, y = (mnist[key][: harness.size(10_000, 16)] for key in ("x_train", "y_train"))
        x = (x[..., None] / 255).astype("float32")
        return [harness.seconds(lambda: ensemble.fit(x, y, batch_size=128, epochs=1, **options))]
    x = np.random.default_rng(0).random((harness.size(2000, 8), 28, 28, 1), dtype="float32")
    if case == "predict-workers":
        options["num_processes"] = harness.size(2, 1)
    if side == "peer":
        options["batch_size"] = 2000  # its best of 32, 128, 512 and 2,000

    def predict():
        ensemble.predict_quantified(x, "var_ratio", **options)

    first = harness.seconds(predict)
    return [first, min(harness.seconds(predict) for _ in range(harness.size(2, 1)))]


def peers():
    """Predicting, in the caller and in workers, and training."""
    speeds = []
    for case, (name, target) in CASES.items():
        with tempfile.TemporaryDirectory() as theirs, tempfile.TemporaryDirectory() as ours:
            peer = harness.call(measure, case, "peer", theirs, peer="wizard")
            own = harness.call(measure, case, "ours", ours)
        speed = harness.Speed(
            "Deep ensemble", name, "uncertainty-wizard", peer[-1], own[-1], target
        )
        speeds.append(speed)
        if len(own) > 1:
            first = f"{name}, first call"
            speeds.append(speed._replace(case=first, theirs=peer[0], ours=own[0], target=None))
    harness.print_speeds(speeds)


if __name__ == "__main__":
    harness.main(peers)
