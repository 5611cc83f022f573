"""A spread for a regressor that has none of its own."""

from typing import Any, Self

import numpy as np

from uncertainty_suite.monitors.base import Monitor
from uncertainty_suite.quantifiers.arrays import SameArray, namespace


class ErrorSize(Monitor):
    """How far off a plain regressor tends to be, from the features that its last layer reads.

    It is a ridge regression of the errors' roots, which have lighter tails than the errors. Where
    the features say nothing of them, leave-one-out validation makes it nearly constant.
    """

    reads = ("features",)

    def fit_errors(self, x: Any, errors: np.ndarray) -> Self:
        """Learn from the size of each input's error, on rows that the model was not trained on."""
        self._roots = np.sqrt(errors)
        self.fit(x)
        del self._roots
        return self

    def learn(self, features: np.ndarray) -> None:
        from sklearn.linear_model import RidgeCV

        mean = features.mean(axis=0, dtype=float)
        scale = features.std(axis=0, dtype=float).mean() or 1.0
        rows = (features - mean) / scale
        ridge = RidgeCV(len(rows) * np.logspace(-2, 4, 13)).fit(rows, self._roots)
        self.centre_, self.slopes_ = mean.astype("f"), (ridge.coef_[:, None] / scale).astype("f")
        self.usual_ = float(self._roots.mean())
        self.least_ = max(float(np.quantile(ridge.predict(rows), 0.05)), self.usual_ / 4, 1e-9)

    def score(self, features: SameArray) -> SameArray:
        xp = namespace(features)
        root = xp.matmul(features - self.centre_, self.slopes_)[:, 0] + self.usual_
        return xp.square(xp.maximum(root, self.least_))
