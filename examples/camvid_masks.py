"""Masks of cars that miss at most 10% of them, and sets for each pixel, from a very small U-Net.

python examples/camvid_masks.py --data-folder data --output masks

`data/camvid.npz` holds `x_` and `y_` of `train`, `val` and `test`, with the classes 0 to 10 and 11
for void. The official splits are different stretches of video, so the held-out frames are pooled,
and split at random into a half to calibrate on and a half to measure on.
"""

import argparse
from pathlib import Path

import keras
import numpy as np
import pandas as pd
from keras import layers

import uncertainty_suite as us

CAR, VOID, ALPHA = 8, 11, 0.1


def new_model():
    def block(x, filters, strides=1):
        x = layers.Conv2D(filters, 3, strides, "same", use_bias=False)(x)
        return layers.ReLU()(layers.BatchNormalization(momentum=0.9)(x))

    images = keras.Input((None, None, 3))
    skips = [block(layers.Rescaling(1 / 255)(images), 16, 2)]
    for filters in (24, 32):
        skips.append(block(block(skips[-1], filters, 2), filters))
    x = skips.pop()
    for filters in (24, 16):
        x = block(layers.Concatenate()([layers.UpSampling2D()(x), skips.pop()]), filters)
    logits = layers.UpSampling2D(interpolation="bilinear")(layers.Conv2D(VOID, 1)(x))
    return keras.Model(images, layers.Softmax()(logits))


def train(x, y, epochs):
    keras.utils.set_random_seed(0)
    x, y = (np.concatenate([each, each[:, :, ::-1]]) for each in (x, y))
    model, batch_size = new_model(), 8
    rate = keras.optimizers.schedules.CosineDecay(0.01, epochs * len(x) // batch_size)
    loss = keras.losses.SparseCategoricalCrossentropy(ignore_class=VOID)
    model.compile(keras.optimizers.Adam(rate), loss)
    model.fit(x, y, batch_size, epochs, verbose=2)
    return model


def study(probs, images, labels, output, splits):
    """For each random split, what masks of cars miss and keep, and what sets of classes cover."""
    cars, truth = probs[..., CAR], np.where(labels == VOID, VOID, labels == CAR)
    generator, of_masks, of_sets = np.random.default_rng(0), [], []
    for split in range(splits):
        old, new = np.array_split(generator.permutation(len(probs)), 2)
        controller = us.calibration.RiskController(ALPHA, ignore_class=VOID)
        controlled = controller.fit(cars[old], truth[old]).predict(cars[new])
        pooled = np.quantile(cars[old][truth[old] == 1], ALPHA)
        for name, masks in {
            "threshold 0.5": cars[new] >= 0.5,
            "90% of all true pixels": cars[new] >= pooled,
            "RiskController": controlled,
        }.items():
            missed = us.metrics.missed_shares(truth[new], masks, ignore_class=VOID)
            of_masks.append({"masks": name, "missed": missed.mean(), "kept": masks.mean()})
        if split == 0:
            shown = images[new], truth[new], controlled
            us.plots.mask_misses(*shown, ALPHA, path=output / "cars.png", ignore_class=VOID)
        for by_class in (False, None, True) if split < 5 else ():
            conformal = us.calibration.ConformalClassifier(
                ALPHA, "thr", by_class=by_class, ignore_class=VOID
            )
            sets = conformal.fit(probs[old], labels[old]).predict(probs[new])
            table = us.metrics.class_table(labels[new], probs[new], sets, ignore_class=VOID)
            of_sets.append(
                {
                    "by_class": str(by_class),
                    "coverage": np.average(table.coverage, weights=table.inputs),
                    "worst class": table.coverage.min(),
                    "size": us.metrics.set_size(sets),
                }
            )
    print(pd.DataFrame(of_masks).groupby("masks", sort=False).agg(["mean", "sem"]).round(4))
    print(pd.DataFrame(of_sets).groupby("by_class", sort=False).mean().round(3))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data-folder", type=Path, default="data", help="holds camvid.npz")
    parser.add_argument("--output", type=Path, default="masks", help="for the model and the plot")
    parser.add_argument("--epochs", type=int, default=8)
    parser.add_argument("--splits", type=int, default=200, help="the first 5 also measure sets")
    args = parser.parse_args()
    data = np.load(args.data_folder / "camvid.npz")
    args.output.mkdir(parents=True, exist_ok=True)
    model = train(data["x_train"], data["y_train"], args.epochs)
    model.save(args.output / "unet.keras")
    x, y = (np.concatenate([data[f"{each}_val"], data[f"{each}_test"]]) for each in "xy")
    print(us.metrics.judge(x, y, "max_softmax", model=model, ignore_class=VOID))
    study(model.predict(x, verbose=0), x, y, args.output, args.splits)
