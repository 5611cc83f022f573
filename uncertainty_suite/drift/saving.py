"""Detectors on disk: their settings, their seed and the reference's features.

A reducer is stored as its class and parameters. Loading fits it again, on the same rows and with
the same seed, so that nothing has to be pickled.
"""

import importlib
from dataclasses import asdict, fields
from typing import Any

import numpy as np

from uncertainty_suite.core.files import PathLike
from uncertainty_suite.core.names import lookup
from uncertainty_suite.core.storage import load_state, save_state
from uncertainty_suite.drift.base import Detector
from uncertainty_suite.drift.encoder import UntrainedEncoder
from uncertainty_suite.drift.extractors import as_extractor, describe
from uncertainty_suite.drift.featurewise import KSDriftDetector
from uncertainty_suite.drift.intake import Intake
from uncertainty_suite.drift.kernels import KERNELS, get_kernel
from uncertainty_suite.drift.mmd import KernelMMDDriftDetector
from uncertainty_suite.drift.online import OnlineMMDDriftDetector
from uncertainty_suite.drift.samples import Sample

_KIND, _VERSION = "drift detector", 1
_DETECTORS: dict[str, Any] = {
    kind.__name__: kind
    for kind in (KernelMMDDriftDetector, KSDriftDetector, OnlineMMDDriftDetector)
}


class _NotStorable(Exception):
    pass


def save(detector: Any, path: PathLike) -> None:
    """Write a fitted detector."""
    settings = {field.name: getattr(detector, field.name) for field in fields(detector)}
    extractor, reducer = settings.pop("feature_extractor"), settings.pop("reducer")
    if "kernel" in settings:
        kernel = get_kernel(settings["kernel"])
        _require_ours(kernel, KERNELS)
        settings["kernel"] = [kernel.name, asdict(kernel)]
    _require_ours(detector, _DETECTORS)
    try:
        stored_reducer = _encode(reducer)
    except _NotStorable:
        stored_reducer = type(reducer).__name__
    features, intake = detector._features, detector._intake
    state = {
        "class": type(detector).__name__,
        "settings": settings,
        "encoder": asdict(extractor) if type(extractor) is UntrainedEncoder else None,
        "extractor": describe(intake.extractor),
        "reducer": stored_reducer,
        "features": [features.numbers, features.labels, features.names],
        "layout": {"shape": intake.shape, "columns": intake.columns},
        "seed": detector._seed,
        "state": detector._state(),
    }
    save_state(path, _KIND, _VERSION, state)


def load(path: PathLike, feature_extractor: Any = None, reducer: Any = None) -> Any:
    """Open a saved detector, which gives the results that it gave before.

    Args:
        feature_extractor: The one that it was fitted with, unless that was an `UntrainedEncoder`.
            A model with other weights is refused.
        reducer: The one that it was made with, if that holds code: a class from outside
            scikit-learn, a function, a `FrozenEstimator`, or a call of `set_output`.
    """
    state = load_state(path, _KIND, _VERSION)
    if state["encoder"] is not None:
        encoder = UntrainedEncoder(**state["encoder"])
        feature_extractor = _stored(encoder, feature_extractor, "feature_extractor")
    _check_extractor(state["extractor"], describe(as_extractor(feature_extractor)))
    if not isinstance(state["reducer"], str):
        reducer = _stored(_decode(state["reducer"]), reducer, "reducer")
    elif type(reducer).__name__ != state["reducer"]:
        raise ValueError(
            f"This detector's reducer, a {state['reducer']}, holds code or other things that are "
            f"never saved. Pass it again as load(path, reducer=...), got {reducer!r}."
        )
    settings = state["settings"] | {"categorical": _names(state["settings"]["categorical"])}
    if "kernel" in settings:
        name, parameters = settings["kernel"]
        settings["kernel"] = lookup(name, KERNELS, "kernel")(**parameters)
    kind = lookup(state["class"], _DETECTORS, "detector")
    detector: Detector = kind(feature_extractor=feature_extractor, reducer=reducer, **settings)
    (numbers, labels, names), rows = state["features"], state["layout"]
    intake = Intake(detector._extractor, rows["shape"], _names(rows["columns"])).stamped()
    detector._learn(Sample(numbers, labels, _names(names)), intake, state["seed"], state["state"])
    return detector


def _stored(stored: Any, given: Any, name: str) -> Any:
    """What the file holds, unless the caller expects something else."""
    if given is not None and repr(given) != repr(stored):
        raise ValueError(
            f"This detector was fitted with {name}={stored!r}, got {given}. Leave {name} out, or "
            "fit a new detector."
        )
    return stored


def _names(names: list[Any] | None) -> Any:
    """Column names from JSON, which has turned the tuples of a MultiIndex into lists."""
    return names and [tuple(name) if isinstance(name, list) else name for name in names]


def _require_ours(instance: object, kinds: dict[str, Any]) -> None:
    if type(instance) not in kinds.values():
        raise TypeError(
            f"Only {', '.join(kinds)} can be saved, since code never is, got "
            f"{type(instance).__name__}. Keep the reference, and fit again."
        )


def _check_extractor(saved: list[str] | None, given: list[str] | None) -> None:
    kinds = [each[0] if each else "no feature extractor" for each in (saved, given)]
    if kinds[0] != kinds[1]:
        raise ValueError(
            f"This detector was fitted with {kinds[0]}, got {kinds[1]}. "
            "Pass the same one as load(path, feature_extractor=...)."
        )
    if saved != given:
        raise ValueError(
            "This detector was fitted with a model that had other weights. "
            "Pass that model, or fit a new detector with this one."
        )


def _encode(value: Any) -> Any:
    if value is None or isinstance(value, bool | int | float | str | np.generic | np.ndarray):
        return value
    if isinstance(value, list | tuple):
        return {"list" if isinstance(value, list) else "tuple": [_encode(each) for each in value]}
    if isinstance(value, dict) and all(isinstance(key, str) for key in value):
        return {"dict": {key: _encode(each) for key, each in value.items()}}
    if isinstance(value, type) and issubclass(value, np.number):
        return {"dtype": np.dtype(value).name}
    if not hasattr(value, "get_params") or isinstance(value, type):
        raise _NotStorable
    if getattr(value, "_sklearn_output_config", None):  # set_output, which no parameter shows
        raise _NotStorable
    package = ".".join(type(value).__module__.split(".")[:2])
    parameters = value.get_params(deep=False)
    if _estimator_class(package, type(value).__name__, parameters) is not type(value):
        raise _NotStorable
    return {"estimator": [package, type(value).__name__, _encode(parameters)]}


def _decode(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    ((kind, content),) = value.items()
    if kind == "dict":
        return {key: _decode(each) for key, each in content.items()}
    if kind == "dtype":
        return np.dtype(content).type
    if kind != "estimator":
        return (list if kind == "list" else tuple)(map(_decode, content))
    package, name, parameters = content[0], content[1], _decode(content[2])
    estimator = _estimator_class(package, name, parameters)
    if estimator is None:
        raise ValueError(f"The saved reducer {package}.{name} is none that scikit-learn offers.")
    return estimator(**parameters)


def _estimator_class(package: str, name: str, parameters: dict[str, Any]) -> Any:
    """The class, if it is scikit-learn's, can be fitted again, and keeps no cache of pickles."""
    from sklearn.base import BaseEstimator

    top, _, module = package.partition(".")
    is_public = module.isidentifier() and not module.startswith("_")
    if top != "sklearn" or not is_public or module == "frozen" or parameters.get("memory"):
        return None
    found = getattr(importlib.import_module(package), name, None)
    return found if isinstance(found, type) and issubclass(found, BaseEstimator) else None
