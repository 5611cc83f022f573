"""What every detector shares: the reference's features, their reduction, seeds and saving."""

import copy
import functools
import math
import warnings
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import replace
from typing import Any, ClassVar, Self, TypeVar

import numpy as np
import pandas as pd

from uncertainty_suite.core.checks import check_fraction, check_seed
from uncertainty_suite.core.fingerprint import Fingerprint
from uncertainty_suite.core.fitted import Fitted
from uncertainty_suite.core.progress import bars_labelled
from uncertainty_suite.data.datasets import seed_for
from uncertainty_suite.drift import extractors, samples, saving
from uncertainty_suite.drift.embedding import Reduction
from uncertainty_suite.drift.extractors import as_extractor
from uncertainty_suite.drift.inputs import InputSchema
from uncertainty_suite.drift.kinds import Kind, as_names, continues_count, guess_kinds
from uncertainty_suite.drift.results import DriftResult
from uncertainty_suite.drift.samples import Sample, Ties
from uncertainty_suite.drift.schema import TableSchema


class Detector(Fitted):
    """The base of the detectors. Each is a dataclass whose fields are its parameters.

    Args:
        feature_extractor: What turns inputs into the features to compare: a Keras model or layer,
            `ModelFeatures`, `UncertaintyFeatures`, `UntrainedEncoder`, or any function of a batch.
        reducer: A scikit-learn transformer, such as `PCA(2)`. A copy is fitted on a random half of
            the reference, and batches are compared with the other half.
        seed: With the same seed, two detectors give the same results. With None, `fit` draws one.
        categorical: Columns of a DataFrame to read as categories although they hold numbers.
        numeric: Columns to test as numbers although they look like IDs or times.

    Attributes:
        reference_: The features that batches are compared with.
        tests_gaps: Whether this class tests empty cells. If it does not, NaN is refused.
    """

    kind = "drift detector"
    fit_call = "fit(reference)"
    tests_gaps: ClassVar[bool] = False

    feature_extractor: Any
    reducer: Any
    seed: int | None
    categorical: Sequence[Hashable]
    numeric: Sequence[Hashable] = ()
    seed_: int
    reference_: Sample
    _table: TableSchema | None
    _possible_ids: Sequence[Any] = ()  # columns that are tested unless new rows count on from them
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
        for name in ("categorical", "numeric"):
            if isinstance(columns := getattr(self, name), Iterator):  # can be read only once
                setattr(self, name, tuple(columns))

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
        """Learn what usual data looks like, by keeping the features of `reference`.

        Columns of IDs and times are left out, with a warning.

        Args:
            reference: Rows from when all was well: an array, a DataFrame, a data set of batches, or
                any input of the extractor. With a trained model as the extractor, use rows that it
                was not trained on.

        Returns:
            This detector.

        Raises:
            ValueError: If there are too few rows, a cell is infinite, or no column can be tested.
        """
        return self._fit(reference)

    def _fit(self, reference: Any, are_features: bool = False) -> Self:
        self.__post_init__()
        with self.fitting():
            schema, features = InputSchema.fit(self._extractor, reference)
            categorical, numeric = as_names(self.categorical), as_names(self.numeric)
            if categorical and schema.columns is None:
                raise TypeError(
                    "categorical= names columns of a DataFrame, but the reference is not one. "
                    "Pass a DataFrame, or leave categorical out."
                )
            has_columns = isinstance(features, pd.DataFrame) or (
                self._extractor is None
                and not are_features
                and features.ndim < 3
                and features.dtype != np.uint8  # pixels
            )
            self._table, self._possible_ids = None, []
            if has_columns:
                kinds, self._possible_ids = guess_kinds(features, categorical, numeric)
                self._table = TableSchema(kinds)
            sample = self._as_sample(features, self._extractor, "the reference")
            self.columns_ = schema.columns
            self._learn(replace(sample, numbers=sample.numbers.copy()), schema)
            self._warn_of_columns()
        return self

    def _warn_of_columns(self) -> None:
        if self._left_out:
            warnings.warn(
                f"Left out as IDs or times, which differ between any two periods: "
                f"{self._left_out}. Drop them, or name them in numeric= or categorical=.",
                stacklevel=4,
            )

    @property
    def _left_out(self) -> dict[Any, Kind]:
        return self._table.left_out if self._table else {}

    @property
    def _fitted_extractor(self) -> Any:
        """The extractor in use. One that is assigned after `fit` takes effect at the next `fit`."""
        return self._schema.extractor if self.is_fitted else self._extractor

    def _parameters_to_save(self) -> dict[str, Any]:
        parameters = super()._parameters_to_save()
        for name in parameters.keys() & {"categorical", "numeric"}:
            parameters[name] = tuple(as_names(parameters[name]))
        return saving.encode_parameters(parameters, self._schema.extractor)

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
        own["possible_ids"] = list(self._possible_ids)
        return own | {"features": features, "row_shape": self._schema.shape, "state": self._state()}

    def _restore(self, learned: dict[str, Any]) -> None:
        features, shape, state = map(learned.pop, ("features", "row_shape", "state"))
        sample, kinds = Sample(*features), learned.pop("kinds", None)
        if kinds is None and sample.names is not None:  # format 1 had only these two kinds
            kinds = [(n, "category" if n in sample.categorical else "number") for n in sample.names]
        self._table = None if kinds is None else TableSchema(dict(kinds))
        self._possible_ids = learned.pop("possible_ids", [])
        super()._restore(learned)
        if extractors.reads_a_model(self._extractor):
            self._extractor = self._extractor._with_conventions(self.conventions)
        sample = self._table.with_text_marked(sample) if self._table else sample
        self._learn(sample, InputSchema(self._extractor, shape, learned["columns_"]), state)

    def _learn(self, features: Sample, schema: InputSchema, state: Any = None) -> None:
        """Fit the reducer and the test on the reference's features. Loading calls this too."""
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
            self.reference_, for_reducer = map(self.reference_.take, np.array_split(order, 2))
            self._add_step(Reduction(self.reducer, for_reducer, self.seed_))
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
        """Precompute what each test needs. When loading, `state` is what `_state()` gave."""

    def _state(self) -> Any:
        """What a saved detector needs besides its settings and the reference's features."""

    def _rng(self, purpose: str) -> np.random.Generator:
        return np.random.default_rng(seed_for(self.seed_, purpose))

    def _features_of(self, x: Any, what: str, least: int = 1) -> Sample:
        """The features of new rows, before any reducer. `what` is how errors call the rows."""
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
        return features

    def _reduced(self, features: Sample) -> Sample:
        """The features after the steps that led to `reference_`."""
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
    """Let a detector whose first field is a number take its extractor first, as KS does.

    `KernelMMDDriftDetector(model)` and `KernelMMDDriftDetector(1000)` then both work.
    """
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
        """Test whether a batch has drifted from the reference.

        Args:
            batch: Two new rows or more, in any form that `fit` takes.

        Returns:
            The `statistic`, its `p_value`, and `is_drift`, which is `p_value <= alpha`.

        Raises:
            ValueError: Before `fit`, if the model has changed since, or if the rows differ in shape
                or columns from the reference's.
        """
        detector, features = self._read(batch)
        result = detector._test(features)
        return replace(result, left_out=detector._left_out) if detector._left_out else result

    def score(self, batch: Any) -> float:
        """Compute the statistic alone, which costs less than a test.

        Args:
            batch: As for `test`.

        Returns:
            The statistic. Higher means more drift.
        """
        detector, features = self._read(batch)
        return detector._statistic(features)

    def _read(self, batch: Any) -> tuple[Self, Sample]:
        """The detector that suits this batch, and the features that it compares."""
        self.check_ready()
        with bars_labelled("Computing the batch's features"):
            features = self._features_of(batch, "the batch", least=2)
        if ids := self._ids_in(features):
            detector = self._without(ids)
            detector._warn_of_columns()
            return detector, detector._reduced(features.without(ids))
        return self, self._reduced(features)

    def _ids_in(self, features: Sample) -> list[Any]:
        """The columns that new rows show to be IDs, unless no other column could be tested."""
        ids = [
            name
            for name in self._possible_ids
            if continues_count(self._features.column(name), features.column(name))
        ]
        return ids if len(ids) < features.width else []

    def _without(self, ids: list[Any]) -> Self:
        """A copy that is fitted as if `fit` had taken these columns for IDs."""
        detector = copy.copy(self)
        detector._table = TableSchema({**self.column_kinds, **dict.fromkeys(ids, "id")})
        detector._learn(self._features.without(ids), self._schema)
        return detector

    def _test(self, batch: Sample) -> DriftResult:
        raise NotImplementedError

    def _statistic(self, batch: Sample) -> float:
        raise NotImplementedError

    def _statistics(self, batches: list[Sample]) -> Iterator[float]:
        """The statistics of an experiment's batches, which are all of one size."""
        return map(self._statistic, batches)

    def _warn_if_powerless(self, rows: int, ways: int) -> None:
        """Warn if the samples are so small that even the largest drift cannot reach `alpha`.

        Args:
            rows: The size of the batch.
            ways: How many of all the ways to split the pooled rows give the highest statistic.
        """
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
