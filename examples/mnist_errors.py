"""Train a convnet on MNIST, and see how well each quantifier finds its errors.

python examples/mnist_errors.py --data-folder data
"""

import argparse

import keras
import networks
from keras import layers

import uncertainty_suite as us

QUANTIFIERS = ["max_softmax", "pcs", "softmax_entropy", "var_ratio", "pred_entropy", "mi", "ms"]


def main(data_folder, epochs, picture):
    data = networks.load("mnist", data_folder)
    keras.utils.set_random_seed(0)
    model = us.models.StochasticSequential(  # the only line that differs from plain Keras
        [
            keras.Input((28, 28, 1)),
            layers.Conv2D(32, 3, activation="relu"),
            layers.MaxPooling2D(),
            layers.Conv2D(64, 3, activation="relu"),
            layers.MaxPooling2D(),
            layers.Flatten(),
            layers.Dropout(0.5),
            layers.Dense(10, activation="softmax"),
        ]
    )
    model.compile("adam", "sparse_categorical_crossentropy")
    model.fit(data["x_train"], data["y_train"], batch_size=128, epochs=epochs, verbose=2)

    x, y = data["x_test"], data["y_test"]
    results = model.predict_quantified(x, QUANTIFIERS, as_confidence=False, seed=0)
    print("quantifier        accuracy  error AUROC")
    for name, (predictions, doubt) in zip(QUANTIFIERS, results, strict=True):
        wrong = predictions != y
        print(f"{name:17} {1 - wrong.mean():8.2%}  {us.metrics.auroc(wrong, doubt):11.3f}")
    us.plots.certainty_gallery(x, *results[QUANTIFIERS.index("pred_entropy")], y, path=picture)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data-folder", default="data", help="holds mnist.npz")
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--picture", help="where to save the most and least certain digits")
    main(**vars(parser.parse_args()))
