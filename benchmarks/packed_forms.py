"""Time the forms of a grouped product, which is how the packed layers' choice was made.

    KERAS_BACKEND=jax python benchmarks/packed_forms.py [dense] [conv] [networks] [--seconds 0.2]

Each cell is milliseconds for the product alone / with its gradients, for 4 groups.
"""

import argparse
import functools
import time
from unittest import mock

import keras
import numpy as np
import packed
from harness import print_table
from keras import ops

from uncertainty_suite.layers.packed.products import Grouped
from uncertainty_suite.models import pack

GROUPS = 4
FORMS = {"dense": ["separate", "batched"], "conv": ["separate", "native"]}
CASES = {  # the input without its channels, the window, and one group's inputs and outputs
    "dense": [
        ((256,), (), 16, 16),
        ((256,), (), 60, 42),
        ((256,), (), 200, 60),
        ((256,), (), 256, 256),
        ((32,), (), 512, 512),
    ],
    "conv": [
        ((256, 14, 14), (5, 5), 3, 8),
        ((64, 16, 16), (3, 3), 8, 8),
        ((64, 16, 16), (3, 3), 16, 16),
        ((64, 16, 16), (3, 3), 32, 32),
        ((64, 8, 8), (3, 3), 64, 64),
        ((64, 16, 16), (1, 1), 32, 32),
    ],
}


def compiled(function):
    """The function, and the function that gives its gradients, as Keras would run them."""

    def loss(x, kernel):
        return ops.sum(ops.square(function(x, kernel)))

    if keras.backend.backend() == "jax":
        import jax

        return jax.jit(function), jax.jit(jax.grad(loss, (0, 1)))
    if keras.backend.backend() == "torch":
        import torch

        def torch_gradients(*pair):
            pair = [part.detach().requires_grad_() for part in pair]
            return torch.autograd.grad(loss(*pair), pair)

        return function, torch_gradients
    import tensorflow as tf

    return tf.function(function), tf.function(lambda *pair: tf.gradients(loss(*pair), pair))


def milliseconds(function, x, kernel, seconds):
    def run(times):
        start = time.perf_counter()
        for _ in range(times):
            result = function(x, kernel)
        ops.convert_to_numpy(ops.ravel(keras.tree.flatten(result)[-1])[0])  # waits for the device
        return (time.perf_counter() - start) / times

    run(1)
    times = max(1, int(seconds / 3 / run(1)))
    return 1000 * min(run(times) for _ in range(3))


def time_products(kind, skip, seconds):
    rng = np.random.default_rng(0)
    product = ops.matmul if kind == "dense" else functools.partial(ops.conv, padding="same")
    grouped = Grouped(product, lambda y, _: ops.relu(y), GROUPS)
    names, rows = [name for name in FORMS[kind] if name not in skip], []
    for leading, window, inputs, outputs in CASES[kind]:
        x = ops.convert_to_tensor(rng.random((*leading, GROUPS * inputs), "float32"))
        kernel = ops.convert_to_tensor(rng.random((*window, inputs, GROUPS * outputs), "float32"))
        rows.append([f"{leading} {window}, {inputs} → {outputs}"])
        for name in names:
            pair = compiled(functools.partial(getattr(grouped, name), bias=None))
            times = (milliseconds(each, x, kernel, seconds) for each in pair)
            rows[-1].append(" / ".join(f"{each:.3g}" for each in times))
    print_table([f"{kind}, {keras.backend.backend()}", *names], rows)


def time_networks(skip, seconds):
    """Whole networks: one plain, and packed with each form of convolution."""

    def cell(model, x, y):
        model.compile("sgd", keras.losses.CategoricalCrossentropy(from_logits=True))
        calls = (lambda: model.predict_on_batch(x), lambda: model.train_on_batch(x, y))
        return " / ".join(f"{1000 * packed.median_seconds(call, seconds):.3g}" for call in calls)

    def forced(name):
        def call(self, x, kernel, bias):
            use = getattr(Grouped, name) if len(kernel.shape) > 2 and self.groups > 1 else chosen
            return use(self, x, kernel, bias)

        return mock.patch.object(Grouped, "__call__", call)

    names, rows = [name for name in FORMS["conv"] if name not in skip], []
    chosen = Grouped.__call__
    for case in ("tutorial", "vgg"):
        x, y = packed.data(case)[2][:256], np.eye(10, dtype="float32")[np.arange(256) % 10]
        plain = packed.plain_network(case)
        rows.append([case, cell(plain, x, y)])
        for name in names:
            with forced(name):
                rows[-1].append(cell(pack(plain), x, y))
    print_table([f"256 inputs, {keras.backend.backend()}", "one plain", *names], rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("kinds", nargs="*", default=[*CASES, "networks"])
    parser.add_argument("--seconds", type=float, default=0.2, help="for each figure")
    parser.add_argument("--skip", nargs="*", default=[], help="forms to leave out")
    options = parser.parse_args()
    for kind in options.kinds:
        if kind == "networks":
            time_networks(options.skip, options.seconds)
        else:
            time_products(kind, options.skip, options.seconds)


if __name__ == "__main__":
    main()
