"""All that we use of Keras's private API. `tests/network/test_keras_facts.py` pins each use."""

import re
from collections.abc import Callable
from typing import Any

import keras
from keras.src import backend as _backend
from keras.src.backend.common import masking, stateless_scope, tensor_attributes
from keras.src.models.functional import Functional

from uncertainty_suite.core.trees import Tree

__all__ = ["Functional"]

get_mask: Callable[[Any], Any] = masking.get_keras_mask
set_mask: Callable[[Any, Any], None] = masking.set_keras_mask
get_tensor_attr: Callable[[Any, str], Any] = tensor_attributes.get_tensor_attr
set_tensor_attr: Callable[[Any, str, Any], None] = tensor_attributes.set_tensor_attr

_PLAIN_LOADERS = re.compile(r"keras\.src\.layers\.(layer|core|convolutional)\b")


def children(layer: keras.Layer) -> list[keras.Layer]:
    """The layers directly inside `layer`, in the order that Keras keeps across saving."""
    graph = graph_of(layer)
    inner = layer._flatten_layers(include_self=False, recursive=False)
    own = getattr(layer, "_functional", graph)  # a Sequential's graph only repeats its layers
    return [x for x in inner if x is not own and not isinstance(x, keras.layers.InputLayer)]


def graph_of(layer: Any) -> Functional | None:
    """The graph that calling `layer` runs, if it is a Functional or built Sequential model."""
    call = getattr(type(layer), "call", None)
    if call is keras.Sequential.call:
        return layer._functional
    return layer if call is Functional.call else None


def graph_inputs(graph: Functional) -> Tree:
    """The symbolic inputs, in the structure that the user gave them."""
    return graph._inputs_struct


def graph_outputs(graph: Functional) -> Tree:
    """The symbolic outputs, in the structure that a call returns."""
    return _unpack_singleton(graph._outputs_struct)


def nodes(graph: Functional) -> list[Any]:
    """The graph's calls in running order, each with `operation`, `arguments` and `outputs`."""
    by_depth = graph._nodes_by_depth
    in_order = (node for depth in sorted(by_depth, reverse=True) for node in by_depth[depth])
    return [node for node in in_order if not node.is_input]


def standardize_inputs(graph: Functional, inputs: Tree, mask: Tree = None) -> list[Any]:
    """What `Functional.call` does first: order, cast and mask the input tensors."""
    flat = graph._standardize_inputs(inputs)
    for tensor, its_mask in zip(flat, keras.tree.flatten(mask), strict=False):
        if its_mask is not None:
            set_mask(tensor, its_mask)
    return flat


def run_graph(graph: Functional, inputs: list[Any], call: Callable[..., Any]) -> Tree:
    """Run the graph's nodes in order, each by `call(operation, *args, **kwargs)`."""
    return _unpack_singleton(graph._run_through_graph(inputs, call_fn=call))


def route_nodes(graph: Functional, replace: Callable[[Any], Any]) -> None:
    """Make a copy of a graph call `replace(operation)` in place of each of its operations."""
    vars(graph)["_get_operation_for_node"] = lambda node: replace(node.operation)


def producer(tensor: keras.KerasTensor) -> tuple[Any, int, list[keras.KerasTensor]]:
    """The operation that made a symbolic tensor, which of its outputs it is, and its inputs."""
    operation, node, index = tensor._keras_history
    return operation, index, operation._inbound_nodes[node].input_tensors


def is_built_in(code: Any, package: str = "") -> bool:
    """Whether a class or function is Keras's own; if given, from a `package` such as "losses"."""
    return getattr(code, "__module__", "").startswith(f"keras.src.{package}")


def loads_only_variables(layer: keras.Layer) -> bool:
    """Whether loading a layer is known to assign its variables, and to derive nothing from them."""
    return _PLAIN_LOADERS.match(type(layer).load_own_variables.__module__) is not None


def compile_arguments(model: keras.Model) -> dict[str, Any] | None:
    """What was passed to `compile`, if Keras's own `compile` was called."""
    config = getattr(model, "_compile_config", None)
    return None if config is None else dict(config.config)


def seed_generators(layer: keras.Layer) -> list[keras.random.SeedGenerator]:
    """The generators that the layer itself holds."""
    return list(layer._seed_generators)


def seeded_state(generator: keras.random.SeedGenerator) -> dict[str, Any]:
    """A generator's attributes, marked as seeded: PyTorch's dropout ignores one that is not."""
    return vars(generator) | {"_initial_seed": 0}


def own_variables(layer: keras.Layer) -> list[keras.Variable]:
    """The weights of the layer itself, without those of the layers inside it."""
    return [*layer._trainable_variables, *layer._non_trainable_variables]


def spatial_noise_shape(layer: keras.Layer, inputs: Any) -> Any:
    """The shape of a SpatialDropout layer's mask."""
    return layer._get_noise_shape(inputs)


def draw_cell_masks(cell: keras.Layer, draw: Callable[[Any, float], Any]) -> None:
    """Make a copy of a recurrent cell get each of its masks from `draw(ones, rate)`."""

    def create(step_input: Any, rate: float) -> Any:
        ones = keras.ops.ones_like(step_input)
        count = getattr(cell, "dropout_mask_count", None)
        return draw(ones, rate) if count is None else [draw(ones, rate) for _ in range(count)]

    vars(cell)["_create_dropout_mask"] = create


def trace_shapes(function: Callable[[Tree], Any], inputs: Tree) -> None:
    """Call `function` on back-end tensors that have the shapes of `inputs` and no values."""

    def traced(*tensors: Any) -> Any:
        function(keras.tree.pack_sequence_as(inputs, tensors))
        return []

    _backend.compute_output_spec(traced, *keras.tree.flatten(inputs))


def stateless_writes() -> list[Any]:
    """The values of variables, seed generators' among them, in the current StatelessScope."""
    return list(stateless_scope.get_stateless_scope().state_mapping.values())


def reclaim_weights(model: keras.Model) -> None:
    """Take the weights back from the JAX trainer, as Keras does for a callback."""
    for name in ("state_sync", "jax_state_sync"):  # renamed after Keras 3.14
        if hasattr(model, name):
            return getattr(model, name)()
    return None


def held_value(variable: keras.Variable) -> Any:
    """A variable's tensor; None while Keras's JAX trainer has taken it away."""
    return variable._value


def _unpack_singleton(outputs: Tree) -> Tree:
    return outputs[0] if isinstance(outputs, list | tuple) and len(outputs) == 1 else outputs
