"""The sets of values within which tuning searches a monitor's parameters."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from uncertainty_suite.core.checks import check_count

Seed = np.random.Generator | int | None


class Bounds(ABC):
    """The base of all bounds: a set of values to draw from, or to lay a grid over."""

    @abstractmethod
    def get_random_draw(self, rng: Seed = None) -> object:
        """Draw one value at random.

        Args:
            rng: A NumPy generator or a seed.

        Returns:
            A value within the bounds.
        """

    def get_grid_params(self, count: int) -> list[Any]:
        """Spread values evenly over the bounds.

        Args:
            count: The most values to give.

        Returns:
            Distinct values, from the first of the bounds to the last.

        Raises:
            ValueError: For bounds whose values are lists.
        """
        raise ValueError(
            f"A grid needs single values, but {type(self).__name__} gives lists. "
            "Use random search, or hold this parameter fixed."
        )


@dataclass(frozen=True)
class FloatBounds(Bounds):
    """Real numbers in a range.

    >>> FloatBounds(0, 1).get_grid_params(3)
    [0.0, 0.5, 1.0]

    Args:
        low, high: The ends of the range, both included.
        log: Spread the values by ratio, as for 1, 10 and 100. `low` must then be above 0.
    """

    low: float
    high: float
    log: bool = False

    def __post_init__(self) -> None:
        if not -np.inf < self.low <= self.high < np.inf or (self.log and self.low <= 0):
            raise ValueError(f"Expected finite low ≤ high, above 0 if log=True, got {self}.")

    def _at(self, share: float) -> float:
        """The value that lies `share` of the way from `low` to `high`."""
        if self.log:
            return self.clip(self.low ** (1 - share) * self.high**share)
        return self.clip(self.low * (1 - share) + self.high * share)

    def clip(self, value: float) -> float:
        """Move a number into the bounds.

        Args:
            value: Any number.

        Returns:
            The nearest value that the bounds hold.
        """
        return float(min(max(value, self.low), self.high))

    def get_random_draw(self, rng: Seed = None) -> float:
        return self._at(np.random.default_rng(rng).random())

    def get_grid_params(self, count: int) -> list[float]:
        return sorted({self._at(share) for share in _shares(count)})


@dataclass(frozen=True)
class IntegerBounds(Bounds):
    """Whole numbers in a range.

    >>> IntegerBounds(1, 3).get_grid_params(10)
    [1, 2, 3]

    Args:
        low, high: The ends of the range, both included.
    """

    low: int
    high: int

    def __post_init__(self) -> None:
        if not self.low <= self.high or self.low % 1 or self.high % 1:
            raise ValueError(f"Expected whole numbers low ≤ high, got {self}.")

    def _at(self, share: float) -> int:
        """The value that lies `share` of the way from `low` to `high`."""
        return self.clip(self.low + share * (self.high - self.low))

    def clip(self, value: float) -> int:
        """Move a number into the bounds.

        Args:
            value: Any number.

        Returns:
            The nearest value that the bounds hold.
        """
        return int(min(max(round(value), self.low), self.high))

    def get_random_draw(self, rng: Seed = None) -> int:
        return int(np.random.default_rng(rng).integers(self.low, self.high, endpoint=True))

    def get_grid_params(self, count: int) -> list[int]:
        return sorted({self._at(share) for share in _shares(count)})


@dataclass(frozen=True)
class UniqueList(Bounds):
    """One value out of a list.

    >>> UniqueList(["a", "b", "c"]).get_grid_params(2)
    ['a', 'c']

    Args:
        values: The choices.
    """

    values: Sequence[Any]

    def __post_init__(self) -> None:
        _check_filled(self, self.values)

    def get_random_draw(self, rng: Seed = None) -> object:
        return self.values[IntegerBounds(0, len(self.values) - 1).get_random_draw(rng)]

    def get_grid_params(self, count: int) -> list[Any]:
        places = IntegerBounds(0, len(self.values) - 1).get_grid_params(count)
        return [self.values[place] for place in places]


@dataclass(frozen=True)
class ListOfBounds(Bounds):
    """A list of fixed length, such as one weight for each layer. Only a random search takes it.

    Args:
        members: The bounds of each entry.
    """

    members: Sequence[Bounds]

    def __post_init__(self) -> None:
        _check_filled(self, self.members)

    def get_random_draw(self, rng: Seed = None) -> list[Any]:
        rng = np.random.default_rng(rng)
        return [member.get_random_draw(rng) for member in self.members]


@dataclass(frozen=True)
class LayerSubset(Bounds):
    """Some of the listed layers, at least one. Only a random search takes it.

    Args:
        layers: Their names or positions. Every subset is equally likely.
    """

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
