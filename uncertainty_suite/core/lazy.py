"""Public names that are imported on first use."""

import importlib
from collections.abc import Callable, Collection, Mapping
from typing import Any


def lazy_attributes(
    package: str, names: Collection[str], homes: Mapping[str, str]
) -> Callable[[str], Any]:
    """Return a package's `__getattr__`. A name is a submodule, unless it has a home in one."""

    def load(name: str) -> Any:
        if name not in names:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        module = importlib.import_module(f"{package}.{homes.get(name, name)}")
        return getattr(module, name) if name in homes else module

    return load
