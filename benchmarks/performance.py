"""How far off is accuracy without labels, on a census table and on corrupted images?"""

import argparse
from pathlib import Path

import numpy as np
import pandas as pd
from shifted_images import CHOSEN_ON, HELD_OUT

import uncertainty_suite as us

CHUNK, REFERENCE, CASE = 5000, 2000, 1000


def employment(folder):
    table = pd.read_parquet(folder / "employment.parquet")
    reference, new = table[table["year"] == 2015], table[table["year"] > 2015]
    estimator = us.drift.PerformanceEstimator()
    estimator.fit(reference["predicted_probability"], reference["employed"])
    rows = []
    for start in range(0, len(new), CHUNK):
        chunk = new[start : start + CHUNK]
        found = estimator.estimate(chunk["predicted_probability"])
        accuracy = (chunk["prediction"] == chunk["employed"]).mean()
        auroc = us.metrics.auroc(chunk["employed"], chunk["predicted_probability"])
        errors = found.accuracy - accuracy, found.metrics["auroc"] - auroc
        rows.append(
            [*np.abs(errors), found.low <= accuracy <= found.high, accuracy, found.accuracy]
        )
    rows = np.array(rows, float)
    print(
        "Off by {:.5f} in accuracy and {:.5f} in AUROC; in the band: {:.0%}".format(*rows.mean(0))
    )
    print("The dip: {:.1%}, estimated {:.1%}".format(*rows[rows[:, 3].argmin(), 3:]))


def images(folder, network, groups):
    model = us.models.load_model(folder / "networks" / f"{network}.keras")
    data = np.load(folder / "cifar10_test.npz")
    order = np.random.default_rng(0).permutation(len(data["y_test"]))
    x, y = data["x_test"][order].astype("float32"), data["y_test"][order].ravel()
    reference = us.features.Activations(model, x[:REFERENCE])
    with_model = us.drift.PerformanceEstimator(model).fit(x[:REFERENCE], y[:REFERENCE])
    alone = us.drift.PerformanceEstimator().fit(reference["probs"], y[:REFERENCE])
    x, y = x[REFERENCE:], y[REFERENCE:]
    parts = [slice(start, start + CASE) for start in range(0, len(x), CASE)]
    unchanged = {"no drift": dict(enumerate([np.asarray] * len(parts)))}
    rows = []
    for group, cases in (unchanged | groups).items():
        for number, (name, corrupt) in enumerate(cases.items()):
            part = parts[number % len(parts)]
            activations = us.features.Activations(model, corrupt(x[part]))
            found = with_model.estimate(activations)
            truth = np.mean(activations["predicted"] == y[part])
            for source, each in ("model", found), ("probs", alone.estimate(activations["probs"])):
                figures = {
                    "truth": truth,
                    "estimate": each.accuracy,
                    "error": abs(each.accuracy - truth),
                    "held": each.low <= truth <= each.high,
                    "width": each.high - each.low,
                    "warned": not each.is_reliable,
                }
                rows.append({"group": group, "case": name, "source": source} | figures)
    table = pd.DataFrame(rows).set_index(["source", "group", "case"]).astype(float) * 100
    print(network, table.loc["model"].round(1).to_string(), sep="\n")
    print(table.groupby(["source", "group"]).mean().round(1).to_string())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data-folder", type=Path, required=True)
    parser.add_argument("parts", nargs="*", default=["employment", "resnet20", "resnet56"])
    args = parser.parse_args()
    for part in args.parts:
        if part == "employment":
            employment(args.data_folder)
        else:
            images(args.data_folder, part, {"chosen on": CHOSEN_ON, "held out": HELD_OUT})
