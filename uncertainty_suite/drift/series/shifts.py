"""Weighs the evidence that a stretch of a signal jumps or bends, against its merely wandering.

A stretch of any length is averaged down to at most 64 blocks. Few kinds of noise then remain to be
considered, and one table of exact Gaussian likelihoods serves stretches of every length. The
evidence is 2 log of the likelihood ratio between the best explanation with a change and the best
without. Each explanation takes the kind of noise that fits it best, and has a cost subtracted for
each of its parameters. The costs were chosen on simulated series.
"""

from functools import cache
from typing import NamedTuple

import numpy as np
from scipy import linalg

JUMP, BEND, BOTH = range(3)
SIZES = (12, 16, 20, 24, 32, 40, 48, 56, 64)
"""The numbers of blocks that a stretch can have."""
MARGIN = 3
"""The fewest blocks on either side of a change."""

_COEFFICIENT_PRIOR = 100.0  # the variance of a jump or a rise, in units of that of the noise
_FAINTEST = 0.01  # the least noise, as a share of a stretch's spread; float32 then suffices
_COLOUR_COST = 5.0  # what any noise but white pays for its parameter
_BEND_COST = 3.0
# A jump in white noise gains this weight times its evidence beyond the usual, up to a limit.
_PLAIN_USUAL, _PLAIN_MOST, _PLAIN_WEIGHT = 19.0, 40.0, 0.2
_EVEN = 0.2  # how much noisier one side of a place may be by chance
_DOUBT = 6.5  # what a change pays for needing a trend or coloured noise beside it


class _Noise(NamedTuple):
    """One explanation of a stretch with no change: a polynomial trend plus correlated noise.

    Attributes:
        degree: The degree of the trend.
        cost: What is subtracted from the evidence for this explanation.
        walk: Whether a shock lasts, as in a random walk, so that a large one looks like a jump.
    """

    covariance: np.ndarray
    degree: int
    cost: float
    walk: bool = False


def _noises(size: int) -> list[_Noise]:
    white, lags = np.eye(size), np.arange(size)
    summing = np.tri(size)

    def summed(covariance: np.ndarray) -> np.ndarray:
        return summing @ covariance @ summing.T

    def fading(weight: float) -> np.ndarray:
        return linalg.toeplitz(weight**lags)

    walk = summed(white)
    curve = summed(walk)
    smooth, cost = summed(curve), _COLOUR_COST
    return [
        _Noise(white, 0, 0),
        _Noise(white, 1, 0),
        *(_Noise(fading(weight), 0, cost, weight > 0.5) for weight in (0.3, 0.55, 0.8)),
        *(_Noise(fading(weight), 1, cost) for weight in (0.3, 0.6)),
        *(_Noise(white + share * walk, 1, cost, share > 0.5) for share in (0.03, 0.15, 1)),
        *(_Noise(summed(fading(weight)), 1, cost, True) for weight in (0, 0.3, 0.7)),
        *(_Noise(white + share * curve, 1, cost + 1) for share in (1e-4, 3e-3, 0.1)),
        _Noise(curve, 1, cost),
        *(_Noise(white + share * smooth, 2, cost + 1) for share in (0, 1e-6, 1e-4, 1e-2)),
    ]


class ShiftTest:
    """Generalised least squares on stretches of `size` blocks, for each noise and each place.

    Attributes:
        places: The first block after each change that is tried.
    """

    def __init__(self, size: int) -> None:
        self.size, self.places = size, np.arange(MARGIN, size - MARGIN + 1)
        self._sides = np.minimum(self.places, size - self.places)
        clock = np.arange(size)[:, None] + 0.5
        shapes = np.stack([clock > self.places, (clock - self.places).clip(0) / size])
        noises = _noises(size)
        tables = [self._table(noise, shapes, clock / size) for noise in noises]
        whiteners, directions, overlaps, costs, change_costs = (
            np.array(table, np.float32) for table in zip(*tables, strict=True)
        )
        self._walks = np.array([noise.walk for noise in noises])
        self._whiteners = whiteners.reshape(-1, size).T.copy()
        self._directions = directions.transpose(1, 2, 0, 3).reshape(2, size, -1).copy()
        self._overlaps, self._apart = overlaps, 1 / (1 - overlaps**2)
        self._floors = np.square(whiteners).sum(axis=(1, 2))
        # Costs are kept as factors of the squared error, so explanations compare without a log.
        self._factors = np.exp(costs / (size - 1))
        self._change_factors = np.exp(change_costs / (size - 1)).swapaxes(0, 1)

    @staticmethod
    def _table(noise: _Noise, shapes: np.ndarray, clock: np.ndarray) -> tuple[np.ndarray, ...]:
        """For one noise: what whitens a stretch, the unit vectors of the changes, and the costs."""
        root = np.linalg.cholesky(noise.covariance)
        whitener = np.linalg.inv(root) * np.exp(np.log(root.diagonal()).mean())
        basis, triangle = np.linalg.qr(whitener @ clock ** np.arange(noise.degree + 1))
        whitener -= basis @ (basis.T @ whitener)
        level, *trend = triangle.diagonal() ** 2
        cost = noise.cost + np.log(level) + _cost_of(np.array(trend)).sum()
        whitened = whitener @ shapes
        sizes = np.square(whitened).sum(axis=1)
        units = whitened / np.sqrt(sizes)[:, None]
        overlap = (units[JUMP] * units[BEND]).sum(axis=0)
        jump, bend = _cost_of(sizes[JUMP]), _cost_of(4 * sizes[BEND]) + _BEND_COST
        doubt = _DOUBT * bool(noise.degree or noise.cost)
        changed = cost + doubt + np.array([jump, bend, jump + bend + _BEND_COST / 2])
        return whitener, whitener.T @ units, overlap, cost, changed

    def evidence(
        self, blocks: np.ndarray, floor: float, shocks: np.ndarray | None, bends: bool
    ) -> np.ndarray:
        """The evidence for each kind of change, as `(kinds, stretches, places)`.

        Args:
            blocks: `(stretches, size)`.
            floor: The variance of a noise that is taken to lie on the blocks.
            shocks: For each stretch and place, what it costs to call a jump there a shock of a
                random walk. None rules that out.
            bends: Whether to try `BEND` and `BOTH` after `JUMP`.
        """
        count, noises = len(blocks), len(self._factors)
        blocks = blocks - blocks.mean(axis=1, keepdims=True)
        variances = np.vecdot(blocks, blocks) / self.size + floor
        blocks = (blocks / np.sqrt(variances)[:, None]).astype(np.float32)
        floors = (floor / variances + _FAINTEST**2).astype(np.float32)
        whitened = (blocks @ self._whiteners).reshape(count, noises, -1)
        errors = np.vecdot(whitened, whitened) + floors[:, None] * self._floors
        unchanged = self._deviance((errors * self._factors).min(axis=1))
        jump = (blocks @ self._directions[JUMP]).reshape(count, noises, -1)
        gains = [jump**2]
        if bends:
            bend = (blocks @ self._directions[BEND]).reshape(jump.shape)
            gains += [bend**2, gains[0] + (bend - self._overlaps * jump) ** 2 * self._apart]
        for gain, factors in zip(gains, self._change_factors, strict=False):
            np.subtract(errors[..., None], gain, out=gain)
            gain *= factors
        # A plain jump in white noise is trusted the more, the more of the stretch it explains.
        plain = gains[JUMP][:, 0]
        explained = self._deviance(errors[:, :1] * self._factors[0] / plain).clip(max=_PLAIN_MOST)
        plain *= np.exp(_PLAIN_WEIGHT * (_PLAIN_USUAL - explained) / (self.size - 1))
        if shocks is not None:
            shocked = self._deviance(gains[JUMP][:, self._walks].min(axis=1)) + shocks
            unchanged = np.minimum(unchanged, shocked.min(axis=1))
        found = unchanged[:, None] - self._deviance(np.array([gain.min(axis=1) for gain in gains]))
        found[BEND:, :, self._sides < max(5, self.size // 8)] = -np.inf
        return found

    def unevenness(self, noise: np.ndarray) -> np.ndarray:
        """For each place, how many times noisier its shorter side is than the whole stretch.

        The evidence for a change there is too high by that factor, which is at least 1.

        Args:
            noise: The variance of the noise in each block, as `(stretches, size)`.
        """
        sums = noise.cumsum(axis=1) / (noise.mean(axis=1, keepdims=True) + 1e-300)
        before = sums[:, self.places - 1]
        shorter = np.where(self.places == self._sides, before, sums[:, -1:] - before)
        return np.maximum(1, (shorter + 1) / (self._sides + 1) - _EVEN)

    def _deviance(self, errors: np.ndarray) -> np.ndarray:
        return (self.size - 1) * np.log(np.maximum(errors, 1e-30))


shift_test = cache(ShiftTest)


def _cost_of(information: np.ndarray) -> np.ndarray:
    """What a coefficient pays: more, the better the stretch determines it."""
    return np.log(np.e**2 + _COEFFICIENT_PRIOR * information)


def locate(values: np.ndarray, time: int, reach: int, kind: int) -> int:
    """Where, within `reach` of a time, a change of this kind fits best, with AR(1) errors."""
    clock = np.arange(len(values))
    shapes = [1.0 * (clock >= time), (clock - time + 0.5).clip(0)]
    own = shapes[kind == BEND]
    others = np.column_stack([np.ones(len(clock)), clock, *shapes[1 : 1 + (kind == BOTH)]])
    misses = _residuals(np.column_stack([others, own]), values)[0]
    misses[max(0, time - reach) : time + reach] = 0
    weight = np.clip(misses[1:] @ misses[:-1] / (misses @ misses + 1e-300), 0, 0.99)
    rest, basis = _residuals(others[1:] - weight * others[:-1], values[1:] - weight * values[:-1])
    # Sums from the end give the products of these columns with a change at every time at once.
    columns = np.pad(np.column_stack([rest, basis]), [(1, 1), (0, 0)])
    products = (columns[:-1] - weight * columns[1:])[::-1].cumsum(axis=0)
    products = (products.cumsum(axis=0) - products / 2 if kind == BEND else products)[::-1]
    shape = clock + 0.5 if kind == BEND else np.ones(len(clock))
    sizes = np.cumsum((shape - weight * np.r_[0, shape[:-1]]) ** 2)[::-1]
    near = slice(max(2, time - reach), min(len(clock) - 2, time + reach + 1))
    gains = products[near, 0] ** 2 / (sizes[near] - np.square(products[near, 1:]).sum(axis=1))
    return near.start + int(gains.argmax())


def _residuals(design: np.ndarray, targets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The residuals of a least-squares fit, and an orthonormal basis of the design."""
    basis = np.linalg.qr(design)[0]
    return targets - basis @ (targets @ basis), basis
