"""`auto` beside the single monitors, on near and far OOD, corruptions and wrong scales.

    python benchmarks/auto.py resnet20 resnet56 --data-folder data
    python benchmarks/auto.py resnet18 minilm --data-folder data     # with keras-hub
    python benchmarks/auto.py resnet56 minilm --speed --data-folder data

`resnet20` and `resnet56` are trained on CIFAR-10, and lie in the data folder's `networks`.
`resnet18` and `minilm` are pretrained, and get a logistic head here.
"""

import argparse
from pathlib import Path

import harness
import keras
import numpy as np
import pandas as pd
from scipy import ndimage
from scipy.special import expit, logsumexp, softmax
from sklearn.linear_model import LogisticRegression

import uncertainty_suite as us
from uncertainty_suite.data.corruptions import IMAGE_CLASSES
from uncertainty_suite.monitors.auto import moments
from uncertainty_suite.monitors.distances import distance, fit_gaussians
from uncertainty_suite.monitors.numerics import held_out, unit
from uncertainty_suite.monitors.surprise import fit_tail, surprise

SLOW = {"auto", "odin", "gram", "box", "feature_cluster", "temperature"}
SINGLE = [name for name in us.monitors.names() if name not in SLOW]
SCALES = {"×255": (255, 0), "÷255": (1 / 255, 0), "×2": (2, 0), "±1": (2, -255)}


class FirstRecipe(us.monitors.Monitor):
    """`auto` as release 0.1.0 fitted it."""

    reads = (us.features.Layers("all", moments, at_most=8), "logits")
    learns_from = ("classes", *reads)

    def learn(self, classes, layers, logits):
        held = held_out(classes, 5, self.name)
        views = [layers[0], *map(unit, layers)]
        self.gaussians_ = [fit_gaussians(rows[~held], classes[~held], 1e-3) for rows in views]
        self.tails_ = [*map(fit_tail, self.parts([rows[held] for rows in layers], logits[held]))]

    def parts(self, layers, logits):
        size, *patterns = map(distance, [layers[0], *map(unit, layers)], self.gaussians_)
        return size, np.log(patterns).mean(axis=0), -logsumexp(logits, axis=1)

    def score(self, layers, logits):
        return sum(map(surprise, self.parts(layers, logits), self.tails_))


class NAC(us.monitors.Monitor):
    """Neuron activation coverage (Liu et al., 2024) of the features, at its best on ResNet-20."""

    reads = ("features", "logits")

    def states(self, features, logits):
        slope = softmax(logits, axis=1) - 1 / logits.shape[1]
        return features * (slope @ self.network.head_weights()[0].T)

    def bins(self, states):
        return np.minimum(50 * expit(3 * states / self.spread_), 49).astype(int)

    def learn(self, features, logits):
        states = self.states(features, logits)
        self.spread_ = states.std()
        counts = [np.bincount(column, minlength=50) for column in self.bins(states).T]
        self.coverage_ = np.minimum(np.array(counts) / (0.05 * len(states)), 1)

    def score(self, features, logits):
        bins = self.bins(self.states(features, logits))
        return -self.coverage_[np.arange(bins.shape[1]), bins].mean(axis=1)


class VRA(us.monitors.Monitor):
    """The energy after clipping each unit to its own training quantiles (Xu et al., 2023)."""

    reads = ("features",)

    def learn(self, features):
        self.ends_ = np.quantile(features, [0.01, 0.99], axis=0)

    def score(self, features):
        kernel, bias = self.network.head_weights()
        return -logsumexp(features.clip(*self.ends_) @ kernel + bias, axis=1)


class LTS(us.monitors.Monitor):
    """The energy of logits scaled by how evenly the features are spread (Djurisic et al.)."""

    reads = ("features", "logits")

    def score(self, features, logits):
        ranked = np.sort(features.clip(0), axis=1)
        top = ranked[:, -max(features.shape[1] // 20, 1) :].sum(axis=1)
        return -logsumexp(logits * (ranked.sum(axis=1) / top)[:, None] ** 2, axis=1)


CANDIDATES = {"NAC": NAC, "VRA": VRA, "LTS": LTS}


def images(folder):
    """The labels of the training images, and all sets by name, with pixels from 0 to 255."""
    rng = np.random.default_rng(0)

    def draw(name, count, keys=("x_test",)):
        arrays = np.load(folder / f"{name}.npz")
        rows = rng.permutation(len(arrays[keys[0]]))[:count]
        return [arrays[key][rows].astype("float32") for key in keys]

    x_train, y_train = draw("cifar10_train_1", 5000, ("x_train", "y_train"))
    (test,), (digits,) = draw("cifar10_test", 2500), draw("mnist", 500)
    digits = ndimage.zoom(digits, (1, 32 / 28, 32 / 28), order=1)[..., None].repeat(3, axis=3)
    sets = {"train": x_train, "test": test, "far/MNIST": digits}
    (sets["near/CIFAR-100"],) = draw("cifar100_test", 1500)
    (sets["near/Tiny ImageNet"],) = draw("tiny_imagenet_test", 1500)
    (sets["far/textures"],) = draw("textures_test", 600)
    for name, corrupt in IMAGE_CLASSES.items():
        sets[f"corrupted/{name}"] = 255 * corrupt(test[:250] / 255, seed=0)
    sets |= {f"scaled/{name}": a * test[:100] + b for name, (a, b) in SCALES.items()}
    return y_train.ravel().astype(int), sets


def with_head(inputs, features, x, y, **settings):
    """A classifier from a logistic regression on frozen features."""
    rows = keras.Model(inputs, features).predict(x, batch_size=64, verbose=0)
    regression = LogisticRegression(**settings).fit(rows, y)
    head = keras.layers.Dense(len(regression.classes_), "softmax")
    model = keras.Model(inputs, head(features))
    head.set_weights([regression.coef_.T, regression.intercept_])
    return model


def resnet18(folder):
    import keras_hub

    y, sets = images(folder)
    counts = {"train": 3000, "test": 1200, "near": 750, "far": 300, "corrupted": 120, "scaled": 50}
    sets = {name: x[: counts[name.split("/")[0]]] for name, x in sets.items()}
    mean, spread = 255 * np.array([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])
    inputs = keras.Input((32, 32, 3))
    maps = keras.layers.Resizing(96, 96)(inputs)
    maps = keras.layers.Normalization(mean=mean, variance=spread**2)(maps)
    maps = keras_hub.models.Backbone.from_preset("hf://timm/resnet18.a1_in1k")(maps)
    features = keras.layers.GlobalAveragePooling2D()(maps)
    return with_head(inputs, features, sets["train"], y[:3000], C=0.1), y[:3000], sets


def minilm(folder, rows=None):
    import keras_hub

    preset = "hf://sentence-transformers/all-MiniLM-L6-v2"
    task = keras_hub.models.TextClassifier.from_preset(preset, num_classes=150)
    task.preprocessor.sequence_length = 32
    table = pd.read_csv(folder / "clinc150.csv", keep_default_na=False)
    splits = {"train": "train", "test": "test", "near/out of scope": "oos_test"}
    table = table if rows is None else table.sample(frac=1, random_state=0)
    splits = {name: table[table.split == split][:rows] for name, split in splits.items()}
    sets = {
        name: keras.tree.map_structure(np.asarray, task.preprocessor(split.text.tolist()))
        for name, split in splits.items()
    }
    inputs, y = task.backbone.input, np.unique(splits["train"].intent, return_inverse=True)[1]
    real = keras.ops.cast(inputs["padding_mask"], "bool")
    tokens = task.backbone(inputs)["sequence_output"]
    features = keras.layers.GlobalAveragePooling1D()(tokens, mask=real)
    return with_head(inputs, features, sets["train"], y, max_iter=60), y, sets


def setting(name, folder, rows=None):
    """A model, the labels of its set "train", and all sets. `rows` may shorten them."""
    if name in ("resnet18", "minilm"):
        return resnet18(folder) if name == "resnet18" else minilm(folder, rows)
    y, sets = images(folder)
    model = keras.saving.load_model(folder / "networks" / f"{name}.keras")
    return model, y[:rows], {name: x[:rows] for name, x in sets.items()}


def areas(scores):
    """The mean AUROC in percent for each monitor and kind of OOD, from scores by set."""

    def area(normal, odd):
        return 100 * us.metrics.auroc(
            np.repeat([0, 1], [len(normal), len(odd)]), np.r_[normal, odd]
        )

    found = [
        (monitor, name.split("/")[0], area(own["test"], odd))
        for monitor, own in scores.items()
        for name, odd in own.items()
        if name != "test"
    ]
    table = pd.DataFrame(found, columns=["monitor", "kind", "area"])
    return table.pivot_table("area", "monitor", "kind", sort=False)


def compare(model, y, sets):
    team = {name: us.monitors.get(name, model) for name in ["auto", *SINGLE]}
    team |= {name: kind(model) for name, kind in (CANDIDATES | {"0.1.0": FirstRecipe}).items()}
    us.monitors.fit_all([*team.values()], sets.pop("train"), y)
    found = {name: us.monitors.score_all([*team.values()], x) for name, x in sets.items()}
    table = areas({m: {name: found[name][i] for name in found} for i, m in enumerate(team)})
    rows = table.sort_values("near", ascending=False).itertuples()
    harness.print_table(
        ["AUROC", *table], [[name, *(f"{x:.1f}" for x in row)] for name, *row in rows]
    )


def speed(model, y, sets):
    monitor, x = us.monitors.Auto(model).fit(sets["train"], y), sets["test"]
    floor = min(
        harness.warm_seconds(lambda size=size: model.predict(x, batch_size=size, verbose=0), 2)
        for size in (32, 128)
    )
    ours = harness.warm_seconds(lambda: monitor.get_scores(x), 2)
    print(f"predict {floor:.3f} s, auto {ours:.3f} s: {ours / floor:.2f}× (target 1.1×)")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "networks", nargs="+", choices=["resnet20", "resnet56", "resnet18", "minilm"]
    )
    parser.add_argument("--data-folder", type=Path, default=Path("data"))
    parser.add_argument("--speed", action="store_true", help="time auto beside predict")
    args = parser.parse_args()
    for network in args.networks:
        print(network, flush=True)
        if args.speed:
            speed(*setting(network, args.data_folder, rows=256))
        else:
            compare(*setting(network, args.data_folder))
