"""The things that can be read from a pass of a model."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from uncertainty_suite.engine.pooling import Pool
from uncertainty_suite.engine.taps import LayerName

NAMED = {
    "logits": "the true logits, from before any softmax or sigmoid",
    "probs": "class probabilities, in double precision",
    "log_probs": "their logarithms, which keep their digits near 0 and 1 in single precision too",
    "features": "the penultimate features, which the last weighted layer reads",
    "outputs": "the model's own outputs, pooled and side by side",
    "predicted": "the predicted class; 0 if the model is no classifier",
    "labels": "the class that the data gives",
    "classes": "the labels if there are any, else the predicted class",
    "inputs": "the inputs, in their structure",
}


class NotApplicable(ValueError):
    """The model lacks what is asked of it, such as logits or a linear head."""


@dataclass(frozen=True)
class Activation:
    """One layer's output, as one row an input. `layer=None` is the penultimate features."""

    layer: LayerName | None
    pool: Pool = "mean"


@dataclass(frozen=True)
class Layers:
    """A list of activations: of these layers, of "all" hidden ones, or (None) the penultimate.

    `at_most` thins them out evenly, and keeps the first and the last. `depth` is the stretch of
    them to take, from 0 (the first) to 1 (the last).
    """

    layers: Sequence[LayerName | None] | str | None
    pool: Pool = "mean"
    at_most: int | None = None
    depth: tuple[float, float] = (0.0, 1.0)

    def __post_init__(self) -> None:
        if isinstance(self.layers, Iterable) and not isinstance(self.layers, str):
            object.__setattr__(self, "layers", tuple(self.layers))  # a signal must be hashable


@dataclass(frozen=True)
class Reduced:
    """`function(signal)`, row by row. A fit then never holds the signal itself for all rows."""

    signal: "Signal"
    function: Callable[[Any], Any]


Signal = str | Activation | Layers | Reduced
"""One of the `NAMED` signals, an `Activation`, `Layers` or `Reduced`."""
