"""Batches of NumPy arrays from any input that Keras takes."""

import itertools
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from numbers import Number
from typing import Any

import numpy as np

from uncertainty_suite.core import streams, trees
from uncertainty_suite.core.checks import check_count
from uncertainty_suite.core.trees import Tree

Shape = tuple[int | None, ...]
Pair = tuple[Tree, Tree]  # inputs, and their labels or None

KERAS_BATCH_SIZE = 32
"""The rows of a step in Keras, when no `batch_size` is given."""
_FIRST_ROWS = 3


class Source:
    """An input, read chunk by chunk. A stream can be read once, arrays any number of times.

    Args:
        x: Arrays (NumPy, memory-mapped, HDF5, pandas, sparse, tensors), alone or in a list or
            dict; one row as a dict of scalars; or a stream (`tf.data`, `PyDataset`, PyTorch
            loader, generator) of `x`, `(x, y)` or `(x, y, weights)`.
        steps: How many batches to read, as in Keras.
        shapes: The shape of one row of each model input, which tells a stream of single rows from
            a stream of batches. If it names them, a DataFrame's columns are taken by those names.
        rows_per_step: How many rows make a step, for input that does not come in batches.

    Attributes:
        rows: How many rows there are, if that is known before reading.
        example: A batch that holds only the first row. It is an empty batch for empty arrays, and
            None for an empty stream.
        first_labels: Returns the labels of a stream's first batch, or None.
    """

    def __init__(
        self,
        x: Any,
        steps: int | None = None,
        shapes: Tree = None,
        rows_per_step: int = KERAS_BATCH_SIZE,
    ) -> None:
        if steps is not None:
            check_count("steps", steps)
        self.rows: int | None = None
        self._stream: Iterator[Pair] | None = None
        self._arrays = None
        self._consumed = False
        self.first_labels: Callable[[], Tree] = lambda: None
        if type(x) is not np.ndarray and streams.is_stream(x):
            stream = _open_stream(x, steps, shapes, rows_per_step)
            first = next(stream, None)
            self._stream = stream if first is None else itertools.chain([first], stream)
            self._first = first and trees.take_rows(first[0], slice(_FIRST_ROWS))
            self.example = trees.take_rows(self._first, slice(1))
            self.first_labels = first[1] if first else self.first_labels
        else:
            self._arrays = _as_arrays(_one_row(x) if _is_record(x) else _by_column(x, shapes))
            self.rows = _common_rows(self._arrays)
            if steps is not None:
                self.rows = min(self.rows, steps * rows_per_step)
            self.example = self._slice(0, min(1, self.rows))

    def first_rows(self) -> Tree:
        """A batch of the first few rows, which uses up nothing of a stream."""
        return (
            self._first
            if self._arrays is None
            else self._slice(0, min(_FIRST_ROWS, self.rows or 0))
        )

    def batches(self, size: int | None) -> Iterator[Tree]:
        """Yield the inputs, `size` rows at a time. Empty arrays give one empty batch.

        With None, a stream's batches stay as they come, and arrays are one batch.
        """
        return (x for x, _ in self._pairs(size, labels=False))

    def labelled(self, size: int | None) -> Iterator[Pair]:
        """Yield `(x, y)`, where `y` is None unless the stream has labels."""
        return self._pairs(size, labels=True)

    def _pairs(self, size: int | None, labels: bool) -> Iterator[Pair]:
        if size is not None:
            check_count("batch_size", size)
        if self._stream is None:
            rows = self.rows or 0
            size = size or max(rows, 1)
            starts = range(0, max(rows, 1), size)
            return ((self._slice(start, min(start + size, rows)), None) for start in starts)
        if self._consumed:
            raise RuntimeError("This stream has been read already. Make a new Source.")
        self._consumed = True
        pairs = ((x, y() if labels else None) for x, y in self._stream)
        return pairs if size is None else _rebatch(pairs, size)

    def _slice(self, start: int, stop: int) -> Tree:
        return trees.map_leaves(
            lambda x: trees.to_numpy((x.iloc if hasattr(x, "iloc") else x)[start:stop]),
            self._arrays,
        )


def _is_record(x: Any) -> bool:
    """Whether `x` is one row, as a dict with a number or a text for each name."""
    return isinstance(x, Mapping) and bool(x) and all(map(_is_scalar, x.values()))


def _is_scalar(value: Any) -> bool:
    return value is None or np.isscalar(value) or getattr(value, "shape", None) == ()


def _one_row(record: Mapping[Any, Any]) -> dict[Any, np.ndarray]:
    return {name: trees.to_numpy(value)[None] for name, value in record.items()}


def _by_column(x: Any, shapes: Tree) -> Any:
    """A DataFrame as a dict of its columns, if the model has a named input for each; else `x`."""
    is_named = isinstance(shapes, Mapping) and all(
        shape in ((), (1,), (None,)) for shape in shapes.values()
    )
    if not (hasattr(x, "columns") and is_named):
        return x
    missing = [name for name in shapes if name not in x.columns]
    if missing and len(shapes) > 1:
        raise ValueError(
            f"Expected a column for each of the model's inputs, but {missing} are not among "
            f"{list(x.columns)}. Rename or add them."
        )
    return x if missing else {name: x[name] for name in shapes}


def _holds_arrays(x: Any) -> bool:
    """Whether a list is one array for each input of a model, and not the rows of one array."""
    if isinstance(x, list | tuple):
        return any(map(_holds_arrays, x[:2]))
    return isinstance(x, Mapping) or (streams.is_array(x) and len(x.shape) > 0)


def _as_arrays(x: Any) -> Tree:
    """The structure of `x`, with leaves that can be sliced by rows."""
    if type(x) is np.ndarray and x.ndim:
        return x
    if isinstance(x, Mapping):
        return {key: _as_arrays(value) for key, value in x.items()}
    if isinstance(x, list | tuple):
        if not _holds_arrays(x):
            return trees.to_numpy(x)
        parts = [None if part is None else _as_arrays(part) for part in x]
        return parts if isinstance(x, list) else tuple(parts)
    _refuse_ragged(x)
    if not streams.is_array(x) or len(x.shape) == 0:
        hint = " Load the file first." if isinstance(x, str | os.PathLike) else ""
        raise TypeError(
            "Expected arrays with one row for each input, a data set or a generator, "
            f"got {type(x).__name__}.{hint}"
        )
    if hasattr(x, "tocsr"):
        return x.tocsr()
    return x if hasattr(x, "__getitem__") else trees.to_numpy(x)


def _common_rows(arrays: Tree) -> int:
    lengths = [leaf.shape[0] for leaf in trees.leaves(arrays)]
    if len(set(lengths)) != 1:
        raise ValueError(
            f"Expected arrays with the same number of rows, got {lengths[:8]}. "
            "Each array needs one row for each input. For a single input, pass array[None] of each."
        )
    return lengths[0]


def _open_stream(x: Any, steps: int | None, shapes: Tree, rows_per_step: int) -> Iterator[Pair]:
    """Yield batches `(x, y)`, where `y()` reads the labels, which most callers never need."""
    if steps is None and streams.is_endless(x):
        raise ValueError("This data set never ends. Pass steps=, the number of batches to read.")
    elements = _py_dataset_batches(x) if streams.is_py_dataset(x) else iter(x)
    first = next(elements, None)
    if first is None:
        return
    elements = itertools.chain([first], elements)
    inputs, label = _unpack(first)
    one_label = isinstance(label, Number) or getattr(label, "shape", None) == ()
    single = (one_label and shapes is None) or _is_single_row(
        _copy(_by_column(inputs, shapes)), shapes
    )
    if single and steps is not None:
        steps *= rows_per_step
    if single and streams.is_tf_data(x) and _has_fixed_shapes(x):  # far faster than a row at a time
        elements, single, steps = iter(x.take(steps or -1).batch(256)), False, None

    def read(part: Any) -> Tree:
        return trees.map_leaves(lambda leaf: leaf[None], _copy(part)) if single else _copy(part)

    for element in itertools.islice(elements, steps):
        inputs, labels = _unpack(element)
        batch = read(_by_column(inputs, shapes))
        _common_rows(batch)
        yield batch, lambda labels=labels: read(labels)


def _has_fixed_shapes(dataset: Any) -> bool:
    return all(spec.shape.is_fully_defined() for spec in trees.leaves(dataset.element_spec))


def _py_dataset_batches(dataset: Any) -> Iterator[Any]:
    """Yield one epoch in order, loaded ahead by as many threads as the data set has `workers`."""
    indices = itertools.count() if dataset.num_batches is None else range(dataset.num_batches)
    dataset.on_epoch_begin()
    if dataset.workers > 1 and not dataset.use_multiprocessing:
        with ThreadPoolExecutor(dataset.workers) as pool:
            loading = (pool.submit(dataset.__getitem__, index) for index in indices)
            ahead = deque(itertools.islice(loading, dataset.max_queue_size))
            while ahead:
                ahead.extend(itertools.islice(loading, 1))
                yield ahead.popleft().result()
    else:
        yield from (dataset[index] for index in indices)
    dataset.on_epoch_end()


def _unpack(element: Any) -> tuple[Any, Any]:
    if not isinstance(element, list | tuple):
        return element, None
    if not 1 <= len(element) <= 3:
        raise ValueError(
            f"Expected each batch to be x, (x, y) or (x, y, weights), got {len(element)} parts. "
            "Give a model's several inputs as ((x1, x2, ...),) or as a dict."
        )
    return element[0], element[1] if len(element) > 1 else None


def _copy(part: Any) -> Tree:
    """NumPy arrays of our own, since a generator may fill the same buffer again."""
    if isinstance(part, Mapping):
        return {key: _copy(value) for key, value in part.items()}
    if isinstance(part, list | tuple) and (isinstance(part, tuple) or _holds_arrays(part)):
        return [*map(_copy, part)] if isinstance(part, list) else (*map(_copy, part),)
    if streams.is_per_replica(part):
        return trees.join_rows(map(_copy, part.values))
    _refuse_ragged(part)
    return None if part is None else np.array(trees.to_numpy(part))


def _refuse_ragged(x: Any) -> None:
    if streams.is_array(x) and streams.is_ragged(x):
        raise TypeError("Expected dense inputs, got a ragged tensor. Pad it with .to_tensor().")


def _is_single_row(element: Tree, shapes: Tree) -> bool:
    """Whether an element of a stream lacks the batch axis."""
    found = [leaf.shape for leaf in trees.leaves(element)]
    if () in found:
        return True
    if shapes is None:
        return False
    if isinstance(element, Mapping) and isinstance(shapes, Mapping):
        pairs = [(element[key].shape, shapes[key]) for key in shapes if key in element]
    else:
        declared = list(shapes.values()) if isinstance(shapes, Mapping) else shapes
        pairs = list(zip(found, declared, strict=False))
    for loose in (False, True):
        if all(fits(shape[1:], wanted, loose) for shape, wanted in pairs):
            return False
        if all(fits(shape, wanted, loose) for shape, wanted in pairs):
            return True
    return False


def fits(shape: Shape, declared: Shape, loose: bool = True) -> bool:
    """Whether a row has the declared shape; if `loose`, but for a last axis of length 1."""
    if loose and len(shape) == len(declared) + 1 and shape[-1] == 1:
        shape = shape[:-1]
    elif loose and len(declared) == len(shape) + 1 and declared[-1] == 1:
        declared = declared[:-1]
    return len(shape) == len(declared) and all(
        wanted in (None, length) for length, wanted in zip(shape, declared, strict=True)
    )


def _rebatch(pairs: Iterable[Pair], size: int) -> Iterator[Pair]:
    """Cut and join batches to `size` rows. A change of shape ends a batch early."""
    for _, run in itertools.groupby(pairs, lambda p: [x.shape[1:] for x in trees.leaves(p)]):
        held: list[Pair] = []
        rows = 0
        for pair in run:
            held.append(pair)
            rows += trees.count_rows(pair)
            if rows >= size:
                joined, whole = trees.join_rows(held), rows - rows % size
                for part in trees.row_slices(whole, size):
                    yield trees.take_rows(joined, part)
                held, rows = [trees.take_rows(joined, slice(whole, None))], rows - whole
        if rows:
            yield trees.join_rows(held)
