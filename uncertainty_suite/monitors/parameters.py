"""How a monitor declares a parameter: its default, its valid values and its search bounds."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from numbers import Integral
from typing import Any, TypeVar, cast

import numpy as np

from uncertainty_suite.core.checks import check_number
from uncertainty_suite.monitors.bounds import Bounds, LayerSubset, UniqueList

Value = TypeVar("Value")
Check = Callable[[str, Any], Any]
"""Takes a parameter's name and value, and returns the value to keep or raises an error."""


@dataclass
class Parameter:
    """A declared parameter of a monitor. Assigning to it calls `set_parameters`."""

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
    default: Value,
    bounds: Bounds | Callable[[Any], Bounds] | None = None,
    check: Check | None = None,
    *,
    refit: bool = False,
    searched: bool = True,
    follows: str | None = None,
) -> Value:
    """Declare a parameter in the body of a monitor's class.

    The constructor then takes it, it is saved, and tuning can search it. With an annotation,
    editors offer it too.

    >>> import uncertainty_suite as us
    >>> class Flattened(us.monitors.Monitor):
    ...     power: float = tunable(2.0, us.monitors.FloatBounds(1, 4))
    ...
    ...     def score(self, logits):
    ...         return -(abs(logits) ** self.power).sum(axis=1)

    Args:
        default: Its value unless another is given.
        bounds: What a search may try, or a function that gets the fitted monitor and returns that.
        check: `check(name, value)` returns the value to keep, or raises an error. Valid values may
            lie outside `bounds`.
        refit: Whether `learn` depends on it, so that a change fits the monitor again.
        searched: Whether tuning searches it without being asked to.
        follows: Another parameter, a change of which puts this one back to its default.

    Returns:
        The declaration. On a monitor, the attribute reads as the parameter's present value.
    """
    return cast(Value, Parameter(default, bounds, check, refit, searched, follows))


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
