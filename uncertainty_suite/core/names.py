"""Look things up by the names that users type."""

import difflib
import re
from collections.abc import Iterable, Mapping
from typing import TypeVar

T = TypeVar("T")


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
