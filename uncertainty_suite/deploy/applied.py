"""A guard, a monitor or a calibrator as one layer."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from uncertainty_suite import quantifiers
from uncertainty_suite.calibration import Abstainer, ConformalClassifier, ConformalRegressor
from uncertainty_suite.calibration.running import one_output
from uncertainty_suite.calibration.scalers import Scaler
from uncertainty_suite.core.conventions import VERSION_1
from uncertainty_suite.core.trees import Tree
from uncertainty_suite.guard import Guard
from uncertainty_suite.guard.classes import Classes
from uncertainty_suite.guard.deciding import runner_of
from uncertainty_suite.guard.running import Reading, Runner
from uncertainty_suite.guard.values import spread_of
from uncertainty_suite.guard.verdict import Fields, blanked
from uncertainty_suite.layers.noise import register
from uncertainty_suite.models.request import Request
from uncertainty_suite.models.stochastic import as_predictor
from uncertainty_suite.models.traced import Trace, Traced, without_gaps
from uncertainty_suite.monitors import Monitor
from uncertainty_suite.quantifiers import Head, Scorer
from uncertainty_suite.quantifiers.arrays import namespace, only, other_axes

_KINDS = (Guard, Monitor, Scaler, ConformalClassifier, ConformalRegressor, Abstainer)


@register
class Applied(Traced):
    """Gives the results of something that was fitted, as a dict."""

    def tracer(self, subject: Any, example: Tree) -> Trace:
        if isinstance(subject, Guard):
            subject.check_ready()
            return runner_of(subject).tracer(example)
        return (_of_monitor if isinstance(subject, Monitor) else _of_calibrator)(subject, example)


def check_applicable(subject: Any) -> None:
    """Refuse what `Applied` cannot hold."""
    if not isinstance(subject, _KINDS):
        raise TypeError(
            "Expected a model, a guard, a monitor, a scaler, a conformal predictor or an "
            f"abstainer, got {type(subject).__name__}. Open a file with us.load first."
        )
    if getattr(subject, "groups_", None) is not None:
        raise ValueError(
            f"This {subject.name} needs each input's group, which a converted model does not get. "
            "Fit one for each group, and convert those."
        )


def _of_monitor(monitor: Monitor, example: Tree) -> Trace:
    watch = monitor.tracer(example, raw=True)

    def trace(inputs: Tree) -> Fields:
        inputs, known = without_gaps(inputs, monitor.handles_nan)
        scores = watch(inputs).scores
        alarms = {} if monitor.threshold is None else {"is_ood": monitor.alarms(scores)}
        return blanked({"ood_score": scores} | alarms, known)

    return trace


def _of_calibrator(fitted: Any, example: Tree) -> Trace:
    """A function of the inputs of the calibrator's model; or, if it has none, of outputs."""
    layout = getattr(fitted, "layout", None)
    head, is_sampled = Head.UNKNOWN, bool(layout and layout.sampled)
    if fitted.model is not None:
        request = Request(
            point=False,
            samples=True,
            num_samples=fitted.num_samples,
            seed=fitted.seed_,
            shared_masks=True,
            handles_nan=fitted.handles_nan,
        )
        head, is_sampled = _head_and_sampling(fitted, example, request)
    elif isinstance(fitted, ConformalRegressor):
        raise ValueError("A ConformalRegressor is converted with its model. Fit it with model=.")
    if layout is not None:
        is_logits = fitted.from_logits_ or getattr(fitted, "on_logits_", False)
        head = head.decide(is_logits or None, layout.multi_label or None)
    formula = _formula(fitted, head)

    def finish(reading: Reading) -> Fields:
        fields = formula(reading)
        if reading.real is not None:  # a regressor's input is accepted as a whole
            maps = {name: x for name, x in fields.items() if len(x.shape) > 1}
            fields |= blanked(maps, reading.real)
        return blanked(fields, reading.known)

    if fitted.model is not None:
        request = replace(request, point=not is_sampled, samples=is_sampled)
        return Runner(fitted.model, request, [], finish).tracer(example)

    def trace(outputs: Tree) -> Fields:
        outputs, known = without_gaps(outputs)
        samples, point = (outputs, None) if is_sampled else (None, outputs)
        return finish(Reading.of(samples, point, None, [], known))

    return trace


def _head_and_sampling(fitted: Any, example: Tree, request: Request) -> tuple[Head, bool]:
    """What the outputs of the calibrator's model mean, and whether it is to be sampled."""
    predictor = as_predictor(fitted.model)
    if fitted.samples_model and fitted.conventions == VERSION_1:
        raise ValueError(
            "This calibrator was saved by version 0.1.0, whose dropout masks a converted model "
            "cannot repeat. Fit it again."
        )
    plain = replace(request, point=True, samples=False)
    head = one_output(predictor.run(predictor.open_inputs(example, plain), plain).heads)
    is_point = isinstance(fitted, ConformalRegressor) and fitted.head_ is not None
    return head, fitted.samples_model and not (is_point and not Head(fitted.head_).has_spread)


def _formula(fitted: Any, head: Head) -> Callable[[Reading], Fields]:
    """The calibrator's `predict`, as a function of tensors that gives named results."""

    def probabilities(reading: Reading) -> Any:
        return Classes(head, None, fitted.layout.multi_label).estimate(reading).probabilities

    def quantified(reading: Reading) -> tuple[Any, Any]:
        samples = reading.point[:, None] if reading.samples is None else reading.samples
        return Scorer(quantifier, as_confidence=False).calculate(head, samples, reading.point)[0]

    def scaled(reading: Reading) -> Fields:
        is_raw = reading.samples is None and (fitted.on_logits_ or not head.are_logits)
        outputs = reading.point if is_raw else probabilities(reading)
        return {"probabilities": fitted.formula(outputs)}

    def intervals(reading: Reading) -> Fields:
        if fitted.head_ is None:
            return fitted.formula(spread_of(quantifier, quantified(reading)))._asdict()
        return fitted.formula(fitted.estimate(Head(fitted.head_), *reading[:2]))._asdict()

    def abstention(reading: Reading) -> Fields:
        predictions, scores = quantified(reading)
        if quantifier.reads != "probabilities":
            predictions, scores = spread_of(quantifier, (predictions, scores))
            scores = only(reading.real, scores, -math.inf)
            scores = (
                namespace(scores).max(scores, axis=other_axes(scores))
                if other_axes(scores)
                else scores
            )
        return {"prediction": predictions, "accepted": fitted.formula(scores)}

    quantifier = quantifiers.get(getattr(fitted, "quantifier", None) or "max_softmax")
    if isinstance(fitted, ConformalClassifier):
        return lambda reading: {"sets": fitted.formula(probabilities(reading))}
    if isinstance(fitted, Scaler):
        return scaled
    return intervals if isinstance(fitted, ConformalRegressor) else abstention
