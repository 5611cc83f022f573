"""Does a guard keep its promises? A simulation, and ResNet-20 on CIFAR-10."""

import harness
import keras
import numpy as np
from scipy.special import softmax

import uncertainty_suite as us


def simulated():
    """Many guards on data whose true probabilities are known, so that there is little noise."""
    rng = np.random.default_rng(0)
    kernel, bias = 4 * rng.normal(size=(4, 3)), np.array([0, 0, -9.0])
    hidden, head = keras.layers.Dense(8, "relu"), keras.layers.Dense(3, "softmax")
    model = keras.Sequential([keras.Input((4,)), hidden, head])
    hidden.set_weights([np.hstack([np.eye(4), -np.eye(4)]), np.zeros(8)])
    head.set_weights([3 * np.vstack([kernel, -kernel]), np.zeros(3)])  # too sure, and shifted

    def draw(count):
        x = rng.normal(size=(count, 4)).astype("float32")
        return x, (x @ kernel + bias + rng.gumbel(size=(count, 3))).argmax(axis=1)

    new = draw(16384)[0]
    truth, found = softmax(new @ kernel + bias, axis=1), []
    runs = harness.size(20, 2)
    for _ in range(runs):
        guard = us.Guard(model, max_error=0.1)
        try:
            verdict = guard.calibrate(*draw(1000)).predict(new)
        except ValueError:  # no threshold meets max_error on these rows, so nothing is promised
            continue
        held = verdict.sets * truth
        error = 1 - truth[np.arange(len(new)), verdict.prediction][verdict.accepted].mean()
        rates = [held.sum(axis=1).mean(), *(held.sum(axis=0) / truth.sum(axis=0))]
        found.append([*rates, verdict.is_ood.mean(), error > 0.1, error, verdict.accepted.mean()])
    promises = [  # each figure's name, its promise, and +1 for "at least" or -1 for "at most"
        ("Coverage", 0.9, 1),
        *((f"Coverage of a class with {share:.0%} of the rows", 0.9, 1) for share in truth.mean(0)),
        ("False alarms", 0.05, -1),
        ("Guards whose error is above `max_error`", 0.05, -1),
        ("Error among accepted rows", 0.1, -1),
        ("Accepted rows", None, 0),
    ]
    means, errors = np.mean(found, axis=0), np.std(found, axis=0) / len(found) ** 0.5
    rows = []
    for (name, promised, sign), mean, error in zip(promises, means, errors, strict=True):
        met = promised is None or sign * (mean - promised) >= -2 * error
        figure = harness.marked(f"{mean:.1%} ± {100 * error:.1f}", met)
        rows.append([name, "" if promised is None else f"{promised:.0%}", figure])
    title = f"Simulation: {len(found)} of {runs} guards could be calibrated"
    harness.print_table([title, "Promised", "Mean ± standard error"], rows)


def resnet20():
    """`Guard.evaluate` on CIFAR-10, with CIFAR-100 as the strange inputs."""
    folder, count = harness.options.data_folder, harness.size(2000, 300)

    def draw(name, split, rows):
        data = np.load(folder / f"{name}.npz")
        chosen = np.random.default_rng(0).permutation(len(data[f"y_{split}"]))[:rows]
        return data[f"x_{split}"][chosen].astype("float32"), data[f"y_{split}"][chosen].ravel()

    model = keras.saving.load_model(folder / "networks" / "resnet20.keras")
    x, y = draw("cifar10_test", "test", 2 * count)
    guard = us.Guard(model, max_error=harness.size(0.02, 0.2))
    guard.fit(*draw("cifar10_train_1", "train", count)).calibrate(x[:count], y[:count])
    found = guard.evaluate(x[count:], y[count:], ood=draw("cifar100_test", "test", count)[0])
    rows = [
        [f"`{row.Index}`", f"{row.promised:.0%}", f"{row.measured:.1%}", row.status]
        for row in found.table.itertuples()
    ]
    others = {name: value for name, value in found.summary.items() if name not in found.table.index}
    rows += [[f"`{name}`", "", float(value), ""] for name, value in others.items()]
    harness.print_table(["ResNet-20 on CIFAR-10", "Promised", "Measured", "Status"], rows)


if __name__ == "__main__":
    harness.main(simulated, resnet20)
