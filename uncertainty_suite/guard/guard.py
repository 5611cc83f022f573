"""The guard's public methods.

`state.py` holds its settings and what it has learned, `learning.py` the steps of `calibrate`, and
`deciding.py` the steps of `predict`.
"""

import copy
from typing import Any, Self

from uncertainty_suite.core.checks import check_count
from uncertainty_suite.core.columns import columns_to_match
from uncertainty_suite.core.progress import Verbosity, bars_labelled
from uncertainty_suite.guard import deciding, learning
from uncertainty_suite.guard.evaluation import Evaluation
from uncertainty_suite.guard.measuring import measure_promises
from uncertainty_suite.guard.rows import LabelledRows
from uncertainty_suite.guard.state import GuardState, request_of
from uncertainty_suite.guard.verdict import Verdict, blanked
from uncertainty_suite.guard.watching import new_monitor
from uncertainty_suite.guard.wrapped import innermost
from uncertainty_suite.models import LazyEnsemble
from uncertainty_suite.models.stochastic import as_predictor
from uncertainty_suite.monitors import Monitor


class Guard(GuardState):
    """Predicts, and says for each input whether to trust the prediction.

    A guard joins a monitor of unfamiliar inputs, a scaler of probabilities, conformal sets or
    intervals, and an abstainer. It takes a classifier of inputs, labels, pixels or tokens, or a
    regressor, with one output. Its promises (`alpha`, `false_alarm_rate` and `max_error`) hold for
    new inputs that are drawn like the rows of `calibrate`. After a change of any setting but
    `batch_size`, it must be calibrated again.

    >>> import keras, numpy as np
    >>> model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(2, "softmax")])
    >>> x = np.random.default_rng(0).normal(size=(300, 2))
    >>> guard = Guard(model, monitor="energy").calibrate(x, (x[:, 0] > 0).astype(int))
    >>> verdict = guard.predict(np.array([[0.5, np.nan]]))
    >>> verdict.accepted.tolist(), verdict.reason.tolist()
    ([False], ['invalid'])

    Args:
        model: A trained Keras model, or any of our kinds. It is never changed.
        alpha: The share of sets or intervals that may miss the truth, among all valid inputs.
        false_alarm_rate: The share of normal inputs that may be called unfamiliar.
        max_error: The share of accepted predictions that may be wrong. With None, no input is
            rejected as unsure. A prediction of several labels or values is wrong if any of them
            is. A map or a sequence counts by the share of its positions that are wrong.
        tolerance: For regression, how far from the target a prediction may be and count as right.
        monitor: What finds unfamiliar inputs: a name, a class, or a `Monitor` of this model, which
            is copied. None raises no alarms. For a `LazyEnsemble` it watches the first member,
            which stays in memory, except that a `QuantifierMonitor` reads the outputs of all.
        quantifier: What gives the uncertainty. By default that is 1 less the calibrated probability
            of the prediction, or a regressor's standard deviation. A quantifier that reads samples,
            such as `"mutual_information"`, turns the model's dropout on.
        confidence: The share of calibrations for which `max_error` holds.
        by_class: Whether the sets cover each class at `1 − alpha`, and not only all classes
            together. False gives smaller sets, which may always leave out a rare class.
        ignore_class: The label of pixels or tokens that do not count.
        multi_label: Whether each output is a yes-or-no label of its own. None asks the model and
            the labels.
        from_logits: Whether the model's outputs are logits. None asks its last layer and its loss.
        handles_nan: Whether the model copes with NaN and infinity in its inputs. Otherwise such an
            input is invalid.
        num_samples: How many samples are drawn for each input, if the model is sampled.
        batch_size: How many rows are run at a time. None chooses by the size of the model.
        seed: Divides the rows of `calibrate`, and sets the dropout masks, which all inputs share.
            With None, one is drawn.

    Attributes:
        monitor_, scaler_, conformal_, abstainer_: The fitted parts. `conformal_` makes the sets or
            intervals. The others are None where the guard has no use for them.
        error_size_: For a regressor with no spread of its own, what estimates the size of each
            error from the model's features.
        rows_: How many valid rows of `calibrate` went to the `"fits"` and to the `"thresholds"`.
        class_rows_: For a classifier, how many of the rows for the thresholds each class has.
    """

    def __post_init__(self) -> None:
        super().__post_init__()
        new_monitor(self)  # which refuses an unknown name, and a monitor of another model

    def fit(self, x: Any, y: Any = None, *, steps: int | None = None) -> Self:
        """Fit the monitor on the model's training data. `calibrate` must follow.

        This step is optional. Without it, `calibrate` gives up some of its rows to the monitor.

        Args:
            x: Any input of the model: arrays, a DataFrame, a data set or a generator. A few
                thousand rows are enough.
            y: The labels. Without them, those in `x` are used, or else the model's predictions.
            steps: How many batches of `x` to read, as in Keras.

        Returns:
            The guard.
        """
        with self.fitting(x):
            self._forget()
            self.monitor_ = new_monitor(self)
            if self.monitor_ is not None and not self.monitor_.fits_on_validation:
                self.monitor_.fit(x, y, batch_size=self.batch_size, steps=steps)
                self.is_monitor_trained_ = True
        return self

    def calibrate(self, x: Any, y: Any = None, *, steps: int | None = None) -> Self:
        """Choose the scaler and set all thresholds, from rows that nothing was trained on.

        A random quarter of the rows fits the scaler, and the rest set the thresholds. If `fit` was
        not called, a third of the rows fits the scaler and the monitor. Rows with NaN or infinity
        are left out, with a warning.

        Args:
            x: Any input of the model. A data set of `(x, y)` batches has its own labels.
            y: Class numbers, one-hot rows, a 0 or 1 for each label, or targets.
            steps: How many batches of `x` to read, as in Keras.

        Returns:
            The guard.

        Raises:
            ValueError: If there are too few rows, with the number needed; or if no threshold can
                be shown to keep `max_error`. The guard is then as it was.
        """
        self._check_settings()
        trained = self._monitor_from_fit()
        known_columns = None if trained is None else self.columns_
        x = self.match_columns(x) if known_columns else x
        with self.fitting(x), bars_labelled("Calibrating the guard"):
            self._forget()
            source = as_predictor(self.model).open_inputs(x, request_of(self, samples=False), steps)
            self.columns_ = columns_to_match(known_columns or self.columns_, source.example)
            rows = LabelledRows(source, y)
            learning.find_task(self, source.first_rows(), rows.y)
            self.monitor_ = new_monitor(self) if trained is None else copy.copy(trained)
            self.is_monitor_trained_ = trained is not None
            learning.learn(self, rows)
        return self

    def predict(
        self,
        x: Any,
        *,
        batch_size: int | None = None,
        steps: int | None = None,
        verbose: Verbosity = "auto",
    ) -> Verdict:
        """Judge each input, as if it came alone. Several threads may call this at once.

        Args:
            x: Any input of the model. A DataFrame's columns may come in any order.
            batch_size: How many rows to run at a time, in place of the guard's own setting.
            steps: How many batches of `x` to read, as in Keras.
            verbose: 1 shows a progress bar, 0 shows none, and "auto" shows one after two seconds.

        Returns:
            The prediction for each input, its uncertainty, and whether it is accepted.

        Raises:
            ValueError: Before `calibrate`, and once the model or a setting has changed.
        """
        self.check_ready()
        if batch_size is not None:
            check_count("batch_size", batch_size)
        runner = deciding.runner_of(self)
        source = runner.open(self.match_columns(x), steps)
        if source.example is None or source.rows == 0:
            return Verdict.from_fields(self.no_rows_)
        fields, valid = runner.run(source, batch_size or self.batch_size, verbose)
        return Verdict.from_fields(fields if valid.all() else blanked(fields, valid))

    def evaluate(
        self, x: Any, y: Any = None, *, ood: Any = None, steps: int | None = None
    ) -> Evaluation:
        """Measure each promise on labelled rows that neither the model nor the guard has seen.

        Args:
            x, y, steps: As for `calibrate`.
            ood: Inputs that should raise the alarm, to see how many do.

        Returns:
            Each promise beside what was measured. It prints as a table, and has `write_html`.

        Raises:
            ValueError: As `predict` does; and if the labels do not fit, or no input is valid.
        """
        self.check_ready()
        with bars_labelled("Evaluating the guard"):
            rows = LabelledRows(deciding.runner_of(self).open(self.match_columns(x), steps), y)
            on_ood = None if ood is None else self.predict(ood)
            return measure_promises(self, self.predict(rows.inputs()), rows.y, on_ood)

    def _monitor_from_fit(self) -> Monitor | None:
        """The monitor that `fit` trained, unless another has been chosen since."""
        if not self.is_monitor_trained_ or self.monitor != self._settings["monitor"]:
            return None
        # Other monitors notice a change themselves. An ensemble's has its own copy of a member.
        if isinstance(innermost(self.model), LazyEnsemble) and (change := self.model_change()):
            raise ValueError(f"The model's {change} since the monitor was fitted. Call fit again.")
        return self.monitor_
