"""Know when not to trust a Keras 3 model.

Subpackages load on first use, so work on plain arrays starts without Keras.
"""

import importlib
import sys
from typing import TYPE_CHECKING

from uncertainty_suite.core import forks  # noqa: F401  it must be there to see a fork
from uncertainty_suite.core.keras_version import check_imported_keras
from uncertainty_suite.core.registry import lazy_attributes
from uncertainty_suite.core.version import __version__ as __version__

if TYPE_CHECKING:
    from uncertainty_suite import (
        benchmark,
        calibration,
        callbacks,
        contexts,
        data,
        deploy,
        drift,
        features,
        guard,
        layers,
        losses,
        metrics,
        models,
        monitors,
        plots,
        quantifiers,
        tuning,
    )
    from uncertainty_suite.guard import Guard
    from uncertainty_suite.labelling import select
    from uncertainty_suite.loading import load
    from uncertainty_suite.quantifiers import quantify

__all__ = [
    "Guard",
    "benchmark",
    "calibration",
    "callbacks",
    "contexts",
    "data",
    "deploy",
    "drift",
    "features",
    "guard",
    "layers",
    "load",
    "losses",
    "metrics",
    "models",
    "monitors",
    "plots",
    "quantifiers",
    "quantify",
    "select",
    "tuning",
]
if not TYPE_CHECKING:  # a type checker that saw it would accept any misspelt name
    __getattr__ = lazy_attributes(
        __name__,
        __all__,
        homes={
            "Guard": "guard",
            "load": "loading",
            "quantify": "quantifiers",
            "select": "labelling",
        },
    )


def __dir__() -> list[str]:
    return __all__


check_imported_keras()
if "keras" in sys.modules:  # registers our classes, so that Keras's own load_model finds them
    importlib.import_module("uncertainty_suite.models")
