"""Ridge read-outs that predict the next value, and how much better two fit than one.

`rows` has the shape `(times, 3)`: the state of a chain of two units, and the value to predict.
"""

from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

DEGREES_OF_FREEDOM = 4
"""What a second read-out adds: two weights, an intercept and a noise level."""

_RIDGE = 1e-9
_VALUES_AT_ONCE = 2**16
_BLOCKS_IN_A_WINDOW = 7
_SLOW_FREEDOM = (14, 10)
_SLOW_DISCOUNT = 0.85


class Split(NamedTuple):
    """The best place to cut a stretch, and whether a cut explains it better than a smooth curve."""

    index: int
    abrupt: bool


class _Fits(NamedTuple):
    """Squared errors of the read-outs at each position, and what the separate errors are like."""

    before: np.ndarray
    after: np.ndarray
    pooled: np.ndarray
    kurtosis: np.ndarray
    persistence: np.ndarray
    wald: np.ndarray


def chain_scores(chains: np.ndarray, positions: np.ndarray, window: int) -> np.ndarray:
    """For each chain and position, twice the log likelihood ratio of separate to pooled read-outs.

    The ratio would be χ² for long windows with independent Gaussian errors, and is corrected for
    each of these. The first chain's has a part for the weights and a part for the noise level. The
    slower chains leave correlated errors, so they compare weights alone, and no higher than
    Hotelling's T² allows. The strength of each correction was set on simulated stationary series.
    """
    fast, *slow = (_fit(rows, positions, window) for rows in chains)
    tails = max(1.0, np.median(fast.kurtosis) - 2)

    def of_weights(fits: _Fits) -> np.ndarray:
        gain = np.log(fits.pooled / (fits.before + fits.after)).clip(0)
        return (2 * window - 5.5) * gain / tails**0.25

    balance = (fast.before + fast.after) ** 2 / (4 * fast.before * fast.after)
    of_noise = (window - 3.5) * np.log(balance) / tails
    scores = [of_weights(fast) / max(1.0, np.median(fast.persistence)) + of_noise]
    for fits, freedom in zip(slow, _SLOW_FREEDOM, strict=False):
        supported = _SLOW_DISCOUNT * freedom * np.log1p(fits.wald / freedom)
        scores.append(np.minimum(of_weights(fits), supported))
    return np.array(scores)


def best_split(rows: np.ndarray) -> Split:
    """Find where two read-outs, one on each side, make a stretch most likely."""
    count = len(rows)
    design = np.column_stack([np.ones(count), rows - rows.mean(axis=0)])
    grams = np.cumsum(design[:, :, None] * design[:, None, :], axis=0)
    margin = min(6, count // 2)
    cuts = np.arange(margin, count - margin + 1)
    costs = _cost(grams[cuts - 1], cuts) + _cost(grams[-1] - grams[cuts - 1], count - cuts)
    smooth = np.column_stack([np.vander(np.linspace(-1, 1, count), 4)[:, :-1], design])
    return Split(int(cuts[costs.argmin()]), bool(costs.min() < _cost(smooth.T @ smooth, count)))


def _fit(rows: np.ndarray, positions: np.ndarray, window: int) -> _Fits:
    windows = sliding_window_view(np.ascontiguousarray(rows.T), window, axis=1).swapaxes(0, 1)
    starts = np.stack([positions - window, positions])
    chunks = np.array_split(
        starts, min(-(-6 * window * len(positions) // _VALUES_AT_ONCE), len(positions)), axis=1
    )
    return _Fits(*np.concatenate([_fit_pairs(windows[chunk]) for chunk in chunks], axis=1))


def _fit_pairs(halves: np.ndarray) -> np.ndarray:
    """The fields of `_Fits`, for windows of shape `(2, positions, 3, window)`."""
    window = halves.shape[-1]
    means = halves.mean(axis=-1, keepdims=True)
    halves = halves - means
    grams = halves @ halves.mT
    gap = means[0] - means[1]
    pooled = _squared_error(grams.sum(axis=0) + window / 2 * gap * gap.mT)
    weights = _error_weights(grams)
    misses = weights[..., None, :] @ halves
    squares = np.square(misses[..., 0, :])
    errors = squares.sum(axis=-1)
    kurtosis = window * np.vecdot(squares, squares) / errors**2

    # Each row pulls on the two weights, and on the prediction halfway between the windows' mean
    # states. The long-run covariance of those pulls is the uncertainty of the read-out.
    to_middle = np.stack([-gap, gap])[..., :-1, :] / 2
    on_weights = np.linalg.inv(_ridged(grams)) @ (halves[..., :-1, :] * misses)
    on_level = misses / window + to_middle.mT @ on_weights
    covariance = _long_run_covariance(np.concatenate([on_weights, on_level, misses], axis=-2))
    level = means[..., -1, :] - (weights[..., None, :-1] @ to_middle)[..., 0]
    before, after = np.concatenate([-weights[..., :-1], level], axis=-1)
    spread = _ridged(covariance.sum(axis=0))
    wald = np.vecdot(before - after, np.linalg.solve(spread, (before - after)[..., None])[..., 0])
    persistence = covariance[..., -1, -1] / errors
    return np.vstack([errors, pooled, kurtosis.mean(axis=0), persistence.mean(axis=0), wald])


def _long_run_covariance(terms: np.ndarray) -> np.ndarray:
    """The covariance of the sums of series that sum to 0, from circular blocks (Bartlett)."""
    window = terms.shape[-1]
    block = window // _BLOCKS_IN_A_WINDOW
    running = terms.cumsum(axis=-1)
    sums = np.roll(running, -block, axis=-1) - running
    return sums @ sums.mT / (block * (1 - block / window))


def _ridged(grams: np.ndarray) -> np.ndarray:
    """The products of all columns but the last, with the ridge in proportion to each."""
    return grams[..., :-1, :-1] * (1 + _RIDGE * np.eye(grams.shape[-1] - 1))


def _error_weights(grams: np.ndarray) -> np.ndarray:
    """The vector that turns a row into the error of the read-out with these sums of products."""
    readout = np.linalg.solve(_ridged(grams), grams[..., :-1, -1:])[..., 0]
    return np.concatenate([-readout, np.ones_like(readout[..., :1])], axis=-1)


def _squared_error(grams: np.ndarray) -> np.ndarray:
    weights = _error_weights(grams)
    error = np.einsum("...i,...ij,...j", weights, grams, weights)
    return np.maximum(error, 1e-14 * grams[..., -1, -1])


def _cost(grams: np.ndarray, count: np.ndarray | int) -> np.ndarray:
    """Minus twice the log likelihood, with the unbiased estimate of the noise level."""
    return count * np.log(_squared_error(grams) / np.maximum(count - grams.shape[-1] + 1, 1))
