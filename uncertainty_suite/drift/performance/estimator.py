"""`PerformanceEstimator`: reads what the model says of each row, and applies the fitting rule."""

from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from uncertainty_suite.core import trees
from uncertainty_suite.core.checks import check_fraction
from uncertainty_suite.core.columns import columns_to_match
from uncertainty_suite.core.fingerprint import Fingerprint
from uncertainty_suite.core.fitted import Fitted
from uncertainty_suite.core.progress import bars_labelled
from uncertainty_suite.drift.performance.accuracy import Accuracy, BinaryAccuracy
from uncertainty_suite.drift.performance.errors import MeanError
from uncertainty_suite.drift.performance.estimates import Estimate, Readings, Rule
from uncertainty_suite.drift.performance.readers import NO_ROWS, reader_for
from uncertainty_suite.metrics.inputs import as_labels

FEWEST_ROWS = 20

_FAR_BELOW_CHANCE = -5  # standard errors
_RULES: dict[str, Any] = {rule.__name__: rule for rule in (Accuracy, BinaryAccuracy, MeanError)}


class PerformanceEstimator(Fitted):
    """Estimates a classifier's accuracy, or a regressor's mean error, without labels.

    It cannot see a change in what the right answer to a given input is.

    >>> rng = np.random.default_rng(0)
    >>> chance = rng.random(4000)
    >>> estimator = PerformanceEstimator().fit(chance, rng.random(4000) < chance)
    >>> round(estimator.estimate(rng.uniform(0.8, 1, 1000)).accuracy, 1)
    0.9

    Args:
        model: A model of any kind, or a calibrated `Guard`; `x` is then its inputs. Without one,
            `x` is probabilities or logits, or a regressor's predictions or `(mean, std)`.
        monitor: What recognises unfamiliar inputs of a Keras model: a name, a monitor, or None.
            Unless it is already fitted, `fit` fits a copy on half of the rows. A guard has its own.
        threshold: For two classes, class 1 is predicted where its probability is above this.
        from_logits: Whether the outputs are logits. None decides from the model or the values.
        handles_nan: Let NaN and infinity into the model, because it deals with them itself.
    """

    kind = "performance estimator"
    fit_call = "fit(x, y) with labelled rows that the model was not trained on"

    def __init__(
        self,
        model: Any = None,
        *,
        monitor: Any = "auto",
        threshold: float = 0.5,
        from_logits: bool | None = None,
        handles_nan: bool = False,
    ) -> None:
        self.model, self.monitor = model, monitor
        self.threshold = check_fraction("threshold", threshold)
        self.from_logits, self.handles_nan = from_logits, handles_nan
        self._reader = reader_for(model, monitor, from_logits, handles_nan)

    def fit(self, x: Any, y: ArrayLike | None = None) -> Self:
        """Learn from labelled rows that the model was not trained on; a thousand or more are best.

        Args:
            x: The model's inputs or, with no model, its outputs.
            y: Classes, or a regressor's targets. A data set of `(x, y)` batches brings its own.

        Returns:
            This estimator.

        Raises:
            ValueError: If there are under 20 rows, or one holds NaN; if `y` does not fit, has one
                class, or agrees with the outputs far less than by chance.
        """
        with self.fitting(x), bars_labelled("Fitting the performance estimator"):
            self._reader = reader_for(self.model, self.monitor, self.from_logits, self.handles_nan)
            readings, labels = self._reader.fit(x, y)
            if labels is None:
                raise ValueError(f"Expected labels, got none. Call {self.fit_call}.")
            if not self._reader.has_one_answer:
                raise ValueError(
                    "Expected a model with one answer for each input, got one with several labels, "
                    "tokens or pixels. Pass its probabilities, with a row for each of those."
                )
            self._rule = fit_rule(readings, labels, self.threshold)
            self.rows_ = len(readings)
            self.columns_ = columns_to_match(self.columns_, self._reader.example_inputs)
        return self

    def estimate(self, x: Any) -> Estimate:
        """Estimate how well the model does on rows that have no labels.

        Args:
            x: New rows, of the kind that `fit` was given. They are read a part at a time.

        Returns:
            The `accuracy` and other `metrics`, a band from `low` to `high`, and `warnings`.

        Raises:
            ValueError: If there is no row, or `x` is not of the kind that `fit` saw.
        """
        self.check_ready()
        total = None
        with bars_labelled("Estimating performance"):
            for readings in self._reader.read(self.match_columns(x)):
                part = self._rule.tally(readings, np.zeros(len(readings), int), 1)
                total = part if total is None else trees.map_leaves(np.add, total, part)
        if total is None:
            raise ValueError(NO_ROWS)
        return self._rule.conclude(trees.take_rows(total, 0))

    def __sklearn_clone__(self) -> Self:
        # The monitor is shared like the model. `fit` never changes it, and a clone of it would
        # have lost its own fit.
        return type(self)(**self.get_params(deep=False))

    def model_fingerprint(self, quick: bool = False) -> Fingerprint | None:
        return self._reader.fingerprint(quick)

    def _binding_settings(self) -> dict[str, Any]:
        return self.get_params(deep=False)

    def _parameters_to_save(self) -> dict[str, Any]:
        named = self.monitor is None or isinstance(self.monitor, str)
        return super()._parameters_to_save() | ({} if named else {"monitor": self.monitor.name})

    def _learned_to_save(self) -> dict[str, Any]:
        rule = [type(self._rule).__name__, vars(self._rule)]
        reader = [self._reader.reads, self._reader.get_state()]
        return self.get_learned() | {"rule": rule, "reader": reader}

    def _restore(self, learned: dict[str, Any]) -> None:
        (rule, fields), (reads, state) = learned.pop("rule"), learned.pop("reader")
        if reads != self._reader.reads:
            raise TypeError(
                f"This estimator was fitted on {reads}, but would now read {self._reader.reads}. "
                "Give load the model or guard that it was made with, if any."
            )
        self._rule = _RULES[rule](**fields)
        self._reader.restore(state)
        super()._restore(learned)


def has_one_class(readings: Readings, y: ArrayLike) -> bool:
    """Whether all labels are the same class, and so cannot show what a probability is worth."""
    return readings.are_classes and len(np.unique(as_labels(y, readings.outputs))) == 1


def fit_rule(readings: Readings, y: ArrayLike, threshold: float = 0.5, order: str = "") -> Rule:
    """Fit the rule that suits these outputs.

    `order` is a sentence on how the labels were numbered, for the error about swapped classes.
    """
    if len(readings) < FEWEST_ROWS:
        raise ValueError(
            f"Expected at least {FEWEST_ROWS} labelled rows, got {len(readings)}. Add more."
        )
    if not (valid := readings.valid).all():
        raise ValueError(
            f"Expected finite rows to fit on, but {np.sum(~valid)} of {len(valid)} hold or give "
            f"NaN or infinity, starting with row {valid.argmin()}. Remove or repair them."
        )
    if not readings.are_classes:
        return MeanError.fit(readings, y)
    labels = as_labels(y, readings.outputs)
    if has_one_class(readings, y):
        raise ValueError(
            f"Expected labels of two classes or more, got only class {labels[0]}. Fit on rows "
            "drawn at random from all classes."
        )
    if _is_far_below_chance(readings.outputs, labels):
        raise ValueError(
            "Expected probabilities that favour the true class, but in the reference they do far "
            f"worse than chance. {order}{' ' if order else ''}Number the labels as the model does: "
            "with one probability for a row, 1 is the class that it is the probability of."
        )
    if readings.outputs.shape[1] == 2:
        return BinaryAccuracy.fit(readings, y, threshold)
    return Accuracy.fit(readings, y)


def _is_far_below_chance(probs: np.ndarray, labels: np.ndarray) -> bool:
    """Whether the true classes get far less probability than those of shuffled labels would."""
    centred = probs - probs.mean(axis=0, dtype=float)
    shares = np.bincount(labels, minlength=probs.shape[1]) / len(labels)
    variance = np.sum(centred**2 @ shares - (centred @ shares) ** 2)
    total = centred[np.arange(len(labels)), labels].sum()
    return bool(total < _FAR_BELOW_CHANCE * np.sqrt(max(variance, np.finfo(float).eps)))
