"""Copies of a model's layer tree that share its weights and can be changed freely."""

import inspect
import types
from collections.abc import Callable, Iterator
from typing import Any

import keras

from uncertainty_suite.engine import internals

Customise = Callable[[keras.Layer, keras.Layer], None]


def walk(model: keras.Layer) -> Iterator[tuple[str, keras.Layer]]:
    """Yield `(path, layer)` once for each layer inside `model`, a parent before its children.

    A path joins the names below `model` with "/", as in "backbone/block_1/dropout".
    """
    seen = {id(model)}

    def below(parent: keras.Layer, prefix: str) -> Iterator[tuple[str, keras.Layer]]:
        for layer in internals.children(parent):
            if id(layer) not in seen:
                seen.add(id(layer))
                yield prefix + layer.name, layer
                yield from below(layer, f"{prefix}{layer.name}/")

    return below(model, "")


def all_layers(model: keras.Layer) -> list[keras.Layer]:
    """`model` itself, then the layers that `walk` yields."""
    return [model, *(layer for _, layer in walk(model))]


def view(model: keras.Layer, customise: Customise | None = None) -> keras.Layer:
    """Return a copy of `model` that shares its weights and always runs in inference mode.

    Keras lets one layer's `training=True` leak to the layers after it, so each copy ignores the
    flag that it is given. `customise(original, copy)` is called for the model and each layer in it.
    """
    copies: dict[int, keras.Layer] = {}

    def copy_of(value: Any) -> Any:
        if isinstance(value, keras.Layer):
            return copies[id(value)] if id(value) in copies else copy_layer(value)
        if isinstance(value, types.MethodType) and isinstance(value.__self__, keras.Layer):
            return types.MethodType(value.__func__, copy_of(value.__self__))
        if isinstance(value, dict):
            items = {key: copy_of(item) for key, item in value.items()}
            same = type(value) is not dict and all(items[key] is value[key] for key in items)
            return value if same else items
        if isinstance(value, list):
            return [copy_of(item) for item in value]
        if isinstance(value, tuple) and any(isinstance(x, _CONTAINERS) for x in value):
            return getattr(value, "_make", tuple)(map(copy_of, value))
        return value

    def copy_layer(layer: keras.Layer) -> keras.Layer:
        copy = copies[id(layer)] = object.__new__(type(layer))
        vars(copy).update({name: copy_of(value) for name, value in list(vars(layer).items())})
        if isinstance(layer, internals.Functional):
            internals.route_nodes(copy, copy_of)
        pin_training(copy, lambda: False)
        return copy

    root = copy_of(model)
    if customise is not None:
        for layer in all_layers(model):
            customise(layer, copy_of(layer))
    return root


_CONTAINERS = (keras.Layer, list, tuple, dict)


def observed_view(model: keras.Layer, observe: Callable[..., None]) -> keras.Layer:
    """A view that calls `observe(layer, arguments, outputs)` after each call of it or a layer."""

    def customise(layer: keras.Layer, copy: keras.Layer) -> None:
        call = copy.call

        def observed(*args: Any, **kwargs: Any) -> Any:
            outputs = call(*args, **kwargs)
            observe(layer, (args, kwargs), outputs)
            return outputs

        override(copy, call=observed)

    return view(model, customise)


def override(copy: keras.Layer, **attributes: Any) -> None:
    """Set attributes, such as `call` or `activation`, on a layer of a view."""
    vars(copy).update(attributes)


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


def view_marks(model: keras.Layer) -> list[Any]:
    """Values that change when a view of `model` goes stale.

    That is when a layer, a weight or a public attribute is replaced: a rate that was set, or the
    statistics and tables that `adapt` leaves. New values of weights do not count.
    """
    marks: list[Any] = []
    for layer in all_layers(model):
        marks += (id(layer), *map(id, internals.own_variables(layer)))
        ignored = _TRAINER_STATE if isinstance(layer, keras.Model) else {"training"}
        marks += (
            value if type(value) in (bool, int, float, str) else id(value)
            for name, value in list(vars(layer).items())
            if name[0] != "_" and name not in ignored
        )
    return marks


_TRAINER_STATE = {
    *("compiled", "history", "loss", "optimizer", "steps_per_execution", "training"),
    *("stop_evaluating", "stop_predicting", "stop_training"),
    *("predict_function", "test_function", "train_function"),
}
