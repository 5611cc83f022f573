"""From outputs, a model or a guard to `Readings`, a bounded number of rows at a time."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from uncertainty_suite import quantifiers
from uncertainty_suite.calibration.reader import Reader
from uncertainty_suite.calibration.running import predictor_of
from uncertainty_suite.core import trees
from uncertainty_suite.core.fingerprint import Fingerprint
from uncertainty_suite.core.trees import Tree
from uncertainty_suite.data import Source
from uncertainty_suite.drift.performance.estimates import Readings
from uncertainty_suite.metrics.inputs import as_floats, as_numbers, as_spread, class_numbers
from uncertainty_suite.metrics.layout import sum_to_one
from uncertainty_suite.quantifiers import Head
from uncertainty_suite.quantifiers.distributions import moments

NO_ROWS = "Expected at least one row, got none. Note that a generator can be read only once."

_VALUES_AT_ONCE = 2**22
_MOST_ROWS = 2**17


class RowReader(ABC):
    """Reads rows in the way that the reference was read.

    Attributes:
        reads: What it reads, in words.
        has_one_answer: False for several labels, tokens or pixels, whose outputs are then averaged.
        example_inputs: After `fit`, inputs of no rows, in the structure that the model gets.
    """

    reads = ""
    has_one_answer = True
    example_inputs: Tree = None

    def __init__(self, model: Any, from_logits: bool | None, handles_nan: bool) -> None:
        self.model, self.from_logits, self.handles_nan = model, from_logits, handles_nan

    def fit(self, x: Any, y: Any) -> tuple[Readings, Any]:
        """The readings of the reference; and its labels, which are `y` or those in a stream."""
        source = self._open(x)
        if source.example is None or source.rows == 0:
            raise ValueError(NO_ROWS)
        x, inside = trees.join_rows(source.labelled(rows_at_once(source)), source.rows)
        y = inside if y is None else y
        if y is not None and len(y := as_floats("y", y)) != trees.count_rows(x):
            raise ValueError(
                f"Expected a label for each of {trees.count_rows(x)} rows, got {len(y)}."
            )
        self.example_inputs = trees.take_rows(source.example, np.arange(0))
        return self._fit(x, y), y

    def read(self, x: Any) -> Iterator[Readings]:
        """Yield the readings of one part of `x` after another."""
        source = self._open(x)
        if source.example is not None and source.rows != 0:
            yield from map(self._read, source.batches(rows_at_once(source)))

    def read_all(self, x: Any) -> Readings:
        """The readings of all of `x`."""
        return Readings.join(list(self.read(x)))

    def fingerprint(self, quick: bool) -> Fingerprint | None:
        """The model's fingerprint, if there is a model."""
        if self.model is None:
            return None
        from uncertainty_suite.engine.fingerprint import fingerprint

        return fingerprint(self.model, quick)

    def get_state(self) -> dict[str, Any]:
        """What `fit` has found."""
        return {"from_logits": self.from_logits}

    def restore(self, state: dict[str, Any]) -> None:
        """Take up what `get_state` gave."""
        vars(self).update(state)

    def _open(self, x: Any) -> Source:
        if self.model is None:
            return Source(x)
        from uncertainty_suite.models import Request

        return predictor_of(self.model).open_inputs(x, Request(True, False))

    def _fit(self, x: Tree, y: Any) -> Readings:
        return self.read_all(x)

    def _of_classes(self, probs: np.ndarray, has_one_answer: bool) -> Readings:
        self.has_one_answer = has_one_answer
        if has_one_answer:
            return Readings(probs, True)
        means = [trees.row_means(column) for column in np.moveaxis(probs, -1, 0)]
        return Readings(np.column_stack(means), False)

    @abstractmethod
    def _read(self, x: Tree) -> Readings:
        """The readings of some arrays."""


class OutputReader(RowReader):
    """Reads outputs that the user passes, or those of an ensemble or another non-Keras model."""

    are_classes = True

    def __init__(self, model: Any, from_logits: bool | None, handles_nan: bool) -> None:
        super().__init__(model, from_logits, handles_nan)
        self.reads = "outputs alone" if model is None else "the outputs of a model"

    def get_state(self) -> dict[str, Any]:
        return super().get_state() | {"are_classes": self.are_classes}

    def _open(self, x: Any) -> Source:
        if self.model is None and isinstance(x, tuple) and len(x) == 2:
            mean = as_numbers("mean", x[0])
            x = mean, as_spread(x[1], mean, finite=False)
        return super()._open(x)

    def _fit(self, x: Tree, y: Any) -> Readings:
        reader = self._reader(x)
        if reader.is_regressor():
            self.are_classes = False
        elif self.from_logits is None and reader.samples_model:
            self.are_classes = y is None or class_numbers(y).dtype.kind != "f"
        elif self.from_logits is None:
            head = _meaning(self._predictions(x), y)
            self.are_classes, self.from_logits = head is not Head.VALUES, head.are_logits or None
        return self.read_all(x)

    def _reader(self, x: Tree) -> Reader:
        options = {"from_logits": self.from_logits, "handles_nan": self.handles_nan}
        return Reader(x, self.model, seed=0, shared_masks=True, **options)  # type: ignore[arg-type]

    def _predictions(self, x: Tree) -> np.ndarray:
        if self.model is not None:
            return as_numbers("predictions", self.model.predict(x))
        if not isinstance(x, np.ndarray):
            raise TypeError(
                "Expected one array of outputs, as in the reference, got several. Pass one, or "
                "make the estimator with the model that takes these."
            )
        return as_numbers("outputs", x)

    def _read(self, x: Tree) -> Readings:
        reader = self._reader(x)
        if self.are_classes:
            probs = reader.probabilities()
            return self._of_classes(probs, probs.ndim == 2)
        if not (reader.samples_model or reader.is_regressor()):
            return Readings(_flat(self._predictions(x)), False)
        (found,) = reader.spreads([quantifiers.get("std")])
        return Readings(_flat(found.centre), False, spread=_flat(found.scale).mean(axis=1))


class NetworkReader(RowReader):
    """Reads a Keras model's outputs, its features and a monitor's scores, in one pass."""

    reads = "a Keras model"

    def __init__(
        self, model: Any, from_logits: bool | None, handles_nan: bool, monitor: Any
    ) -> None:
        super().__init__(model, from_logits, handles_nan or getattr(monitor, "handles_nan", False))
        self.monitor = monitor

    @property
    def _extractor(self) -> Any:
        from uncertainty_suite.features import Extractor

        return Extractor.of(self.model, self.from_logits, self.handles_nan)

    def get_state(self) -> dict[str, Any]:
        return super().get_state() | {"monitor": self.monitor and self.monitor.get_state()}

    def restore(self, state: dict[str, Any]) -> None:
        from uncertainty_suite.monitors import Monitor

        super().restore(state)
        self.monitor = self.monitor and Monitor.from_state(self.monitor, self.model)
        self.handles_nan |= getattr(self.monitor, "handles_nan", False)

    def read(self, x: Any) -> Iterator[Readings]:
        from uncertainty_suite.features import Activations

        return iter([self._read(x)]) if isinstance(x, Activations) else super().read(x)

    def _open(self, x: Any) -> Source:
        return self._extractor.open(x)

    def _fit(self, x: Tree, y: Any) -> Readings:
        from sklearn.base import clone

        from uncertainty_suite import features, monitors

        self.from_logits = self._extractor.decided_by(y).from_logits
        given = self.monitor
        if given is None or getattr(given, "is_fitted", False):
            self.monitor = copy.copy(given)
            return self.read_all(x)
        # The monitor is fitted on a random half of the valid rows, and scores only the others.
        order = np.random.default_rng(0).permutation(trees.count_rows(x))
        is_valid = trees.finite_rows(x) | self.handles_nan
        order = order[np.argsort(~is_valid[order], kind="stable")]
        fitted_on, scored = np.split(order, [max(is_valid.sum() // 2, 1)])
        options = {"from_logits": self.from_logits, "handles_nan": self.handles_nan}
        half = features.Activations(self._extractor, *trees.take_rows((x, y), fitted_on))
        try:
            is_name = isinstance(given, str)
            monitor = monitors.get(given, self.model, **options) if is_name else clone(given)
            self.monitor = monitor.fit(half)
        except features.NotApplicable:
            if given != "auto":
                raise
            self.monitor = None
        parts = [self._readings(half), self.read_all(trees.take_rows(x, scored))]
        if self.monitor is not None:
            parts[0] = replace(parts[0], scores=np.full(len(fitted_on), np.nan))
        return Readings.join(parts).take(order.argsort())

    def _read(self, x: Tree) -> Readings:
        from uncertainty_suite.features import Activations

        activations = Activations.of(self._extractor, x).read_by(self._extractor)
        scores = self.monitor and self.monitor.get_scores(activations)
        return replace(self._readings(activations), scores=scores)

    def _readings(self, activations: Any) -> Readings:
        extractor = self._extractor
        layout, network = extractor.layout, extractor.network
        features = None if layout.features is None else activations["features"]
        is_flat = all(each.ndim <= 2 for each in trees.leaves(network.example_outputs))
        self.has_one_answer = is_flat and not (layout.link == "sigmoid" and layout.units > 1)
        if layout.link and self.has_one_answer:
            return Readings(activations["probs"], True, features=features)
        outputs, (head, *others) = activations["outputs"], trees.leaves(network.heads(self.model))
        if others or not head.has_spread:
            return Readings(outputs, False, features=features)
        found = moments(head, outputs[:, None])
        return Readings(found.mean, False, np.sqrt(found.total).mean(axis=1), features=features)


class GuardReader(RowReader):
    """Reads a guard's verdicts."""

    reads = "a guard"

    def __init__(self, guard: Any) -> None:
        super().__init__(guard.model, None, False)
        self.guard = guard

    def _open(self, x: Any) -> Source:
        return super()._open(self.guard.match_columns(x))

    def _read(self, x: Tree) -> Readings:
        verdict = self.guard.predict(x)
        options = {
            "scores": verdict.ood_score,
            "alarms": verdict.is_ood,
            "accepted": verdict.accepted,
        }
        if (probs := verdict.probabilities) is None:
            spread = _flat(verdict.upper - verdict.lower).mean(axis=1)
            is_bounded = np.isfinite(spread) | np.isnan(spread)
            return Readings(
                _flat(verdict.prediction), False, np.where(is_bounded, spread, 1), **options
            )
        return replace(self._of_classes(probs, verdict.prediction.ndim == 1), **options)


def reader_for(
    model: Any, monitor: Any = "auto", from_logits: bool | None = None, handles_nan: bool = False
) -> RowReader:
    """Choose the reader for `model`, which may also be a guard or None."""
    if hasattr(model, "calibrate") and hasattr(model, "predict"):  # a Guard, not importable here
        return GuardReader(model)
    if model is not None:
        import keras

        predictor_of(model)  # refuses what is no model
        if isinstance(model, keras.Model):
            return NetworkReader(model, from_logits, handles_nan, monitor)
    if monitor not in ("auto", None):
        raise TypeError(
            f"monitor= is for a Keras model, got {type(model).__name__}. Pass that model, or a "
            "Guard with this monitor."
        )
    return OutputReader(model, from_logits, handles_nan)


def rows_at_once(source: Source) -> int:
    """How many rows of this source to hold in memory at a time."""
    width = sum(
        leaf.size if leaf.dtype != object else 1000 for leaf in trees.leaves(source.example)
    )
    return int(np.clip(_VALUES_AT_ONCE // max(width, 1), 1, _MOST_ROWS))


def _meaning(outputs: np.ndarray, y: Any) -> Head:
    """Tell probabilities, logits and predicted values apart, by the outputs and the labels."""
    low, high = np.fmin.reduce(outputs, None), np.fmax.reduce(outputs, None)
    is_unit, is_column = not (low < 0 or high > 1 + 1e-6), outputs.size == len(outputs)
    if sum_to_one(outputs) or (is_unit and (y is None or len(np.unique(y)) <= 2)):
        return Head.UNKNOWN
    if y is None:
        return Head.VALUES
    head = Head.LINEAR.decide(targets=y, outputs=outputs.reshape(-1, 1) if is_column else outputs)
    if head.are_logits and not is_unit and low >= 0:
        totals = outputs.sum(axis=-1)
        if is_column or np.allclose(totals[np.isfinite(totals)], 100, rtol=0.05):
            raise ValueError(
                f"Expected probabilities or logits, got what look like percentages or scores, from "
                f"{low:.3g} to {high:.3g}. Scale them to 0 to 1, or pass from_logits=True."
            )
    return Head.UNKNOWN if is_unit and head.are_logits else head


def _flat(values: np.ndarray) -> np.ndarray:
    return values.reshape(len(values), -1)
