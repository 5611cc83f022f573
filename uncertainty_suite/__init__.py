"""Know when not to trust a Keras 3 model.

Subpackages load on first use, so work on plain arrays starts without Keras.
"""

import importlib
import sys
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from uncertainty_suite import (
        benchmark,
        calibration,
        contexts,
        data,
        deploy,
        drift,
        features,
        layers,
        metrics,
        models,
        monitors,
        plots,
        quantifiers,
        tuning,
    )
    from uncertainty_suite.quantifiers import quantify

__version__ = "0.1.0"
__all__ = [
    "benchmark",
    "calibration",
    "contexts",
    "data",
    "deploy",
    "drift",
    "features",
    "layers",
    "metrics",
    "models",
    "monitors",
    "plots",
    "quantifiers",
    "quantify",
    "tuning",
]


def __getattr__(name: str) -> Any:
    if name == "quantify":
        return __getattr__("quantifiers").quantify
    if name in __all__:
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__


if "keras" in sys.modules:  # registers our classes, so that Keras's own load_model finds them
    __getattr__("models")
