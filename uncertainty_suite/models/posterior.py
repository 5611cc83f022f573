"""A Gaussian over the weights of a linear head, and the spread that it gives to the outputs.

With h a row's features and Λ the curvature of its loss in the outputs, the precision is
Σ Λ ⊗ hhᵀ + δI (Daxberger et al., 2021). All of it is kept in its eigenbasis, where δ is cheap to
change and no Jacobian is needed.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy import linalg, optimize, special

from uncertainty_suite.core import trees
from uncertainty_suite.core.fingerprint import digest, join
from uncertainty_suite.quantifiers.arrays import Array, namespace

_TINY = 1e-30
_PIVOT_SHARE = 1e-5  # each variance grows by this share, so that rounding cannot make it negative
_TUNING_SAMPLES = 32
_TUNING_ELEMENTS = 2**22
# Tuning weakly expects the logarithm of the prior to stay where it is, with this deviation.
_TUNING_REACH = 3.0


@dataclass(frozen=True, eq=False)
class Posterior:
    """The Gaussian, for D features and C outputs.

    Attributes:
        likelihood: "softmax", "sigmoid" or "gaussian".
        curvatures: The eigenvalues of the data's part of the precision: `(D, C)` in the Kronecker
            form, and `(D·C,)` in the full one.
        basis: The eigenvectors: `(D, D)` of the features' factor, or `(D, C, D·C)` of the whole.
        output_basis: The eigenvectors `(C, C)` of the outputs' factor. The full form has none.
        noise: The variance of each of a regressor's targets around its output.
        prior: The prior's precision, δ.
    """

    likelihood: str
    curvatures: np.ndarray
    basis: np.ndarray
    output_basis: np.ndarray | None
    noise: np.ndarray
    prior: float = 1.0

    @cached_property
    def checksum(self) -> str:
        """A hash of all its numbers."""
        values = {each.name: getattr(self, each.name) for each in fields(self)}
        return join(
            name + (digest(value) if isinstance(value, np.ndarray) else str(value))
            for name, value in values.items()
        )

    @cached_property
    def spread(self) -> "Spread":
        """The spread that it gives to the outputs, with all that depends on δ worked out."""
        variances, mixing = (
            (1 / (self.curvatures + self.prior)).astype("float32"),
            self.output_basis,
        )
        if mixing is None:
            factors = {"roots": self.basis * np.sqrt(variances)}
        else:
            factors = {"basis": self.basis, "variances": variances, "squares": mixing.T**2}
            factors["mixing"] = _without_shift(self.likelihood, mixing[None])[0].T
        factors["noise"] = self.noise
        single = {name: np.ascontiguousarray(x, "float32") for name, x in factors.items()}
        return Spread(self.likelihood, single)

    def with_noise(self, noise: np.ndarray) -> "Posterior":
        """The posterior of a regressor whose targets have these variances."""
        noise = np.maximum(noise, _TINY)
        return replace(self, curvatures=self.curvatures * self.noise / noise, noise=noise)


class Spread(NamedTuple):
    """The spread that a posterior gives to the outputs of rows with known features.

    Attributes:
        likelihood: That of the `Posterior`.
        factors: The arrays that `Posterior.spread` prepared. For features that are tensors, these
            must be tensors too.
    """

    likelihood: str
    factors: dict[str, Array]

    def variances(self, features: Array) -> Array:
        """The variance `(rows, C)` of each logit or output."""
        xp = namespace(features)
        if "roots" in self.factors:
            return xp.sum(xp.square(self._roots(features)), axis=-1)
        return xp.matmul(self._along_eigenvectors(features), self.factors["squares"])

    def total_std(self, features: Array) -> Array:
        """The standard deviation of each of a regressor's targets, with their noise."""
        return namespace(features).sqrt(self.variances(features) + self.factors["noise"])

    def probit(self, features: Array, logits: Array) -> Array:
        """The logits of the mean probabilities, by MacKay's approximation."""
        return logits / namespace(logits).sqrt(1 + math.pi / 8 * self.variances(features))

    def deviations(self, features: Array, normal: Array, with_noise: bool = False) -> Array:
        """Draws `(rows, samples, C)` around the outputs, made from standard `normal` ones.

        Those of a regressor have exactly the right mean and variance, however few they are.
        """
        xp = namespace(features)
        if self.likelihood == "gaussian":
            std = self.total_std(features) if with_noise else xp.sqrt(self.variances(features))
            if normal.shape[1] > 1:
                normal = normal - xp.mean(normal, axis=1, keepdims=True)
                normal = normal / xp.sqrt(xp.mean(normal * normal, axis=1, keepdims=True) + _TINY)
            return std[:, None] * normal
        if "roots" in self.factors:
            roots = _without_shift(self.likelihood, self._roots(features))
            return xp.matmul(normal, _cholesky(xp.matmul(roots, xp.transpose(roots, (0, 2, 1)))))
        stds = xp.sqrt(self._along_eigenvectors(features))
        return xp.matmul(stds[:, None] * normal, self.factors["mixing"])

    def _roots(self, features: Array) -> Array:
        """In the full form, R `(rows, C, D·C)` for which RRᵀ is the outputs' covariance."""
        xp, roots = namespace(features), self.factors["roots"]
        flat = xp.matmul(features, xp.reshape(roots, (roots.shape[0], -1)))
        return xp.reshape(flat, (-1, *roots.shape[1:]))

    def _along_eigenvectors(self, features: Array) -> Array:
        """In the Kronecker form, the outputs' variances along the eigenvectors of their factor."""
        xp = namespace(features)
        along = xp.matmul(features, self.factors["basis"])
        return xp.matmul(along * along, self.factors["variances"])


class Curvature:
    """The sums over rows from which a `Posterior` is made. They do not grow with the rows."""

    def __init__(self, likelihood: str, width: int, units: int, is_full: bool) -> None:
        self.rows = 0
        self._likelihood, self._shape, self._is_full = likelihood, (width, units), is_full
        self._of_features = np.zeros((width * units,) * 2 if is_full else (width, width))
        self._of_outputs, self._squared_errors = np.zeros((units, units)), np.zeros(units)

    def add(self, features: np.ndarray, outputs: np.ndarray, targets: np.ndarray | None) -> None:
        """Count some rows. Only a regressor needs their targets."""
        features, outputs = features.astype(float), outputs.astype(float)
        self.rows += len(features)
        if not self._is_full:
            self._of_features += features.T @ features
        if self._likelihood == "gaussian":
            self._squared_errors += np.square(targets - outputs).sum(axis=0)
            return
        is_softmax, units = self._likelihood == "softmax", self._shape[1]
        probs = special.softmax(outputs, axis=1) if is_softmax else special.expit(outputs)
        probs[probs < _TINY] = 0  # their products would be subnormal, which is slow
        diagonal = probs if is_softmax else probs * special.expit(-outputs)
        if self._is_full:
            for unit in range(units):
                weighted = features * np.sqrt(diagonal[:, [unit]])
                self._of_features[unit::units, unit::units] += weighted.T @ weighted
        else:
            self._of_outputs += np.diag(diagonal.sum(axis=0))
        if is_softmax and self._is_full:
            both = (features[:, :, None] * probs[:, None]).reshape(len(probs), -1)
            self._of_features -= both.T @ both
        elif is_softmax:
            self._of_outputs -= probs.T @ probs

    def posterior(self, squared_weights: float, prior: float | None) -> Posterior:
        """The posterior with this prior, or with that of the greatest evidence (MacKay, 1992).

        The evidence is greatest at δ = γ / ‖θ‖², where θ are the weights and γ counts the
        directions that the data have settled. A regressor's noise is then its sum of squared errors
        divided by the number of rows less γ. Since γ depends on both, they are found by iteration.
        """
        found = replace(self._decomposed(), prior=prior or 1.0)
        for _ in range(100):
            last, settled = found, found.curvatures / (found.curvatures + found.prior)
            if prior is None:
                wanted = max(settled.sum(), 1e-6) / max(squared_weights, _TINY)
                found = replace(found, prior=math.sqrt(found.prior * wanted))
            if self._likelihood == "gaussian":
                free = np.maximum(self.rows - settled.sum(axis=0), 1)
                found = found.with_noise(self._squared_errors / free)
            if np.allclose([last.prior, *last.noise], [found.prior, *found.noise], 1e-7, 0):
                break
        return found

    def _decomposed(self) -> Posterior:
        (width, units), likelihood = self._shape, self._likelihood
        values, basis = _eigen(self._of_features)
        if self._is_full:
            return Posterior(
                likelihood, values, basis.reshape(width, units, -1), None, np.zeros(units)
            )
        if likelihood == "gaussian":
            ones = np.ones(units)
            return Posterior(likelihood, np.outer(values, ones), basis, np.eye(units), ones)
        own, output_basis = _eigen(self._of_outputs / self.rows)
        return Posterior(likelihood, np.outer(values, own), basis, output_basis, np.zeros(units))


def tuned(
    posterior: Posterior,
    features: np.ndarray,
    outputs: np.ndarray,
    targets: np.ndarray,
    sampled: bool,
) -> Posterior:
    """The posterior whose prior, and a regressor's noise, make held-out targets likeliest.

    Where the rows say little of the prior, it stays near its present value.
    """
    is_regressor, units = posterior.likelihood == "gaussian", outputs.shape[1]
    errors = np.square(targets - outputs, dtype=float).mean(axis=0) if is_regressor else np.ones(0)
    normal = np.random.default_rng(0).standard_normal((1, _TUNING_SAMPLES // 2, units))
    normal = np.concatenate([normal, -normal], axis=1).astype("float32")
    width = max(_TUNING_SAMPLES * units, posterior.basis[0].size)
    parts = trees.row_slices(len(outputs), max(1, _TUNING_ELEMENTS // width))

    def candidate(logs: np.ndarray) -> Posterior:
        found = replace(posterior, prior=posterior.prior * math.exp(logs[0]))
        return found.with_noise(errors * math.exp(logs[1])) if is_regressor else found

    def loss(logs: np.ndarray) -> float:
        fit = _log_likelihood(candidate(logs).spread, normal if sampled else None)
        total = sum(fit(features[part], outputs[part], targets[part]).sum() for part in parts)
        return (logs[0] / _TUNING_REACH) ** 2 / 2 - total

    start = np.zeros(1 + is_regressor)
    options = {"initial_simplex": [start, *np.eye(len(start))], "xatol": 0.02, "fatol": np.inf}
    return candidate(optimize.minimize(loss, start, method="Nelder-Mead", options=options).x)


def _log_likelihood(spread: Spread, normal: np.ndarray | None) -> Callable[..., np.ndarray]:
    """The function that gives each row's log likelihood: by these draws, or by the closed form."""

    def of_rows(features: np.ndarray, outputs: np.ndarray, targets: np.ndarray) -> np.ndarray:
        if spread.likelihood == "gaussian":
            std = spread.total_std(features).astype(float)
            return -np.log(std) - ((targets - outputs) / std) ** 2 / 2
        if normal is None:
            logits = spread.probit(features, outputs)[:, None]
        else:
            logits = outputs[:, None] + spread.deviations(features, normal)
        if spread.likelihood == "sigmoid":
            logs = special.log_expit(logits * (2 * targets[:, None] - 1))
        else:
            logs = special.log_softmax(logits, axis=-1)[np.arange(len(targets)), :, targets]
        return special.logsumexp(logs.astype(float), axis=1)

    return of_rows


def _eigen(matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    values, vectors = linalg.eigh(matrix, driver="evd", check_finite=False)
    return np.maximum(values, 0), np.ascontiguousarray(vectors, "float32")


def _cholesky(covariances: Array) -> Array:
    """For each matrix, U with UᵀU equal to it, in operations that every export format has."""
    xp, size = namespace(covariances), covariances.shape[-1]
    left, rows = covariances * (1 + _PIVOT_SHARE * xp.eye(size, dtype="float32")), []
    for index in range(size):
        pivot = xp.maximum(left[:, index, index], _PIVOT_SHARE * covariances[:, index, index])
        rows.append(left[:, index] / xp.sqrt(pivot + _TINY)[:, None])
        left = left - rows[-1][:, :, None] * rows[-1][:, None]
    return xp.stack(rows, axis=1)


def _without_shift(likelihood: str, roots: Array) -> Array:
    """Remove the part of the noise that moves all logits alike.

    A softmax ignores that part. No data narrow it, so it is large, and in single precision its
    rounding would swamp the rest.
    """
    mean = namespace(roots).mean(roots, axis=1, keepdims=True)
    return roots - mean if likelihood == "softmax" else roots
