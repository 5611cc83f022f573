"""From a classifier's outputs to calibrated probabilities, sets and an uncertainty."""

import warnings
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from uncertainty_suite.calibration import (
    ConformalClassifier,
    PlattScaler,
    TemperatureScaler,
    VectorScaler,
)
from uncertainty_suite.calibration.scalers import Scaler
from uncertainty_suite.guard.running import Reading
from uncertainty_suite.guard.verdict import Fields
from uncertainty_suite.metrics.layout import IGNORED, nothing_counts, position_labels
from uncertainty_suite.quantifiers import Head, Quantifier, Scorer
from uncertainty_suite.quantifiers.arrays import Array, namespace
from uncertainty_suite.quantifiers.classification import MaxSoftmax

# The candidates, simplest first, each with the standard errors by which it must beat the best so
# far. The last two can change a predicted class, so they need clear evidence.
_SCALERS = ((TemperatureScaler, 0), (PlattScaler, 2), (VectorScaler, 2))
_FOLDS = 4
# To bound the time, a scaler sees at most so many probabilities, but at least so many rows.
_MOST_VALUES, _LEAST_ROWS = 2**19, 2000


class Estimate(NamedTuple):
    """The model's own probabilities, and the score of a quantifier of samples if there is one."""

    probabilities: Array
    score: Array = None


@dataclass
class Classes:
    """The guard's steps for a classifier. `estimate` and `fields` work on tensors too.

    Attributes:
        multi_label: Whether the outputs are several sigmoid units.
        scaler: None leaves the probabilities as they are.
    """

    head: Head
    quantifier: Quantifier | None
    multi_label: bool
    scaler: Scaler | None = None
    conformal: Any = None

    def estimate(self, reading: Reading) -> Estimate:
        """Reduce the model's outputs or samples to all that the other steps need."""
        drawn, plain = (
            None if x is None else self.head.probabilities(_with_unit_axis(x, axes))
            for x, axes in ((reading.samples, 3), (reading.point, 2))
        )
        mean = namespace(drawn).mean(drawn, axis=1) if plain is None else plain
        is_of_samples = self.quantifier is not None and self.quantifier.takes_samples
        score = self._score(drawn, None) if is_of_samples else None
        return Estimate(mean[..., 1] if self.multi_label else mean, score)

    def fields(self, estimate: Estimate) -> Fields:
        """The verdict's `prediction`, `probabilities`, `sets` and `uncertainty`."""
        probs, score = self._scaled(self.scaler, estimate.probabilities), estimate.score
        each = self._distributions(probs)
        prediction, top = MaxSoftmax().calculate(each)
        if score is None:
            score = 1 - top if self.quantifier is None else self._score(None, each)
        return {
            "prediction": prediction,
            "probabilities": probs,
            "sets": self.conformal.formula(probs),
            "uncertainty": namespace(score).max(score, axis=-1) if self.multi_label else score,
        }

    def truth(self, y: np.ndarray, like: np.ndarray, real: Any, ignore_class: Any) -> np.ndarray:
        """The true classes, laid out as the probabilities `like`; `IGNORED` where none counts."""
        return position_labels(y, like.shape, self.multi_label, ignore_class, real=real)

    def fit_scaler(self, probs: np.ndarray, truth: np.ndarray) -> None:
        """Take the scaler with the least log loss under cross-validation, or none."""
        counts = (truth != IGNORED).any(axis=-1) if self.multi_label else truth != IGNORED
        places = np.flatnonzero(counts)
        if not len(places):
            raise nothing_counts()
        most = max(_MOST_VALUES // probs.shape[-1], _LEAST_ROWS)
        at = np.unravel_index(np.random.default_rng(0).permutation(places)[:most], counts.shape)
        probs, truth, inputs = probs[at], truth[at], np.unique(at[0], return_inverse=True)[1]
        # Rows that are all right cannot show how sure the model should be.
        has_errors = ((self._distributions(probs).argmax(axis=-1) != truth) & (truth >= 0)).any()
        best, least = None, self._losses(None, probs, truth, inputs)
        with warnings.catch_warnings(action="ignore"):  # a scaler warns if a fold has no errors
            for kind, margin in _SCALERS if inputs.max() >= _FOLDS and has_errors else ():
                gains = least - (losses := self._losses(kind, probs, truth, inputs))
                if gains.mean() > margin * gains.std() / np.sqrt(len(gains)) + 1e-6:
                    best, least = kind, losses
            self.scaler = best and self._fitted(best, probs, truth)

    def fit_sets(self, probs: np.ndarray, truth: np.ndarray, alpha: float, by_class: Any) -> None:
        """Learn the sets' thresholds, from other rows than the scaler's."""
        self.conformal = ConformalClassifier(
            alpha, "thr", allow_empty=False, by_class=by_class, **self._layout(truth)
        ).fit(self._scaled(self.scaler, probs), truth)

    def rows_by_class(self, truth: np.ndarray, classes: int) -> np.ndarray:
        """How many independent rows each class is worth.

        The positions of one input may all fail together, so this is Kish's effective number of
        inputs. With one decision for each input, that is their count. Of several sigmoid units,
        unit u has the classes 2u (absent) and 2u + 1 (present).
        """
        counts = truth != IGNORED
        if self.multi_label:
            truth, classes = 2 * np.arange(classes) + truth, 2 * classes
        pairs, sizes = np.unique(counts.nonzero()[0] * classes + truth[counts], return_counts=True)
        total, squares = (np.bincount(pairs % classes, sizes**power, classes) for power in (1, 2))
        return np.rint(total**2 / np.maximum(squares, 1)).astype(int)

    def errors(self, fields: Fields, truth: np.ndarray) -> np.ndarray:
        """For each input or position, 1 if any of its decisions is wrong; NaN if none counts."""
        counts = truth != IGNORED
        wrong = counts & (fields["prediction"] != truth)
        if self.multi_label:
            counts, wrong = counts.any(axis=-1), wrong.any(axis=-1)
        return np.where(counts, wrong, np.nan)

    def _score(self, samples: Array, point: Array) -> Array:
        assert self.quantifier is not None
        scorer = Scorer(self.quantifier, as_confidence=False)
        return scorer.calculate(Head.UNKNOWN, samples, point)[0][1]

    def _distributions(self, probs: Array) -> Array:
        return Head.SIGMOID.probabilities(probs) if self.multi_label else probs

    def _scaled(self, scaler: Scaler | None, probs: Array) -> Array:
        return probs if scaler is None else scaler.formula(probs)

    def _layout(self, truth: np.ndarray) -> dict[str, Any]:
        """The arguments that tell a calibrator what it gets, so that it has nothing to guess."""
        ignored = IGNORED if (truth == IGNORED).any() else None
        known = {"multi_label": self.multi_label, "sampled": False, "from_logits": False}
        return known | {"ignore_class": ignored, "seed": 0}

    def _fitted(self, kind: type[Scaler], probs: np.ndarray, truth: np.ndarray) -> Scaler:
        return kind(**self._layout(truth)).fit(probs, truth)

    def _losses(self, kind: Any, probs: Any, truth: np.ndarray, inputs: np.ndarray) -> np.ndarray:
        """The log loss of each input, under a scaler of this kind that was fitted on the others."""
        scaled = probs.copy()
        for fold in range(_FOLDS) if kind else ():
            held = inputs % _FOLDS == fold
            scaled[held] = self._fitted(kind, probs[~held], truth[~held]).formula(probs[held])
        own = np.take_along_axis(self._distributions(scaled), truth[..., None], -1)[..., 0]
        losses = np.where(truth == IGNORED, 0, -np.log(np.maximum(own, 1e-7)))
        return np.bincount(inputs, losses.reshape(len(losses), -1).sum(axis=1))


def _with_unit_axis(outputs: Array, axes: int) -> Array:
    return namespace(outputs).expand_dims(outputs, -1) if len(outputs.shape) < axes else outputs
