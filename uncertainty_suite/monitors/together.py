"""Many monitors from one pass of the network."""

from collections.abc import Sequence
from typing import Any

from uncertainty_suite.features import Activations
from uncertainty_suite.monitors.base import Monitor, shared_model


def prefetch(monitors: Sequence[Monitor], activations: Activations, training: bool = False) -> None:
    """Cache, in one pass, all that the monitors read to score or, with `training`, to fit."""
    if training:
        activations.load(*(s for m in monitors if m.needs_fit for s in m.learns_from))
    else:
        activations.load(*(s for m in monitors for s in m.reads))


def fit_all(
    monitors: Sequence[Monitor],
    x: Any,
    y: Any = None,
    *,
    batch_size: int | None = None,
    steps: int | None = None,
) -> list[Monitor]:
    """Fit each monitor on the same rows, and return them."""
    train = Activations.of(shared_model(monitors), x, y, batch_size=batch_size, steps=steps)
    prefetch(monitors, train, training=True)
    return [monitor.fit(train) for monitor in monitors]
