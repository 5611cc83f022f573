"""Conformal intervals of one width, from a Gaussian head and from quantiles; and for forecasts.

    python examples/regression_intervals.py --data-folder data

It reads `protein.npz` (`x`, `y`) and `bike.csv` (hourly rentals). As in Romano et al. (2019), 40%
of the rows train, 40% calibrate and 20% test. Then the bike rentals are predicted in time order.
"""

import argparse
from pathlib import Path

import keras
import numpy as np
import pandas as pd

import uncertainty_suite as us

ALPHA = 0.1
BATCH_SIZE = 128
HEADS = {
    "one width": lambda: (keras.layers.Dense(1), "mse"),
    "Gaussian": lambda: (us.layers.GaussianHead(), us.losses.GaussianNLL()),
    "quantiles": lambda: (us.layers.QuantileHead(), us.losses.Pinball()),
}


def read_bike(path):
    table = pd.read_csv(path, parse_dates=["datetime"])
    time = table["datetime"].dt
    x = pd.get_dummies(table, columns=["season", "weather"], dtype=float)
    x = x.drop(columns=["datetime", "casual", "registered", "count"])
    x = x.assign(hour=time.hour, day=time.day_of_week, month=time.month, year=time.year)
    return x.to_numpy(float), table["count"].to_numpy(float)


def trained(head, x, y, steps):
    """A network of two hidden layers. Only the plain one needs its targets scaled."""
    last, loss = HEADS[head]()
    spread = np.where(x.std(axis=0) > 0, x.std(axis=0), 1)
    layers = [
        keras.Input(x.shape[1:]),
        keras.layers.Normalization(mean=x.mean(axis=0), variance=spread**2),
        keras.layers.Dense(64, "relu"),
        keras.layers.Dense(64, "relu"),
        last,
    ]
    if loss == "mse":
        layers.append(keras.layers.Rescaling(float(y.std()), float(y.mean())))
    model = keras.Sequential(layers)
    optimizer = keras.optimizers.AdamW(keras.optimizers.schedules.CosineDecay(0.01, steps), 0.1)
    model.compile(optimizer, loss, steps_per_execution=100, jit_compile=True)
    rows = np.random.default_rng(0).integers(len(x), size=steps * BATCH_SIZE)
    model.fit(x[rows].astype("float32"), y[rows], BATCH_SIZE, shuffle=False, verbose=0)
    return model


def measure(y, bounds):
    return {
        "coverage": us.metrics.interval_coverage(y, *bounds),
        "width": us.metrics.interval_width(*bounds),
        "interval_score": us.metrics.interval_score(y, *bounds, ALPHA),
    }


def shuffled(x, y, steps, seed):
    """A row of measures for each head, on one random split."""
    keras.utils.set_random_seed(seed)
    order = np.random.default_rng(seed).permutation(len(x))
    train, held_out, test = np.split(order, [int(0.4 * len(x)), int(0.8 * len(x))])
    for head in HEADS:
        model = trained(head, x[train], y[train], steps)
        conformal = us.calibration.ConformalRegressor(ALPHA, model=model)
        bounds = conformal.fit(x[held_out], y[held_out]).predict(x[test])
        yield {"interval": head} | measure(y[test], bounds)


def in_time_order(x, y, steps):
    """Train on the first 40% of the hours, calibrate on the next 10%, and predict the rest."""
    keras.utils.set_random_seed(0)
    train, held_out, test = np.split(np.arange(len(x)), [int(0.4 * len(x)), len(x) // 2])
    mean, std = trained("Gaussian", x[train], y[train], steps).predict(x, 4096, verbose=0).T
    fixed = us.calibration.ConformalRegressor(ALPHA).fit((mean[held_out], 1), y[held_out])
    found = {"fixed": fixed.predict((mean[test], 1))}
    ways = {"adaptive": mean.__getitem__, "adaptive, by the std": lambda at: (mean[at], std[at])}
    for name, forecast in ways.items():
        for late in (0, 24):
            online = us.calibration.AdaptiveConformal(ALPHA).fit(forecast(held_out), y[held_out])
            bounds = []
            for now in test:
                bounds.append(online.predict(forecast(now), step=now))
                if now - late >= test[0]:
                    online.update(forecast(now - late), y[now - late], step=now - late)
            found[f"{name}, {late} late"] = np.transpose(bounds)
    for name, (lower, upper) in found.items():
        rolling = pd.Series((lower <= y[test]) & (y[test] <= upper)).rolling(500).mean()
        extremes = {"worst 500": rolling.min(), "best 500": rolling.max()}
        yield {"interval": name} | measure(y[test], (lower, upper)) | extremes


def main(data_folder, splits, steps):
    protein, bike = np.load(data_folder / "protein.npz"), read_bike(data_folder / "bike.csv")
    for name, (x, y) in {"protein": (protein["x"], protein["y"]), "bike": bike}.items():
        rows = [row for seed in range(splits) for row in shuffled(x, y, steps, seed)]
        table = pd.DataFrame(rows).groupby("interval", sort=False).agg(["mean", "sem"])
        print(name, table.round(3).to_string(), sep="\n", flush=True)
    table = pd.DataFrame(in_time_order(*bike, steps))
    print("bike, in time order", table.round(3).to_string(index=False), sep="\n")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data-folder", type=Path, default="data")
    parser.add_argument("--splits", type=int, default=3)
    parser.add_argument("--steps", type=int, default=8000, help="batches to train on")
    main(**vars(parser.parse_args()))
