"""Conformal intervals around an MC dropout regressor, on the UCI sets' published splits.

python examples/uci_intervals.py --data-folder data --output intervals

`data/uci/<name>.npz` holds `x`, `y`, `index_train` and `index_test`. A quarter of each training
split is kept back for calibration.
"""

import argparse
from pathlib import Path

import keras
import numpy as np
import pandas as pd
from keras import layers

import uncertainty_suite as us

BATCH_SIZE = 64


def new_model(features):
    model = us.models.StochasticSequential(
        [
            keras.Input((features,)),
            layers.Dense(64, activation="relu"),
            layers.Dense(64, activation="relu"),
            layers.Dropout(0.1),
            layers.Dense(1),
        ]
    )
    model.compile(keras.optimizers.Adam(2e-3), "mse", steps_per_execution=100)
    model.optimizer.build(model.trainable_variables)
    return model


def study(name, data, output, splits, steps):
    keras.utils.set_random_seed(0)
    generator = np.random.default_rng(0)
    model = new_model(data["x"].shape[1])
    state = [*model.weights, *model.optimizer.variables]
    untrained = [variable.numpy() for variable in state]
    for split in range(splits):
        held_out, train = np.split(
            generator.permutation(data["index_train"][split]),
            [len(data["index_train"][split]) // 4],
        )
        test, y = data["index_test"][split], data["y"].ravel()
        x = (data["x"] - data["x"][train].mean(axis=0)) / data["x"][train].std(axis=0)
        centre, unit = y[train].mean(), y[train].std()
        for variable, value in zip(state, untrained, strict=True):
            variable.assign(value)
        rows = generator.choice(train, steps * BATCH_SIZE)
        model.fit(x[rows], (y[rows] - centre) / unit, BATCH_SIZE, shuffle=False, verbose=0)

        mean, std = model.predict_quantified(x, "std", seed=split)
        mean, std = centre + unit * mean.ravel(), unit * std.ravel()
        intervals = {"dropout alone": mean[test] + np.outer([-1.645, 1.645], std[test])}
        for method, scale in {"conformal, one width": np.ones_like(std), "conformal": std}.items():
            conformal = us.calibration.ConformalRegressor(alpha=0.1)
            conformal.fit((mean[held_out], scale[held_out]), y[held_out])
            intervals[method] = conformal.predict((mean[test], scale[test]))
        for method, (lower, upper) in intervals.items():
            coverage = us.metrics.interval_coverage(y[test], lower, upper)
            width = us.metrics.interval_width(lower, upper)
            yield {"set": name, "interval": method, "coverage": coverage, "width": width}
        if split == 0:
            judged = us.metrics.judge((mean[test], std[test]), y[test])
            us.plots.judgement({f"{name}, dropout alone": judged}, output / f"{name}.png")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("sets", nargs="*", default=["concrete", "energy", "yacht"])
    parser.add_argument("--data-folder", type=Path, default="data", help="holds the folder uci")
    parser.add_argument("--output", type=Path, default="intervals", help="for the plots")
    parser.add_argument("--splits", type=int, default=20)
    parser.add_argument("--steps", type=int, default=3000, help="batches to train on")
    args = parser.parse_args()
    results = []
    for name in args.sets:
        data = dict(np.load(args.data_folder / "uci" / f"{name}.npz"))
        results += study(name, data, args.output, args.splits, args.steps)
    table = pd.DataFrame(results).groupby(["set", "interval"], sort=False).agg(["mean", "sem"])
    print(table.round(3))
