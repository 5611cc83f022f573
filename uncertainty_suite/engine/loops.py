"""A model's `train_step` or `test_step` in a compiled loop over many batches, on TensorFlow or JAX.

The last batch of an epoch runs outside the loop: it may be short, and it gives the logs.
"""

import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import keras
import numpy as np

from uncertainty_suite.core import trees
from uncertainty_suite.core.trees import Tree
from uncertainty_suite.engine import backend, programs
from uncertainty_suite.engine.views import all_layers

_KEPT = 8
# XLA skips checks and printing, and ignores the seeds of stateful random operations.
_CHANGED_BY_XLA = ("Assert", "CheckNumerics", "Print", "Random", "TruncatedNormal", "Multinomial")


class Epoch(NamedTuple):
    """The batches of one epoch.

    Attributes:
        stacks: Yields arrays of one shape `(batches, rows, ...)`, and how many batches count.
        last: The last batch.
        is_ragged: Whether that is shorter than the others.
        xla_pays: Whether the job has steps so small and so many that XLA repays its compiling.
    """

    stacks: Callable[[], Iterator[tuple[Tree, int]]]
    last: Tree
    is_ragged: bool
    xla_pays: bool


def loop_for(model: keras.Model) -> type["TensorFlowLoop | JaxLoop"] | None:
    """The kind of loop for this model; None if it does not run compiled, on one device."""
    if model.run_eagerly:
        return None
    if keras.backend.backend() == "tensorflow":
        return None if model.distribute_strategy is not _default_strategy() else TensorFlowLoop
    is_plain = keras.distribution.distribution() is None and not keras.config.is_nnx_enabled()
    return JaxLoop if keras.backend.backend() == "jax" and model.jit_compile and is_plain else None


def _default_strategy() -> Any:
    distribute = sys.modules["tensorflow"].distribute
    return None if distribute.has_strategy() else distribute.get_strategy()


class JaxLoop:
    """Called as Keras calls its own function on JAX, with an `Epoch` for the iterator."""

    def __init__(self, model: keras.Model, step: Callable[..., Any]) -> None:
        import jax

        self._step = jax.jit(step, donate_argnums=0)
        self._loop: Any = jax.jit(self._steps, donate_argnums=0)

    def __call__(self, state: Tree, epoch: Epoch) -> tuple[Tree, Tree]:
        import jax

        for stack, count in epoch.stacks():
            state = self._run(jax.block_until_ready(state), stack, count)  # so that none pile up
        return self._step(state, epoch.last)

    def _run(self, state: Tree, stack: Tree, count: int) -> Tree:
        if self._loop is not None:
            try:
                return self._loop(state, stack, count)
            except TypeError:  # a step of the user's changes the form of its state
                self._loop = None
        for index in range(count):
            state = self._step(state, trees.take_rows(stack, index))[1]
        return state

    def _steps(self, state: Tree, stack: Tree, count: Any) -> Tree:
        import jax

        def body(index: Any, before: Tree) -> Tree:
            return self._step(before, trees.take_rows(stack, index))[1]

        return jax.lax.fori_loop(0, count, body, state)


class TensorFlowLoop:
    """Called as Keras calls its own function on TensorFlow, with an `Epoch` for the iterator."""

    def __init__(self, model: keras.Model, step: Callable[..., Any]) -> None:
        self._graphs = functools.lru_cache(_KEPT)(functools.partial(_Graphs, model, step))

    def __call__(self, epoch: Epoch) -> Tree:
        rows = None if epoch.is_ragged else trees.count_rows(epoch.last)
        specs = tuple(((rows, *x.shape[1:]), x.dtype) for x in trees.leaves(epoch.last))
        graphs = self._graphs(trees.structure(epoch.last), specs)
        logs = graphs.run(epoch, epoch.xla_pays)
        if epoch.xla_pays and not all(np.isfinite(each).all() for each in trees.leaves(logs)):
            graphs.look_for_faults(epoch)
        return logs


class _Graphs:
    """The step, traced once for batches of one form, and the loops around it."""

    def __init__(
        self, model: keras.Model, step: Callable[..., Any], structure: Any, specs: tuple[Any, ...]
    ) -> None:
        import tensorflow as tf

        def on_leaves(*leaves: Any) -> Tree:
            return step(keras.tree.lists_to_tuples(structure.unflatten(leaves)))  # as Keras does

        function = tf.function(on_leaves, autograph=False, jit_compile=model.jit_compile)
        self._step = function.get_concrete_function(*(tf.TensorSpec(*spec) for spec in specs))
        self._specs, self._loops = specs, functools.cache(self._trace_loop)
        self._suits_xla = model.jit_compile or _suits_xla(model, self._step.graph.as_graph_def())

    def run(self, epoch: Epoch, with_xla: bool) -> Tree:
        """Run an epoch, and return the logs of its last step."""
        import tensorflow as tf

        for stack, count in epoch.stacks():
            arguments = [*map(tf.constant, (count, *trees.leaves(stack)))]
            lengths = trees.leaves(stack)[0].shape[:2]
            if with_xla and self._suits_xla:
                try:
                    self._loops(lengths, True)(*arguments)
                    continue
                except (tf.errors.InvalidArgumentError, tf.errors.UnimplementedError):
                    self._suits_xla = False  # it was refused while compiling, before any step
            self._loops(lengths, False)(*arguments)
        return self._step(*map(tf.constant, trees.leaves(epoch.last)))

    def look_for_faults(self, epoch: Epoch) -> None:
        """Raise what Keras would: for a label that is out of range, XLA only gives NaN."""
        if self._suits_xla:
            before = [(variable, variable.numpy()) for variable in self._step.variables]
            self.run(epoch, with_xla=False)
            for variable, value in before:
                variable.assign(value)

    def _trace_loop(self, lengths: tuple[int, int], xla: bool) -> Any:
        import tensorflow as tf

        def steps(count: Any, *stacks: Any) -> Any:
            def body(index: Any) -> list[Any]:
                self._step(*(stack[index] for stack in stacks))
                return [index + 1]

            return tf.while_loop(lambda index: index < count, body, [0], parallel_iterations=1)

        specs = (tf.TensorSpec((*lengths, *shape[1:]), dtype) for shape, dtype in self._specs)
        function = tf.function(steps, autograph=False, jit_compile=xla)
        return function.get_concrete_function(tf.TensorSpec((), "int32"), *specs)


def _suits_xla(model: keras.Model, graph: Any) -> bool:
    """Whether XLA runs this step on a CPU as TensorFlow does. Keras never tries it there."""
    import tensorflow as tf

    nodes = [*graph.node, *(node for each in graph.library.function for node in each.node_def)]
    on_shapes = tf.int32.as_datatype_enum  # gradients gather from shapes, which is harmless
    kinds = {x.op for x in nodes if "Tparams" not in x.attr or x.attr["Tparams"].type != on_shapes}
    return (
        not backend.on_accelerator()
        and all(layer.supports_jit for layer in all_layers(model))
        and not any(x in programs.NOT_FOR_XLA or x.startswith(_CHANGED_BY_XLA) for x in kinds)
    )
