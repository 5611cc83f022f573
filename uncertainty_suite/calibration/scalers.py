"""Make a classifier's probabilities match how often it is right: the base, and a temperature."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from uncertainty_suite.calibration.base import (
    ClassCalibrator,
    check_classes,
    has_no_rows,
    row_chunks,
)
from uncertainty_suite.calibration.positions import Then
from uncertainty_suite.calibration.probabilities import to_probabilities
from uncertainty_suite.calibration.reader import Reader
from uncertainty_suite.calibration.temperature import fit_temperature, within_range
from uncertainty_suite.metrics.layout import IGNORED, sum_to_one
from uncertainty_suite.quantifiers import Head
from uncertainty_suite.quantifiers.arrays import Array, SameArray, cast_like, namespace, softmax

TINY = float(np.finfo(np.float32).tiny)
"""The least probability whose logarithm is taken in single precision."""


@dataclass(kw_only=True, eq=False, repr=False)
class Scaler(ClassCalibrator):
    """The base of the scalers, which map a classifier's outputs to better probabilities.

    A subclass learns in `_fit` and computes in `_apply`, and both get logits.
    """

    # What replaces a probability of 0 in a logarithm. Files of version 1 lack it, and take the
    # least positive probability of each batch.
    floor_ = None

    def fit(self, x: Any, labels: ArrayLike | None = None) -> Self:
        """Learn from data that the model was not trained on.

        Args:
            x: The inputs of `model`; or without one, probabilities or logits. Those have the
                classes on their last axis, or one sigmoid unit for two classes, or several
                sigmoid units. Of samples, the mean probabilities are calibrated. Unless
                `from_logits` says, an array is taken for logits if any value is outside [0, 1].
            labels: The true classes, unless `x` is a data set of `(x, y)` batches.

        Returns:
            This scaler.

        Raises:
            ValueError: If a row has NaN, or the labels do not suit the outputs.
        """
        with self._learning(x, labels) as (reader, _):
            outputs, truth = _read(reader, lambda values, inputs: values), reader.truth()
            head = Head.SOFTMAX if reader.samples_model else reader.head
            if head is Head.UNKNOWN and self.from_logits is None:
                head = head.decide(targets=truth.clip(0), outputs=outputs)
            self.on_logits_, self.floor_ = head.are_logits, None
            logits = self._read_logits(outputs, self.on_logits_, reader.layout.multi_label)
            self._fit(logits, truth)
            self.classes_ = logits.shape[1]
            self.floor_ = _floor_below(np.exp(min(logits.min(), 0)))
        return self

    def predict(self, x: Any) -> np.ndarray:
        """Give calibrated probabilities.

        Args:
            x: New data, of the kind that `fit` was given.

        Returns:
            An array of shape `(inputs, ..., classes)`. One sigmoid unit gives two classes, and
            several units give one probability each. A row or position with NaN gets NaN, and so
            does padding.

        Raises:
            ValueError: If it was fitted on logits and gets probabilities, if the number of classes
                differs from that of `fit`, or if the model has changed.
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

    def formula(self, outputs: SameArray) -> SameArray:
        """`predict` without checks, for use inside a Keras layer or an exported graph.

        Args:
            outputs: An array or a tensor `(inputs, ..., units)`, with no axis of samples. It holds
                logits if `fit` read logits (`on_logits_`), and otherwise probabilities.

        Returns:
            The calibrated probabilities, as an array or a tensor likewise.
        """
        xp = namespace(outputs)
        outputs = xp.expand_dims(outputs, -1) if self.layout.multi_label else outputs
        if self.on_logits_:
            return self._probabilities(within_range(_two_or_more(outputs)))
        logits = self._logarithm(Head.UNKNOWN.probabilities(outputs), outputs.shape[-1] == 1)
        return self._probabilities(logits)

    def _read_logits(self, outputs: np.ndarray, are_logits: bool, multi_label: bool) -> np.ndarray:
        """Logits `(rows, classes)` or `(rows, units, 2)`, from checked outputs or their samples."""
        if self.on_logits_ and outputs.ndim == 2:
            return within_range(_two_or_more(outputs[..., None] if multi_label else outputs))
        probs = to_probabilities(outputs, are_logits, multi_label)
        return self._logarithm(probs, multi_label or outputs.shape[-1] == 1)

    def _logarithm(self, probs: Array, of_units: bool) -> Array:
        """Probabilities as logits, which are finite also where a probability is 0."""
        xp, least, precision = namespace(probs), TINY, float(np.finfo(np.float32).eps)
        if xp is np and probs.dtype == np.float64:
            least = self.floor_ or _floor_below(probs.min(where=probs > 0, initial=1))
            precision = float(np.finfo(np.float64).eps)
        floor = np.full(probs.shape[-1], least)
        if of_units:  # a sigmoid rounds to 1 far sooner than to 0, so 1 − p needs a higher floor
            floor[0] = precision / 4
        return xp.log(xp.maximum(probs, cast_like(floor, probs)))

    def _probabilities(self, logits: Array) -> Array:
        probs = cast_like(self._apply(logits), logits)
        return probs[..., 1] if self.layout.multi_label else probs

    def _fit(self, logits: np.ndarray, labels: np.ndarray) -> None:
        """Learn from checked logits and class numbers."""
        raise NotImplementedError

    def _apply(self, logits: Array) -> Array:
        """The calibrated probabilities of an array or a tensor of logits."""
        raise NotImplementedError


@dataclass(kw_only=True, eq=False, repr=False)
class TemperatureScaler(Scaler):
    """Calibrates by `softmax(logits / temperature_)`, which never changes the predicted class.

    It suits most networks, and needs only a few hundred inputs. It cannot repair the effect of
    `class_weight` or resampling; `PlattScaler` can. Guo et al. (2017), arXiv:1706.04599.

    >>> scaler = TemperatureScaler().fit([[0.01, 0.99]] * 4, [1, 1, 1, 0])
    >>> scaler.predict([[0.01, 0.99]]).round(3)
    array([[0.25, 0.75]])

    Args:
        model: A model to run on `x`. Without one, `x` holds outputs that you already have.
        num_samples, batch_size, seed, from_logits, handles_nan: See `Calibrator`.
        ignore_class, multi_label, sampled, max_positions: For maps, sequences and multi-label
            outputs. See `Calibrator`.

    Attributes:
        temperature_: The divisor of the logits. It is above 1 for an overconfident model.
    """

    def _fit(self, logits: np.ndarray, labels: np.ndarray) -> None:
        if labels.ndim > 1:
            logits, labels = logits[labels != IGNORED], labels[labels != IGNORED]
        self.temperature_ = fit_temperature(logits, labels)

    def _apply(self, logits: Array) -> Array:
        return softmax(logits / self.temperature_)


def _two_or_more(logits: Array) -> Array:
    """Logits for at least two classes: a sigmoid's one logit z becomes (0, z)."""
    xp = namespace(logits)
    return xp.concatenate([xp.zeros_like(logits), logits], -1) if logits.shape[-1] == 1 else logits


def _read(reader: Reader, then: Then) -> np.ndarray:
    """Apply `then` to the outputs to scale: of a sampled model, its mean probabilities."""

    def of_means(probs: np.ndarray, inputs: Any) -> np.ndarray:
        return then(probs[..., 1] if reader.layout.multi_label else probs, inputs)

    return reader.probabilities(of_means) if reader.samples_model else reader.outputs(then)


def _floor_below(smallest: float) -> float:
    """What replaces a probability of 0. It must not exceed the `smallest` of the others."""
    return min(float(smallest), TINY) or TINY
