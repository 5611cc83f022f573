"""New layers made after a plain model's, which is left as it was."""

import copy
import inspect
from typing import Any

import keras

from uncertainty_suite import engine
from uncertainty_suite.layers.packed.base import block_seed
from uncertainty_suite.models.packed import kinds


def fresh(operation: Any, name: str, member: int | None = None, **changes: Any) -> Any:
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
        return type(operation).from_config(config)


def kept(operation: Any, name: str, member: int | None = None) -> Any:
    """The same operation with a copy of its frozen weights, statistics or vocabulary."""
    if not any(layer.weights or hasattr(layer, "adapt") for layer in _layers(operation)):
        return fresh(operation, name, member)
    with _own_classes(operation):
        layer = copy.deepcopy(operation)
    layer.name = name
    return layer


def options(layer: Any, keys: tuple[str, ...]) -> dict[str, Any]:
    """Some of a layer's options, with new initializers, which will not repeat its weights."""
    found = {key: getattr(layer, key) for key in (*keys, "activity_regularizer")}
    for key, value in found.items():
        if isinstance(value, keras.initializers.Initializer | keras.Layer):
            found[key] = type(value).from_config(value.get_config())
    return found | {"dtype": layer.dtype_policy}


def _changed(config: Any, changes: dict[str, Any], member: int | None) -> Any:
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


def _layers(operation: Any) -> list[Any]:
    return engine.all_layers(operation) if kinds.is_layer(operation) else []


def _own_classes(operation: Any) -> Any:
    """A scope in which Keras finds the user's classes and functions without their registration."""
    found = {}
    for layer in _layers(operation):
        for each in (layer, *vars(layer).values()):
            named = each if inspect.isfunction(each) else type(each)
            serialised = inspect.isfunction(each) or hasattr(each, "get_config")
            if serialised and not named.__module__.startswith("keras."):
                found[named.__name__] = named
    return keras.saving.custom_object_scope(found)
