"""How well a detector tells drifted batches from clean ones."""

from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd

from uncertainty_suite import metrics
from uncertainty_suite.core.checks import check_count, check_seed
from uncertainty_suite.core.display import as_html, as_text
from uncertainty_suite.core.parameters import HasParameters
from uncertainty_suite.core.progress import bars_labelled, progress
from uncertainty_suite.drift.base import BatchDetector
from uncertainty_suite.drift.extractors import as_extractor, fingerprint, samples_model
from uncertainty_suite.drift.inputs import InputSchema
from uncertainty_suite.drift.samples import Sample


class ExperimentResult(NamedTuple):
    """How well a detector did in an experiment. It unpacks as `auc, (fp, tp)`.

    Args:
        auc: The area under the ROC curve. 1 is perfect, and 0.5 is chance.
        curve: At each threshold, the shares of clean and of drifted batches that are flagged.
    """

    auc: float
    curve: tuple[np.ndarray, np.ndarray]

    def to_frame(self) -> pd.DataFrame:
        """The ROC curve, with a row for each threshold."""
        clean, drifted = self.curve
        return pd.DataFrame({"false_positive_rate": clean, "true_positive_rate": drifted})

    def __repr__(self) -> str:
        return as_text(self.to_frame(), [f"AUC: {self.auc:.3f}"])

    def _repr_html_(self) -> str:
        return as_html(self.to_frame(), [f"AUC: {self.auc:.3f}"])


class DriftDetectionExperiment(HasParameters):
    """Measures how well a detector tells drifted batches from clean ones.

    It scores random clean batches, and the same batches with some rows swapped for drifted ones.

    Args:
        detector: A batch detector. `post_training` fits it.
        feature_extractor: As for a detector. It runs before the detector's own, if it has one.
        ood_ratio: The share of a drifted batch that is drifted, rounded down to whole rows.
        sample_size: The rows in a batch.
        seed: Makes the choice of batches repeatable. None takes the detector's.

    Attributes:
        all_ind_scores, all_drifted_scores: The statistic of each batch of the last evaluation.
            For arrays, MMD takes its length scale from the reference alone if a batch is at most 2%
            of that.

    >>> from uncertainty_suite.drift import KSDriftDetector
    >>> x = np.random.default_rng(0).normal(size=(400, 3))
    >>> experiment = DriftDetectionExperiment(KSDriftDetector(), None).post_training(x[:200])
    >>> auc, (fp, tp) = experiment.evaluate(x[200:], x[200:] + 9)
    >>> auc
    1.0
    """

    def __init__(
        self,
        detector: BatchDetector,
        feature_extractor: Any = None,
        ood_ratio: float = 0.8,
        sample_size: int = 10,
        seed: int | None = None,
    ) -> None:
        if not isinstance(detector, BatchDetector):
            raise TypeError(
                f"Expected a KernelMMDDriftDetector or a KSDriftDetector, got {detector!r}."
            )
        self.detector, self.feature_extractor = detector, feature_extractor
        self.ood_ratio = ood_ratio
        self.sample_size = check_count("sample_size", sample_size, minimum=2)
        self.seed = check_seed(seed)
        self._extractor = as_extractor(feature_extractor)
        self._schema = InputSchema(self._extractor)
        self._fitted_for: Any = None
        self._drifted_rows()

    def post_training(self, x_train: Any) -> Self:
        """Fit the detector on the features of the reference.

        Args:
            x_train: The reference, in any form that a detector's `fit` takes.

        Returns:
            This experiment.
        """
        if self._extractor is None:
            self.detector.fit(x_train)
        else:
            schema, features = InputSchema.fit(self._extractor, x_train)
            self.detector._fit(features, are_features=True)
            self._schema, self._fitted_for = schema, fingerprint(self._extractor, quick=True)
        return self

    def evaluate(self, x_id: Any, x_ood: Any, num_runs: int = 50) -> ExperimentResult:
        """Score clean and drifted batches, and compute the exact ROC curve between them.

        Args:
            x_id: Rows from the reference's distribution, but not the reference's own.
            x_ood: Drifted rows.
            num_runs: How many batches of each kind to draw.

        Returns:
            `auc, (fp, tp)`: the area under the curve, and its false and true positive rates.
            `plots.drift_roc` draws it.

        Raises:
            ValueError: Before `post_training`, if the model has changed since, or if there are too
                few rows for a batch.
        """
        check_count("num_runs", num_runs)
        if not self.detector.is_fitted:
            raise ValueError("The experiment has no reference yet. Call post_training(x) first.")
        now = self._fitted_for and fingerprint(self._extractor, quick=True)
        if change := now and self._fitted_for.change_to(now, samples_model(self._extractor)):
            raise ValueError(
                f"The model's {change} since the fit, so its features would differ with no drift "
                "in the data. Call post_training(x) again."
            )
        self.detector.check_ready()
        rng = np.random.default_rng(self.detector.seed if self.seed is None else self.seed)
        swapped = self._drifted_rows()
        drawn = [
            self._draw(x_id, "x_id", self.sample_size, num_runs, rng),
            self._draw(x_ood, "x_ood", swapped, num_runs, rng),
        ]
        detector = self.detector
        if ids := detector._ids_in(drawn[0][0]):
            detector = detector._without(ids)
            drawn = [(features.without(ids), rows) for features, rows in drawn]
        clean, drifted = ([*map(detector._reduced(each).take, rows)] for each, rows in drawn)
        kept = slice(self.sample_size - swapped)
        mixed = [batch.take(kept).join(rows) for batch, rows in zip(clean, drifted, strict=True)]
        scores = np.empty(2 * num_runs)
        with progress("Scoring clean and drifted batches", len(scores)) as advance:
            for index, score in enumerate(detector._statistics(clean + mixed)):
                scores[index] = score
                advance(1)
        self.all_ind_scores, self.all_drifted_scores = np.split(scores, 2)
        labels = np.repeat([0, 1], num_runs)
        return ExperimentResult(metrics.auroc(labels, scores), metrics.roc_curve(labels, scores))

    def _params_with(self, changes: dict[str, Any]) -> dict[str, Any]:
        """The detector holds the old reference, which `set_params` must forget too."""
        from sklearn.base import clone

        return super()._params_with({"detector": clone(self.detector)} | changes)

    def _drifted_rows(self) -> int:
        rows = self.sample_size * self.ood_ratio + 1e-9  # 100 × 0.29 is just under 29
        if not (rows >= 1 and self.ood_ratio <= 1):
            raise ValueError(
                f"ood_ratio must lie between 1/{self.sample_size} and 1, so that a batch of "
                f"{self.sample_size} has a drifted row, got {self.ood_ratio}."
            )
        return int(rows)

    def _features_of(self, x: Any, what: str) -> Sample:
        with bars_labelled("Computing the batches' features"):
            extracted = x if self._extractor is None else self._schema(x, what)
            return self.detector._features_of(extracted, what)

    def _draw(
        self, x: Any, what: str, size: int, runs: int, rng: np.random.Generator
    ) -> tuple[Sample, np.ndarray]:
        """Draw random batches. Return features, and each batch's rows in them as `(runs, size)`.

        Of a large array, only the rows that are drawn go through the extractor.
        """
        features = None
        if not isinstance(x, np.ndarray | pd.DataFrame) or len(x) <= size * runs:
            features = self._features_of(x, what)
        count = len(x if features is None else features)
        if count < size:
            raise ValueError(f"A batch needs {size} rows of {what}, got {count}. Pass more rows.")
        batches = np.array([rng.choice(count, size, replace=False) for _ in range(runs)])
        if features is None:
            used, batches = np.unique(batches, return_inverse=True)
            features = self._features_of(getattr(x, "iloc", x)[used], f"the rows drawn from {what}")
        return features, batches.reshape(runs, size)
