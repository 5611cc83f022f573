"""Pearson's test of whether two samples have the same shares of each category."""

import numpy as np
import pandas as pd
import scipy

_LEAST_EXPECTED = 5
_ENOUGH_HITS = 30
_LEAST_LEVEL = 1e-7
_MOST_DRAWS = 2 * 10**7
_TILTS = 0.5 * 0.8 ** np.arange(24)


def category_codes(labels: np.ndarray, least: int = 2) -> np.ndarray:
    """A number for each label. Those seen under `least` times share the last one.

    Labels that occur once cannot be told apart by their counts, so joining them loses nothing.
    """
    codes, _ = pd.factorize(labels, sort=True)
    is_rare = np.bincount(codes) < least
    return np.where(is_rare, (~is_rare).sum(), np.cumsum(~is_rare) - 1)[codes]


def count_table(reference: np.ndarray, batch: np.ndarray, least: int = 2) -> np.ndarray:
    """The counts of each of the `category_codes`, with a row for each sample."""
    codes = category_codes(np.concatenate([reference, batch]), least)
    parts = np.split(codes, [len(reference)])
    return np.array([np.bincount(part, minlength=codes.max() + 1) for part in parts])


def pearson(counts: np.ndarray, totals: np.ndarray, share: float) -> np.ndarray:
    """Each category's part of χ², from its count in the sample that has `share` of the rows."""
    return (counts - share * totals) ** 2 / (share * totals) / (1 - share)


def chi2_p_value(
    table: np.ndarray, alpha: float, tests: int, rng: np.random.Generator, bounded: bool = True
) -> float:
    """The p-value of Pearson's statistic for a table of two rows, as one of several `tests`.

    Where counts are too small for the χ² distribution, tables with the same margins are drawn until
    enough reach the statistic (Besag and Clifford, 1991), which is exact.

    Args:
        bounded: Draw nothing if an upper bound of the p-value is already significant.
    """
    if table.shape[1] == 1:
        return 1.0
    totals, counts = table.sum(axis=0), table[table.sum(axis=1).argmin()]
    share = counts.sum() / totals.sum()
    observed = pearson(counts, totals, share).sum()
    if share * totals.min() >= _LEAST_EXPECTED:
        return float(scipy.stats.chi2.sf(observed, len(totals) - 1))
    if alpha / tests < _LEAST_LEVEL:
        raise ValueError(
            f"Rare categories are tested by simulation, so alpha must be at least "
            f"{_LEAST_LEVEL:g} for each of the {tests} tests, {_LEAST_LEVEL * tests:g} in all, "
            f"got {alpha:g}. Raise alpha, or join the rare categories."
        )
    could_be_small = bounded and observed > len(totals)
    if could_be_small and (bound := _upper_bound(totals, counts.sum(), observed)) <= alpha / tests:
        return bound
    most_draws = min(int(_ENOUGH_HITS * tests / alpha), _MOST_DRAWS)
    drawn = hits = 0
    while drawn < most_draws:
        size = min(max(100, drawn), most_draws - drawn, max(1, 2**20 // len(totals)))
        tables = rng.multivariate_hypergeometric(totals, counts.sum(), size)
        statistics = pearson(tables, totals, share).sum(axis=1)
        reached = np.flatnonzero(statistics >= observed * (1 - 1e-9))
        if hits + len(reached) >= _ENOUGH_HITS:
            return _ENOUGH_HITS / (drawn + int(reached[_ENOUGH_HITS - hits - 1]) + 1)
        drawn, hits = drawn + size, hits + len(reached)
    return (1 + hits) / (1 + drawn)


def _upper_bound(totals: np.ndarray, rows: int, observed: float) -> float:
    """Chernoff's upper bound of the p-value, which spares the simulation where drift is clear.

    It treats the counts as independent binomials, conditioned on their sum being `rows`.
    """
    share = rows / totals.sum()
    sizes, repeats = np.unique(totals, return_counts=True)
    starts = np.cumsum(sizes + 1) - sizes - 1
    of = np.repeat(sizes, sizes + 1)
    counts = np.arange(len(of)) - np.repeat(starts, sizes + 1)
    log_chances, parts = scipy.stats.binom.logpmf(counts, of, share), pearson(counts, of, share)
    exponent = min(
        repeats @ np.logaddexp.reduceat(log_chances + tilt * parts, starts) - tilt * observed
        for tilt in _TILTS
    )
    return float(np.exp(min(0.0, exponent - scipy.stats.binom.logpmf(rows, totals.sum(), share))))
