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
from uncertainty_suite.engine import backend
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
        is_long: Whether the whole job has steps enough to repay XLA's compiling.
    """

    stacks: Callable[[], Iterator[tuple[Tree, int]]]
    last: Tree
    is_ragged: bool
    is_long: bool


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
        logs = graphs.run(epoch, epoch.is_long)
        if epoch.is_long and not all(np.isfinite(each).all() for each in trees.leaves(logs)):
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
        self._plain = tf.function(self._steps, autograph=False)
        self._xla = None
        if model.jit_compile or _gains_from_xla(model, self._step.graph.as_graph_def()):
            self._xla = tf.function(self._steps, autograph=False, jit_compile=True)

    def run(self, epoch: Epoch, with_xla: bool) -> Tree:
        """Run an epoch, and return the logs of its last step."""
        import tensorflow as tf

        for stack, count in epoch.stacks():
            arguments = [*map(tf.constant, (count, *trees.leaves(stack)))]
            if with_xla and self._xla is not None:
                try:
                    self._xla(*arguments)
                    continue
                except (tf.errors.InvalidArgumentError, tf.errors.UnimplementedError):
                    self._xla = None  # it was refused while compiling, before any step
            self._plain(*arguments)
        return self._step(*map(tf.constant, trees.leaves(epoch.last)))

    def look_for_faults(self, epoch: Epoch) -> None:
        """Raise what Keras would: for a label that is out of range, XLA only gives NaN."""
        if self._xla is not None:
            before = [(variable, variable.numpy()) for variable in self._step.variables]
            self.run(epoch, with_xla=False)
            for variable, value in before:
                variable.assign(value)

    def _steps(self, count: Any, *stacks: Any) -> Any:
        import tensorflow as tf

        def body(index: Any) -> list[Any]:
            self._step(*(stack[index] for stack in stacks))
            return [index + 1]

        return tf.while_loop(lambda index: index < count, body, [0], parallel_iterations=1)


def _gains_from_xla(model: keras.Model, graph: Any) -> bool:
    """Keras never tries XLA on a CPU, where it makes a small step several times as fast."""
    nodes = [*graph.node, *(node for each in graph.library.function for node in each.node_def)]
    return (
        not backend.on_accelerator()
        and all(layer.supports_jit for layer in all_layers(model))
        and not any(x.op in backend.NOT_FOR_XLA or x.op.startswith(_CHANGED_BY_XLA) for x in nodes)
    )
