"""Gives each member the caller's Keras settings and its own seed, and leaves no trace of either."""

import random
import sys
import threading
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np

from uncertainty_suite.engine import global_state
from uncertainty_suite.models.ensemble import shipping

# The random generators belong to the process, so its threads take turns.
_TURN = threading.RLock()
_OPTIONS = ("floatx", "epsilon", "image_data_format")


@dataclass(frozen=True)
class Settings:
    """How the caller's Keras makes and loads models."""

    options: Mapping[str, Any]
    state: dict[str, Any]
    registered: Mapping[str, Any]
    custom_objects: Mapping[str, Any]
    safe_mode: bool

    @classmethod
    def capture(cls, custom_objects: Mapping[str, Any], safe_mode: bool) -> "Settings":
        registered = dict(keras.saving.get_custom_objects())
        return cls(
            {name: getattr(keras.config, name)() for name in _OPTIONS},
            global_state.portable_global_state(),
            registered,
            dict(custom_objects) | registered,
            safe_mode,
        )

    def __reduce__(self) -> tuple[Any, ...]:
        # One by one: an object that cannot travel matters only to a member that uses it.
        parcels = {}
        for name, value in self.custom_objects.items():
            with suppress(shipping.Unsendable):
                parcels[name] = shipping.pack(value)
        return _arrive, (self.options, self.state, list(self.registered), parcels, self.safe_mode)


def _arrive(
    options: Mapping[str, Any],
    state: dict[str, Any],
    registered: list[str],
    parcels: Mapping[str, shipping.Parcel],
    safe_mode: bool,
) -> Settings:
    objects = {}
    for name, parcel in parcels.items():
        with suppress(ImportError, AttributeError):
            objects[name] = parcel.open()
    known = {name: objects[name] for name in registered if name in objects}
    for name, value in known.items():  # pickling loses the registration
        package, separator, short = name.partition(">")
        if separator:
            keras.saving.register_keras_serializable(package, short)(value)
    return Settings(options, state, known, objects, safe_mode)


@contextmanager
def isolated(settings: Settings) -> Iterator[None]:
    """Apply the settings, and afterwards restore them and every global random generator."""
    with _TURN, global_state.own_global_state(settings.state), ExitStack() as undo:
        for name, value in settings.options.items():
            change = getattr(keras.config, f"set_{name}")
            undo.callback(change, getattr(keras.config, name)())
            change(value)
        undo.callback(random.setstate, random.getstate())
        undo.callback(np.random.set_state, np.random.get_state())  # noqa: NPY002
        if keras.config.backend() == "torch":
            cuda = sys.modules["torch"].cuda
            gpus = range(cuda.device_count() if cuda.is_initialized() else 0)
            undo.enter_context(sys.modules["torch"].random.fork_rng(gpus))
        undo.enter_context(keras.saving.custom_object_scope(dict(settings.custom_objects)))
        yield


def member_seed(seed: int, id_: int, revision: int) -> int:
    """The seed for work on one state of one member. It fits every back end's integers."""
    return int(np.random.SeedSequence(seed, spawn_key=(id_, revision)).generate_state(1)[0] >> 1)
