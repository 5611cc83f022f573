"""Monitors by name, and from files."""

from typing import Any

from uncertainty_suite.compat.names import MONITOR_ALIASES
from uncertainty_suite.core.files import PathLike
from uncertainty_suite.core.registry import Registry
from uncertainty_suite.monitors import auto, confidence, distances, geometry, ranges, shaping
from uncertainty_suite.monitors.base import Monitor

_FAMILIES = (auto, confidence, shaping, distances, geometry, ranges)
_BUILT_IN = Registry[type[Monitor]](
    "monitor",
    {
        name: member
        for family in _FAMILIES
        for member in vars(family).values()
        if isinstance(member, type) and member.__module__ == family.__name__
        for name in vars(member).get("names", ())
    },
)
for alias, usual in MONITOR_ALIASES.items():
    _BUILT_IN.add(_BUILT_IN.find(usual), alias)


def names() -> list[str]:
    """The names of the built-in monitors.

    >>> names()[:3]
    ['auto', 'msp', 'maxlogit']
    """
    return _BUILT_IN.names()


def get(name: str | type[Monitor] = "auto", model: Any = None, **parameters: Any) -> Monitor:
    """Make a monitor of `model` from a name, in any letter case, or from a class."""
    if isinstance(name, type) and issubclass(name, Monitor):
        return name(model, **parameters)
    return _BUILT_IN.find(name)(model, **parameters)


def load(path: PathLike, model: Any) -> Monitor:
    """Open a saved monitor, for the model that it was fitted on and no other.

    A file holds no code, so the class of a custom monitor must be defined or imported first.
    """
    return Monitor.load(path, model)
