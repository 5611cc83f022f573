"""Compile a function of a model's views, and run it on batches without waiting for the device."""

import functools
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple, TypeVar

import keras
import optree

from uncertainty_suite.core import trees
from uncertainty_suite.core.trees import Tree
from uncertainty_suite.engine import internals
from uncertainty_suite.engine.backend import (
    on_accelerator,
    to_tensors,
    weights_lock,
    without_gradients,
)

T = TypeVar("T")

_NAME = keras.backend.backend()
_KEPT_PROGRAMS = 32
_tracing = threading.local()


class Started(NamedTuple):
    """The results of a program, which the device may still be computing.

    Attributes:
        tensors: They have further rows at the end if the batch was padded.
    """

    tensors: Tree
    rows: int

    def result(self) -> Tree:
        """Wait for them, and return NumPy arrays."""
        return trees.map_leaves(lambda x: trees.to_numpy(x)[: self.rows], self.tensors)


def one_ahead(started: Iterable[T]) -> Iterator[T]:
    """Yield each item once the next has been made, so the device has work while the host waits."""
    held: list[T] = []
    for item in started:
        held.append(item)
        if len(held) > 1:
            yield held.pop(0)
    yield from held


class Program:
    """A function that calls views of a model, compiled if it can be. It takes NumPy arrays.

    The weights are read at each call, and no variable is ever written.

    Args:
        function: `function(inputs, *arrays, **settings)`, in `keras.ops`. Each tensor that it
            returns has one row for each input.
        layers: The model, and all layers that the function runs.
        eager: Run the function as it is, without trying to compile it.
        pads: Whether a batch may be padded with further rows, so that few sizes are compiled.

    Attributes:
        fell_back: Whether compiling failed, as it does for code that needs the tensors' values.
    """

    def __init__(
        self, function: Callable[..., Tree], layers: list[keras.Layer], eager: bool, pads: bool
    ) -> None:
        kinds = {"tensorflow": _TensorFlow, "jax": _Jax, "torch": None}
        if _NAME not in kinds:
            raise RuntimeError(
                f"Expected one of the Keras back ends {list(kinds)}, got {_NAME!r}. "
                "Set KERAS_BACKEND."
            )
        self._function, self._pads, self._lock = function, pads, weights_lock(layers[0])
        kind = None if eager else kinds[_NAME]
        self._compiled = kind(function, layers) if kind else None
        self.fell_back = False

    def __call__(self, inputs: Tree, *arrays: Any, **options: Any) -> Tree:
        """`start` one batch, and wait for its results."""
        return self.start(inputs, *arrays, **options).result()

    def start(
        self, inputs: Tree, *arrays: Any, pad_to: int | None = None, **settings: Any
    ) -> Started:
        """Hand one batch to the device.

        Args:
            inputs: Arrays with one row for each input; or tensors of `pad_to` rows.
            arrays: Further arguments, whose values may change with no new compiling.
            pad_to: The batch size of the job, so that its last batch needs no program of its own.
            settings: Hashable constants; each new value compiles again.
        """
        rows = trees.count_rows(inputs)
        padded, compiled = max(rows, 1), self._compiled
        if self._pads and compiled and compiled.compiles_each_shape:
            padded = max(padded, pad_to or 1 << (padded - 1).bit_length())
        if padded != rows:
            inputs = trees.map_leaves(lambda array: trees.pad_rows(array, padded), inputs)
        with self._lock:
            return Started(self._run(inputs, arrays, settings), rows)

    def _run(self, inputs: Tree, arrays: Sequence[Any], settings: dict[str, Any]) -> Tree:
        if compiled := self._compiled:
            with suppress(_NotTraceable):
                return compiled(inputs, arrays, settings)
        with without_gradients(), keras.StatelessScope():
            outputs = self._function(*to_tensors((inputs, *arrays)), **settings)
        if compiled:  # the function is sound, or it would have raised here too
            self._compiled, self.fell_back = None, True
        return outputs


class _NotTraceable(Exception):
    """The function failed on tensors that have no values."""


def _traced(function: Callable[..., Tree], state: Any, args: Any, settings: Any) -> Tree:
    try:
        with keras.StatelessScope(state):
            return function(*args, **settings)
    except Exception as error:
        raise _NotTraceable from error


class _Jax:
    compiles_each_shape = True

    def __init__(self, function: Callable[..., Tree], layers: list[keras.Layer]) -> None:
        self._function = function
        self._variables = list({id(v): v for layer in layers for v in layer.variables}.values())
        self._program = functools.lru_cache(_KEPT_PROGRAMS)(self._compile)

    def __call__(self, inputs: Tree, arrays: Sequence[Any], settings: dict[str, Any]) -> Tree:
        leaves = trees.leaves(inputs)
        if any(leaf.dtype == object for leaf in leaves):
            raise _NotTraceable
        values = [internals.held_value(variable) for variable in self._variables]
        if any(value is None for value in values):
            raise RuntimeError(
                "The model has no weights at the moment: on JAX, Keras takes them away during "
                "fit, evaluate and predict. Wait until the other thread's call has ended."
            )
        return self._program(tuple(x.shape for x in leaves), **settings)(values, inputs, *arrays)

    def _compile(self, shapes: Any, /, **settings: Any) -> Callable[..., Tree]:
        import jax

        def pure(values: list[Any], *args: Any) -> Tree:
            state = list(zip(self._variables, values, strict=True))
            return _traced(self._function, state, args, settings)

        return jax.jit(pure)


class _TensorFlow:
    """Traces one graph for all batch sizes, and one more for all lengths of an axis that varies.

    XLA compiles the whole function where that is fastest, and otherwise only its `fused` parts.
    Once the inputs have varied in shape, XLA is left out, since it would compile again for each.
    """

    def __init__(self, function: Callable[..., Tree], layers: list[keras.Layer]) -> None:
        self._function = function
        self._supports_jit = all(layer.supports_jit for layer in layers)
        self._xla_refused = False
        self._seen: dict[Any, list[tuple[int | None, ...]]] = {}
        self._graphs = functools.lru_cache(_KEPT_PROGRAMS)(self._trace)
        self.compiles_each_shape = True

    def __call__(self, inputs: Tree, arrays: Sequence[Any], settings: dict[str, Any]) -> Tree:
        import tensorflow as tf

        arguments: Tree = (inputs, *arrays)
        leaves, structure = trees.leaves(arguments), trees.structure(arguments)
        tensors = internals.eager_tensors(leaves)
        batched = len(trees.leaves(inputs))
        shapes = [(None, *x.shape[1:]) for x in leaves[:batched]]
        seen = self._seen.setdefault((structure, *map(len, shapes)), shapes)
        if seen != shapes:  # leave each axis that has varied open from now on
            self.compiles_each_shape = False
            seen[:] = (
                tuple(n if n == m else None for n, m in zip(old, new, strict=True))
                for old, new in zip(seen, shapes, strict=True)
            )
        shapes = seen + [tuple(getattr(leaf, "shape", ())) for leaf in leaves[batched:]]
        specs = tuple(zip(shapes, (tensor.dtype for tensor in tensors), strict=True))
        graph, compiled = self._graphs(structure, specs, self.compiles_each_shape, **settings)
        if compiled is None or self._xla_refused:
            return graph(tensors)
        try:
            return compiled(tensors)
        except (tf.errors.InvalidArgumentError, tf.errors.UnimplementedError):
            outputs = graph(tensors)  # raises in turn if the input is at fault, and not XLA
            self._xla_refused = True
            return outputs

    def _trace(self, structure: Any, specs: Any, xla: bool, /, **settings: Any) -> tuple[Any, Any]:
        """Callers of the plain graph, and of the same under XLA; None if XLA would not pay.

        Under XLA, the graph returns one more flag for each lookup: whether its indices were valid.
        """
        import tensorflow as tf

        results: Any = None
        checks: list[Any] = []

        def traced(*tensors: Any) -> list[Any]:
            nonlocal results
            _tracing.fuse, _tracing.fuse_gathers = xla, False
            try:
                outputs = _traced(self._function, None, structure.unflatten(tensors), settings)
            finally:
                _tracing.fuse = False
            if _tracing.fuse_gathers and not on_accelerator():
                nodes = tf.compat.v1.get_default_graph().get_operations()
                checks.extend(_is_in_range(node) for node in nodes if node.type == "GatherV2")
            leaves, results = optree.tree_flatten(outputs)
            return [*leaves, *checks]

        def caller(concrete: Any) -> Callable[[list[Any]], Tree]:
            call = internals.graph_caller(concrete)

            def run(tensors: list[Any]) -> Tree:
                flat = call(tensors)
                if not all(flat[results.num_leaves :]):
                    graph(*tensors)  # an index was out of range, so this raises as `predict` does
                return results.unflatten(flat[: results.num_leaves])

            return run

        signature = [tf.TensorSpec(*spec) for spec in specs]
        graph = tf.function(traced, autograph=False).get_concrete_function(*signature)
        barred = NOT_FOR_XLA - {"GatherV2"} if checks else NOT_FOR_XLA
        is_barred = any(node.type in barred for node in graph.graph.get_operations())
        if not (xla and self._supports_jit) or (is_barred and not on_accelerator()):
            return caller(graph), None
        whole = tf.function(lambda *tensors: graph(*tensors), jit_compile=True, autograph=False)
        return caller(graph), caller(whole.get_concrete_function(*signature))


def _is_in_range(gather: Any) -> Any:
    import tensorflow as tf

    table, indices, axis = gather.inputs
    length = tf.shape(table, indices.dtype)[axis]
    return tf.reduce_all((indices >= 0) & (indices < length))


def worth_fusing() -> None:
    """Inside a program: ask XLA to compile all of it, although its lookups then need checks."""
    _tracing.fuse_gathers = True


# On a CPU, XLA runs these up to 12 times slower than TensorFlow's own kernels do. Gathers are here
# for another reason: XLA clips an index that is out of range, where `predict` raises an error.
NOT_FOR_XLA = {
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
    """Have XLA compile this function of many small operations, even if it skips the program."""

    @functools.wraps(function, updated=())
    def choose(*args: Any, **kwargs: Any) -> Any:
        if not getattr(_tracing, "fuse", False):
            return function(*args, **kwargs)
        import tensorflow as tf

        loop = tf.function(lambda: function(*args, **kwargs), jit_compile=True, autograph=False)
        return loop.get_concrete_function()()

    return choose
