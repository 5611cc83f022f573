"""Find a model's logits, penultimate features and linear head.

Names and classes mislead: a softmax may be an activation, a layer, an operation or a line of
`call`. So a few rows are run, and each finding is checked against the numbers.
"""

import math
from dataclasses import dataclass, field, replace
from typing import Any

import keras
import numpy as np
from scipy.special import expit, log_softmax, logsumexp

from uncertainty_suite.core import trees
from uncertainty_suite.engine import backend, internals, routes
from uncertainty_suite.engine.network import Network
from uncertainty_suite.engine.pooling import pooled
from uncertainty_suite.engine.randomness import Watcher
from uncertainty_suite.engine.taps import OUTPUT, Point, Tapped, layers_of
from uncertainty_suite.engine.views import view
from uncertainty_suite.quantifiers import Head

_ROWS = 3
_RECTIFIERS = (keras.layers.ReLU, keras.layers.LeakyReLU, keras.layers.PReLU, keras.layers.ELU)
_LACKS = {
    Head.VALUES: (
        "The model is a regressor, by its loss, its targets or from_logits=False. If it is a "
        "classifier, pass from_logits=True."
    ),
    Head.LINEAR: (
        "The model's outputs could be logits or a regressor's values: it ends in neither a softmax "
        "nor a sigmoid, and has no loss that tells. Pass from_logits=True if they are logits, or "
        "give fit the labels."
    ),
}


@dataclass
class ModelLayout:
    """Where a model's logits, features and hidden layers are.

    Attributes:
        shapes: The shape of one row at each point that the model passes, in order.
        link: What the outputs are: "softmax", "sigmoid", "log_softmax" or "logits". None if the
            model is no classifier.
        units: The width of the output. One unit of a classifier stands for two classes.
        head: The layer for which logits = features · kernel + bias.
        logits, features: Where those are read, if the model has them.
        lack: Why there are no logits, as a message for the user.
        is_open: Whether the numbers do not show what the model's one output means. The loss or the
            user must then say so, through a `Head`.
        hidden: The paths of the hidden layers that monitors watch by default.
    """

    shapes: dict[Point, tuple[int, ...]]
    channels_first: bool
    link: str | None = None
    units: int = 0
    logits: Point | None = None
    features: Point | None = None
    head: keras.Layer | None = None
    lack: str = ""
    is_open: bool = False
    hidden: list[str] = field(default_factory=list)


def study(network: Network) -> dict[Head, ModelLayout]:
    """Find the model's layout, by running a few rows like the network's example.

    Numbers cannot tell logits from a regressor's values. So there is a layout for each `Head` that
    may be decided on: `LOGITS`, `SIGMOID`, `VALUES`, and `LINEAR` for none.
    """
    layers, finishes = layers_of(network.model), network.route.finish is not None
    points = [Point(path, side) for path in ("", *layers) for side in ("input", "linear", "output")]
    raw = trees.map_leaves(lambda x: trees.pad_rows(x[:_ROWS], _ROWS), network.example)
    rows = network.prepare(raw) if finishes else trees.map_leaves(_probe, network.prepare(raw))
    with Watcher():
        outputs, seen, _ = Tapped(network, points)(backend.to_tensors(rows))
    if finishes:
        outputs = network.finish(raw, trees.map_leaves(trees.to_numpy, outputs))
        seen[OUTPUT] = keras.ops.convert_to_tensor(trees.leaves(outputs)[0])
    # Some models fold time steps or ensemble members into the batch axis for a while.
    seen = {point: tensor for point, tensor in seen.items() if tuple(tensor.shape[:1]) == (_ROWS,)}
    if OUTPUT not in seen:
        raise ValueError(
            "Expected a model whose output has one row for each input, but it has not."
        )
    weighted = [p.path for p in seen if p.side == "input" and hasattr(layers.get(p.path), "kernel")]
    layout = ModelLayout(
        {point: tuple(tensor.shape[1:]) for point, tensor in seen.items()},
        any(getattr(layers[path], "data_format", "") == "channels_first" for path in weighted),
    )
    probe = _Probe(seen, routes.tolerance_of(network.model) > 0.01)
    several = len(keras.tree.flatten(outputs)) > 1
    if several:
        layout.lack = (
            "The model has several outputs. Watch one of them, as in "
            "keras.Model(model.inputs, model.outputs[0]), or name a layer."
        )
    else:
        _find_logits(layout, probe)
    if finishes and layout.logits is None:  # no pass yields what `predict` makes of the outputs
        layout.link, layout.is_open = None, False
        layout.lack = "The model's own predict changes its outputs. Move that work into call."

    def given(head: Head) -> ModelLayout:
        found = replace(layout)
        if found.is_open and head is Head.SIGMOID:
            found.link = "sigmoid"
        elif found.is_open and head is not Head.VALUES and (head.are_logits or found.units > 1):
            found.link, found.logits = "logits", OUTPUT
        if not several:
            found.features = OUTPUT
            if weighted:
                _find_head(found, probe, weighted[-1], layers[weighted[-1]])
        if found.is_open and head in _LACKS:
            found.link, found.logits, found.head, found.lack = None, None, None, _LACKS[head]
        found.hidden = _hidden(found, layers, weighted)
        return found

    heads = (Head.LOGITS, Head.SIGMOID, Head.VALUES, Head.LINEAR)
    return (
        {head: given(head) for head in heads}
        if layout.is_open
        else dict.fromkeys(heads, given(Head.LINEAR))
    )


def kernel_and_bias(head: keras.Layer) -> tuple[np.ndarray, np.ndarray]:
    """A layer's weights as a matrix `(features, units)` and a vector."""
    kernel, bias = map(trees.to_numpy, head_tensors(head))
    return kernel.copy(), bias.copy()


def head_tensors(head: keras.Layer) -> tuple[Any, Any]:
    """`kernel_and_bias` as tensors, which inside a program follow the weights."""
    ops, bias = keras.ops, getattr(head, "bias", None)
    if head.quantization_mode and isinstance(head, keras.layers.Dense):
        linear, width = view(head), head.get_build_config()["input_shape"][-1]
        vars(linear).update(activation=None, bias=None, use_bias=False, _input_spec=None)
        with internals.other_values({}):  # it stores whole numbers and scales, in a form of its own
            kernel = linear(ops.eye(width))
    else:
        kernel = ops.convert_to_tensor(head.kernel)
    units = kernel.shape[-1]
    bias = ops.zeros(units) if bias is None else ops.reshape(bias, (-1,))
    return ops.cast(ops.reshape(kernel, (-1, units)), "float32"), ops.cast(bias, "float32")


def _probe(example: np.ndarray) -> np.ndarray:
    """The example's first row, and random ones in case it is blank."""
    rows = example.copy()
    if rows.dtype.kind == "f":
        rows[1:] = np.random.default_rng(0).random(rows[1:].shape)
    return rows


class _Probe:
    """The values of one run, on the rows whose outputs are finite."""

    def __init__(self, seen: dict[Point, Any], half_precision: bool) -> None:
        self.seen = seen
        self.tolerance, self.floor = (0.1, 1e-3) if half_precision else (5e-3, 1e-30)
        self._rows: Any = slice(None)
        self._rows = trees.finite_rows(self.values(OUTPUT))

    def values(self, point: Point, pool: str = "flat", channels_first: bool = False) -> np.ndarray:
        tensor = pooled(self.seen[point], pool, channels_first)
        return keras.ops.convert_to_numpy(tensor).astype(float)[self._rows]

    def close(self, found: np.ndarray, wanted: np.ndarray) -> bool:
        slack = self.tolerance * np.abs(wanted).max(axis=1, keepdims=True)
        return found.shape == wanted.shape and bool(np.all(np.abs(found - wanted) <= slack))

    def link(self, before: np.ndarray, after: np.ndarray) -> str | None:
        """The function that turns `before` into `after`."""
        if self.close(before, after):
            return None
        logs = log_softmax(before, axis=1)
        for name, probs in (("softmax", np.exp(logs)), ("sigmoid", expit(before))):
            if np.allclose(probs, after, rtol=self.tolerance, atol=self.floor):
                return name
        return "log_softmax" if self.close(logs, after) else None


def _find_logits(layout: ModelLayout, probe: _Probe) -> None:
    """Fill in the last point whose softmax, sigmoid or log-softmax is the model's output."""
    shape = layout.shapes[OUTPUT]
    if math.prod(shape) != max(shape, default=1):
        layout.lack = (
            f"The model gives an output of shape {shape} for each input, not class scores."
        )
        return
    outputs = probe.values(OUTPUT)
    units = layout.units = outputs.shape[1]
    for point in reversed(layout.shapes):
        candidate = math.prod(layout.shapes[point]) == units and point.path
        if candidate and (link := probe.link(probe.values(point), outputs)):
            layout.link, layout.logits = link, point
            return
    layout.lack = (
        "The model's probabilities are not the softmax of any layer's values, so it has no logits "
        "to read. Apply the softmax directly to a layer's output."
    )
    if (
        units > 1
        and outputs.min(initial=0) >= 0
        and np.allclose(outputs.sum(axis=1), 1, probe.tolerance)
    ):
        layout.link = "softmax"
    elif units > 1 and np.allclose(logsumexp(outputs, axis=1), 0, atol=probe.tolerance / 10):
        layout.link = "log_softmax"
    else:
        layout.is_open = True


def _find_head(layout: ModelLayout, probe: _Probe, path: str, layer: keras.Layer) -> None:
    """Fill in the features, and `layer` as the head if the logits are linear in its inputs."""
    point = Point(path, "input")
    if layout.logits is not None:
        kernel, bias = kernel_and_bias(layer)
        features = probe.values(point, "mean", layout.channels_first)
        fits = features.shape[1] == len(kernel) and len(bias) == kernel.shape[1]
        if fits and probe.close(features @ kernel + bias, probe.values(layout.logits)):
            layout.head = layer
    # A backbone without its top ends in convolutions and pooling: its outputs are the features.
    is_backbone = hasattr(layer, "kernel_size") and layout.link == "logits" and layout.head is None
    layout.features = OUTPUT if is_backbone else point


def _hidden(layout: ModelLayout, layers: dict[str, keras.Layer], weighted: list[str]) -> list[str]:
    """The non-linear layers before the last weighted one; if none is, those with weights."""
    order = list(layout.shapes)
    if weighted and layout.features != OUTPUT:
        order = order[: order.index(Point(weighted[-1], "input"))]
    paths = [point.path for point in order if point.side == "output" and point.path]

    def is_nonlinear(layer: keras.Layer) -> bool:
        activation = getattr(layer, "activation", None)
        return isinstance(layer, _RECTIFIERS) or activation not in (None, keras.activations.linear)

    return [path for path in paths if is_nonlinear(layers[path])] or [
        path for path in paths if layers[path].weights
    ]
