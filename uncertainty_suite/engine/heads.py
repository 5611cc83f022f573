"""Tell what a model's outputs mean, from its last layers, their values and its loss."""

import warnings
from collections.abc import Mapping
from typing import Any

import keras
import numpy as np

from uncertainty_suite.core import trees
from uncertainty_suite.core.trees import Tree
from uncertainty_suite.engine import internals
from uncertainty_suite.quantifiers import Head

_BY_ACTIVATION = {
    "softmax": Head.SOFTMAX,
    "sparsemax": Head.SOFTMAX,
    "sigmoid": Head.SIGMOID,
    "hard_sigmoid": Head.SIGMOID,
    "log_softmax": Head.LOGITS,
}
_REGRESSION = ("mse", "mae", "mape", "msle", "mean", "huber", "log_cosh", "logcosh", "poisson")
_RESHAPERS = (keras.layers.Reshape, keras.layers.Flatten, keras.layers.Identity)


def of_graph(graph: internals.Functional) -> Tree:
    """What the last layers show of each output, in the outputs' structure."""
    return trees.map_leaves(head_of_tensor, internals.graph_outputs(graph))


def unknown(outputs: Tree) -> Tree:
    """The heads of outputs of which nothing is known."""
    return Head.UNKNOWN if outputs is None else trees.map_leaves(lambda _: Head.UNKNOWN, outputs)


class Tracer:
    """Finds the last layers of a model that has no graph, from the calls of a view.

    Attributes:
        heads: What they show, once the outputs have been `read`.
        is_unchanged: Whether the outputs are those of the model's `call`.
    """

    def __init__(self, model: keras.Model) -> None:
        self._model = model
        self._made_by: dict[int, tuple[Any, Head]] = {}
        self._called: Tree = None

    def record(self, layer: keras.Layer, arguments: Tree, outputs: Tree) -> None:
        self._made_by.setdefault(id(outputs), (outputs, head_of_operation(layer)))
        self._called = outputs if layer is self._model else self._called

    def read(self, outputs: Tree) -> None:
        self.heads = trees.map_leaves(
            lambda x: self._made_by.get(id(x), (None, Head.UNKNOWN))[1], outputs
        )
        self.is_unchanged = [*map(id, trees.leaves(outputs))] == [
            *map(id, trees.leaves(self._called))
        ]


def with_numbers(found: Tree, outputs: Tree) -> Tree:
    """Take an output for a softmax if no layer tells, and its first rows are distributions."""

    def one(head: Head, values: np.ndarray) -> Head:
        if head is not Head.UNKNOWN or values.dtype.kind != "f" or values.ndim < 2:
            return head
        sums_to_one = values.shape[-1] > 1 and np.allclose(values.sum(axis=-1), 1, atol=1e-3)
        return Head.SOFTMAX if sums_to_one and values.min() >= 0 else head

    flat, numbers = trees.leaves(found), trees.leaves(outputs)
    return trees.shaped_like(found, map(one, flat, numbers)) if len(flat) == len(numbers) else found


def with_losses(model: keras.Model, found: Tree) -> Tree:
    """Refine the heads in `found`, which the last layers showed, by the compiled losses."""
    flat, graph = trees.leaves(found), internals.graph_of(model)
    if all(head in (Head.SOFTMAX, Head.SIGMOID) for head in flat):
        return found
    last_axes = [len(x.shape) - 1 for x in graph.outputs] if graph else []
    last_axes = last_axes if len(last_axes) == len(flat) else [-1] * len(flat)
    return trees.shaped_like(found, map(_with_loss, flat, _losses(model, found), last_axes))


def head_of_tensor(tensor: keras.KerasTensor) -> Head:
    """What a symbolic tensor is, looking through nested models and layers that only reshape."""
    operation, index, sources = internals.producer(tensor)
    if (graph := internals.graph_of(operation)) is not None:
        return head_of_tensor(graph.outputs[index])
    if isinstance(operation, _RESHAPERS) or _activation(operation) == "identity":
        head = head_of_tensor(sources[0])
        moves_columns = head.has_spread and sources[0].shape[-1] != tensor.shape[-1]
        return Head.UNKNOWN if moves_columns else head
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


def is_regression_loss(loss: Any) -> bool:
    """Whether this is one of Keras's losses for real values or counts."""
    return loss_name(loss).startswith(_REGRESSION)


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
    if head.has_spread and is_regression_loss(loss):
        warnings.warn(
            f"The model ends in a head with a spread, but its loss is {loss_name(loss)!r}, which "
            "does not teach it one. Train it with us.losses.GaussianNLL or us.losses.Pinball.",
            stacklevel=2,
        )
    if head in (Head.SOFTMAX, Head.SIGMOID) or head.has_spread:
        return head
    if isinstance(declared := getattr(loss, "head", None), Head):
        return declared
    binary = loss_name(loss).startswith(("binary", "bce"))
    settings = loss.get_config() if isinstance(loss, keras.Loss) else getattr(loss, "keywords", {})
    if settings.get("from_logits") or getattr(loss, "from_logits", False):
        if binary:
            return Head.SIGMOID_LOGITS
        return Head.LOGITS if settings.get("axis", -1) in (-1, last_axis) else Head.OTHER_AXIS
    if head is Head.LINEAR and is_regression_loss(loss):
        return Head.VALUES
    return Head.SIGMOID if binary and head is Head.UNKNOWN else head
