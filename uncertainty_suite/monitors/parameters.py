"""How a monitor declares a parameter: its default, its valid values and its search bounds."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from numbers import Integral
from typing import Any

import numpy as np

from uncertainty_suite.core.checks import check_count, check_number

Seed = np.random.Generator | int | None
Check = Callable[[str, Any], Any]
"""Takes a parameter's name and value, and returns the value to keep or raises an error."""


class Bounds(ABC):
    """A set of values to draw from at random and, for single values, to lay a grid over."""

    @abstractmethod
    def get_random_draw(self, rng: Seed = None) -> Any:
        """One value, drawn with a generator or a seed."""

    def get_grid_params(self, count: int) -> list[Any]:
        """At most `count` evenly spread values."""
        raise ValueError(
            f"A grid needs single values, but {type(self).__name__} gives lists. "
            "Use random search, or hold this parameter fixed."
        )


@dataclass(frozen=True)
class FloatBounds(Bounds):
    """Real numbers from `low` to `high`, spread evenly or, with `log`, by ratio.

    >>> FloatBounds(0, 1).get_grid_params(3)
    [0.0, 0.5, 1.0]
    """

    low: float
    high: float
    log: bool = False

    def __post_init__(self) -> None:
        if not -np.inf < self.low <= self.high < np.inf or (self.log and self.low <= 0):
            raise ValueError(f"Expected finite low ≤ high, above 0 if log=True, got {self}.")

    def at(self, share: float) -> float:
        """The value that lies `share` of the way from `low` to `high`."""
        if self.log:
            return self.clip(self.low ** (1 - share) * self.high**share)
        return self.clip(self.low * (1 - share) + self.high * share)

    def clip(self, value: float) -> float:
        """The nearest value inside the bounds."""
        return float(min(max(value, self.low), self.high))

    def get_random_draw(self, rng: Seed = None) -> float:
        return self.at(np.random.default_rng(rng).random())

    def get_grid_params(self, count: int) -> list[float]:
        return sorted({self.at(share) for share in _shares(count)})


@dataclass(frozen=True)
class IntegerBounds(Bounds):
    """Whole numbers from `low` to `high`, both included.

    >>> IntegerBounds(1, 3).get_grid_params(10)
    [1, 2, 3]
    """

    low: int
    high: int

    def __post_init__(self) -> None:
        if not self.low <= self.high or self.low % 1 or self.high % 1:
            raise ValueError(f"Expected whole numbers low ≤ high, got {self}.")

    def at(self, share: float) -> int:
        """The value that lies `share` of the way from `low` to `high`."""
        return self.clip(self.low + share * (self.high - self.low))

    def clip(self, value: float) -> int:
        """The nearest value inside the bounds."""
        return int(min(max(round(value), self.low), self.high))

    def get_random_draw(self, rng: Seed = None) -> int:
        return int(np.random.default_rng(rng).integers(self.low, self.high, endpoint=True))

    def get_grid_params(self, count: int) -> list[int]:
        return sorted({self.at(share) for share in _shares(count)})


@dataclass(frozen=True)
class UniqueList(Bounds):
    """One of the listed values.

    >>> UniqueList(["a", "b", "c"]).get_grid_params(2)
    ['a', 'c']
    """

    values: Sequence[Any]

    def __post_init__(self) -> None:
        _check_filled(self, self.values)

    def get_random_draw(self, rng: Seed = None) -> Any:
        return self.values[IntegerBounds(0, len(self.values) - 1).get_random_draw(rng)]

    def get_grid_params(self, count: int) -> list[Any]:
        places = IntegerBounds(0, len(self.values) - 1).get_grid_params(count)
        return [self.values[place] for place in places]


@dataclass(frozen=True)
class ListOfBounds(Bounds):
    """A list with one value from each member."""

    members: Sequence[Bounds]

    def __post_init__(self) -> None:
        _check_filled(self, self.members)

    def get_random_draw(self, rng: Seed = None) -> list[Any]:
        rng = np.random.default_rng(rng)
        return [member.get_random_draw(rng) for member in self.members]


@dataclass(frozen=True)
class LayerSubset(Bounds):
    """Some of the listed layers, at least one. All such subsets are equally likely."""

    layers: Sequence[str | int]

    def __post_init__(self) -> None:
        _check_filled(self, self.layers)

    def get_random_draw(self, rng: Seed = None) -> list[str | int]:
        rng = np.random.default_rng(rng)
        while not (drawn := [layer for layer in self.layers if rng.random() < 0.5]):
            pass
        return drawn


def _shares(count: int) -> list[float]:
    return np.linspace(0, 1, check_count("count", count)).tolist()


def _check_filled(bounds: Bounds, values: Sequence[Any]) -> None:
    if isinstance(values, str) or len(values) == 0:
        raise ValueError(f"{type(bounds).__name__} needs a non-empty list, got {values!r}.")


@dataclass
class Parameter:
    """A monitor's attribute. Assigning to it is the same as `set_parameters`."""

    default: Any
    bounds: Bounds | Callable[[Any], Bounds] | None
    check: Check | None
    refit: bool
    searched: bool
    follows: str | None
    name: str = field(init=False)

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __get__(self, monitor: Any, owner: type | None = None) -> Any:
        return self if monitor is None else monitor._values[self.name]

    def __set__(self, monitor: Any, value: Any) -> None:
        monitor.set_parameters({self.name: value})

    def checked(self, value: Any) -> Any:
        """`value` in plain Python types, if it is valid. None is valid where it is the default."""
        if isinstance(value, np.ndarray | np.generic):
            value = value.tolist()
        if self.check is None or (value is None and self.default is None):
            return value
        return self.check(self.name, value)


def tunable(
    default: Any,
    bounds: Bounds | Callable[[Any], Bounds] | None = None,
    check: Check | None = None,
    *,
    refit: bool = False,
    searched: bool = True,
    follows: str | None = None,
) -> Any:
    """Declare a parameter in a monitor's class body.

    Args:
        bounds: What a search may try, or a function from the fitted monitor to that.
        check: `check(name, value)` returns the value or raises. Valid values may lie
            outside `bounds`.
        refit: Whether `learn` depends on it, so that a change fits the monitor again.
        searched: Whether a search covers it without being asked to.
        follows: Another parameter, a change of which puts this one back to its default.
    """
    return Parameter(default, bounds, check, refit, searched, follows)


def number(low: float = -math.inf, high: float = math.inf, *, above: bool = False) -> Check:
    """The check for a finite number from `low` (or strictly `above` it) to `high`."""
    return lambda name, value: check_number(name, value, low, high, above=above)


positive = number(0, above=True)
percent = number(0, 100)


def list_of(check: Check) -> Check:
    """The check for a non-empty list. A single value stands for a list of one."""

    def check_list(name: str, value: Any) -> list[Any]:
        values = value if isinstance(value, list | tuple | range) else [value]
        if not values:
            raise ValueError(f"{name} must list at least one value, got {value!r}.")
        return [
            check(name, item.item() if isinstance(item, np.generic) else item) for item in values
        ]

    return check_list


def one_layer(name: str, value: Any) -> str | int:
    """The check for a layer: its name, its path or its position. A Keras layer gives its name."""
    value = getattr(value, "name", value)
    if isinstance(value, bool) or not isinstance(value, str | Integral):
        raise TypeError(f"{name} takes a layer's name, path or position, got {value!r}.")
    return value if isinstance(value, str) else int(value)


def layer_parameter(*, refit: bool) -> Any:
    """One layer. None stands for the penultimate features."""
    return tunable(
        None, lambda m: UniqueList(m.network.hidden_layers), one_layer, refit=refit, searched=False
    )


def layers_parameter(default: str | None = None) -> Any:
    """A list of layers, or "all" the hidden ones. None stands for the penultimate features."""
    return tunable(
        default,
        lambda m: LayerSubset(m.network.hidden_layers),
        lambda name, value: value if value == "all" else list_of(one_layer)(name, value),
        refit=True,
        searched=False,
    )


def per_layer(name: str, values: list[Any], layers: int) -> list[Any]:
    """One of `values` for each layer. A single value serves them all."""
    if len(values) not in (1, layers):
        raise ValueError(
            f"{name} needs one value for each of the {layers} layers in layer_indices, "
            f"got {len(values)}."
        )
    return values * (layers // len(values))
