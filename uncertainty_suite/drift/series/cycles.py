"""Finds the cycles of a series, of any shape and of periods that need not be whole.

It works on the steps between values, where a trend is a constant and a jump is one outlier.
"""

from typing import NamedTuple

import numpy as np
from scipy import fft, ndimage

_FEWEST_CYCLES = 2.5
_ALWAYS_A_CYCLE = 7  # repeats
_PADDING = 4
_NEIGHBOURS = 31
_PEAK_ABOVE_CHANCE = 5.0
_HARMONIC = 3.0  # a harmonic counts if it has this many times the power of its neighbours
_SAME_STEPS = 0.55  # two equal jumps reach a correlation of 0.5
_MOST_HARMONICS = 60
_MOST_VALUES = 2 * 10**7


class Cycle(NamedTuple):
    """A period, and what the cycle adds to the series at each time."""

    period: float
    values: np.ndarray


def strongest_cycle(values: np.ndarray, longest: float) -> Cycle | None:
    """The strongest cycle, if there is one. A period above `longest` must come seven times."""
    steps = np.diff(values)
    steps -= steps.mean()
    length = fft.next_fast_len(_PADDING * len(steps), real=True)
    power = np.abs(fft.rfft(steps, length)) ** 2
    usual = ndimage.median_filter(power[::_PADDING], _NEIGHBOURS, mode="mirror") / np.log(2)
    excess = power / (np.repeat(usual, _PADDING)[: len(power)] + 1e-12 * power.max() + 1e-300)
    frequencies = np.arange(len(power)) / length
    is_peak = excess > np.log(len(steps)) + _PEAK_ABOVE_CHANCE
    is_peak &= frequencies * len(steps) >= _FEWEST_CYCLES
    if not is_peak.any():
        return _sharp_cycle(steps, fft.irfft(power, length), longest)
    heights = power[is_peak] / np.sin(np.pi * frequencies[is_peak]) ** 2
    frequency, orders = _fundamental(excess, length, frequencies[is_peak][heights.argmax()])
    if 1 / frequency > max(longest, len(values) / _ALWAYS_A_CYCLE):
        return None
    return _fit(steps, frequency, orders[: max(1, _MOST_VALUES // (2 * len(steps)))])


def _sharp_cycle(steps: np.ndarray, covariances: np.ndarray, longest: float) -> Cycle | None:
    """Find a cycle by its autocorrelation.

    A sharp shape that repeats only a few times spreads its power too thinly for a spectral peak.
    """
    periods = np.arange(3, int(min(longest, len(steps) / _FEWEST_CYCLES)) + 1)
    likeness = covariances[periods] - np.cumsum(covariances[1:])[periods - 2] / (periods - 1)
    if likeness.max() <= _SAME_STEPS * covariances[0]:
        return None
    period = int(periods[likeness.argmax()])
    return _fit(steps, 1 / period, np.arange(1, period // 2 + 1))


def _fundamental(excess: np.ndarray, length: int, peak: float) -> tuple[float, np.ndarray]:
    """Find the base frequency of which `peak` is a harmonic, and the harmonics that stand out."""
    best = (-np.inf, peak, np.ones(1, int))
    for order in range(1, 8):
        if order > 1 and peak / order * length < _FEWEST_CYCLES * _PADDING:
            break
        tried = (peak + np.linspace(-1, 1, 41) / length) / order
        orders = np.arange(1, np.clip(int(0.5 / tried[0]), 1, _MOST_HARMONICS) + 1)
        found = np.interp(np.outer(tried, orders) * length, np.arange(len(excess)), excess)
        gains = (np.log(np.maximum(found, 1e-3)) - 1).clip(-0.5).sum(axis=1)
        at = (found.sum(axis=1)).argmax()
        if gains[at] > best[0] + 1:
            best = (gains[at], tried[at], orders[(found[at] > _HARMONIC) | (orders <= order)])
    return best[1:]


def _fit(steps: np.ndarray, frequency: float, orders: np.ndarray) -> Cycle | None:
    """Fit the harmonics by least squares, while refining the frequency and clipping outliers."""
    clock, targets = np.arange(len(steps)) - len(steps) / 2, steps
    for is_last in (False, False, True):
        angles = 2 * np.pi * frequency * np.outer(clock, orders)
        waves = np.column_stack([np.cos(angles), np.sin(angles), np.ones(len(clock))])
        inverse = np.linalg.pinv(waves.T @ waves, rcond=1e-4, hermitian=True)
        for _ in range(2):
            weights = inverse @ (targets @ waves)
            misses = steps - waves @ weights
            limit = 2.5 * np.quantile(np.abs(misses), 0.9)
            targets = steps - misses + misses.clip(-limit, limit)
        if not is_last:
            cosines, sines = weights[:-1].reshape(2, -1) * orders
            change = 2 * np.pi * clock * (waves[:, :-1] @ np.r_[sines, -cosines])
            change -= waves @ (inverse @ (change @ waves))
            shift = change @ targets / (change @ change + 1e-300)
            frequency += np.clip(shift, -0.25 / len(steps), 0.25 / len(steps))
    if np.abs(misses).mean() > np.abs(steps - np.median(steps)).mean():
        return None  # it fits worse than no cycle, so a few jumps made the peak
    cycle = np.r_[0, np.cumsum(waves[:, :-1] @ weights[:-1])]
    return Cycle(1 / frequency, cycle - cycle.mean())
