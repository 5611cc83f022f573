"""Monitors by name, and from files."""

from collections.abc import Iterator
from typing import Any

from uncertainty_suite.core.files import PathLike
from uncertainty_suite.core.names import lookup
from uncertainty_suite.core.storage import load_state
from uncertainty_suite.monitors import (
    auto,
    clusters,
    confidence,
    geometry,
    gradients,
    mahalanobis,
    neighbours,
    ranges,
    shaping,
)
from uncertainty_suite.monitors.base import FORMAT, Monitor

_FAMILIES = (
    auto,
    confidence,
    gradients,
    shaping,
    neighbours,
    mahalanobis,
    geometry,
    ranges,
    clusters,
)
_BUILT_IN: dict[str, type[Monitor]] = {
    name: member
    for family in _FAMILIES
    for member in vars(family).values()
    if isinstance(member, type) and member.__module__ == family.__name__
    for name in vars(member).get("names", ())
}


def names() -> list[str]:
    """The names of the built-in monitors.

    >>> names()[:3]
    ['auto', 'msp', 'maxlogit']
    """
    return [name for name, kind in _BUILT_IN.items() if name == kind.names[0]]


def get(name: str | type[Monitor] = "auto", model: Any = None, **parameters: Any) -> Monitor:
    """Make a monitor of `model` from a name, in any letter case, or from a class."""
    if isinstance(name, type) and issubclass(name, Monitor):
        return name(model, **parameters)
    return lookup(name, _BUILT_IN, "monitor")(model, **parameters)


def load(path: PathLike, model: Any) -> Monitor:
    """Open a saved monitor, for the model that it was fitted on and no other.

    A file holds no code, so the class of a custom monitor must be defined or imported first.
    """
    state = load_state(path, *FORMAT)
    monitor = _saved_class(state["class"], state["module"])(model, **state["parameters"])
    if monitor.network.fingerprint() != state["model"]:
        raise ValueError(
            f"The monitor in {path} belongs to another model, or to this one before its weights "
            "changed. Pass the model that it was fitted on, or fit a new monitor."
        )
    monitor._restore(state["learned"])
    return monitor


def _saved_class(name: str, module: str) -> type[Monitor]:
    """The newest subclass of that name; one from the same module, if there are several."""
    ours = module.startswith(f"{__package__}.")
    found = [
        kind
        for kind in _subclasses(Monitor)
        if kind.__name__ == name and kind.__module__.startswith(f"{__package__}.") == ours
    ]
    if not found:
        raise ValueError(
            f"This file holds a monitor of the class {name}, from {module}, which is not defined "
            "here. Import or define that class first."
        )
    return ([kind for kind in found if kind.__module__ == module] or found)[-1]


def _subclasses(base: Any) -> Iterator[type[Monitor]]:
    for kind in base.__subclasses__():
        yield kind
        yield from _subclasses(kind)
