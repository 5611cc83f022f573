"""`auto` beside the single monitors, on near and far OOD, corruptions and wrong scales."""

import harness
import keras
import numpy as np
import pandas as pd
from scipy import ndimage
from sklearn.linear_model import LogisticRegression

import uncertainty_suite as us
from uncertainty_suite.data.corruptions import IMAGE_CLASSES

# The single monitors are those that read only logits and features, and are quick to fit.
SLOW = {"auto", "odin", "gram", "box", "feature_cluster", "temperature"}
SINGLE = [name for name in us.monitors.names() if name not in SLOW]
SCALES = {"×255": (255, 0), "÷255": (1 / 255, 0), "×2": (2, 0), "±1": (2, -255)}
NEAR_GAIN, FAR_MARGIN = 3.2, 0.5  # targets, in points of AUROC


def images(folder):
    """The labels of the training images, and all sets by name, with pixels from 0 to 255."""
    rng = np.random.default_rng(0)

    def draw(name, count, keys=("x_test",)):
        arrays = np.load(folder / f"{name}.npz")
        rows = rng.permutation(len(arrays[keys[0]]))[: harness.size(count, count // 25)]
        return [arrays[key][rows].astype("float32") for key in keys]

    x_train, y_train = draw("cifar10_train_1", 5000, ("x_train", "y_train"))
    (test,), (digits,) = draw("cifar10_test", 2500), draw("mnist", 500)
    digits = ndimage.zoom(digits, (1, 32 / 28, 32 / 28), order=1)[..., None].repeat(3, axis=3)
    sets = {"train": x_train, "test": test, "far/MNIST": digits}
    (sets["near/CIFAR-100"],) = draw("cifar100_test", 1500)
    (sets["near/Tiny ImageNet"],) = draw("tiny_imagenet_test", 1500)
    (sets["far/textures"],) = draw("textures_test", 600)
    for name, corrupt in IMAGE_CLASSES.items():
        sets[f"corrupted/{name}"] = 255 * corrupt(test[: harness.size(250, 10)] / 255, seed=0)
    sets |= {
        f"scaled/{name}": a * test[: harness.size(100, 10)] + b for name, (a, b) in SCALES.items()
    }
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
    """A pretrained ResNet-18 with a new head, the labels of its set "train", and all sets."""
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


def minilm(folder):
    """The same for MiniLM on CLINC150, whose out-of-scope queries count as near OOD."""
    import keras_hub

    preset = "hf://sentence-transformers/all-MiniLM-L6-v2"
    task = keras_hub.models.TextClassifier.from_preset(preset, num_classes=150)
    task.preprocessor.sequence_length = 32
    table = pd.read_csv(folder / "clinc150.csv", keep_default_na=False)
    splits = {"train": "train", "test": "test", "near/out of scope": "oos_test"}
    splits = {name: table[table.split == split] for name, split in splits.items()}
    sets = {
        name: keras.tree.map_structure(np.asarray, task.preprocessor(split.text.tolist()))
        for name, split in splits.items()
    }
    inputs, y = task.backbone.input, np.unique(splits["train"].intent, return_inverse=True)[1]
    real = keras.ops.cast(inputs["padding_mask"], "bool")
    tokens = task.backbone(inputs)["sequence_output"]
    features = keras.layers.GlobalAveragePooling1D()(tokens, mask=real)
    return with_head(inputs, features, sets["train"], y, max_iter=60), y, sets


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


def compare(network, model, y, sets):
    """Yield a row for each kind of OOD."""
    team = {name: us.monitors.get(name, model) for name in ["auto", *SINGLE]}
    us.monitors.fit_all([*team.values()], sets["train"], y)
    scored = {name: x for name, x in sets.items() if name != "train"}
    found = {name: us.monitors.score_all([*team.values()], x) for name, x in scored.items()}
    table = areas({m: {name: found[name][i] for name in found} for i, m in enumerate(team)})
    table = table.round(1)  # the targets are judged on the figures as they are shown
    for kind in sorted(table, key=["near", "far", "corrupted", "scaled"].index):
        own, singles = table[kind]["auto"], table[kind].drop("auto")
        cells = [f"{own:.1f}", f"{singles['msp']:.1f}", f"{singles.max():.1f} `{singles.idxmax()}`"]
        targets = {
            "near": {"the best": singles.max(), f"`msp` + {NEAR_GAIN}": singles["msp"] + NEAR_GAIN},
            "far": {f"the best − {FAR_MARGIN}": singles.max() - FAR_MARGIN},
        }.get(kind, {})
        verdicts = (
            f"{name}: {'met' if own >= round(least, 1) else '**missed**'}"
            for name, least in targets.items()
        )
        yield [network, kind, *cells, "; ".join(verdicts)]


def print_areas(rows):
    header = ["Network", "OOD", "`auto`", "`msp`", f"Best of {len(SINGLE)} single", "Targets"]
    harness.print_table(header, rows)


def resnets():
    """ResNet-20 and ResNet-56 for CIFAR-10, from the data folder's `networks`."""
    folder, rows = harness.options.data_folder, []
    y, sets = images(folder)
    for depth in harness.size((20, 56), (20,)):
        model = keras.saving.load_model(folder / "networks" / f"resnet{depth}.keras")
        rows += compare(f"ResNet-{depth}", model, y, sets)
    print_areas(rows)


def pretrained():
    """ResNet-18 and MiniLM, frozen, with new heads. It needs KerasHub, which downloads them."""
    folder = harness.options.data_folder
    print_areas([*compare("ResNet-18", *resnet18(folder)), *compare("MiniLM", *minilm(folder))])


if __name__ == "__main__":
    harness.main(resnets, pretrained)
