"""Conformal intervals beside MAPIE, and the coverage of adaptive ones after the noise changes."""

from functools import partial

import decisions
import harness
import numpy as np

SIZES, STEPS, WINDOW = (2000, 200_000), 1000, 200


def doubling(seed):
    """The errors of a forecast: `WINDOW` to start from, and then `STEPS` of twice the size."""
    rng = np.random.default_rng(seed)
    return rng.normal(size=WINDOW), 2 * rng.normal(size=harness.size(STEPS, 20))


def table_of_quantiles(rows, seed):
    """Rows of a lower quantile, an upper one and a median; and their targets."""
    rng = np.random.default_rng(seed)
    median, spread = rng.normal(size=rows), rng.uniform(1, 3, rows)
    targets = median + spread * rng.normal(size=rows)
    return np.stack([median - spread, median + spread, median], axis=1), targets


def our_jobs():
    """Functions for intervals of one width, from quantiles, and adaptive ones."""
    from uncertainty_suite.calibration import AdaptiveConformal, Bounds, ConformalRegressor

    def split(form, x, y, new):
        return ConformalRegressor(0.1).fit(form(x), y).predict(form(new))

    def adaptive(past, targets):
        online, bounds = AdaptiveConformal(0.1).fit(0 * past, past), []
        for target in targets:
            bounds.append(online.predict(0.0))
            online.update(0.0, target)
        return np.transpose(bounds)

    return (
        partial(split, lambda x: (x[:, 2], 1)),
        partial(split, lambda x: Bounds(x[:, 0], x[:, 1])),
        adaptive,
    )


def mapie_jobs():
    from mapie import regression
    from sklearn.base import BaseEstimator, RegressorMixin

    class Column(RegressorMixin, BaseEstimator):
        """A model whose inputs hold its predictions, so that it costs no time."""

        def __init__(self, column):
            self.column = column

        def fit(self, x, y):
            self.n_features_in_ = x.shape[1]
            return self

        def predict(self, x):
            return x[:, self.column]

    def one_width(x, y, new):
        conformal = regression.SplitConformalRegressor(Column(2).fit(x, y), 0.9)
        return conformal.conformalize(x, y).predict_interval(new)[1][..., 0].T

    def quantiles(x, y, new):
        models = [Column(column).fit(x, y) for column in range(3)]
        conformal = regression.ConformalizedQuantileRegressor(models, 0.9, prefit=True)
        conformal.conformalize(x, y)
        return conformal.predict_interval(new, symmetric_correction=True)[1][..., 0].T

    def adaptive(past, targets):
        x, zero, bounds = np.zeros((len(past), 1)), np.zeros((1, 1)), []
        online = regression.TimeSeriesRegressor(Column(0).fit(x, past), "aci", "prefit")
        online.fit(x, past)
        for target in targets[:, None]:
            bounds.append(online.predict(zero, confidence_level=0.9, allow_infinite_bounds=True)[1])
            online.adapt_conformal_inference(zero, target, gamma=0.01)
            online.update(zero, target)
        return np.squeeze(bounds).T

    return one_width, quantiles, adaptive


def time_jobs(side):
    """For each job: seconds, coverage and the median width."""
    one_width, quantiles, adaptive = our_jobs() if side == "ours" else mapie_jobs()
    cases = {f"adaptive, {STEPS:,} steps": (partial(adaptive, *doubling(0)), doubling(0)[1], 2)}
    for rows in harness.size(SIZES, [200]):
        held_out, (new, truth) = table_of_quantiles(rows, 0), table_of_quantiles(rows, 1)
        for name, job in {"one width": one_width, "CQR": quantiles}.items():
            cases[f"{name}, {rows:,} rows"] = partial(job, *held_out, new), truth, 10
    results = {}
    for name, (job, targets, repeats) in cases.items():
        lower, upper = job()
        best = min(harness.seconds(job) for _ in range(repeats))
        covered = np.mean((lower <= targets) & (targets <= upper))
        results[name] = best, covered, np.median(upper - lower)
    return results


def speed():
    """Fitting and predicting intervals, beside MAPIE."""
    decisions.compare_with_mapie("Conformal intervals", time_jobs, ["Coverage", "Width"])


def recovery(runs=100, steps=500):
    """The coverage of fixed and of adaptive intervals, after the noise has changed."""
    from uncertainty_suite.calibration import AdaptiveConformal, ConformalRegressor

    rng, table = np.random.default_rng(0), []  # each run is a column, with a state of its own
    for factor, late in [(1, 0), (2, 0), (2, 24), (2, 100), (100, 0), (0.01, 0)]:
        past, zeros = rng.normal(size=(WINDOW, runs)), np.zeros(runs)
        targets = factor * rng.normal(size=(steps, runs))
        fixed = ConformalRegressor(0.1).fit((0 * past, 1), past).predict((0 * targets, 1)).upper
        online, reach = AdaptiveConformal(0.1).fit(0 * past, past), np.empty_like(targets)
        for now in range(steps):
            reach[now] = online.predict(zeros, step=now).upper
            if now >= late:
                online.update(zeros, targets[now - late], step=now - late)
        covered = np.mean(abs(targets) <= reach, axis=0)
        spread = f"{covered.mean():.3f} ({covered.min():.3f} to {covered.max():.3f})"
        spread = harness.marked(spread, abs(covered.mean() - 0.9) <= 0.03)
        width = reach[-100:].mean() / (1.645 * factor)
        table.append([f"× {factor}", late, np.mean(abs(targets) <= fixed), spread, width])
    header = ["Noise", "Steps late", "Fixed", "Adaptive (target 0.9 ± 0.03)", "Final width / ideal"]
    harness.print_table(header, table)


if __name__ == "__main__":
    harness.main(speed, recovery)
