"""Scalers that learn something of each class: vector, Platt and isotonic scaling."""

import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from uncertainty_suite.calibration.base import row_chunks
from uncertainty_suite.calibration.scalers import TINY, Scaler
from uncertainty_suite.calibration.temperature import optimal_temperature
from uncertainty_suite.metrics.layout import IGNORED
from uncertainty_suite.quantifiers.arrays import Array, cast_like, namespace, softmax

_CERTAIN = 1e4  # a difference of logits beyond which no probability changes


@dataclass(kw_only=True, eq=False, repr=False)
class ClasswiseScaler(Scaler):
    """The base of the scalers that learn something of each class, and of each sigmoid unit.

    Attributes:
        seen_: Which classes had calibration rows. Any other keeps its probability, since no data
            says what it should be, and the rest is divided among these.
    """

    seen_ = None  # files of version 1 lack it, and scale every class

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
        if unscaled := sum(each.sum() < 2 for each in seen):
            which = f" of {unscaled} of the {len(seen)} units" if len(seen) > 1 else ""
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
        total = xp.maximum(xp.sum(shares, axis=-1, keepdims=True), TINY)
        to_divide = xp.sum(probs * scaled, axis=-1, keepdims=True)
        return shares / total * to_divide + probs * (1 - scaled)

    def _fit_classes(self, logits: np.ndarray, labels: np.ndarray) -> Iterable[Any]:
        """Return what is learned of each class. Every one of these classes has rows."""
        raise NotImplementedError

    def _keep(self, learned: list[Any], rows: int) -> None:
        """Store what was learned of each class of each unit, which is None if it had no rows."""
        raise NotImplementedError

    def _scale(self, logits: Array, only_seen: Callable[[Array], Array]) -> Array:
        """The calibrated probabilities. `only_seen` sets unseen classes' logits far below zero."""
        raise NotImplementedError


@dataclass(kw_only=True, eq=False, repr=False)
class VectorScaler(ClasswiseScaler):
    """Calibrates by `softmax(scale_ · logits + shift_)`, with a scale and a shift for each class.

    It suits classes that are skewed differently. A standard normal prior, on the shifts and on the
    scales' logarithms, centres the fit on temperature scaling. So classes with few examples do not
    become impossible or certain. Guo et al. (2017), arXiv:1706.04599.

    >>> scaler = VectorScaler().fit([[0.5, 0.3, 0.2]] * 900, [0, 1, 2] * 300)
    >>> scaler.predict([[0.5, 0.3, 0.2]]).round(2)
    array([[0.33, 0.33, 0.33]])

    Args:
        model: A model to run on `x`. Without one, `x` holds outputs that you already have.
        num_samples, batch_size, seed, from_logits, handles_nan: See `Calibrator`.
        ignore_class, multi_label, sampled, max_positions: For maps, sequences and multi-label
            outputs. See `Calibrator`.

    Attributes:
        scale_, shift_: A number for each class.
        seen_: Which classes had rows in `fit`. Any other keeps its probability.
    """

    _has_one_scale: ClassVar[bool] = False

    def _fit_classes(self, logits: np.ndarray, labels: np.ndarray) -> Iterable[Any]:
        return zip(*_scales_and_shifts(logits, labels, self._has_one_scale), strict=True)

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
    """Calibrates by a temperature, and a shift for each class. Choose it for rare classes.

    The shifts repair class frequencies that differ from those of training, as after
    `class_weight` or resampling. For one sigmoid unit it is the scaling of Platt (1999), and for
    more classes the bias-corrected temperature scaling of Alexandari et al. (2020).

    >>> PlattScaler().fit([0.5] * 1000, [1] * 100 + [0] * 900).predict([0.5]).round(2)
    array([[0.9, 0.1]])

    Args:
        model: A model to run on `x`. Without one, `x` holds outputs that you already have.
        num_samples, batch_size, seed, from_logits, handles_nan: See `Calibrator`.
        ignore_class, multi_label, sampled, max_positions: For maps, sequences and multi-label
            outputs. See `Calibrator`.

    Attributes:
        scale_, shift_: As in `VectorScaler`, but all classes have the same scale.
        seen_: Which classes had rows in `fit`. Any other keeps its probability.
    """

    _has_one_scale = True


@dataclass(kw_only=True, eq=False, repr=False)
class IsotonicScaler(ClasswiseScaler):
    """Calibrates by a rising curve for each class, from its probability to its frequency.

    It repairs a distortion of any shape, but needs thousands of inputs. The curves' values are
    normalised, and mixed with a uniform distribution at the weight of one more calibration input,
    so that no class is ever impossible. Zadrozny and Elkan (2002).

    >>> scaler = IsotonicScaler().fit([0.1] * 500 + [0.9] * 500, [0] * 700 + [1] * 300)
    >>> scaler.predict([0.9]).round(2)
    array([[0.4, 0.6]])

    Args:
        model: A model to run on `x`. Without one, `x` holds outputs that you already have.
        num_samples, batch_size, seed, from_logits, handles_nan: See `Calibrator`.
        ignore_class, multi_label, sampled, max_positions: For maps, sequences and multi-label
            outputs. See `Calibrator`.

    Attributes:
        curves_: For each class, the corners of its curve, as the two rows x and y.
        seen_: Which classes had rows in `fit`. Any other keeps its probability.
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


def _scales_and_shifts(
    logits: np.ndarray, labels: np.ndarray, has_one_scale: bool
) -> tuple[np.ndarray, np.ndarray]:
    """The most probable scale and shift of each class, under the prior of `VectorScaler`."""
    from scipy.optimize import minimize

    rows, classes = logits.shape
    num_scales = 1 if has_one_scale else classes
    temperature = optimal_temperature(logits, labels) or 1.0
    # Each class's logits are centred, so that a change of its scale does not act as a shift.
    # The median comes first, because it finds the extreme logits that must stay out of the mean.
    median = np.median(logits[:: 1 + rows // 1000], axis=0).astype(np.float64) / temperature
    parts, true_logits = [], []  # each part is (classes, some rows)
    for chunk in row_chunks(logits):
        values = np.ascontiguousarray(logits[chunk].T, np.float64) / temperature
        parts.append((values - median[:, None]).clip(-_CERTAIN, _CERTAIN))
        true_logits.append(parts[-1][labels[chunk], np.arange(values.shape[1])])
    mean = sum(part.sum(axis=1, where=abs(part) < _CERTAIN) for part in parts) / rows
    for part in parts:
        part -= mean[:, None]
    centre, of_truth = median + mean, np.concatenate(true_logits) - mean[labels]
    # For each class: the sum of its logits in its own rows, and the number of those rows.
    observed = np.stack([np.bincount(labels, w, classes) for w in (of_truth, None)])

    def unpack(flat: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return np.exp(flat[:num_scales]) * np.ones(classes), flat[num_scales:]

    def loss_and_gradient(flat: np.ndarray) -> tuple[float, np.ndarray]:
        scale, shift = unpack(flat)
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
        of_log_scale = (of_scale * scale).reshape(num_scales, -1).sum(axis=1)
        return total / rows, (np.append(of_log_scale, of_shift) + flat) / rows

    start = np.zeros(num_scales + classes)
    bounds = [(-20, 20)] * len(start)
    best = minimize(loss_and_gradient, start, jac=True, method="L-BFGS-B", bounds=bounds)
    scale, shift = unpack(best.x)
    return scale / temperature, shift + centre * (1 - scale)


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
    # Tensors have no `interp`, so each segment adds the part of its rise that lies below `probs`.
    corners = 1 + max(curve.shape[1] for curve in curves)
    padded = [np.pad(curve, ((0, 0), (0, corners - curve.shape[1])), "edge") for curve in curves]
    x, y = np.stack(padded, axis=1).reshape(2, *classes, corners).astype(np.float32)
    constants = x[..., 1:], np.maximum(np.diff(x), 1e-37), np.diff(y), y[..., 0]
    ends, widths, rises, start = (cast_like(np.array(each), probs) for each in constants)
    to_go = xp.minimum(xp.maximum(ends - xp.expand_dims(probs, -1), 0), widths) / widths
    return xp.sum((1 - to_go) * rises, axis=-1) + start


def _constant(values: np.ndarray, like: Array) -> Array:
    """`values` for arithmetic with `like`. Arrays stay float64, since a shift may be large."""
    return values if namespace(like) is np else cast_like(values, like)
