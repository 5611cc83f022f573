"""Images and text, which are compared by their features; and the rows that are least familiar."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from uncertainty_suite.core import trees
from uncertainty_suite.data.images import PixelRange, image_shape_of
from uncertainty_suite.drift.reporting.batches import Batch

_COMPONENTS = 5
_MOST_FITTED = 5000
_SHOWN = 10


class Components:
    """The main directions in which the reference's features vary, and the distance from its mean.

    The directions are found on half of the rows. Those rows spread more along them than new rows
    would, so only the other half is compared with new rows.
    """

    def __init__(self, reference: np.ndarray) -> None:
        from sklearn.utils.extmath import randomized_svd

        valid = np.random.default_rng(0).permutation(np.flatnonzero(trees.finite_rows(reference)))
        self._is_fitted_on = np.zeros(len(reference), bool)
        self._is_fitted_on[valid[: min(len(valid) // 2, _MOST_FITTED)]] = True
        rows = reference[self._is_fitted_on].astype(float)
        self._centre = rows.mean(axis=0)
        count = min(_COMPONENTS, *rows.shape)
        self._axes = randomized_svd(rows - self._centre, count, random_state=0)[2]

    def variables(self, features: np.ndarray, own: bool) -> dict[tuple[str, str], np.ndarray]:
        """The variables to test for drift. `own` says that these are the reference's features."""
        places = ((features - self._centre) @ self._axes.T).T
        found = {("features", f"component {i}"): values for i, values in enumerate(places, 1)}
        found["features", "distance from the mean"] = self.distances(features)
        mask = own and self._is_fitted_on
        return {name: np.ma.array(values, mask=mask) for name, values in found.items()}

    def distances(self, features: np.ndarray) -> np.ndarray:
        """Each row's distance from the reference's mean."""
        return np.linalg.norm(features - self._centre, axis=1)


@dataclass(frozen=True)
class _Row:
    score: float
    position: int
    key: Any
    content: Any


class LeastFamiliarRows:
    """Keeps the rows with the highest scores, and their pictures or cells."""

    def __init__(self, reference: Batch) -> None:
        self._rows: list[_Row] = []
        self._shape = image_shape_of(reference.x)
        self._pixels = self._shape and PixelRange.measure(reference.x.reshape(-1, *self._shape))

    def add(
        self, batch: Batch, scores: np.ndarray, start: int, groups: np.ndarray, keys: list[Any]
    ) -> None:
        """Consider a batch that starts at this position. A row with no score is passed over."""
        table, scores = batch.table, np.where(np.isfinite(scores), scores, -np.inf)
        for i in np.argsort(-scores, kind="stable")[:_SHOWN].tolist():
            content = batch.x[i].copy() if self._shape else None
            content = content if table is None else table.iloc[[i]].to_dict("records")[0]
            if np.isfinite(scores[i]):
                self._rows.append(_Row(float(scores[i]), start + i, keys[groups[i]], content))
        self._rows = sorted(self._rows, key=lambda row: -row.score)[:_SHOWN]

    def table(self, period_of: Callable[[Any], str]) -> pd.DataFrame:
        """The kept rows' periods, scores and cells, indexed by position among the new rows."""
        index = pd.Index([row.position for row in self._rows], name="row")
        own = [{"period": period_of(row.key), "score": row.score} for row in self._rows]
        content = [row.content if isinstance(row.content, dict) else {} for row in self._rows]
        found, cells = pd.DataFrame(own, index), pd.DataFrame(content, index)
        cells = cells.rename(columns={name: f"{name} (column)" for name in found})
        return pd.concat([found, cells], axis=1)

    def pictures(self) -> np.ndarray | None:
        """The kept rows as images in [0, 1], or None if they are not images."""
        if not (self._shape and self._pixels and self._rows):
            return None
        images = np.stack([row.content for row in self._rows]).reshape(-1, *self._shape)
        return self._pixels.to_unit(images.astype("float32"))
