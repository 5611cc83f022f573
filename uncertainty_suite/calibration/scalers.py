"""Make a classifier's probabilities match how often it is right."""

import functools
import warnings
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from uncertainty_suite.calibration.base import Calibrator, check_classes, row_chunks
from uncertainty_suite.calibration.reader import Reader, sum_to_one, to_probabilities
from uncertainty_suite.metrics.inputs import as_floats, as_labels
from uncertainty_suite.quantifiers import Head
from uncertainty_suite.quantifiers.arrays import softmax

_LOWEST, _HIGHEST = 1e-4, 1e4
_TINY = float(np.finfo(np.float32).tiny)


@dataclass(kw_only=True, eq=False)
class Scaler(Calibrator):
    """Maps outputs to better probabilities.

    Outputs are `(inputs, classes)`, `(inputs, samples, classes)`, whose mean probabilities are
    calibrated, or one unit for two classes. Unless `from_logits` or the model says, `fit` takes
    them for logits if any lies outside [0, 1], and `predict` reads them as `fit` did.
    """

    floor_ = None  # what stands for a probability of 0; a version-1 file finds it in each batch

    def fit(self, x: Any, labels: ArrayLike | None = None) -> Self:
        """Learn from data that the model was not trained on."""
        with self.learning(x, labels) as (reader, truth):
            outputs, head = _read(reader)
            if head is Head.UNKNOWN and self.from_logits is None:
                head = head.decide(targets=truth.all(), outputs=outputs)
            # Values are outputs that the labels do not fit, which `as_labels` explains.
            self.on_logits_ = head.are_logits or head is Head.VALUES
            self.floor_ = None
            logits = self._logits(outputs, self.on_logits_)
            self._fit(logits, as_labels(truth.all(), logits))
            self.classes_, self.floor_ = logits.shape[1], _least(np.exp(min(logits.min(), 0)))
        return self

    def predict(self, x: Any) -> np.ndarray:
        """Return calibrated probabilities, `(inputs, classes)`. A row with NaN gets NaN."""
        outputs, head = _read(self.reader(x))
        if self.on_logits_ and (head in (Head.SOFTMAX, Head.SIGMOID) or sum_to_one(outputs)):
            raise ValueError(
                f"This {type(self).__name__} was fitted on logits, but got probabilities. "
                "Pass logits, or fit it again."
            )
        logits = self._logits(outputs, self.on_logits_ or head.are_logits)
        check_classes(logits, self.classes_)
        probs = np.empty_like(logits)
        for rows in row_chunks(logits):
            probs[rows] = self._apply(np.asfortranarray(logits[rows]))
        return probs

    def _logits(self, outputs: np.ndarray, are_logits: bool) -> np.ndarray:
        if self.on_logits_ and outputs.ndim == 2 and outputs.shape[1] > 1:
            return outputs
        if self.on_logits_ and outputs.size == len(outputs):
            return np.column_stack([np.zeros_like(outputs), outputs])
        probs, least = to_probabilities(outputs, are_logits), _TINY
        if probs.dtype == np.float64:
            least = self.floor_ or _least(probs.min(where=probs > 0, initial=1))
        floor = np.full(probs.shape[1], least, probs.dtype)
        if outputs.ndim == 1 or outputs.shape[-1] == 1:  # a sigmoid rounds to 1 far sooner than 0
            floor[0] = np.finfo(probs.dtype).eps / 4
        return np.log(np.maximum(probs, floor))

    def _fit(self, logits: np.ndarray, labels: np.ndarray) -> None:
        raise NotImplementedError

    def _apply(self, logits: np.ndarray) -> np.ndarray:
        raise NotImplementedError


@dataclass(kw_only=True, eq=False)
class TemperatureScaler(Scaler):
    """`softmax(logits / temperature_)`, which never changes the predicted class.

    Guo et al. (2017), arXiv:1706.04599.

    >>> scaler = TemperatureScaler().fit([[0.01, 0.99]] * 4, [1, 1, 1, 0])
    >>> scaler.predict([[0.01, 0.99]]).round(3)
    array([[0.25, 0.75]])
    """

    def _fit(self, logits: np.ndarray, labels: np.ndarray) -> None:
        self.temperature_ = fit_temperature(logits, labels)

    def _apply(self, logits: np.ndarray) -> np.ndarray:
        return softmax(logits / self.temperature_)


@dataclass(kw_only=True, eq=False)
class VectorScaler(Scaler):
    """`softmax(scale_ · logits + shift_)`, with a scale and a shift for each class.

    A standard normal prior, on the shifts and on the scales' logarithms, centres the fit on
    temperature scaling. So classes with few examples do not become impossible or certain.
    Guo et al. (2017), arXiv:1706.04599.
    """

    def _fit(self, logits: np.ndarray, labels: np.ndarray) -> None:
        from scipy.optimize import minimize

        rows, classes = logits.shape
        temperature = optimal_temperature(logits, labels) or 1.0
        centre = logits.mean(axis=0, dtype=np.float64) / temperature
        parts = [
            np.ascontiguousarray(logits[part].T, np.float64) / temperature - centre[:, None]
            for part in row_chunks(logits)
        ]
        true = logits[np.arange(rows), labels].astype(np.float64) / temperature - centre[labels]
        observed = np.stack([np.bincount(labels, w, classes) for w in (true, None)])

        def loss(flat: np.ndarray) -> tuple[float, np.ndarray]:
            log_scale, shift = parameters = flat.reshape(2, classes)
            scale, total, expected = np.exp(log_scale), 0.0, np.zeros((2, classes))
            for part in parts:
                weights = part * scale[:, None] + (centre + shift)[:, None]
                top = weights.max(axis=0)
                weights -= top
                norm = np.exp(weights, out=weights).sum(axis=0)
                total += (top + np.log(norm)).sum()
                weights /= norm
                expected += np.einsum("cn,cn->c", weights, part), weights.sum(axis=1)
            total += flat @ flat / 2 - scale @ observed[0] - (centre + shift) @ observed[1]
            slope = (expected - observed) * [scale, np.ones(classes)] + parameters
            return total / rows, slope.ravel() / rows

        start = np.zeros(2 * classes)
        best = minimize(loss, start, jac=True, method="L-BFGS-B", bounds=[(-20, 20)] * len(start))
        log_scale, shift = best.x.reshape(2, classes)
        self.scale_ = np.exp(log_scale) / temperature
        self.shift_ = shift + centre * (1 - np.exp(log_scale))

    def _apply(self, logits: np.ndarray) -> np.ndarray:
        return softmax(logits * self.scale_ + self.shift_)


@dataclass(kw_only=True, eq=False)
class IsotonicScaler(Scaler):
    """A rising curve for each class, from its probability to its frequency; then normalised.

    The result is mixed with a uniform distribution at the weight of one more calibration input,
    so that no class is ever impossible. Zadrozny and Elkan (2002).
    """

    def _fit(self, logits: np.ndarray, labels: np.ndarray) -> None:
        probs = softmax(np.asfortranarray(logits))
        self.curves_ = [_rising_curve(column, labels == c) for c, column in enumerate(probs.T)]
        self.inputs_ = len(labels)

    def _apply(self, logits: np.ndarray) -> np.ndarray:
        probs = softmax(logits)
        mapped = np.array([np.interp(p, *xy) for p, xy in zip(probs.T, self.curves_, strict=True)])
        mapped = np.where(mapped.any(axis=0), mapped, probs.T)
        return (self.inputs_ * mapped / mapped.sum(axis=0) + 1 / len(mapped)).T / (self.inputs_ + 1)


def fit_temperature(logits: ArrayLike, labels: ArrayLike) -> float:
    """Return the T that minimises the negative log-likelihood of `softmax(logits / T)`.

    `logits` is `(inputs, classes)`; logarithms of probabilities serve too. When no input is
    misclassified the likelihood only grows as T falls to 0, which would make the model certain
    of everything, so T stays at 1 with a warning. Guo et al. (2017), arXiv:1706.04599.

    >>> round(fit_temperature([[0.0, 2.0]] * 4, [1, 1, 1, 0]), 3)  # 2 / ln 3
    1.82
    """
    values = as_floats("logits", logits)
    if values.ndim != 2 or values.shape[1] < 2:
        raise ValueError(f"logits must have shape (inputs, classes), got {values.shape}.")
    temperature = optimal_temperature(values, as_labels(labels, values))
    if temperature is None:
        warnings.warn(
            f"The model gets all {len(values)} inputs right, so they cannot show how overconfident "
            "it is, and the temperature stays at 1. Fit on more data that it was not trained on.",
            stacklevel=2,
        )
    return temperature or 1.0


def optimal_temperature(logits: np.ndarray, labels: np.ndarray) -> float | None:
    """`fit_temperature` for checked arrays. None if no input is misclassified."""
    from scipy.optimize import brentq

    gaps = logits.T.copy()  # with the classes first, sums over them are fast
    gaps -= gaps.max(axis=0)
    observed = gaps[labels, np.arange(len(labels))].sum(dtype=np.float64)
    if observed == 0:
        return None
    weights = np.empty_like(gaps)

    @functools.cache
    def excess(log_temperature: float) -> float:
        """The expected logit less the true one: the slope of the loss in 1/T, which is convex."""
        np.multiply(gaps, float(np.exp(-log_temperature)), out=weights)
        np.exp(weights.clip(-70, 0, out=weights), out=weights)  # subnormal numbers are slow
        expected = np.einsum("cn,cn->n", weights, gaps) / weights.sum(axis=0)
        return float(expected.sum(dtype=np.float64) - observed)

    step = np.log(4) if excess(0) > 0 else -np.log(4)
    near = 0.0
    while excess(near + step) * step > 0:
        near += step
        if not np.log(_LOWEST) < near < np.log(_HIGHEST):
            return _HIGHEST if step > 0 else _LOWEST
    return float(np.exp(brentq(excess, near, near + step, xtol=1e-6)))


def _rising_curve(values: np.ndarray, hits: np.ndarray) -> np.ndarray:
    """The corners, as rows x and y, of the least-squares rising fit of `hits` to `values`."""
    from scipy.optimize import isotonic_regression

    x, sizes = np.unique(values, return_counts=True)
    found = np.bincount(x.searchsorted(np.sort(values[hits])), minlength=len(x))
    fit = isotonic_regression(found / sizes, weights=sizes)
    corners = np.union1d(fit.blocks[:-1], fit.blocks[1:] - 1)
    return np.stack([x[corners], fit.x[corners]])


def _read(reader: Reader) -> tuple[np.ndarray, Head]:
    """The outputs to scale, and what they are."""
    if reader.samples_model:
        return reader.probabilities(), Head.SOFTMAX
    return reader.outputs(), reader.head


def _least(smallest: float) -> float:
    """What stands for a probability of 0, which must not exceed the `smallest` of the others."""
    return min(float(smallest), _TINY) or _TINY
