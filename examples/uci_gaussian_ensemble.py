"""Ensembles of five Gaussian networks on the UCI sets, as in Lakshminarayanan et al. (2017).

    python examples/uci_gaussian_ensemble.py --data-folder data

`data/uci/<name>.npz` holds `x`, `y`, `index_train` and `index_test` (a row for each split). The
targets are left as they are.
"""

import argparse
import tempfile
from pathlib import Path

import keras
import numpy as np
import pandas as pd

import uncertainty_suite as us

BATCH_SIZE = 64
MEMBERS = 5


def study(x, y, train, test, steps, seed):
    """The judgement of one split."""

    def create(member):
        rate = keras.optimizers.schedules.CosineDecay(0.01, steps)
        model = keras.Sequential(
            [keras.Input(x.shape[1:]), keras.layers.Dense(50, "relu"), us.layers.GaussianHead()]
        )
        model.compile(keras.optimizers.Adam(rate), us.losses.GaussianNLL())
        return model, None

    x = ((x - x[train].mean(axis=0)) / x[train].std(axis=0)).astype("float32")
    rows = np.resize(train, steps * BATCH_SIZE)  # one long epoch is quicker than many tiny ones
    with tempfile.TemporaryDirectory() as folder:
        ensemble = us.models.LazyEnsemble(MEMBERS, folder, default_num_processes=0, seed=seed)
        ensemble.create(create, verbose=0)
        ensemble.fit(x[rows], y[rows], batch_size=BATCH_SIZE, verbose=0)
        return us.metrics.judge(x[test], y[test], model=ensemble).table.loc["std"]


def main(names, data_folder, splits, steps):
    for name in names:
        data = dict(np.load(Path(data_folder) / "uci" / f"{name}.npz"))
        each = zip(data["index_train"][:splits], data["index_test"], strict=False)
        table = pd.DataFrame(
            study(data["x"], data["y"], train, test, steps, seed)
            for seed, (train, test) in enumerate(each)
        )
        print(name, table.agg(["mean", "sem", "median"]).round(3).to_string(), sep="\n", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", default=["concrete", "energy", "yacht"])
    parser.add_argument("--data-folder", default="data", help="holds the folder uci")
    parser.add_argument("--splits", type=int, default=20)
    parser.add_argument("--steps", type=int, default=4000, help="batches to train on")
    main(**vars(parser.parse_args()))
