"""What every detector shares: the reference's features, their reduction, seeds and saving."""

import math
import secrets
import warnings
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd

from uncertainty_suite.core.checks import check_fraction, check_seed
from uncertainty_suite.core.files import PathLike
from uncertainty_suite.data.datasets import seed_for
from uncertainty_suite.drift import samples
from uncertainty_suite.drift.embedding import Reduction
from uncertainty_suite.drift.extractors import as_extractor
from uncertainty_suite.drift.intake import Intake
from uncertainty_suite.drift.samples import Sample
from uncertainty_suite.drift.ties import Ties


@dataclass(frozen=True)
class DriftResult:
    """A verdict on one batch. `is_drift` is `p_value <= alpha`."""

    statistic: float
    p_value: float
    is_drift: bool


class Detector:
    """The base of the detectors, which are dataclasses of their settings.

    Args:
        feature_extractor: What turns inputs into the features to compare: a Keras model or layer,
            `ModelFeatures`, `UncertaintyFeatures`, `UntrainedEncoder`, or any function of a batch.
        reducer: A scikit-learn transformer, such as `PCA(2)`. A copy is fitted on a random half of
            the reference, and batches are compared with the other half.
        seed: Makes results repeatable between detectors. One fitted detector always repeats itself.
        categorical: Columns of a DataFrame to read as categories although they hold numbers.

    Attributes:
        reference_: The features that batches are compared with.
    """

    feature_extractor: Any
    reducer: Any
    seed: int | None
    categorical: tuple[Any, ...]
    reference_: Sample
    _steps: list[Callable[[Sample], Sample]]

    def __post_init__(self) -> None:
        self._extractor = as_extractor(self.feature_extractor)
        check_seed(self.seed)
        if self.reducer is not None and not all(
            hasattr(self.reducer, method) for method in ("fit", "transform")
        ):
            raise TypeError(
                f"reducer must have fit and transform, as PCA(2) has, got {self.reducer!r}."
            )
        names = self.categorical
        is_one = isinstance(names, str) or not isinstance(names, Iterable)
        self.categorical = (names,) if is_one else tuple(names)

    def fit(self, reference: Any) -> Self:
        """Keep the features of `reference`: an array, a DataFrame, or any input of a Keras model.

        With a trained model as the extractor, use rows that it was not trained on.
        """
        self.__post_init__()
        intake, features = Intake.fit(self._extractor, reference)
        if self.categorical and intake.columns is None:
            raise TypeError("categorical names columns of a DataFrame, but the reference is none.")
        is_table = isinstance(features, pd.DataFrame)
        categorical = samples.categorical_columns(features, self.categorical) if is_table else []
        features = self._as_sample(features, categorical, "the reference")
        own = Sample(features.numbers.copy(), features.labels, features.names)
        self._learn(own, intake, secrets.randbits(63) if self.seed is None else int(self.seed))
        return self

    def save(self, path: PathLike) -> None:
        """Write the fitted detector to one HDF5 file, for `drift.load`."""
        from uncertainty_suite.drift import saving

        self._check_fitted()
        saving.save(self, path)

    def _learn(self, features: Sample, intake: Intake, seed: int, state: Any = None) -> None:
        """Fit on the features, for `fit` and for loading. On failure the old fit is kept."""
        needed = self._least_reference() * (1 if self.reducer is None else 2)
        if len(features) < needed or not features.width:
            raise ValueError(
                f"The reference needs at least {needed} rows and a column, got {len(features)} "
                f"rows of {features.width} columns. Pass more of the data."
            )
        before = vars(self).copy()
        try:
            self._features, self._intake, self._seed = features, intake, seed
            self._steps, self.reference_ = [], features
            self._flags = samples.flag_columns(features)
            if intake.extractor is not None:
                self._add_step(Ties.fit(features))
            if self.reducer is not None:
                order = self._rng("split").permutation(len(features))
                self.reference_, spent = map(self.reference_.take, np.array_split(order, 2))
                self._add_step(Reduction(self.reducer, spent, seed))
                self._add_step(Ties.fit(self.reference_))
            self._prepare(state)
        except BaseException:
            self.__dict__ = before
            raise

    def _add_step(self, step: Callable[[Sample], Sample]) -> None:
        """Apply a step to the reference, and from now on to all new rows."""
        self._steps.append(step)
        self.reference_ = step(self.reference_)

    def _least_reference(self) -> int:
        return 2

    def _prepare(self, state: Any) -> None:
        """Work out what every test needs of `reference_`, given `_state()` if loading."""

    def _state(self) -> Any:
        """What a saved detector needs besides its settings and the reference's features."""

    def _rng(self, purpose: str) -> np.random.Generator:
        return np.random.default_rng(seed_for(self._seed, purpose))

    def _check_fitted(self) -> None:
        if not hasattr(self, "reference_"):
            raise ValueError("The detector has no reference yet. Call fit(reference) first.")
        self._intake.check_model("fit(reference)")

    def _features_of(self, x: Any, what: str, least: int = 1) -> Sample:
        """The features of new rows, reduced as the reference's were."""
        x = self._intake.opened(x)
        if isinstance(x, np.ndarray | pd.DataFrame):
            _check_rows(len(x), least, what)
        features = self._as_sample(self._intake(x, what), self._features.categorical, what)
        _check_rows(len(features), least, what)
        if features.width != self._features.width:
            raise ValueError(
                f"Expected {self._features.width} features in {what}, as in the reference, got "
                f"{features.width}. Prepare both in the same way."
            )
        for flag in self._flags:  # booleans turn into numbers when a table becomes an array
            column = features.labels[:, flag]
            column[column == "0"], column[column == "1"] = "False", "True"
        for step in self._steps:
            features = step(features)
        return features

    def _as_sample(self, features: Any, categorical: list[Any], what: str) -> Sample:
        what = what if self._extractor is None else f"the features of {what}"
        if isinstance(features, pd.DataFrame):
            return samples.from_table(features, categorical, what)
        return Sample.of(samples.finite_numbers(samples.as_array(features), what))


class BatchDetector(Detector):
    """A detector that tests whole batches.

    Args:
        alpha: The chance of a false alarm on a batch from the reference's distribution, at most.
    """

    alpha: float

    def __post_init__(self) -> None:
        super().__post_init__()
        check_fraction("alpha", self.alpha)

    def test(self, batch: Any) -> DriftResult:
        """Test whether `batch`, of two rows or more, has drifted from the reference."""
        return self._test(self._read(batch))

    def score(self, batch: Any) -> float:
        """The statistic alone, which costs less than a test. Higher means more drift."""
        return self._statistic(self._read(batch))

    def _read(self, batch: Any) -> Sample:
        self._check_fitted()
        return self._features_of(batch, "the batch", least=2)

    def _test(self, batch: Sample) -> DriftResult:
        raise NotImplementedError

    def _statistic(self, batch: Sample) -> float:
        raise NotImplementedError

    def _statistics(self, batches: list[Sample]) -> Iterator[float]:
        """The statistics of an experiment's batches, which are all of one size."""
        return map(self._statistic, batches)

    def _warn_if_powerless(self, rows: int, ways: int) -> None:
        """Warn if `ways` of all the ways to split the pooled rows are a larger share than alpha."""
        fewer = min(rows, len(self.reference_), 40)
        if ways / math.comb(rows + len(self.reference_), fewer) > self.alpha:
            warnings.warn(
                f"With {len(self.reference_)} reference rows and {rows} new ones, no drift is "
                f"large enough to reach alpha={self.alpha}. Use more rows.",
                stacklevel=4,
            )


def _check_rows(count: int, least: int, what: str) -> None:
    if count < least:
        raise ValueError(
            f"A test needs at least {least} rows in {what}, got {count}. Collect more rows, or "
            "feed them one at a time to OnlineMMDDriftDetector."
        )
