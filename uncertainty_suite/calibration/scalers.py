"""Make a classifier's probabilities match how often it is right."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from uncertainty_suite.calibration.base import Calibrator, check_classes, row_chunks
from uncertainty_suite.calibration.temperature import fit_temperature, optimal_temperature
from uncertainty_suite.metrics.inputs import as_labels
from uncertainty_suite.metrics.labelled import Labelled
from uncertainty_suite.quantifiers.arrays import softmax


@dataclass(kw_only=True, eq=False)
class Scaler(Calibrator):
    """Maps outputs to better probabilities.

    Outputs are `(inputs, classes)`, `(inputs, samples, classes)`, whose mean probabilities are
    calibrated, or one unit for two classes. Unless `from_logits` says, `fit` takes them for
    logits if any lies outside [0, 1], and `predict` reads them as `fit` did.
    """

    def fit(self, x: Any, labels: ArrayLike | None = None) -> Self:
        """Learn from data that the model was not trained on."""
        with self.fitting(x):
            data = Labelled(x, labels, self)
            outputs = self._read(data.x)
            outside = bool(outputs.min() < 0 or outputs.max() > 1 + 1e-6)
            are_logits = outside if self.from_logits is None else self.from_logits
            are_logits = are_logits and not self.samples_model
            logits = self._logits(outputs, are_logits)
            self._fit(logits, as_labels(data.labels(), logits))
            self.classes_, self.on_logits_ = logits.shape[1], are_logits
        return self

    def predict(self, x: Any) -> np.ndarray:
        """Return calibrated probabilities, of shape `(inputs, classes)`."""
        self.check_ready()
        x = self.match_columns(x)
        outputs = self._read(x)
        if self.on_logits_ and (self.samples_model or _sum_to_one(outputs)):
            raise ValueError(
                f"This {type(self).__name__} was fitted on an array of logits, but got "
                "probabilities. Pass logits, or fit it again."
            )
        are_logits = self.on_logits_ or bool(self.from_logits and not self.samples_model)
        logits = check_classes(self._logits(outputs, are_logits), self.classes_)
        probs = np.empty_like(logits)
        for rows in row_chunks(logits):
            probs[rows] = self._apply(np.asfortranarray(logits[rows]))
        return probs

    def _read(self, x: Any) -> np.ndarray:
        return self.read_probabilities(x) if self.samples_model else self.read_outputs(x)

    def _logits(self, outputs: np.ndarray, are_logits: bool) -> np.ndarray:
        if are_logits and outputs.ndim == 2 and outputs.shape[1] > 1:
            return outputs
        if are_logits and outputs.size == len(outputs):
            return np.column_stack([np.zeros_like(outputs), outputs])
        probs = self.to_probabilities(outputs, are_logits)
        floor = np.full(probs.shape[1], np.finfo(np.float32).tiny, probs.dtype)
        if probs.dtype == np.float64:
            floor = np.minimum(floor, probs.min(where=probs > 0, initial=1))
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


def _rising_curve(values: np.ndarray, hits: np.ndarray) -> np.ndarray:
    """The corners, as rows x and y, of the least-squares rising fit of `hits` to `values`."""
    from scipy.optimize import isotonic_regression

    x, sizes = np.unique(values, return_counts=True)
    found = np.bincount(x.searchsorted(np.sort(values[hits])), minlength=len(x))
    fit = isotonic_regression(found / sizes, weights=sizes)
    corners = np.union1d(fit.blocks[:-1], fit.blocks[1:] - 1)
    return np.stack([x[corners], fit.x[corners]])


def _sum_to_one(outputs: np.ndarray) -> bool:
    first = outputs[:100]
    several = outputs.ndim > 1 and outputs.shape[-1] > 1
    return bool(several and first.min() >= 0 and np.allclose(first.sum(axis=-1), 1))
