"""All sources of uncertainty on one small MNIST network, and test-time augmentation on CIFAR-10.

python examples/compare_sources.py mnist --data-folder data
python examples/compare_sources.py cifar10 --data-folder data --network resnet56.keras
"""

import argparse
import itertools
import time
from pathlib import Path

import keras
import networks
import numpy as np
from keras import layers

import uncertainty_suite as us

MEMBERS, SNAPSHOTS, STRANGE_ROWS = 5, 3, 2000


def sources_of_one_network(data, data_folder, model_folder):
    """Yield each source's name, the model, and its number of samples."""
    plain = networks.trained("mnist", data_folder, model_folder)
    yield "Softmax", plain, 1
    yield "MC dropout", us.models.stochastic_from_keras(plain), 32
    laplace = us.models.LastLayerLaplace(plain, "kronecker").fit(data["x_train"])
    yield "Laplace, `predict`", laplace, 1
    yield "Laplace, samples", laplace, 32
    jitter = [layers.RandomTranslation(0.05, 0.05, "constant"), layers.RandomRotation(0.02)]
    yield "Augmentation", us.models.AugmentedModel(plain, keras.Sequential(jitter)), 4


def retrained_sources(data, data_folder, model_folder):
    """The same for the sources that need training of their own, with the network's epochs."""
    folder, (_, epochs, rate) = Path(model_folder), networks.RECIPES["mnist"]
    x, y = data["x_train"], data["y_train"]
    if not (folder / "mnist-snapshots" / f"member-{SNAPSHOTS - 1}.keras").exists():
        keras.utils.set_random_seed(0)
        model = networks.lenet()
        model.compile(keras.optimizers.Adam(rate), "sparse_categorical_crossentropy")
        saving = us.callbacks.Snapshots(folder / "mnist-snapshots", SNAPSHOTS, delete_existing=True)
        model.fit(x, y, batch_size=128, epochs=epochs, verbose=2, callbacks=[saving])
    yield "Snapshots", us.load(folder / "mnist-snapshots", default_num_processes=0), SNAPSHOTS

    if not (folder / "mnist-packed.keras").exists():
        packed = us.models.pack(networks.lenet(), num_estimators=4, alpha=2, seed=0)
        networks.train(packed, "mnist", data).save(folder / "mnist-packed.keras")
    yield "Packed-Ensemble", us.load(folder / "mnist-packed.keras"), 4

    ensemble = us.models.LazyEnsemble(MEMBERS, folder / "mnist-ensemble", default_num_processes=0)
    ensemble.create(lambda i: (networks.trained("mnist", data_folder, folder, i), None), True)
    yield "Deep ensemble", ensemble, MEMBERS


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


def mnist(data_folder, model_folder, rows, **_):
    data = networks.load("mnist", data_folder)
    strange = networks.load("fashion-mnist", data_folder)["x_test"][:STRANGE_ROWS]
    y = data["y_test"][:rows]
    x, is_strange = (
        np.concatenate([data["x_test"][:rows], strange]),
        np.arange(len(y) + STRANGE_ROWS) >= len(y),
    )
    print(
        "| Source | Samples | Accuracy | Scaled NLL | Error AUROC | OOD AUROC | By `mi` |",
        end="",
    )
    print(" OOD confidence | Cost |\n" + "|---" * 9 + "|")
    costs = []
    sources = (
        each(data, data_folder, model_folder)
        for each in (sources_of_one_network, retrained_sources)
    )
    for name, model, samples in itertools.chain(*sources):
        read(model, samples, x[:STRANGE_ROWS])  # which compiles
        start = time.process_time()
        probs, information = read(model, samples, x)
        costs.append(time.process_time() - start)
        known, doubt = probs[~is_strange], 1 - probs.max(axis=1)
        by_mi = "" if information is None else f"{us.metrics.auroc(is_strange, information):.3f}"
        print(
            f"| {name} | {samples} | {us.metrics.accuracy(y, known):.2%} "
            f"| {scaled_nll(known, y):.4f} "
            f"| {us.metrics.auroc(known.argmax(axis=1) != y, doubt[~is_strange]):.3f} "
            f"| {us.metrics.auroc(is_strange, doubt):.3f} | {by_mi} "
            f"| {1 - doubt[is_strange].mean():.1%} | {costs[-1] / costs[0]:.1f}× |",
            flush=True,
        )


def cifar10(data_folder, network, rows, **_):
    """`network` takes pixels from 0 to 255, and was trained with flips and shifted crops."""
    data = networks.load("cifar10", data_folder)
    chosen = np.random.default_rng(0).permutation(len(data["y_test"]))[:rows]
    x, y = 255 * data["x_test"][chosen], data["y_test"][chosen]
    model = keras.saving.load_model(network, compile=False)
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
    print("| Input | Accuracy | Scaled NLL |\n|---|---|---|")
    for name, probs in found.items():
        print(f"| {name} | {us.metrics.accuracy(y, probs):.2%} | {scaled_nll(probs, y):.3f} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", choices=["mnist", "cifar10"])
    networks.add_folders(parser)
    parser.add_argument("--network", default="resnet56.keras", help="for cifar10")
    parser.add_argument("--rows", type=int, help="test rows to use; all by default")
    args = parser.parse_args()
    {"mnist": mnist, "cifar10": cifar10}[args.data](**vars(args))
