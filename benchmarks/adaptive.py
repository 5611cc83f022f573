"""How much time `tolerance=` saves in MC dropout, and how far the scores move because of it."""

import tempfile
from functools import partial
from pathlib import Path

import harness
import numpy as np
import sampling
import workloads

SAMPLES = 64
TOLERANCES = {"mi": 0.05, "pred_entropy": 0.1, "var_ratio": 0.05}
MOST_TOO_LOW, MOST_MEAN_ERROR = 0.01, 0.5  # the targets; the error is counted in tolerances

# For `trained_networks`: each data set's network, its epochs, and how many images are timed.
NETWORKS = {"mnist": (workloads.block_convnet, 3, 1000), "cifar10": (workloads.vgg, 8, 256)}
TRAINED_TOLERANCES, SEEDS = {"pred_entropy": 0.1, "var_ratio": 0.07}, (20, 21, 22)
SPEED_TARGET, MOST_AUROC_LOSS = 3, 0.005


def digit_networks():
    """The layers before the head: dropout on the input, and dropout after each block."""
    import keras
    from keras import layers

    hidden = [layers.Dropout(0.25), layers.Dense(192, "relu"), layers.Dense(96, "relu")]
    yield "Perceptron", [keras.Input((64,)), *hidden]
    stack = [keras.Input((64,)), layers.Reshape((8, 8, 1))]
    for filters in (32, 64):
        stack += [layers.Conv2D(filters, 3, activation="relu"), layers.Dropout(0.25)]
    yield "Convnet", [*stack, layers.Flatten()]


def digits():
    """On scikit-learn's digits: the distance from the scores of all 64 samples."""
    import keras
    from sklearn.datasets import load_digits

    import uncertainty_suite as us

    x, y = (each[: harness.size(None, 200)] for each in load_digits(return_X_y=True))
    keras.utils.set_random_seed(0)
    rows = []
    for network, stack in digit_networks():
        model = us.models.StochasticSequential([*stack, keras.layers.Dense(10, "softmax")])
        model.compile(keras.optimizers.Adam(0.005), "sparse_categorical_crossentropy")
        model.fit(x[::2] / 16, y[::2], batch_size=100, epochs=harness.size(40, 1), verbose=0)
        for name, tolerance in [*TOLERANCES.items()][: harness.size(None, 1)]:
            full = partial(model.predict_quantified, x[1::2] / 16, name, SAMPLES, seed=0, verbose=0)
            early = partial(full, tolerance=tolerance)
            errors = (early()[1] - full()[1]) / tolerance
            too_low, mean = np.mean(errors < -3), abs(errors).mean()
            cells = [
                harness.marked(f"{too_low:.1%}", too_low <= MOST_TOO_LOW),
                f"{np.mean(errors > 3):.1%}",
                harness.marked(f"{mean:.2f}", mean <= MOST_MEAN_ERROR),
                f"{harness.warm_seconds(full) / harness.warm_seconds(early):.1f}×",
            ]
            rows.append([network, f"`{name}`", tolerance, *cells])
    low, error = f"Too low (target {MOST_TOO_LOW:.0%})", f"Mean error (target {MOST_MEAN_ERROR})"
    header = ["Network", "Quantifier", "`tolerance`", low, "Too high", error, "Speed-up"]
    harness.print_table(header, rows)


def trained(name, data):
    """The data set's network, which is trained at its first use."""
    import keras

    path = harness.model_folder() / f"{name}-block-dropout.keras"
    if not path.exists():
        build, epochs, _ = NETWORKS[name]
        x, y = (data[key][: harness.size(None, 16)] for key in ("x_train", "y_train"))
        keras.utils.set_random_seed(0)
        model = build(keras)[0]
        model.compile("adam", "sparse_categorical_crossentropy")
        model.fit(x, y, batch_size=128, epochs=epochs, verbose=0)
        path.parent.mkdir(parents=True, exist_ok=True)
        model.save(path)
    return keras.saving.load_model(path, compile=False)


def wizard(name, file):
    """uncertainty-wizard's seconds, with the weights and the inputs in the file."""
    from tensorflow import keras

    plain = NETWORKS[name][0](keras)[0]
    *weights, x = np.load(file).values()
    plain.set_weights(weights)
    return sampling.best(sampling.as_wizard(plain, SAMPLES), (128, 512), x)["warm"]


def compare(name):
    """Yield, for each quantifier, its speed and the AUROC with which it finds errors."""
    import networks

    import uncertainty_suite as us

    data = networks.load(name, harness.options.data_folder)
    plain, timed = trained(name, data), harness.size(NETWORKS[name][2], 2)
    order = np.random.default_rng(0).permutation(len(data["x_test"]))[: harness.size(None, 16)]
    x, y = data["x_test"][order], data["y_test"][order]
    with tempfile.TemporaryDirectory() as folder:
        np.savez(file := Path(folder) / "job.npz", *plain.get_weights(), x[:timed])
        peer = harness.call(wizard, name, str(file), peer="wizard")
    call = partial(us.models.stochastic_from_keras(plain).predict_quantified, verbose=0)

    def auroc(found, doubt):
        return us.metrics.auroc(found != y, doubt)

    runs = [[auroc(*pair) for pair in call(x, [*TRAINED_TOLERANCES], seed=seed)] for seed in SEEDS]
    for (quantifier, tolerance), full in zip(
        TRAINED_TOLERANCES.items(), np.mean(runs, axis=0), strict=True
    ):
        adaptive = partial(call, quantifier=quantifier, tolerance=tolerance)
        own = harness.warm_seconds(partial(adaptive, x[:timed], seed=0))
        early = np.mean([auroc(*adaptive(x, seed=seed)) for seed in SEEDS])
        case = f"{name}, `{quantifier}` within {tolerance}"
        speed = harness.Speed("MC dropout", case, "uncertainty-wizard", peer, own, SPEED_TARGET)
        yield speed, harness.marked(f"{early:.4f} / {full:.4f}", full - early <= MOST_AUROC_LOSS)


def trained_networks():
    """On MNIST and CIFAR-10: the time beside uncertainty-wizard's, and the AUROC for errors."""
    speeds, areas = zip(*(each for name in NETWORKS for each in compare(name)), strict=True)
    harness.print_speeds(speeds, {"AUROC / with all samples": areas})


if __name__ == "__main__":
    harness.main(digits, trained_networks)
