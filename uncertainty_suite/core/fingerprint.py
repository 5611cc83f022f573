"""Tell one model from another. `engine/fingerprint.py` takes the fingerprint of a Keras model."""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from uncertainty_suite.core import trees

Settings = dict[str, dict[str, str]]
"""For each layer, such as "Sequential 1/Dense 2", the text of each of its settings."""


@dataclass(frozen=True)
class Fingerprint:
    """What decides a model's outputs, alike on every back end and after saving and loading.

    Two are compared only in what both know, since a version of Keras may add or drop a setting.

    Attributes:
        weights: A hash of all weights; in a quick fingerprint, some values of each.
        settings: Whatever else changes an output.
        noise: The rates of noise, and which layers are sampled.
        version_1: The one hash, of weights, activations and rescaling, that monitors and detectors
            stored in format version 1.
    """

    weights: str | bytes | None = field(default=None, repr=False)
    settings: Settings = field(default_factory=dict, repr=False)
    noise: Settings = field(default_factory=dict, repr=False)
    version_1: str | None = None

    def change_to(self, now: "Fingerprint", sampled: bool = False) -> str | None:
        """What has changed since this fingerprint, in words that follow "The model's"; or None.

        Args:
            now: The model's present fingerprint.
            sampled: Whether the model is sampled, so that a change of its noise matters too.
        """
        if _differ(self.weights, now.weights):
            return "weights have changed"
        if self.weights is None and _differ(self.version_1, now.version_1):
            return "weights have changed, or its activations or rescaling,"
        change = _first_change(self.settings, now.settings)
        if sampled and not change:
            change = _first_change(self.noise, now.noise)
        return change and f"settings have changed ({change})"


def digest(value: Any) -> str:
    """A hash of the elements and the shape of a Keras variable, a tensor or an array."""
    array = np.ascontiguousarray(trees.to_numpy(_tensor(value)))
    return hashlib.sha256(_content(array)).hexdigest()[:32] + str(array.shape)


def join(digests: Iterable[str]) -> str:
    """One hash of several. Their order does not count: freezing a layer reorders the weights."""
    return hashlib.sha256(" ".join(sorted(digests)).encode()).hexdigest()


def of_weights(weights: Iterable[Any]) -> str:
    """One hash of all values of these weights."""
    return join(map(digest, weights))


def _tensor(weight: Any) -> Any:
    """Keras's `value` may be a TensorFlow variable, whose `value()` is the fast way to read it."""
    held = getattr(weight, "value", weight)
    held = getattr(held, "value", held)
    return held() if callable(held) else held


def _content(array: np.ndarray) -> bytes | memoryview:
    flat = array.ravel()
    return repr(flat.tolist()).encode() if array.dtype == object else flat.view(np.uint8).data


def _differ(then: Any, now: Any) -> bool:
    return then is not None and now is not None and then != now


def _first_change(then: Settings, now: Settings) -> str | None:
    if then is now:
        return None
    for layer, settings in then.items():
        for name, value in settings.items():
            if _differ(value, found := now.get(layer, {}).get(name)):
                return f"{layer or 'model'}: {name} was {value}, and is {found}"
    return None
