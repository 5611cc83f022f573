"""Last-layer Laplace against laplace-torch on the same weights: values, speed and memory.

python benchmarks/laplace.py [values] [speed] [memory]
"""

import argparse
import functools
import json
import sys

import harness
import numpy as np

PEER = ["laplace-torch==0.5.1", "curvlinops-for-pytorch==3.0.1"]
PEER_NEEDS = ["opt_einsum", "einconv", "einops", "torchmetrics", "linear_operator"]
NOISE = 0.5
CASES = {  # features, outputs, form
    "softmax, full": (16, 5, "full"),
    "softmax, Kronecker": (16, 5, "kronecker"),
    "softmax, Kronecker, no bias": (16, 5, "kronecker"),
    "regression": (16, 1, "full"),
}
FIT_ROWS, OUR_ROWS, PEER_ROWS = 10_000, 10_000, 8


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


def our_speed():
    import uncertainty_suite as us

    x, kernel, bias, _ = problem(FIT_ROWS, 512, 100)
    laplace = us.models.LastLayerLaplace(keras_head(kernel, bias, "softmax"))
    fit, predict = (
        functools.partial(laplace.fit, x),
        functools.partial(laplace.predict, x[:OUR_ROWS]),
    )
    first = harness.seconds(fit), harness.seconds(predict)
    sample = functools.partial(laplace.predict_quantified, x[:2048], "mi")
    rows = [harness.warm_seconds(predict) / OUR_ROWS, harness.warm_seconds(sample) / 2048]
    return [*first, harness.warm_seconds(fit), *rows]


def peer_speed():
    """The best of its batch sizes. It is not made to choose a prior, as ours is."""
    import torch

    x, kernel, bias, outputs = problem(FIT_ROWS, 512, 100)
    laplace, y = peer_laplace(kernel, bias, "kronecker"), targets(outputs)
    peer_fit(laplace, x[:100], y[:100], 100)
    fit = min(
        harness.seconds(lambda n=n: peer_fit(laplace, x, y, n)) for n in (500, 2000, FIT_ROWS)
    )

    def predict(size):
        for batch in torch.tensor(x[:PEER_ROWS]).split(size):
            laplace(batch)

    return [fit, min(harness.seconds(lambda n=n: predict(n)) for n in (1, PEER_ROWS)) / PEER_ROWS]


def our_memory():
    import uncertainty_suite as us

    x, kernel, bias, _ = problem(1024, 2048, 1000)
    laplace = us.models.LastLayerLaplace(keras_head(kernel, bias, "softmax"))
    fit = harness.seconds(lambda: laplace.fit(np.roll(x, shift, axis=1) for shift in range(10)))
    laplace.predict(x)
    laplace.predict_quantified(x[:256], "mi")
    return [fit, harness.peak_megabytes()]


def in_peer(python, function, *arguments):
    python = python or harness.torch_python(PEER_NEEDS, no_deps=PEER)
    return harness.run(__file__, "--call", function, json.dumps(arguments), python=python)


def values(python):
    ours = our_values()
    theirs, rows = in_peer(python, "peer_values", {name: own[:2] for name, own in ours.items()}), []
    for name, (prior, _, found) in ours.items():
        gaps = abs(np.subtract(found, theirs[name][1])) / (found if name == "regression" else 1)
        rows.append([name, prior, theirs[name][0], gaps.max()])
    harness.print_table(["Head", "Our prior", "Its prior", "Largest difference"], rows)


def speed(python):
    first_fit, first_predict, fit, predict, sample = our_speed()
    peer_fit_time, peer_predict = in_peer(python, "peer_speed")
    rows = [
        [
            f"Fit on {FIT_ROWS:,} rows, s",
            fit,
            peer_fit_time,
            harness.verdict(peer_fit_time / fit, 10),
        ],
        [
            "Predict, ms a row",
            1e3 * predict,
            1e3 * peer_predict,
            harness.verdict(peer_predict / predict, 50),
        ],
        ["`mi` of 64 samples, ms a row", 1e3 * sample, "", ""],
    ]
    harness.print_table(["Work", "Ours", "laplace-torch", "Ratio"], rows)
    print(f"First calls, which compile: fit {first_fit:.2f} s, predict {first_predict:.2f} s")


def memory(python):
    seconds, peak = harness.run(__file__, "--call", "our_memory", "[]")
    print(f"1,000 classes of 2,048 features: {peak:,.0f} MB (target 2,000), fit {seconds:.1f} s")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", default=["values", "speed", "memory"])
    parser.add_argument("--peer-python", help="an interpreter that has laplace-torch already")
    parser.add_argument("--call", nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.call:
        del sys.path[0]  # this folder, where this file would pass for the peer's package
        harness.answer(globals()[args.call[0]](*json.loads(args.call[1])))
    else:
        for part in args.parts:
            {"values": values, "speed": speed, "memory": memory}[part](args.peer_python)
