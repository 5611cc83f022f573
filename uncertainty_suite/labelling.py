"""Choose the rows to label next."""

import numpy as np
from numpy.typing import ArrayLike

from uncertainty_suite.core import trees
from uncertainty_suite.core.checks import check_count, check_number, check_seed
from uncertainty_suite.metrics.inputs import as_column, as_floats, check_rows

_PROPOSALS = 256  # rows that are proposed between two passes over all the features
_ROWS_AT_A_TIME = 4096


def select(
    scores: ArrayLike,
    k: int,
    features: ArrayLike | None = None,
    seed: int | None = None,
    *,
    power: float = 1.0,
) -> np.ndarray:
    """Choose `k` rows to label next, each with a chance in proportion to its score.

    The `k` highest scores often belong to near copies of each other. A random draw spreads out over
    the doubtful rows (Kirsch et al., 2023).

    >>> sorted(select([0.0, 0.7, 0.0, 0.2], 2).tolist())
    [1, 3]

    Args:
        scores: One number for each row. Higher is more worth labelling, so ask quantifiers with
            `as_confidence=False`. If some are negative, the lowest is subtracted from all. Rows
            whose score is then 0 are picked last.
        k: How many rows to pick.
        features: Numbers that describe each row, such as `us.features.extract(model, x)`. A row's
            chance is then multiplied by its squared distance to the nearest row picked before.
        seed: Makes the draw repeatable.
        power: The chances follow the scores to this power. A large one approaches the top `k`.

    Returns:
        The rows' indices, in the order of their drawing.

    Raises:
        ValueError: If there are under `k` rows, or some score or feature is NaN or infinite.
        TypeError: If `scores` is the whole pair that a quantifier returns.
    """
    if isinstance(scores, tuple) and len(scores) == 2 and np.ndim(scores[1]):
        raise TypeError("Expected scores, got a pair. Of (predictions, scores), pass the second.")
    values = as_column("scores", scores).astype(float)
    check_number("power", power, 0, above=True)
    if check_count("k", k, minimum=0) > len(values):
        raise ValueError(f"Cannot pick {k} different rows of {len(values)}. Lower k.")
    rng = np.random.default_rng(check_seed(seed))
    with np.errstate(divide="ignore"):
        # Both are halved, so that their difference cannot overflow.
        log_scores = power * np.log(values / 2 - min(values.min(), 0) / 2)
    if features is None:
        # The top k of log(score) + Gumbel noise are a draw without replacement.
        noise = rng.gumbel(size=len(values))
        return np.lexsort((noise, log_scores + noise))[::-1][:k].copy()
    points = as_floats("features", features)
    check_rows(scores=values, features=points)
    return _draw_far_apart(log_scores, _centred(points.reshape(len(points), -1)), k, rng)


def _draw_far_apart(
    logs: np.ndarray, points: np.ndarray, k: int, rng: np.random.Generator
) -> np.ndarray:
    """Draw one row after another, by its score times its squared distance to the nearest pick.

    Updating all distances after each pick would be slow. So many rows are proposed by the old
    distances, and each is kept with the chance (true distance) / (old distance). That is rejection
    sampling, and gives the same chances.
    """
    picks: list[int] = []
    nearest = np.ones(len(points))
    while len(picks) < k:
        chances, known = _chances(logs, nearest, picks), len(picks)
        for row in rng.choice(len(points), min(k - known, _PROPOSALS) if known else 1, p=chances):
            left = np.square(points[picks[known:]] - points[row]).sum(axis=1).min(initial=np.inf)
            if left > rng.random() * nearest[row]:
                picks.append(row)
        distances = _to_nearest(points, points[picks[known:]])
        nearest = np.minimum(nearest, distances) if known else distances
    return np.array(picks, np.intp)


def _chances(logs: np.ndarray, nearest: np.ndarray, picks: list[int]) -> np.ndarray:
    """Each row's chance to be drawn next, in proportion to its score times its distance.

    If that is 0 for all rows, it follows the score alone; else the distance alone; else neither.
    """
    with np.errstate(divide="ignore"):
        far = np.log(nearest)
    for weights in (logs + far, logs.copy(), far, np.zeros(len(logs))):
        weights[picks] = -np.inf
        if weights.max() > -np.inf:
            break
    chances = np.exp(weights - weights.max())
    return chances / chances.sum()


def _to_nearest(points: np.ndarray, picked: np.ndarray) -> np.ndarray:
    """The squared distance from each point to the nearest of those `picked`."""
    lengths = np.einsum("ij,ij->i", picked, picked)
    parts = (points[rows] for rows in trees.row_slices(len(points), _ROWS_AT_A_TIME))
    found = [
        np.einsum("ij,ij->i", x, x) + (lengths - x @ (2 * picked.T)).min(axis=1) for x in parts
    ]
    return np.maximum(np.concatenate(found), 0, dtype=float)


def _centred(points: np.ndarray) -> np.ndarray:
    """The points, centred and scaled to size 1, so that squares neither overflow nor round off."""
    points = points - points.mean(axis=0, dtype=float).astype(points.dtype)
    points /= max(points.max(), -points.min()) or 1
    return points
