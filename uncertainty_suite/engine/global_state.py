"""Keras's and TensorFlow's private global state, for work that must leave no trace in it."""

import copy
import functools
import random
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import keras
import numpy as np
from keras.src.backend.common import global_state

_EAGER = "tensorflow.python.eager.context"
_PORTABLE = ("object_name_uids", "safe_mode_saving", "dtype_policy", "flash_attention")
# The caller's unfinished work. Keras makes each of these anew where it finds none.
_CALLERS_OWN = ("uninitialized_variables", "name_scope_stack", "global_seed_generator")

_used_seeds: set[int] = set()


def portable_global_state() -> dict[str, Any]:
    """The part of Keras's state in this thread that decides how new models are made and loaded."""
    return {name: global_state.get_global_attribute(name) for name in _PORTABLE}


def seeding(seed: int) -> Callable[[], None]:
    """A function that does `keras.utils.set_random_seed(seed)`, and keeps what is compiled.

    `tf.random.set_seed` drops all kernels, so every traced function is optimised again. That only
    matters for a seed that was used before, since a random kernel goes on where it stopped.
    """
    if seed in _used_seeds or keras.backend.backend() == "torch":
        return functools.partial(keras.utils.set_random_seed, seed)
    _used_seeds.add(seed)

    def set_seed() -> None:
        global_state.set_global_attribute("global_random_seed", seed)
        global_state.set_global_attribute("global_seed_generator", None)
        random.seed(seed)
        np.random.seed(seed)  # noqa: NPY002
        if eager := sys.modules.get(_EAGER):
            vars(eager.context()).update(_seed=seed, _rng=random.Random(seed))

    return set_seed


@contextmanager
def own_global_state(portable: dict[str, Any]) -> Iterator[None]:
    """Run with a copy of `portable`, then restore Keras's global state and TensorFlow's seed.

    Keras changes its lists and dicts in place, so the work gets copies of those too.
    """
    before = dict(vars(global_state.GLOBAL_STATE_TRACKER))
    eager = sys.modules.get(_EAGER)
    seeding = {k: getattr(eager.context(), k, None) for k in ("_seed", "_rng")} if eager else {}
    mutable = {k: v for k, v in before.items() if isinstance(v, list | dict | set)}
    own = {k: copy.copy(v) for k, v in (mutable | portable).items()}
    try:
        _replace_state({k: v for k, v in (before | own).items() if k not in _CALLERS_OWN})
        yield
    finally:
        _replace_state(before)
        if eager:
            vars(eager.context()).update(seeding)


def _replace_state(new: dict[str, Any]) -> None:
    state = vars(global_state.GLOBAL_STATE_TRACKER)  # clear_session replaces the tracker
    state.clear()
    state.update(new)
