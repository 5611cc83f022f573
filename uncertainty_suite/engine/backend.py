"""All that differs between TensorFlow, JAX and PyTorch."""

import functools
import threading
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any
from weakref import WeakKeyDictionary

import keras
import numpy as np
import optree

from uncertainty_suite.core import trees
from uncertainty_suite.core.trees import Tree
from uncertainty_suite.engine import internals
from uncertainty_suite.engine.views import all_layers

_NAME = keras.backend.backend()
TRACING_DRAWS_SEEDS = _NAME != "torch"
"""Whether random operations ask their generator for a seed while only shapes are traced."""

_KEPT_PROGRAMS = 32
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


def groups_run_well() -> bool:
    """Whether to use the back end's own grouped convolution.

    On a CPU, XLA trains one very slowly, and Keras forces XLA on it under TensorFlow.
    """
    return _NAME == "torch" or (_NAME == "jax" and on_accelerator())


def weights_lock(model: keras.Layer) -> AbstractContextManager[Any]:
    """Hold this around a Keras call during which other threads may run programs of `model`."""
    return _locks.setdefault(model, threading.RLock()) if _NAME == "jax" else nullcontext()


def assign(variable: keras.Variable, value: np.ndarray) -> None:
    """`variable.assign(value)` for a value of its shape and type, at under half the cost."""
    if _NAME == "tensorflow":
        variable.value.assign(value, read_value=False)
    else:
        variable.assign(value)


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
        self._program = functools.lru_cache(_KEPT_PROGRAMS)(self._compile)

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
    """Traces one graph for all batch sizes, and one more for all lengths of an axis that varies.

    XLA compiles the whole function where that is fastest, and otherwise its `fused` parts. Inputs
    of varying shape go without it, since it would compile again for each.
    """

    def __init__(self, function: Callable[..., Tree], model: keras.Layer) -> None:
        super().__init__(function, model)
        self._supports_jit = all(layer.supports_jit for layer in all_layers(model))
        self._xla_refused = False
        self._seen: dict[Any, list[tuple[int | None, ...]]] = {}
        self._graphs = functools.lru_cache(_KEPT_PROGRAMS)(self._trace)
        self.compiles_each_shape = True

    def _run(self, inputs: Tree, arrays: Sequence[Any], settings: dict[str, Any]) -> Tree:
        import tensorflow as tf

        arguments: Tree = (inputs, *arrays)
        leaves, structure = trees.leaves(arguments), optree.tree_structure(arguments)
        tensors = [tf.constant(leaf) for leaf in leaves]
        batched = len(trees.leaves(inputs))
        shapes = [(None, *x.shape[1:]) for x in leaves[:batched]]
        seen = self._seen.setdefault((structure, *map(len, shapes)), shapes)
        if seen != shapes:
            self.compiles_each_shape = False
            seen[:] = (
                tuple(n if n == m else None for n, m in zip(old, new, strict=True))
                for old, new in zip(seen, shapes, strict=True)
            )
        shapes = seen + [np.shape(leaf) for leaf in leaves[batched:]]
        specs = tuple(zip(shapes, (tensor.dtype for tensor in tensors), strict=True))
        graph, compiled = self._graphs(structure, specs, self.compiles_each_shape, **settings)
        if compiled is None or self._xla_refused:
            return graph(*tensors)
        try:
            return compiled(*tensors)
        except (tf.errors.InvalidArgumentError, tf.errors.UnimplementedError):
            outputs = graph(*tensors)  # raises in turn if the input is at fault, and not XLA
            self._xla_refused = True
            return outputs

    def _trace(self, structure: Any, specs: Any, xla: bool, /, **settings: Any) -> tuple[Any, Any]:
        """The plain graph, and the same under XLA if that suits it."""
        import tensorflow as tf

        def traced(*tensors: Any) -> Tree:
            _tracing.fuse = xla
            try:
                return self._stateless(None, structure.unflatten(tensors), settings)
            finally:
                _tracing.fuse = False

        signature = [tf.TensorSpec(*spec) for spec in specs]
        graph = tf.function(traced, autograph=False).get_concrete_function(*signature)
        operations = {operation.type for operation in graph.graph.get_operations()}
        if not (xla and self._supports_jit) or (operations & _NOT_FOR_XLA and not on_accelerator()):
            return graph, None
        whole = tf.function(lambda *tensors: graph(*tensors), jit_compile=True, autograph=False)
        return graph, whole.get_concrete_function(*signature)


# On a CPU, XLA runs these up to 12 times slower than TensorFlow's own kernels do. Its gather is
# fast, but takes an index that is out of range for the nearest valid one, where `predict` raises.
_NOT_FOR_XLA = {
    "Conv2D",
    "Conv2DBackpropInput",
    "Conv3D",
    "Conv3DBackpropInputV2",
    "DepthwiseConv2dNative",
    "GatherV2",
    "ResizeBilinear",
    "ResourceGather",
    "ScaleAndTranslate",
}


def fused(function: Callable[..., Any]) -> Callable[..., Any]:
    """Mark many small operations that should be compiled into one, even where the rest is not."""

    @functools.wraps(function)
    def choose(*args: Any, **kwargs: Any) -> Any:
        if not getattr(_tracing, "fuse", False):
            return function(*args, **kwargs)
        import tensorflow as tf

        loop = tf.function(lambda: function(*args, **kwargs), jit_compile=True, autograph=False)
        return loop.get_concrete_function()()

    return choose


def randomness_traced() -> list[int]:
    """While shapes are traced: a value that changes with each seed drawn or random operation."""
    marks = list(map(id, internals.stateless_writes()))
    if _NAME == "tensorflow":
        import tensorflow as tf

        operations = tf.compat.v1.get_default_graph().get_operations()
        marks.append(sum("Random" in operation.type for operation in operations))
    return marks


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
