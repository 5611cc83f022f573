"""All that differs between TensorFlow, JAX and PyTorch."""

import functools
import threading
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any
from weakref import WeakKeyDictionary

import keras

from uncertainty_suite.network import internals
from uncertainty_suite.network.views import walk
from uncertainty_suite.support import trees
from uncertainty_suite.support.trees import Tree

_NAME = keras.backend.backend()
_KEPT_JAX_PROGRAMS = 32
_tracing = threading.local()
_locks: WeakKeyDictionary[keras.Layer, Any] = WeakKeyDictionary()


@functools.cache
def on_accelerator() -> bool:
    """Whether models run on a GPU or TPU."""
    if _NAME == "tensorflow":
        import tensorflow as tf

        return any(device.device_type != "CPU" for device in tf.config.get_visible_devices())
    if _NAME == "jax":
        import jax

        return jax.default_backend() != "cpu"
    return keras.ops.zeros(()).device.type != "cpu"


def weights_lock(model: keras.Layer) -> AbstractContextManager[Any]:
    """Hold this around a Keras call during which other threads may run programs of `model`."""
    return _locks.setdefault(model, threading.RLock()) if _NAME == "jax" else nullcontext()


def compile_function(function: Callable[..., Tree], model: keras.Layer) -> "Program":
    """Compile a function that calls views of `model`, in the best way for the back end."""
    kinds = {"tensorflow": _TensorFlowProgram, "jax": _JaxProgram, "torch": _TorchProgram}
    if _NAME not in kinds:
        raise RuntimeError(
            f"Expected one of the Keras back ends {list(kinds)}, got {_NAME!r}. Set KERAS_BACKEND."
        )
    return kinds[_NAME](function, model)


class Program:
    """`program(inputs, *arrays, **settings)` takes and returns NumPy arrays.

    Settings are hashable constants of the compiled code. The weights are read at each call, and
    no variable is ever written.

    Attributes:
        compiles_each_shape: Whether it pays to pad batches to a few sizes.
    """

    compiles_each_shape = False

    def __init__(self, function: Callable[..., Tree], model: keras.Layer) -> None:
        self._function = function

    def __call__(self, inputs: Tree, *arrays: Any, **settings: Any) -> Tree:
        return trees.map_leaves(trees.to_numpy, self._run(inputs, arrays, settings))

    def _run(self, inputs: Tree, arrays: Sequence[Any], settings: dict[str, Any]) -> Tree:
        raise NotImplementedError

    def _stateless(self, state: Any, args: Sequence[Any], settings: dict[str, Any]) -> Tree:
        with keras.StatelessScope(state):
            return self._function(*args, **settings)


class _TorchProgram(Program):
    def _run(self, inputs: Tree, arrays: Sequence[Any], settings: dict[str, Any]) -> Tree:
        import torch

        writable = trees.map_leaves(lambda x: x if x.flags.writeable else x.copy(), inputs)
        with torch.no_grad():
            args = trees.map_leaves(keras.ops.convert_to_tensor, (writable, *arrays))
            return self._stateless(None, args, settings)


class _JaxProgram(Program):
    compiles_each_shape = True

    def __init__(self, function: Callable[..., Tree], model: keras.Layer) -> None:
        super().__init__(function, model)
        self._variables = model.variables
        self._lock = weights_lock(model)
        self._program = functools.lru_cache(_KEPT_JAX_PROGRAMS)(self._compile)

    def _run(self, inputs: Tree, arrays: Sequence[Any], settings: dict[str, Any]) -> Tree:
        shapes = tuple(leaf.shape for leaf in trees.leaves(inputs))
        with self._lock:
            values = [internals.held_value(variable) for variable in self._variables]
            if any(value is None for value in values):
                raise RuntimeError(
                    "The model has no weights at the moment: on JAX, Keras takes them away during "
                    "fit, evaluate and predict. Wait until the other thread's call has ended."
                )
            return self._program(shapes, **settings)(values, inputs, *arrays)

    def _compile(self, shapes: Any, /, **settings: Any) -> Callable[..., Tree]:
        import jax

        def pure(values: list[Any], *args: Any) -> Tree:
            return self._stateless(list(zip(self._variables, values, strict=True)), args, settings)

        return jax.jit(pure)


class _TensorFlowProgram(Program):
    """Uses XLA for the whole function, for its `fused` parts only, or not at all."""

    def __init__(self, function: Callable[..., Tree], model: keras.Layer) -> None:
        super().__init__(function, model)
        self._row_shapes: list[tuple[int, ...]] | None = None
        self._use(whole=_suits_xla(model), parts=True)

    def _use(self, whole: bool, parts: bool) -> None:
        import tensorflow as tf

        def traced(*args: Any, **settings: Any) -> Tree:
            _tracing.fuse = parts and not whole
            try:
                return self._stateless(None, args, settings)
            finally:
                _tracing.fuse = False

        self._graph = tf.function(traced, jit_compile=whole, autograph=False, reduce_retracing=True)
        self._uses_xla = self.compiles_each_shape = whole or parts

    def _run(self, inputs: Tree, arrays: Sequence[Any], settings: dict[str, Any]) -> Tree:
        import tensorflow as tf

        row_shapes = [leaf.shape[1:] for leaf in trees.leaves(inputs)]
        if self._uses_xla and self._row_shapes not in (None, row_shapes):
            self._use(whole=False, parts=False)  # XLA would compile again for every length
        self._row_shapes = row_shapes
        return self._graph(*trees.map_leaves(tf.constant, (inputs, *arrays)), **settings)


def _suits_xla(model: keras.Layer) -> bool:
    import os

    layers = [model, *(layer for _, layer in walk(model))]
    if not all(layer.supports_jit for layer in layers):
        return False
    return os.environ.get("XLA", "0") == "1"


def fused(function: Callable[..., Any]) -> Callable[..., Any]:
    """Mark a chain of element-wise operations that should run as one loop, compiler allowing."""

    @functools.cache
    def with_xla() -> Callable[..., Any]:
        import tensorflow as tf

        return tf.function(function, jit_compile=True, autograph=False)

    @functools.wraps(function)
    def choose(*args: Any) -> Any:
        return (with_xla() if getattr(_tracing, "fuse", False) else function)(*args)

    return choose


def input_gradient(function: Callable[[Tree], Any], inputs: Tree) -> Tree:
    """The gradient of the scalar `function(inputs)` with respect to the input tensors."""
    if _NAME == "tensorflow":
        import tensorflow as tf

        with tf.GradientTape(watch_accessed_variables=False) as tape:
            tape.watch(inputs)
            value = function(inputs)
        return tape.gradient(value, inputs, unconnected_gradients="zero")
    if _NAME == "jax":
        import jax

        return jax.grad(function)(inputs)
    import torch

    with torch.enable_grad():
        watched = trees.map_leaves(lambda x: x.detach().requires_grad_(), inputs)
        found = torch.autograd.grad(
            function(watched), trees.leaves(watched), materialize_grads=True
        )
    return trees.shaped_like(inputs, found)
