"""Repeat the Packed-Ensembles tutorial on CIFAR-10, and compare four kinds of model.

    python examples/packed_cifar10.py --data-folder data [tutorial] [table]

The tutorial, from torch-uncertainty, trains a small LeNet with 4 members and alpha 2 for three
epochs of 50,000 images, which is 588 steps. Its loss ends near 1.48.
"""

import argparse
import tempfile
import time

import keras
import networks
import numpy as np
from keras import layers

import uncertainty_suite as us

BATCH, MEMBERS = 256, 4
RATE = 0.05  # for one network; a packed loss is a mean over members, so it takes MEMBERS times this


def lenet(dropout=0.0):
    """The tutorial's network. It takes pixels in [-1, 1] and gives logits."""
    model = keras.Sequential([keras.Input((32, 32, 3))])
    for filters in (6, 16):
        model.add(layers.Conv2D(filters, 5, activation="relu"))
        model.add(layers.MaxPooling2D())
    model.add(layers.Flatten())
    for units in (120, 84):
        model.add(layers.Dense(units, activation="relu"))
        if dropout:
            model.add(layers.Dropout(dropout))
    model.add(layers.Dense(10))
    return model


def train(model, data, rate, steps, seed):
    """Train on whole batches of shuffled epochs, and return the loss of each step."""
    x, y = data["x_train"], data["y_train"]
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(keras.optimizers.SGD(rate, momentum=0.9), loss)
    rng, epochs = np.random.default_rng(seed), steps * BATCH // len(x) + 1
    order = np.concatenate([rng.permutation(len(x)) for _ in range(epochs)])
    losses = []
    for rows in order[: steps * BATCH].reshape(steps, BATCH):
        model.reset_metrics()
        losses.append(model.train_on_batch(x[rows], y[rows]))
    return losses


def tutorial(data, steps, seed):
    keras.utils.set_random_seed(seed)
    packed = us.models.pack(lenet(), num_estimators=MEMBERS, alpha=2, gamma=1)
    losses = train(packed, data, MEMBERS * RATE, steps, seed)
    print(f"{packed.count_params():,} parameters")
    print(f"Mean loss of the last 20 of {steps} steps: {np.mean(losses[-20:]):.3f}")
    correct = packed.predict_samples(data["x_test"]).argmax(axis=-1) == data["y_test"][:, None]
    together = us.metrics.accuracy(data["y_test"], packed.predict(data["x_test"], 500, verbose=0))
    print(f"Test accuracy: {correct.mean():.1%} for a member, {together:.1%} for the ensemble")


def contenders(data, steps, seed, folder):
    """Yield each model's name, its size, and a function for logits `(inputs, samples, 10)`."""

    def trained(model, rate, seed):
        train(model, data, keras.optimizers.schedules.CosineDecay(rate, steps), steps, seed)
        return model

    plain = trained(lenet(), RATE, seed)
    yield "Plain", plain.count_params(), lambda x: plain.predict(x, 500, verbose=0)[:, None]

    dropout = us.models.stochastic_from_keras(trained(lenet(dropout=0.25), RATE, seed))
    yield "MC dropout", dropout.count_params(), lambda x: dropout.predict_samples(x, 32, seed=seed)

    packed = trained(us.models.pack(lenet(), MEMBERS, alpha=2), MEMBERS * RATE, seed)
    yield "Packed", packed.count_params(), packed.predict_samples

    ensemble = us.models.LazyEnsemble(MEMBERS, folder, default_num_processes=0, seed=seed)
    ensemble.create(lambda id_: (trained(lenet(), RATE, [seed, id_]), None))
    yield "Deep ensemble", MEMBERS * plain.count_params(), ensemble.predict_samples


def table(data, unfamiliar, steps, seed):
    def mean_probabilities(logits):
        return keras.ops.convert_to_numpy(keras.ops.softmax(logits)).mean(axis=1)

    print("| Model | Accuracy | NLL | Calibration error | OOD AUROC | Parameters", end="")
    print(" | Training, s | Prediction, s |\n" + "| --- " * 8 + "|")
    keras.utils.set_random_seed(seed)
    x, y = data["x_test"], data["y_test"]
    is_ood = np.arange(len(x) + len(unfamiliar)) >= len(x)
    with tempfile.TemporaryDirectory() as folder:
        start = time.perf_counter()
        for name, parameters, logits_of in contenders(data, steps, seed, folder):
            training = time.perf_counter() - start
            probs = mean_probabilities(logits_of(np.concatenate([x, unfamiliar])))
            _, entropy = us.quantify(probs, "softmax_entropy")
            logits_of(x)
            start = time.perf_counter()
            logits_of(x)
            predicting = time.perf_counter() - start
            known = probs[~is_ood]
            print(
                f"| {name} | {us.metrics.accuracy(y, known):.1%} | {us.metrics.nll(y, known):.3f}"
                f" | {us.metrics.calibration_error(y, known):.3f}"
                f" | {us.metrics.auroc(is_ood, entropy):.3f} | {parameters:,}"
                f" | {training:.1f} | {predicting:.2f} |",
                flush=True,
            )
            start = time.perf_counter()


def load(name, data_folder):
    splits = networks.load(name, data_folder)
    return {key: 2 * array - 1 if key.startswith("x") else array for key, array in splits.items()}


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", default=["tutorial", "table"])
    parser.add_argument("--data-folder", default="data", help="holds cifar10 and cifar100")
    parser.add_argument("--steps", type=int, default=588, help="of training, for each network")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args(arguments)
    data = load("cifar10", args.data_folder)
    if "tutorial" in args.parts:
        tutorial(data, args.steps, args.seed)
    if "table" in args.parts:
        table(data, load("cifar100", args.data_folder)["x_test"], args.steps, args.seed)


if __name__ == "__main__":
    main()
