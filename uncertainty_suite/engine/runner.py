"""Run a function of a model on batches: compiled once, in pieces that suit the hardware."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np

from uncertainty_suite.core import trees
from uncertainty_suite.core.trees import Tree
from uncertainty_suite.data import Source
from uncertainty_suite.engine import backend, inputs, internals
from uncertainty_suite.engine.views import observed_view, view

PROBE_ROWS = 83
"""The batch length with which shapes are traced: a prime, so the batch axis can be told apart."""


def element_budget() -> int:
    """How many elements the widest activation of a pass may have.

    On a CPU the best size is set by the caches, and is far below what memory allows. On a GPU,
    the compiler's temporary memory can be hundreds of times the widest activation.
    """
    return 2**25 if backend.on_accelerator() else 2**22


def rows_within_budget(width: float) -> int:
    """A batch size, a power of two, for rows whose widest activation has `width` elements."""
    return 1 << max(0, round(math.log2(element_budget() / max(width, 32))))


def widest(tensors: Tree) -> float:
    """The elements for each row of the largest among tensors traced with `PROBE_ROWS` rows."""
    shapes = [x.shape for x in keras.tree.flatten(tensors) if hasattr(x, "shape")]
    ranked = [s for s in shapes if s is not None and getattr(s, "rank", 0) is not None]
    known = [[PROBE_ROWS if n is None else n for n in s] for s in ranked]
    return max((math.prod(shape) / PROBE_ROWS for shape in known), default=0)


def computed(layer: keras.Layer, arguments: Tree, outputs: Tree) -> Tree:
    """A call's outputs; for a recurrent layer also all its steps, even if it returns the last."""
    if not isinstance(layer, keras.layers.RNN):
        return outputs
    sequences = next(filter(keras.ops.is_tensor, keras.tree.flatten(arguments)))
    width = max(sequences.shape[-1] or 0, keras.tree.flatten(outputs)[0].shape[-1] or 0)
    return outputs, keras.KerasTensor((*tuple(sequences.shape)[:-1], width))


class Runner:
    """Calls `function(inputs, *arrays, **settings)` on batches, as a compiled program.

    Args:
        model: The built model whose inputs are fed and whose weights are read, at each call.
        function: Made of `keras.ops` and views of `model`; by default, a plain view. Each tensor
            that it returns has one row for each input.
    """

    def __init__(self, model: keras.Layer, function: Callable[..., Tree] | None = None) -> None:
        self._model = model
        self._program = backend.compile_function(function or view(model), model)
        self._widths: dict[tuple[int, ...], float] = {}

    def __call__(
        self,
        batch: Tree,
        *arrays: Any,
        pad_to: int | None = None,
        tags: Tree = None,
        **settings: Any,
    ) -> Tree:
        """Return NumPy arrays for a batch of NumPy arrays.

        Args:
            batch: The inputs, which are checked and cast.
            arrays: Further arguments, whose values may change with no new compiling.
            pad_to: The batch size of the job, so that its last batch needs no program of its own.
            tags: Arrays with one row for each input. The function then gets `(inputs, tags)`.
            settings: Hashable arguments; each new value compiles again.
        """
        prepared = self.prepare(batch) if tags is None else (self.prepare(batch), tags)
        rows = trees.count_rows(prepared)
        padded = max(rows, 1)
        if self._program.compiles_each_shape:
            padded = max(padded, pad_to or 1 << (padded - 1).bit_length())
        prepared = trees.map_leaves(lambda array: inputs.pad_rows(array, padded), prepared)
        outputs = self._program(prepared, *arrays, **settings)
        return outputs if padded == rows else trees.take_rows(outputs, slice(rows))

    def batches(
        self, source: Source, size: int, handles_nan: bool = False
    ) -> Iterator[tuple[Tree, np.ndarray, int | None]]:
        """Yield each prepared batch, which of its rows are finite, and the `pad_to` for it.

        Unless the model `handles_nan`, zeros stand in for NaN and infinity, on which an embedding
        would fail for the whole batch.
        """
        pad_to = None
        for batch in source.batches(size):
            batch = inputs.select(self._model, batch)
            valid = trees.finite_rows(batch)
            if not (handles_nan or valid.all()):
                batch = trees.map_leaves(inputs.without_nan, batch)
            pad_to = size if len(valid) == size else pad_to
            yield inputs.cast(self._model, batch), valid, pad_to

    def prepare(self, batch: Tree) -> Tree:
        """The batch in the structure and types that the model takes."""
        return inputs.prepare(self._model, batch)

    def batch_size(self, source: Source) -> int:
        """How many rows of `source` to take at a time for one plain pass of the model."""
        if source.example is None:
            return 1
        example = self.prepare(source.example)
        key = size_class(example)
        if key not in self._widths:
            self._widths[key] = self._measure(example)
        return rows_within_budget(self._widths[key])

    def _measure(self, example: Tree) -> float:
        probe = inputs.symbolic(example, PROBE_ROWS)
        widths = [widest(probe)]
        measured = observed_view(self._model, lambda *call: widths.append(widest(computed(*call))))
        internals.trace_shapes(measured, probe)
        return max(widths)


def size_class(example: Tree) -> tuple[int, ...]:
    """Equal for inputs whose axes differ by under a factor of two, which can share a batch size."""
    return tuple(n.bit_length() for leaf in trees.leaves(example) for n in leaf.shape[1:])
