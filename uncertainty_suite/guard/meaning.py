"""Find out whether a model gives classes or values, and whether to sample it."""

from dataclasses import replace
from typing import Any

import keras
import numpy as np

from uncertainty_suite.calibration.running import one_output
from uncertainty_suite.core import trees
from uncertainty_suite.core.trees import Tree
from uncertainty_suite.engine import Network
from uncertainty_suite.engine.heads import loss_name
from uncertainty_suite.guard.state import GuardState, quantifier_of, request_of
from uncertainty_suite.guard.wrapped import watched_model_of
from uncertainty_suite.metrics.layout import layout_of
from uncertainty_suite.models.predictor import decide_heads
from uncertainty_suite.models.request import Request
from uncertainty_suite.models.stochastic import as_predictor
from uncertainty_suite.quantifiers import Head, Scorer
from uncertainty_suite.quantifiers.base import NoNoiseError


def find_head(guard: GuardState, rows: Tree, y: np.ndarray) -> tuple[Head, bool]:
    """What the outputs mean, from a few inputs and all labels; and whether they are multi-label.

    The model's last layer and loss count first. Where they leave it open, the model is a regressor
    if the guard's settings are for regression, or if the labels are not whole numbers.
    """
    declared, outputs = _head_and_outputs(guard.model, rows, request_of(guard, samples=False))
    y = y if guard.ignore_class is None else np.where(y == guard.ignore_class, 0, y)
    quantifier = quantifier_of(guard)
    asks_values = quantifier is not None and quantifier.reads != "probabilities"
    is_set_for_values = asks_values or guard.tolerance is not None
    if is_set_for_values and (sign := _sign_of_classes(guard.model, declared, y)):
        raise _not_a_regressor(sign)
    may_be_values = declared in (Head.LINEAR, Head.UNKNOWN, Head.SIGMOID)
    if may_be_values and not (guard.from_logits or guard.multi_label):
        is_fractional = y.dtype.kind == "f" and bool((y != y.round()).any())
        if is_set_for_values or (declared is Head.LINEAR and guard.from_logits is False):
            return Head.VALUES, False
        if is_fractional and (declared is not Head.LINEAR or outputs.shape[-1] == 1):
            return Head.VALUES, False
    head = declared
    if guard.from_logits is not None or guard.multi_label is not None:
        head = decide_heads(declared, guard.from_logits, guard.multi_label)
    head = head.decide(None, guard.multi_label, y, outputs)
    if head.is_regression:
        return head, False
    if is_set_for_values:
        raise _not_a_regressor("its outputs are class probabilities or logits")
    if head is Head.UNKNOWN and layout_of(outputs, y, False, guard.multi_label).multi_label:
        head = Head.SIGMOID
    head.check(outputs)
    return head, head in (Head.SIGMOID, Head.SIGMOID_LOGITS) and outputs.shape[-1] > 1


def should_sample(guard: GuardState, head: Head, rows: Tree) -> bool:
    """Sample for a quantifier that needs it, and for a regressor of ours that has any noise."""
    model, quantifier, request = guard.model, quantifier_of(guard), request_of(guard, samples=True)
    is_asked = quantifier is not None and quantifier.takes_samples
    if not is_asked and not (head.is_regression and as_predictor(model).gives_samples):
        return False
    predictor = as_predictor(model, sampled=isinstance(model, keras.Model))
    try:
        outputs = predictor.run(predictor.open_inputs(rows, request), request)
    except NoNoiseError:
        if is_asked:
            raise
        return False
    if is_asked:
        scorer = Scorer(quantifier)  # type: ignore[arg-type]
        scorer.refuse_fixed(head, set(outputs.fixed))
        scorer.check_sample_count(request.num_samples, head)
    return not outputs.fixed


def _sign_of_classes(model: Any, declared: Head, y: np.ndarray) -> str | None:
    """The evidence, in words, that a model is a classifier though its last layer would fit both."""
    if declared is Head.SIGMOID and np.isin(y, (0, 1)).all():
        return "it ends in a sigmoid and all targets are 0 or 1"
    losses = map(loss_name, keras.tree.flatten(getattr(watched_model_of(model), "loss", None)))
    if any("crossentropy" in name or name == "bce" for name in losses):
        return "its loss is a cross-entropy, and not one for values such as 'mse'"
    return None


def _not_a_regressor(sign: str) -> ValueError:
    return ValueError(
        "tolerance is for regression, as is a quantifier of values, but this model gives classes: "
        f"{sign}. Leave those arguments out. To bound the share of wrong classes, pass max_error."
    )


def _head_and_outputs(model: Any, rows: Tree, request: Request) -> tuple[Head, np.ndarray]:
    """What the model's last layer and loss say of its output, and that output for these rows."""
    predictor = as_predictor(model)
    found = predictor.run(predictor.open_inputs(rows, request), replace(request, batch_size=None))
    outputs = Network.of(model).example_outputs if isinstance(model, keras.Model) else None
    if outputs is None:
        chunk = next(found.chunks(lambda rows: None))
        outputs = (
            trees.take_rows(chunk.samples, np.s_[:, 0]) if chunk.point is None else chunk.point
        )
    outputs = np.asarray(one_output(outputs), np.float32)
    return one_output(found.heads), outputs[:, None] if outputs.ndim == 1 else outputs
