"""An echo state network, and how much better two of its read-outs predict a series than one.

The reservoir is up to three chains of two units. Each chain has a memory of its own length, and
its own read-out. One read-out of all units would be too good: it could follow two rhythms at once,
and so predict both sides of a change of frequency.

`rows` has the shape `(times, 3)`: the state of a chain of two units, and the value to predict.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy import ndimage

from uncertainty_suite.core.trees import row_slices

_INPUT_SCALE = 0.03
_BLOCK = 128
_SPIKE = 2.0
_FLAT = 0.02  # in a series that moves less often than this, every lone value is a spike
_DITHER = 0.05
DEGREES_OF_FREEDOM = 4
"""What a second read-out adds: two weights, an intercept and a noise level."""

_RIDGE = 1e-9
_VALUES_AT_ONCE = 2**14
_BLOCKS_IN_A_WINDOW = 7
_SLOW_FREEDOM = (15, 9)
_SLOW_DISCOUNT = 0.85
_HEAVY_TAILS = 2  # a kurtosis of 4 in the usual window
_LEVEL_FREEDOM, _SPREAD_FREEDOM = 20, 10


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


class Cut(NamedTuple):
    """The best place to cut a stretch, and whether a cut explains it better than a smooth curve."""

    time: int
    abrupt: bool


class _Fits(NamedTuple):
    """Squared errors of the read-outs at each position, and what the separate errors are like."""

    before: np.ndarray
    after: np.ndarray
    pooled: np.ndarray
    kurtosis: np.ndarray
    persistence: np.ndarray
    wald: np.ndarray


class _Plain(NamedTuple):
    """What read-outs of no units find: the windows' sums of squares; the squared t statistics of
    their means and of their log spreads; and 1 minus the higher autocorrelation."""

    before: np.ndarray
    after: np.ndarray
    level: np.ndarray
    spread: np.ndarray
    roughness: np.ndarray


def readout_scores(
    chains: np.ndarray, positions: np.ndarray, window: int
) -> tuple[np.ndarray, float]:
    """For each read-out and position, 2 log of the likelihood ratio of separate to pooled fits.

    The ratio would be χ² for long windows with independent Gaussian errors, and is corrected for
    each of these. The first chain's has a part for the weights and a part for the noise level. The
    slower chains leave correlated errors, so they compare weights alone, and no higher than
    Hotelling's T² allows; less where they predict worse than the first. Last comes a read-out of
    no units, for the changes of level and amplitude that the others would simply follow.
    The strength of each correction was set on simulated stationary series.

    The second result is the errors' persistence: how many times too high it makes a plain ratio.
    """
    fast, *slow = (_compare_readouts(rows, positions, window) for rows in chains)
    tails = max(1.0, np.median(fast.kurtosis) - 2)
    if tails > _HEAVY_TAILS:  # a huge error is then chance, and must not decide its windows
        tails = np.maximum(tails, (fast.kurtosis - 1) / 2)
    persistence = max(1.0, np.median(fast.persistence))
    # If a longer memory predicts better, the errors are correlated beyond the blocks that measure
    # their persistence, as where noise covers a slow wander.
    skills = [(fast.before + fast.after) / (fits.before + fits.after) for fits in slow]
    unseen = persistence if any(np.median(skill) > 1 for skill in skills) else 1.0

    def of_weights(fits: _Fits) -> np.ndarray:
        gain = np.log(fits.pooled / (fits.before + fits.after)).clip(0)
        return (2 * window - 5.5) * gain / tails**0.25

    def of_noise(before: np.ndarray, after: np.ndarray) -> np.ndarray:
        return (window - 3.5) * np.log((before + after) ** 2 / (4 * before * after)) / tails

    def supported(wald: np.ndarray, freedom: int) -> np.ndarray:
        return freedom * np.log1p(wald / freedom)

    scores = [of_weights(fast) / (persistence * unseen) + of_noise(fast.before, fast.after)]
    for fits, skill, freedom in zip(slow, skills, _SLOW_FREEDOM, strict=False):
        limit = _SLOW_DISCOUNT * np.minimum(1, skill) ** 0.25 * supported(fits.wald, freedom)
        scores.append(np.minimum(of_weights(fits), limit))
    plain = _compare_plain(chains[0, :, -1:], positions, window)
    roughness = np.minimum(plain.roughness, np.quantile(plain.roughness, 0.75)).clip(0, 1)
    of_level = plain.level * (roughness - 4 / window).clip(0)  # short windows look too rough
    of_level /= max(1.0, 4 * np.quantile(of_level, 0.25))  # high all along a trend or a slow cycle
    highest = supported(of_level / unseen**2, _LEVEL_FREEDOM)
    if slow:
        usual = max(0.25, np.quantile(plain.spread, 0.75))  # low for a rhythm, high for a walk
        limit = supported(plain.spread / usual, _SPREAD_FREEDOM)
        highest = np.maximum(highest, np.minimum(of_noise(plain.before, plain.after), limit))
    scores.append(highest)
    return np.array(scores), float(persistence)


def best_cut(chains: np.ndarray, readout: int) -> Cut:
    """Find where two of a read-out, one on each side, make a stretch most likely."""
    rows = chains[readout] if readout < len(chains) else chains[0, :, -1:]
    count = len(rows)
    design = np.column_stack([np.ones(count), rows - rows.mean(axis=0)])
    grams = np.cumsum(design[:, :, None] * design[:, None, :], axis=0)
    margin = min(6, count // 2)
    cuts = np.arange(margin, count - margin + 1)
    costs = _cost(grams[cuts - 1], cuts) + _cost(grams[-1] - grams[cuts - 1], count - cuts)
    smooth = np.column_stack([np.vander(np.linspace(-1, 1, count), 4)[:, :-1], design])
    return Cut(int(cuts[costs.argmin()]), bool(costs.min() < _cost(smooth.T @ smooth, count)))


def _over_pairs(
    measure: Callable[[np.ndarray], tuple[np.ndarray, ...]],
    rows: np.ndarray,
    positions: np.ndarray,
    window: int,
) -> list[np.ndarray]:
    """The means and measures of the windows before and after each position: `(2, positions, ...)`.

    `measure` gets centred windows, `(windows, columns, window)`. Most serve two positions.
    """
    windows = sliding_window_view(np.ascontiguousarray(rows.T), window, axis=1).swapaxes(0, 1)
    starts, pairs = np.unique([positions - window, positions], return_inverse=True)
    found = []
    for part in row_slices(len(starts), max(1, _VALUES_AT_ONCE // windows[0].size)):
        some = windows[starts[part]]
        means = some.mean(axis=-1, keepdims=True)
        some -= means
        found.append((means, *measure(some)))
    return [np.concatenate(parts)[pairs.reshape(2, -1)] for parts in zip(*found, strict=True)]


def _measure_plain(windows: np.ndarray) -> tuple[np.ndarray, ...]:
    squares, steps = np.square(windows), np.diff(windows)
    sums = squares.sum(axis=-1, keepdims=True)
    of_sums = _long_run_covariance(squares / sums - 1 / windows.shape[-1])
    return sums, of_sums, _long_run_covariance(windows), steps @ steps.mT / (2 * sums)


def _compare_plain(values: np.ndarray, positions: np.ndarray, window: int) -> _Plain:
    measures = _over_pairs(_measure_plain, values, positions, window)
    means, sums, of_sums, long_run, roughness = (each[..., 0, 0] for each in measures)
    level = (window * (means[0] - means[1])) ** 2 / np.maximum(long_run.sum(0), sums.sum(0))
    spread = np.log(sums[0] / sums[1]) ** 2 / of_sums.sum(axis=0)
    return _Plain(sums[0], sums[1], level, spread, roughness.min(axis=0))


def _measure_readouts(windows: np.ndarray) -> tuple[np.ndarray, ...]:
    """Sums of products; weights; the errors' sums of squares and of fourth powers; and the
    long-run covariance of each state times the error, and of the error."""
    grams = windows @ windows.mT
    weights = _error_weights(grams)
    misses = weights[:, None] @ windows
    squares = np.square(misses[:, 0])
    windows[:, -1] = 1
    windows *= misses
    return (
        grams,
        weights,
        squares.sum(-1),
        np.vecdot(squares, squares),
        _long_run_covariance(windows),
    )


def _compare_readouts(rows: np.ndarray, positions: np.ndarray, window: int) -> _Fits:
    measures = _over_pairs(_measure_readouts, rows, positions, window)
    means, grams, weights, errors, fourths, long_run = measures
    gap = means[0] - means[1]
    pooled = _squared_error(grams.sum(axis=0) + window / 2 * gap * gap.mT)

    # Each row pulls on the two weights, and on the prediction halfway between the windows' mean
    # states. The long-run covariance of those pulls is the uncertainty of the read-out.
    to_middle = np.stack([-gap, gap])[..., :-1, :] / 2
    pulls = np.zeros(grams.shape)
    pulls[..., :-1, :-1] = np.linalg.inv(_ridged(grams[..., :-1, :-1]))
    pulls[..., -1:, :] = to_middle.mT @ pulls[..., :-1, :]
    pulls[..., -1, -1] = 1 / window
    spread = (pulls @ long_run @ pulls.mT).sum(axis=0)
    level = means[..., -1, :] - (weights[..., None, :-1] @ to_middle)[..., 0]
    before, after = np.concatenate([-weights[..., :-1], level], axis=-1)
    wald = np.vecdot(before - after, _solve(spread, before - after))
    kurtosis, persistence = window * fourths / errors**2, long_run[..., -1, -1] / errors
    return _Fits(errors[0], errors[1], pooled, kurtosis.mean(0), persistence.mean(0), wald)


def _long_run_covariance(terms: np.ndarray) -> np.ndarray:
    """The covariance of the sums of series that sum to 0, from circular blocks (Bartlett)."""
    window = terms.shape[-1]
    block = window // _BLOCKS_IN_A_WINDOW
    running = terms.cumsum(axis=-1)
    sums = np.roll(running, -block, axis=-1) - running
    return sums @ sums.mT / (block * (1 - block / window))


def _ridged(grams: np.ndarray) -> np.ndarray:
    """Sums of products, with the ridge in proportion to each column."""
    return grams * (1 + _RIDGE * np.eye(grams.shape[-1]))


def _solve(grams: np.ndarray, vectors: np.ndarray) -> np.ndarray:
    return np.linalg.solve(_ridged(grams), vectors[..., None])[..., 0]


def _error_weights(grams: np.ndarray) -> np.ndarray:
    """The vector that turns a row into the error of the read-out with these sums of products."""
    readout = _solve(grams[..., :-1, :-1], grams[..., :-1, -1])
    return np.concatenate([-readout, np.ones((*readout.shape[:-1], 1))], axis=-1)


def _squared_error(grams: np.ndarray) -> np.ndarray:
    weights = _error_weights(grams)
    error = np.einsum("...i,...ij,...j", weights, grams, weights)
    return np.maximum(error, 1e-14 * grams[..., -1, -1])


def _cost(grams: np.ndarray, count: np.ndarray | int) -> np.ndarray:
    """Minus twice the log likelihood, with the unbiased estimate of the noise level."""
    return count * np.log(_squared_error(grams) / np.maximum(count - grams.shape[-1] + 1, 1))
