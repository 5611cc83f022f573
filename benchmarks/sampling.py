"""Time `predict_quantified` beside uncertainty-wizard and a hand-written, compiled Keras loop.

Every contender computes the variation ratio from 32 samples, in a process of its own. Ours runs
with its default settings, and the other two with the best of several.
"""

import functools

import harness
import numpy as np
import workloads
from harness import Speed

SAMPLES = 32
WIZARD_TARGETS = {"convnet": 20, "tabular": 15, "mlp": 6, "vgg": 1.4, "one_input": 15}
FIRST_CALL_TARGET = 4  # for the convnet, against uncertainty-wizard
LOOP_TARGETS = dict.fromkeys(WIZARD_TARGETS, 1) | {"lstm": 1.3, "transformer": 1.3}
TRIAL_ROWS = {"convnet": 512}  # the peers are slow on it, so they try their settings on a part
GPU_TARGETS = {"convnet": 5, "backbone": 5}  # their dropout is late; the others' target is 1
GPU_SCALE = 16


def make(keras, name, scale=1):
    """The named workload's model, and its inputs repeated `scale` times."""
    model, x = getattr(workloads, name)(keras)
    x = x[: harness.size(None, 2)]
    return model, x if len(x) == 1 else np.concatenate([x] * scale)


def ours(names, scale=1):
    """Our seconds for each workload: for the first call, and warm."""
    import keras

    import uncertainty_suite as us

    found = {}
    for name in names:
        plain, x = make(keras, name, scale)
        model = us.models.stochastic_from_keras(plain)
        call = functools.partial(model.predict_quantified, x, "var_ratio", SAMPLES, verbose=0)
        found[name] = {"first": harness.seconds(call), "warm": harness.warm_seconds(call, 7)}
    return found


def as_wizard(plain, samples):
    """A function of a batch size and inputs, which samples the model in uncertainty-wizard."""
    import uncertainty_wizard as uwiz
    from tensorflow import keras

    model = uwiz.models.StochasticSequential()
    model.inner.add(keras.Input(plain.input_shape[1:]))
    for layer in plain.layers:
        model.add(layer)

    def call(size, x):
        model.predict_quantified(x, "var_ratio", sample_size=samples, batch_size=size, verbose=0)

    return call


def wizard(names):
    """uncertainty-wizard's best batch size for each workload, and its warm seconds there."""
    from tensorflow import keras

    found = {}
    for name in names:
        plain, x = make(keras, name)
        sizes = (32,) if len(x) == 1 else harness.size((128, 512, 2048, 8192), (128,))
        found[name] = best(as_wizard(plain, SAMPLES), sizes, x, TRIAL_ROWS.get(name))
    return found


def wizard_first_call(name, batch_size):
    from tensorflow import keras

    plain, x = make(keras, name)
    return harness.seconds(functools.partial(as_wizard(plain, SAMPLES), batch_size, x))


def loops(names):
    return {name: loop(name) for name in names}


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

    def call(setting, x):
        size, xla = setting
        parts = [compiled(xla)(x[i : i + size]) for i in range(0, len(x), size)]
        shares = np.concatenate([ops.convert_to_numpy(part) for part in parts])
        return shares.argmax(axis=1), 1 - shares.max(axis=1)

    sizes = (4, 16, 64, 256) if scale == 1 else (len(x) // 4, len(x) // 16, len(x) // 64)
    sizes = sorted({min(size, len(x)) or 1 for size in sizes})
    settings = [(size, False) for size in sizes]
    if keras.backend.backend() == "tensorflow":
        settings += [(size, True) for size in sizes[-3:]]
    return best(call, settings, x, TRIAL_ROWS.get(name) if scale == 1 else None)["warm"]


def compile_by_hand(keras, model, function, xla):
    """Compile a function of a batch in the way of the current back end."""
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


def best(call, settings, x, trial_rows=None):
    """Try each setting on the first `trial_rows` inputs (or all), and time the best on all."""
    trials = {each: functools.partial(call, each, x[:trial_rows]) for each in settings}
    tried = {each: harness.warm_seconds(trial, 1) for each, trial in trials.items()}
    setting = min(tried, key=tried.get)
    repeats = 9 if tried[setting] < 0.1 else 3 if tried[setting] < 1 else 1
    return {"setting": setting, "warm": harness.warm_seconds(lambda: call(setting, x), repeats)}


def peers():
    """On the CPU, against uncertainty-wizard and the loop."""
    own = harness.call(ours, [*LOOP_TARGETS])  # the convnet is first, so its first call is cold
    theirs = harness.call(wizard, [*WIZARD_TARGETS], peer="wizard")
    first = harness.call(wizard_first_call, "convnet", theirs["convnet"]["setting"], peer="wizard")
    by_hand = harness.call(loops, [*LOOP_TARGETS])
    speed, peer = functools.partial(Speed, "MC dropout"), "uncertainty-wizard"
    speeds = [speed("convnet, first call", peer, first, own["convnet"]["first"], FIRST_CALL_TARGET)]
    for name, target in LOOP_TARGETS.items():
        case, warm = name.replace("_", " "), own[name]["warm"]
        if name in theirs:
            speeds.append(speed(case, peer, theirs[name]["warm"], warm, WIZARD_TARGETS[name]))
        speeds.append(speed(case, "Hand-written loop", by_hand[name], warm, target))
    harness.print_speeds(speeds)


def on_gpu(*names):
    """Each row is printed as soon as it is known, because gpu.py may stop the process."""

    def row(name):
        own, by_hand = ours([name], GPU_SCALE)[name]["warm"], loop(name, GPU_SCALE)
        speed = Speed("MC dropout", name, "loop", by_hand, own, GPU_TARGETS.get(name, 1))
        return [name, own, by_hand, speed.verdict]

    harness.print_table(
        ["Workload", "Ours, s", "Hand-written loop, s", "Speed-up"], map(row, names)
    )


def gpu_dense():
    """For a GPU: networks without convolutions on 16 times the inputs, against the loop."""
    on_gpu("tabular", "mlp", "lstm", "transformer")


def gpu_images():
    """For a GPU: the same for the convolutional networks."""
    on_gpu("convnet", "one_input", "vgg", "residual", "backbone")


if __name__ == "__main__":
    harness.main(peers, gpu_dense, gpu_images)
