"""How large a change in counts is, and how likely it is by chance.

Counts have the cells on their last axis. Rows that depend on each other make periods differ by more
than sampling explains. The reference's own periods show by how much.
"""

import numpy as np
from scipy import special

FEWEST_PERIODS = 5

_SHOWS_DEPENDENCE = 0.01  # a p-value
_LEAST_INFLATION = 1.2
_MOST_EXCESS = 0.16  # the most by which a cell's mean G exceeds 1, at about one expected row
_SORTED = 1.0  # above this G for each row, blocks hardly overlap, as in a sorted table


def psi(reference: np.ndarray, new: np.ndarray) -> np.ndarray:
    """The population stability index, Σ (q − p) ln(q / p). An empty cell holds up to half a row.

    >>> round(float(psi(np.array([50, 50]), np.array([25, 75]))), 3)
    0.275
    """
    n, m = (counts.sum(axis=-1, keepdims=True) for counts in (reference, new))
    p, q = reference / n, new / m
    p, q = np.where(p > 0, p, np.minimum(0.5 / n, q)), np.where(q > 0, q, np.minimum(0.5 / m, p))
    return (special.rel_entr(p, q) + special.rel_entr(q, p)).sum(axis=-1)


def g_statistic(reference: np.ndarray, new: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The likelihood ratio's G, with Williams's correction, and its degrees of freedom.

    Unlike Pearson's statistic, it does not explode at one row in a rare cell. A cell that only new
    rows fill counts twice: beyond the reference's range, G grows as with two degrees of freedom.
    """
    n, m = (counts.sum(axis=-1, keepdims=True) for counts in (reference, new))
    pooled = (reference + new) / (n + m)
    g = 2 * (special.rel_entr(reference, n * pooled) + special.rel_entr(new, m * pooled)).sum(-1)
    used = (pooled > 0).sum(axis=-1)
    excess = np.where(pooled > 0, np.minimum(1 / (6 * np.minimum(n, m) * pooled), _MOST_EXCESS), 0)
    freedom = used - 1 + ((reference == 0) & (new > 0)).sum(axis=-1)
    return np.maximum(g, 0) / (1 + excess.sum(axis=-1) / used), np.maximum(freedom, 1)


class Variation:
    """How a variable's counts vary among the periods of the reference.

    Args:
        periods: `(periods, cells)`.
        are_blocks: Whether the periods are only blocks of consecutive rows. If the table is sorted
            by this variable, the blocks then differ hugely, which must not count as dependence.

    Attributes:
        inflation: The counts' variance over that of independent rows; 1 if no dependence shows.
        full: Which periods have enough rows to take part.
    """

    def __init__(self, periods: np.ndarray, are_blocks: bool = False) -> None:
        self.reference, self.inflation = periods.sum(axis=0), 1.0
        sizes = periods.sum(axis=1)
        self.full = sizes >= max(np.median(sizes) / 2, 1)
        periods, sizes = periods[self.full], sizes[self.full]
        if len(periods) < FEWEST_PERIODS:
            return
        g, freedom = g_statistic(self.reference - periods, periods)
        kept = 1 - 1 / len(periods)
        chance = special.chdtrc(kept * freedom.sum(), kept * g.sum())
        inflation = g.sum() / freedom.sum()
        is_sorted = are_blocks and g.sum() > _SORTED * sizes.sum()
        if chance > _SHOWS_DEPENDENCE or inflation < _LEAST_INFLATION or is_sorted:
            return
        shares = self.reference / self.reference.sum()
        expected = (sizes[:, None] * shares)[:, shares > 0]
        residuals = (periods[:, shares > 0] - expected) / np.sqrt(expected)
        scatter = residuals.T @ residuals
        self.inflation, self._periods = float(inflation), len(periods)
        self._largest = psi(self.reference - periods, periods).max()
        self._directions = np.trace(scatter) ** 2 / np.sum(scatter**2)  # as by Satterthwaite

    def p_values(self, new: np.ndarray, by_level: np.ndarray | float = 1.0) -> np.ndarray:
        """For each new period, the chance of counts this different if nothing had changed.

        Args:
            new: The counts, as `(periods, cells)`.
            by_level: The p-values of the periods' means. Where the reference's periods already fill
                different cells, no counts can stand out from them, but a mean still can.
        """
        g, freedom = g_statistic(self.reference, new)
        independent = special.chdtrc(freedom, g)
        if self.inflation == 1:
            return independent
        ratio, directions = g / freedom / self.inflation, self._directions
        by_counts = special.fdtrc(directions, directions * (self._periods - 1), ratio)
        either = np.minimum(2 * np.fmin(by_counts, by_level), 1)
        is_unseen = psi(self.reference, new) > self._largest
        return np.where(is_unseen, np.maximum(either, independent), 1.0)


def level_p_values(usual: np.ndarray, new: np.ndarray, sides: int = 2) -> np.ndarray:
    """The chance of each new figure, by Student's t, given those of the reference's periods.

    With one side, only a higher figure is unusual. With too few periods it is NaN.
    """
    usual = usual[np.isfinite(usual)]
    if len(usual) < FEWEST_PERIODS:
        return np.full(len(new), np.nan)
    t = (new - usual.mean()) / (usual.std(ddof=1) * np.sqrt(1 + 1 / len(usual)))
    return sides * special.stdtr(len(usual) - 1, -abs(t) if sides == 2 else -t)


def excess_p_values(
    excess: np.ndarray, errors: np.ndarray, usual: np.ndarray, usual_errors: np.ndarray
) -> np.ndarray:
    """The chance that a loss exceeds the reference's by this much, given its standard errors.

    Args:
        usual, usual_errors: The same for the reference's periods. If they scatter more than their
            errors allow, a period must stand out from them too.
    """
    p_values = special.ndtr(-excess / errors)
    known = np.isfinite(scores := usual / usual_errors)
    if known.sum() < FEWEST_PERIODS:
        return p_values
    if special.chdtrc(known.sum(), np.sum(scores[known] ** 2)) > _SHOWS_DEPENDENCE:
        return p_values
    return np.maximum(p_values, level_p_values(usual, excess, sides=1))
