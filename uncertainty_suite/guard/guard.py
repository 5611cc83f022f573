"""The guard: a monitor, a scaler, sets or intervals and an abstainer, behind one pass."""

import copy
import warnings
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass, field
from functools import cached_property
from typing import Any, Self

import cloudpickle
import keras
import numpy as np

from uncertainty_suite import monitors, quantifiers
from uncertainty_suite.calibration import Abstainer, Calibrator, ConformalRegressor
from uncertainty_suite.core import trees
from uncertainty_suite.core.checks import (
    check_count,
    check_fraction,
    check_number,
    check_optional_flag,
)
from uncertainty_suite.core.fingerprint import Fingerprint
from uncertainty_suite.core.fitted import Fitted, from_state_of_kind
from uncertainty_suite.core.progress import Verbosity
from uncertainty_suite.core.trees import Tree
from uncertainty_suite.engine import Network
from uncertainty_suite.engine.fingerprint import fingerprint
from uncertainty_suite.features import NotApplicable
from uncertainty_suite.guard import meaning
from uncertainty_suite.guard.classes import Classes
from uncertainty_suite.guard.evaluation import Evaluation, evaluate
from uncertainty_suite.guard.rows import LabelledRows, check_enough, rows_for_fits
from uncertainty_suite.guard.running import Reading, Runner, innermost, watched_model_of
from uncertainty_suite.guard.values import Values
from uncertainty_suite.guard.verdict import REASONS, Fields, Verdict, blanked
from uncertainty_suite.metrics.layout import check_ignored
from uncertainty_suite.models import LazyEnsemble, Predictor, Request, as_predictor
from uncertainty_suite.monitors import Monitor, QuantifierMonitor
from uncertainty_suite.monitors.error_size import ErrorSize
from uncertainty_suite.monitors.thresholds import threshold_at
from uncertainty_suite.quantifiers import Head, Quantifier
from uncertainty_suite.quantifiers.arrays import (
    Array,
    cast_like,
    finite_rows,
    namespace,
    only,
    other_axes,
)
from uncertainty_suite.quantifiers.base import QuantifierLike
from uncertainty_suite.quantifiers.reduction import formula_key

_ROUNDING = 1e-5  # of a score, between batch sizes and runtimes; it must not turn ties into alarms
_CACHES = ("_runner", "_pickled")


@dataclass(eq=False)
class Guard(Calibrator):
    """Predicts, and says for each input whether to trust the prediction.

    It takes a classifier of inputs, labels, pixels or tokens, or a regressor, with one output. The
    promises hold for new inputs that are drawn like the rows of `calibrate`. After a change of any
    setting but `batch_size`, it must be calibrated again.

    Attributes:
        model: A trained Keras model, or any of our kinds. It is never changed.
        alpha: The share of sets or intervals that may miss the truth, among all valid inputs.
        false_alarm_rate: The share of normal inputs that may be called unfamiliar.
        max_error: The share of accepted predictions that may be wrong. With None, none is unsure.
            Several labels or values are wrong if one is; a map or a sequence, by the share of its
            positions.
        tolerance: For regression, how far from the target a prediction may be and count as right.
        monitor: A name, a class or a `Monitor` of this model, which is copied; or None for no
            alarms. For a `LazyEnsemble`, it watches the first member, which stays in memory; a
            `QuantifierMonitor` reads the outputs of all.
        quantifier: What gives the uncertainty. By default it is 1 less the calibrated probability
            of the prediction, or a regressor's deviation. One that reads samples turns dropout on.
        confidence: The share of calibrations for which `max_error` holds.
        by_class: As for `ConformalClassifier`. True covers each class at `1 − alpha`.
        ignore_class: The label of void pixels or tokens.
        seed: Divides the rows, and sets the masks, which all inputs share.
        multi_label, num_samples, batch_size, from_logits, handles_nan: As in `predict_quantified`.
        monitor_, scaler_, conformal_, abstainer_: The fitted parts. Any but `conformal_`, which
            makes the sets or intervals, may be None.
        error_size_: What gives a plain regressor its deviation, from its features.
        rows_: How many valid rows of `calibrate` went to `"fits"`, and to `"thresholds"`.
        class_rows_: For a classifier, how many of the latter each class has.
    """

    kind = "guard"
    fit_call = "calibrate(x_val, y_val)"

    model: Any = field(repr=False)
    alpha: float = 0.1
    false_alarm_rate: float = 0.05
    max_error: float | None = None
    tolerance: float | None = None
    monitor: str | type[Monitor] | Monitor | None = "auto"
    quantifier: QuantifierLike | None = None
    _: KW_ONLY
    confidence: float = field(default=0.95, repr=False)
    by_class: bool | None = field(default=True, repr=False)
    ignore_class: int | None = field(default=None, repr=False)
    multi_label: bool | None = field(default=None, repr=False)
    seed: int | None = field(default=0, repr=False)

    monitor_ = scaler_ = conformal_ = abstainer_ = error_size_ = head_ = None  # type: Any
    is_monitor_trained_ = False
    _pickled = _settings = None  # type: Any

    def __post_init__(self) -> None:
        if not isinstance(self.model, keras.Model | Predictor):
            raise TypeError(
                f"Expected a Keras model or one of ours, got {type(self.model).__name__}. "
                "Open a saved model with us.load(path), and a guard with us.load(path, model)."
            )
        super().__post_init__()
        self._check_settings()
        self._new_monitor()

    def _check_settings(self) -> None:
        for name in ("alpha", "false_alarm_rate", "confidence"):
            check_fraction(name, getattr(self, name))
        if self.max_error is not None:
            check_fraction("max_error", self.max_error)
        if self.tolerance is not None:
            check_number("tolerance", self.tolerance, low=0)
        for name in ("by_class", "multi_label", "from_logits"):
            check_optional_flag(name, getattr(self, name))
        check_ignored(self.ignore_class)
        self.request(samples=False)
        self.formula_of_uncertainty  # noqa: B018  it refuses an unknown name

    @property
    def is_fitted(self) -> bool:
        return self.conformal_ is not None

    @property
    def is_classifier(self) -> bool:
        """Whether `calibrate` found that the model gives classes."""
        self.check_fitted()
        return not Head(self.head_).is_regression

    @property
    def shared_classes_(self) -> list[int]:
        """The classes that had too few rows for a threshold of their own, and share one."""
        self.check_fitted()
        return [*map(int, getattr(self.conformal_, "shared_classes_", ()))]

    @property
    def samples_model(self) -> bool:
        return getattr(self, "is_sampled_", True)  # a file's model is checked before that is known

    @property
    def formula_of_uncertainty(self) -> Quantifier | None:
        """The `quantifier` as an object."""
        return None if self.quantifier is None else quantifiers.get(self.quantifier)

    def fit(self, x: Any, y: Any = None, *, steps: int | None = None) -> Self:
        """Fit the monitor on the model's training data. `calibrate` must follow.

        Args:
            x, y, steps: As for `Monitor.fit`. Some thousand rows are enough.

        Returns:
            The guard.
        """
        with self.fitting(x):
            self._forget()
            self.monitor_ = self._new_monitor()
            if self.monitor_ is not None and not self.monitor_.fits_on_validation:
                self.monitor_.fit(x, y, batch_size=self.batch_size, steps=steps)
                self.is_monitor_trained_ = True
            self._note_settings()
        return self

    def calibrate(self, x: Any, y: Any = None, *, steps: int | None = None) -> Self:
        """Choose the scaler and set all thresholds, from rows that nothing was trained on.

        A random quarter is for the fits, and the rest for the thresholds. Without `fit`, a third
        is, on which the monitor is fitted too. Rows with NaN or infinity are left out.

        Args:
            x: Any input of the model. A data set of `(x, y)` batches has its own labels.
            y: Class numbers, one-hot rows, a 0 or 1 for each label, or targets.
            steps: How many batches to read, as in Keras.

        Returns:
            The guard.

        Raises:
            ValueError: If there are too few rows, with the number needed; or if no threshold can
                be shown to keep `max_error`. The guard is then as it was.
        """
        self._check_settings()
        trained = self._trained_monitor()
        known_columns = None if trained is None else self.columns_
        x = self.match_columns(x) if known_columns else x
        with self.fitting(x):
            self._forget()
            source = as_predictor(self.model).open_inputs(x, self.request(samples=False), steps)
            self.columns_ = known_columns or self.columns_
            if isinstance(source.example, Mapping) and isinstance(self.columns_, list):
                self.columns_ = None  # the model picks its own columns, and ignores the others
            rows = LabelledRows(source, y)
            self._study(source.first_rows(), rows.y)
            self.monitor_ = self._new_monitor() if trained is None else copy.copy(trained)
            self.is_monitor_trained_ = trained is not None
            self._learn(rows, self._fit_on_some(rows))
            self._note_settings()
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
            x, batch_size, steps, verbose: As in `predict_quantified`.

        Raises:
            ValueError: Before `calibrate`, and once the model has changed.
        """
        self.check_ready()
        if batch_size is not None:
            check_count("batch_size", batch_size)
        runner = self._runner
        source = runner.open(self.match_columns(x), steps)
        if source.example is None or source.rows == 0:
            return Verdict.from_fields(self.no_rows_)
        fields, valid = runner.run(source, batch_size or self.batch_size, verbose)
        return Verdict.from_fields(fields if valid.all() else blanked(fields, valid))

    def evaluate(
        self, x: Any, y: Any = None, *, ood: Any = None, steps: int | None = None
    ) -> Evaluation:
        """Measure each promise on labelled rows that the guard has not seen.

        Args:
            x, y, steps: As for `calibrate`.
            ood: Inputs that should raise the alarm, to see how many do.

        Returns:
            An `Evaluation`, which prints as a table and has `write_html`.
        """
        self.check_ready()
        rows = LabelledRows(self._runner.open(self.match_columns(x), steps), y)
        strange = None if ood is None else self.predict(ood)
        return evaluate(self, self._task(), self.predict(rows.inputs()), rows.y, strange)

    def tracer(self, example: Tree) -> Callable[[Tree], Fields]:
        """`predict` as a function of raw tensors like `example`, with `reason` as a code."""
        self.check_ready()
        return self._runner.tracer(example)

    def check_ready(self, now: Fingerprint | None = None) -> None:
        super().check_ready(now)
        for name, then in self._settings.items():
            if (value := getattr(self, name)) is not then and value != then:
                raise ValueError(
                    f"The guard was calibrated with {name}={then!r}, and promises nothing for "
                    f"{name}={value!r}. Call {self.fit_call} again, or set it back."
                )

    def request(self, samples: bool) -> Request:
        """What it asks of the model: samples, or else one output for each input."""
        shared = ("num_samples", "batch_size", "handles_nan", "conventions")
        settings = {name: getattr(self, name) for name in shared}
        return Request(not samples, samples, seed=self.seed_, shared_masks=True, **settings)

    def __copy__(self) -> Self:
        return _restored(type(self), self._state())

    def __reduce__(self) -> tuple[Any, ...]:
        """The same bytes while nothing changes, as Dask demands. Keras's own hold the time."""
        state = self._state()
        key = [*map(id, state.values())], self.model_fingerprint(quick=True)
        if self._pickled is None or self._pickled[0] != key:  # it keeps `state`, and so the ids
            custom = getattr(innermost(self.model), "custom_objects", {})  # for a watched member
            content = cloudpickle.dumps((type(self), state))
            self._pickled = key, cloudpickle.dumps((custom, content)), state
        return _unpickled, (self._pickled[1],)

    def _state(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in _CACHES}

    @cached_property
    def _runner(self) -> Runner:
        task, monitor, abstainer = self._task(), self.monitor_, self.abstainer_
        return self._new_runner(lambda reading: _judged(task, monitor, abstainer, reading))

    def _new_runner(self, finish: Callable[[Reading], Tree]) -> Runner:
        watching = [each for each in (self.monitor_, self.error_size_) if each is not None]
        formula = self.formula_of_uncertainty
        can_trace = formula is None or formula_key(formula) is not None
        return Runner(self.model, self.request(self.is_sampled_), watching, finish, can_trace)

    def _task(self) -> Any:
        head, formula = Head(self.head_), self.formula_of_uncertainty
        if not head.is_regression:
            return Classes(head, formula, self.multi_label_, self.scaler_, self.conformal_)
        conformal = self.conformal_ or ConformalRegressor(self.alpha)
        return Values(head, formula, conformal, self.tolerance, self.error_size_ is not None)

    def _forget(self) -> None:
        for name in {*self.get_learned(), *_CACHES} - {"seed_", "columns_"}:
            vars(self).pop(name, None)

    def _note_settings(self) -> None:
        self._settings = {
            k: v for k, v in self.get_params(deep=False).items() if k not in ("model", "batch_size")
        }

    def _trained_monitor(self) -> Monitor | None:
        """That of `fit`, unless another has been chosen since."""
        if not self.is_monitor_trained_ or self.monitor != self._settings["monitor"]:
            return None
        # Other monitors notice a change themselves. An ensemble's has its own copy of a member.
        if isinstance(innermost(self.model), LazyEnsemble) and (change := self.model_change()):
            raise ValueError(f"The model's {change} since the monitor was fitted. Call fit again.")
        return self.monitor_

    def _study(self, first: Tree, y: np.ndarray) -> None:
        head, self.multi_label_ = meaning.find_head(self, first, y)
        if head.is_regression and self.max_error is not None and self.tolerance is None:
            raise ValueError(
                "For regression, max_error needs tolerance=, the largest error that is right."
            )
        self.head_, formula = head.value, self.formula_of_uncertainty
        self.is_sampled_ = meaning.should_sample(
            self.model, head, formula, first, self.request(True)
        )

    def _new_monitor(self) -> Monitor | None:
        """The monitor as it was given. Without layers to read, it is known only with the head."""
        if (chosen := self.monitor) is None:
            return None
        inner = watched_model_of(self.model)
        is_member = isinstance(innermost(self.model), LazyEnsemble)
        if isinstance(chosen, Monitor):
            watched = innermost(chosen.model)
            is_same = chosen.model is self.model
            if inner is not None and isinstance(watched, keras.Model):
                is_same = Network.of(inner) is Network.of(watched)
                is_same |= is_member and fingerprint(inner) == fingerprint(watched)
            if not is_same:
                raise ValueError(
                    "The monitor watches another model than the guard's. Make it for this one."
                )
            monitor = copy.copy(chosen)
        elif chosen == "auto" and inner is None:
            return None if self.head_ is None else self._monitor_of_outputs()
        else:
            monitor = monitors.get(chosen, self.model if inner is None else inner)
            if is_member and isinstance(monitor, QuantifierMonitor):
                monitor = monitors.get(chosen, self.model)
        head = None if self.head_ is None else Head(self.head_)
        told = {Head.VALUES: False, Head.LOGITS: True}.get(head, self.from_logits)  # type: ignore[arg-type]
        monitor.assume(told, self.handles_nan)
        return monitor

    def _monitor_of_outputs(self) -> Monitor:
        head, is_sampled = Head(self.head_), as_predictor(self.model).gives_samples
        of_classes = "pred_entropy" if is_sampled else "softmax_entropy"
        monitor = QuantifierMonitor(
            self.model,
            "model_variance" if head.is_regression else of_classes,
            from_logits=head.are_logits or None,
            handles_nan=self.handles_nan,
        )
        monitor.multi_label_ = self.multi_label_ or None
        return monitor

    def _fit_on_some(self, rows: LabelledRows) -> np.ndarray:
        """Draw the rows for the fits, and fit on them whatever reads the model's layers."""
        head, monitor = Head(self.head_), self.monitor_
        is_plain = head is Head.VALUES and not self.is_sampled_ and self.quantifier is None
        is_plain &= isinstance(self.model, keras.Model)
        is_unfitted = monitor is not None and not monitor.is_fitted
        one_in = 3 if is_unfitted else 4 if is_plain or not head.is_regression else None
        valid = np.flatnonzero(rows.finite() | self.handles_nan)
        check_enough(len(valid), one_in, self)
        drawn = np.random.default_rng(self.seed_).permutation(valid)
        chosen = np.isin(np.arange(len(rows)), drawn[: rows_for_fits(len(valid), one_in)])
        if is_unfitted:
            monitor.fit(rows.inputs(chosen), rows.y[chosen], batch_size=self.batch_size)
        if is_plain:
            self.error_size_ = self._error_size(rows, chosen)
        return chosen

    def _error_size(self, rows: LabelledRows, chosen: np.ndarray) -> ErrorSize | None:
        runner = Runner(self.model, self.request(False), [], lambda x: (x.point, x.real), False)
        (point, real), _ = runner.run(runner.open(rows.inputs(chosen)), self.batch_size, "auto")
        errors = trees.row_means(abs(self._task().truth(rows.y[chosen], point, real, None) - point))
        try:
            sizes = ErrorSize(self.model, from_logits=False, handles_nan=self.handles_nan)
            return sizes.fit_errors(rows.inputs(chosen), np.nan_to_num(errors))
        except NotApplicable:  # it has no features, and gets intervals of one width
            return None

    def _learn(self, rows: LabelledRows, for_fits: np.ndarray) -> None:
        task = self._task()
        runner = self._new_runner(
            lambda x: (found := task.estimate(x), x.real, x.scores, finite_rows(found, x.known))
        )
        found, valid = runner.run(runner.open(rows.inputs()), self.batch_size, "auto")
        estimate, real, scores, known = found
        if not (valid := valid & known).all():
            warnings.warn(
                f"{np.sum(~valid)} of the {len(valid)} calibration rows hold or give NaN or "
                f"infinity, starting with row {valid.argmin()}, and are left out.",
                stacklevel=3,
            )
        truth = task.truth(rows.y, estimate[0], real, self.ignore_class)
        fits, held = valid & for_fits, valid & ~for_fits
        self.rows_ = {"fits": int(fits.sum()), "thresholds": int(held.sum())}
        if isinstance(task, Classes):
            task.fit_scaler(estimate.probabilities[fits], truth[fits])
            task.fit_sets(estimate.probabilities[held], truth[held], self.alpha, self.by_class)
            self.scaler_ = task.scaler
            self.class_rows_ = task.rows_by_class(truth[held], estimate.probabilities.shape[-1])
        else:
            task.fit_intervals(*trees.take_rows((estimate, truth, real), held))
        self.conformal_ = task.conformal
        estimate, truth, real, scores = trees.take_rows((estimate, truth, real, scores), held)
        passed = self._set_alarm(scores[0]) if self.monitor_ else np.ones(len(truth), bool)
        fields = task.fields(estimate)
        if self.max_error is not None:
            self._set_abstainer(fields, real, task.errors(fields, truth), passed)
        fields = _decided(fields, real, scores, self.monitor_, self.abstainer_)
        self.no_rows_ = {name: array[:0].copy() for name, array in fields.items()}

    def _set_alarm(self, scores: np.ndarray) -> np.ndarray:
        """Set the monitor's threshold, and return which rows are a fair sample of those below."""
        threshold = threshold_at(scores, self.false_alarm_rate)
        self.monitor_.set_parameters({"threshold": threshold + _ROUNDING * abs(threshold)})
        passed = ~self.monitor_.alarms(scores)
        passed[np.argmax(scores == threshold)] = False  # it was picked for its score
        return passed

    def _set_abstainer(self, fields: Fields, real: Any, errors: Any, passed: np.ndarray) -> None:
        """An input counts as wrong with the chance that one of its positions is."""
        shares, scores = trees.row_means(errors), _of_whole_inputs(fields["uncertainty"], real)
        wrong = np.random.default_rng([self.seed_ or 0, 1]).random(len(shares)) < shares
        counted = passed & ~np.isnan(shares)
        abstainer = Abstainer(max_error=self.max_error, confidence=self.confidence, seed=0)
        self.abstainer_ = abstainer.fit_scores(scores[counted], wrong[counted])

    def _parameters_to_save(self) -> dict[str, Any]:
        parameters = super()._parameters_to_save()
        if not isinstance(self.monitor, str | None):
            parameters["monitor"] = None  # `_restore` puts the fitted one in its place
        return parameters

    @classmethod
    def _from_parameters(cls, parameters: dict[str, Any], model: Any, **given: Any) -> Self:
        if model is None:
            raise TypeError("A guard's file holds no model. Pass its model: us.load(path, model).")
        return super()._from_parameters(parameters, model, **given)

    def _learned_to_save(self) -> dict[str, Any]:
        def stored(part: Fitted) -> dict[str, Any]:
            model = getattr(part, "model", None)
            reads = None if model is None else "model" if model is self.model else "network"
            return {"kind": part.kind, "state": part.get_state(), "reads": reads}

        learned = self.get_learned()
        parts = {k: stored(learned.pop(k)) for k in [*learned] if isinstance(learned[k], Fitted)}
        return learned | {"parts": parts}

    def _restore(self, learned: dict[str, Any]) -> None:
        parts, models = learned.pop("parts"), {"model": self.model, None: None}
        if any(part["reads"] == "network" for part in parts.values()):
            models["network"] = watched_model_of(self.model)
        for name, part in parts.items():
            learned[name] = from_state_of_kind(part["kind"], part["state"], models[part["reads"]])
        super()._restore(learned)
        self.monitor = self.monitor or self.monitor_
        self._note_settings()


def _restored(kind: Any, state: dict[str, Any]) -> Any:
    guard = object.__new__(kind)
    vars(guard).update(state)
    return guard


def _unpickled(content: bytes) -> Guard:
    custom, content = cloudpickle.loads(content)
    with keras.saving.custom_object_scope(custom), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Skipping variable loading for optim")  # a member's
        return _restored(*cloudpickle.loads(content))


def _judged(task: Any, monitor: Monitor | None, abstainer: Any, reading: Reading) -> Fields:
    """The one definition of a verdict: for a program, for an exported graph, and on the host."""
    estimate = task.estimate(reading)
    fields = _decided(task.fields(estimate), reading.real, reading.scores, monitor, abstainer)
    return blanked(fields, finite_rows(estimate, reading.known))


def _decided(
    fields: Fields, real: Array, scores: list[Array], monitor: Monitor | None, abstainer: Any
) -> Fields:
    uncertainty = _of_whole_inputs(fields["uncertainty"], real)
    xp = namespace(uncertainty)
    score = xp.zeros_like(uncertainty) if monitor is None else scores[0]
    is_ood = score > 0 if monitor is None else monitor.alarms(score)
    reason = xp.zeros_like(score, "int32")
    if abstainer is not None:
        reason = only(abstainer.formula(uncertainty), reason, REASONS.index("unsure"))
    reason = only(xp.logical_not(is_ood), reason, REASONS.index("unfamiliar"))
    whole = {"ood_score": score, "is_ood": is_ood, "accepted": xp.equal(reason, 0)}
    return blanked(fields, real) | whole | {"reason": reason}


def _of_whole_inputs(uncertainty: Array, real: Array) -> Array:
    """The mean over each input's real positions."""
    xp, axes = namespace(uncertainty), other_axes(uncertainty)
    if real is None:
        return xp.mean(uncertainty, axis=axes) if axes else uncertainty
    count = xp.sum(cast_like(real, uncertainty), axis=axes)
    return xp.sum(only(real, uncertainty, 0), axis=axes) / count
