"""The sets of values within which tuning searches a monitor's parameters."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from uncertainty_suite.core.checks import check_count

Seed = np.random.Generator | int | None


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
