"""Signals: the things that can be read from a pass of a model, each with one row an input."""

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
    """The model lacks what is asked of it, such as logits, or a monitor would be blind on it."""


@dataclass(frozen=True)
class Activation:
    """The signal of one layer's output, with one row for each input.

    Args:
        layer: A name, a path such as "backbone/conv", or a position in `model.layers`. None stands
            for the features that enter the last layer.
        pool: How a map or a sequence becomes one row: "mean" or "max" over its positions, leaving
            out padding; "flat" for all its values; or a function written in `keras.ops`, from
            `(rows, positions, channels)` to `(rows, width)`.
    """

    layer: LayerName | None
    pool: Pool = "mean"


@dataclass(frozen=True)
class Layers:
    """The signal of several layers' outputs: a list with one array for each.

    Args:
        layers: A list of layers as in `Activation`, or "all" for every non-linear hidden layer.
            None stands for the features that enter the last layer.
        pool: As in `Activation`.
        at_most: Keep only so many of them, evenly spaced from the first to the last.
        depth: Keep only this stretch of them, where 0 is the first and 1 the last.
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
    """The signal `function(signal)`. With it, a fit never holds a wide signal for all rows at once.

    Args:
        signal: Any other signal.
        function: Gets that signal for some rows, and returns something smaller for each of them.
    """

    signal: "Signal"
    function: Callable[[Any], Any]


Signal = str | Activation | Layers | Reduced
"""One of the `NAMED` signals, an `Activation`, `Layers` or `Reduced`."""
