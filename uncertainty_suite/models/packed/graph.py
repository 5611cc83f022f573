"""A model's graph as one flat list of steps, with nested models opened."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import keras
from keras import tree

from uncertainty_suite.core.trees import Tree
from uncertainty_suite.engine import internals


@dataclass(eq=False)
class Value:
    """A tensor of the graph. A nested model that is called twice has two for each of its own."""

    tensor: keras.KerasTensor

    @property
    def shape(self) -> tuple[Any, ...]:
        return tuple(self.tensor.shape)

    def axis(self, axis: int) -> int:
        """One spelling for each axis: -1 for the last, and its index for any other."""
        index = axis % len(self.shape)
        return -1 if index == len(self.shape) - 1 else index


@dataclass(eq=False)
class Step:
    """One call of a layer or of a function of `keras.ops`."""

    operation: Any
    name: str
    """The operation's name, after those of the models that it is nested in."""
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    outputs: list[Value]

    @property
    def inputs(self) -> list[Value]:
        return _values((self.args, self.kwargs))

    @property
    def masks(self) -> list[Value]:
        """The inputs that were passed by hand as masks."""
        return _values([value for key, value in self.kwargs.items() if key.endswith("mask")])

    @property
    def label(self) -> str:
        return f"{self.name!r} ({type(self.operation).__name__})"

    def call(self, operation: Any, tensor_of: Callable[[Value], Any]) -> list[Any]:
        """Call `operation` as this step does, with `tensor_of(value)` for each input."""
        args, kwargs = tree.map_structure(
            lambda leaf: tensor_of(leaf) if isinstance(leaf, Value) else leaf,
            (self.args, self.kwargs),
        )
        return tree.flatten(operation(*args, **kwargs))


class Graph:
    """The `inputs` and `outputs` of a model, in their structures, and its `steps` in order."""

    def __init__(self, model: keras.Model) -> None:
        self.steps: list[Step] = []
        self._names: dict[Any, str] = {}
        graph = internals.graph_of(model)
        if graph is None:
            raise ValueError(
                f"Expected a Sequential or Functional model that starts with keras.Input, but "
                f"{model.name!r} ({type(model).__name__}) does not show how its layers connect. "
                "Give a Sequential its keras.Input, or rewrite a subclassed model as a Functional."
            )
        self.output_names: list[str] = graph.output_names
        self.inputs: Tree = tree.map_structure(Value, internals.graph_inputs(graph))
        self.outputs: Tree = self._open(graph, tree.flatten(self.inputs), "", None)
        self._drop_unused_steps()

    def _open(self, graph: Any, given: list[Value], prefix: str, training: Any) -> Tree:
        values = dict(zip(map(id, graph.inputs), given, strict=True))

        def value_of(leaf: Any) -> Any:
            return values[id(leaf)] if isinstance(leaf, keras.KerasTensor) else leaf

        for node in internals.nodes(graph):
            operation, kwargs = node.operation, _chosen_keywords(node)
            if training is not None and "training" in inspect.signature(operation.call).parameters:
                kwargs["training"] = training
            args, kwargs = tree.map_structure(value_of, (node.arguments.args, kwargs))
            name = self._names.setdefault(operation, prefix + operation.name)
            step = Step(operation, name, args, kwargs, [Value(each) for each in node.outputs])
            if (inner := internals.graph_of(operation)) is not None and not step.masks:
                nested = self._open(inner, step.inputs, f"{name}_", kwargs.get("training"))
                step.outputs = tree.flatten(nested)
            else:
                self.steps.append(step)
            values.update(zip(map(id, node.outputs), step.outputs, strict=True))
        return tree.map_structure(value_of, internals.graph_outputs(graph))

    def _drop_unused_steps(self) -> None:
        needed, used = set(tree.flatten(self.outputs)), []
        for step in reversed(self.steps):
            if needed.intersection(step.outputs):
                needed.update(step.inputs)
                used.append(step)
        self.steps = used[::-1]


def _values(arguments: Any) -> list[Value]:
    return [leaf for leaf in tree.flatten(arguments) if isinstance(leaf, Value)]


def _chosen_keywords(node: Any) -> dict[str, Any]:
    """A call's keywords without the masks that Keras passed along, and will pass again."""
    tensors = tree.flatten((node.arguments.args, node.arguments.kwargs))
    carried = {id(None), *(id(internals.get_mask(tensor)) for tensor in tensors)}
    return {
        key: value
        for key, value in node.arguments.kwargs.items()
        if not (key.endswith("mask") and carried.issuperset(map(id, tree.flatten(value))))
    }
