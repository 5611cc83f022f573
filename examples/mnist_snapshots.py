"""Compare a snapshot ensemble on MNIST with one network that trains for as long, both scaled.

    python examples/mnist_snapshots.py --data-folder data

The last twelfth of the training images is held out, to fit each method's temperature.
"""

import argparse
import tempfile

import keras
import networks
import numpy as np

import uncertainty_suite as us


def perceptron():
    layers = [keras.layers.Flatten(), keras.layers.Dense(128, "relu")]
    model = keras.Sequential([keras.Input((28, 28, 1)), *layers, keras.layers.Dense(10, "softmax")])
    model.compile(keras.optimizers.Adam(0.01), "sparse_categorical_crossentropy")
    return model


def main(data_folder, members, epochs, seeds):
    data = networks.load("mnist", data_folder)
    held_out = len(data["x_train"]) // 12
    x, x_val = np.split(data["x_train"], [-held_out])
    y, y_val = np.split(data["y_train"], [-held_out])

    def trained(folder, cycles, seed):
        keras.utils.set_random_seed(seed)
        snapshots = us.callbacks.Snapshots(folder, cycles, delete_existing=True)
        perceptron().fit(x, y, 256, epochs, verbose=0, callbacks=[snapshots])
        return us.load(folder)

    def judge(ensemble, **options):
        held, test = (ensemble.predict(each, **options) for each in (x_val, data["x_test"]))
        probs = us.calibration.TemperatureScaler().fit(held, y_val).predict(test)
        wrong = probs.argmax(axis=1) != data["y_test"]
        auroc = us.metrics.auroc(wrong, -probs.max(axis=1))
        return 100 * (1 - wrong.mean()), us.metrics.nll(data["y_test"], probs), auroc

    results = []
    with tempfile.TemporaryDirectory() as folder:
        for seed in range(seeds):
            alone = judge(trained(folder, 1, seed))  # one cycle is the usual cosine decay
            ensemble = trained(folder, members, seed)
            results.append([alone, judge(ensemble, models=[members - 1]), judge(ensemble)])
    names = "one network", "last snapshot", f"{members} snapshots"
    print(f"{'':16}{'accuracy, %':>19}{'scaled NLL':>19}{'error AUROC':>19}")
    for name, runs in zip(names, np.swapaxes(results, 0, 1), strict=True):
        cells = (f"{each.mean():10.4f} ± {each.std():.4f}" for each in runs.T)
        print(f"{name:16}{''.join(cells)}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data-folder", default="data", help="holds mnist.npz")
    parser.add_argument("--members", type=int, default=5)
    parser.add_argument("--epochs", type=int, default=15)
    parser.add_argument("--seeds", type=int, default=3)
    main(**vars(parser.parse_args()))
