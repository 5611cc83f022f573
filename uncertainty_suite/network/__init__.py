"""Look inside a Keras model and run it, without ever changing it."""

from uncertainty_suite.network.backend import input_gradient
from uncertainty_suite.network.inputs import ensure_built, read, row_shapes
from uncertainty_suite.network.outputs import heads, layer_heads, with_losses
from uncertainty_suite.network.runner import Runner
from uncertainty_suite.network.views import fingerprint, override, pin_training, view, walk

__all__ = [
    "Runner",
    "ensure_built",
    "fingerprint",
    "heads",
    "input_gradient",
    "layer_heads",
    "override",
    "pin_training",
    "read",
    "row_shapes",
    "view",
    "walk",
    "with_losses",
]
