"""Build the packed network that a plan describes."""

from collections import Counter
from typing import Any

import keras
from keras import tree

from uncertainty_suite.core.trees import Tree
from uncertainty_suite.engine import internals
from uncertainty_suite.layers import packed
from uncertainty_suite.layers.packed.weighted import widened
from uncertainty_suite.models.packed import copies, kinds
from uncertainty_suite.models.packed.graph import Step, Value
from uncertainty_suite.models.packed.plan import ATTENTION, Plan, Way

_SHARED, _APART, _ROWS = "shared", "apart", 0


class Rebuild:
    """The `inputs` and `outputs` of the packed network; the outputs have the members as rows.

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
        if kinds.learns(step.operation):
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
        if way is not Way.TOGETHER and not kinds.learns(operation):
            return copies.kept(operation, name, member)
        return copies.fresh(operation, name, member, **self._sizes(step))

    def _sizes(self, step: Step) -> dict[str, Any]:
        """The options that change with the width."""
        operation, name = step.operation, kinds.kind(step.operation)
        if sized := kinds.sized(operation):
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
        plain, kind, axis = step.operation, kinds.kind(step.operation), self.plan.axes[step]
        cls = getattr(packed, f"Packed{kind}")
        if kind in ("Flatten", "Concatenate"):
            return cls(self.members, axis, name=name)
        options = copies.options(plain, cls.options) | {"name": name}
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
