"""Find a model's logits, penultimate features and linear head.

Names and classes mislead: a softmax may be an activation, a layer, an operation or a line of
`call`. So a few rows are run, and each finding is checked against the numbers.
"""

import math
from dataclasses import dataclass, field
from typing import Any

import keras
import numpy as np
from scipy.special import expit, log_softmax, logsumexp

from uncertainty_suite import engine
from uncertainty_suite.core import trees
from uncertainty_suite.core.trees import Tree
from uncertainty_suite.engine.inputs import pad_rows, without_nan
from uncertainty_suite.engine.outputs import loss_name
from uncertainty_suite.features.pooling import pooled
from uncertainty_suite.features.taps import OUTPUT, Point, Tapped, layers_of
from uncertainty_suite.quantifiers import Head

_ROWS = 3
_RECTIFIERS = (keras.layers.ReLU, keras.layers.LeakyReLU, keras.layers.PReLU, keras.layers.ELU)
_REGRESSION = ("mse", "mae", "mape", "msle", "mean", "huber", "log_cosh", "logcosh")


@dataclass
class ModelLayout:
    """What is where in a model.

    Attributes:
        shapes: The shape of one row at each point that the model passes, in order.
        link: What the outputs are: "softmax", "sigmoid", "log_softmax" or "logits". None if the
            model is no classifier.
        units: The width of the output. One unit of a classifier stands for two classes.
        head: The layer for which logits = features · kernel + bias.
        lack: Why there are no logits.
    """

    shapes: dict[Point, tuple[int, ...]]
    channels_first: bool
    link: str | None = None
    units: int = 0
    logits: Point | None = None
    features: Point | None = None
    head: keras.Layer | None = None
    lack: str = ""
    hidden: list[str] = field(default_factory=list)


def study(model: keras.Model, example: Tree) -> ModelLayout:
    """Run rows like `example`, which has the model's structure and types, and see what is where."""
    layers = layers_of(model)
    points = [Point(path, side) for path in ("", *layers) for side in ("input", "linear", "output")]
    with keras.StatelessScope():
        outputs, seen = Tapped(model, points)(trees.map_leaves(_probe, example))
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
    if len(keras.tree.flatten(outputs)) > 1:
        layout.lack = (
            "The model has several outputs. Watch one of them, as in "
            "keras.Model(model.inputs, model.outputs[0]), or name a layer."
        )
    else:
        probe = _Probe(seen, any("16" in layer.compute_dtype for layer in layers.values()))
        _find_logits(layout, probe, model, trees.leaves(engine.heads(model, example))[0])
        layout.features = OUTPUT
        if weighted:
            _find_head(layout, probe, weighted[-1], layers[weighted[-1]])
    layout.hidden = _hidden(layout, layers, weighted)
    return layout


def kernel_and_bias(head: keras.Layer) -> tuple[np.ndarray, np.ndarray]:
    """A layer's weights as a matrix `(features, units)` and a vector."""
    kernel = keras.ops.convert_to_numpy(head.kernel).astype("float32")
    bias = getattr(head, "bias", None)
    bias = np.zeros(kernel.shape[-1]) if bias is None else keras.ops.convert_to_numpy(bias)
    return kernel.reshape(-1, kernel.shape[-1]), bias.astype("float32").ravel()


def _probe(example: np.ndarray) -> Any:
    """The example's row, and two random ones in case it is blank or not finite."""
    rows = pad_rows(example[:1], _ROWS).copy()
    if rows.dtype.kind == "f":
        rows[1:] = np.random.default_rng(0).random(rows[1:].shape)
        rows = without_nan(rows)
    return keras.ops.convert_to_tensor(rows)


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


def _find_logits(layout: ModelLayout, probe: _Probe, model: keras.Model, declared: Head) -> None:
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
    loss = loss_name(getattr(model, "loss", None))
    if (
        units > 1
        and outputs.min(initial=0) >= 0
        and np.allclose(outputs.sum(axis=1), 1, probe.tolerance)
    ):
        layout.link = "softmax"
    elif units > 1 and np.allclose(logsumexp(outputs, axis=1), 0, atol=probe.tolerance / 10):
        layout.link = "log_softmax"
    elif declared is Head.SIGMOID:
        layout.link = "sigmoid"
    elif declared is Head.SIGMOID_LOGITS or (units > 1 and not loss.startswith(_REGRESSION)):
        layout.link, layout.logits = "logits", OUTPUT
    else:
        layout.lack = (
            "The model looks like a regressor: it has a regression loss, or one unit and no "
            "sigmoid. If it is a classifier, compile it with its loss and from_logits=True."
        )


def _find_head(layout: ModelLayout, probe: _Probe, path: str, layer: keras.Layer) -> None:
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
