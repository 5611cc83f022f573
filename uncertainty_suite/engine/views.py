"""A model's tree of layers, and copies of it that share its weights and can be changed freely."""

import inspect
import itertools
import operator
import types
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import keras
import numpy as np

from uncertainty_suite.engine import closures, internals

Customise = Callable[[keras.Layer, keras.Layer], None]

_ITEMS_COMPARED = 256
# The attributes that `compile` and `fit` set on a model. None of them changes its outputs.
_TRAINER_STATE = {
    *("compiled", "history", "loss", "optimizer", "steps_per_execution", "training"),
    *("stop_evaluating", "stop_predicting", "stop_training"),
    *("predict_function", "test_function", "train_function"),
}


def walk(model: keras.Layer, borrowed: bool = False) -> Iterator[tuple[str, keras.Layer]]:
    """Yield `(path, layer)` once for each layer inside `model`, a parent before its children.

    A path joins the names below `model` with "/", as in "backbone/block_1/dropout". With
    `borrowed`, there follow the layers that its code reaches through globals and closures.
    """
    seen, found = {id(model)}, [("", model)]

    def below(prefix: str, layers: list[keras.Layer]) -> Iterator[tuple[str, keras.Layer]]:
        for layer in layers:
            if id(layer) not in seen:
                seen.add(id(layer))
                found.append((f"{prefix}{layer.name}/", layer))
                yield prefix + layer.name, layer
                yield from below(f"{prefix}{layer.name}/", internals.children(layer))

    yield from below("", internals.children(model))
    for prefix, layer in found if borrowed else ():
        yield from below(prefix, closures.borrowed_layers(layer, _TRAINER_STATE))


def all_layers(model: keras.Layer, borrowed: bool = False) -> list[keras.Layer]:
    """`model` itself, then the layers that `walk` yields."""
    return [model, *(layer for _, layer in walk(model, borrowed))]


def view(
    model: keras.Layer, customise: Customise | None = None, pinned: bool = True
) -> keras.Layer:
    """Return a copy of `model` that shares its weights.

    Args:
        customise: Is called with `(original, copy)` for each layer, and then for its parent.
        pinned: Whether each layer runs in inference mode, whatever `training` it is called with.
            Without that, Keras lets one layer's `training=True` leak to the layers after it.
    """
    copies: dict[int, Any] = {}

    def copy_of(value: Any) -> Any:
        if id(value) in copies:
            return copies[id(value)]
        if isinstance(value, keras.Layer) or internals.is_torch_module(value):
            return copy_layer(value)
        if isinstance(value, types.MethodType) and isinstance(value.__self__, keras.Layer):
            return types.MethodType(copy_of(value.__func__), copy_of(value.__self__))
        if closures.is_function(value):
            return closures.rebound(value, copy_of, partial(copies.setdefault, id(value)))
        if isinstance(value, dict):
            items = {key: copy_of(item) for key, item in value.items()}
            same = type(value) is not dict and all(items[key] is value[key] for key in items)
            return value if same else items
        if isinstance(value, list):
            return [copy_of(item) for item in value]
        if isinstance(value, tuple) and any(isinstance(x, _CONTAINERS) for x in value):
            return getattr(value, "_make", tuple)(map(copy_of, value))
        return value

    def copy_layer(layer: Any) -> Any:
        copy = copies[id(layer)] = object.__new__(type(layer))
        state = list(vars(layer).items())
        vars(copy).update({k: v if k in _TRAINER_STATE else copy_of(v) for k, v in state})
        if not isinstance(layer, keras.Layer):
            return copy
        for name, method in closures.own_methods(layer).items():
            if name not in vars(copy) and (changed := copy_of(method)) is not method:
                vars(copy)[name] = types.MethodType(changed, copy)
        internals.adapt_copy(copy, copy_of)
        if pinned:
            pin_training(copy, lambda: False)
        return copy

    root = copy_of(model)
    if customise is not None:
        for layer in reversed(all_layers(model, borrowed=True)):
            customise(layer, copy_of(layer))
    return root


_CONTAINERS = (keras.Layer, list, tuple, dict)


def override(copy: keras.Layer, **attributes: Any) -> None:
    """Set attributes, such as `call` or `activation`, on a layer of a view."""
    vars(copy).update(attributes)


def wrap_call(copy: keras.Layer, wrapper: Callable[..., Any]) -> None:
    """Make a layer of a view compute `wrapper(call, *args, **kwargs)` in place of `call(...)`."""
    name = "quantized_call" if getattr(copy, "quantization_mode", None) else "call"
    call = getattr(copy, name)
    override(copy, **{name: lambda *args, **kwargs: wrapper(call, *args, **kwargs)})


def observing(observe: Callable[..., None]) -> Customise:
    """Make a view call `observe(layer, arguments, outputs)` after each call of a layer."""

    def observed(layer: keras.Layer, call: Any, /, *args: Any, **kwargs: Any) -> Any:
        outputs = call(*args, **kwargs)
        observe(layer, (args, kwargs), outputs)
        return outputs

    return lambda layer, copy: wrap_call(copy, partial(observed, layer))


def pin_training(copy: keras.Layer, training: Callable[[], bool]) -> None:
    """Make a layer of a view take its `training` flag from `training()`, and from nowhere else."""
    call = getattr(copy.call, "unpinned", copy.call)
    signature = inspect.signature(call)
    if "training" not in signature.parameters:
        return

    def pinned(*args: Any, **kwargs: Any) -> Any:
        bound = signature.bind(*args, **kwargs)
        bound.arguments["training"] = training()
        return call(*bound.args, **bound.kwargs)

    vars(pinned)["unpinned"] = call
    override(copy, call=pinned)


class Structure:
    """A record of a model's layers and settings, which tells when the user has changed them.

    A view copies the settings, so it must be made again once a layer, a variable or a setting has
    been replaced: after a dropout rate was set, say, or after `adapt`. It shares the variables, so
    new values of the weights do not count.

    Attributes:
        layers: The model, its layers, and those that they borrow.
    """

    def __init__(self, model: keras.Layer) -> None:
        self.layers = all_layers(model, borrowed=True)
        preprocessor = getattr(model, "preprocessor", None)  # a KerasHub task's, outside its graph
        beside = all_layers(preprocessor) if isinstance(preprocessor, keras.Layer) else []
        self._parts = [x for layer in self.layers + beside for x in internals.with_modules(layer)]
        own_code = filter(closures.has_own_code, self.layers)
        constants = (x for layer in own_code for x in closures.constants(layer).values())
        self._editable = [x for x in constants if isinstance(x, np.ndarray | list | dict)]
        self._contents = [*map(_content, self._editable)]
        self._attributes = self._all_attributes()
        self._settings = self._all_settings()

    def is_current(self) -> bool:
        """Whether the model is still as it was. It is quick unless some attribute was assigned."""
        if [*map(_content, self._editable)] != self._contents:
            return False
        attributes = self._all_attributes()
        if _identical(attributes, self._attributes):
            return True
        if not _identical(self._all_settings(), self._settings):
            return False
        self._attributes = attributes
        return True

    def _all_attributes(self) -> list[Any]:
        found: list[Any] = []
        for part in self._parts:
            found += vars(part).values()
            found += internals.tracked_layers(part)
        return found

    def _all_settings(self) -> list[Any]:
        found: list[Any] = []
        for part in self._parts:
            ignored = _TRAINER_STATE if isinstance(part, keras.Model) else {"training"}
            for name, value in list(vars(part).items()):
                is_public = name[0] != "_" and name not in ignored
                if is_public or isinstance(value, float | keras.Layer):
                    found.append(value)
            if isinstance(part, keras.Layer):
                found += (*internals.children(part), *internals.own_variables(part))
                found += (part.dtype_policy, getattr(part, "run_eagerly", None))
        return found


def _content(value: Any) -> Any:
    """A value that changes if an array, list or dict is edited in place. It reads only a part."""
    if isinstance(value, np.ndarray):
        return value.flat[:: max(1, value.size // _ITEMS_COMPARED)].tobytes()
    if isinstance(value, list | dict):
        items = value.values() if isinstance(value, dict) else value
        return [*map(_content, itertools.islice(items, _ITEMS_COMPARED))]
    return repr(value) if isinstance(value, int | float | str) else None


def _identical(first: list[Any], second: list[Any]) -> bool:
    """Whether two lists hold the same objects, or else equal numbers and strings."""
    return len(first) == len(second) and (
        all(map(operator.is_, first, second))
        or all(
            a is b or (type(a) is type(b) and type(a) in (int, float, str) and a == b)
            for a, b in zip(first, second, strict=True)
        )
    )
