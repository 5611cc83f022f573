"""Decide how each step of a plain model is packed, and how wide its members are.

A layer's members are narrower than the plain layer unless something needs the plain width: an
output, a sum with the model's input, a reshape. Such a need goes back to the layers that set the
width, and the plan is made again until no new need arises.
"""

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace
from enum import Enum, auto
from fractions import Fraction
from typing import Any

import keras
from keras import tree

from uncertainty_suite.layers.packed.products import is_opaque_layer, widened
from uncertainty_suite.models.packed.graph import (
    Graph,
    Step,
    Value,
    format_axis,
    has_sized_constants,
    is_layer,
    keeps_channels_apart,
    kind_of,
    learns,
    sized_layer,
    ties_channels,
)

PRODUCTS = ("Dense", "Conv1D", "Conv2D", "Conv3D")
ATTENTION = ("MultiHeadAttention", "GroupedQueryAttention")
_ANY_WIDTH = (
    *("Activation", "Softmax", "Attention", "AdditiveAttention"),
    *("LayerNormalization", "RMSNormalization", "UnitNormalization"),
)


class Way(Enum):
    """How a step runs in the ensemble."""

    ONCE = auto()  # nothing has been learned yet, so the members share it
    PACKED = auto()  # as its packed counterpart
    TOGETHER = auto()  # unchanged, on all the members' channels
    APART = auto()  # one copy for each member
    ON_ROWS = auto()  # unchanged, with the members on the batch axis


@dataclass(frozen=True)
class Width:
    """A member has `ratio` times the plain tensor's size on `axis`, as set by `layers`."""

    ratio: Fraction = Fraction(1)
    axis: int = -1
    layers: frozenset[Any] = frozenset()


class Plan:
    """How each step of a graph is packed. The arguments are those of `pack`.

    Attributes:
        ways: How each step runs.
        widths: How wide a member's part of each value is. A value that members share has none.
        axes: For a step that runs on all members at once, the axis on which it expects them.
        kept: The layers whose members must keep the plain width.
        own: The layers that, in some call, read a tensor that differs between members.
        final: The values that only activations separate from the outputs.
    """

    def __init__(
        self, graph: Graph, members: int, alpha: float, gamma: int, separately: Iterable[Any]
    ) -> None:
        self.graph, self.members, self.alpha, self.gamma = graph, members, alpha, gamma
        self.separately = tuple(separately)
        self.kept: set[Any] = set()
        self.own: set[Any] = set()
        self.final = _final_values(graph)
        needs = None
        while needs != (needs := (len(self.kept), len(self.own))):
            self._draft()

    def member_size(self, layer: Any, size: int) -> int:
        """A member's share of a layer's size, rounded up to whole groups."""
        if layer in self.kept or size == 1:
            return size
        unit = getattr(layer, "groups", 1) * (self.gamma if kind_of(layer) in PRODUCTS else 1)
        return unit * max(1, math.ceil(widened(size, self.alpha) / (self.members * unit)))

    def channels(self, value: Value, axis: int) -> Any:
        """The size of a member's tensor on an axis."""
        size, width = value.shape[axis], self._width(value)
        return size and int(size * width.ratio if width.axis == value.axis(axis) else size)

    def _draft(self) -> None:
        """Plan all steps once. It may add to `kept` and `own`, and must then be done again."""
        self.ways: dict[Step, Way] = {}
        self.widths: dict[Value, Width] = {}
        self.axes: dict[Step, int] = {}
        calls = defaultdict(list)
        for step in self.graph.steps:
            operation = step.operation
            if any(value in self.widths for value in step.inputs):
                self.own.add(operation)
            elif not learns(operation):
                self.ways[step] = Way.ONCE
                continue
            self._refuse_if_unknown(step)
            way, width = self._choose(step)
            tied = way is not Way.ON_ROWS and ties_channels(operation, way is Way.PACKED)
            self.ways[step] = Way.APART if tied else way
            self.widths.update(dict.fromkeys(step.outputs, width))
            if kind_of(operation) in (*ATTENTION, *_ANY_WIDTH):
                # Their further outputs are attention scores.
                self.widths.update(dict.fromkeys(step.outputs[1:], Width()))
            if learns(operation):
                calls[operation].append(step.inputs)
        for inputs in calls.values():  # a layer that is called twice has one set of weights
            for alike in zip(*inputs, strict=False):
                self._match(map(self._width, alike))
        self.kept |= _layers(map(self._width, tree.flatten(self.graph.outputs)))

    def _choose(self, step: Step) -> tuple[Way, Width]:
        operation, name, x = step.operation, kind_of(step.operation), step.inputs[0]
        widths = [self._width(value) for value in step.inputs if value not in step.masks]
        self._keep(map(self._width, step.masks))
        if x in self.final:
            return Way.ON_ROWS, widths[0]
        if has_sized_constants(step):
            self.kept.add(operation)
            self._keep(widths)
            if not sized_layer(operation):
                return Way.APART, Width()
        if sized := sized_layer(operation):
            return self._resize(step, *sized)
        if name in ATTENTION:
            self._keep(width for width in widths if width.axis != -1)
            fixed = operation.get_config().get("output_shape")
            return Way.APART, Width() if fixed else self._width(step.kwargs.get("query", x))
        if (choice := self._follow(step, widths)) is not None:
            return choice
        self._keep(widths)
        return Way.APART, Width()

    def _resize(self, step: Step, layer: Any, key: str) -> tuple[Way, Width]:
        """Plan a layer that sets its own width, through the option `key`."""
        x, *states = (value for value in step.inputs if value not in step.masks)
        axis, size = format_axis(layer), getattr(layer, key)
        self.axes[step] = axis
        if axis == 1 and isinstance(layer, keras.layers.RNN):  # its channels are on two axes
            self.kept.add(layer)
            self._keep([self._width(x)])
        if self._width(x).axis != x.axis(axis) or key == "output_dim":
            self._keep([self._width(x)])
        if getattr(layer, "groups", 1) > 1:
            self.own.add(layer)
            if self.channels(x, axis) % layer.groups:
                self._keep([self._width(x)])
        if step.operation in self.kept:
            self.kept.add(layer)
        width = Width(Fraction(self.member_size(layer, size), size), axis, frozenset([layer]))
        self._match([width, *map(self._width, states)])
        packs = kind_of(step.operation) in PRODUCTS and not is_opaque_layer(layer.activation)
        return Way.PACKED if packs else Way.APART, width

    def _follow(self, step: Step, widths: list[Width]) -> tuple[Way, Width] | None:
        """Plan a step whose width follows that of its inputs. None if it needs plain widths."""
        operation, name, x = step.operation, kind_of(step.operation), step.inputs[0]
        axis = next((self.widths[value].axis for value in step.inputs if value in self.widths), -1)
        if hasattr(operation, "data_format") or name == "BatchNormalization":
            axis = x.axis(getattr(operation, "axis", format_axis(operation)))
        self.axes[step] = axis
        self._keep(width for width in widths if width.axis != axis)
        if keeps_channels_apart(step, axis):
            wide = [value for value in step.inputs if _has_all_channels(value, step, axis)]
            self._keep(self._width(value) for value in step.inputs if value not in wide)
            width = self._match(map(self._width, wide))
            one_draw = name == "Dropout" and (operation.noise_shape or [None] * 2)[axis] == 1
            way = Way.TOGETHER if len(wide) == len(step.inputs) and not one_draw else Way.APART
            return way, replace(width, axis=step.outputs[0].axis(axis))
        if name == "Flatten" and len(x.shape) > 2:
            return Way.PACKED, replace(widths[0], axis=-1)
        if name == "Concatenate" and len(x.shape) > 1 and step.outputs[0].shape[axis]:
            total = sum(self.channels(value, axis) for value in step.inputs)
            ratio = Fraction(total, step.outputs[0].shape[axis])
            return Way.PACKED, Width(ratio, axis, _layers(widths))
        if name == "LayerNormalization" and _normalises_only(operation, x, axis):
            return Way.PACKED, replace(widths[0], axis=axis)
        if name == "GroupNormalization" and x.axis(operation.axis) == axis:
            fits = self.channels(x, axis) % abs(operation.groups) == 0
            return (Way.APART, widths[0]) if fits else None
        if name in _ANY_WIDTH or (axis == -1 and _leaves_last_axis(step)):
            return Way.APART, self._match(widths)
        return None

    def _width(self, value: Value) -> Width:
        return self.widths.get(value, Width())

    def _keep(self, widths: Iterable[Width]) -> None:
        """Require these tensors to have the plain width, in the next draft."""
        self.kept |= _layers(width for width in widths if width.ratio != 1)

    def _match(self, given: Iterable[Width]) -> Width:
        """The common width of tensors that must be equally wide. If they differ, all are kept."""
        widths = list(given)
        if len({(width.ratio, width.axis) for width in widths}) > 1:
            self._keep(widths)
        return replace(widths[0], layers=_layers(widths)) if widths else Width()

    def _refuse_if_unknown(self, step: Step) -> None:
        operation = step.operation
        cannot = f"Cannot pack layer {step.label}"
        if kind_of(operation) == "Masking":
            raise ValueError(
                f"{cannot}: each member would mask other steps. Mask the model's input instead."
            )
        if is_layer(operation) and operation.weights and not operation.trainable:
            raise ValueError(
                f"{cannot}: it is frozen, but follows layers that will be initialised afresh. "
                "Set its `trainable` to True, or freeze all the layers before it too."
            )
        named = step.name in self.separately or type(operation) in self.separately
        if not kind_of(operation) and not named:
            raise ValueError(
                f"{cannot}: what it does with the channels is unknown, so it might mix the "
                f"members. Pass separately=[{step.name!r}] to give each member a copy of it, at "
                "the original width, or write it with Keras's own layers."
            )


def _layers(widths: Iterable[Width]) -> frozenset[Any]:
    return frozenset().union(*(width.layers for width in widths))


def _has_all_channels(value: Value, step: Step, axis: int) -> bool:
    """Whether an input is neither a mask nor broadcast to meet the others."""
    operands = [each for each in step.inputs if each not in step.masks]
    rank = max(len(each.shape) for each in operands)
    full = [each for each in operands if len(each.shape) == rank]
    return value in full and value.shape[axis] == max(each.shape[axis] or 0 for each in full)


def _normalises_only(layer: Any, x: Value, axis: int) -> bool:
    axes = [x.axis(each) for each in tree.flatten(layer.axis)]
    return axes == [axis] and not getattr(layer, "rms_scaling", False)


def _leaves_last_axis(step: Step) -> bool:
    """Whether a function such as `x[:, 0]` or a mean over time passes on any number of channels."""
    if is_layer(step.operation) or len(step.inputs) > 1 or len(step.outputs) > 1:
        return False
    (x,), (y,) = step.inputs, step.outputs
    if kind_of(step.operation) not in ("GetItem", "Mean", "Sum", "Max", "Min", "ExpandDims"):
        return False
    wider = keras.KerasTensor((*x.shape[:-1], 2 * (x.shape[-1] or 0) + 1), x.tensor.dtype)
    (result,) = step.call(step.operation.compute_output_spec, lambda _: wider)
    return result.shape == (*y.shape[:-1], wider.shape[-1]) and y.shape[-1:] == x.shape[-1:]


def _final_values(graph: Graph) -> set[Value]:
    """The values that only activations separate from the outputs."""
    final = set(tree.flatten(graph.outputs))
    needed_inside: set[Value] = set()
    for step in reversed(graph.steps):
        activation = kind_of(step.operation) in ("Activation", "Softmax", "Sigmoid")
        if activation and len(step.inputs) == 1 and step.outputs[0] in final - needed_inside:
            final.update(step.inputs)
        else:
            needed_inside.update(step.inputs)
    return final - needed_inside
