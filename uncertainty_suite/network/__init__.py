"""Look inside a Keras model and run it, without ever changing it."""

from uncertainty_suite.network.backend import input_gradient
from uncertainty_suite.network.inputs import ensure_built, read, row_shapes
from uncertainty_suite.network.outputs import heads, layer_heads, with_losses
from uncertainty_suite.network.runner import Runner
from uncertainty_suite.network.views import (
    all_layers,
    override,
    pin_training,
    view,
    view_marks,
    walk,
)

__all__ = [
    "Runner",
    "all_layers",
    "ensure_built",
    "heads",
    "input_gradient",
    "layer_heads",
    "override",
    "pin_training",
    "read",
    "row_shapes",
    "view",
    "view_marks",
    "walk",
    "with_losses",
]
