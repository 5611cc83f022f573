"""All code that looks inside a Keras model and runs it, without ever changing it.

Start with `network.py`, which the other packages call. These words recur:

- A *view* is a copy of a model's tree of layers that shares the model's weights. We change views,
  for instance to turn dropout on, so that the model itself stays as it is (`views.py`).
- A *route* says how to get from the user's inputs to what `model.predict` gives by calling a view,
  with any preprocessing and postprocessing that `predict` does (`routes.py`).
- A *program* is a function that calls views, compiled for the back end (`programs.py`).
- *Raw* inputs are those that `predict` takes. *Prepared* inputs have been selected, cast and
  preprocessed, as a program takes them.
- The *host* is Python with NumPy arrays. The *device* is where the back end keeps its tensors,
  which may be the same CPU.
- The *point* prediction is the one that is made with all noise off.
- A *tap* is a place in a model whose tensor is read during a pass (`taps.py`).
"""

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
