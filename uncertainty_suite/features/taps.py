"""Find a layer, and read or replace what flows through it in a view of the model."""

import threading
from collections.abc import Callable, Iterable
from typing import Any, Literal, NamedTuple

import keras

from uncertainty_suite import engine
from uncertainty_suite.core.registry import lookup
from uncertainty_suite.core.trees import Tree
from uncertainty_suite.features.signals import LayerName

_LOOPS = (keras.layers.RNN, keras.layers.TimeDistributed)


class Point(NamedTuple):
    """A place in a model. The path "" is the model itself; "linear" is before the activation."""

    path: str
    side: Literal["input", "linear", "output"] = "output"


OUTPUT = Point("")


def layers_of(model: keras.Layer) -> dict[str, keras.Layer]:
    """The layers by path, but for those inside a loop over time steps."""
    found: dict[str, keras.Layer] = {}
    for path, layer in engine.walk(model):
        parent = path.rpartition("/")[0]
        if not parent or (parent in found and not isinstance(found[parent], _LOOPS)):
            found[path] = layer
    return found


def find(model: keras.Model, wanted: LayerName) -> Point:
    """The output of the layer with this path, name or position; or, for "output", of the model."""
    layers = layers_of(model)
    text = str(wanted).strip().removesuffix("[:Tensor]")  # as MindArmour writes it
    matches = [path for path in layers if f"/{path}".endswith(f"/{text}")]
    if isinstance(wanted, str) and (text in layers or len(matches) == 1):
        return Point(text if text in layers else matches[0])
    if text.removeprefix("-").isdecimal():
        return _at_position(model, int(text), layers)
    if matches:
        raise ValueError(f"Several layers are named {text!r}. Give a path: {', '.join(matches)}.")
    if text == "output":
        return OUTPUT
    return lookup(text, {path: Point(path) for path in layers}, "layer")


def _at_position(model: keras.Model, position: int, layers: dict[str, keras.Layer]) -> Point:
    listed = model.layers
    if not -len(listed) <= position < len(listed):
        choices = ", ".join(f"{place} ({layer.name})" for place, layer in enumerate(listed))
        raise ValueError(f"The model has no layer at position {position}. Choose from: {choices}.")
    paths = [path for path, layer in layers.items() if layer is listed[position]]
    return Point(paths[0]) if paths else Point("", "input")


class Tapped:
    """A view of a model that also returns the tensors at some points.

    A layer that is called several times gives those of its last call, and one with several
    tensors its first.
    """

    def __init__(self, model: keras.Layer, points: Iterable[Point]) -> None:
        self._points = set(points)
        self._running = threading.local()
        paths = {id(layer): path for path, layer in layers_of(model).items()}

        def customise(layer: keras.Layer, copy: keras.Layer) -> None:
            if id(layer) in paths:
                self._hook(paths[id(layer)], copy)

        self._view = engine.view(model, customise)

    def __call__(
        self, inputs: Tree, replace: dict[Point, Callable[[Any], Any]] | None = None
    ) -> tuple[Tree, dict[Point, Any]]:
        """The outputs, and the tensors in the order of their making. `replace` edits them."""
        seen: dict[Point, Any] = {}
        self._running.state = seen, replace or {}
        try:
            inputs = self._note(Point("", "input"), inputs)
            return self._note(OUTPUT, self._view(inputs)), seen
        finally:
            del self._running.state

    def _hook(self, path: str, copy: keras.Layer) -> None:
        method = "quantized_call" if getattr(copy, "quantization_mode", None) else "call"
        call, activation = getattr(copy, method), vars(copy).get("activation")

        def tapped_call(*args: Any, **kwargs: Any) -> Tree:
            self._note(Point(path, "input"), (args, kwargs))
            return self._note(Point(path), call(*args, **kwargs))

        def tapped_activation(tensor: Any, *args: Any, **kwargs: Any) -> Any:
            return activation(self._note(Point(path, "linear"), tensor), *args, **kwargs)

        if {Point(path), Point(path, "input")} & self._points:
            engine.override(copy, **{method: tapped_call})
        if Point(path, "linear") in self._points and callable(activation):
            engine.override(copy, activation=tapped_activation)

    def _note(self, point: Point, tensors: Tree) -> Tree:
        seen, replace = self._running.state
        leaves = keras.tree.flatten(tensors)
        if point not in self._points or not leaves or not keras.ops.is_tensor(leaves[0]):
            return tensors
        seen.pop(point, None)
        seen[point] = leaves[0]
        if point not in replace:
            return tensors
        return keras.tree.pack_sequence_as(tensors, [replace[point](leaves[0]), *leaves[1:]])
