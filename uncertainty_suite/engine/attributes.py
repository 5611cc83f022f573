"""What a Keras object holds in its attributes, which Keras saves whether or not it tracks it."""

import dis
import inspect
import types
from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any

import keras

from uncertainty_suite.engine import internals

# Their objects hold nothing of the user's, unless they have a configuration.
_FRAMEWORKS = {"builtins", "jax", "jaxlib", "keras", "numpy", "tensorflow", "torch"}


def held_by(root: Any) -> Iterator[Any]:
    """`root`, then each function, class and configurable object that it holds, nearest first."""
    queue, seen = deque([root]), {}
    while queue:
        if id(value := queue.popleft()) in seen:
            continue
        seen[id(value)] = value
        if isinstance(value, type | types.FunctionType):
            yield value
        elif isinstance(value, Mapping | list | tuple | set):
            queue.extend(value.values() if isinstance(value, Mapping) else value)
        elif hasattr(type(value), "get_config"):
            yield value
            queue.extend(getattr(value, "__dict__", {}).values())
            if isinstance(value, keras.Model):
                queue.append(internals.compile_arguments(value))
        elif type(value).__module__.partition(".")[0] not in _FRAMEWORKS:
            queue.extend(getattr(value, "__dict__", {}).values())


def custom_objects(root: Any) -> dict[str, Any]:
    """The classes and functions in `root` that are not Keras's, by their names in a file."""
    found: dict[str, Any] = {}
    for value in held_by(root):
        code = value if inspect.isclass(value) or inspect.isfunction(value) else type(value)
        if not str(code.__module__).startswith("keras."):
            found.setdefault(keras.saving.get_registered_name(code), code)
    return found


def assigned_by(kind: type, method: str) -> set[str]:
    """The attributes that a model's own method assigns, with the own methods that it calls."""
    below = (cls for cls in kind.__mro__ if cls not in keras.Model.__mro__)
    own = [vars(cls) for cls in below if not internals.is_built_in(cls)]
    assigned, methods = set(), [method]
    for name in methods:
        for function in (each[name] for each in own if inspect.isfunction(each.get(name))):
            for step in dis.get_instructions(inspect.unwrap(function)):
                if step.opname == "STORE_ATTR" or step.argval == "setattr":
                    assigned.add(step.argval)
                elif step.opname in ("LOAD_ATTR", "LOAD_METHOD") and step.argval not in methods:
                    methods.append(step.argval)
    return assigned
