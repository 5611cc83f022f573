"""The data and the two small networks that the examples and benchmarks share.

Both networks are plain Keras, have dropout, end in a softmax and take pixels in [0, 1].
Run this file to train them once:

    python examples/networks.py --data-folder data --model-folder models --members 3
"""

import argparse
from pathlib import Path

import keras
from keras import layers

from uncertainty_suite.core.files import atomic_write
from uncertainty_suite.data.files import read_splits

DEBIAN_DATA = Path("/usr/share/datasets")  # where dataset-fashion-mnist installs


def locate(name):
    """What to pass to the library for the named set: Debian's copy, if there is one."""
    return DEBIAN_DATA / name if (DEBIAN_DATA / name).is_dir() else name


def load(name, data_folder):
    """The splits of a set, with images `(count, height, width, channels)` in [0, 1]."""
    splits = read_splits(locate(name), data_folder)
    return {
        key: (array.reshape(*array.shape[:3], -1) / 255).astype("float32")
        if key.startswith("x")
        else array.ravel().astype("int64")
        for key, array in splits.items()
    }


def lenet():
    """LeNet-5 for 28×28 grey images, with dropout before its last two layers."""
    return keras.Sequential(
        [
            keras.Input((28, 28, 1)),
            layers.Conv2D(6, 5, padding="same", activation="relu"),
            layers.MaxPooling2D(),
            layers.Conv2D(16, 5, activation="relu"),
            layers.MaxPooling2D(),
            layers.Flatten(),
            layers.Dense(120, activation="relu"),
            layers.Dropout(0.25),
            layers.Dense(84, activation="relu", name="features"),
            layers.Dropout(0.25),
            layers.Dense(10, activation="softmax"),
        ],
        name="lenet",
    )


def resnet():
    """A strided stem and three residual blocks (32, 64 and 96 channels) for 32×32 colour images."""

    def convolve(x, width, size=3, strides=1):
        x = layers.Conv2D(width, size, strides, padding="same", use_bias=False)(x)
        return layers.BatchNormalization(momentum=0.9)(x)

    inputs = keras.Input((32, 32, 3))
    x = layers.ReLU()(convolve(inputs, 32, strides=2))
    for block, (width, strides) in enumerate([(32, 1), (64, 2), (96, 2)], start=1):
        skip = x if strides == 1 else convolve(x, width, 1, strides)
        x = layers.ReLU()(convolve(x, width, strides=strides))
        x = layers.ReLU(name=f"block{block}")(layers.Add()([convolve(x, width), skip]))
    x = layers.GlobalAveragePooling2D(name="features")(layers.Dropout(0.2)(x))
    outputs = layers.Dense(10, activation="softmax")(layers.Dropout(0.2)(x))
    return keras.Model(inputs, outputs, name="resnet")


RECIPES = {"mnist": (lenet, 3, 4e-3), "cifar10": (resnet, 5, 8e-3)}  # network, epochs, top rate


def train(model, name, data):
    """Train a model by the recipe for `mnist` or `cifar10`, and return it."""
    _, epochs, rate = RECIPES[name]
    steps = epochs * len(data["x_train"]) // 128
    schedule = keras.optimizers.schedules.CosineDecay(
        0.0, steps - steps // 10, warmup_target=rate, warmup_steps=steps // 10
    )
    model.compile(keras.optimizers.Adam(schedule), "sparse_categorical_crossentropy")
    model.fit(data["x_train"], data["y_train"], batch_size=128, epochs=epochs, verbose=2)
    return model


def trained(name, data_folder, model_folder, member=0, rows=None):
    """The network for `mnist` or `cifar10`, trained on first use and kept in `model_folder`.

    `member` is the seed, and `rows` limits the training images.
    """
    path = Path(model_folder) / f"{name}-{member}.keras"
    if not path.exists():
        keras.utils.set_random_seed(member)
        data = {key: array[:rows] for key, array in load(name, data_folder).items()}
        model = train(RECIPES[name][0](), name, data)
        with atomic_write(path) as partial:
            model.save(partial)
    return keras.saving.load_model(path, compile=False)


def add_folders(parser):
    """Add the two flags that every script using these networks takes."""
    parser.add_argument("--data-folder", default="data", help="holds the data sets")
    parser.add_argument("--model-folder", default="models", help="keeps the trained networks")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add_folders(parser)
    parser.add_argument("--members", type=int, default=1, help="networks to train for each set")
    args = parser.parse_args()
    for member in range(args.members):
        for name in RECIPES:
            model = trained(name, args.data_folder, args.model_folder, member)
            data = load(name, args.data_folder)
            found = model.predict(data["x_test"], batch_size=500, verbose=0).argmax(axis=1)
            print(f"{name}-{member}: test accuracy {(found == data['y_test']).mean():.1%}")
