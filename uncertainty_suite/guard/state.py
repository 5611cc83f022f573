"""A guard's settings and what it has learned: how they are checked, saved and pickled."""

import warnings
from contextlib import suppress
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Self

import cloudpickle
import keras

from uncertainty_suite import quantifiers
from uncertainty_suite.calibration import Calibrator
from uncertainty_suite.core.checks import check_fraction, check_number, check_optional_flag
from uncertainty_suite.core.fitted import Fitted, from_state_of_kind
from uncertainty_suite.guard.wrapped import innermost, watched_model_of
from uncertainty_suite.metrics.layout import check_ignored
from uncertainty_suite.models.predictor import Predictor
from uncertainty_suite.models.request import Request
from uncertainty_suite.monitors import Monitor
from uncertainty_suite.quantifiers import Head, Quantifier
from uncertainty_suite.quantifiers.base import QuantifierLike

_CACHES = ("_runner", "_pickled")  # a copy or a new fit starts without them


@dataclass(eq=False, repr=False)
class GuardState(Calibrator):
    """All that a guard holds. `Guard` describes it, and adds the methods that users call."""

    kind = "guard"
    fit_call = "calibrate(x_val, y_val)"

    model: Any = field()  # with no default: unlike other calibrators, a guard needs one
    alpha: float = 0.1
    false_alarm_rate: float = 0.05
    max_error: float | None = None
    tolerance: float | None = None
    monitor: str | type[Monitor] | Monitor | None = "auto"
    quantifier: QuantifierLike | None = None
    _: KW_ONLY
    confidence: float = 0.95
    by_class: bool | None = True
    ignore_class: int | None = None
    multi_label: bool | None = None
    seed: int | None = 0

    # An annotation would make these arguments of the constructor, so their types are comments.
    monitor_ = scaler_ = conformal_ = abstainer_ = error_size_ = None  # type: Any
    rows_ = class_rows_ = None  # type: Any
    head_ = None  # type: Any  # the value of the `Head` that says what the outputs mean
    no_rows_ = None  # type: Any  # the fields of the verdict on no inputs
    multi_label_ = False
    is_sampled_ = True  # until it is known, since a file's model is checked before the file is read
    is_monitor_trained_ = False  # by `fit`, and so not on the rows of `calibrate`
    has_monitor_seen_calibration_ = False  # it was fitted on some of those rows
    _runner = _pickled = None  # type: Any

    def __post_init__(self) -> None:
        if not isinstance(self.model, keras.Model | Predictor):
            raise TypeError(
                f"Expected a Keras model or one of ours, got {type(self.model).__name__}. "
                "Open a saved model with us.load(path), and a guard with us.load(path, model)."
            )
        super().__post_init__()
        self._check_settings()

    @property
    def is_fitted(self) -> bool:
        """Whether `calibrate` has been called."""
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
        return self.is_sampled_

    def __copy__(self) -> Self:
        return _with_attributes(type(self), self._attributes())

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle to the same bytes for as long as nothing changes, which Dask demands.

        A pickled Keras model holds the time of day, so the bytes are made once and kept.
        """
        attributes = self._attributes()
        key = [*map(id, attributes.values())], self.model_fingerprint(quick=True)
        if self._pickled is None or self._pickled[0] != key:
            custom = getattr(innermost(self.model), "custom_objects", {})  # an ensemble's
            content = cloudpickle.dumps((custom, cloudpickle.dumps((type(self), attributes))))
            self._pickled = key, content, attributes  # held, so that no other object gets their ids
        return _unpickled, (self._pickled[1],)

    def _attributes(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in _CACHES}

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
        request_of(self, samples=False)  # which checks the settings that it takes
        quantifier_of(self)

    def _forget(self) -> None:
        """Drop all that was learned, but for what `fitting` has just noted."""
        for name in {*self.get_learned(), *_CACHES} - {"seed_", "columns_"}:
            vars(self).pop(name, None)

    def _parameters_to_save(self) -> dict[str, Any]:
        parameters = super()._parameters_to_save()
        if not isinstance(self.monitor, str | None):
            parameters["monitor"] = None  # `_restore` makes it again from the fitted one
        return parameters

    @classmethod
    def _from_parameters(cls, parameters: dict[str, Any], model: Any, **given: Any) -> Self:
        if model is None:
            raise TypeError("A guard's file holds no model. Pass its model: us.load(path, model).")
        return super()._from_parameters(parameters, model, **given)

    def _learned_to_save(self) -> dict[str, Any]:
        """Each fitted part is stored with the model that it `reads`, if it reads one.

        That is the guard's own "model", or the Keras "network" inside it.
        """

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
        if self.monitor is None and self.monitor_ is not None:
            self.monitor = self.monitor_
            # A new `calibrate` must not set a threshold on rows that the monitor was fitted on.
            if self.has_monitor_seen_calibration_:
                with suppress(TypeError):  # a user's class that cannot be cloned must still load
                    self.monitor = self.monitor_.__sklearn_clone__()


def quantifier_of(guard: GuardState) -> Quantifier | None:
    """The guard's `quantifier` as an object. An unknown name is refused."""
    return None if guard.quantifier is None else quantifiers.get(guard.quantifier)


def request_of(guard: GuardState, samples: bool) -> Request:
    """What the guard asks of its model: samples, or else one output for each input."""
    shared = ("num_samples", "batch_size", "handles_nan", "conventions")
    settings = {name: getattr(guard, name) for name in shared}
    return Request(not samples, samples, seed=guard.seed_, shared_masks=True, **settings)


def _with_attributes(kind: Any, attributes: dict[str, Any]) -> Any:
    guard = object.__new__(kind)
    vars(guard).update(attributes)
    return guard


def _unpickled(content: bytes) -> GuardState:
    custom, content = cloudpickle.loads(content)
    with keras.saving.custom_object_scope(custom), warnings.catch_warnings():
        # A watched member of an ensemble was loaded without its optimizer, which it does not need.
        warnings.filterwarnings("ignore", "Skipping variable loading for optim")
        return _with_attributes(*cloudpickle.loads(content))
