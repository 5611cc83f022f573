"""Ways to search a monitor's parameters."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from uncertainty_suite.core.checks import check_count, check_number
from uncertainty_suite.monitors import Monitor
from uncertainty_suite.monitors.bounds import FloatBounds, IntegerBounds, LayerSubset, ListOfBounds

Parameters = dict[str, Any]
Value = Callable[[Parameters], float]

LAYER_PARAMETERS = ("layer", "layer_indices")
MAX_GRID_POINTS = 1_000_000
_HALVINGS = 5


class Space:
    """The parameters to search, with their bounds.

    Layers come first, since the monitor's own bounds for the others may depend on the layers: it
    takes one weight for each, for example.
    """

    def __init__(self, monitor: Monitor, given: Mapping[str, Any]) -> None:
        self._monitor = monitor
        self._given = {name: bounds for name, bounds in given.items() if bounds is not None}
        self.names = sorted(given, key=lambda name: name not in LAYER_PARAMETERS)

    def bounds(self, names: Iterable[str]) -> dict[str, Any]:
        """The bounds of these parameters, at the monitor's present layers."""
        own = self._monitor.get_parameter_bounds([n for n in names if n not in self._given])
        return {name: self._given.get(name) or own[name] for name in names}

    def points(self, values: Callable[[Any], Iterable[Any]]) -> Iterator[Parameters]:
        """Yield the Cartesian product of `values(bounds)` over the parameters."""

        def extend(point: Parameters, names: list[str]) -> Iterator[Parameters]:
            if not names:
                yield point
                return
            name, rest = names[0], names[1:]
            for value in values(self.bounds([name])[name]):
                if name in LAYER_PARAMETERS and rest:
                    self._monitor.set_parameters({name: value})
                yield from extend(point | {name: value}, rest)

        return extend({}, self.names)

    def draw(self, rng: np.random.Generator) -> Parameters:
        """One random point."""
        return next(self.points(lambda bounds: [bounds.get_random_draw(rng)]))


class Search:
    """The base of the searches."""

    title: ClassVar[str]

    def accepts(self, bounds: Any) -> bool:
        """Whether this search can handle a parameter.

        Args:
            bounds: The parameter's bounds.

        Returns:
            False if it cannot move within them.
        """
        return True

    def run(self, space: Space, value: Value, rng: np.random.Generator, ceiling: float) -> None:
        """Try points. `tune` calls this, and remembers the best point.

        Args:
            space: The parameters and their bounds.
            value: The objective at a point.
            rng: The source of random draws.
            ceiling: The objective cannot exceed it, so a search may stop there.

        Raises:
            ValueError: If a grid would be too large.
        """
        raise NotImplementedError


@dataclass(frozen=True)
class RandomSearch(Search):
    """Try points that are drawn at random. It takes all kinds of bounds.

    Args:
        episodes: How many points to try.
    """

    title = "random search"
    episodes: int = 100

    def __post_init__(self) -> None:
        check_count("episodes", self.episodes)

    def run(self, space: Space, value: Value, rng: np.random.Generator, ceiling: float) -> None:
        for _ in range(self.episodes):
            value(space.draw(rng))


@dataclass(frozen=True)
class GridSearch(Search):
    """Try every combination of evenly spread values, up to a million. Lists cannot be searched so.

    Args:
        grid_count: The most values to try for each parameter.
    """

    title = "grid search"
    grid_count: int = 10

    def __post_init__(self) -> None:
        check_count("grid_count", self.grid_count)

    def accepts(self, bounds: Any) -> bool:
        return not isinstance(bounds, ListOfBounds | LayerSubset)

    def run(self, space: Space, value: Value, rng: np.random.Generator, ceiling: float) -> None:
        def values(bounds: Any) -> list[Any]:
            return bounds.get_grid_params(self.grid_count)

        sizes = (len(values(bounds)) for bounds in space.bounds(space.names).values())
        if self.grid_count > MAX_GRID_POINTS or math.prod(sizes) > MAX_GRID_POINTS:
            raise ValueError(
                f"A grid may have {MAX_GRID_POINTS:,} points, but grid_count={self.grid_count} "
                f"gives more for {', '.join(space.names)}. Lower it, or search at random."
            )
        for point in space.points(values):
            value(point)


@dataclass(frozen=True)
class GradientSearch(Search):
    """Climb from a random point, moving one numeric parameter after another.

    The slope g is measured between two probes, a tenth of the range to each side, or at the range's
    ends if those show no slope. A step is halved until it improves the objective. If there is no
    slope or no step helps, the parameter is drawn anew.

    Args:
        episodes: The most rounds over all parameters. It stops earlier once everything is caught,
            or after three steps for each parameter have changed nothing.
        learning_rate: A step is `learning_rate` · max(1 − f, 0.1) / g, with f the better probe.
    """

    title = "gradient search"
    episodes: int = 20
    learning_rate: float = 1.0

    def __post_init__(self) -> None:
        check_count("episodes", self.episodes)
        check_number("learning_rate", self.learning_rate, low=0, above=True)

    def accepts(self, bounds: Any) -> bool:
        return isinstance(bounds, FloatBounds | IntegerBounds)

    def run(self, space: Space, value: Value, rng: np.random.Generator, ceiling: float) -> None:
        point = space.draw(rng)
        current, stalls = value(point), 0
        for _ in range(self.episodes):
            for name, bounds in space.bounds(space.names).items():
                if current >= ceiling or stalls >= 3 * len(point):
                    return
                moved = self._step(point, current, name, bounds, value)
                point = point | {name: bounds.get_random_draw(rng) if moved is None else moved}
                current, previous = value(point), current
                stalls = stalls + 1 if current == previous else 0

    def _step(
        self, point: Parameters, current: float, name: str, bounds: Any, value: Value
    ) -> float | None:
        """Where the slope leads, on the scale of the bounds; None if that gains nothing."""
        logarithmic = getattr(bounds, "log", False)
        forward, back = (math.log, math.exp) if logarithmic else (float, float)
        low, high, here = map(forward, (bounds.low, bounds.high, point[name]))

        def moved(step: float) -> float:
            if isinstance(bounds, IntegerBounds):
                step = math.copysign(math.ceil(abs(step)), step)
            return bounds.clip(back(min(max(here + step, low), high)))

        for offset in ((high - low) / 10, high - low):
            left, right = moved(-offset), moved(offset)
            below, above = value(point | {name: left}), value(point | {name: right})
            if below != above and math.isfinite(above - below):
                slope = (above - below) / (forward(right) - forward(left))
                step = self.learning_rate * max(1 - max(below, above), 0.1) / slope
                step = math.copysign(min(abs(step), high - low), step)
                shorter = (moved(step / 2**halvings) for halvings in range(_HALVINGS + 1))
                return next((x for x in shorter if value(point | {name: x}) > current), None)
        return None
