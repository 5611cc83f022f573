"""Which members each layer of a packed network belongs to, and what follows from that."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np

from uncertainty_suite.layers.packed import JoinMembers, SplitMembers
from uncertainty_suite.layers.packed.base import PackedLayer
from uncertainty_suite.models.packed import kinds
from uncertainty_suite.models.packed.graph import Graph, Value


class Ownership:
    """The layers of a network of `members`, by whom they serve.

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
            layer, joins = step.operation, isinstance(step.operation, JoinMembers)
            if isinstance(layer, SplitMembers):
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
        """Members that start alike train alike, and their agreement would pass for certainty."""
        weights = (
            w for layer in filter(kinds.learns, self.packed) for w in layer.trainable_weights
        )
        if self.members == 1 or not all(self._repeats_itself(w.numpy()) for w in weights):
            return
        own: list[Counter[int]] = [Counter() for _ in range(self.members)]
        for layer in filter(kinds.learns, self.owners):
            for member in self.owners[layer]:
                own[member].update(hash(w.numpy().tobytes()) for w in layer.trainable_weights)
        if own == own[:1] * self.members:
            layers = filter(kinds.learns, [*self.packed, *self.owners])
            names = [layer.name for layer in layers][:3]
            raise ValueError(
                f"Expected members that start from different weights, but all {self.members} are "
                "the same, so they would always agree and look certain. Give them a layer of "
                "their own with a random initializer, such as 'glorot_uniform', in place of a "
                f"constant or a function with a fixed seed. The trainable layers include {names}."
            )

    def corrections(self, penalties: list[Any]) -> Iterator[tuple[float, Any]]:
        """The multiples of penalties that turn Keras's sum of them into the members' mean."""
        counts: dict[int, int] = {}
        for layer in filter(kinds.is_layer, self.repeats):
            if self.repeats[layer] > 1:
                counts |= dict.fromkeys(map(id, _added_by(layer, penalties)), self.repeats[layer])
        for penalty in penalties:
            yield counts.get(id(penalty), 1) / self.members - 1, penalty
        for layer in filter(kinds.learns, self.owners):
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
    # On JAX, a layer finds its own only in a scope that has them, as that of the forward pass did.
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
            if isinstance(step.operation, JoinMembers):
                readers[value].add(index)
            elif isinstance(step.operation, PackedLayer):
                readers[value].update(range(members))
            else:
                readers[value].update(*[readers[output] for output in step.outputs])
    return readers
