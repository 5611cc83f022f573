"""All that we use of Keras's and TensorFlow's private API.

`tests/engine/test_keras_facts.py` and `tests/laws` fail if it changes.
"""

import re
import sys
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import keras
from keras.src import backend as _backend
from keras.src.backend.common import (
    global_state,
    masking,
    stateless_scope,
    symbolic_scope,
    tensor_attributes,
)
from keras.src.layers.layer import CallContext
from keras.src.models.functional import Functional

from uncertainty_suite.core.trees import Tree

__all__ = ["Functional"]

get_mask: Callable[[Any], Any] = masking.get_keras_mask
set_mask: Callable[[Any, Any], None] = masking.set_keras_mask
get_tensor_attr: Callable[[Any, str], Any] = tensor_attributes.get_tensor_attr
set_tensor_attr: Callable[[Any, str, Any], None] = tensor_attributes.set_tensor_attr

_CALL_CONTEXT, _GLOBAL_GENERATOR = "current_call_ctx", "global_seed_generator"
_PLAIN_LOADERS = re.compile(r"keras\.src\.layers\.(layer|core|convolutional)\b")


def model_in_training() -> keras.Model | None:
    """For a loss that is running: the model whose `train_step` has called it, if any.

    Keras tells a loss nothing of its caller, and gives no `training` flag to a subclassed model
    whose `call` does not name it. A model with a training step of its own has that method too.
    """
    return next(_callers(keras.Model, "train_step"), None)


def callbacks_beside(callback: keras.callbacks.Callback) -> list[keras.callbacks.Callback]:
    """For a callback whose hook is running: the very list of callbacks that Keras goes through.

    Keras tells a callback nothing about the others. If it was called by hand, it stands alone.
    """
    lists = (each.callbacks for each in _callers(keras.callbacks.CallbackList, "on_"))
    return next((each for each in lists if callback in each), [callback])


def _callers(kind: type, prefix: str) -> Iterator[Any]:
    """The objects of this class that are in a method whose name starts so, innermost first."""
    frame: Any = sys._getframe(1)
    while frame is not None:
        is_method = frame.f_code.co_name.startswith(prefix)
        if is_method and isinstance(owner := frame.f_locals.get("self"), kind):
            yield owner
        frame = frame.f_back


def model_being_built() -> keras.Model | None:
    """The model that Keras is trying on shapes, to build its metrics and its loss; if any."""
    callers = _callers(keras.Model, "_symbolic_build")
    return next(callers, None) if symbolic_scope.in_symbolic_scope() else None


def compiled_metrics(model: keras.Model) -> list[Any]:
    """The metrics, weighted or not, as they were given to `compile`."""
    found = model._compile_metrics
    given = found and keras.tree.flatten([found._user_metrics, found._user_weighted_metrics])
    return [each for each in given or () if each is not None]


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
    return _untracked(graph._inputs_struct)


def graph_outputs(graph: Functional) -> Tree:
    """The symbolic outputs, in the structure that a call returns."""
    return _unpack_singleton(_untracked(graph._outputs_struct))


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


def adapt_copy(copy: keras.Layer, replace: Callable[[Any], Any]) -> None:
    """Fit the shallow copy of a layer for a view, in which `replace(layer)` stands for each layer.

    Rematerialisation only saves memory in training, and hides the tensors inside a layer.
    """
    vars(copy)["_remat_mode"] = None
    if isinstance(copy, Functional):
        vars(copy)["_get_operation_for_node"] = lambda node: replace(node.operation)


def run_noting_clones(
    run: Callable[..., Tree], note: Callable[..., Any], *args: Any, **kwargs: Any
) -> Tree:
    """Call `run`, a graph's `_run_through_graph`, and notice if `clone_model` is the caller.

    Keras gives no hook for cloning. So `note` and the clone of each layer are attached to the
    output tensors, where the constructor of the new model finds them with `cloned_with`.
    """
    if "operation_fn" not in kwargs or "call_fn" not in kwargs:
        return run(*args, **kwargs)
    clone, clones = kwargs.pop("operation_fn"), dict[int, Any]()
    outputs = run(*args, operation_fn=lambda x: clones.setdefault(id(x), clone(x)), **kwargs)
    vars(keras.tree.flatten(outputs)[0])["_cloned_with"] = partial(note, clones)
    return outputs


def cloned_with(outputs: Tree) -> Callable[[keras.Model], Any] | None:
    """Take from these outputs what `run_noting_clones` has attached, if anything."""
    return vars(keras.tree.flatten(outputs)[0]).pop("_cloned_with", None)


def attachments(model: keras.Layer) -> dict[Any, Any]:
    """A dict for our objects that must be freed together with `model`.

    They refer to the model, so a weak dictionary would keep it alive for ever. This dict hangs on
    the model, in a place that Keras neither saves, copies nor shows.
    """
    return vars(model._tracker).setdefault("uncertainty_suite", {})


def tracked_layers(layer: Any) -> list[keras.Layer]:
    """Keras's own list of the layers in `layer`, which is quicker to read than `children`."""
    return vars(layer).get("_layers", [])


def is_torch_module(value: Any) -> bool:
    """Whether this is one of PyTorch's own modules, and not a Keras layer."""
    torch = sys.modules.get("torch")
    return (
        torch is not None
        and isinstance(value, torch.nn.Module)
        and not isinstance(value, keras.Layer)
    )


def with_modules(layer: keras.Layer) -> list[Any]:
    """The layer, and the PyTorch modules that it wraps."""
    wraps = isinstance(layer, keras.layers.TorchModuleWrapper)
    return [layer, *layer.module.modules()] if wraps else [layer]


@contextmanager
def call_context(training: bool) -> Iterator[Any]:
    """Run layers as if inside a call with this flag. The yielded context holds it as `training`."""
    before = global_state.get_global_attribute(_CALL_CONTEXT)
    context = CallContext(entry_layer=None)
    context.training = training
    global_state.set_global_attribute(_CALL_CONTEXT, context)
    try:
        yield context
    finally:
        global_state.set_global_attribute(_CALL_CONTEXT, before)


@contextmanager
def global_generator(generator: keras.random.SeedGenerator) -> Iterator[None]:
    """Make random calls that have no seed draw from this generator, in this thread."""
    before = global_state.get_global_attribute(_GLOBAL_GENERATOR)
    global_state.set_global_attribute(_GLOBAL_GENERATOR, generator)
    try:
        yield
    finally:
        global_state.set_global_attribute(_GLOBAL_GENERATOR, before)


def is_seed(variable: keras.Variable) -> bool:
    """Whether a variable is the state of a `SeedGenerator`."""
    return variable.name == "seed_generator_state"


def producer(tensor: keras.KerasTensor) -> tuple[Any, int, list[keras.KerasTensor]]:
    """The operation that made a symbolic tensor, which of its outputs it is, and its inputs."""
    operation, node, index = tensor._keras_history
    return operation, index, operation._inbound_nodes[node].input_tensors


def is_built_in(code: Any, package: str = "") -> bool:
    """Whether a class or function is Keras's own; if given, from a `package` such as "losses"."""
    return str(getattr(code, "__module__", "")).startswith(f"keras.src.{package}")


def loads_only_variables(layer: keras.Layer) -> bool:
    """Whether loading a layer is known to assign its variables, and to derive nothing from them."""
    return _PLAIN_LOADERS.match(type(layer).load_own_variables.__module__) is not None


def compile_arguments(model: keras.Model) -> dict[str, Any] | None:
    """What was passed to `compile`, if Keras's own `compile` was called."""
    config = getattr(model, "_compile_config", None)
    return None if config is None else dict(config.config)


def has_settable_rate(optimizer: keras.Optimizer) -> bool:
    """Whether the learning rate is a variable, and neither a schedule nor a function."""
    inner = getattr(optimizer, "inner_optimizer", optimizer)
    return isinstance(getattr(inner, "_learning_rate", None), keras.Variable)


def constructor_arguments(operation: Any) -> dict[str, Any]:
    """What a layer was made with, which Keras notes if it is all numbers and text."""
    noted = getattr(operation, "_auto_config", None)
    return {} if noted is None else dict(noted.config)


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


@contextmanager
def other_values(values: dict[int, Any]) -> Iterator[None]:
    """Give variables these values, by their ids, and undo all that is assigned meanwhile."""
    outer, scope = stateless_scope.get_stateless_scope(), keras.StatelessScope()
    scope.state_mapping = (outer.state_mapping if outer else {}) | values
    with scope:
        yield


def eager_tensors(values: list[Any]) -> list[Any]:
    """TensorFlow's `convert_to_tensor` for each value, at a third of the cost."""
    from tensorflow.python.eager import context
    from tensorflow.python.framework import constant_op

    current = context.context()
    return [constant_op.convert_to_eager_tensor(value, current) for value in values]


def graph_caller(concrete: Any) -> Callable[[list[Any]], list[Any]]:
    """Calls a TensorFlow graph on tensors that are known to fit it, at a fifth of the cost."""
    from tensorflow.python.eager import context

    captured, count = concrete.captured_inputs, len(concrete.function_type.flat_outputs)
    is_flat = count == len(concrete.structured_outputs)  # a sparse output has several parts

    def call(tensors: list[Any]) -> list[Any]:
        flat = context.context().call_function(concrete.name, tensors + captured, count)
        return flat if is_flat else concrete.function_type.pack_output(flat)

    return call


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


def _untracked(structure: Tree) -> Tree:
    """Plain containers for Keras's tracked ones, such as the inputs of a `FeatureSpace`."""
    if isinstance(structure, dict) and not isinstance(structure, OrderedDict):
        return {key: _untracked(value) for key, value in structure.items()}
    return [*map(_untracked, structure)] if isinstance(structure, list) else structure
