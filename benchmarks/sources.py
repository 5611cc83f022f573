"""Compare all sources of uncertainty on one LeNet for MNIST, and augmentation on CIFAR-10."""

import tempfile
import time
from pathlib import Path

import harness
import keras
import networks
import numpy as np
from keras import layers

import uncertainty_suite as us

MEMBERS, SNAPSHOTS = 5, 3


def sources(data, scratch):
    """Yield each source's name, its model and its number of samples. All train for as long."""
    plain, x, y = harness.lenet(), data["x_train"], data["y_train"]
    yield "Softmax", plain, 1
    yield "MC dropout", us.models.stochastic_from_keras(plain), 32
    laplace = us.models.LastLayerLaplace(plain, "kronecker").fit(x)
    yield "Laplace, `predict`", laplace, 1
    yield "Laplace, samples", laplace, 32
    jitter = [layers.RandomTranslation(0.05, 0.05, "constant"), layers.RandomRotation(0.02)]
    yield "Augmentation", us.models.AugmentedModel(plain, keras.Sequential(jitter)), 4

    keras.utils.set_random_seed(0)
    model, (_, epochs, rate) = networks.lenet(), networks.RECIPES["mnist"]
    model.compile(keras.optimizers.Adam(rate), "sparse_categorical_crossentropy")
    saving = us.callbacks.Snapshots(scratch / "snapshots", SNAPSHOTS)
    model.fit(x, y, batch_size=128, epochs=epochs, verbose=0, callbacks=[saving])
    yield "Snapshots", us.load(scratch / "snapshots", default_num_processes=0), SNAPSHOTS

    packed = us.models.pack(networks.lenet(), num_estimators=4, alpha=2, seed=0)
    yield "Packed-Ensemble", networks.train(packed, "mnist", data), 4

    members = harness.size(MEMBERS, 2)
    ensemble = us.models.LazyEnsemble(members, scratch / "ensemble", default_num_processes=0)
    ensemble.create(lambda member: (harness.lenet(member), None))
    yield "Deep ensemble", ensemble, members


def read(model, samples, x):
    """The mean probabilities, and the mutual information if there are samples."""
    if samples == 1:
        return model.predict(x, batch_size=500, verbose=0), None
    drawn = model.predict_samples(x, samples, seed=0, verbose=0)
    return drawn.mean(axis=1), us.quantify(drawn, "mi")[1]


def scaled_nll(probs, y):
    """Each half of the rows is scaled with the temperature of the other half."""
    halves = np.array_split(np.arange(len(y)), 2)
    scalers = [us.calibration.TemperatureScaler().fit(probs[rows], y[rows]) for rows in halves]
    pairs = zip(halves, scalers[::-1], strict=True)
    return np.mean([us.metrics.nll(y[rows], scaler.predict(probs[rows])) for rows, scaler in pairs])


def mnist():
    """Accuracy, likelihood, and how well each source finds errors and notMNIST's letters."""
    folder = harness.options.data_folder
    data = {k: v[: harness.size(None, 640)] for k, v in networks.load("mnist", folder).items()}
    letters = np.load(folder / "notmnist_test.npz")["x_test"]
    letters = np.random.default_rng(0).permutation(letters)[: harness.size(2000, 360)]
    x, y = np.concatenate([data["x_test"], letters[..., None] / np.float32(255)]), data["y_test"]
    is_strange, costs, rows = np.arange(len(x)) >= len(y), [], []
    with tempfile.TemporaryDirectory() as scratch:
        for name, model, samples in sources(data, Path(scratch)):
            read(model, samples, x)  # which compiles
            start = time.process_time()
            probs, information = read(model, samples, x)
            costs.append(time.process_time() - start)
            known, doubt = probs[~is_strange], 1 - probs.max(axis=1)
            cells = [
                f"{us.metrics.accuracy(y, known):.2%}",
                f"{scaled_nll(known, y):.4f}",
                f"{us.metrics.auroc(known.argmax(axis=1) != y, doubt[~is_strange]):.3f}",
                f"{us.metrics.auroc(is_strange, doubt):.3f}",
                "" if information is None else f"{us.metrics.auroc(is_strange, information):.3f}",
            ]
            rows.append([name, samples, *cells, f"{costs[-1] / costs[0]:.1f}×"])
    areas = ["Error AUROC", "OOD AUROC", "OOD AUROC by `mi`"]
    harness.print_table(["Source", "Samples", "Accuracy", "Scaled NLL", *areas, "Cost"], rows)


def augmentation():
    """Test-time augmentation of ResNet-56, which was trained with flips and shifted crops."""
    folder = harness.options.data_folder
    data = np.load(folder / "cifar10_test.npz")
    chosen = np.random.default_rng(0).permutation(len(data["y_test"]))[: harness.size(2000, 60)]
    x, y = data["x_test"][chosen].astype("float32"), data["y_test"][chosen].ravel()
    model = keras.saving.load_model(folder / "networks" / f"resnet{harness.size(56, 20)}.keras")
    shift = layers.RandomTranslation(0.125, 0.125, "reflect", "nearest")
    random = keras.Sequential([layers.RandomFlip("horizontal"), shift])
    flipped = us.models.AugmentedModel(model, ["flip_left_right"]).predict_samples(x)
    found = {
        "Unchanged": flipped[:, 0],
        "With its mirror image": flipped.mean(axis=1),
        "With 3 random views": us.models.AugmentedModel(model, random).predict(
            x, num_samples=4, seed=0
        ),
    }
    rows = [
        [name, f"{us.metrics.accuracy(y, probs):.2%}", scaled_nll(probs, y)]
        for name, probs in found.items()
    ]
    harness.print_table(["Input", "Accuracy", "Scaled NLL"], rows)


if __name__ == "__main__":
    harness.main(mnist, augmentation)
