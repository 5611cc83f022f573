"""Find a layer, and read or replace what flows through it in a view of the model."""

import threading
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal, NamedTuple

import keras

from uncertainty_suite.core.registry import lookup
from uncertainty_suite.core.trees import Tree
from uncertainty_suite.engine import padding
from uncertainty_suite.engine.network import Network
from uncertainty_suite.engine.pooling import Pool, pooled
from uncertainty_suite.engine.views import override, walk, wrap_call

LayerName = str | int
"""A layer's name, its path such as "backbone/conv", or its position in `model.layers`."""


_LOOPS = (keras.layers.RNN, keras.layers.TimeDistributed)


class Point(NamedTuple):
    """A place in a model. The path "" is the model itself; "linear" is before the activation."""

    path: str
    side: Literal["input", "linear", "output"] = "output"


OUTPUT = Point("")


class Tap(NamedTuple):
    """A request for the values at some point, as one flat row for each input.

    Attributes:
        point: Where they are read. None stands for all the model's outputs, side by side.
        pool: How a map or a sequence becomes a flat row.
        skips_padding: Whether a pooling heeds inputs such as `padding_mask`, besides Keras's masks.
    """

    point: Point | None
    pool: Pool
    skips_padding: bool = True


def layers_of(model: keras.Layer) -> dict[str, keras.Layer]:
    """The layers by path, but for those inside a loop over time steps."""
    found: dict[str, keras.Layer] = {}
    for path, layer in walk(model):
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

    def __init__(self, network: Network, points: Iterable[Point]) -> None:
        self._points, self._route = set(points), network.route
        self._running = threading.local()
        paths = {id(layer): path for path, layer in layers_of(network.model).items()}

        def customise(layer: keras.Layer, copy: keras.Layer) -> None:
            if id(layer) in paths:
                self._hook(paths[id(layer)], copy)

        self._view = network.view(customise)

    def __call__(
        self, inputs: Tree, replace: dict[Point, Callable[[Any], Any]] | None = None
    ) -> tuple[Tree, dict[Point, Any], dict[str, Any]]:
        """Return the outputs, the tensor at each point in running order, and the padding masks.

        Args:
            replace: For some points, a function that changes the tensor there.
        """
        seen: dict[Point, Any] = {}
        self._running.state = seen, replace or {}
        try:
            entered = self._note(Point("", "input"), self._route.enter(inputs))
            outputs = self._note(OUTPUT, self._route.call(self._view, entered))
            return outputs, seen, padding.input_masks(self._route.model, entered)
        finally:
            del self._running.state

    def _hook(self, path: str, copy: keras.Layer) -> None:
        activation = vars(copy).get("activation")

        def tapped_call(call: Callable[..., Tree], /, *args: Any, **kwargs: Any) -> Tree:
            self._note(Point(path, "input"), (args, kwargs))
            return self._note(Point(path), call(*args, **kwargs))

        def tapped_activation(tensor: Any, *args: Any, **kwargs: Any) -> Any:
            return activation(self._note(Point(path, "linear"), tensor), *args, **kwargs)

        if {Point(path), Point(path, "input")} & self._points:
            wrap_call(copy, tapped_call)
        if Point(path, "linear") in self._points and callable(activation):
            override(copy, activation=tapped_activation)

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


Forward = Callable[..., list[Any]]
"""`forward(batch, replace=None)` gives the tensor of each tap. `replace` is that of `Tapped`."""


def forward_of(network: Network, taps: Sequence[Tap], channels_first: bool) -> Forward:
    """The function that reads these taps in one pass, for a program."""
    whole = whole_pass_of(network, taps, channels_first)
    return lambda batch, replace=None: whole(batch, replace)[2]


def whole_pass_of(
    network: Network, taps: Sequence[Tap], channels_first: bool
) -> Callable[..., tuple[Tree, list[Any], list[Any]]]:
    """As `forward_of`, but the function gives the outputs, their padding, and then the taps."""
    tapped = Tapped(network, [tap.point for tap in taps if tap.point])

    def forward(batch: Tree, replace: Any = None) -> tuple[Tree, list[Any], list[Any]]:
        outputs, seen, masks = tapped(batch, replace)

        def read(tap: Tap) -> Any:
            tensors = [seen[tap.point]] if tap.point else keras.tree.flatten(outputs)
            heeded, path = masks if tap.skips_padding else {}, (tap.point or OUTPUT).path
            rows = [
                pooled(x, tap.pool, channels_first, padding.mask_of(x, heeded, path))
                for x in tensors
            ]
            return rows[0] if len(rows) == 1 else keras.ops.concatenate(rows, axis=1)

        real = [padding.mask_of(output, masks) for output in keras.tree.flatten(outputs)]
        return outputs, real, [read(tap) for tap in taps]

    return forward
