"""What differs between TensorFlow, JAX and PyTorch, besides compiling."""

import functools
import sys
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any
from weakref import WeakKeyDictionary

import keras
import numpy as np

from uncertainty_suite.core import trees
from uncertainty_suite.core.trees import Tree
from uncertainty_suite.engine import internals

_NAME = keras.backend.backend()
TRACING_DRAWS_SEEDS = _NAME != "torch"
"""Whether random operations ask their generator for a seed while only shapes are traced."""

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


def scores_in_programs(in_rounds: bool = False) -> bool:
    """Whether scores should be computed inside the model's program, and not afterwards in NumPy.

    On an accelerator that always pays, since it saves copying the samples to the host. On a CPU it
    pays only if the formulas are compiled with the model. They are not on PyTorch, and sampling
    `in_rounds` would have to compile a program for each round.
    """
    return on_accelerator() or not (_NAME == "torch" or in_rounds)


def groups_run_well() -> bool:
    """Whether to use the back end's own grouped convolution.

    On a CPU, XLA trains one very slowly, and Keras forces XLA on it under TensorFlow.
    """
    return _NAME == "torch" or (_NAME == "jax" and on_accelerator())


def weights_lock(model: keras.Layer) -> AbstractContextManager[Any]:
    """Hold this around a Keras call during which other threads may run programs of `model`."""
    return _locks.setdefault(model, threading.RLock()) if _NAME == "jax" else nullcontext()


def snapshot(weights: list[keras.Variable]) -> Callable[[], None]:
    """A function that gives these weights their present values again, as fast as can be.

    TensorFlow's tensors never change, so there it keeps them, and assigning them copies nothing.
    """
    held = [weight.value for weight in weights]
    if _NAME == "tensorflow" and all(type(x).__name__ == "ResourceVariable" for x in held):
        assign = sys.modules["tensorflow"].raw_ops.AssignVariableOp
        steps = [functools.partial(assign, resource=x.handle, value=x.read_value()) for x in held]
    else:
        steps = [functools.partial(x.assign, np.array(x.numpy())) for x in weights]

    def restore() -> None:
        for step in steps:
            step()

    return restore


def reading_weights_once(model: keras.Layer) -> AbstractContextManager[Any]:
    """Inside a program: lets the compiler merge the equal work of several passes through `model`.

    TensorFlow reads a variable anew at each use, and never takes two reads for the same value.
    """
    if _NAME != "tensorflow":
        return nullcontext()
    read = sys.modules["tensorflow"].convert_to_tensor
    return internals.other_values({id(weight): read(weight.value) for weight in model.weights})


def joint_reader(
    weights: list[keras.Variable], places: list[np.ndarray | None]
) -> Callable[[], bytes] | None:
    """A function that reads values of all these weights in one call of TensorFlow.

    Args:
        places: For each weight, the positions to read in its flattened form; None for all.

    Returns:
        None on other back ends, where a read costs little, and for weights that are not float32.
    """
    if _NAME != "tensorflow":
        return None
    held = [weight.value for weight in weights]
    if any(type(x).__name__ != "ResourceVariable" or x.dtype != "float32" for x in held):
        return None
    import tensorflow as tf

    def read() -> list[Any]:
        flat = zip((tf.reshape(x, [-1]) for x in held), places, strict=True)
        return [tf.concat([x if at is None else tf.gather(x, at) for x, at in flat], 0)]

    if len({x.device for x in held}) > 1:
        return None
    compiled = tf.function(read, jit_compile=True, autograph=False)
    call = internals.graph_caller(compiled.get_concrete_function())
    return lambda: np.asarray(call([])[0]).tobytes()


def is_concrete(value: Any) -> bool:
    """Whether a tensor has values, as it has outside a trace."""
    if _NAME == "jax":
        import jax

        return not isinstance(value, jax.core.Tracer)
    return hasattr(value, "numpy") and not getattr(value, "is_meta", False)


def to_tensors(arrays: Tree) -> Tree:
    """Tensors for NumPy arrays. Text stays as it is where the back end has no tensors of it."""

    def convert(array: Any) -> Any:
        if getattr(array, "dtype", None) == np.dtype(object) and _NAME != "tensorflow":
            return array
        is_locked = _NAME == "torch" and isinstance(array, np.ndarray) and not array.flags.writeable
        return keras.ops.convert_to_tensor(array.copy() if is_locked else array)

    return trees.map_leaves(convert, arrays)


def without_gradients() -> AbstractContextManager[Any]:
    """Keeps PyTorch from recording what runs inside."""
    return sys.modules["torch"].no_grad() if _NAME == "torch" else nullcontext()


def call_step(model: keras.Model, inputs: Tree) -> Tree:
    """Run `model.predict_step`, whose arguments differ on JAX."""
    data = keras.utils.pack_x_y_sample_weight(inputs)
    if _NAME != "jax":
        return model.predict_step(data)
    groups = (model.trainable_variables, model.non_trainable_variables)
    return model.predict_step(tuple([v.value for v in group] for group in groups), data)[0]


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
