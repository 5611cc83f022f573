"""Fit and score monitors here, in pytorch-ood and in oodeel, on the same weights and data.

    python benchmarks/monitors.py together alone --data-folder data --model-folder models
    python benchmarks/monitors.py memory row growth
    python benchmarks/monitors.py blind --data-folder data --model-folder models

`--network` is the trained LeNet (84 features) or a perceptron (784-1024-512-10). Each peer gets
ready tensors, at the batch size at which its plain pass is fastest.
"""

import argparse
import sys
import tempfile
import time
import tracemalloc
from pathlib import Path

import harness
import monitor_peers
import numpy as np

sys.path.append(str(Path(__file__).parent.parent / "examples"))

EIGHT = ["msp", "energy", "gen", "react", "ash_s", "mds", "vim", "knn"]
OTHERS = "maxlogit entropy klmatching odin gradnorm ash_p ash_b scale dice nnguide rmd she fdbd nci"
ALONE = [*EIGHT, *OTHERS.split(), "gram"]


def prepare(args, folder):
    import keras
    import networks

    data = networks.load("mnist", args.data_folder)
    x, y = data["x_train"][: args.rows], data["y_train"][: args.rows]
    if args.network == "lenet":
        model = networks.trained("mnist", args.data_folder, args.model_folder)
    else:
        keras.utils.set_random_seed(0)
        hidden = [keras.layers.Dense(units, "relu") for units in (1024, 512)]
        head = keras.layers.Dense(10, "softmax")
        model = keras.Sequential([keras.Input(x.shape[1:]), keras.layers.Flatten(), *hidden, head])
        model.compile("adam", "sparse_categorical_crossentropy")
        model.fit(x[:5000], y[:5000], batch_size=128, verbose=0)
    model.save(folder / "model.keras")
    np.savez(
        folder / "data.npz", *model.get_weights(), x=x, y=y, test=data["x_test"][: len(x) // 2]
    )


class Ours:
    def __init__(self, folder, weights, x, y, test):
        import keras

        import uncertainty_suite as us

        self.monitors = us.monitors
        self.model = keras.saving.load_model(folder / "model.keras", compile=False)
        self.x, self.y, self.test = x, y, test
        self.batch_size = "automatic"

    def has(self, name):
        return True

    def fit(self, names):
        self.fitted = [self.monitors.get(name, self.model) for name in names]
        self.monitors.fit_all(self.fitted, self.x, self.y)

    def score(self):
        return self.monitors.score_all(self.fitted, self.test)

    def score_one_row(self):
        return self.fitted[0].get_scores(self.test[:1])


SIDES = {
    "ours": Ours,
    "pytorch-ood": monitor_peers.PytorchOod,
    "pytorch-ood, one pass shared by hand": monitor_peers.PytorchOodShared,
    "oodeel": monitor_peers.Oodeel,
}


def measure(side, folder, jobs):
    """For each job, a list of names: its first run, and the best of the runs that follow."""
    arrays = dict(np.load(folder / "data.npz"))
    weights = [arrays[f"arr_{i}"] for i in range(len(arrays) - 3)]
    tool = SIDES[side](folder, weights, arrays["x"], arrays["y"], arrays["test"])
    found = {}
    for job in jobs:
        names = job.split("+")
        if not all(map(tool.has, names)):
            continue
        runs, scores = [], []
        while len(runs) < 2 or (len(runs) < 6 and np.sum(runs[1:]) < 0.4):
            fit = harness.seconds(lambda names=names: tool.fit(names))
            runs.append([fit, harness.seconds(lambda kept=scores: kept.append(tool.score()))])
        np.save(folder / f"{side}-{job}.npy", np.array(scores[0][0]))
        found[job] = {
            "first": sum(runs[0]),
            "both": min(map(sum, runs[1:])),
            "score": min(score for _, score in runs[1:]),
        }
        if job == "energy":
            found[job]["row"] = harness.warm_seconds(tool.score_one_row, 50)
    return found


def run_sides(sides, folder, jobs):
    pythons = {
        "ours": sys.executable,
        "oodeel": monitor_peers.oodeel_python(),
        "pytorch-ood": harness.torch_python(no_deps=["pytorch-ood==0.4.0"]),
    }
    return {
        side: harness.run(
            __file__, "--side", side, folder, *jobs, python=pythons[side.split(",")[0]]
        )
        for side in sides
    }


def together(args, folder):
    job = "+".join(EIGHT)
    found = {side: times[job] for side, times in run_sides(SIDES, folder, [job]).items()}
    own, keys = found.pop("ours"), ("both", "score", "first")
    rows = [["uncertainty-suite", *(own[key] for key in keys)]]
    for side, times in found.items():
        target = 2 if "shared" in side else 3
        cells = (f"{times[k]:.3g}: {harness.verdict(times[k] / own[k], target)}" for k in keys)
        rows.append([side, *cells])
    harness.print_table(["Eight monitors, seconds", "Fit and score", "Score", "First run"], rows)


def alone(args, folder):
    from scipy.stats import spearmanr

    found = run_sides(["ours", "pytorch-ood", "oodeel"], folder, args.monitors)
    own, rows = found.pop("ours"), []
    for name in args.monitors:
        peers = {side: times[name] for side, times in found.items() if name in times}
        row = [name]
        for key in ("both", "score"):
            side = min(peers, key=lambda side, key=key: peers[side][key])
            ratio = peers[side][key] / own[name][key]
            row += [own[name][key], f"{peers[side][key]:.3g} ({side})", f"{ratio:.1f}×"]
        scores = [np.load(folder / f"{side}-{name}.npy") for side in ("ours", "pytorch-ood")]
        rows.append([*row, f"{spearmanr(*scores)[0]:.4f}"])
    columns = ["Fit and score", "Faster peer", "Ratio", "Score", "Faster peer", "Ratio"]
    harness.print_table(["Seconds", *columns, "Rank correlation with pytorch-ood"], rows)
    if "energy" in own:
        sides = {"ours": own} | found
        print("One row:", *(f"{s} {1e3 * t['energy']['row']:.2f} ms;" for s, t in sides.items()))


def knn_memory(rows):
    import keras

    import uncertainty_suite as us

    layers = [keras.Input((64,)), keras.layers.Dense(512, "relu"), keras.layers.Dense(10)]
    x = np.random.default_rng(0).normal(size=(rows + 10_000, 64)).astype("float32")
    monitor, before = us.monitors.KNN(keras.Sequential(layers)), harness.peak_megabytes()
    monitor.fit(x[:rows]).get_scores(x[rows:])
    return [f"{rows:,} × 512", round(before), round(harness.peak_megabytes())]


def memory(args, folder):
    rows = [harness.run(__file__, "--knn", count) for count in args.bank]
    header = ["knn, 10,000 queries", "MB before fit", "Peak MB (target 2,000 at 50,000)"]
    harness.print_table(header, rows)


def dense(features, classes):
    import keras

    layers = [keras.layers.Dense(units, "relu") for units in (64, features)]
    return keras.Sequential([keras.Input((32,)), *layers, keras.layers.Dense(classes, "softmax")])


def row(args, folder):
    """One row of a small network, as a multiple of `predict_on_batch`."""
    import uncertainty_suite as us

    model, x = dense(64, 10), np.random.default_rng(0).normal(size=(1000, 32)).astype("float32")
    rows = []
    for name in ("msp", "energy", "ash_s", "mds", "auto"):
        monitor = us.monitors.get(name, model, threshold=0).fit(x)
        ours = harness.warm_seconds(lambda m=monitor: m.evaluate(x[:1]), 200)
        floor = harness.warm_seconds(lambda: model.predict_on_batch(x[:1]), 200)
        rows.append([name, 1e3 * ours, 1e3 * floor, ours / floor])
    harness.print_table(["One row, ms", "Ours", "predict_on_batch", "Ratio (target 1.5)"], rows)


GROWTH = [(2000, 1000, 64), (20_000, 10, 64), (2000, 10_000, 64), (2000, 10, 2048)]


def growth(args, folder):
    """What each monitor takes to fit and to score 500 rows, as rows, classes and features grow."""
    import uncertainty_suite as us

    found = {name: [] for name in us.monitors.names() if name != "box"}  # k-means for each class
    for rows, classes, features in GROWTH:
        model, rng = dense(features, classes), np.random.default_rng(0)
        x, y = rng.normal(size=(rows + 500, 32)).astype("float32"), rng.integers(classes, size=rows)
        team = [us.monitors.get(name, model) for name in found]
        train, new = us.features.Activations(model, x[:rows], y), x[rows:]
        us.monitors.prefetch(team, train, training=True)
        new = us.features.Activations(model, new)
        us.monitors.prefetch(team, new)
        for name in found:
            monitor, start = team.pop(0), time.process_time()
            tracemalloc.start()
            monitor.fit(train).get_scores(new)
            peak = tracemalloc.get_traced_memory()[1] / 2**20
            tracemalloc.stop()
            found[name].append(f"{time.process_time() - start:.1f} s, {peak:.0f} MB")
    header = [f"{r:,} rows, {c:,} classes, {f:,} features" for r, c, f in GROWTH]
    harness.print_table(["CPU time, peak memory", *header], [[k, *v] for k, v in found.items()])


def blind(args, folder):
    """The share of scaled images and of noise that each distance catches. Nothing is timed."""
    import keras

    import uncertainty_suite as us

    model, data = keras.saving.load_model(folder / "model.keras"), np.load(folder / "data.npz")
    normal, other, rng = data["test"][::2], data["test"][1::2], np.random.default_rng(0)
    sets = [normal, 10 * other, rng.random(other.shape), rng.normal(size=other.shape)]
    normal, *odd = (us.features.Activations(model, x) for x in sets)
    names = ["auto", "gram", "rmd", "mahalanobis++", "knn", "mds", "box", "vim", "energy"]
    team = {name: us.monitors.get(name, model) for name in names}
    team["mds, all layers"] = us.monitors.MDS(model, layer_indices="all")
    us.monitors.fit_all([*team.values()], data["x"], data["y"])
    rows = [
        [name, *(f"{100 * monitor.calibrate(normal).evaluate(x).mean():.0f}" for x in odd)]
        for name, monitor in team.items()
    ]
    harness.print_table(["Percent caught", "Digits × 10", "Uniform noise", "Normal noise"], rows)


def main():
    import networks

    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    with_mnist = {"together", "alone", "blind"}
    parser.add_argument(
        "cases", nargs="+", choices=[*sorted(with_mnist), "memory", "row", "growth"]
    )
    networks.add_folders(parser)
    parser.add_argument("--network", choices=["lenet", "perceptron"], default="lenet")
    parser.add_argument(
        "--rows", type=int, default=10_000, help="to fit on; half as many are scored"
    )
    parser.add_argument("--monitors", nargs="+", choices=ALONE, default=ALONE)
    parser.add_argument("--bank", nargs="+", type=int, default=[50_000], help="knn's training rows")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if with_mnist & set(args.cases):
            prepare(args, Path(folder))
        for case in args.cases:
            globals()[case](args, Path(folder))


if __name__ == "__main__":
    if sys.argv[1:2] == ["--side"]:
        harness.answer(measure(sys.argv[2], Path(sys.argv[3]), sys.argv[4:]))
    elif sys.argv[1:2] == ["--knn"]:
        harness.answer(knn_memory(int(sys.argv[2])))
    else:
        main()
