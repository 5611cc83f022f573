"""Make the monitor that a guard's `monitor` setting asks for."""

import copy

import keras

from uncertainty_suite import monitors
from uncertainty_suite.engine import Network
from uncertainty_suite.engine.fingerprint import fingerprint
from uncertainty_suite.guard.state import GuardState
from uncertainty_suite.guard.wrapped import innermost, watched_model_of
from uncertainty_suite.models import LazyEnsemble
from uncertainty_suite.models.stochastic import as_predictor
from uncertainty_suite.monitors import Monitor, QuantifierMonitor
from uncertainty_suite.quantifiers import Head


def new_monitor(guard: GuardState) -> Monitor | None:
    """A monitor that the guard may fit and change, or None if it is to have none.

    For a model that has no Keras layers to read, `"auto"` depends on what the outputs mean. It is
    None until `calibrate` has found that out.
    """
    if (chosen := guard.monitor) is None:
        return None
    watched = watched_model_of(guard.model)
    if isinstance(chosen, Monitor):
        if not _watches_same_model(chosen, guard, watched):
            raise ValueError(
                "The monitor watches another model than the guard's. Make it for this one."
            )
        monitor = copy.copy(chosen)
    elif chosen == "auto" and watched is None:
        return None if guard.head_ is None else _monitor_of_outputs(guard)
    else:
        monitor = monitors.get(chosen, guard.model if watched is None else watched)
        if _guards_ensemble(guard) and isinstance(monitor, QuantifierMonitor):
            monitor = monitors.get(chosen, guard.model)  # it reads all members, not just the first
    from_logits = {Head.VALUES.value: False, Head.LOGITS.value: True}
    monitor.assume(from_logits.get(guard.head_, guard.from_logits), guard.handles_nan)
    return monitor


def _guards_ensemble(guard: GuardState) -> bool:
    return isinstance(innermost(guard.model), LazyEnsemble)


def _watches_same_model(monitor: Monitor, guard: GuardState, watched: keras.Model | None) -> bool:
    """An ensemble's member is a new object each time that it is loaded, so its weights decide."""
    theirs = innermost(monitor.model)
    if watched is None or not isinstance(theirs, keras.Model):
        return monitor.model is guard.model
    if Network.of(watched) is Network.of(theirs):
        return True
    return _guards_ensemble(guard) and fingerprint(watched) == fingerprint(theirs)


def _monitor_of_outputs(guard: GuardState) -> Monitor:
    head, is_sampled = Head(guard.head_), as_predictor(guard.model).gives_samples
    of_classes = "pred_entropy" if is_sampled else "softmax_entropy"
    monitor = QuantifierMonitor(
        guard.model,
        "model_variance" if head.is_regression else of_classes,
        from_logits=head.are_logits or None,
        handles_nan=guard.handles_nan,
    )
    monitor.multi_label_ = guard.multi_label_ or None
    return monitor
