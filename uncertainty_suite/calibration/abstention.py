"""Refuse the inputs that the model is least sure of."""

import math
import warnings
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike

from uncertainty_suite import quantifiers
from uncertainty_suite.calibration.base import ClassCalibrator, check_classes, has_no_rows
from uncertainty_suite.calibration.error_bounds import threshold_for_error
from uncertainty_suite.calibration.ranks import share_rank
from uncertainty_suite.calibration.reader import Classified, Reader
from uncertainty_suite.core.checks import check_fraction
from uncertainty_suite.core.display import as_html, frame_of
from uncertainty_suite.core.trees import FLOAT32_MAX
from uncertainty_suite.metrics.inputs import (
    as_column,
    as_flags,
    as_numbers,
    as_targets,
    check_rows,
    one_each,
)
from uncertainty_suite.metrics.layout import IGNORED
from uncertainty_suite.quantifiers.arrays import SameArray, namespace
from uncertainty_suite.quantifiers.base import QuantifierLike

if TYPE_CHECKING:
    import pandas as pd


class Decisions(NamedTuple):
    """What `Abstainer.predict` returns. It unpacks as a pair.

    Args:
        predictions: The predicted classes, or a regressor's values.
        accepted: True where the prediction is sure enough to use.
    """

    predictions: np.ndarray
    accepted: np.ndarray

    def to_frame(self) -> "pd.DataFrame":
        """A table with the columns `prediction` and `accepted`, and a row for each prediction."""
        predictions, accepted = self
        of_each_value = np.broadcast_to(accepted.T, predictions.T.shape).T
        return frame_of({"prediction": predictions, "accepted": of_each_value})

    def _repr_html_(self) -> str:
        return as_html(self.to_frame())


@dataclass(eq=False, repr=False)
class Abstainer(ClassCalibrator):
    """Accepts a prediction when its uncertainty is at most `threshold_`, and refuses the rest.

    Give either `max_error` or `coverage`. The error is bounded over all accepted inputs together,
    so check a rare class with `us.metrics.class_table`.

    A classifier's pixels, tokens and sigmoid units are each accepted or not. Those of one input
    depend on each other, so `max_error` then bounds the mean, over inputs, of the error among an
    input's accepted positions. That needs many inputs, however large they are.

    >>> abstainer = Abstainer("pcs", coverage=0.6).fit([0.99, 0.9, 0.8, 0.6])
    >>> abstainer.predict([0.95, 0.45])
    Decisions(predictions=array([1, 0]), accepted=array([ True, False]))

    Args:
        quantifier: What scores the inputs, by default `"max_softmax"`. Confidences are negated, so
            that a higher score is always less sure.
        max_error: The highest share of wrong predictions among accepted new inputs. It accepts as
            many inputs as the held-out data can show to be safe.
        confidence: The probability, over held-out sets, that the bound `max_error` holds.
        coverage: The share of new inputs to accept.
        tolerance: For regression, how far from the target a prediction may be and count as right.
            If an input has several outputs, their worst score and their worst error count.
        model: A model to run on `x`. Without one, `x` holds outputs that you already have.
        num_samples, batch_size, seed, from_logits, handles_nan: See `Calibrator`.
        ignore_class, multi_label, sampled, max_positions: For maps, sequences and multi-label
            outputs. See `Calibrator`.

    Attributes:
        threshold_: The highest score that is accepted.
        coverage_: The share of the held-out data that is accepted.
        error_: The share of wrong predictions among those; None if `fit` had no labels.
    """

    quantifier: QuantifierLike | None = None
    max_error: float | None = None
    confidence: float = 0.95
    coverage: float | None = None
    tolerance: float | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.quantifier is not None:
            quantifiers.get(self.quantifier)
        if (self.max_error is None) == (self.coverage is None):
            raise ValueError(
                f"Give one of max_error and coverage, got max_error={self.max_error} and "
                f"coverage={self.coverage}."
            )
        for name in ("confidence", "max_error" if self.coverage is None else "coverage"):
            check_fraction(name, getattr(self, name))

    @property
    def samples_model(self) -> bool:
        return super().samples_model and self._quantifier.takes_samples

    def fit(self, x: Any, labels: ArrayLike | None = None) -> Self:
        """Choose the threshold on data that the model was not trained on.

        Args:
            x: Probabilities, samples or a regressor's `(mean, std)`; or the inputs of `model`.
            labels: The true classes or targets, unless `x` is a data set of `(x, y)` batches.
                With `coverage`, none are needed.

        Returns:
            This abstainer.

        Raises:
            ValueError: If no threshold can be shown to keep `max_error`, or a row has NaN.
        """
        with self._learning(x, labels) as (reader, truth):
            if self._reads_classes(reader):
                self._learn_classes(reader, bool(truth))
            else:
                predictions, scores = self._values(reader)
                self._learn(scores, self._wrong(predictions, truth.all()) if truth else None)
                self.classes_: int | None = None
        return self

    def fit_scores(self, scores: ArrayLike, wrong: ArrayLike | None = None) -> Self:
        """Choose the threshold for scores of your own, such as a monitor's.

        Args:
            scores: One for each held-out input. Higher must mean less sure.
            wrong: Whether each prediction is wrong. With `coverage`, it is not needed.

        Returns:
            This abstainer, for use with `accept_scores`.

        Raises:
            ValueError: If no threshold can be shown to keep `max_error`, or a score is NaN.
        """
        with self.fitting():
            self._learn(scores, wrong)
            self.classes_ = self.layout_ = None
        return self

    def predict(self, x: Any) -> Decisions:
        """Predict, and say which predictions are accepted.

        Args:
            x: New data, of the kind that `fit` was given.

        Returns:
            The pair `(predictions, accepted)`. For a classifier's maps, sequences and sigmoid
            units, both have an entry for each position or unit. A row with NaN or infinity is
            refused, and gets the class -1 or the value NaN.

        Raises:
            ValueError: If it was fitted by `fit_scores` and has no quantifier to compute them.
        """
        reader = self._reader_of_new_rows(x)
        if self.quantifier is None and self.classes_ is None:
            raise ValueError(
                "This threshold was fitted on scores of an unknown kind. Use accept_scores, or "
                "name the quantifier that made them."
            )
        if has_no_rows(x):
            units = [self.classes_ or 0] * self.layout.multi_label
            kind = int if self._quantifier.reads == "probabilities" else np.float32
            return Decisions(self._no_results(kind, *units), self._no_results(bool, *units))
        if not self._reads_classes(reader):
            predictions, scores = self._values(reader)
            return Decisions(predictions, self.formula(scores))

        def of_rows(found: list[Classified], inputs: Any) -> tuple[np.ndarray, np.ndarray]:
            predictions, scores, probs = found[0]
            check_classes(probs, self.classes_ or probs.shape[1])
            return predictions, self.formula(scores)

        return Decisions(*reader.classes([self._quantifier], of_rows))

    def accept(self, x: Any) -> np.ndarray:
        """Say which predictions are accepted.

        Args:
            x: New data, of the kind that `fit` was given.

        Returns:
            The booleans `predict(x).accepted`.
        """
        return self.predict(x).accepted

    def accept_scores(self, scores: ArrayLike) -> np.ndarray:
        """Say which scores of your own are accepted.

        Args:
            scores: One for each input, of the kind that `fit_scores` was given.

        Returns:
            Booleans of shape `(inputs,)`. NaN is refused.
        """
        self.check_ready()
        if has_no_rows(scores):
            return np.empty(0, bool)
        return self.formula(one_each("scores", as_numbers("scores", scores)))

    def formula(self, scores: SameArray) -> SameArray:
        """`accept_scores` without checks, for use inside a Keras layer or an exported graph.

        Args:
            scores: An array or a tensor of any shape.

        Returns:
            Booleans of the same shape.
        """
        threshold = self.threshold_
        is_double = namespace(scores) is np and scores.itemsize > 4
        if math.isfinite(threshold) and not is_double:  # it must not overflow in single precision
            threshold = min(max(threshold, -FLOAT32_MAX), FLOAT32_MAX)
        return scores <= threshold

    @property
    def _quantifier(self) -> quantifiers.Quantifier:
        return quantifiers.get(self.quantifier or "max_softmax")

    def _learn_classes(self, reader: Reader, has_labels: bool) -> None:
        predictions, scores, probs = reader.classes([self._quantifier])[0]
        truth = reader.truth() if has_labels else predictions
        counted = slice(None) if truth.ndim == 1 else truth != IGNORED
        inputs = None
        if reader.inputs is not None and not reader.layout.is_flat:
            inputs = np.broadcast_to(reader.inputs, truth.shape[::-1]).T[counted]
        wrong = (predictions != truth)[counted] if has_labels else None
        self._learn(scores[counted], wrong, inputs)
        self.classes_ = probs.shape[1]

    def _learn(
        self, scores: ArrayLike, wrong: ArrayLike | None, inputs: np.ndarray | None = None
    ) -> None:
        values = as_column("scores", scores, infinite=True)
        if wrong is not None:
            wrong = as_flags("wrong", wrong)
            check_rows(scores=values, wrong=wrong)
        if self.coverage is not None:
            threshold = _threshold_for_share(values, self.coverage)
        elif wrong is None or self.max_error is None:
            raise ValueError("max_error needs to know which predictions are wrong. Pass labels.")
        else:
            risk = 1 - self.confidence
            threshold = threshold_for_error(values, wrong, self.max_error, risk, inputs)
        accepted = values <= threshold
        self.threshold_, self.coverage_ = float(threshold), float(accepted.mean())
        self.error_ = None if wrong is None else float(wrong[accepted].mean())

    def _reads_classes(self, reader: Reader) -> bool:
        if self.quantifier is None and reader.is_one_number_each():
            raise ValueError(
                "One number for each input could be a score or a probability. For scores, use "
                "fit_scores and accept_scores. For a sigmoid's outputs, name a quantifier."
            )
        return self._quantifier.reads == "probabilities"

    def _values(self, reader: Reader) -> tuple[np.ndarray, np.ndarray]:
        """A regressor's predictions, and the score of each input."""
        centre, scale, _ = reader.spreads([self._quantifier], padding=True)[0]
        return centre, _worst(scale, centre, self.model is not None)

    def _wrong(self, predictions: np.ndarray, labels: np.ndarray) -> np.ndarray | None:
        if self.tolerance is None and self.coverage is not None:
            return None
        if self.tolerance is None or not self.tolerance >= 0:
            raise ValueError(
                "For regression, set tolerance to the largest error that counts as right, "
                f"got {self.tolerance}."
            )
        errors = abs(as_targets("labels", labels, predictions) - predictions)
        return _worst(errors, predictions, self.model is not None) > self.tolerance


def _worst(elements: np.ndarray, predictions: np.ndarray, may_be_padded: bool) -> np.ndarray:
    """The highest element of each row, or NaN if the row's predictions are unknown.

    A padded position has no prediction either. If there may be padding, such positions are
    skipped, and a row is unknown only if it has no prediction at all.
    """
    elements, absent = (
        each.reshape(len(each), -1) for each in (elements, ~np.isfinite(predictions))
    )
    unknown = absent.all(axis=1) if may_be_padded else absent.any(axis=1)
    return np.where(unknown, np.nan, elements.max(axis=1, where=~absent, initial=-np.inf))


def _threshold_for_share(scores: np.ndarray, share: float) -> float:
    rank = min(share_rank(len(scores), share), len(scores))
    threshold = np.partition(scores, rank - 1)[rank - 1]
    accepted = np.count_nonzero(scores <= threshold)
    if accepted - rank > 0.02 * len(scores):
        warnings.warn(
            f"So many scores equal {threshold:.4g} that the threshold accepts "
            f"{accepted / len(scores):.0%} of the inputs, not {share:.0%}. "
            "A finer score, such as an entropy, can come closer.",
            stacklevel=4,
        )
    return threshold
