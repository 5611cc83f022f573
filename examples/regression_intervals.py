"""Conformal intervals of one width, from a Gaussian head and from quantiles; and for forecasts.

    python examples/regression_intervals.py --data-folder data

It reads `protein.npz` (`x`, `y`) and `bike.csv` (hourly rentals). As in Romano et al. (2019), 40%
of the rows train, 40% calibrate and 20% test. Then the bike rentals are predicted in time order.
"""

import argparse
import tempfile
from pathlib import Path

import keras
import numpy as np
import pandas as pd

import uncertainty_suite as us

ALPHA = 0.1
BATCH_SIZE, DEPTH, WEIGHT_DECAY = 128, 3, 0.02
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


def network(head, x, y, steps):
    """Only the network with a plain last layer needs its targets scaled."""
    last, loss = HEADS[head]()
    variance = np.where(x.var(axis=0) > 0, x.var(axis=0), 1)
    layers = [
        keras.Input(x.shape[1:]),
        keras.layers.Normalization(mean=x.mean(axis=0).tolist(), variance=variance.tolist()),
        *(keras.layers.Dense(64, "relu") for _ in range(DEPTH)),
        last,
    ]
    if loss == "mse":
        layers.append(keras.layers.Rescaling(float(y.std()), float(y.mean())))
    model = keras.Sequential(layers)
    rate = keras.optimizers.schedules.CosineDecay(0.01, steps)
    model.compile(keras.optimizers.AdamW(rate, WEIGHT_DECAY), loss)
    return model


def trained(heads, x, y, steps, seed):
    """A network for each head. They train as the members of an ensemble, whose loop is fast."""
    with tempfile.TemporaryDirectory() as folder:
        members = us.models.LazyEnsemble(len(heads), folder, default_num_processes=0, seed=seed)
        members.create(lambda id_: (network(heads[id_], x, y, steps), None), verbose=0)
        rows = np.resize(np.arange(len(x)), steps * BATCH_SIZE)
        members.fit(x.astype("float32")[rows], y[rows], batch_size=BATCH_SIZE, verbose=0)
        return members.in_memory().members


def measure(y, bounds):
    return {
        "coverage": us.metrics.interval_coverage(y, *bounds),
        "width": us.metrics.interval_width(*bounds),
        "interval_score": us.metrics.interval_score(y, *bounds, ALPHA),
    }


def shuffled(x, y, steps, seed):
    """A row of measures for each head, on one random split."""
    order = np.random.default_rng(seed).permutation(len(x))
    train, held_out, test = np.split(order, [int(0.4 * len(x)), int(0.8 * len(x))])
    for head, model in zip(HEADS, trained([*HEADS], x[train], y[train], steps, seed), strict=True):
        conformal = us.calibration.ConformalRegressor(ALPHA, model=model)
        bounds = conformal.fit(x[held_out], y[held_out]).predict(x[test])
        yield {"interval": head} | measure(y[test], bounds)


def in_time_order(x, y, steps):
    """Train on the first 40% of the hours, calibrate on the next 10%, and predict the rest."""
    train, held_out, test = np.split(np.arange(len(x)), [int(0.4 * len(x)), len(x) // 2])
    [model] = trained(["Gaussian"], x[train], y[train], steps, seed=0)
    mean, std = model.predict(x, 4096, verbose=0).T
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
    parser.add_argument("--splits", type=int, default=2)
    parser.add_argument("--steps", type=int, default=8000, help="batches to train on")
    main(**vars(parser.parse_args()))
