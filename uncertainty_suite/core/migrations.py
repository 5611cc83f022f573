"""Turn what a file of format version 1 holds into the state that `Fitted.from_state` reads."""

from collections.abc import Callable
from typing import Any

State = dict[str, Any]


def _monitor_from_version_1(old: dict[str, Any]) -> State:
    return old | {"fingerprint": {"version_1": old["model"]}}


def _calibrator_from_version_1(old: dict[str, Any]) -> State:
    weights, parameters = old["learned"].pop("fingerprint_"), old["parameters"]
    if "quantifier" in old:
        parameters["quantifier"] = {"name": parameters["quantifier"], "repr": old["quantifier"]}
    old["learned"]["seed_"] = parameters["seed"]
    return old | {"module": None, "fingerprint": weights and {"weights": weights}}


def _detector_from_version_1(old: dict[str, Any]) -> State:
    def names(listed: list[Any] | None) -> Any:  # JSON made lists of a MultiIndex's tuples
        return listed and [tuple(name) if isinstance(name, list) else name for name in listed]

    description, model_hash = old["extractor"] or (None, None)
    encoder = old["encoder"] and {"class": "UntrainedEncoder", "arguments": old["encoder"]}
    numbers, labels, feature_names = old["features"]
    parameters = old["settings"] | {
        "categorical": names(old["settings"]["categorical"]),
        "feature_extractor": {"description": description} | (encoder or {}),
        "reducer": old["reducer"],
    }
    learned = {
        "seed_": old["seed"],
        "columns_": names(old["layout"]["columns"]),
        "row_shape": old["layout"]["shape"],
        "features": [numbers, labels, names(feature_names)],
        "state": old["state"],
    }
    fingerprint = {"version_1": model_hash} if model_hash else None
    own = {"parameters": parameters, "learned": learned, "fingerprint": fingerprint}
    return {"class": old["class"], "module": "uncertainty_suite"} | own


FROM_VERSION_1: dict[str, Callable[[dict[str, Any]], State]] = {
    "monitor": _monitor_from_version_1,
    "calibrator": _calibrator_from_version_1,
    "drift detector": _detector_from_version_1,
}
