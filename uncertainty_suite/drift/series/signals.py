"""Turns each kind of change in a series into a change of level in a signal of its own."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from scipy import ndimage

from uncertainty_suite.drift.series.cycles import strongest_cycle

_MOST_CYCLES = 3
_SHORTEST_FOR_CYCLES = 20
_NEARBY = 31
_SPIKE = 4.0
_VISIBLE = 0.1  # a change under this share of the usual spread within a window is ignored
_TAIL_INDEX, _TAIL_PRIOR = 2.5, 3.0  # assume heavy tails, as if three steps had shown them


@dataclass(frozen=True)
class Signal:
    """Values whose means over blocks are tested for a change.

    Attributes:
        name: What has changed, if this signal has.
        floor: The standard deviation of a noise that is taken to lie on the values. Without it,
            a stretch with no noise would make the least change infinitely clear.
        block: The fewest values to average.
        is_size: Whether the means are compared by their logs.
        shocks: For a level: what it costs to call each step a shock of a random walk.
    """

    name: str
    values: np.ndarray
    floor: float
    block: int = 1
    is_size: bool = False
    shocks: np.ndarray | None = None


@dataclass(frozen=True)
class Column:
    """A stretch of one column, with its gaps bridged.

    Attributes:
        floor: The size of what is mere rounding, or too small to see.
        cycles: The part of the values that is known to repeat.
    """

    values: np.ndarray
    gaps: np.ndarray
    floor: float
    cycles: np.ndarray

    @classmethod
    def of(cls, values: np.ndarray, window: int) -> Self:
        """Scale a whole column to steps of about 1, as logs if its steps grow with its level."""
        gaps, clock = np.isnan(values), np.arange(len(values))
        values = (
            np.zeros(len(values)) if gaps.all() else np.interp(clock, clock[~gaps], values[~gaps])
        )
        if np.ptp(values) <= 1e-13 * np.abs(values).max():
            return cls(np.zeros(len(values)), gaps, 0.0, np.zeros(len(values)))
        if values.min() > 0 and _prefers_logs(values):
            values = np.log(values)
        values = (values - np.median(values)) / np.abs(np.diff(values)).mean()
        steps = np.abs(np.diff(values))
        moves = steps[steps > 0]
        rounding = np.median(moves) * (1 - len(moves) / len(steps)) / 2
        spread = np.median(values[: len(values) // window * window].reshape(-1, window).std(axis=1))
        floor = max(_VISIBLE * spread, min(rounding, np.sqrt(np.mean(steps**2))))
        return cls(values, gaps, floor, np.zeros(len(values)))

    def part(self, times: slice) -> Self:
        """Some of the times."""
        return replace(
            self, values=self.values[times], gaps=self.gaps[times], cycles=self.cycles[times]
        )

    def signals(self, longest: float, block: int) -> tuple[Self, list[Signal]]:
        """The signals of this stretch, and the column with the cycles that were found in it.

        Args:
            longest: See `strongest_cycle`.
            block: The fewest values from which to measure a spread or a correlation.
        """
        signals, cycles = [], np.zeros(len(self.values))
        if self.gaps.any():
            signals.append(Signal("missing", self.gaps + 0.2, 0.4, is_size=True))
        if not np.ptp(self.values) or self.gaps.mean() > 0.9:
            return self, signals
        for _ in range(_MOST_CYCLES if len(self.values) >= _SHORTEST_FOR_CYCLES else 0):
            if (cycle := strongest_cycle(self.values - cycles, longest)) is None:
                break
            cycles = cycles + cycle.values
            own, rest = (np.diff(x, prepend=x[0]) for x in (cycle.values, self.values - cycles))
            length = round(cycle.period * np.ceil(block / cycle.period))
            size = max(np.mean(own**2), np.mean(np.diff(cycles) ** 2))
            signals.append(Signal("cycle", own * rest / size, 0.05 * length**0.5, length))
        if _roughness(self.values - self.cycles) < _roughness(self.values - cycles):
            cycles = self.cycles  # a longer stretch showed them better
        level = _without_spikes(self.values - cycles, 3 * self.floor)
        errors = _prediction_errors(level)
        sizes = np.abs(errors) + self.floor / 2
        units = errors / ndimage.uniform_filter1d(sizes, _NEARBY)
        earlier = np.convolve(units, [0, 0, 1, 1, 1, 1])[: len(units)] / 2
        signals += [
            Signal("level", level, self.floor, shocks=_shock_costs(level)),
            Signal("spread", sizes, 0.3, block, is_size=True),
            Signal("autocorrelation", units * np.r_[0, units[:-1]], 0.5, block),
            Signal("autocorrelation", units * earlier, 0.5, block),
        ]
        return replace(self, cycles=cycles), signals


def _roughness(values: np.ndarray) -> float:
    steps = np.diff(values)
    return float(np.abs(steps - np.median(steps)).mean())


def _prefers_logs(values: np.ndarray) -> bool:
    """Whether the logs of the values fit better, by Box and Cox's test with Laplace steps."""
    logs = np.log(values)
    logged = _roughness(logs) * np.exp(logs.mean() + 0.01 + 1 / len(values))
    return bool(logged < _roughness(values))


def _without_spikes(values: np.ndarray, least: float) -> np.ndarray:
    """Cut off values that stand far out, alone or in pairs, but none by less than `least`."""
    trend = np.median(np.diff(values)) * np.arange(len(values))
    level = trend + ndimage.median_filter(values - trend, 5, mode="mirror")
    excess = values - level
    for _ in range(3):
        limit = np.maximum(least, _SPIKE * ndimage.uniform_filter1d(np.abs(excess), _NEARBY))
        excess = excess.clip(-limit, limit)
    return level + excess


def _prediction_errors(values: np.ndarray) -> np.ndarray:
    """The errors of predicting each value from the two before it, less their running median."""
    padded = np.pad(values, (2, 0), mode="reflect", reflect_type="odd")
    lagged = np.stack([padded[2:], padded[1:-1], padded[:-2]])
    lagged -= lagged.mean(axis=1, keepdims=True)
    gram = lagged @ lagged.T
    errors = lagged[0] - np.linalg.lstsq(gram[1:, 1:], gram[1:, 0])[0] @ lagged[1:]
    errors[:2] = errors[3:1:-1]
    return errors - ndimage.median_filter(errors, _NEARBY)


def _shock_costs(values: np.ndarray) -> np.ndarray:
    """For each step, −2 log of the chance of so large a one, judging by the other steps.

    Beyond the largest twentieth that is Hill's estimate of a power law, with its uncertainty. A
    series whose steps clearly undo each other is no random walk, which adds to the cost.
    """
    steps = np.diff(values, prepend=values[0])
    steps -= np.median(steps)
    sizes, count = np.abs(steps), int(np.clip(len(steps) // 20, 5, 50))
    start = max(np.partition(sizes, -count - 1)[-count - 1], 1e-6)
    beyond = np.log(np.maximum(sizes / start, 1))
    others = beyond.sum() - beyond + _TAIL_PRIOR / _TAIL_INDEX
    costs = 2 * np.log(len(steps) / count) + 2 * (count + _TAIL_PRIOR) * np.log1p(beyond / others)
    steps = steps.clip(-start, start)
    undoing = -(steps[1:] @ steps[:-1]) / (steps @ steps + 1e-300)
    return costs + len(steps) * max(0.0, undoing - 0.15) ** 2
