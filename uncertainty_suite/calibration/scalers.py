"""Make a classifier's probabilities match how often it is right."""

import functools
import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import ArrayLike

from uncertainty_suite.calibration.base import (
    ClassCalibrator,
    check_classes,
    has_no_rows,
    row_chunks,
)
from uncertainty_suite.calibration.positions import Then
from uncertainty_suite.calibration.reader import Reader, to_probabilities
from uncertainty_suite.metrics.inputs import as_floats, as_labels
from uncertainty_suite.metrics.layout import IGNORED, sum_to_one
from uncertainty_suite.quantifiers import Head
from uncertainty_suite.quantifiers.arrays import Array, cast_like, namespace, softmax

_LOWEST, _HIGHEST = 1e-4, 1e4
_TINY = float(np.finfo(np.float32).tiny)
_LARGEST_LOGIT = 1e20  # which any scale that a fit finds leaves finite, in single precision
_CERTAIN = 1e4  # a difference of logits beyond which nothing changes


@dataclass(kw_only=True, eq=False, repr=False)
class Scaler(ClassCalibrator):
    """Maps outputs to better probabilities.

    Outputs are `(inputs, ..., classes)`, one unit for two classes, or several sigmoid units. Of
    samples, the mean probabilities are calibrated. Unless `from_logits` or the model says, `fit`
    takes them for logits if any lies outside [0, 1], and `predict` reads them as `fit` did.
    """

    floor_ = None  # what stands for a probability of 0; a version-1 file finds it in each batch

    def fit(self, x: Any, labels: ArrayLike | None = None) -> Self:
        """Learn from data that the model was not trained on."""
        with self._learning(x, labels) as (reader, _):
            outputs, truth = _read(reader, lambda values, inputs: values), reader.truth()
            head = Head.SOFTMAX if reader.samples_model else reader.head
            if head is Head.UNKNOWN and self.from_logits is None:
                head = head.decide(targets=truth.clip(0), outputs=outputs)
            self.on_logits_, self.floor_ = head.are_logits, None
            logits = self._read_logits(outputs, self.on_logits_, reader.layout.multi_label)
            self._fit(logits, truth)
            self.classes_, self.floor_ = logits.shape[1], _least(np.exp(min(logits.min(), 0)))
        return self

    def predict(self, x: Any) -> np.ndarray:
        """Return calibrated probabilities, `(inputs, ..., classes)`, or one for each sigmoid unit.

        One unit alone gives two classes. A row or position with NaN gets NaN, and so does padding.
        """
        reader = self._reader_of_new_rows(x)
        if has_no_rows(x):
            return self._no_results(np.float32, self.classes_)

        def of_rows(outputs: np.ndarray, inputs: Any) -> np.ndarray:
            head = Head.SOFTMAX if reader.samples_model else reader.head
            if self.on_logits_ and (head in (Head.SOFTMAX, Head.SIGMOID) or sum_to_one(outputs)):
                raise ValueError(
                    f"This {type(self).__name__} was fitted on logits, but got probabilities. "
                    "Pass logits, or fit it again."
                )
            are_logits, is_multi = self.on_logits_ or head.are_logits, self.layout.multi_label
            logits = check_classes(self._read_logits(outputs, are_logits, is_multi), self.classes_)
            probs = np.empty(logits.shape[:2], logits.dtype)
            for rows in row_chunks(logits):
                probs[rows] = self._probabilities(np.asfortranarray(logits[rows]))
            return probs

        return _read(reader, of_rows)

    def formula(self, outputs: Array) -> Array:
        """`predict` on an array or tensor `(inputs, ..., units)`, with no samples and no checks.

        It takes logits if `on_logits_`, and otherwise probabilities.
        """
        xp = namespace(outputs)
        outputs = xp.expand_dims(outputs, -1) if self.layout.multi_label else outputs
        if self.on_logits_:
            return self._probabilities(_within_range(_two_or_more(outputs)))
        logits = self._logarithm(Head.UNKNOWN.probabilities(outputs), outputs.shape[-1] == 1)
        return self._probabilities(logits)

    def _read_logits(self, outputs: np.ndarray, are_logits: bool, multi_label: bool) -> np.ndarray:
        """`(rows, classes)`, or `(rows, units, 2)`, from checked outputs or samples of them."""
        if self.on_logits_ and outputs.ndim == 2:
            return _within_range(_two_or_more(outputs[..., None] if multi_label else outputs))
        probs = to_probabilities(outputs, are_logits, multi_label)
        return self._logarithm(probs, multi_label or outputs.shape[-1] == 1)

    def _logarithm(self, probs: Array, of_units: bool) -> Array:
        xp, least, precision = namespace(probs), _TINY, float(np.finfo(np.float32).eps)
        if xp is np and probs.dtype == np.float64:
            least = self.floor_ or _least(probs.min(where=probs > 0, initial=1))
            precision = float(np.finfo(np.float64).eps)
        floor = np.full(probs.shape[-1], least)
        if of_units:  # a sigmoid rounds to 1 far sooner than 0
            floor[0] = precision / 4
        return xp.log(xp.maximum(probs, cast_like(floor, probs)))

    def _probabilities(self, logits: Array) -> Array:
        probs = cast_like(self._apply(logits), logits)
        return probs[..., 1] if self.layout.multi_label else probs

    def _fit(self, logits: np.ndarray, labels: np.ndarray) -> None:
        raise NotImplementedError

    def _apply(self, logits: Array) -> Array:
        raise NotImplementedError


@dataclass(kw_only=True, eq=False, repr=False)
class TemperatureScaler(Scaler):
    """`softmax(logits / temperature_)`, which never changes the predicted class.

    Guo et al. (2017), arXiv:1706.04599.

    >>> scaler = TemperatureScaler().fit([[0.01, 0.99]] * 4, [1, 1, 1, 0])
    >>> scaler.predict([[0.01, 0.99]]).round(3)
    array([[0.25, 0.75]])
    """

    def _fit(self, logits: np.ndarray, labels: np.ndarray) -> None:
        if labels.ndim > 1:
            logits, labels = logits[labels != IGNORED], labels[labels != IGNORED]
        self.temperature_ = fit_temperature(logits, labels)

    def _apply(self, logits: Array) -> Array:
        return softmax(logits / self.temperature_)


@dataclass(kw_only=True, eq=False, repr=False)
class ClasswiseScaler(Scaler):
    """Learns something of each class, and of each sigmoid unit by itself.

    Attributes:
        seen_: Which classes had calibration rows. Any other keeps its probability, since no data
            says what it should be, and the rest is divided among these.
    """

    seen_ = None  # a version-1 file scales all

    def _fit(self, logits: np.ndarray, labels: np.ndarray) -> None:
        classes, found, seen = logits.shape[-1], [], []
        for unit in np.ndindex(logits.shape[1:-1]):
            values, truth = logits[:, *unit], labels[:, *unit]
            if (counted := truth != IGNORED).sum() < len(truth):
                values, truth = values[counted], truth[counted]
            seen.append(is_seen := np.bincount(truth, minlength=classes) > 0)
            if not is_seen.all():
                values, truth = values[:, is_seen], (is_seen.cumsum() - 1)[truth]
            learned = iter(self._fit_classes(values, truth) if is_seen.sum() > 1 else ())
            found += [next(learned, None) if each else None for each in is_seen]
        if idle := sum(each.sum() < 2 for each in seen):
            which = f" of {idle} of the {len(seen)} units" if len(seen) > 1 else ""
            warnings.warn(
                f"The labels{which} are all of one class, so {type(self).__name__} leaves those "
                "probabilities as they are. Fit on rows of at least two classes.",
                stacklevel=3,
            )
        self.seen_ = np.reshape(seen, logits.shape[1:])
        self._keep(found, len(labels))

    def _apply(self, logits: Array) -> Array:
        if self.seen_ is None or self.seen_.all():
            return self._scale(logits, lambda values: values)
        xp, probs = namespace(logits), softmax(logits)
        is_scaled = self.seen_ & (self.seen_.sum(axis=-1, keepdims=True) > 1)
        scaled = cast_like(is_scaled, probs)
        shares = self._scale(logits, lambda values: values * scaled + (scaled - 1) * 1e38) * scaled
        total = xp.maximum(xp.sum(shares, axis=-1, keepdims=True), _TINY)
        return shares / total * xp.sum(probs * scaled, axis=-1, keepdims=True) + probs * (
            1 - scaled
        )

    def _fit_classes(self, logits: np.ndarray, labels: np.ndarray) -> Iterable[Any]:
        """What is learned of each class, all of which have rows."""
        raise NotImplementedError

    def _keep(self, learned: list[Any], rows: int) -> None:
        """Store what was learned of each class of each unit; None stands for nothing."""
        raise NotImplementedError

    def _scale(self, logits: Array, only_seen: Callable[[Array], Array]) -> Array:
        """The probabilities, given what takes the other classes out of a softmax."""
        raise NotImplementedError


@dataclass(kw_only=True, eq=False, repr=False)
class VectorScaler(ClasswiseScaler):
    """`softmax(scale_ · logits + shift_)`, with a scale and a shift for each class.

    A standard normal prior, on the shifts and on the scales' logarithms, centres the fit on
    temperature scaling. So classes with few examples do not become impossible or certain.
    Guo et al. (2017), arXiv:1706.04599.
    """

    has_one_scale: ClassVar[bool] = False

    def _fit_classes(self, logits: np.ndarray, labels: np.ndarray) -> Iterable[Any]:
        from scipy.optimize import minimize

        rows, classes = logits.shape
        scales = 1 if self.has_one_scale else classes
        temperature = optimal_temperature(logits, labels) or 1.0
        middle = np.median(logits[:: 1 + rows // 1000], axis=0).astype(np.float64) / temperature
        parts, true = [], []
        for chunk in row_chunks(logits):
            values = np.ascontiguousarray(logits[chunk].T, np.float64) / temperature
            parts.append((values - middle[:, None]).clip(-_CERTAIN, _CERTAIN))
            true.append(parts[-1][labels[chunk], np.arange(values.shape[1])])
        usual = sum(part.sum(axis=1, where=abs(part) < _CERTAIN) for part in parts) / rows
        for part in parts:
            part -= usual[:, None]
        centre, own = middle + usual, np.concatenate(true) - usual[labels]
        observed = np.stack([np.bincount(labels, w, classes) for w in (own, None)])

        def loss(flat: np.ndarray) -> tuple[float, np.ndarray]:
            scale, shift = np.exp(flat[:scales]) * np.ones(classes), flat[scales:]
            total, expected = 0.0, np.zeros((2, classes))
            for part in parts:
                weights = part * scale[:, None] + (centre + shift)[:, None]
                top = weights.max(axis=0)
                weights -= top
                norm = np.exp(weights, out=weights).sum(axis=0)
                total += (top + np.log(norm)).sum()
                weights /= norm
                expected += np.einsum("cn,cn->c", weights, part), weights.sum(axis=1)
            total += flat @ flat / 2 - scale @ observed[0] - (centre + shift) @ observed[1]
            of_scale, of_shift = expected - observed
            slope = np.append((of_scale * scale).reshape(scales, -1).sum(axis=1), of_shift) + flat
            return total / rows, slope / rows

        start = np.zeros(scales + classes)
        best = minimize(loss, start, jac=True, method="L-BFGS-B", bounds=[(-20, 20)] * len(start))
        scale, shift = np.exp(best.x[:scales]) * np.ones(classes), best.x[scales:]
        return zip(scale / temperature, shift + centre * (1 - scale), strict=True)

    def _keep(self, learned: list[Any], rows: int) -> None:
        pairs = zip(*(each or (1.0, 0.0) for each in learned), strict=True)
        self.scale_, self.shift_ = (
            np.reshape(each, np.asarray(self.seen_).shape) for each in pairs
        )

    def _scale(self, logits: Array, only_seen: Callable[[Array], Array]) -> Array:
        scale, shift = (_constant(each, logits) for each in (self.scale_, self.shift_))
        return softmax(only_seen(logits * scale + shift))


@dataclass(kw_only=True, eq=False, repr=False)
class PlattScaler(VectorScaler):
    """`VectorScaler` with one scale for all classes: a temperature, and a shift for each class.

    The shifts repair class frequencies that differ from those of training, as after
    `class_weight` or resampling. For one sigmoid unit it is the scaling of Platt (1999), and for
    more classes the bias-corrected temperature scaling of Alexandari et al. (2020).

    >>> PlattScaler().fit([0.5] * 1000, [1] * 100 + [0] * 900).predict([0.5]).round(2)
    array([[0.9, 0.1]])
    """

    has_one_scale = True


@dataclass(kw_only=True, eq=False, repr=False)
class IsotonicScaler(ClasswiseScaler):
    """A rising curve for each class, from its probability to its frequency; then normalised.

    The result is mixed with a uniform distribution at the weight of one more calibration input,
    so that no class is ever impossible. Zadrozny and Elkan (2002).
    """

    def _fit_classes(self, logits: np.ndarray, labels: np.ndarray) -> Iterable[Any]:
        probs = softmax(np.asfortranarray(logits))
        return [_rising_curve(column, labels == c) for c, column in enumerate(probs.T)]

    def _keep(self, learned: list[Any], rows: int) -> None:
        self.curves_ = [np.zeros((2, 1)) if curve is None else curve for curve in learned]
        self.inputs_ = rows

    def _scale(self, logits: Array, only_seen: Callable[[Array], Array]) -> Array:
        xp, probs = namespace(logits), softmax(only_seen(logits))
        mapped = _on_curves(probs, self.curves_, probs.shape[-1 - self.layout.multi_label :])
        mapped = xp.where(xp.sum(mapped, axis=-1, keepdims=True) > 0, mapped, probs)
        mapped = mapped / xp.sum(mapped, axis=-1, keepdims=True)
        return (self.inputs_ * mapped + 1 / probs.shape[-1]) / (self.inputs_ + 1)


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
    temperature = optimal_temperature(_within_range(values), as_labels(labels, values))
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
    of_truth = gaps[labels, np.arange(len(labels))]
    if (observed := of_truth.sum(dtype=np.float64)) == 0:
        return None
    mistake = max(float(-observed / np.count_nonzero(of_truth)), 1e-12)
    unit = 1.0 if 1e-2 < mistake < 1e3 else mistake  # the search follows logits of an odd size
    weights = np.empty_like(gaps)

    @functools.cache
    def excess(log_temperature: float) -> float:
        """The expected logit less the true one: the slope of the loss in 1/T, which is convex."""
        np.multiply(gaps, float(np.exp(-log_temperature)) / unit, out=weights)
        np.exp(weights.clip(-70, 0, out=weights), out=weights)  # subnormal numbers are slow
        expected = np.einsum("cn,cn->n", weights, gaps) / weights.sum(axis=0)
        return float(expected.sum(dtype=np.float64) - observed)

    step = np.log(4) if excess(0) > 0 else -np.log(4)
    near = 0.0
    while excess(near + step) * step > 0:
        near += step
        if not np.log(_LOWEST) < near < np.log(_HIGHEST):
            return unit * (_HIGHEST if step > 0 else _LOWEST)
    return unit * float(np.exp(brentq(excess, near, near + step, xtol=1e-6)))


def _rising_curve(values: np.ndarray, hits: np.ndarray) -> np.ndarray:
    """The corners, as rows x and y, of the least-squares rising fit of `hits` to `values`."""
    from scipy.optimize import isotonic_regression

    x, sizes = np.unique(values, return_counts=True)
    found = np.bincount(x.searchsorted(np.sort(values[hits])), minlength=len(x))
    fit = isotonic_regression(found / sizes, weights=sizes)
    corners = np.union1d(fit.blocks[:-1], fit.blocks[1:] - 1)
    return np.stack([x[corners], fit.x[corners]])


def _on_curves(probs: Array, curves: list[np.ndarray], classes: tuple[int, ...]) -> Array:
    """Each class's probability on its curve, which is straight between its corners."""
    xp = namespace(probs)
    if xp is np:
        stretch = 2.0**200  # exact, and keeps the slope between subnormal corners finite
        mapped = np.empty_like(probs, np.float64)
        for at, (x, y) in zip(np.ndindex(classes), curves, strict=True):
            mapped[..., *at] = np.interp(probs[..., *at] * np.float64(stretch), x * stretch, y)
        return mapped
    corners = 1 + max(curve.shape[1] for curve in curves)
    padded = [np.pad(curve, ((0, 0), (0, corners - curve.shape[1])), "edge") for curve in curves]
    x, y = np.stack(padded, axis=1).reshape(2, *classes, corners).astype(np.float32)
    constants = x[..., 1:], np.maximum(np.diff(x), 1e-37), np.diff(y), y[..., 0]
    ends, widths, rises, start = (cast_like(np.array(each), probs) for each in constants)
    to_go = xp.minimum(xp.maximum(ends - xp.expand_dims(probs, -1), 0), widths) / widths
    return xp.sum((1 - to_go) * rises, axis=-1) + start


def _constant(values: np.ndarray, like: Array) -> Array:
    """Doubles stay on the host, where they keep the digits of a large shift."""
    return values if namespace(like) is np else cast_like(values, like)


def _two_or_more(logits: Array) -> Array:
    """One logit as those of two classes."""
    xp = namespace(logits)
    return xp.concatenate([xp.zeros_like(logits), logits], -1) if logits.shape[-1] == 1 else logits


def _within_range(logits: Array) -> Array:
    """Logits that no scale overflows, with the same softmax. All but absurd ones are unchanged."""
    xp = namespace(logits)
    if xp is np and max(-logits.min(), logits.max()) <= _LARGEST_LOGIT:
        return logits
    excess = xp.abs(xp.max(logits, axis=-1, keepdims=True)) / _LARGEST_LOGIT
    return xp.maximum(logits / xp.maximum(excess, 1), -2 * _LARGEST_LOGIT)


def _read(reader: Reader, then: Then) -> np.ndarray:
    """`then` of the outputs to scale. Those of a sampled model are its mean probabilities."""

    def of_means(probs: np.ndarray, inputs: Any) -> np.ndarray:
        return then(probs[..., 1] if reader.layout.multi_label else probs, inputs)

    return reader.probabilities(of_means) if reader.samples_model else reader.outputs(then)


def _least(smallest: float) -> float:
    """What stands for a probability of 0, which must not exceed the `smallest` of the others."""
    return min(float(smallest), _TINY) or _TINY
