"""Trace the members through a packed network, to check that no layer mixes them.

`Ownership` then says which members use each layer, so that penalties count once for each member.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np
from keras import tree

from uncertainty_suite.layers import packed
from uncertainty_suite.layers.packed.base import PackedLayer
from uncertainty_suite.models.packed.graph import (
    Graph,
    Step,
    Value,
    is_layer,
    keeps_channels_apart,
    kind_of,
    learns,
    ties_channels,
)


@dataclass(frozen=True)
class _Place:
    """Where a tensor has its members. With neither field, all members share the tensor.

    Attributes:
        axis: The axis on which they lie side by side.
        member: The one member whose own tensor it is.
    """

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
        if in_channels and ties_channels(step.operation, step.operation in layers):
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
        if learns(step.operation) or _SHARED in given:
            raise _mixes(step, "Move it before the layer that has last=True.")
        return place
    if not keeps_channels_apart(step, place.axis):
        raise _mixes(step, _remedy(step.operation))
    return _Place(output.axis(place.axis))


def _remedy(operation: Any) -> str:
    if (name := f"Packed{kind_of(operation)}") in packed.__all__:
        return f"Use us.layers.{name}."
    return _ALONE


def _mixes(step: Step, remedy: str) -> ValueError:
    return ValueError(f"Layer {step.label} could mix the members. {remedy}")


class Ownership:
    """Which members use each layer of a packed network.

    Attributes:
        packed: The layers that hold all members side by side.
        owners: For each other layer, the members that use it: one for a copy, all for a trunk.
        repeats: For each layer, how many members one penalty on its outputs stands for.
    """

    def __init__(self, graph: Graph, members: int) -> None:
        self.members = members
        self.packed: list[Any] = []
        self.owners: dict[Any, set[int]] = defaultdict(set)
        self.repeats: dict[Any, int] = {}
        readers = _readers(graph, members)
        in_channels: set[Value] = set()
        in_rows: set[Value] = set()
        for step in graph.steps:
            layer, joins = step.operation, isinstance(step.operation, packed.JoinMembers)
            if isinstance(layer, packed.SplitMembers):
                continue
            ends = layer.axis == 0 if joins else getattr(layer, "last", False)
            if ends or in_rows.intersection(step.inputs):
                in_rows.update(step.outputs)
                self.repeats[layer] = members  # Keras has divided it by the rows of them all
                self.packed.append(layer)
            elif isinstance(layer, PackedLayer) or in_channels.intersection(step.inputs):
                in_channels.update(step.outputs)
                self.packed.append(layer)
            else:
                users = set().union(*(readers[value] for value in step.outputs))
                self.owners[layer] |= users
                self.repeats[layer] = len(users)

    def require_distinct_members(self) -> None:
        """Refuse members that all start with the same weights.

        They would train alike, and their agreement would pass for certainty.
        """
        weights = (w for layer in filter(learns, self.packed) for w in layer.trainable_weights)
        if self.members == 1 or not all(self._repeats_itself(w.numpy()) for w in weights):
            return
        own: list[Counter[int]] = [Counter() for _ in range(self.members)]
        for layer in filter(learns, self.owners):
            for member in self.owners[layer]:
                own[member].update(hash(w.numpy().tobytes()) for w in layer.trainable_weights)
        if own == own[:1] * self.members:
            layers = filter(learns, [*self.packed, *self.owners])
            names = [layer.name for layer in layers][:3]
            raise ValueError(
                f"Expected members that start from different weights, but all {self.members} are "
                "the same, so they would always agree and look certain. Give them a layer of "
                "their own with a random initializer, such as 'glorot_uniform', in place of a "
                f"constant or a function with a fixed seed. The trainable layers include {names}."
            )

    def corrections(self, penalties: list[Any]) -> Iterator[tuple[float, Any]]:
        """Pairs of a factor and a penalty, whose products are added to the loss.

        Keras adds each penalty once. The ensemble's loss is the mean of the members' losses, in
        which a penalty counts (members that it applies to) / (all members) times.
        """
        counts: dict[int, int] = {}
        for layer in filter(is_layer, self.repeats):
            if self.repeats[layer] > 1:
                counts |= dict.fromkeys(map(id, _added_by(layer, penalties)), self.repeats[layer])
        for penalty in penalties:
            yield counts.get(id(penalty), 1) / self.members - 1, penalty
        for layer in filter(learns, self.owners):
            others = len(self.owners[layer]) - 1
            for weight in layer.trainable_weights:
                if others and weight.regularizer is not None:
                    yield others / self.members, weight.regularizer(weight.value)

    def _repeats_itself(self, weight: np.ndarray) -> bool:
        """Whether a weight has one block, over and over, along some axis."""
        axes = (axis for axis, size in enumerate(weight.shape) if size % self.members == 0)
        splits = (np.split(weight, self.members, axis) for axis in axes)
        return any(all(np.array_equal(first, b) for b in rest) for first, *rest in splits)


def _added_by(layer: keras.Layer, penalties: list[Any]) -> list[Any]:
    """Those of a model's penalties that a layer put on its activity, or added itself."""
    # On JAX, `layer.losses` reads the current scope. That of the forward pass has ended, so a new
    # one is filled with its penalties.
    with keras.StatelessScope([(w, w.value) for w in layer.trainable_weights]) as scope:
        for penalty in penalties:
            scope.add_loss(penalty)
        in_scope = layer.losses
    own = in_scope + layer.losses
    return [penalty for penalty in penalties if any(penalty is each for each in own)]


def _readers(graph: Graph, members: int) -> dict[Value, set[int]]:
    """For each value that is not packed, the members whose outputs depend on it."""
    readers: dict[Value, set[int]] = defaultdict(set)
    for step in reversed(graph.steps):
        for index, value in enumerate(step.inputs):
            if isinstance(step.operation, packed.JoinMembers):
                readers[value].add(index)
            elif isinstance(step.operation, PackedLayer):
                readers[value].update(range(members))
            else:
                readers[value].update(*[readers[output] for output in step.outputs])
    return readers
