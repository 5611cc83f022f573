"""Which positions of a sequence are real, and which only fill it up."""

from collections.abc import Mapping
from typing import Any

import keras
from keras import ops

from uncertainty_suite.core import trees
from uncertainty_suite.core.trees import Tree
from uncertainty_suite.engine import inputs, internals
from uncertainty_suite.engine.views import all_layers


def input_masks(model: keras.Model, tensors: Tree) -> dict[str, Any]:
    """What the inputs show of padding, as tensors `(rows, positions)` by name."""
    return _mask_inputs(model, tensors) or _first_keras_mask(model, tensors)


def _first_keras_mask(model: keras.Model, tensors: Tree) -> dict[str, Any]:
    """The mask of the model's `Masking` or `Embedding(mask_zero=True)`, made from the inputs.

    The outputs may no longer carry it, since Keras drops a mask at any convolution.
    """
    for layer in all_layers(model):
        masks_zero = isinstance(layer, keras.layers.Embedding) and layer.mask_zero
        if masks_zero or isinstance(layer, keras.layers.Masking):
            fitting = [x for x in trees.leaves(tensors) if len(x.shape) == (2 if masks_zero else 3)]
            if len(fitting) == 1 and "string" not in str(fitting[0].dtype):
                return {layer.name: layer.compute_mask(fitting[0])}
    return {}


def _mask_inputs(model: keras.Model, tensors: Tree) -> dict[str, Any]:
    """Transformers get an input that marks padding, which need not travel as a Keras mask.

    It is called `padding_mask` or `attention_mask`; or has any name that ends in `mask`, beside
    token numbers.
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
    mask = ops.cast(masks[max(fitting, key=lambda name: name.split("_")[0] in side)], "bool")
    return mask if isinstance(tensor.shape[1], int) else _if_as_long(mask, ops.shape(tensor)[1])


def _if_as_long(mask: Any, length: Any) -> Any:
    """`mask` if it turns out to have this length when the graph runs, and otherwise all True."""
    own = ops.shape(mask)[1]
    fitted = ops.take(ops.cast(mask, "int32"), ops.minimum(ops.arange(length), own - 1), axis=1)
    return ops.logical_or(fitted > 0, ops.not_equal(own, length))


def of_outputs(model: keras.Model, entered: Tree, outputs: Tree, samples: int = 1) -> list[Any]:
    """`mask_of` each of the flattened outputs, which have `samples` rows for each input."""
    masks = input_masks(model, entered)

    def one(output: Any) -> Any:
        own = mask_of(output, {})
        return mask_of(output, masks) if own is None else own[::samples]

    return [*map(one, trees.leaves(outputs))]
