"""What every detector shares: reading rows, extracting and reducing features, seeds and saving."""

import math
import secrets
import warnings
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd

from uncertainty_suite.data import cells
from uncertainty_suite.data.splits import seed_for
from uncertainty_suite.drift import samples
from uncertainty_suite.drift.embedding import Reduction
from uncertainty_suite.drift.extractors import as_extractor, stamp
from uncertainty_suite.drift.samples import Sample
from uncertainty_suite.support.checks import check_fraction, check_seed
from uncertainty_suite.support.files import PathLike


@dataclass(frozen=True)
class DriftResult:
    """A verdict on one batch. `is_drift` is `p_value <= alpha`."""

    statistic: float
    p_value: float
    is_drift: bool


@dataclass(frozen=True)
class Layout:
    """What the reference's rows looked like. `shape` is None for a stream or several arrays."""

    shape: list[int] | None
    columns: list[Any] | None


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
        self.categorical = (names,) if isinstance(names, str) else tuple(names)

    def fit(self, reference: Any) -> Self:
        """Keep the features of `reference`: an array, a DataFrame, or any input of a Keras model.

        With a trained model as the extractor, use rows that it was not trained on.
        """
        self.__post_init__()
        x = self._loaded(reference)
        is_table = isinstance(x, pd.DataFrame)
        if is_table and not x.columns.is_unique:
            raise ValueError(f"Expected distinct column names, got {list(x)}. Rename the repeats.")
        if self.categorical and not is_table:
            raise TypeError("categorical names columns of a DataFrame, but the reference is none.")
        shape = list(x.shape[1:]) if is_table or isinstance(x, np.ndarray) else None
        layout = Layout(shape, x.columns.tolist() if is_table else None)
        features = self._extract(x, "the reference")
        if not isinstance(features, Sample):
            categorical = samples.categorical_columns(features, self.categorical)
            features = samples.from_table(features, categorical, "the reference")
        own = Sample(features.numbers.copy(), features.labels, features.names)
        self._learn(own, layout, secrets.randbits(63) if self.seed is None else int(self.seed))
        return self

    def save(self, path: PathLike) -> None:
        """Write the fitted detector to one HDF5 file, for `drift.load`."""
        from uncertainty_suite.drift import saving

        self._check_fitted()
        saving.save(self, path)

    def _learn(self, features: Sample, layout: Layout, seed: int, state: Any = None) -> None:
        """Fit on the features, for `fit` and for loading. On failure the old fit is kept."""
        needed = self._least_reference() * (1 if self.reducer is None else 2)
        if len(features) < needed or not features.width:
            raise ValueError(
                f"The reference needs at least {needed} rows and a column, got {len(features)} "
                f"rows of {features.width} columns. Pass more of the data."
            )
        before = vars(self).copy()
        try:
            self._features, self._layout, self._seed = features, layout, seed
            self._stamp = stamp(self._extractor)
            self._reduction, self.reference_ = None, features
            if self.reducer is not None:
                rest, spent = np.array_split(self._rng("split").permutation(len(features)), 2)
                self._reduction = Reduction(self.reducer, features.take(spent), seed)
                self.reference_ = self._reduction(features.take(rest))
            self._prepare(state)
        except BaseException:
            self.__dict__ = before
            raise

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
        if stamp(self._extractor) != self._stamp:
            raise ValueError(
                "The model's weights have changed since fit, so its features would differ with no "
                "drift in the data. Call fit(reference) again."
            )

    def _features_of(self, x: Any, what: str, least: int = 1) -> Sample:
        """The features of new rows, reduced as the reference's were."""
        x = self._loaded(x)
        if isinstance(x, np.ndarray | pd.DataFrame):
            _check_rows(len(x), least, what)
        features = self._extract(self._like_reference(x, what), what)
        if not isinstance(features, Sample):
            features = samples.from_table(features, self._features.categorical, what)
        _check_rows(len(features), least, what)
        if features.width != self._features.width:
            raise ValueError(
                f"Expected {self._features.width} features in {what}, as in the reference, got "
                f"{features.width}. Prepare both in the same way."
            )
        return features if self._reduction is None else self._reduction(features)

    def _loaded(self, x: Any) -> Any:
        if isinstance(x, pd.Series):
            return x.to_frame()
        if isinstance(x, pd.DataFrame) or self.feature_extractor is not None:
            return x
        return samples.as_array(x)

    def _like_reference(self, x: Any, what: str) -> Any:
        shape, columns = self._layout.shape, self._layout.columns
        if isinstance(x, pd.DataFrame):
            if columns is not None:
                return samples.aligned(x, columns, what)
            x = cells.as_numbers(x)
        if not isinstance(x, np.ndarray) or shape is None:
            return x
        # A model may take inputs of many sizes. It checks them itself.
        is_free = self.feature_extractor is not None and columns is None and len(shape) > 1
        if not is_free and _squeezed(x.shape[1:]) != _squeezed(shape):
            raise ValueError(
                f"Expected rows of shape {tuple(shape)} in {what}, as in the reference, got an "
                f"array of shape {x.shape}. Pass at least 2 rows with the reference's features."
            )
        return (
            x if columns is None else pd.DataFrame(x.reshape(len(x), len(columns)), None, columns)
        )

    def _extract(self, x: Any, what: str) -> Sample | pd.DataFrame:
        if self._extractor is not None:
            if isinstance(x, np.ndarray) and x.dtype.kind == "f" and x.ndim:
                samples.finite_numbers(x, what)
            elif isinstance(x, pd.DataFrame):
                samples.from_table(x.select_dtypes("number"), [], what)
            x, what = self._extractor(x), f"the features of {what}"
        if isinstance(x, pd.DataFrame):
            return x
        return Sample.of(samples.finite_numbers(samples.as_array(x), what))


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


def _squeezed(shape: Any) -> list[int]:
    return [length for length in shape if length != 1]
