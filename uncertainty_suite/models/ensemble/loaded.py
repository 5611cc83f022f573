"""All of an ensemble's members in memory at once, as one layer that an exported model can own."""

from collections.abc import Callable, Sequence
from typing import Any
from weakref import WeakValueDictionary

import keras
from keras import ops

from uncertainty_suite.core import trees
from uncertainty_suite.core.trees import Tree
from uncertainty_suite.engine import Network, padding, view
from uncertainty_suite.layers.noise import register
from uncertainty_suite.models.ensemble import archive, prediction
from uncertainty_suite.models.ensemble.store import Member
from uncertainty_suite.models.predictor import Tracer
from uncertainty_suite.models.request import Request

_in_use: WeakValueDictionary[tuple[Any, ...], "LoadedMembers"] = WeakValueDictionary()


@register
class LoadedMembers(keras.Layer):
    """Holds the members' models, and saves them with the model that holds it.

    Args:
        members: Built Keras models that take the same inputs and give outputs of one shape.
    """

    def __init__(self, members: Sequence[keras.Model], **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.members = list(members)
        self.built = True

    @classmethod
    def of(cls, members: Sequence[Member], safe_mode: bool) -> "LoadedMembers":
        """Load these files, unless they are loaded and still in use."""
        key = tuple(member.identity for member in members)
        if (loaded := _in_use.get(key)) is None:
            models = [archive.load_for_prediction(member, safe_mode) for member in members]
            loaded = _in_use[key] = cls(models, name="members")
        return loaded

    @property
    def output_names(self) -> Sequence[str]:
        return getattr(self.members[0], "output_names", ())

    def tracer(self, example: Tree, request: Request) -> Tracer:
        """`Predictor.tracer`, with a sample for each member."""
        follows_predict = request.conventions.follows_predict
        passes = [_pass_of(Network.of(each, follows_predict), example) for each in self.members]

        def trace(inputs: Tree, key: Any) -> tuple[Tree, None, Any]:
            outputs, masks = zip(*(each(inputs) for each in passes), strict=True)
            return trees.map_leaves(_stack, *outputs), None, prediction.real_in_all(masks)

        return trace

    def get_config(self) -> dict[str, Any]:
        members = [*map(keras.saving.serialize_keras_object, self.members)]
        for member in members:
            member.pop("compile_config", None)  # they are never trained here
        return super().get_config() | {"members": members}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "LoadedMembers":
        members = [*map(keras.saving.deserialize_keras_object, config["members"])]
        return cls(**config | {"members": members})


def _pass_of(network: Network, example: Tree) -> Callable[[Tree], tuple[Tree, list[Any]]]:
    """Return the function from raw input tensors to one member's outputs and their padding."""
    network.open(example)
    network.require_route()
    route = network.route

    def run(inputs: Tree) -> tuple[Tree, list[Any]]:
        # A new view for each call, since Keras loads a file's weights after it builds the graph.
        copy = view(network.model, None, route.forces_inference)
        entered = route.enter(route.exported(route.select(inputs)))
        outputs = route.call(copy, entered)
        return outputs, padding.of_outputs(network.model, entered, outputs)

    return run


def _stack(*outputs: Any) -> Any:
    """Stack the members' outputs on axis 1, in the highest precision that any of them has."""
    dtype = keras.backend.result_type(*(each.dtype for each in outputs))
    return ops.stack([ops.cast(each, dtype) for each in outputs], axis=1)
