"""How far off is the accuracy that `PerformanceEstimator` estimates without labels?"""

import drift_speed
import harness
import numpy as np
from shifted_images import CHOSEN_ON, HELD_OUT

import uncertainty_suite as us

# The targets on images, in points of accuracy, and the share of cases that the band must hold.
MOST_ERROR, MOST_WIDTH, MOST_WIDTH_WITHOUT_DRIFT, LEAST_HELD = 7, 25, 6, 0.9
HEADER = ["Data", "Accuracy, %", "Mean error", "Worst error", "Band holds", "Width of the band"]


def row(name, cases, most_width=None):
    """Sum up pairs of a true accuracy and its estimate. `most_width` turns the targets on."""
    truth, guess, low, high = 100 * np.transpose([[t, e.accuracy, e.low, e.high] for t, e in cases])
    errors, width = abs(guess - truth), np.mean(high - low)
    held = (low <= truth) & (truth <= high)
    cells = [f"{errors.mean():.2f}", f"{held.sum()} of {len(held)}", f"{width:.1f}"]
    if most_width:
        cells = [
            harness.marked(f"{cells[0]} (target {MOST_ERROR})", errors.mean() <= MOST_ERROR),
            harness.marked(f"{cells[1]} (target {LEAST_HELD:.0%})", held.mean() >= LEAST_HELD),
            harness.marked(f"{cells[2]} (target {most_width})", width <= most_width),
        ]
    return [name, f"{truth.mean():.1f}", cells[0], f"{errors.max():.1f}", *cells[1:]]


def census():
    (reference, new), cases = drift_speed.census(), []
    estimator = us.drift.PerformanceEstimator()
    estimator.fit(reference["predicted_probability"], reference["employed"])
    for start in range(0, len(new), drift_speed.CHUNK):
        chunk = new[start : start + drift_speed.CHUNK]
        accuracy = (chunk["prediction"] == chunk["employed"]).mean()
        cases.append((accuracy, estimator.estimate(chunk["predicted_probability"])))
    return row("Census table", cases)


def images(depth, corruptions):
    """Yield the rows for a ResNet: without drift, and under the corruptions."""
    folder, (fitted, each) = harness.options.data_folder, harness.size((2000, 1000), (300, 30))
    model = us.models.load_model(folder / "networks" / f"resnet{depth}.keras")
    data = np.load(folder / "cifar10_test.npz")
    order = np.random.default_rng(0).permutation(len(data["y_test"]))
    x, y = data["x_test"][order].astype("float32"), data["y_test"][order].ravel()
    reference = us.features.Activations(model, x[:fitted])
    with_model = us.drift.PerformanceEstimator(model).fit(x[:fitted], y[:fitted])
    without = us.drift.PerformanceEstimator().fit(reference["probs"], y[:fitted])
    parts = [slice(start, start + each) for start in range(fitted, fitted + 3 * each, each)]

    def estimate(changes):
        """Each case's pair with the model, and from the probabilities alone."""
        for number, change in enumerate(changes):
            part = parts[number % len(parts)]
            found = us.features.Activations(model, change(x[part]))
            truth = np.mean(found["predicted"] == y[part])
            yield (truth, with_model.estimate(found)), (truth, without.estimate(found["probs"]))

    unchanged, _ = zip(*estimate([np.asarray] * len(parts)), strict=True)
    yield row(f"ResNet-{depth}, no drift", unchanged, MOST_WIDTH_WITHOUT_DRIFT)
    corrupted, by_probabilities = zip(*estimate(corruptions.values()), strict=True)
    yield row(f"ResNet-{depth}, corrupted", corrupted, MOST_WIDTH)
    yield row("The same, from probabilities alone", by_probabilities)


def held_out():
    """On a census table, and on a network and corruptions that played no part in the design."""
    harness.print_table(HEADER, [census(), *images(harness.size(56, 20), HELD_OUT)])


def chosen_on():
    """On the network and the corruptions on which the estimator's constants were chosen."""
    harness.print_table(HEADER, images(20, CHOSEN_ON))


if __name__ == "__main__":
    harness.main(held_out, chosen_on)
