"""The base of monitors that model each class at some layers."""

from collections.abc import Sequence
from typing import Any

from uncertainty_suite.features import Layers, Signal
from uncertainty_suite.monitors.base import Monitor
from uncertainty_suite.monitors.parameters import layers_parameter


class Layerwise(Monitor):
    """Learns from `layer_indices` and the classes, and scores those layers and the prediction."""

    layer_indices: Any = layers_parameter()

    @property
    def learns_from(self) -> Sequence[Signal]:
        return Layers(self.layer_indices), "classes"

    @property
    def reads(self) -> Sequence[Signal]:
        return Layers(self.layer_indices), "predicted"
