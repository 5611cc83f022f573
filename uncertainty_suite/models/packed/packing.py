"""`pack`: builds the Packed-Ensemble that a plan describes. The plain model is left as it was."""

import contextlib
import copy
import inspect
import random
import weakref
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

import keras
from keras import tree

from uncertainty_suite import engine
from uncertainty_suite.core import trees
from uncertainty_suite.core.checks import check_count
from uncertainty_suite.core.trees import Tree
from uncertainty_suite.engine import attributes, heads, internals
from uncertainty_suite.layers import packed
from uncertainty_suite.layers.packed.base import PackedLayer, block_seed
from uncertainty_suite.layers.packed.products import check_alpha, widened
from uncertainty_suite.models.packed.graph import (
    Graph,
    Step,
    Value,
    is_layer,
    kind_of,
    learns,
    require_only_a_graph,
    sized_layer,
)
from uncertainty_suite.models.packed.members import Ownership
from uncertainty_suite.models.packed.model import PackedEnsemble, add_means
from uncertainty_suite.models.packed.plan import ATTENTION, Plan, Way

_times_packed: weakref.WeakKeyDictionary[keras.Model, int] = weakref.WeakKeyDictionary()
# The forms of a value in `_Builder`. A number is the axis that holds the members.
_SHARED, _APART, _ROWS = "shared", "apart", 0


def pack(
    keras_model: keras.Model,
    num_estimators: int = 4,
    alpha: float = 2,
    gamma: int = 1,
    *,
    separately: Iterable[str | type] = (),
    from_logits: bool = False,
    seed: int | None = None,
) -> PackedEnsemble:
    """Turn the architecture of a Keras model into a Packed-Ensemble (Laurent et al., 2023).

    A layer of width w becomes ⌊w · alpha⌋ wide, rounded up to a multiple of num_estimators · gamma,
    and each member owns an equal part. Where the plain width matters, as at an output or before a
    reshape, each member has all of it. Preprocessing and frozen layers at the start keep their
    state and run once for all members.

    >>> plain = keras.Sequential([
    ...     keras.Input((8,)), keras.layers.Dense(32, "relu"), keras.layers.Dense(3, "softmax")
    ... ])
    >>> [tuple(weight.shape) for weight in pack(plain).weights]
    [(8, 64), (64,), (16, 12), (12,)]

    Args:
        keras_model: A Sequential or Functional model with an `Input`. It is not changed.
        num_estimators: The number of members.
        alpha: Multiplies the total width. With alpha = √num_estimators, the ensemble has about as
            many weights as `keras_model`.
        gamma: Splits each member's hidden dense layers and convolutions into this many groups.
        separately: Names or classes of your own layers and `Lambda`s, which are otherwise refused.
            Each member gets a copy, at the plain width.
        from_logits: Say True if the model gives logits and no loss will say so.
        seed: Fixes the initial weights. By default they follow `keras.utils.set_random_seed`, and
            differ each time that the same model is packed.

    Returns:
        An untrained ensemble. Compile and fit it as you would the plain model.

    Raises:
        ValueError: If the model is subclassed, or a layer cannot be packed. It names the layer.
    """
    members, gamma = check_count("num_estimators", num_estimators), check_count("gamma", gamma)
    alpha = check_alpha(alpha)
    graph = _graph(keras_model)
    named = [separately] if isinstance(separately, str | type) else separately
    plan = Plan(graph, members, alpha, gamma, named)
    with _seeded(keras_model, seed):
        built = _Builder(plan)
    outputs = add_means(built.outputs, members, graph.output_names)
    name = f"packed_{keras_model.name}"
    ensemble = PackedEnsemble(built.inputs, outputs, name, from_logits=from_logits)
    Ownership(Graph(ensemble), members).require_distinct_members()
    plain_heads = heads.with_losses(keras_model, heads.of_graph(internals.graph_of(keras_model)))
    ensemble._adopt_heads(trees.leaves(plain_heads))
    return ensemble


def _graph(model: keras.Model) -> Graph:
    if not isinstance(model, keras.Model):
        raise TypeError(f"Expected a Keras model to pack, got a {type(model).__name__}.")
    graph = Graph(model)
    require_only_a_graph(model)
    for step in graph.steps:
        if isinstance(step.operation, PackedLayer):
            raise ValueError(
                f"Expected an ordinary model, but layer {step.label} is packed already. A network "
                "of packed layers becomes an ensemble with us.models.PackedEnsemble(model)."
            )
    if not model.trainable_weights:
        raise ValueError(
            f"Model {model.name!r} has no trainable weights, so its members could never differ. "
            "Set `trainable` to True on the layers that each member should learn."
        )
    return graph


@contextlib.contextmanager
def _seeded(model: keras.Model, seed: int | None) -> Iterator[None]:
    """New Keras layers draw their seeds from Python's `random`, which is put back afterwards."""
    state = random.getstate()
    try:
        if seed is None:
            _times_packed[model] = _times_packed.get(model, 0) + 1
            random.seed(random.getrandbits(64) + _times_packed[model])
        else:
            random.seed(check_count("seed", seed, minimum=0))
        yield
    finally:
        random.setstate(state)


class _Builder:
    """Builds the `inputs` and `outputs` of the packed network. Members end on the batch axis.

    A value can be held as one shared tensor, as a list with a tensor for each member, or as one
    tensor with the members on an axis. It is converted when a step needs another form.
    """

    def __init__(self, plan: Plan) -> None:
        self.plan, self.members = plan, plan.members
        self._forms: dict[Value, dict[str | int, Any]] = {}
        self._made: dict[Any, Any] = {}
        self._names: Counter[str] = Counter()
        self.inputs: Tree = tree.map_structure(self._input, plan.graph.inputs)
        for step in plan.graph.steps:
            try:
                self._add(step)
            except (TypeError, ValueError, NotImplementedError) as error:
                raise ValueError(f"Cannot pack layer {step.label}: {error}") from error
        self.outputs: Tree = tree.map_structure(lambda y: self._as(y, _ROWS), plan.graph.outputs)

    def _input(self, value: Value) -> keras.KerasTensor:
        config = internals.producer(value.tensor)[0].get_config()
        tensor = keras.Input(**config | {"name": self._unique(config["name"])})
        self._forms[value] = {_SHARED: tensor}
        return tensor

    def _as(self, value: Value, form: str | int) -> Any:
        """The value in this form. The layers that convert it are added once."""
        forms = self._forms[value]
        if form not in forms:
            held, tensor = next(iter(forms.items()))
            if isinstance(form, int):
                join = packed.JoinMembers(self.members, form, name=self._unique("join_members"))
                forms[form] = join(self._as(value, _APART))
            elif isinstance(held, str):  # shared
                forms[form] = [tensor] * self.members
            else:
                split = packed.SplitMembers(self.members, held, name=self._unique("split_members"))
                forms[form] = split(tensor)
        return forms[form]

    def _unique(self, name: str) -> str:
        self._names[name] += 1
        return name if self._names[name] == 1 else self._unique(f"{name}_{self._names[name] - 1}")

    def _add(self, step: Step) -> None:
        way = self.plan.ways[step]
        form: str | int = _SHARED if way is Way.ONCE else _ROWS
        if way is Way.APART:
            each = [self._call_copy(step, member) for member in range(self.members)]
            form, results = _APART, [list(result) for result in zip(*each, strict=True)]
        elif way in (Way.ONCE, Way.ON_ROWS):
            results = step.call(self._operation(step), lambda value: self._as(value, form))
        else:
            operation, axis = self._operation(step), self.plan.axes[step]
            given = _SHARED if getattr(operation, "first", False) else axis
            if way is Way.TOGETHER:
                results = step.call(operation, lambda value: self._as(value, given))
            else:
                tensors = [self._as(value, given) for value in step.inputs]
                joins = isinstance(operation, packed.PackedConcatenate)
                results = [operation(tensors if joins else tensors[0])]
            if not getattr(operation, "last", False):
                form = self.plan.widths[step.outputs[0]].axis
        for value, result in zip(step.outputs, results, strict=True):
            self._forms[value] = {form: result}

    def _call_copy(self, step: Step, member: int) -> list[Any]:
        operation = self._operation(step, member)
        results = step.call(operation, lambda value: self._as(value, _APART)[member])
        if learns(step.operation):
            others = [step.operation, *(self._made[step.operation, m] for m in range(member))]
            taken = {id(weight) for other in others for weight in other.trainable_weights}
            if not operation.trainable_weights or taken & set(map(id, operation.weights)):
                raise ValueError("a copy made from its configuration has no weights of its own.")
        return results

    def _operation(self, step: Step, member: int | None = None) -> Any:
        """The step's new operation. A layer with weights gives the same one at each call."""
        key = (step.operation if getattr(step.operation, "weights", None) else step, member)
        if key not in self._made:
            name = self._unique(step.name if member is None else f"{step.name}_member{member}")
            self._made[key] = self._make(step, name, member)
        return self._made[key]

    def _make(self, step: Step, name: str, member: int | None) -> Any:
        operation, way = step.operation, self.plan.ways[step]
        if way is Way.PACKED:
            return self._counterpart(step, name)
        if way is not Way.TOGETHER and not learns(operation):
            return _exact_copy(operation, name, member)
        return _fresh_copy(operation, name, member, **self._sizes(step))

    def _sizes(self, step: Step) -> dict[str, Any]:
        """The options that change with the width."""
        operation, name = step.operation, kind_of(step.operation)
        if sized := sized_layer(operation):
            return {sized[1]: self.plan.member_size(sized[0], getattr(*sized))}
        if name in ATTENTION:
            config = operation.get_config()
            keys = [key for key in ("key_dim", "value_dim", "head_dim") if config.get(key)]
            return {key: self.plan.member_size(operation, config[key]) for key in keys}
        if name == "Reshape" and self.plan.ways[step] is Way.TOGETHER:
            channels = self.members * self.plan.channels(step.inputs[0], -1)
            return {
                "target_shape": (*(size or -1 for size in step.outputs[0].shape[1:-1]), channels)
            }
        return {}

    def _counterpart(self, step: Step, name: str) -> Any:
        """The packed layer that stands for a plain one, such as `PackedDense` for `Dense`."""
        plain, kind, axis = step.operation, kind_of(step.operation), self.plan.axes[step]
        cls = getattr(packed, f"Packed{kind}")
        if kind in ("Flatten", "Concatenate"):
            return cls(self.members, axis, name=name)
        options = _options(plain, cls.options) | {"name": name}
        if kind == "LayerNormalization":
            return cls(self.members, axis, **options)
        size = getattr(plain, cls.size_name)
        width = self.members * self.plan.member_size(plain, size)
        alpha = self.plan.alpha if width == widened(size, self.plan.alpha) else width / size
        first = plain not in self.plan.own
        last = all(
            call.outputs[0] in self.plan.final
            for call in self.plan.graph.steps
            if call.operation is plain
        )
        unit = self.plan.gamma * getattr(plain, "groups", 1)
        divides = not self.plan.channels(step.inputs[0], axis) % unit and size > 1
        grouped = divides and not first and plain not in self.plan.kept
        position = {"gamma": self.plan.gamma if grouped else 1, "first": first, "last": last}
        return cls(size, alpha=alpha, num_estimators=self.members, **position, **options)


def _fresh_copy(operation: Any, name: str, member: int | None = None, **changes: Any) -> Any:
    """The same operation with new weights. Each `member` derives its own seeds from fixed ones.

    A change of `units` or `filters` reaches into wrappers such as `Bidirectional`.
    """
    if type(operation) is keras.layers.Lambda:  # its configuration would lose its globals
        shape = operation.get_config().get("output_shape")
        shape = operation.compute_output_shape if isinstance(shape, dict) else shape
        options = {"name": name, "dtype": operation.dtype_policy}
        return keras.layers.Lambda(
            operation.function, shape, operation.mask, operation.arguments, **options
        )
    with _own_classes(operation):
        config = _changed(operation.get_config(), changes, member) | {"name": name}
        if kind_of(operation):
            return type(operation).from_config(config)
        return _copy_of_own_class(operation, config, member)


def _copy_of_own_class(operation: Any, config: dict[str, Any], member: int | None) -> Any:
    """Copy a user's layer. One that is never saved often lacks `**kwargs` or a whole config."""
    kind, name = type(operation), config["name"]
    if internals.is_built_in(kind.from_config):
        parameters = inspect.signature(kind.__init__).parameters
        given = _changed(internals.constructor_arguments(operation), {}, member)
        config = {key: value for key, value in given.items() if key in parameters} | config
        if not any(each.kind is each.VAR_KEYWORD for each in parameters.values()):
            config = {key: value for key, value in config.items() if key in parameters}
    with _explained(operation):
        made = kind.from_config(config)
    made.name = name
    if is_layer(made) and "dtype" not in config:
        made.dtype_policy = operation.dtype_policy
    return made


@contextlib.contextmanager
def _explained(operation: Any) -> Iterator[None]:
    try:
        yield
    except TypeError as error:
        raise ValueError(
            f"it cannot be copied. Let {type(operation).__name__}.__init__ take **kwargs and pass "
            "them to super().__init__, and let its get_config return all its arguments."
        ) from error


def _exact_copy(operation: Any, name: str, member: int | None = None) -> Any:
    """The same operation with a copy of its frozen weights, statistics or vocabulary."""
    layers = engine.all_layers(operation) if is_layer(operation) else []
    if not any(layer.weights or hasattr(layer, "adapt") for layer in layers):
        return _fresh_copy(operation, name, member)
    with _own_classes(operation), _explained(operation):
        layer = copy.deepcopy(operation)
    layer.name = name
    return layer


def _options(layer: Any, keys: tuple[str, ...]) -> dict[str, Any]:
    """Some of a layer's options, with new initializers, which will not repeat its weights."""
    found = {key: getattr(layer, key) for key in (*keys, "activity_regularizer")}
    for key, value in found.items():
        if isinstance(value, keras.initializers.Initializer | keras.Layer):
            found[key] = type(value).from_config(value.get_config())
    return found | {"dtype": layer.dtype_policy}


def _changed(config: Any, changes: dict[str, Any], member: int | None) -> Any:
    """A nested config with these changes to its layers, and with this member's own seeds."""
    if not isinstance(config, dict):
        return config
    config = {key: _changed(value, changes, member) for key, value in config.items()}
    if member is not None and isinstance(config.get("seed"), int):
        config["seed"] = block_seed(config["seed"], member)
    if changes:
        config.pop("build_config", None)  # a wrapped layer would be built for the plain widths
    if "name" in config:  # a layer's configuration, not an initializer's
        config |= {key: value for key, value in changes.items() if key in config}
    return config


def _own_classes(operation: Any) -> Any:
    """A scope in which Keras finds the user's classes and functions without their registration."""
    return keras.saving.custom_object_scope(attributes.custom_objects(operation))
