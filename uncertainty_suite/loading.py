"""Open any file or folder that the library wrote."""

import importlib
from pathlib import Path
from typing import Any

from uncertainty_suite.core.files import PathLike, stored_kind

_BASES = {
    "monitor": ("monitors", "Monitor"),
    "calibrator": ("calibration", "Calibrator"),
    "drift detector": ("drift.base", "Detector"),
    "guard": ("guard", "Guard"),
    "predictor": ("models.derived", "Derived"),
    "performance estimator": ("drift", "PerformanceEstimator"),
}


def load(path: PathLike, model: Any = None, **options: Any) -> Any:
    """Open a guard, a monitor, a calibrator, a drift detector, a model or an ensemble's folder.

    Args:
        path: What its `save` wrote.
        model: The model that it was fitted on, or a detector's feature extractor. Another model is
            refused.
        options: Those of `calibration.load`, `drift.load` or `models.load_model`.
    """
    if not Path(path).exists():
        raise FileNotFoundError(f"Expected a saved file or folder at {path}, but nothing is there.")
    kind = stored_kind(path)
    if kind is None:
        if model is not None:
            raise TypeError(
                f"model= is for a saved guard, monitor, calibrator or detector, not for {path}. "
                "Leave it out to open a model or an ensemble."
            )
        from uncertainty_suite import deploy  # noqa: F401  a converted model's file names its layers
        from uncertainty_suite.models import load_model

        return load_model(path, **options)
    if kind not in _BASES:
        raise ValueError(
            f"Expected one of {', '.join(_BASES)} in {path}, but found: {kind}. Open it with the "
            "load method of its class, or upgrade uncertainty-suite."
        )
    package, base = _BASES[kind]  # only this one is imported, since most need no Keras
    module = importlib.import_module(f"uncertainty_suite.{package}")
    return getattr(module, base).load(path, model, **options)
