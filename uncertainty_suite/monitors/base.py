"""What all monitors share: fitting, scoring and a threshold.

`Monitor` gets its parameters from `Configurable`, and its tie to the model from `Watcher`.
"""

import copy
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import ArrayLike

from uncertainty_suite.core import trees
from uncertainty_suite.core.blas import one_blas_thread
from uncertainty_suite.core.checks import check_fraction
from uncertainty_suite.core.conventions import CURRENT
from uncertainty_suite.core.progress import bars_labelled
from uncertainty_suite.data import Source
from uncertainty_suite.features import Activations, Extractor, Signal
from uncertainty_suite.monitors import program, scoring, thresholds
from uncertainty_suite.monitors.configurable import check_flag
from uncertainty_suite.monitors.formula import prepared_for
from uncertainty_suite.monitors.numerics import NARROW
from uncertainty_suite.monitors.parameters import number, tunable
from uncertainty_suite.monitors.watcher import Watcher
from uncertainty_suite.quantifiers.arrays import SameArray, namespace


class Monitor(Watcher, ABC):
    """Scores the inputs of a trained model. Higher is more suspicious.

    `fit` it on training rows and `calibrate` it on other normal rows. Then `evaluate` says which
    new rows raise an alarm. `us.monitors.get` has an example.

    To write your own, list the signals that it `reads`, and write `score`. If it needs training
    data, write `learn` too. Declare parameters with `tunable`.

    Args:
        model: A trained Keras model. It is never changed.
        threshold: A score above it raises an alarm. It is usually left to `calibrate`.
        from_logits: Whether linear outputs are logits, or else a regressor's values. With None,
            the model's loss decides, or else the targets that `fit` gets.
        handles_nan: Whether the model fills in NaN and infinity in its inputs itself. If not, a
            row that holds any always raises an alarm.

    Attributes:
        from_logits_: What the loss or the targets said of linear outputs, if anything.
        data: The data set that the monitor was tuned or benchmarked on, or None.
    """

    kind = "monitor"
    fit_call = "fit(x_train, y_train) and calibrate(x_val)"
    names: ClassVar[tuple[str, ...]] = ()
    fits_on_validation: ClassVar[bool] = False
    """Whether `fit` should get rows that the model was not trained on."""
    is_traceable: ClassVar[bool] = True
    """False makes `score` always run in NumPy, with no attempt to run it on tensors."""
    selects_largest: ClassVar[bool] = False
    """Whether `score` picks the largest of many values, which on a CPU NumPy does faster."""

    threshold: float | None = tunable(None, check=number())

    def __init__(
        self,
        model: Any,
        *,
        from_logits: bool | None = None,
        handles_nan: bool = False,
        **parameters: Any,
    ) -> None:
        self.model, self.handles_nan = model, check_flag("handles_nan", handles_nan)
        self._network = Extractor.of(model)
        self.data: Any = None
        self._values = {name: copy.copy(p.default) for name, p in self._declared.items()}
        self.from_logits = check_flag("from_logits", from_logits)
        self.set_parameters(parameters)

    @property
    def reads(self) -> Sequence[Signal]:
        """The signals that `score` receives, such as `("features", "logits")`."""
        return ("logits",)

    @property
    def learns_from(self) -> Sequence[Signal]:
        """The signals that `learn` receives. By default they are those of `reads`."""
        return self.reads

    @abstractmethod
    def score(self, *signals: Any, **_: Any) -> ArrayLike:
        """The formula, which a subclass writes. To score inputs, call `get_scores`.

        It gets NumPy arrays with one row for each input, none of which holds NaN or infinity. If
        it asks for their `quantifiers.arrays.namespace`, it may run inside the model's compiled
        program instead, where it gets tensors in single precision, also for what was learned.

        Args:
            *signals, **_: One positional argument for each signal in `reads`.
            inputs, features, logits, log_probs, predicted: The signals of these names.
            layers, activations, energies: A list of layers' outputs; one layer's; log Σ exp z.

        Returns:
            One number for each row. Higher is more suspicious.
        """

    def learn(self, *signals: Any, **_: Any) -> None:
        """Find what `score` needs in the training data. A subclass writes it, and `fit` calls it.

        Keep the results in attributes whose names end in an underscore. Those are saved, so they
        must be arrays, numbers, strings, or lists and dicts of them.

        Args:
            *signals, **_: One positional argument for each signal in `learns_from`, for all rows.
            features, logits, predicted, labels, classes: The signals of these names.
            layers, early, late: Lists of layers' outputs.
            activations, energies, top_logits: One layer's output; log Σ exp z; max z.

        Raises:
            NotApplicable: If the monitor would be blind on these rows.
        """

    @property
    def name(self) -> str:
        """The name that tables and messages use."""
        return (vars(type(self)).get("names") or (type(self).__name__,))[0]

    @property
    def needs_fit(self) -> bool:
        """Whether the monitor learns anything from training data."""
        return type(self).learn is not Monitor.learn

    @property
    def is_fitted(self) -> bool:
        """Whether the monitor can score. A change of parameters may undo a fit."""
        return self._fitted or not self.needs_fit

    @property
    def is_initialized(self) -> bool:
        """Monitizer's name for `is_fitted`."""
        return self.is_fitted

    def fit(
        self, x: Any, y: Any = None, *, batch_size: int | None = None, steps: int | None = None
    ) -> Self:
        """Learn from normal rows, usually the model's training data.

        A second fit clears the threshold, which belonged to the first.

        Args:
            x: Any Keras input, or a `features.Activations`.
            y: Class indices, one-hot rows or a regressor's targets. Without it, the labels in `x`
                are used, or else the model's own predictions.
            batch_size: Rows in one pass of the model. By default it follows the model's size.
            steps: How many batches of a stream to read.

        Returns:
            This monitor.

        Raises:
            NotApplicable: If the model lacks what the monitor reads, such as logits.
            ValueError: If there are too few rows, or some hold NaN or infinity.
        """
        options = {"batch_size": batch_size, "steps": steps, "handles_nan": self.handles_nan}
        train = Activations.of(self.model, x, y, **options)
        draft = self._draft_for(train)
        draft._learn(train)
        self.__dict__ = vars(draft)
        return self

    def calibrate(
        self,
        x: Any,
        false_alarm_rate: float = 0.05,
        *,
        batch_size: int | None = None,
        steps: int | None = None,
    ) -> Self:
        """Set the threshold from normal rows that neither the model nor the monitor was fitted on.

        Args:
            x, batch_size, steps: As for `fit`.
            false_alarm_rate: The share of fresh normal rows that may raise an alarm, on average.

        Returns:
            This monitor.

        Raises:
            ValueError: If there are fewer than 1 / `false_alarm_rate` − 1 rows.
        """
        check_fraction("false_alarm_rate", false_alarm_rate)
        draft = copy.copy(self)
        # Without a fit, the threshold is all that ties the monitor to the model's present weights.
        with nullcontext() if self.needs_fit else draft.fitting():
            draft.columns_, rows = self.columns_, x
            if not self.needs_fit:
                draft._fitted_for = None
                rows = draft._decide_on_logits_from(x, batch_size, steps)
            with bars_labelled(f"Calibrating {self.name}"):
                scores = draft.get_scores(rows, batch_size=batch_size, steps=steps)
            draft.columns_ = self.columns_ or self._columns_to_match(x)
            threshold = thresholds.threshold_at(scores, false_alarm_rate)
            thresholds.set_learned_threshold(draft, thresholds.clear_of_ties(threshold, scores))
        self.__dict__ = vars(draft)
        return self

    def get_scores(
        self, x: Any, *, batch_size: int | None = None, steps: int | None = None
    ) -> np.ndarray:
        """How suspicious each row is.

        Args:
            x, batch_size, steps: As for `fit`.

        Returns:
            One float a row. A row that holds NaN or infinity, or overflows the model, scores +∞.

        Raises:
            ValueError: Before a `fit` that the monitor needs, and once the model has changed.
        """
        return scoring.score_all([self], x, batch_size=batch_size, steps=steps)[0]

    def evaluate(
        self, x: Any, *, batch_size: int | None = None, steps: int | None = None
    ) -> np.ndarray:
        """Which rows raise an alarm.

        Args:
            x, batch_size, steps: As for `fit`.

        Returns:
            One boolean a row: `score > threshold`.

        Raises:
            ValueError: If there is no threshold yet, and once the model has changed.
        """
        self._require_threshold()
        return self.alarms(self.get_scores(x, batch_size=batch_size, steps=steps))

    def alarms(self, scores: SameArray) -> SameArray:
        """Which of these scores raise an alarm.

        Args:
            scores: An array or a tensor, such as a result of `score_all`. In single precision, a
                score within rounding of the threshold counts as equal to it.

        Returns:
            The booleans `scores > threshold`.
        """
        threshold = self._require_threshold()
        is_double = namespace(scores) is np and scores.dtype == np.float64
        return scores > (threshold if is_double else threshold + 2e-7 * abs(threshold))

    def get_optimal_threshold(self, labels: ArrayLike, x: Any) -> float:
        """The threshold that best tells labelled normal and OOD rows apart. It is not set.

        Args:
            labels: For each row, 0 if it is normal and 1 if it is out of distribution.
            x: As for `fit`.

        Returns:
            The threshold with the highest accuracy.

        Raises:
            ValueError: Unless there is one label for each row, and both labels occur.
        """
        if np.ndim(labels) > 1 and np.shape(labels)[1:] != (1,):
            raise ValueError(
                f"Expected one label a row, got shape {np.shape(labels)}. "
                "The labels come first, then the inputs."
            )
        return thresholds.most_accurate_threshold(labels, self.get_scores(x))

    def tracer(self, example: Any, raw: bool = False) -> program.Tracer:
        """The model and this monitor as one function of tensors, for a guard or an export.

        Args:
            example: Some rows of inputs, as arrays.
            raw: Whether the function gets the inputs as `predict` gets them. If not, any
                preprocessing that `predict` does outside the network is done already.

        Returns:
            A function from inputs free of NaN to `(outputs, padding, scores)`, from one pass.

        Raises:
            NotApplicable: If the formula does not run on tensors.
        """
        self.check_fitted()
        self.network.open(self.match_columns(example))
        self.check_ready()
        return program.tracer(self, raw)

    def rows_for_a_pass(self, source: Source) -> int:
        """For a guard that runs `tracer`: how many rows to give it at a time.

        Args:
            source: The inputs, opened for the model.

        Returns:
            A batch size that bounds the memory of both the network and the formula.
        """
        self.network.open(source)
        return program.rows_for_a_pass([prepared_for(self).formula], source)

    def _require_threshold(self) -> float:
        if self.threshold is None:
            first = "" if self.is_fitted else "fit(x_train, y_train) and then "
            raise ValueError(
                f"{self.name} has no threshold. Call {first}calibrate(x_val), or set one with "
                "set_params(threshold=...). A new fit or a change of parameters clears it."
            )
        return self.threshold

    def _apply_parameters(self) -> None:
        self.network.check(self.reads)

    def _fit_again(self) -> None:
        self._fitted = False
        if self._train is not None and not self._train.obstacle(self.learns_from):
            self._learn(self._train)

    def _draft_for(self, train: Activations) -> Self:
        """A copy to fit on these rows, so that a fit that fails leaves this monitor as it was."""
        draft = copy.copy(self)
        if self._fitted or self.conventions != CURRENT or self.model_change():
            draft._values["threshold"] = draft._fitted_for = draft._loaded_for = None
            draft._threshold_is_given = False
        draft.columns_, draft.conventions, draft._fitted = train.columns, CURRENT, False
        draft._decide_on_logits(train.first_labels)
        return draft

    def _learn(self, train: Activations) -> None:
        if self.network.is_studied:
            self.network.taps(*self.reads)  # refuses a model that lacks these signals
        if self.needs_fit:
            with self.fitting(), bars_labelled(f"Fitting {self.name}"):
                self.columns_ = train.columns
                self._learn_from(train)
            if "predicted" in self.reads:
                self.model_classes_ = self.network.classes
            self._fitted = True
            self._apply_parameters()
        if any(parameter.refit for parameter in self._declared.values()):
            self._train = train.read_by(self.network) if train.model is self.model else train

    def _learn_from(self, train: Activations) -> None:
        signals = train.clean(self.network, self.learns_from)
        is_narrow = all(array[0].size <= NARROW for array in trees.leaves(signals))
        with one_blas_thread() if is_narrow else nullcontext():
            self.learn(*signals)

    def _restore(self, learned: dict[str, Any]) -> None:
        super()._restore(learned)
        self._fitted = self.needs_fit
