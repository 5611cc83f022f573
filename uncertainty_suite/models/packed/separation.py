"""Check that a packed network which was built by hand keeps its members apart."""

from dataclasses import dataclass
from typing import Any

from keras import tree

from uncertainty_suite.layers import packed
from uncertainty_suite.layers.packed.base import PackedLayer
from uncertainty_suite.models.packed import kinds
from uncertainty_suite.models.packed.graph import Graph, Step, Value


@dataclass(frozen=True)
class _Place:
    """Where a tensor has its members: on an `axis`, only one `member`, or neither if shared."""

    axis: int | None = None
    member: int | None = None


_SHARED, _ROWS = _Place(), _Place(axis=0)
_ALONE = "Apply it to each member alone, between us.layers.SplitMembers and JoinMembers."


def count_members(graph: Graph) -> int:
    """Return the network's `num_estimators`, after refusing any layer that could mix members."""
    layers = [step.operation for step in graph.steps if isinstance(step.operation, PackedLayer)]
    counts = {layer.num_estimators: layer.name for layer in layers}
    if len(counts) != 1:
        found = ", ".join(f"{count} in {name!r}" for count, name in counts.items())
        raise ValueError(
            f"Expected packed layers with one value of num_estimators, got {found or 'none'}. "
            "To pack an ordinary model, use us.models.pack(model)."
        )
    places = dict.fromkeys(tree.flatten(graph.inputs), _SHARED)
    for step in graph.steps:
        given = [places[value] for value in step.inputs]
        if isinstance(step.operation, PackedLayer):
            results = _after_packed(step, given)
        else:
            results = [_after_plain(step, given, value) for value in step.outputs]
        in_channels = any(place.axis for place in results)  # axis 0 is that of the rows
        if in_channels and kinds.ties_channels(step.operation, step.operation in layers):
            raise _mixes(step, f"Its regularizer or constraint would see them all. {_ALONE}")
        places.update(zip(step.outputs, results, strict=True))
    for index, value in enumerate(tree.flatten(graph.outputs)):
        if places[value] != _ROWS:
            raise ValueError(
                f"Expected the members on the batch axis of output {index}, of shape "
                f"{value.shape}. Give the packed layer that ends it last=True."
            )
    return next(iter(counts))


def _after_packed(step: Step, given: list[_Place]) -> list[_Place]:
    layer = step.operation
    members = [_Place(member=member) for member in range(layer.num_estimators)]
    axis = step.inputs[0].axis(layer.axis)
    if isinstance(layer, packed.JoinMembers):
        if any(place not in (own, _SHARED) for place, own in zip(given, members, strict=True)):
            raise _mixes(step, "Give it each member's own tensor, in the order of SplitMembers.")
        return [_Place(axis if layer.axis else 0)]
    if getattr(layer, "first", False):
        if given != [_SHARED]:
            raise _mixes(step, "It follows a packed layer, so it must not have first=True.")
    elif _SHARED in given:
        raise ValueError(
            f"Layer {step.label} would give each member only a part of an input that is not "
            "packed. Use first=True in a packed dense layer or convolution that reads it, or "
            "repeat it with JoinMembers(num_estimators)([x] * num_estimators)."
        )
    elif set(given) != {_Place(axis)}:
        raise _mixes(step, f"It expects them on axis {axis}: check data_format, axis and last.")
    if isinstance(layer, packed.SplitMembers):
        return members
    flat = isinstance(layer, packed.PackedFlatten)
    return [_ROWS if getattr(layer, "last", False) else _Place(-1 if flat else axis)]


def _after_plain(step: Step, given: list[_Place], output: Value) -> _Place:
    places = set(given) - {_SHARED}
    if not places:
        return _SHARED
    place, *others = places
    if others:
        raise _mixes(step, "Its inputs do not have the members in the same place.")
    if place.axis is None:
        return place
    if place == _ROWS:
        if kinds.learns(step.operation) or _SHARED in given:
            raise _mixes(step, "Move it before the layer that has last=True.")
        return place
    if not kinds.keeps_channels_apart(step, place.axis):
        raise _mixes(step, _remedy(step.operation))
    return _Place(output.axis(place.axis))


def _remedy(operation: Any) -> str:
    if (name := f"Packed{kinds.kind(operation)}") in packed.__all__:
        return f"Use us.layers.{name}."
    return _ALONE


def _mixes(step: Step, remedy: str) -> ValueError:
    return ValueError(f"Layer {step.label} could mix the members. {remedy}")
