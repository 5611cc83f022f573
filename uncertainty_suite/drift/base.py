"""What every detector shares: the reference's features, their reduction, seeds and saving."""

import functools
import math
import warnings
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Self, TypeVar

import numpy as np
import pandas as pd

from uncertainty_suite.core.checks import check_fraction, check_seed
from uncertainty_suite.core.files import PathLike
from uncertainty_suite.core.fingerprint import Fingerprint
from uncertainty_suite.core.fitted import Fitted
from uncertainty_suite.data.datasets import seed_for
from uncertainty_suite.drift import extractors, samples, saving
from uncertainty_suite.drift.embedding import Reduction
from uncertainty_suite.drift.extractors import as_extractor
from uncertainty_suite.drift.inputs import InputSchema
from uncertainty_suite.drift.samples import Sample, Ties
from uncertainty_suite.drift.schema import Kind, TableSchema, column_kinds


@dataclass(frozen=True)
class DriftResult:
    """A verdict on one batch. `is_drift` is `p_value <= alpha`.

    Attributes:
        left_out: The columns that were not tested, each with what it holds: "id" or "time".
    """

    statistic: float
    p_value: float
    is_drift: bool
    left_out: dict[Any, Kind] = field(default_factory=dict, kw_only=True, hash=False)


class Detector(Fitted):
    """The base of the detectors, which are dataclasses of their settings.

    Args:
        feature_extractor: What turns inputs into the features to compare: a Keras model or layer,
            `ModelFeatures`, `UncertaintyFeatures`, `UntrainedEncoder`, or any function of a batch.
        reducer: A scikit-learn transformer, such as `PCA(2)`. A copy is fitted on a random half of
            the reference, and batches are compared with the other half.
        seed: Makes results repeatable between detectors. One fitted detector always repeats itself.
        categorical: Columns of a DataFrame to read as categories although they hold numbers.
        numeric: Columns to test as numbers although they look like IDs or times.

    Attributes:
        reference_: The features that batches are compared with.
        tests_gaps: Whether the class tests empty cells, which are NaN among the numbers. If not,
            they are refused.
    """

    kind = "drift detector"
    fit_call = "fit(reference)"
    tests_gaps: ClassVar[bool] = False

    feature_extractor: Any
    reducer: Any
    seed: int | None
    categorical: tuple[Any, ...]
    seed_: int
    reference_: Sample
    _table: TableSchema | None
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
        self.categorical = _as_names(self.categorical)
        self.numeric = _as_names(getattr(self, "numeric", ()))

    @property
    def column_kinds(self) -> dict[Any, Kind]:
        """What `fit` took each column for. It is empty for images and a model's features."""
        self.check_fitted()
        return dict(self._table.kinds) if self._table else {}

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

        With a trained model as the extractor, use rows that it was not trained on. Columns of IDs
        and times are left out, with a warning.
        """
        return self._fit(reference)

    def _fit(self, reference: Any, are_features: bool = False) -> Self:
        self.__post_init__()
        with self.fitting():
            schema, features = InputSchema.fit(self._extractor, reference)
            if self.categorical and schema.columns is None:
                raise TypeError(
                    "categorical names columns of a DataFrame, but the reference is none."
                )
            has_columns = isinstance(features, pd.DataFrame) or (
                self._extractor is None
                and not are_features
                and features.ndim < 3
                and features.dtype != np.uint8  # pixels
            )
            self._table = None
            if has_columns:
                self._table = TableSchema(column_kinds(features, self.categorical, self.numeric))
            sample = self._as_sample(features, self._extractor, "the reference")
            self.columns_ = schema.columns
            self._learn(replace(sample, numbers=sample.numbers.copy()), schema)
            if self._left_out:
                warnings.warn(
                    f"Left out as IDs or times, which differ between any two periods: "
                    f"{self._left_out}. Drop them, or name them in numeric= or categorical=.",
                    stacklevel=3,
                )
        return self

    @property
    def _left_out(self) -> dict[Any, Kind]:
        return self._table.left_out if self._table else {}

    @property
    def _fitted_extractor(self) -> Any:
        """A new `feature_extractor` takes effect at the next `fit`."""
        return self._schema.extractor if self.is_fitted else self._extractor

    def _parameters_to_save(self) -> dict[str, Any]:
        return saving.encode_parameters(super()._parameters_to_save(), self._schema.extractor)

    @classmethod
    def _from_parameters(cls, parameters: dict[str, Any], model: Any, **given: Any) -> Self:
        return cls(**saving.decode_parameters(parameters, model, **given))

    def _learned_to_save(self) -> dict[str, Any]:
        """The reference's features, from which loading works out the rest again."""
        own = {
            name: value for name, value in self.get_learned().items() if name not in self._derived
        }
        features = [self._features.numbers, self._features.labels, self._features.names]
        own["kinds"] = self._table and [*self._table.kinds.items()]
        return own | {"features": features, "row_shape": self._schema.shape, "state": self._state()}

    def _restore(self, learned: dict[str, Any]) -> None:
        features, shape, state = map(learned.pop, ("features", "row_shape", "state"))
        sample, kinds = Sample(*features), learned.pop("kinds", None)
        if kinds is None and sample.names is not None:  # format 1 knew only these two
            kinds = [(n, "category" if n in sample.categorical else "number") for n in sample.names]
        self._table = None if kinds is None else TableSchema(dict(kinds))
        super()._restore(learned)
        if extractors.reads_a_model(self._extractor):
            self._extractor = self._extractor.under(self.conventions)
        sample = self._table.described(sample) if self._table else sample
        self._learn(sample, InputSchema(self._extractor, shape, learned["columns_"]), state)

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
        self._table = self._table and self._table.matched_to(features)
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
        features = self._as_sample(self._schema(x, what), self._schema.extractor, what)
        _check_rows(len(features), least, what)
        if features.width != self._features.width:
            raise ValueError(
                f"Expected {self._features.width} features in {what}, as in the reference, got "
                f"{features.width}. Prepare both in the same way."
            )
        for step in self._steps:
            features = step(features)
        return features

    def _as_sample(self, features: Any, extractor: Any, what: str) -> Sample:
        what = what if extractor is None else f"the features of {what}"
        if not isinstance(features, pd.DataFrame):
            features = samples.as_array(features)
        if self._table is None:
            numbers = np.asarray(features)
            sample = Sample.of(samples.checked_numbers(numbers, what, gaps=extractor is None))
        else:
            sample = self._table.sample(features, what)
        if not self.tests_gaps:
            samples.checked_numbers(sample.numbers, what, sample.names)
        return sample


Made = TypeVar("Made", bound=type[Detector])


def takes_extractor_first(kind: Made) -> Made:
    """Let a detector whose first argument is a number also be made as `KSDriftDetector` is."""
    made: Any = kind
    by_fields = made.__init__

    @functools.wraps(by_fields)
    def initialise(self: Detector, *ordered: Any, **named: Any) -> None:
        if ordered and (ordered[0] is None or callable(ordered[0])):
            names = ("feature_extractor", "reducer", "alpha")
            if len(ordered) > len(names):
                raise TypeError(f"Only {names} can be given by position. Name the others.")
            by_fields(self, **dict(zip(names, ordered, strict=False)), **named)
        else:
            by_fields(self, *ordered, **named)

    made.__init__ = initialise
    return kind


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
        result = self._test(self._read(batch))
        return replace(result, left_out=self._left_out) if self._left_out else result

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


def _as_names(names: Any) -> tuple[Any, ...]:
    return (names,) if isinstance(names, str) or not isinstance(names, Iterable) else tuple(names)


def _check_rows(count: int, least: int, what: str) -> None:
    if count < least:
        raise ValueError(
            f"A test needs at least {least} rows in {what}, got {count}. Collect more rows, or "
            "feed them one at a time to OnlineMMDDriftDetector."
        )
