"""Which positions of a sequence are real, and which only fill it up."""

from collections.abc import Mapping
from typing import Any

import keras
from keras import ops

from uncertainty_suite.core import trees
from uncertainty_suite.core.trees import Tree
from uncertainty_suite.engine import inputs, internals


def input_masks(model: keras.Model, tensors: Tree) -> dict[str, Any]:
    """Those inputs of shape `(rows, positions)` that mark padding, by name.

    Transformers get such an input, which need not travel as a Keras mask. It is called
    `padding_mask` or `attention_mask`; or has any name that ends in `mask`, beside token numbers.
    """
    graph, leaves = internals.graph_of(model), trees.leaves(tensors)
    if isinstance(tensors, Mapping):
        named = {str(key): value for key, value in tensors.items() if ops.is_tensor(value)}
    elif graph is not None and len(graph.inputs) == len(leaves):
        named = dict(zip(map(str, inputs.named_inputs(graph)), leaves, strict=True))
    else:
        return {}
    sequences = {name.lower(): x for name, x in named.items() if len(x.shape) == 2}
    has_tokens = any(
        "int" in keras.backend.standardize_dtype(x.dtype) and not name.endswith("mask")
        for name, x in sequences.items()
    )
    endings = ("mask",) if has_tokens else ("padding_mask", "attention_mask")
    return {name: x for name, x in sequences.items() if name.endswith(endings)}


def mask_of(tensor: Any, masks: Mapping[str, Any], path: str = "") -> Any:
    """Booleans for all axes of `tensor` but the last, True at real positions; or None.

    Of an encoder's and a decoder's `masks`, the one that the layer's `path` names is taken;
    for the outputs, the decoder's.
    """
    rank, own = len(tensor.shape), internals.get_mask(tensor)
    if rank > 2 and own is not None and len(own.shape) == rank - 1:
        return ops.cast(own, "bool")
    fitting = [name for name, x in masks.items() if rank == 3 and x.shape[1] == tensor.shape[1]]
    side = path or "decoder"
    if not fitting:
        return None
    return ops.cast(masks[max(fitting, key=lambda name: name.split("_")[0] in side)], "bool")


def of_outputs(model: keras.Model, entered: Tree, outputs: Tree, samples: int = 1) -> list[Any]:
    """`mask_of` each of the flattened outputs, which have `samples` rows for each input."""
    masks = input_masks(model, entered)

    def one(output: Any) -> Any:
        own = mask_of(output, {})
        return mask_of(output, masks) if own is None else own[::samples]

    return [*map(one, trees.leaves(outputs))]
