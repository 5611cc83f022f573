"""What is gained by refusing the inputs with the highest scores.

`losses` holds a loss for each input: True for a wrong class, say, or an absolute error.
"""

import numpy as np
from numpy.typing import ArrayLike

from uncertainty_suite.metrics.inputs import as_column, check_rows


def risk_coverage_curve(losses: ArrayLike, scores: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
    """Return the share of inputs accepted, 1/n to 1, and the mean loss among them.

    Where equal scores straddle the cut, the risk is the mean over all the ways to order them.
    """
    cost, values = as_column("losses", losses), as_column("scores", scores, infinite=True)
    check_rows(losses=cost, scores=values)
    order = values.argsort()
    ordered = values[order]
    ends = np.flatnonzero(np.append(ordered[1:] != ordered[:-1], True))
    accepted = np.arange(1, len(order) + 1)
    totals = cost[order].cumsum(dtype=np.float64)
    if len(ends) < len(order):
        totals = np.interp(accepted, np.append(0, ends + 1), np.append(0, totals[ends]))
    return accepted / len(order), totals / accepted


def aurc(losses: ArrayLike, scores: ArrayLike) -> float:
    """The area under the risk–coverage curve: the mean risk over all coverages. Lower is better.

    Geifman et al. (2019), arXiv:1805.08206.

    >>> aurc([0, 1], [0.2, 0.9])
    0.25
    """
    return float(risk_coverage_curve(losses, scores)[1].mean())
