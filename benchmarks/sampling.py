"""Time `predict_quantified` beside uncertainty-wizard and a hand-written compiled Keras loop.

    python benchmarks/sampling.py [WORKLOAD ...] [--gpu]

Every contender computes the variation ratio from 32 samples, in a fresh process. Ours runs with its
default settings, and the other two with the best of several.
"""

import argparse
import functools

import harness
import numpy as np
import workloads

SAMPLES = 32
TARGETS = {"convnet": 20, "tabular": 15, "mlp": 6, "vgg": 1.4, "one_input": 15}
COLD_TARGET = 4  # for convnet
LOOP_TARGETS = {"lstm": 1.3, "transformer": 1.3}
GPU_TARGETS = {"convnet": 5, "backbone": 5}  # their dropout is late
GPU_SCALE = 16
LOOP_ONLY = ("residual", "backbone", "lstm", "transformer")


def make(keras, name, scale=1):
    model, x = getattr(workloads, name)(keras)
    return model, x if len(x) == 1 else np.concatenate([x] * scale)


def ours(name, scale=1):
    import keras

    import uncertainty_suite as us

    plain, x = make(keras, name, scale)
    model = us.models.stochastic_from_keras(plain)
    call = functools.partial(model.predict_quantified, x, "var_ratio", SAMPLES, verbose=0)
    return {"cold": harness.seconds(call), "warm": harness.warm_seconds(call, 9)}


def as_wizard(plain):
    import uncertainty_wizard as uwiz
    from tensorflow import keras

    model = uwiz.models.StochasticSequential()
    model.inner.add(keras.Input(plain.input_shape[1:]))
    for layer in plain.layers:
        model.add(layer)
    return model


def wizard(name, batch_size=None):
    """Given a batch size, the first call in the process; otherwise the best warm one."""
    from tensorflow import keras

    plain, x = make(keras, name)
    model = as_wizard(plain)

    def call(size):
        model.predict_quantified(x, "var_ratio", sample_size=SAMPLES, batch_size=size, verbose=0)

    if batch_size:
        return harness.seconds(lambda: call(int(batch_size)))
    return best(call, (32,) if len(x) == 1 else (128, 512, 2048, 8192))


def loop(name, scale=1):
    """Repeat each batch, run the model with its dropout on, and count the votes on the device."""
    import keras
    from keras import ops

    model, x = make(keras, name, scale)
    for layer in model._flatten_layers():
        if isinstance(layer, keras.layers.BatchNormalization):
            layer.trainable = False  # keeps it in inference mode

    def votes(batch):
        probs = model(ops.repeat(batch, SAMPLES, axis=0), training=True)
        winners = ops.one_hot(ops.argmax(probs, axis=-1), probs.shape[-1])
        return ops.mean(ops.reshape(winners, (-1, SAMPLES, probs.shape[-1])), axis=1)

    compiled = functools.cache(functools.partial(compile_by_hand, keras, model, votes))

    def call(setting):
        size, xla = setting
        parts = [compiled(xla)(x[i : i + size]) for i in range(0, len(x), size)]
        shares = np.concatenate([ops.convert_to_numpy(part) for part in parts])
        return shares.argmax(axis=1), 1 - shares.max(axis=1)

    sizes = (4, 16, 64, 256) if scale == 1 else (len(x) // 4, len(x) // 16, len(x) // 64)
    sizes = sorted({min(size, len(x)) or 1 for size in sizes})
    fastest = best(call, [(size, False) for size in sizes])
    if keras.backend.backend() != "tensorflow":
        return fastest
    with_xla = best(call, [(size, True) for size in sizes[-3:]])
    return min(fastest, with_xla, key=lambda result: result["warm"])


def compile_by_hand(keras, model, function, xla):
    if keras.backend.backend() == "tensorflow":
        import tensorflow as tf

        return tf.function(function, jit_compile=xla)
    if keras.backend.backend() == "torch":
        import torch

        return torch.no_grad()(lambda batch: function(keras.ops.convert_to_tensor(batch)))
    import jax

    variables, state = model.variables, [variable.value for variable in model.variables]

    @functools.partial(jax.jit, donate_argnums=0)
    def step(values, batch):
        with keras.StatelessScope(list(zip(variables, values, strict=True))) as scope:
            outputs = function(batch)
        return [scope.get_current_value(variable) for variable in variables], outputs

    def call(batch):
        state[:], outputs = step(state, batch)
        return outputs

    return call


def best(call, settings):
    """Try each setting, and time the best more carefully."""
    tried = {s: harness.warm_seconds(functools.partial(call, s), 1) for s in settings}
    setting = min(tried, key=tried.get)
    if (warm := tried[setting]) < 1:
        warm = harness.warm_seconds(lambda: call(setting), 9 if warm < 0.1 else 3)
    return {"setting": setting, "warm": warm}


def compare_on_gpu(name):
    us, by_hand = ours(name, GPU_SCALE)["warm"], loop(name, GPU_SCALE)["warm"]
    return [name, us, by_hand, harness.verdict(by_hand / us, GPU_TARGETS.get(name, 1))]


def compare(name):
    us = harness.run(__file__, "--contender", "ours", name)
    by_hand = harness.run(__file__, "--contender", "loop", name)["warm"]
    against_loop = [by_hand, harness.verdict(by_hand / us["warm"], LOOP_TARGETS.get(name, 1))]
    if name not in TARGETS:
        yield [name, us["warm"], "", "", *against_loop]
        return
    run_peer = functools.partial(harness.run, __file__, python=harness.wizard_python())
    peer = run_peer("--contender", "wizard", name)
    ratio = harness.verdict(peer["warm"] / us["warm"], TARGETS[name])
    yield [name, us["warm"], peer["warm"], ratio, *against_loop]
    if name == "convnet":
        cold = run_peer("--contender", "wizard", name, peer["setting"])
        ratio = harness.verdict(cold / us["cold"], COLD_TARGET)
        yield ["convnet, first call", us["cold"], cold, ratio, "", ""]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", default=[*TARGETS, *LOOP_ONLY], metavar="WORKLOAD")
    parser.add_argument("--contender", help=argparse.SUPPRESS)
    parser.add_argument("--gpu", action="store_true", help="16 times the inputs, and no peer")
    args = parser.parse_args()
    if args.contender:
        harness.answer({"ours": ours, "wizard": wizard, "loop": loop}[args.contender](*args.names))
    elif args.gpu:
        header = ["Workload", "Ours (s)", "Loop (s)", "Ratio"]
        harness.print_table(header, map(compare_on_gpu, args.names))
    else:
        header = ["Workload", "Ours (s)", "uncertainty-wizard (s)", "Ratio", "Loop (s)", "Ratio"]
        harness.print_table(header, (row for name in args.names for row in compare(name)))
