"""Time the monitors beside pytorch-ood on the same weights, and show what they cannot see.

The networks classify MNIST: the LeNet of examples/networks.py, and a perceptron (784-1024-512-10).
"""

import tempfile
import time
import tracemalloc
from pathlib import Path

import harness
import monitor_peers
import numpy as np

EIGHT = ["msp", "energy", "gen", "react", "ash_s", "mds", "vim", "knn"]
OTHERS = "maxlogit entropy klmatching odin gradnorm ash_p ash_b scale dice nnguide rmd she fdbd nci"
ALONE = [*EIGHT, *OTHERS.split(), "gram"]
SHARED, SEPARATE = "pytorch-ood, one shared pass", "pytorch-ood, a pass each"
TARGETS = {SHARED: 2, SEPARATE: 3}


def mnist():
    """Images and labels to fit on, and half as many images to score."""
    import networks

    data, rows = networks.load("mnist", harness.options.data_folder), harness.size(10_000, 1200)
    return data["x_train"][:rows], data["y_train"][:rows], data["x_test"][: rows // 2]


def perceptron(x, y):
    import keras

    keras.utils.set_random_seed(0)
    hidden = [keras.layers.Dense(units, "relu") for units in (1024, 512)]
    head = keras.layers.Dense(10, "softmax")
    model = keras.Sequential([keras.Input(x.shape[1:]), keras.layers.Flatten(), *hidden, head])
    model.compile("adam", "sparse_categorical_crossentropy")
    model.fit(x[:5000], y[:5000], batch_size=128, verbose=0)
    return model


def prepare(folder, model, x, y, test):
    """Write what `measure` reads."""
    model.save(Path(folder, "model.keras"))
    np.savez(Path(folder, "data.npz"), *model.get_weights(), x=x, y=y, test=test)


class Ours:
    def __init__(self, folder, weights, x, y, test):
        import keras

        import uncertainty_suite as us

        self.monitors = us.monitors
        self.model = keras.saving.load_model(folder / "model.keras", compile=False)
        self.x, self.y, self.test = x, y, test

    def fit(self, names):
        self.fitted = [self.monitors.get(name, self.model) for name in names]
        self.monitors.fit_all(self.fitted, self.x, self.y)

    def score(self):
        return self.monitors.score_all(self.fitted, self.test)


SIDES = {"ours": Ours, SHARED: monitor_peers.PytorchOodShared, SEPARATE: monitor_peers.PytorchOod}


def measure(side, folder, teams):
    """For each team of monitors: the seconds of a first run, and the best of those that follow.

    The scores of each team's first monitor are left in the folder.
    """
    folder, found = Path(folder), []
    arrays = dict(np.load(folder / "data.npz"))
    weights = [arrays[f"arr_{i}"] for i in range(len(arrays) - 3)]
    tool = SIDES[side](folder, weights, arrays["x"], arrays["y"], arrays["test"])
    for names in teams:
        runs, scores = [], []
        for _ in range(harness.size(2 if side == SEPARATE and len(names) > 1 else 4, 2)):
            fit = harness.seconds(lambda names=names: tool.fit(names))
            runs.append([fit, harness.seconds(lambda kept=scores: kept.append(tool.score()))])
        np.save(folder / f"{side}-{names[0]}.npy", np.array(scores[0][0]))
        times = {
            "fit and score": min(map(sum, runs[1:])),
            "score": min(score for _, score in runs[1:]),
            "first run": sum(runs[0]),
        }
        found.append(times)
    return found


def together():
    """Eight monitors at once, on both networks."""
    (x, y, test), speeds = mnist(), []
    for network, model in {"LeNet": harness.lenet(), "perceptron": perceptron(x, y)}.items():
        with tempfile.TemporaryDirectory() as folder:
            prepare(folder, model, x, y, test)
            (own,) = harness.call(measure, "ours", folder, [EIGHT])
            for peer, target in TARGETS.items():
                (theirs,) = harness.call(measure, peer, folder, [EIGHT], peer="torch")
                for work in own:
                    figures = theirs[work], own[work], None if work == "first run" else target
                    case = f"{network}, {work}"
                    speeds.append(harness.Speed("Eight OOD monitors", case, peer, *figures))
    harness.print_speeds(speeds)


def alone():
    """Each monitor by itself on the LeNet, and how well its scores agree with the peer's."""
    from scipy.stats import spearmanr

    teams, speeds, agreement = [[name] for name in ALONE], [], []
    with tempfile.TemporaryDirectory() as folder:
        prepare(folder, harness.lenet(), *mnist())
        ours = harness.call(measure, "ours", folder, teams)
        theirs = harness.call(measure, SEPARATE, folder, teams, peer="torch")
        for name, own, other in zip(ALONE, ours, theirs, strict=True):
            times = other["fit and score"], own["fit and score"]
            speeds.append(harness.Speed("One monitor", f"`{name}`", "pytorch-ood", *times))
            scores = [np.load(Path(folder, f"{side}-{name}.npy")) for side in ("ours", SEPARATE)]
            agreement.append(f"{spearmanr(*scores)[0]:.4f}")
    harness.print_speeds(speeds, {"Rank correlation": agreement})


def dense(features, classes):
    import keras

    layers = [keras.layers.Dense(units, "relu") for units in (64, features)]
    return keras.Sequential([keras.Input((32,)), *layers, keras.layers.Dense(classes, "softmax")])


# Rows, classes and features.
GROWTH = [(2000, 1000, 64), (20_000, 10, 64), (2000, 10_000, 64), (2000, 10, 2048)]


def growth():
    """What each monitor takes to fit and to score 500 rows, as rows, classes and features grow."""
    import uncertainty_suite as us
    from uncertainty_suite.monitors.scoring import prefetch

    sizes = harness.size(GROWTH, [(1000, 10, 16)])
    found = {name: [] for name in us.monitors.names() if name != "box"}  # k-means for each class
    for rows, classes, features in sizes:
        model, rng = dense(features, classes), np.random.default_rng(0)
        x, y = rng.normal(size=(rows + 500, 32)).astype("float32"), rng.integers(classes, size=rows)
        team = [us.monitors.get(name, model) for name in found]
        train, new = us.features.Activations(model, x[:rows], y), x[rows:]
        prefetch(team, train, training=True)
        new = us.features.Activations(model, new)
        prefetch(team, new)
        for name in found:
            monitor, start = team.pop(0), time.process_time()
            tracemalloc.start()
            monitor.fit(train).get_scores(new)
            peak = tracemalloc.get_traced_memory()[1] / 2**20
            tracemalloc.stop()
            found[name].append(f"{time.process_time() - start:.1f} s, {peak:.0f} MB")
    header = [f"{r:,} rows, {c:,} classes, {f:,} features" for r, c, f in sizes]
    harness.print_table(["CPU time, peak memory", *header], [[k, *v] for k, v in found.items()])


def blind():
    """The share of scaled images and of noise that each monitor catches."""
    import uncertainty_suite as us

    model, (x, y, test), rng = harness.lenet(), mnist(), np.random.default_rng(0)
    normal, other = test[::2], test[1::2]
    odd = {
        "Digits × 10": 10 * other,
        "Uniform noise": rng.random(other.shape),
        "Normal noise": rng.normal(size=other.shape),
    }
    names = ["auto", "gram", "rmd", "mahalanobis++", "knn", "mds", "box", "vim", "energy"]
    team = {f"`{name}`": us.monitors.get(name, model) for name in names}
    team["`mds`, all layers"] = us.monitors.MDS(model, layer_indices="all")
    us.monitors.fit_all([*team.values()], x, y)
    normal, rows = us.features.Activations(model, normal), []
    calibrated = [monitor.calibrate(normal) for monitor in team.values()]
    for name, inputs in odd.items():
        inputs = us.features.Activations(model, inputs)
        rows.append([name, *(f"{100 * each.evaluate(inputs).mean():.0f}" for each in calibrated)])
    harness.print_table(["Caught, %", *team], rows)


if __name__ == "__main__":
    harness.main(together, alone, blind, growth)
