"""What all packed layers share.

Inside a packed network, member m owns the m-th block of the channels. At its end the members are
on the batch axis: with B inputs, row m·B + b is member m on input b.
"""

from typing import Any, ClassVar

import keras
import numpy as np
from keras import constraints, ops, regularizers

from uncertainty_suite.core.checks import check_count

Shape = tuple[int | None, ...]
_ROLES = ("initializer", "regularizer", "constraint")
_ELEMENTWISE_RULES = (regularizers.L1, regularizers.L2, regularizers.L1L2, constraints.NonNeg)


def resized(shape: Shape, axis: int, size: int | None) -> Shape:
    """The shape with another size on one axis."""
    sizes = list(shape)
    sizes[axis] = size
    return tuple(sizes)


def repeat_rows(x: Any, members: int) -> Any:
    """Repeat labels, weights or a mask to match members that are on the batch axis."""
    return None if x is None else ops.concatenate([x] * members, 0)


def weight_options(*weights: str) -> list[str]:
    """The names of the options that Keras's layers have for each of these weights."""
    return [f"{weight}_{role}" for weight in weights for role in _ROLES]


def block_seed(seed: int, index: int) -> int:
    """A seed of its own for each member or group."""
    return int(np.random.default_rng([abs(seed), index]).integers(2**30))


def _reseeded(initializer: Any, index: int) -> Any:
    """The initializer for one of several blocks. Keras's own would repeat their values."""
    seed = getattr(initializer, "seed", None)
    if not isinstance(seed, int):
        return initializer
    config = initializer.get_config() | {"seed": block_seed(seed, index)}
    return type(initializer).from_config(config)


def _in_blocks(initializer: Any, blocks: int) -> Any:
    """Initialise each block of outputs as a layer of its own, with its own fan-in and fan-out."""

    def initialize(shape: tuple[int, ...], dtype: Any = None) -> Any:
        block = (*shape[:-1], shape[-1] // blocks)
        parts = [_reseeded(initializer, index)(block, dtype=dtype) for index in range(blocks)]
        return ops.concatenate(parts, -1)

    return initializer if blocks == 1 else initialize


class PackedLayer(keras.layers.Layer):
    """A layer whose channels, on `axis`, belong to `num_estimators` members.

    Args:
        num_estimators: The number of members.
        axis: The axis of the channels.
        **kwargs: Those of a Keras layer, such as `name`.
    """

    def __init__(self, num_estimators: int, axis: int = -1, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.num_estimators = check_count("num_estimators", num_estimators)
        self.axis = axis
        self.supports_masking = True

    def _channels_each(self, shape: Shape, groups: int | None = None) -> int:
        """The channels of each member, or of each of `groups` groups, in an input."""
        groups = groups or self.num_estimators
        channels = shape[self.axis]
        if channels is None or channels % groups:
            raise ValueError(
                f"Layer {self.name!r} splits its input's channels into {groups} equal groups, but "
                f"axis {self.axis} of {tuple(shape)} does not divide by {groups}. Feed it from a "
                "packed layer with the same num_estimators and gamma; a packed dense layer or "
                "convolution that reads the network's input takes first=True."
            )
        return channels // groups

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"num_estimators": self.num_estimators, "axis": self.axis}


class MovingLayer(PackedLayer):
    """A packed layer that only moves values, and so leaves their type alone."""

    def __init__(self, num_estimators: int, axis: int = -1, **kwargs: Any) -> None:
        super().__init__(num_estimators, axis, autocast=False, **kwargs)

    def compute_output_spec(self, inputs: Any) -> Any:
        dtype = keras.backend.result_type(*(x.dtype for x in keras.tree.flatten(inputs)))
        spec = super().compute_output_spec(inputs)
        return keras.tree.map_structure(lambda y: keras.KerasTensor(y.shape, dtype), spec)


class WeightedLayer(PackedLayer):
    """A packed layer with weights.

    Attributes:
        options: The names of the arguments that it has in common with the plain Keras layer.
    """

    options: ClassVar[tuple[str, ...]]

    def _copy_options(self, plain: keras.layers.Layer) -> None:
        """Take the options, checked and with their defaults, from an unbuilt plain layer."""
        for key in self.options:
            setattr(self, key, getattr(plain, key))

    def _add_packed_weight(
        self, name: str, shape: tuple[int, ...], blocks: int | None = None, **kwargs: Any
    ) -> keras.Variable:
        """Add a weight whose last axis is initialised in `blocks`, by default one a member."""
        roles = {role: getattr(self, f"{name}_{role}") for role in _ROLES}
        roles["initializer"] = _in_blocks(roles["initializer"], blocks or self.num_estimators)
        for role, by_member in (
            ("regularizer", MemberRegularizer),
            ("constraint", MemberConstraint),
        ):
            if ties_values(roles[role]):
                roles[role] = by_member(roles[role], self.num_estimators)
        return self.add_weight(shape=shape, name=name, **roles, **kwargs)

    def get_config(self) -> dict[str, Any]:
        config = super().get_config()
        for key in self.options:
            config[key] = getattr(self, key)
            if key == "activation":
                config[key] = keras.activations.serialize(config[key])
            elif key.endswith(_ROLES):
                config[key] = keras.saving.serialize_keras_object(config[key])
        return config


def ties_values(rule: Any) -> bool:
    """Whether a regularizer or constraint may make one value depend on another, as a norm does."""
    return rule is not None and type(rule) not in _ELEMENTWISE_RULES


class MemberRegularizer(regularizers.Regularizer):
    """The sum of a penalty on each member's block of a weight's last axis."""

    def __init__(self, rule: Any, members: int) -> None:
        self.rule, self.members = rule, members

    def __call__(self, weight: Any) -> Any:
        return sum(map(self.rule, ops.split(weight, self.members, -1)))


class MemberConstraint(constraints.Constraint):
    """A constraint on each member's block of a weight's last axis."""

    def __init__(self, rule: Any, members: int) -> None:
        self.rule, self.members = rule, members

    def __call__(self, weight: Any) -> Any:
        return ops.concatenate(list(map(self.rule, ops.split(weight, self.members, -1))), -1)
