"""Compare last-layer Laplace with laplace-torch, on the same weights and made-up features."""

import functools

import harness
import numpy as np

NOISE = 0.5
CASES = {  # features, outputs, form
    "softmax, full": (16, 5, "full"),
    "softmax, Kronecker": (16, 5, "kronecker"),
    "softmax, Kronecker, no bias": (16, 5, "kronecker"),
    "regression": (16, 1, "full"),
}
ROWS, PEER_PREDICTS = 10_000, 8  # the peer predicts so slowly that it gets only a few rows


def problem(rows, features, outputs):
    """Features as a ReLU gives them, a head's kernel and bias, and its outputs."""
    rng = np.random.default_rng(0)
    kernel = rng.standard_normal((features, outputs), np.float32) * 4 / features**0.5
    bias = rng.standard_normal(outputs, np.float32) / 4
    x = np.maximum(rng.standard_normal((rows, features), np.float32), 0)
    return x, kernel, bias, x @ kernel + bias


def keras_head(kernel, bias, activation):
    import keras

    head = keras.layers.Dense(kernel.shape[1], activation, use_bias=bias is not None)
    model = keras.Sequential([keras.Input((len(kernel),)), head])
    model.set_weights([kernel] if bias is None else [kernel, bias])
    return model


def targets(outputs):
    noise = np.random.default_rng(1).normal(0, NOISE, outputs.shape).astype("float32")
    return outputs + noise if outputs.shape[1] == 1 else (outputs + noise).argmax(axis=1)


def peer_laplace(kernel, bias, form):
    import torch
    from laplace import Laplace

    head = torch.nn.Linear(*kernel.shape, bias=bias is not None)
    weights = {"weight": kernel.T} | ({} if bias is None else {"bias": bias})
    head.load_state_dict({name: torch.tensor(value) for name, value in weights.items()})
    likelihood = "regression" if kernel.shape[1] == 1 else "classification"
    structure = "full" if form == "full" else "kron"
    return Laplace(
        torch.nn.Sequential(torch.nn.Identity(), head), likelihood, "last_layer", structure
    )


def peer_fit(laplace, x, y, batch_size):
    """Its loader cuts whole batches, which is several times faster than joining single rows."""
    import torch
    from torch.utils.data import DataLoader, TensorDataset

    rows = TensorDataset(torch.tensor(x), torch.tensor(y))
    cuts = [slice(start, start + batch_size) for start in range(0, len(x), batch_size)]
    laplace.fit(DataLoader(rows, batch_size=None, sampler=cuts))


def our_values():
    """For each case: our prior, our noise, and what we predict for rows far from the data."""
    import uncertainty_suite as us

    found = {}
    for name, (features, units, form) in CASES.items():
        x, kernel, bias, outputs = problem(600, features, units)
        model = keras_head(
            kernel, None if "no bias" in name else bias, "softmax" * (units > 1) or None
        )
        laplace = us.models.LastLayerLaplace(model, form).fit(x[:500], targets(outputs)[:500])
        if units == 1:
            values = laplace.predict_quantified(3 * x[500:], "model_variance")[1]
        else:
            values = laplace.predict(3 * x[500:])
        found[name] = [laplace.prior_precision_, float(laplace.noise_std_[0]), values.tolist()]
    return found


def peer_values(ours):
    """With our prior and noise; and the prior that its own evidence prefers."""
    import torch
    from scipy.optimize import minimize_scalar

    found = {}
    for name, (features, units, form) in CASES.items():
        x, kernel, bias, outputs = problem(600, features, units)
        laplace = peer_laplace(kernel, None if "no bias" in name else bias, form)
        peer_fit(laplace, x[:500], targets(outputs)[:500], 100)
        laplace.sigma_noise = ours[name][1] or 1.0

        def loss(log, laplace=laplace):
            return -laplace.log_marginal_likelihood(torch.tensor([log]).float().exp()).item()

        grid = np.linspace(-3, 3, 25)
        start = grid[np.argmin([*map(loss, grid)])]
        prior = np.exp(minimize_scalar(loss, bounds=(start - 0.25, start + 0.25)).x)
        laplace.prior_precision = ours[name][0]
        values = laplace(torch.tensor(3 * x[500:]))
        found[name] = [prior, (values[1][:, 0] if units == 1 else values).tolist()]
    return found


def timed_problem():
    return problem(harness.size(ROWS, 200), *harness.size((512, 100), (16, 5)))


def our_speed():
    """Seconds for the first fit, for a warm fit, and to predict one row among many."""
    import uncertainty_suite as us

    x, kernel, bias, _ = timed_problem()
    laplace = us.models.LastLayerLaplace(keras_head(kernel, bias, "softmax"), "kronecker")
    fit = functools.partial(laplace.fit, x)
    first, warm = harness.seconds(fit), harness.warm_seconds(fit)
    return first, warm, harness.warm_seconds(lambda: laplace.predict(x)) / len(x)


def peer_speed():
    """The best of its batch sizes. It is not made to choose a prior, as ours is."""
    import torch

    x, kernel, bias, outputs = timed_problem()
    laplace, y = peer_laplace(kernel, bias, "kronecker"), targets(outputs)
    peer_fit(laplace, x[:100], y[:100], 100)
    fits = [harness.seconds(lambda n=n: peer_fit(laplace, x, y, n)) for n in (500, 2000, ROWS)]

    def predict(size):
        for batch in torch.tensor(x[:PEER_PREDICTS]).split(size):
            laplace(batch)

    predictions = [harness.seconds(lambda n=n: predict(n)) for n in (1, PEER_PREDICTS)]
    return min(fits), min(predictions) / PEER_PREDICTS


def speed():
    """Fitting and predicting with 512 features and 100 classes, in the Kronecker form."""
    first, fit, predict = harness.call(our_speed)
    their_fit, their_predict = harness.call(peer_speed, peer="torch")
    cases = [
        ("fitting", their_fit, fit, 10),
        ("fitting, our first call", their_fit, first, None),
        ("predicting a row", their_predict, predict, 50),
    ]
    harness.print_speeds(
        [harness.Speed("Last-layer Laplace", case, "laplace-torch", *rest) for case, *rest in cases]
    )


def values():
    """The prior that each side chooses, and how far the predictions differ at the same prior.

    The difference is in probability or, for regression, a share of the variance. With a bias, the
    Kronecker forms differ by design: laplace-torch gives the bias a block of its own.
    """
    ours, rows = our_values(), []
    theirs = harness.call(peer_values, {name: own[:2] for name, own in ours.items()}, peer="torch")
    for name, (prior, _, found) in ours.items():
        gaps = abs(np.subtract(found, theirs[name][1])) / (found if name == "regression" else 1)
        rows.append([name, prior, theirs[name][0], gaps.max()])
    harness.print_table(["Head", "Our prior", "Its prior", "Largest difference"], rows)


if __name__ == "__main__":
    harness.main(speed, values)
