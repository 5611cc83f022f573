"""Keras's `fit` on arrays, with each epoch in one call, since small steps cost less than calls.

Keras still runs the callbacks, the validation and the history. It is shown epochs of one step, and
for that step a compiled loop stands in for its `train_function` or `test_function`. This needs its
private data adapters, so `tests/engine/test_epochs.py` compares the results with its own.
"""

import math
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from typing import Any

import keras
import numpy as np
from keras.callbacks import Callback
from keras.src.trainers.data_adapters import array_slicing
from keras.src.trainers.data_adapters.array_data_adapter import ArrayDataAdapter
from keras.src.trainers.data_adapters.data_adapter import DataAdapter

from uncertainty_suite.core import trees
from uncertainty_suite.core.trees import Tree
from uncertainty_suite.data.source import KERAS_BATCH_SIZE
from uncertainty_suite.engine import inputs, internals, loops, routes

# Ctrl-C has to wait for all the steps of a call, so these limit how many there are.
_MOST_STEPS, _MOST_NUMBERS, _MOST_UPDATES = 256, 2**20, 2**26
_LEAST_STEPS = 16  # if fewer fit in a call, they are so large that Keras's overhead is nothing
_XLA_LEAST_STEPS, _XLA_MOST_PRODUCTS = 500, 2**24  # on a CPU, it can slow a larger step down
_BATCH_HOOKS = [
    f"on_{phase}batch_{edge}" for phase in ("", "train_", "test_") for edge in ("begin", "end")
]
_OWN_LOOP = ("fit", "evaluate", "make_train_function", "make_test_function")
_DATA = ("x", "y", "sample_weight")


def fit(
    model: keras.Model, arguments: Mapping[str, Any], generator: np.random.Generator
) -> keras.callbacks.History | None:
    """`model.fit(**arguments, verbose=0)`, with the rows shuffled by `generator`.

    It returns None and does nothing if that would be no faster than Keras's own loop, or if a
    callback or an overridden method would notice that the steps are not run one by one.
    """
    data = tuple(map(arguments.get, _DATA))
    size = arguments.get("batch_size") or KERAS_BATCH_SIZE
    if not (_nobody_sees_steps(model, arguments) and _suits(model, data, size)):
        return None
    validation = arguments.get("validation_data")
    if validation is None and (share := arguments.get("validation_split")):
        data, validation = array_slicing.train_validation_split(data, share)
    epochs = arguments.get("epochs", 1)
    count = epochs - arguments.get("initial_epoch", 0)
    order = generator if arguments.get("shuffle", True) else None
    with ExitStack() as undo:
        feed = _Feed(model, "train", data, size, count, order, arguments.get("class_weight"))
        undo.callback(feed.on_epoch_end)
        changes: dict[str, Any] = dict.fromkeys(_DATA) | {"x": feed, "validation_data": validation}
        if validation is not None and not arguments.get("validation_steps"):
            parts = keras.utils.unpack_x_y_sample_weight(validation)
            size = arguments.get("validation_batch_size") or size
            if _suits(model, parts, size):
                changes["validation_data"] = _Feed(model, "test", parts, size, count)
                undo.callback(changes["validation_data"].on_epoch_end)
        changes["callbacks"] = keras.callbacks.CallbackList(
            arguments["callbacks"], True, model=model, verbose=0, epochs=epochs, steps=feed.steps
        )
        return model.fit(**{**arguments, **changes}, verbose=0)


def _nobody_sees_steps(model: keras.Model, arguments: Mapping[str, Any]) -> bool:
    is_watched = any(map(_watches_batches, arguments["callbacks"]))
    is_counted = arguments.get("steps_per_epoch") or keras.config.max_steps_per_epoch()
    is_special = arguments.get("shuffle") == "batch" or routes.overrides(model, *_OWN_LOOP)
    return not (is_watched or is_counted or is_special)


def _watches_batches(callback: Callback) -> bool:
    if type(callback) in (keras.callbacks.ModelCheckpoint, keras.callbacks.BackupAndRestore):
        return callback.save_freq != "epoch"
    return any(
        getattr(getattr(callback, hook), "__func__", None) is not getattr(Callback, hook)
        for hook in _BATCH_HOOKS
    )


def _suits(model: keras.Model, data: Tree, size: int) -> bool:
    """Whether `data` holds only dense arrays of numbers, and the model's steps on it are small."""
    leaves = trees.leaves(data)
    return (
        model.built
        and loops.loop_for(model) is not None
        and bool(trees.leaves(data[0]))
        and all(map(_is_numbers, leaves))
        and _steps_at_once(model, leaves, size) >= _LEAST_STEPS
    )


def _is_numbers(leaf: Any) -> bool:
    shape = tuple(getattr(leaf, "shape", ()))
    if not (hasattr(leaf, "__array__") and shape and all(shape)):
        return False
    return trees.to_numpy(leaf.iloc[:1] if hasattr(leaf, "iloc") else leaf[:1]).dtype.kind in "biuf"


def _steps_at_once(model: keras.Model, leaves: list[Any], size: int) -> int:
    numbers = size * sum(math.prod(leaf.shape[1:]) for leaf in leaves)
    return min(_MOST_STEPS, _MOST_NUMBERS // numbers, _MOST_UPDATES // (model.count_params() or 1))


def _as_array(leaf: Any) -> np.ndarray:
    array = trees.to_numpy(leaf)
    return array[:, None] if hasattr(leaf, "iloc") and array.ndim == 1 else array  # as in Keras


class _Feed(DataAdapter):
    """Poses as a data set of one step, and runs a whole epoch of arrays when Keras takes that step.

    So Keras's `fit` still calls the callbacks and keeps the history. The arrays are copied only a
    few batches at a time.

    Args:
        phase: "train" or "test".
        epochs: How often it may be read.
        generator: Draws the order of the rows for each epoch; None keeps theirs.
    """

    num_batches = 1

    def __init__(
        self,
        model: keras.Model,
        phase: str,
        data: Tree,
        size: int,
        epochs: int,
        generator: np.random.Generator | None = None,
        class_weight: Mapping[int, float] | None = None,
    ) -> None:
        checked = ArrayDataAdapter(*trees.map_leaves(_as_array, data), class_weight=class_weight)
        self._model, self._phase, self._generator = model, phase, generator
        self._arrays, self._size = checked._inputs, size
        self._rows = trees.count_rows(self._arrays)
        self.steps = math.ceil(self._rows / size)
        is_small = min(size, self._rows) * model.count_params() <= _XLA_MOST_PRODUCTS
        self._xla_pays = is_small and self.steps * epochs >= _XLA_LEAST_STEPS
        most = _steps_at_once(model, trees.leaves(self._arrays), size)
        self._at_once = min(most, 1 << self.steps.bit_length())  # few shapes are ever compiled
        self._replaced: Any = None

    def get_tf_dataset(self) -> list[Tree]:
        return []

    def get_jax_iterator(self, super_batch: int | None = None) -> Iterator[Tree]:
        """A batch for Keras to build the metrics on."""
        yield self._take(slice(self._size))

    def on_epoch_begin(self) -> None:
        """Stand in for Keras's function for one call, so that callbacks find the real one."""
        self.on_epoch_end()
        self._replaced = getattr(self._model, f"{self._phase}_function")
        setattr(self._model, f"{self._phase}_function", self._run_epoch)

    def on_epoch_end(self) -> None:
        name = f"{self._phase}_function"
        if getattr(self._model, name) == self._run_epoch:
            setattr(self._model, name, self._replaced)

    def _run_epoch(self, *arguments: Any) -> Any:
        self.on_epoch_end()
        kept, key = internals.attachments(self._model), ("loop", self._phase)
        if key not in kept or kept[key][0] is not self._replaced:  # as after a new `compile`
            kind: Any = loops.loop_for(self._model)
            step = getattr(self._model, f"{self._phase}_step")
            kept[key] = self._replaced, kind(self._model, step)
        return kept[key][1](*arguments[:-1], self._next_epoch())

    def _next_epoch(self) -> loops.Epoch:
        rows, size = self._rows, self._size
        order = np.arange(rows) if self._generator is None else self._generator.permutation(rows)
        batches, last = np.split(order, [(self.steps - 1) * size])
        batches = batches.reshape(-1, size)

        def stacks() -> Iterator[tuple[Tree, int]]:
            for part in trees.row_slices(len(batches), self._at_once):
                yield self._take(trees.pad_rows(batches[part], self._at_once)), len(batches[part])

        return loops.Epoch(stacks, self._take(last), len(last) < min(size, rows), self._xla_pays)

    def _take(self, rows: Any) -> Tree:
        return inputs.cast(None, trees.take_rows(self._arrays, rows))
