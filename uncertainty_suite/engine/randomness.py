"""Notice and seed the random numbers that a layer draws for itself, by whatever means."""

import functools
import pickle
import random
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import keras
import numpy as np

from uncertainty_suite.engine import backend, internals

_NAME = keras.backend.backend()
_STATELESS_FORMS = {
    "RandomUniform": "StatelessRandomUniform",
    "RandomStandardNormal": "StatelessRandomNormal",
    "TruncatedNormal": "StatelessTruncatedNormal",
}
_OTHER_RANDOM_OPS = ("Random", "Multinomial", "Rng", "StatefulUniform", "StatefulStandard")
_TORCH_GENERATOR = threading.RLock()  # all threads share PyTorch's generator, so they take turns


@dataclass
class Effects:
    """What some code did besides computing.

    Attributes:
        seeds: The states of the Keras seed generators that it drew from, by id.
        native: Whether it drew from the back end's own generator.
        in_python: Whether it drew by other means, such as NumPy. Compiling would freeze those.
        wrote: Whether it assigned any other variable.
    """

    seeds: dict[int, keras.Variable] = field(default_factory=dict)
    native: bool = False
    in_python: bool = False
    wrote: bool = False

    @property
    def drew(self) -> bool:
        return self.native or self.in_python or bool(self.seeds)

    def add(self, other: "Effects") -> None:
        self.seeds |= other.seeds
        self.in_python |= other.in_python
        self.native, self.wrote = self.native or other.native, self.wrote or other.wrote


class Watcher(keras.StatelessScope):
    """A scope in which layers change no variable and no global generator, and are watched."""

    def __init__(self) -> None:
        super().__init__()
        self._effects, self._stack = Effects(), ExitStack()
        self._torch_state: Any = None

    def __enter__(self) -> "Watcher":
        self._stack.enter_context(_own_generators())
        self._stack.enter_context(backend.without_gradients())
        self._stack.enter_context(_on_operations(self._note))
        self._torch_state = _torch_state()
        return super().__enter__()

    def __exit__(self, *error: Any) -> None:
        with self._stack:
            self._effects, self._torch_state = self.take(), None
            super().__exit__(*error)

    def add_update(self, update: tuple[keras.Variable, Any]) -> None:
        variable, value = update
        if not internals.is_seed(variable):
            self._effects.wrote = True
            return
        self._effects.seeds[id(variable)] = variable
        if backend.is_concrete(value):  # what a traced loop computes must not outlive it
            super().add_update(update)

    def take(self) -> Effects:
        """Return the effects since the last call of this method, and start counting anew."""
        effects, self._effects = self._effects, Effects()
        if (before := self._torch_state) is not None:
            self._torch_state = _torch_state()
            effects.native |= before != self._torch_state
        return effects

    def _note(self, kind: str | bytes, *_: Any, **__: Any) -> None:
        kind = kind.decode() if isinstance(kind, bytes) else kind
        self._effects.native |= kind.startswith((*_STATELESS_FORMS, *_OTHER_RANDOM_OPS))


@contextmanager
def seeded(words: Any, seeds: Iterable[keras.Variable], in_python: bool) -> Iterator[None]:
    """Make all that is drawn inside follow from two int32 `words`.

    That holds for the generators whose states are `seeds`, for the back end's own, and if
    `in_python` for the global ones of NumPy and Python.
    """
    values = {id(x): keras.ops.cast(words + number, x.dtype) for number, x in enumerate(seeds)}
    count = 0

    def without_state(kind: str, inputs: Any, _: Any, outputs: Any, *__: Any, **call: Any) -> Any:
        nonlocal count
        if kind not in _STATELESS_FORMS or call.get("graph") is None:
            return None
        count += 1
        draw = getattr(sys.modules["tensorflow"].raw_ops, _STATELESS_FORMS[kind])
        return [draw(shape=inputs[0], seed=words - count, dtype=outputs[0].dtype)]

    with _own_generators(), _on_operations(without_state), internals.other_values(values):
        if _NAME == "torch" and backend.is_concrete(words):
            sys.modules["torch"].manual_seed(int(words[0]) << 31 | int(words[1]))
        with PythonGenerators() if in_python else nullcontext():
            if in_python and backend.is_concrete(words):
                random.seed(int(words[0]))
                np.random.seed(int(words[1]))  # noqa: NPY002
            yield


class PythonGenerators:
    """Puts the global generators of Python and NumPy back as they were.

    Attributes:
        moved: Afterwards, whether they were drawn from.
    """

    def __enter__(self) -> "PythonGenerators":
        self._before = self._states()
        return self

    def __exit__(self, *error: Any) -> None:
        self.moved = pickle.dumps(self._states()) != pickle.dumps(self._before)
        if self.moved:
            random.setstate(self._before[0])
            np.random.set_state(self._before[1])  # noqa: NPY002

    def _states(self) -> tuple[Any, Any]:
        return random.getstate(), np.random.get_state(legacy=False)  # noqa: NPY002


@functools.cache
def spare_generator() -> keras.random.SeedGenerator:
    """A generator that we use in the place of Keras's global one. Make it outside any trace."""
    return keras.random.SeedGenerator(0)


@contextmanager
def leaving_no_trace() -> Iterator[None]:
    """Afterwards, every global random generator goes on as if nothing had been drawn inside."""
    with PythonGenerators(), _own_generators():
        yield


@contextmanager
def _own_generators() -> Iterator[None]:
    """Whatever is drawn inside leaves the global generators of Keras and the back end alone."""
    with internals.global_generator(spare_generator()), ExitStack() as undo:
        if _NAME == "torch":
            torch = sys.modules["torch"]
            gpus = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
            undo.enter_context(_TORCH_GENERATOR)
            undo.enter_context(torch.random.fork_rng(gpus))
        elif _NAME == "tensorflow":
            from tensorflow.python.eager import context

            if generator := getattr(context.context(), "_rng", None):
                undo.callback(generator.setstate, generator.getstate())
        yield


@contextmanager
def _on_operations(callback: Callable[..., Any]) -> Iterator[None]:
    """Show `callback` each TensorFlow operation of this thread. In a graph it may replace them."""
    with ExitStack() as undo:
        if _NAME == "tensorflow":
            from tensorflow.python.framework import op_callbacks

            op_callbacks.add_op_callback(callback)
            undo.callback(op_callbacks.remove_op_callback, callback)
        yield


def _torch_state() -> list[bytes]:
    if _NAME != "torch":
        return []
    torch = sys.modules["torch"]
    gpus = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []
    return [state.numpy().tobytes() for state in (torch.get_rng_state(), *gpus)]
