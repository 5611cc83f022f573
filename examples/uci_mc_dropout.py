"""Repeat the MC dropout experiment of Gal and Ghahramani (2016) on three UCI regression sets.

    python examples/uci_mc_dropout.py --data-folder data

It reads `uci/<name>.npz`, with the arrays `x`, `y`, `index_train` and `index_test` (a row for each
split), and `published_tau`, `published_mc_rmse` and `published_ll` from the authors' repository.
"""

import argparse
from pathlib import Path

import keras
import numpy as np
from keras import layers
from scipy import special, stats

import uncertainty_suite as us

RATES = (0.005, 0.01, 0.05, 0.1)
PASSES = 10_000


def fit_and_test(x, y, train, test, rate, tau, epochs):
    """Return the RMSE and the log-likelihood on `test`."""
    x = (x - x[train].mean(axis=0)) / x[train].std(axis=0)
    centre, scale = y[train].mean(), y[train].std()
    decay = keras.regularizers.L2(0.01**2 * (1 - rate) / (2 * len(train) * tau))
    keras.utils.set_random_seed(0)
    model = us.models.StochasticSequential(
        [
            keras.Input(x.shape[1:]),
            layers.Dropout(rate),
            layers.Dense(50, activation="relu", kernel_regularizer=decay),
            layers.Dropout(rate),
            layers.Dense(1, kernel_regularizer=decay),
        ]
    )
    # All epochs go in as one, since starting an epoch costs more than its few steps do.
    order = np.random.default_rng(0).permuted(np.tile(train, (epochs, 1)), axis=1).ravel()
    order = order[: len(order) // 128 * 128]
    model.compile("adam", "mse", steps_per_execution=1000, jit_compile=True)
    model.fit(x[order], (y[order] - centre) / scale, batch_size=128, shuffle=False, verbose=0)

    samples = model.predict_samples(x[test], PASSES, seed=0)[..., 0] * scale + centre
    means, _ = us.quantify(samples, "std")
    densities = stats.norm.logpdf(y[test, None], samples, tau**-0.5)
    likelihood = special.logsumexp(densities, axis=1, b=1 / PASSES).mean()
    return np.sqrt(np.mean((means - y[test]) ** 2)), likelihood


def main(names, data_folder, splits, epochs):
    print("| Set | Rate | RMSE | Published | Log-likelihood | Published |")
    print("| --- | --- | --- | --- | --- | --- |")
    for name in names:
        data = dict(np.load(Path(data_folder) / "uci" / f"{name}.npz"))
        x, y, taus = data["x"].astype("float32"), data["y"].astype("float32"), data["published_tau"]
        first = data["index_train"][0]
        held_out = np.split(first, [int(0.8 * len(first))])
        rate = max(RATES, key=lambda rate: fit_and_test(x, y, *held_out, rate, taus[0], epochs)[1])
        each_split = zip(data["index_train"][:splits], data["index_test"], taus, strict=False)
        rmse, likelihood = np.transpose(
            [fit_and_test(x, y, train, test, rate, tau, epochs) for train, test, tau in each_split]
        )
        columns = (
            rmse,
            data["published_mc_rmse"][:splits],
            likelihood,
            data["published_ll"][:splits],
        )
        cells = " | ".join(f"{np.mean(c):.2f} ± {stats.sem(c):.2f}" for c in columns)
        print(f"| {name} | {rate} | {cells} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", default=["concrete", "energy", "yacht"])
    parser.add_argument("--data-folder", default="data", help="holds the folder uci")
    parser.add_argument("--splits", type=int, default=20)
    parser.add_argument("--epochs", type=int, default=4000)
    main(**vars(parser.parse_args()))
