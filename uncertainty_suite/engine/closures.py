"""Find the layers that a user's code reaches in other ways than through attributes.

A `call` may use a layer that is a global or sits in a closure, and may be compiled with
`tf.function`. A view must run its own copy of such a layer, and must not meet an old trace.
"""

import dis
import functools
import inspect
import itertools
import types
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from numbers import Number
from typing import Any

import keras
import numpy as np

_LIBRARIES = ("keras", "tensorflow", "jax", "torch", "numpy", "uncertainty_suite")
_ENTRY_POINTS = ("call", "predict_step")
_ITEMS_SEARCHED = 256  # of a list or dict, which may be a vocabulary


def is_users(code: Any) -> bool:
    """Whether a class or function comes from neither Keras, its back ends nor this package."""
    code = _uncompiled(code)
    module = getattr(code, "__globals__", {}).get("__name__") or getattr(code, "__module__", "")
    return str(module).partition(".")[0] not in _LIBRARIES


def is_function(value: Any) -> bool:
    """Whether this is a Python function, or one that a back end has compiled."""
    return isinstance(value, types.FunctionType) or _uncompiled(value) is not value


def has_own_code(layer: keras.Layer) -> bool:
    """Whether calling the layer runs anything but Keras's layers and ours."""
    if not type(layer).__module__.startswith(("keras.src.layers", "keras.src.models", "uncert")):
        return True
    functions = (x for x in vars(layer).values() if isinstance(x, types.FunctionType))
    return isinstance(layer, keras.layers.Lambda) or any(map(is_users, functions))


def own_methods(layer: keras.Layer) -> dict[str, Any]:
    """The user's methods that calling the layer may run, by name."""
    found: dict[str, Any] = {}
    names = list(_ENTRY_POINTS)
    for name in names:
        method = inspect.getattr_static(type(layer), name, None)
        if name not in found and is_function(method) and is_users(method):
            found[name] = method
            codes = (f.__code__ for f in _reach(method) if isinstance(f, types.FunctionType))
            names += (each for code in codes for each in _names(code)[1])
    return found


def names_used(layer: keras.Layer) -> set[str]:
    """All names in the user's code that calling the layer may run."""
    functions = _reach([*own_methods(layer).values(), vars(layer).get("function")])
    codes = (f.__code__ for f in functions if isinstance(f, types.FunctionType))
    return {name for code in codes for name in _names(code)[1]}


def constants(layer: keras.Layer) -> dict[str, Any]:
    """The numbers, arrays, lists and dicts among its attributes that its own code only reads."""
    names = names_used(layer)
    steps = (x for method in own_methods(layer).values() for x in _steps(method))
    names -= {step.argval for step in steps if step.opname == "STORE_ATTR"}
    writes_items = not names.isdisjoint(("append", "extend", "update", "setdefault"))
    kinds = (Number, np.ndarray) if writes_items else (Number, np.ndarray, list, dict)
    return {k: v for k, v in vars(layer).items() if k in names and isinstance(v, kinds)}


def _steps(function: Any) -> Iterator[dis.Instruction]:
    return dis.get_instructions(_uncompiled(function))


def borrowed_layers(layer: keras.Layer, ignored: Collection[str]) -> list[keras.Layer]:
    """The layers that the code of `layer` names. Its `ignored` attributes are not searched."""
    held = (value for name, value in list(vars(layer).items()) if name not in ignored)
    functions = [*own_methods(layer).values(), *filter(is_function, held)]
    return [x for x in _reach(functions) if isinstance(x, keras.Layer)]


def rebound(function: Any, replace: Callable[[Any], Any], remember: Callable[[Any], Any]) -> Any:
    """A copy of the function for a view, which uses the view's layers and is not compiled.

    A function that reaches no layer and nothing compiled is returned as it is.

    Args:
        replace: Gives the view's copy of each global or closure variable that the function names.
        remember: Gets the new function before it is filled in, since functions may call each other.
    """
    if (plain := _uncompiled(function)) is not function:
        return replace(plain)
    if not _needs_copy(function):
        return function
    scope = dict(function.__globals__)
    cells = tuple(types.CellType() for _ in function.__closure__ or ())
    copy = types.FunctionType(function.__code__, scope, None, function.__defaults__, cells)
    copy.__kwdefaults__ = function.__kwdefaults__
    remember(functools.update_wrapper(copy, function))
    named = dict(zip(function.__code__.co_freevars, cells, strict=True))
    for name, value in _references(function).items():
        value = replace(value) if _needs_copy(value) else value
        if name in named:
            named[name].cell_contents = value
        else:
            scope[name] = value
    return copy


def _needs_copy(value: Any) -> bool:
    return any(not isinstance(each, types.FunctionType) for each in _reach(value))


def _reach(start: Any) -> Iterator[Any]:
    """The layers and the user's functions, plain or compiled, that can be reached from `start`."""
    queue, seen = [start], set()
    for value in queue:
        if id(value) in seen:
            continue
        seen.add(id(value))
        if isinstance(value, keras.Layer):
            yield value
        elif isinstance(value, list | tuple | dict):
            items = value.values() if isinstance(value, dict) else value
            queue += itertools.islice(items, _ITEMS_SEARCHED)
        elif is_function(value) and is_users(value):
            yield value
            if (plain := _uncompiled(value)) is not value:
                queue.append(plain)
            else:
                queue += _references(value).values()


def _references(function: types.FunctionType) -> dict[str, Any]:
    """The values of its globals and closure, but for functions that other modules define."""
    scope = function.__globals__
    found = {
        name: scope[name]
        for name in _names(function.__code__)[0]
        if name in scope and getattr(scope[name], "__globals__", scope) is scope
    }
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # it is not assigned yet
            found[name] = cell.cell_contents
    return found


@functools.lru_cache(4096)
def _names(code: types.CodeType) -> tuple[list[str], list[str]]:
    """The globals that the code reads, and all its names, those of attributes among them."""
    read = [op.argval for op in dis.get_instructions(code) if op.opname == "LOAD_GLOBAL"]
    every = list(code.co_names)
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            read, every = read + _names(inner)[0], every + _names(inner)[1]
    return read, every


def _uncompiled(value: Any) -> Any:
    """The Python function behind a `tf.function` or a `jax.jit`; any other value as it is."""
    if hasattr(type(value), "python_function"):
        return value.python_function
    return value.__wrapped__ if type(value).__name__ == "PjitFunction" else value
