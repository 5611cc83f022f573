"""The echo state network: from a raw series to the rows that read-outs are fitted on.

The reservoir is up to three chains of two units. Each chain has a memory of its own length, and
its own read-out. One read-out of all units would be too good: it could follow two rhythms at once,
and so predict both sides of a change of frequency.
"""

from dataclasses import dataclass

import numpy as np
from scipy import ndimage

_INPUT_SCALE = 0.03
_BLOCK = 128
_SPIKE = 2.0
_FLAT = 0.02  # in a series that moves less often than this, every lone value is a spike
_DITHER = 0.05


def prepare(values: np.ndarray, window: int) -> np.ndarray:
    """Standardise a series that is not constant, cut its lone spikes, and add a trace of noise.

    The noise is fixed. It is 5% of the usual spread within a window, or as large as the rounding
    of a series that often repeats a value. Without it, a read-out that is exact in one window
    would be infinitely better than one that is nearly exact.
    """
    values = (values - np.median(values)) / np.ptp(values)
    steps = np.abs(np.diff(values, prepend=values[0]))
    moves = steps[steps > 0]
    nearby = ndimage.percentile_filter(steps, 90, size=window, mode="mirror")
    limit = _SPIKE * np.maximum(nearby, np.quantile(moves, 0.9))
    if len(moves) < _FLAT * len(steps):
        limit[:] = 0
    level = ndimage.median_filter(values, size=5, mode="mirror")
    values = np.clip(values, level - limit, level + limit)

    rounding = np.median(moves) * (1 - len(moves) / len(steps)) / np.sqrt(12)
    spread = np.median(values[: len(values) // window * window].reshape(-1, window).std(axis=1))
    size = max(_DITHER * spread, min(rounding, np.sqrt(np.mean(steps**2))))
    values = values + size * np.random.default_rng(0).standard_normal(len(values))
    return (values - values.mean()) / values.std()


@dataclass(frozen=True)
class Reservoir:
    """The states s[t] = tanh(W s[t−1] + v x[t−1]), with memories that suit the window."""

    window: int

    @property
    def memories(self) -> list[float]:
        """The mean age of the inputs in each chain's first unit. With 0, it is a delay line."""
        return [0.0, self.window / 50, self.window * 0.06] if self.window >= 40 else [0.0]

    @property
    def settling(self) -> int:
        """The steps in which the states all but forget what came before."""
        return 2 + round(4 * self.memories[-1])

    def rows(self, values: np.ndarray, start: int = 0, stop: int | None = None) -> np.ndarray:
        """For each chain and each time t in a range: the state before t, and the value at t."""
        warm_up = 6 * self.settling
        first = max(0, start - warm_up)
        values = values[first:stop]
        states = self._drive(values, warm_up).reshape(len(values), -1, 2).swapaxes(0, 1)
        targets = np.broadcast_to(values[:, None], (len(states), len(values), 1))
        return np.concatenate([states, targets], axis=2)[:, start - first :]

    def weights(self) -> tuple[np.ndarray, np.ndarray]:
        """The transpose of W, and v."""
        kept = np.array([memory / (memory + 1) for memory in self.memories])
        recurrent = np.kron(np.diag(kept), np.eye(2)) + np.kron(np.diag(1 - kept), np.eye(2, k=1))
        return recurrent, _INPUT_SCALE * np.kron(1 - kept, [1, 0])

    def _drive(self, values: np.ndarray, warm_up: int) -> np.ndarray:
        """The reservoir forgets, so blocks of the series run side by side, each after a warm-up."""
        recurrent, entry = self.weights()
        blocks = -(-len(values) // _BLOCK)
        padded = np.pad(values, (warm_up + 1, blocks * _BLOCK - len(values)), mode="edge")
        state = np.zeros((blocks, len(entry)))
        states = np.empty((blocks, _BLOCK, len(entry)))
        for t in range(warm_up + _BLOCK):
            state = np.tanh(state @ recurrent + padded[t::_BLOCK][:blocks, None] * entry)
            states[:, max(t - warm_up, 0)] = state
        return states.reshape(-1, len(entry))[: len(values)]
