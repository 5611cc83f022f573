"""A model's graph as one flat list of steps, and what each kind of step does with the channels."""

import inspect
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np
from keras import tree

from uncertainty_suite.core.trees import Tree
from uncertainty_suite.engine import internals, routes
from uncertainty_suite.layers.packed.base import ties_values
from uncertainty_suite.layers.packed.products import is_elementwise

# A layer's class, or a function's in `keras.ops`, by name. Types are matched exactly.
_ELEMENTWISE = re.compile(
    r"ReLU|LeakyReLU|ELU|Identity|ActivityRegularization|(Alpha|Gaussian|Bernoulli)?Dropout"
    r"|GaussianNoise|Add|Subtract|Multiply|Average|Maximum|Minimum|Rescaling"
    r"|Divide|TrueDivide|Negative|Power|Square|Sqrt|Exp|Log|Abs|Absolute|Sin|Cos|Clip|Cast"
    r"|Relu|Relu6|LeakyRelu|Elu|Selu|Gelu|Silu|Sigmoid|HardSigmoid|HardSilu|Softplus|Tanh|Mish"
)
_SPATIAL = re.compile(
    r"((Global|Adaptive)?(Max|Average)Pooling|UpSampling|Cropping|ZeroPadding|SpatialDropout"
    r"|DepthwiseConv)[123]D|Resizing|RepeatVector"
)
_SIZE_KEYS = {
    "units": re.compile(r"Dense|LSTM|GRU|SimpleRNN"),
    "filters": re.compile(r"(Separable)?Conv(LSTM)?[123]D(Transpose)?"),
    "output_dim": re.compile(r"Embedding"),
}
_ENTRY_POINTS = (
    *("predict", "predict_on_batch", "predict_step", "__call__"),
    *("fit", "train_step", "evaluate", "test_step", "compute_loss"),
)
_FOREIGN = {"Lambda", "TFSMLayer", "JaxLayer", "FlaxLayer", "TorchModuleWrapper"}


@dataclass(eq=False)
class Value:
    """A tensor of the flat graph.

    A nested model that is called twice uses the same Keras tensors in both calls, so each call
    wraps them in values of its own.
    """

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
        """Add the steps of a graph, and of the models nested in it. Return its outputs."""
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


def require_only_a_graph(model: keras.Model) -> None:
    """Refuse a model that does more than run its graph: a new model would not do the same."""
    for name in _ENTRY_POINTS:
        if routes.overrides(model, name):
            has_preprocessor = getattr(model, "preprocessor", None) is not None
            raise ValueError(
                f"Expected a model that only runs its layers, but {model.name!r} has its own "
                f"`{name}`{', and a preprocessor' * has_preprocessor}, which a packed model would "
                "lack. Pass keras.Model(model.input, model.output) instead, and do the rest with "
                "layers at its start, or to the data before `fit` and `predict`."
            )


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


def kind_of(operation: Any) -> str:
    """The class name of one of Keras's operations or ours, and "" for the user's own code."""
    cls = type(operation)
    known = internals.is_built_in(cls) or cls.__module__.startswith("uncertainty_suite.layers.")
    return cls.__name__ if known and cls.__name__ not in _FOREIGN else ""


def is_layer(operation: Any) -> bool:
    return isinstance(operation, keras.layers.Layer)


def learns(operation: Any) -> bool:
    """Whether it has trainable weights."""
    return is_layer(operation) and bool(operation.trainable_weights)


def format_axis(layer: Any) -> int:
    """The axis of the channels, according to a layer's `data_format`."""
    return 1 if getattr(layer, "data_format", None) == "channels_first" else -1


def sized_layer(layer: Any) -> tuple[Any, str] | None:
    """The layer whose size sets the output's width, and the name of that option; or None.

    For a wrapper such as `Bidirectional`, it is the layer inside.
    """
    if kind_of(layer) == "Bidirectional":
        inner = sized_layer(layer.forward_layer)
        alike = inner and getattr(layer.backward_layer, inner[1], None) == getattr(*inner)
        return inner if alike else None
    if kind_of(layer) == "TimeDistributed":
        return sized_layer(layer.layer) if format_axis(layer.layer) == -1 else None
    return next(
        ((layer, key) for key, of in _SIZE_KEYS.items() if of.fullmatch(kind_of(layer))), None
    )


def has_sized_constants(step: Step) -> bool:
    """Whether an array among the operation's arguments or options ties it to the plain widths."""
    constants = tree.flatten((step.args, step.kwargs))
    for key, option in vars(step.operation).items():
        if key.endswith("initializer"):
            constants.append(getattr(option, "value", None))
        elif key in ("scale", "offset") or (key == "noise_shape" and set(option or ()) - {None, 1}):
            constants.append(option)
    return any(np.ndim(each) for each in constants if not isinstance(each, Value))


def ties_channels(operation: Any, packed: bool) -> bool:
    """Whether a regularizer or constraint would couple the members, if it saw them all.

    A `packed` layer applies those of its weights member by member.
    """
    roles = "activity_regularizer" if packed else ("_regularizer", "_constraint")
    return any(ties_values(rule) for key, rule in vars(operation).items() if key.endswith(roles))


def keeps_channels_apart(step: Step, axis: int) -> bool:
    """Whether each channel on `axis` of the output depends on that channel of the inputs alone."""
    operation, name, x = step.operation, kind_of(step.operation), step.inputs[0]
    if len(x.shape) < 2 or not is_elementwise(
        getattr(operation, "activation", keras.activations.linear)
    ):
        return False
    if name == "Average" and not is_layer(operation):  # a reduction, unlike the layer
        return False
    if name == "Activation" or _ELEMENTWISE.fullmatch(name):
        return True
    if _SPATIAL.fullmatch(name):
        return x.axis(format_axis(operation)) == axis
    if name == "BatchNormalization":
        return x.axis(operation.axis) == axis
    if name == "PReLU":
        return axis not in [x.axis(each) for each in operation.shared_axes or ()]
    if name == "Concatenate":
        return x.axis(operation.axis) != axis
    if name == "Reshape" and is_layer(operation):
        return axis == -1 and x.shape[-1] == step.outputs[0].shape[-1]
    return name == "Flatten" and len(x.shape) == 2
