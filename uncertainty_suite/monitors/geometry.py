"""Monitors on the features h and the head z = Wh + b. ŷ is the predicted class."""

import numpy as np

from uncertainty_suite.core.checks import check_count
from uncertainty_suite.features import NotApplicable
from uncertainty_suite.monitors.base import Monitor
from uncertainty_suite.monitors.numerics import by_chunks, energy, groups, norm, scatter
from uncertainty_suite.monitors.parameters import FloatBounds, IntegerBounds, number, tunable

_TINY = 1e-30


class SHE(Monitor):
    """−h · m_ŷ, m_c the mean h of the correctly classified rows of class c (Zhang et al., 2023)."""

    names = ("she",)
    reads = ("features", "predicted")
    learns_from = ("features", "logits", "classes")

    def learn(self, features: np.ndarray, logits: np.ndarray, classes: np.ndarray) -> None:
        right = np.flatnonzero(logits.argmax(axis=1) == classes)
        self.patterns_ = np.zeros((logits.shape[1], features.shape[1]))
        for label, members in groups(classes[right]):
            self.patterns_[label] = features[right[members]].mean(axis=0, dtype=float)

    def score(self, features: np.ndarray, predicted: np.ndarray) -> np.ndarray:
        return -np.einsum("ij,ij->i", features, self.patterns_[predicted])


class ViM(Monitor):
    """α‖Rᵀ(h − u)‖ − log Σ exp z (Wang et al., 2022).

    u = −W⁺b, R spans what lies beyond the `dimension` principal directions of h − u, and α puts the
    residual on the scale of the largest logit. By default, `dimension` is a third of the
    directions in which the training rows vary.
    """

    names = ("vim",)
    reads = ("features", "logits")
    dimension: int | None = tunable(
        None, lambda m: IntegerBounds(1, m.rank_ - 1), check_count, refit=True
    )

    def learn(self, features: np.ndarray, logits: np.ndarray) -> None:
        kernel, bias = self.network.head_weights()
        origin = -bias @ np.linalg.pinv(kernel.astype(float))
        variances, directions = np.linalg.eigh(scatter(features, origin))
        self.rank_ = int(np.sum(variances > 1e-12 * variances[-1]))
        dimension = self.dimension or max(self.rank_ // 3, 1)
        if dimension >= self.rank_:
            raise (ValueError if self.dimension else NotApplicable)(
                f"vim's dimension must be below {self.rank_}, the number of directions in which "
                f"the training features vary, got {dimension}. Lower it, or fit on more rows."
            )
        residual = directions[:, :-dimension]
        # Only u's part within R counts. Without the rest, which may be huge, float32 is enough.
        self.origin_ = (residual @ (origin @ residual)).astype(np.float32)
        self.residual_ = np.ascontiguousarray(residual, np.float32)
        # The largest logit can be negative on average, and a negative α would invert the score.
        self.alpha_ = float(
            abs(logits.max(axis=1).mean(dtype=float)) / self._residuals(features).mean()
        )

    def score(self, features: np.ndarray, logits: np.ndarray) -> np.ndarray:
        return self.alpha_ * self._residuals(features) - energy(logits)

    def _residuals(self, features: np.ndarray) -> np.ndarray:
        return by_chunks(lambda part: norm((part - self.origin_) @ self.residual_), features)


class FDBD(Monitor):
    """Minus the mean distance to the decision boundaries, (z_ŷ − z_c) / ‖w_ŷ − w_c‖, over ‖h − μ‖.

    μ is the mean h of the training rows (Liu and Qin, 2024).
    """

    names = ("fdbd",)
    reads = ("features", "logits")
    learns_from = ("features",)

    def learn(self, features: np.ndarray) -> None:
        kernel = self.network.head_weights()[0].astype(float)
        products = kernel.T @ kernel
        squares = products.diagonal()[:, None] + products.diagonal() - 2 * products
        self.gaps_ = np.sqrt(np.where(squares > 0, squares, np.inf))
        self.mean_ = features.mean(axis=0, dtype=float)

    def score(self, features: np.ndarray, logits: np.ndarray) -> np.ndarray:
        margins = (logits.max(axis=1, keepdims=True) - logits) / self.gaps_[logits.argmax(axis=1)]
        return -margins.sum(axis=1) / (logits.shape[1] - 1) / (norm(features - self.mean_) + _TINY)


class NCI(Monitor):
    """−w_ŷ · (h − μ) / ‖h − μ‖ − α‖h‖₁, μ the mean h of the training rows (Liu and Qin, 2025)."""

    names = ("nci",)
    reads = ("features", "predicted")
    learns_from = ("features",)
    alpha: float = tunable(0.0, FloatBounds(0, 1), number(0))

    def learn(self, features: np.ndarray) -> None:
        self.weights_ = np.ascontiguousarray(self.network.head_weights()[0].T)
        self.mean_ = features.mean(axis=0, dtype=float)

    def score(self, features: np.ndarray, predicted: np.ndarray) -> np.ndarray:
        centred = features - self.mean_
        along = np.einsum("ij,ij->i", centred, self.weights_[predicted]) / (norm(centred) + _TINY)
        return -along - self.alpha * np.abs(features).sum(axis=1, dtype=float)
