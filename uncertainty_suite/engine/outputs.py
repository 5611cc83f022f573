"""Tell what each output of a model means, from its last layer and its loss."""

from collections.abc import Mapping
from typing import Any

import keras

from uncertainty_suite.core import trees
from uncertainty_suite.core.trees import Tree
from uncertainty_suite.engine import inputs, internals
from uncertainty_suite.engine.views import observed_view
from uncertainty_suite.quantifiers import Head

_BY_ACTIVATION = {
    "softmax": Head.SOFTMAX,
    "sparsemax": Head.SOFTMAX,
    "sigmoid": Head.SIGMOID,
    "hard_sigmoid": Head.SIGMOID,
    "log_softmax": Head.LOGITS,
}
_RESHAPERS = (keras.layers.Reshape, keras.layers.Flatten, keras.layers.Identity)


def heads(model: keras.Model, example: Tree = None) -> Tree:
    """Return a `Head` for each output, in the outputs' structure.

    A subclassed model shows its last layers only when run, so it needs an `example` batch.
    """
    return with_losses(model, layer_heads(model, example))


def layer_heads(model: keras.Model, example: Tree = None) -> Tree:
    """What the last layers alone show."""
    if (graph := internals.graph_of(model)) is not None:
        return trees.map_leaves(head_of_tensor, internals.graph_outputs(graph))
    return Head.UNKNOWN if example is None else _trace_heads(model, example)


def with_losses(model: keras.Model, found: Tree) -> Tree:
    """Add to what the last layers show, in `found`, what the model's compiled losses say."""
    flat, graph = trees.leaves(found), internals.graph_of(model)
    last_axes = [len(x.shape) - 1 for x in graph.outputs] if graph else []
    last_axes = last_axes if len(last_axes) == len(flat) else [-1] * len(flat)
    return trees.shaped_like(found, map(_with_loss, flat, _losses(model, found), last_axes))


def head_of_tensor(tensor: keras.KerasTensor) -> Head:
    """What a symbolic tensor is, looking through nested models and layers that only reshape."""
    operation, index, sources = internals.producer(tensor)
    if (graph := internals.graph_of(operation)) is not None:
        return head_of_tensor(graph.outputs[index])
    if isinstance(operation, _RESHAPERS) or _activation(operation) == "identity":
        return head_of_tensor(sources[0])
    return head_of_operation(operation)


def head_of_operation(operation: Any) -> Head:
    """What a layer's output is, by its `head` attribute or else its activation."""
    if isinstance(declared := getattr(operation, "head", None), Head):
        return declared
    if isinstance(operation, keras.layers.TimeDistributed):
        graph = internals.graph_of(operation.layer)
        return head_of_tensor(graph.outputs[0]) if graph else head_of_operation(operation.layer)
    name = _activation(operation)
    if name in _BY_ACTIVATION:
        return _BY_ACTIVATION[name]
    return Head.LINEAR if hasattr(keras.activations, name) else Head.UNKNOWN


def loss_name(loss: Any) -> str:
    """The name of a loss that is given as a string, a function or an object, in lower case."""
    name = loss if isinstance(loss, str) else getattr(loss, "__name__", type(loss).__name__)
    return name.lower()


def _activation(operation: Any) -> str:
    """The name of the function that an operation applies last; "" if there is no telling."""
    if isinstance(operation, keras.layers.RNN) or not callable(
        activation := getattr(operation, "activation", None)
    ):
        built_in = type(operation).__module__.startswith("keras.")
        name = type(operation).__name__.lower().replace("logsoftmax", "log_softmax")
        return name if built_in and name in _BY_ACTIVATION else ""
    name = getattr(activation, "__name__", "")
    if isinstance(operation, keras.layers.Activation):
        return "identity" if name == "linear" else name
    return name if hasattr(operation, "kernel") and not internals.children(operation) else ""


def _trace_heads(model: keras.Model, example: Tree) -> Tree:
    made_by: dict[int, tuple[Any, Head]] = {}
    found = []

    def record(layer: keras.Layer, arguments: Tree, outputs: Tree) -> None:
        made_by.setdefault(id(outputs), (outputs, head_of_operation(layer)))

    def run(tensors: Tree) -> None:
        outputs = observed_view(model, record)(tensors)
        unknown = (None, Head.UNKNOWN)
        found.append(trees.map_leaves(lambda x: made_by.get(id(x), unknown)[1], outputs))

    internals.trace_shapes(run, inputs.symbolic(inputs.cast(model, example), 2))
    return found[-1]


def _losses(model: keras.Model, outputs: Tree) -> list[Any]:
    """The loss of each output, in the order of the outputs; None where there is none."""
    loss, count = getattr(model, "loss", None), len(trees.leaves(outputs))
    if isinstance(loss, Mapping):
        by_key = isinstance(outputs, Mapping) and len(outputs) == count
        names = trees.leaves({key: key for key in outputs}) if by_key else []
        losses = [loss.get(name) for name in names or getattr(model, "output_names", [])]
    else:
        losses = list(loss) if isinstance(loss, list | tuple) else [loss] * count
    return losses if len(losses) == count else [None] * count


def _with_loss(head: Head, loss: Any, last_axis: int) -> Head:
    if head in (Head.SOFTMAX, Head.SIGMOID):
        return head
    binary = loss_name(loss).startswith(("binary", "bce"))
    settings = loss.get_config() if isinstance(loss, keras.Loss) else getattr(loss, "keywords", {})
    if settings.get("from_logits") or getattr(loss, "from_logits", False):
        if binary:
            return Head.SIGMOID_LOGITS
        return Head.LOGITS if settings.get("axis", -1) in (-1, last_axis) else Head.OTHER_AXIS
    return Head.SIGMOID if binary and head is Head.UNKNOWN else head
