"""Refuse the inputs that the model is least sure of."""

import math
import warnings
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from uncertainty_suite import quantifiers
from uncertainty_suite.calibration.base import Calibrator, check_classes, share_rank
from uncertainty_suite.calibration.reader import Reader
from uncertainty_suite.core.checks import check_fraction
from uncertainty_suite.metrics.inputs import (
    as_column,
    as_flags,
    as_labels,
    as_numbers,
    as_targets,
    check_rows,
    one_each,
)
from uncertainty_suite.quantifiers.base import QuantifierLike

_CANDIDATES = 1000


@dataclass(eq=False)
class Abstainer(Calibrator):
    """Accepts an input when its score is at most `threshold_`.

    Give either `max_error` or `coverage`.

    >>> abstainer = Abstainer("pcs", coverage=0.6).fit([0.99, 0.9, 0.8, 0.6])
    >>> abstainer.accept([0.95, 0.55])
    array([ True, False])

    Attributes:
        quantifier: What scores the inputs, by default `"max_softmax"`. Confidences are negated, so
            higher is always less sure.
        max_error: Accept as much as can be shown to keep the share of wrong predictions, among
            accepted new inputs, at or below this.
        confidence: The share of validation sets for which that promise holds.
        coverage: Accept this share of new inputs.
        tolerance: For regression, how far from the target a prediction may be and count as right.
            Of several output elements, the worst score and the worst error count.
        coverage_, error_: The share of the validation data accepted, and the error among it.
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
        """Choose the threshold from held-out outputs, or the model's inputs.

        `coverage` needs no labels.
        """
        with self.learning(x, labels) as (reader, truth):
            predictions, scores, probs = self._read(reader)
            self._learn(scores, self._wrong(predictions, probs, truth.all()) if truth else None)
            self.classes_ = None if probs is None else probs.shape[1]
        return self

    def fit_scores(self, scores: ArrayLike, wrong: ArrayLike | None = None) -> Self:
        """Choose it from any scores (higher is less sure), and whether each prediction is wrong."""
        with self.fitting():
            self._learn(scores, wrong)
            self.classes_ = None
        return self

    def predict(self, x: Any) -> tuple[np.ndarray, np.ndarray]:
        """Return the predictions, and for each input whether it is accepted.

        A row with NaN or infinity is rejected, and gets the class -1 or the value NaN.
        """
        reader = self.reader(x)
        if self.quantifier is None and self.classes_ is None:
            raise ValueError(
                "This threshold was fitted on scores of an unknown kind. Use accept_scores, or "
                "name the quantifier that made them."
            )
        predictions, scores, probs = self._read(reader)
        if probs is not None and self.classes_ is not None:
            check_classes(probs, self.classes_)
        return predictions, self._accept(scores)

    def accept(self, x: Any) -> np.ndarray:
        """Return True for each input that is accepted."""
        return self.predict(x)[1]

    def accept_scores(self, scores: ArrayLike) -> np.ndarray:
        """`accept`, for scores like those of `fit_scores`. NaN is rejected."""
        self.check_ready()
        return self._accept(scores)

    @property
    def _quantifier(self) -> quantifiers.Quantifier:
        return quantifiers.get(self.quantifier or "max_softmax")

    def _learn(self, scores: ArrayLike, wrong: ArrayLike | None) -> None:
        values = as_column("scores", scores, infinite=True)
        if wrong is not None:
            wrong = as_flags("wrong", wrong)
            check_rows(scores=values, wrong=wrong)
        if self.coverage is not None:
            threshold = _threshold_for_share(values, self.coverage)
        elif wrong is None or self.max_error is None:
            raise ValueError("max_error needs to know which predictions are wrong. Pass labels.")
        else:
            threshold = _threshold_for_error(values, wrong, self.max_error, 1 - self.confidence)
        accepted = values <= threshold
        self.threshold_, self.coverage_ = float(threshold), float(accepted.mean())
        self.error_ = None if wrong is None else float(wrong[accepted].mean())

    def _accept(self, scores: ArrayLike) -> np.ndarray:
        values = one_each("scores", as_numbers("scores", scores))
        return values <= values.dtype.type(self.threshold_)

    def _read(self, reader: Reader) -> tuple[np.ndarray, np.ndarray, np.ndarray | None]:
        """The predictions, their scores, and any class probabilities."""
        if self.quantifier is None and self.model is None:
            outputs = reader.outputs()
            if outputs.size == len(outputs):
                raise ValueError(
                    "One number for each input could be a score or a probability. For scores, use "
                    "fit_scores and accept_scores. For a sigmoid's outputs, name a quantifier."
                )
        if self._quantifier.reads == "probabilities":
            return reader.classes([self._quantifier])[0]
        centre, scale, _ = reader.spreads([self._quantifier], padding=True)[0]
        return centre, _worst(scale, centre, self.model is not None), None

    def _wrong(
        self, predictions: np.ndarray, probs: np.ndarray | None, labels: np.ndarray
    ) -> np.ndarray | None:
        if probs is not None:
            return predictions != as_labels(labels, probs)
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
    """Each row's highest element, but for padding, which has no prediction. NaN if unknown."""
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


def _threshold_for_error(
    scores: np.ndarray, wrong: np.ndarray, max_error: float, risk: float
) -> float:
    """The highest threshold that passes an exact binomial test of "the error exceeds the target".

    Candidates are tested from the strictest up (Learn then Test; Angelopoulos et al., 2021,
    arXiv:2110.01052). Each has a part of `risk` and, if it passes, hands all it has to the next,
    which bounds the chance of any false pass by `risk` (the fallback procedure; Wiens, 2003).
    """
    from scipy.special import bdtr

    total = len(scores)
    least, first = (math.ceil(math.log(r) / math.log1p(-max_error)) + 1 for r in (risk, risk / 2))
    promise = f"an error of at most {max_error:g} with confidence {1 - risk:g}"
    if total < least:
        raise ValueError(
            f"Showing {promise} takes at least {least} validation inputs, got {total}. "
            "Add data, raise max_error, or lower confidence."
        )
    ranks = np.unique(np.linspace(min(first, total), total, _CANDIDATES).round().astype(int))
    released = np.interp(np.log(ranks), np.log([first, max(total, first + 1)]), [risk / 2, risk])
    released[-1] = risk
    ordered = np.sort(scores)
    thresholds = ordered[ranks - 1]
    accepted = ordered.searchsorted(thresholds, side="right")
    errors = np.sort(scores[wrong]).searchsorted(thresholds, side="right")
    trials = accepted - 1  # the input that sets a threshold is no evidence for it
    p_values = bdtr(np.minimum(errors, trials), trials, max_error)

    best, level = None, 0.0
    for threshold, p, part in zip(thresholds, p_values, np.diff(released, prepend=0), strict=True):
        best, level = (threshold, level + part) if p <= level + part else (best, 0.0)
    if best is None:
        nearest = np.lexsort((errors / accepted, p_values))[0]
        raise ValueError(
            f"No threshold can promise {promise}. The closest accepts {accepted[nearest]} of "
            f"{total} inputs, of which {errors[nearest]} are wrong. Raise max_error, add data, or "
            "try another quantifier; and check that higher scores mean less sure."
        )
    return best
