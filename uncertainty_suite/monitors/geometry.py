"""Monitors of the features h and the last layer, whose logits are z = Wh + b."""

from typing import Any

import numpy as np

from uncertainty_suite.core.checks import check_count
from uncertainty_suite.features import NotApplicable, Reduced
from uncertainty_suite.features.logits import below_top, energy
from uncertainty_suite.monitors.base import Monitor
from uncertainty_suite.monitors.bounds import FloatBounds, IntegerBounds
from uncertainty_suite.monitors.numerics import groups, norm, require_directions, scatter, unit
from uncertainty_suite.monitors.parameters import number, tunable
from uncertainty_suite.monitors.threads import by_chunks
from uncertainty_suite.quantifiers.arrays import Array, SameArray, argmax, cast_like, namespace


class SHE(Monitor):
    """How little the features resemble those typical of the predicted class (Zhang et al., 2023).

    The score is −h · m, for features h and the mean m of that class's correctly classified rows.
    """

    names = ("she",)
    reads = ("features", "predicted")
    learns_from = ("features", "predicted", "classes")

    def learn(self, features: np.ndarray, predicted: np.ndarray, classes: np.ndarray) -> None:
        right = np.flatnonzero(predicted == classes)
        self.patterns_ = np.zeros((self.network.classes, features.shape[1]))
        for label, members in groups(classes[right]):
            self.patterns_[label] = features[right[members]].mean(axis=0, dtype=float)

    def score(self, features: SameArray, predicted: SameArray) -> SameArray:
        xp = namespace(features)
        return -xp.sum(features * xp.take(self.patterns_, predicted, axis=0), axis=1)


def _row_max(logits: np.ndarray) -> np.ndarray:
    return logits.max(axis=1)


class ViM(Monitor):
    """The part of the features outside their main subspace, plus the energy (Wang et al., 2022).

    For features h and logits z = Wh + b, the score is α‖Rᵀ(h − u)‖ − log Σ exp z. Here u = −W⁺b,
    R spans what lies beyond the principal directions of h − u, and α scales that to the top logit.

    Args:
        dimension: The number of principal directions. None takes a third of the directions in
            which the training rows vary.
    """

    names = ("vim",)
    reads = ("features", "logits")
    learns_from = ("features", Reduced("logits", _row_max))
    dimension: int | None = tunable(
        None, lambda m: IntegerBounds(1, m.rank_ - 1), check_count, refit=True
    )

    def learn(self, features: np.ndarray, top_logits: np.ndarray) -> None:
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
        self.alpha_ = float(abs(top_logits.mean(dtype=float)) / self._residuals(features).mean())

    def score(self, features: SameArray, logits: SameArray) -> SameArray:
        return self.alpha_ * self._residuals(features) - energy(logits)

    def _residuals(self, features: Array) -> Array:
        return by_chunks(lambda part: norm((part - self.origin_) @ self.residual_), features)


class FDBD(Monitor):
    """How close the features lie to the decision boundaries (Liu and Qin, 2024).

    For the predicted class ŷ, the distance to the boundary of class c is (z_ŷ − z_c) / ‖w_ŷ − w_c‖.
    The score is minus their mean, divided by the features' distance from their training mean.
    """

    names = ("fdbd",)
    reads = ("features", "logits")
    learns_from = ("features",)

    def learn(self, features: np.ndarray) -> None:
        self.network.head_weights()  # refuses a model that has no linear head
        self.mean_ = _centre(features, self.name)

    def score(self, features: SameArray, logits: SameArray) -> SameArray:
        xp, (_, below) = namespace(logits), below_top(logits)
        kernel = cast_like(self.network.head_weights(logits)[0], below)
        kernel = kernel - xp.mean(kernel, axis=1, keepdims=True)  # differences keep more digits so
        size = xp.maximum(xp.max(xp.abs(kernel)), 1e-37)
        kernel = kernel / size
        lengths, predicted = xp.sum(xp.square(kernel), axis=0), argmax(logits)
        both = lengths + xp.take(lengths, predicted)[:, None]
        squares = both - 2 * xp.take(xp.transpose(kernel), predicted, axis=0) @ kernel
        is_apart = squares > 1e-6 * both  # classes with the same weights have no boundary
        margins = xp.where(is_apart, -below / xp.sqrt(xp.where(is_apart, squares, 1.0)), 0.0)
        mean = xp.sum(margins, axis=1) / (logits.shape[1] - 1) / size
        return -mean / xp.maximum(norm(features - self.mean_), 1e-37)

    def _restore(self, learned: dict[str, Any]) -> None:
        learned.pop("gaps_", None)  # files of version 1 hold those of all pairs of classes
        super()._restore(learned)


def _centre(features: np.ndarray, monitor: str) -> np.ndarray:
    """μ, for a monitor that reads only the direction of h − μ."""
    mean = features.mean(axis=0, dtype=float)
    require_directions(features - mean.astype(features.dtype), monitor)
    return mean


class NCI(Monitor):
    """How badly the features line up with the predicted class's weights w (Liu and Qin, 2025).

    For features h with the training mean μ, the score is −w · (h − μ) / ‖h − μ‖ − α‖h‖₁.

    Args:
        alpha: α, at least 0. It makes small features more suspicious.
    """

    names = ("nci",)
    reads = ("features", "predicted")
    learns_from = ("features",)
    alpha: float = tunable(0.0, FloatBounds(1e-6, 1, log=True), number(0))

    def learn(self, features: np.ndarray) -> None:
        self.weights_ = np.ascontiguousarray(self.network.head_weights()[0].T)
        self.mean_ = _centre(features, self.name)

    def score(self, features: SameArray, predicted: SameArray) -> SameArray:
        xp, direction = namespace(features), unit(features - self.mean_)
        along = xp.sum(direction * xp.take(self.weights_, predicted, axis=0), axis=1)
        if not self.alpha:  # LiteRT's converter gives a product with 0 the wrong shape
            return -along
        return -along - xp.sum(self.alpha * cast_like(xp.abs(features), along), axis=1)
