"""The things that can be read from a pass of a model."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from uncertainty_suite.engine.pooling import Pool
from uncertainty_suite.engine.taps import LayerName

NAMED = {
    "logits": "the true logits, from before any softmax or sigmoid",
    "probs": "class probabilities, in double precision",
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

    `at_most` thins them out evenly, and keeps the first and the last.
    """

    layers: Sequence[LayerName | None] | str | None
    pool: Pool = "mean"
    at_most: int | None = None

    def __post_init__(self) -> None:
        if isinstance(self.layers, Iterable) and not isinstance(self.layers, str):
            object.__setattr__(self, "layers", tuple(self.layers))  # a signal must be hashable


Signal = str | Activation | Layers
"""One of the `NAMED` signals, an `Activation` or `Layers`."""
