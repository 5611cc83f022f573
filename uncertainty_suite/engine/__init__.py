"""Look inside a Keras model and run it, without ever changing it."""

# ruff: noqa: E402
import keras  # noqa: F401

from uncertainty_suite.core.keras_version import check_imported_keras

check_imported_keras()  # first, since our modules may not even import on an old Keras

from uncertainty_suite.engine.backend import input_gradient
from uncertainty_suite.engine.inputs import ensure_built, read, row_shapes
from uncertainty_suite.engine.noise import key_of
from uncertainty_suite.engine.outputs import heads, layer_heads, with_losses
from uncertainty_suite.engine.runner import Runner
from uncertainty_suite.engine.sampler import Sampler
from uncertainty_suite.engine.selection import Selection, positions, sampled_layers
from uncertainty_suite.engine.views import (
    all_layers,
    override,
    pin_training,
    view,
    view_marks,
    walk,
)

__all__ = [
    "Runner",
    "Sampler",
    "Selection",
    "all_layers",
    "ensure_built",
    "heads",
    "input_gradient",
    "key_of",
    "layer_heads",
    "override",
    "pin_training",
    "positions",
    "read",
    "row_shapes",
    "sampled_layers",
    "view",
    "view_marks",
    "walk",
    "with_losses",
]
