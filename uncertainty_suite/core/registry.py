"""Find things by the names that users type, and that files hold."""

import difflib
import importlib
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any, Generic, TypeVar

T = TypeVar("T")


class Registry(Generic[T]):
    """Classes or objects of one kind, each under one or more names.

    >>> kinds = Registry("number")
    >>> kinds.add(float, "float", "real")
    >>> kinds.find("Real"), kinds.names()
    (<class 'float'>, ['float'])

    Args:
        what: What error messages call an entry.
        entries: The first entries, by name.
    """

    def __init__(self, what: str, entries: Mapping[str, T] | None = None) -> None:
        self._what = what
        self._entries = dict(entries or {})

    def add(self, entry: T, *names: str, replace: bool = False) -> None:
        """Enter a class or an object under its names, the usual one first.

        Defining a class again, as notebooks do, replaces it. The names of other classes are
        refused, unless `replace` is set.
        """
        taken = {} if replace else {key.casefold(): each for key, each in self._entries.items()}
        for name in names:
            known = taken.get(name.casefold(), entry)
            if _origin(known) != _origin(entry):
                raise ValueError(f"The name {name!r} already belongs to {known!r}. Choose another.")
        self._entries.update(dict.fromkeys(names, entry))

    def find(self, name: str) -> T:
        """The entry of that name, whatever the letter case, or an error that lists the names."""
        return lookup(name, self._entries, self._what)

    def get(self, name: str) -> T | None:
        """The entry of exactly that name, or None."""
        return self._entries.get(name)

    def names(self) -> list[str]:
        """The usual name of each entry."""
        usual: dict[int, str] = {}
        for name, entry in self._entries.items():
            usual.setdefault(id(entry), name)
        return list(usual.values())

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)


def lookup(name: str, table: Mapping[str, T], what: str) -> T:
    """Return `table[name]` whatever the letter case, or raise an error that lists the names."""
    if not isinstance(name, str):
        raise TypeError(f"Expected the name of a {what}, got {name!r}. Names: {', '.join(table)}.")
    if name in table:
        return table[name]
    folded = {key.casefold(): key for key in table}
    wanted = name.strip().casefold()
    if wanted in folded:
        return table[folded[wanted]]
    close = difflib.get_close_matches(wanted, folded, n=1)
    hint = f" Did you mean {folded[close[0]]!r}?" if close else ""
    raise ValueError(f"Unknown {what} {name!r}.{hint} Choose from: {', '.join(table)}.")


def spelling(name: str, names: Iterable[str], what: str) -> str:
    """Return the one of `names` that `name` stands for, as `lookup` finds it."""
    return lookup(name, {each: each for each in names}, what)


def plain_name(name: object) -> str:
    """A name without case or punctuation, so that `Fashion-MNIST` is `fashionmnist`."""
    return re.sub(r"[\W_]", "", str(name).casefold())


def lazy_attributes(
    package: str, names: Collection[str], homes: Mapping[str, str]
) -> Callable[[str], Any]:
    """Return a package's `__getattr__`, which imports its public names on first use.

    A name is a submodule, unless it has a home in one. A home that starts with a dot lies beside
    the package.
    """

    def load(name: str) -> Any:
        if name not in names:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        module = importlib.import_module(f".{homes.get(name, name)}", package)
        return getattr(module, name) if name in homes else module

    return load


def _origin(entry: Any) -> tuple[str, str]:
    kind = entry if isinstance(entry, type) else type(entry)
    return kind.__module__, kind.__qualname__
