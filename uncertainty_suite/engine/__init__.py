"""All that looks inside a Keras model and runs it, without ever changing it."""

# ruff: noqa: E402
import keras  # noqa: F401

from uncertainty_suite.core.keras_version import check_imported_keras

check_imported_keras()  # first, since our modules may not even import on an old Keras

from uncertainty_suite.engine.network import Network, Wrapper
from uncertainty_suite.engine.noise import key_of
from uncertainty_suite.engine.sampler import Sampler
from uncertainty_suite.engine.selection import Selection
from uncertainty_suite.engine.views import all_layers, override, view, walk

__all__ = [
    "Network",
    "Sampler",
    "Selection",
    "Wrapper",
    "all_layers",
    "key_of",
    "override",
    "view",
    "walk",
]
