"""Fit a user's input to what a model declares."""

from collections.abc import Mapping
from typing import Any

import keras
import numpy as np

from uncertainty_suite.core import trees
from uncertainty_suite.core.trees import Tree
from uncertainty_suite.data.source import fits
from uncertainty_suite.engine import internals

_ANY_LENGTH = 32  # tried for an axis of free length


def row_shapes(model: keras.Layer) -> Tree:
    """The shape of one row of each input, by name or in a list; None if the model does not say."""
    if (graph := internals.graph_of(model)) is not None:
        return {name: tensor.shape[1:] for name, tensor in named_inputs(graph).items()}
    shape = (model.get_build_config() or {}).get("input_shape")
    if isinstance(shape, Mapping):
        return {name: _any_lengths(each) for name, each in shape.items()}
    if not shape:
        return None
    return list(map(_any_lengths, shape if isinstance(shape[0], list | tuple) else [shape]))


def select(model: keras.Layer | None, batch: Tree) -> Tree:
    """The arrays of `batch` that the model reads, in its structure and checked for shape."""
    graph = internals.graph_of(model)
    if graph is None:
        return batch
    structure = internals.graph_inputs(graph)
    is_single = isinstance(batch, np.ndarray) and isinstance(structure, keras.KerasTensor)
    if is_single and batch.shape[1:] == structure.shape[1:]:
        return batch
    declared = named_inputs(graph)
    if isinstance(batch, Mapping) and all(name in batch for name in declared):
        arrays = [batch[name] for name in declared]
    else:
        unsorted = isinstance(structure, Mapping) and list(structure) != sorted(structure)
        if unsorted and not isinstance(batch, Mapping):
            raise ValueError(
                f"Expected the model's inputs {list(structure)} by name, got a "
                f"{type(batch).__name__}, whose order would be ambiguous. Pass a dict, or on the "
                "command line NAME=FILE."
            )
        arrays = keras.tree.flatten(batch)
        nested = isinstance(batch, Mapping) and any(map(keras.tree.is_nested, batch.values()))
        if len(arrays) != len(declared) or (isinstance(batch, Mapping) and not nested):
            got = f"the keys {list(batch)}" if isinstance(batch, Mapping) else len(arrays)
            remedy = "Pass the inputs alone, with all rows of an input in one array."
            if isinstance(batch, Mapping) and not nested:
                remedy = f"Add {[name for name in declared if name not in batch]}."
            raise ValueError(
                f"Expected one array for each of the model's inputs {list(declared)}, got {got}. "
                + remedy
            )
    for (name, tensor), array in zip(declared.items(), arrays, strict=True):
        if array is not None and not fits(array.shape[1:], tensor.shape[1:]):
            one_row = array.ndim < len(tensor.shape) and fits(array.shape[1:], tensor.shape[2:])
            remedy = "For one input, pass x[None]." if one_row else "Reshape the data to match."
            raise ValueError(
                f"Expected rows of shape {tensor.shape[1:]} for the input {name!r}, "
                f"got rows of shape {array.shape[1:]}. {remedy}"
            )
    return keras.tree.pack_sequence_as(structure, arrays)


def cast(model: keras.Layer | None, inputs: Tree) -> Tree:
    """Give selected inputs the model's types; floats become `floatx` where it declares none."""
    graph = internals.graph_of(model)
    if graph is None:
        return trees.map_leaves(lambda array: _cast(array, None), inputs)
    return trees.map_leaves(
        lambda array, tensor: _cast(array, tensor.dtype, tensor.name),
        inputs,
        internals.graph_inputs(graph),
    )


def prepare(model: keras.Layer | None, batch: Tree) -> Tree:
    """The batch in the structure and types that the model takes."""
    return cast(model, select(model, batch))


def symbolic(inputs: Tree, rows: int | None) -> Tree:
    """Symbolic tensors with the types and row shapes of `inputs`."""

    def like(array: np.ndarray) -> keras.KerasTensor:
        dtype = "string" if array.dtype.kind in "OSU" else array.dtype.name
        return keras.KerasTensor((rows, *array.shape[1:]), dtype)

    return trees.map_leaves(like, inputs)


def made_up_row(model: keras.Layer) -> Tree:
    """A batch of one input of the shapes that the model declares; None if it declares none."""
    if (graph := internals.graph_of(model)) is not None:
        declared = internals.graph_inputs(graph)
        return trees.map_leaves(lambda x: blank_row(x.shape[1:], x.dtype), declared)

    def like(shape: Any) -> Tree:
        if isinstance(shape, Mapping):
            return {name: like(each) for name, each in shape.items()}
        is_nested = isinstance(shape[0], list | tuple | Mapping)
        return [*map(like, shape)] if is_nested else blank_row(shape[1:], keras.config.floatx())

    shape = (model.get_build_config() or {}).get("input_shape")
    return like(shape) if shape else None


def blank_row(shape: Any, dtype: str) -> np.ndarray:
    """A batch of one input that any model accepts."""
    shape = (1, *(n or _ANY_LENGTH for n in shape))
    return np.full(shape, "a", object) if dtype == "string" else np.ones(shape, dtype)


def without_nan(array: np.ndarray) -> np.ndarray:
    """Zeros in place of NaN and infinity."""
    return np.nan_to_num(array, posinf=0, neginf=0) if array.dtype.kind == "f" else array


def named_inputs(graph: internals.Functional) -> dict[str, keras.KerasTensor]:
    """The symbolic inputs in their flattened order, by the keys or names that users give them."""
    declared = internals.graph_inputs(graph)
    if isinstance(declared, Mapping) and not any(map(keras.tree.is_nested, declared.values())):
        keys = {id(tensor): key for key, tensor in declared.items()}
        return {keys[id(tensor)]: tensor for tensor in graph.inputs}
    return {tensor.name: tensor for tensor in graph.inputs}


def _any_lengths(shape: Any) -> tuple[None, ...]:
    return (None,) * (len(shape) - 1)


def _cast(array: np.ndarray, dtype: str | None, name: str = "") -> np.ndarray:
    if dtype == "string" or array.dtype.kind in "OSU":
        if dtype not in (None, "string"):
            raise TypeError(
                f"Expected numbers for the input {name!r}, got text such as "
                f"{array.flat[0] if array.size else ''!r}. Encode or drop the columns that hold it."
            )
        text = array.astype(object)
        return np.where(trees.is_text(text), text, "")
    if dtype is None:
        dtype = keras.config.floatx() if array.dtype.kind in "fV" else array.dtype.name
    with np.errstate(over="ignore"):
        return np.ascontiguousarray(array if "float" in dtype else without_nan(array), dtype)
