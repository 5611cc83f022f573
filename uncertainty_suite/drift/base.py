"""What every detector shares: the reference's features, their reduction, seeds and saving."""

import math
import warnings
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd

from uncertainty_suite.core.checks import check_fraction, check_seed
from uncertainty_suite.core.files import PathLike
from uncertainty_suite.core.fingerprint import Fingerprint
from uncertainty_suite.core.fitted import Fitted
from uncertainty_suite.data.datasets import seed_for
from uncertainty_suite.drift import extractors, samples, saving
from uncertainty_suite.drift.extractors import as_extractor
from uncertainty_suite.drift.samples import Reduction, Sample, Ties
from uncertainty_suite.drift.schema import InputSchema


@dataclass(frozen=True)
class DriftResult:
    """A verdict on one batch. `is_drift` is `p_value <= alpha`."""

    statistic: float
    p_value: float
    is_drift: bool


class Detector(Fitted):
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

    kind = "drift detector"
    fit_call = "fit(reference)"

    feature_extractor: Any
    reducer: Any
    seed: int | None
    categorical: tuple[Any, ...]
    seed_: int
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

    @property
    def is_fitted(self) -> bool:
        return hasattr(self, "reference_")

    @property
    def samples_model(self) -> bool:
        return extractors.samples_model(self._fitted_extractor)

    def model_fingerprint(self, quick: bool = False) -> Fingerprint | None:
        return extractors.fingerprint(self._fitted_extractor, quick)

    def fit(self, reference: Any) -> Self:
        """Keep the features of `reference`: an array, a DataFrame, or any input of a Keras model.

        With a trained model as the extractor, use rows that it was not trained on.
        """
        self.__post_init__()
        with self.fitting():
            schema, features = InputSchema.fit(self._extractor, reference)
            if self.categorical and schema.columns is None:
                raise TypeError(
                    "categorical names columns of a DataFrame, but the reference is none."
                )
            is_table = isinstance(features, pd.DataFrame)
            names = samples.categorical_columns(features, self.categorical) if is_table else []
            features = self._as_sample(features, names, "the reference")
            self.columns_ = schema.columns
            self._learn(Sample(features.numbers.copy(), features.labels, features.names), schema)
        return self

    @property
    def _fitted_extractor(self) -> Any:
        """A new `feature_extractor` takes effect at the next `fit`."""
        return self._schema.extractor if self.is_fitted else self._extractor

    def _parameters_to_save(self) -> dict[str, Any]:
        return saving.encode_parameters(self.get_parameters(), self._schema.extractor)

    @classmethod
    def _from_parameters(cls, parameters: dict[str, Any], model: Any, **given: Any) -> Self:
        return cls(**saving.decode_parameters(parameters, model, **given))

    def _learned_to_save(self) -> dict[str, Any]:
        """The reference's features, from which loading works out the rest again."""
        own = {
            name: value for name, value in self.get_learned().items() if name not in self._derived
        }
        features = [self._features.numbers, self._features.labels, self._features.names]
        return own | {"features": features, "row_shape": self._schema.shape, "state": self._state()}

    def _restore(self, learned: dict[str, Any]) -> None:
        features, shape, state = map(learned.pop, ("features", "row_shape", "state"))
        super()._restore(learned)
        if extractors.reads_a_model(self._extractor):
            self._extractor = self._extractor.under(self.conventions)
        self._learn(
            Sample(*features), InputSchema(self._extractor, shape, learned["columns_"]), state
        )

    def _learn(self, features: Sample, schema: InputSchema, state: Any = None) -> None:
        """Fit on the features, for `fit` and for loading."""
        needed = self._least_reference() * (1 if self.reducer is None else 2)
        if len(features) < needed or not features.width:
            raise ValueError(
                f"The reference needs at least {needed} rows and a column, got {len(features)} "
                f"rows of {features.width} columns. Pass more of the data."
            )
        before = self.get_learned()
        self._features, self._schema = features, schema
        self._steps, self.reference_ = [], features
        self._flags = samples.flag_columns(features)
        if schema.extractor is not None:
            self._add_step(Ties.fit(features))
        if self.reducer is not None:
            order = self._rng("split").permutation(len(features))
            self.reference_, spent = map(self.reference_.take, np.array_split(order, 2))
            self._add_step(Reduction(self.reducer, spent, self.seed_))
            self._add_step(Ties.fit(self.reference_))
        self._prepare(state)
        self._derived = {k for k, value in self.get_learned().items() if before.get(k) is not value}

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
        return np.random.default_rng(seed_for(self.seed_, purpose))

    def _features_of(self, x: Any, what: str, least: int = 1) -> Sample:
        """The features of new rows, reduced as the reference's were."""
        x = self._schema.opened(x)
        if isinstance(x, np.ndarray | pd.DataFrame):
            _check_rows(len(x), least, what)
        features = self._as_sample(self._schema(x, what), self._features.categorical, what)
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
        self.check_ready()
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


def load(path: PathLike, feature_extractor: Any = None, reducer: Any = None) -> Any:
    """Open a saved detector, which gives the results that it gave before.

    Args:
        feature_extractor: The one that it was fitted with, unless that was an `UntrainedEncoder`.
            A model with other weights or settings is refused.
        reducer: The one that it was made with, if that holds code: a class from outside
            scikit-learn, a function, a `FrozenEstimator`, or a call of `set_output`.
    """
    return Detector.load(path, feature_extractor=feature_extractor, reducer=reducer)


def _check_rows(count: int, least: int, what: str) -> None:
    if count < least:
        raise ValueError(
            f"A test needs at least {least} rows in {what}, got {count}. Collect more rows, or "
            "feed them one at a time to OnlineMMDDriftDetector."
        )
