"""Ridge read-outs that predict the next value, and how much better two fit than one.

`rows` has the shape `(times, 3)`: the state of a chain of two units, and the value to predict.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from uncertainty_suite.core.trees import row_slices

DEGREES_OF_FREEDOM = 4
"""What a second read-out adds: two weights, an intercept and a noise level."""

_RIDGE = 1e-9
_VALUES_AT_ONCE = 2**14
_BLOCKS_IN_A_WINDOW = 7
_SLOW_FREEDOM = (15, 9)
_SLOW_DISCOUNT = 0.85
_HEAVY_TAILS = 2  # a kurtosis of 4 in the usual window
_LEVEL_FREEDOM, _SPREAD_FREEDOM = 20, 10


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
