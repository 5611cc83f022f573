"""The parameters of a detector that are objects, in a form that a file can hold.

A reducer is stored as its class and parameters. Loading fits it again, on the same rows and with
the same seed, so that nothing has to be pickled.
"""

import copy
import importlib
from dataclasses import asdict
from typing import Any

import numpy as np

from uncertainty_suite.core.registry import Registry
from uncertainty_suite.drift.encoder import UntrainedEncoder
from uncertainty_suite.drift.extractors import (
    ModelFeatures,
    UncertaintyFeatures,
    as_extractor,
    reads_a_model,
    stored_description,
)
from uncertainty_suite.drift.kernels import KERNELS, Kernel
from uncertainty_suite.quantifiers import is_named

_MODEL_READERS = Registry[Any](
    "feature extractor", {kind.__name__: kind for kind in (ModelFeatures, UncertaintyFeatures)}
)


class _NotStorable(Exception):
    """A reducer holds code, or something else that a file cannot."""


def encode_parameters(parameters: dict[str, Any], extractor: Any) -> dict[str, Any]:
    """A detector's parameters for its file. `extractor` is the one that it was fitted with."""
    stored = dict(parameters, feature_extractor=_encode_extractor(extractor))
    if isinstance(kernel := parameters.get("kernel"), Kernel):
        if KERNELS.get(getattr(kernel, "name", "")) is not type(kernel):
            raise TypeError(
                f"Only {', '.join(KERNELS)} can be saved, since code never is, got "
                f"{type(kernel).__name__}. Keep the reference, and fit again."
            )
        stored["kernel"] = [kernel.name, asdict(kernel)]
    try:
        stored["reducer"] = _encode(parameters.get("reducer"))
    except _NotStorable:
        stored["reducer"] = type(parameters["reducer"]).__name__
    return {name: stored[name] for name in parameters}


def decode_parameters(
    stored: dict[str, Any], model: Any, feature_extractor: Any = None, reducer: Any = None
) -> dict[str, Any]:
    """The arguments of a detector's constructor, from its file and what the caller has passed."""
    parameters = dict(stored)
    if "feature_extractor" in stored:
        extractor = _decode_extractor(stored["feature_extractor"], model, feature_extractor)
        parameters["feature_extractor"] = extractor
    if isinstance(stored.get("kernel"), list):
        name, arguments = stored["kernel"]
        parameters["kernel"] = KERNELS.find(name)(**arguments)
    if not isinstance(stored.get("reducer"), str):
        reducer = _stored(_decode(stored.get("reducer")), reducer, "reducer")
    elif type(reducer).__name__ != stored["reducer"]:
        raise ValueError(
            f"This detector's reducer, a {stored['reducer']}, holds code or other things that are "
            f"never saved. Pass it again as load(path, reducer=...), got {reducer!r}."
        )
    return parameters | ({} if reducer is None else {"reducer": reducer})


def _encode_extractor(extractor: Any) -> dict[str, Any]:
    """An extractor's description and, unless one of them is code, the arguments that rebuild it."""
    arguments = None
    if type(extractor) is UntrainedEncoder:
        arguments = asdict(extractor)
    elif type(extractor) is ModelFeatures:
        layer, pool = extractor._signal.layer, extractor._signal.pool
        is_plain = isinstance(pool, str) and isinstance(layer, str | int | None)
        if is_plain:
            arguments = {"layer": layer, "pool": pool, "handles_nan": extractor.handles_nan}
    elif type(extractor) is UncertaintyFeatures:
        formulas, options = extractor._quantifiers, extractor._options
        is_plain = all(isinstance(value, int | float | str | None) for value in options.values())
        if is_plain and all(map(is_named, formulas)):
            names = [each.name for each in formulas]
            arguments = options | {"quantifier": names, "seed": extractor._seed}
    recipe = (
        {} if arguments is None else {"class": type(extractor).__name__, "arguments": arguments}
    )
    seed = {"seed": extractor._seed} if isinstance(extractor, UncertaintyFeatures) else {}
    return {"description": stored_description(extractor)} | recipe | seed


def _decode_extractor(stored: dict[str, Any], model: Any, extractor: Any) -> Any:
    """The extractor that the caller gave, or one rebuilt for `model`, checked against the file."""
    kind = stored.get("class")
    if extractor is None and model is not None:
        reader = None if reads_a_model(model) else _MODEL_READERS.get(kind or "")
        extractor = model if reader is None else reader(model, **stored["arguments"])
    if kind == "UntrainedEncoder":
        extractor = _stored(UntrainedEncoder(**stored["arguments"]), extractor, "feature_extractor")
    then, now = (
        each or "no feature extractor"
        for each in (stored["description"], stored_description(as_extractor(extractor)))
    )
    if then != now:
        raise ValueError(
            f"This detector was fitted with {then}, got {now}. "
            "Pass the same one as load(path, feature_extractor=...)."
        )
    if "seed" in stored:  # other masks would move every row's features, which looks like drift
        extractor = copy.copy(extractor)
        extractor._seed = stored["seed"]
    return extractor


def _stored(stored: Any, given: Any, name: str) -> Any:
    """Return the value from the file, and refuse a different one that the caller has `given`."""
    if given is not None and repr(given) != repr(stored):
        raise ValueError(
            f"This detector was fitted with {name}={stored!r}, got {given}. Leave {name} out, or "
            "fit a new detector."
        )
    return stored


def _encode(value: Any) -> Any:
    """A reducer, or one of its parameters, as plain values. `_decode` reverses it."""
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
    """Find a class in scikit-learn's public modules, or return None if a file may not name it.

    A frozen estimator cannot be fitted again, and one with a `memory` would read pickles from disk.
    """
    from sklearn.base import BaseEstimator

    top, _, module = package.partition(".")
    is_public = module.isidentifier() and not module.startswith("_")
    if top != "sklearn" or not is_public or module == "frozen" or parameters.get("memory"):
        return None
    found = getattr(importlib.import_module(package), name, None)
    return found if isinstance(found, type) and issubclass(found, BaseEstimator) else None
