"""Time a Packed-Ensemble (4 members, alpha 2) against plain networks and torch-uncertainty.

KERAS_BACKEND chooses our back end. The peer's time is its best over both memory formats and its
two fast forms of the linear layer.
"""

import importlib.util
import itertools
import sys
import types

import harness
import numpy as np

MEMBERS, ALPHA, CLASSES, PREDICTED_BATCHES = 4, 2, 10, 4
CASES = {  # a batch's shape, the padding, and the layers: (filters, window), "pool" or units
    "tutorial": ((256, 32, 32, 3), "valid", [(6, 5), "pool", (16, 5), "pool", 120, 84]),
    "vgg": (
        (64, 32, 32, 3),
        "same",
        [*(layer for width in (32, 64, 128) for layer in ((width, 3), (width, 3), "pool")), 128],
    ),
    "mlp": ((256, 784), None, [512, 512]),
}


def data(case):
    """A batch with its labels, and the inputs to predict."""
    rng, (rows, *shape) = np.random.default_rng(0), CASES[case][0]
    rows = harness.size(rows, 2)
    many = rng.random((PREDICTED_BATCHES * rows, *shape), "float32")
    return many[:rows], rng.integers(CLASSES, size=rows), many


def median_seconds(function, seconds=0.25):
    """The median warm time, from as many calls as fit into `seconds`, and at least three."""
    function()
    return harness.warm_seconds(function, max(3, int(seconds / harness.seconds(function))))


def plain_network(case):
    import keras

    shape, padding, sizes = CASES[case]
    model = keras.Sequential([keras.Input(shape[1:])])
    for before, size in itertools.pairwise([None, *sizes]):
        if size == "pool":
            model.add(keras.layers.MaxPooling2D())
        elif isinstance(size, tuple):
            model.add(keras.layers.Conv2D(*size, padding=padding, activation="relu"))
        else:
            if before == "pool":
                model.add(keras.layers.Flatten())
            model.add(keras.layers.Dense(size, "relu"))
    model.add(keras.layers.Dense(CLASSES))
    return model


def time_ours(case):
    """The seconds of a training step and of predicting, for four plain networks and packed."""
    import keras

    import uncertainty_suite as us

    x, y, many = data(case)
    plain = [plain_network(case) for _ in range(MEMBERS)]
    packed = us.models.pack(plain[0], MEMBERS, ALPHA)
    for model in (*plain, packed):
        loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
        model.compile(keras.optimizers.SGD(0.001, momentum=0.9), loss)

    def predict(models):
        batches = np.split(many, len(many) // len(x))
        return [model.predict_on_batch(batch) for model in models for batch in batches]

    times = {}
    for name, models in {"four": plain, "packed": [packed]}.items():
        times[name] = [
            median_seconds(lambda models=models: [model.train_on_batch(x, y) for model in models]),
            median_seconds(lambda models=models: predict(models)),
        ]
    return times | {"parameters": packed.count_params()}


def peer_network(case, implementation):
    from torch import nn

    # The package's own __init__ imports Lightning, which its layers do not need.
    package = types.ModuleType("torch_uncertainty")
    if package.__name__ not in sys.modules:
        package.__path__ = importlib.util.find_spec(package.__name__).submodule_search_locations
        sys.modules[package.__name__] = package
    from torch_uncertainty.layers.packed import PackedConv2d, PackedLinear

    (_, *space, width), padding, sizes = CASES[case]
    layers = []
    for size in [*sizes, CLASSES]:
        options = {"alpha": ALPHA, "num_estimators": MEMBERS, "first": not layers}
        if size == "pool":
            layers.append(nn.MaxPool2d(2))
            space = [side // 2 for side in space]
        elif isinstance(size, tuple):
            margin = size[1] // 2 if padding == "same" else 0
            layers += [PackedConv2d(width, *size, padding=margin, **options), nn.ReLU(True)]
            width, space = size[0], [side + 2 * margin - size[1] + 1 for side in space]
        else:
            options |= {"last": size == CLASSES, "implementation": implementation}
            linear = PackedLinear(width * int(np.prod(space)), size, **options)
            layers += [nn.Flatten(), linear, nn.ReLU(True)]
            width, space = size, []
    return nn.Sequential(*layers[:-1])


def time_peer_setting(case, implementation, channels_last):
    import torch

    x, y, many = map(torch.from_numpy, data(case))
    model = peer_network(case, implementation)
    if x.ndim == 4:
        layout = torch.channels_last if channels_last else torch.contiguous_format
        x, many = (each.permute(0, 3, 1, 2).contiguous(memory_format=layout) for each in (x, many))
        model = model.to(memory_format=layout)
    optimizer = torch.optim.SGD(model.parameters(), 0.001, momentum=0.9)

    def step():
        optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy(model(x), y.repeat(MEMBERS))
        loss.backward()
        optimizer.step()
        return loss.item()

    @torch.inference_mode()
    def predict():
        logits = (model(batch).reshape(MEMBERS, len(batch), -1) for batch in many.split(len(x)))
        return [each.softmax(-1).mean(0).numpy() for each in logits]

    return median_seconds(step), median_seconds(predict), sum(p.numel() for p in model.parameters())


def time_peer(case):
    layouts = [False, True] if len(CASES[case][0]) == 4 else [False]
    settings = itertools.product(["einsum", "full"], layouts)
    return np.min([time_peer_setting(case, *setting) for setting in settings], axis=0).tolist()


def time_peer_on_all():
    return {case: time_peer(case) for case in CASES}


def peers():
    """A training step and a prediction, for each network."""
    theirs, speeds = harness.call(time_peer_on_all, peer="torch"), []
    for case, (*peer, parameters) in theirs.items():
        ours = time_ours(case)
        assert parameters == ours["parameters"], "the peer's network must be the same as ours"
        others = {"torch-uncertainty": (peer, 1), "Four plain networks": (ours["four"], 2)}
        for index, task in enumerate(["training step", "predicting"]):
            for name, (times, target) in others.items():
                figures = times[index], ours["packed"][index], target
                speeds.append(harness.Speed("Packed-Ensemble", f"{case}, {task}", name, *figures))
    harness.print_speeds(speeds)


if __name__ == "__main__":
    harness.main(peers)
