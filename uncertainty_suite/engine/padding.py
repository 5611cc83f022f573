"""Which positions of a sequence are real, and which only fill it up."""

from collections.abc import Callable, Mapping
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

    The outputs may no longer carry it, since Keras drops a mask at any convolution, and in version
    3.16 at any recurrent layer.
    """
    for layer in all_layers(model):
        masks_zero = isinstance(layer, keras.layers.Embedding) and layer.mask_zero
        if masks_zero or isinstance(layer, keras.layers.Masking):
            fitting = [x for x in trees.leaves(tensors) if len(x.shape) == (2 if masks_zero else 3)]
            if len(fitting) > 1:
                fitting = _sequences_among(fitting, model, layer, tensors)
            if len(fitting) == 1 and "string" not in str(fitting[0].dtype):
                return {layer.name: layer.compute_mask(fitting[0])}
    return {}


def _sequences_among(
    candidates: list[Any], model: keras.Model, masking: keras.Layer, tensors: Tree
) -> list[Any]:
    """The input that the layer `masking` reads, and other inputs that could be mistaken for it.

    This sets tokens apart from features of the whole row. A second sequence that may be as long
    stays among the candidates, since the first one's mask must not be put on its positions.
    """
    graph, leaves = internals.graph_of(model), trees.leaves(tensors)
    if graph is None or len(graph.inputs) != len(leaves):  # only types and lengths can tell
        is_embedding = isinstance(masking, keras.layers.Embedding)
        tokens = [x for x in candidates if is_embedding and _is_integer(x) and x.shape[1] != 1]
        return tokens or candidates

    def read_by(is_wanted: Callable[[keras.Layer], bool]) -> set[int]:
        """The ids of the symbolic tensors that go to such a layer, or to one that holds it."""
        return {
            id(x)
            for node in internals.nodes(graph)
            if isinstance(node.operation, keras.Layer)
            and any(map(is_wanted, all_layers(node.operation)))
            for x in node.input_tensors
        }

    masked = read_by(lambda layer: layer is masking)
    embedded = read_by(lambda layer: isinstance(layer, keras.layers.Embedding))
    rank = len(candidates[0].shape)
    pairs = [
        (x, symbol)
        for x, symbol in zip(leaves, graph.inputs, strict=True)
        if len(x.shape) == len(symbol.shape) == rank
    ]
    lengths = [symbol.shape[1] for _, symbol in pairs if id(symbol) in masked]

    def is_sequence(symbol: keras.KerasTensor) -> bool:
        has_positions = rank == 3 or _is_integer(symbol) or id(symbol) in embedded
        length = symbol.shape[1]
        may_be_as_long = length in (None, *lengths) or (None in lengths and length > 1)
        return id(symbol) in masked or (has_positions and may_be_as_long)

    return [x for x, symbol in pairs if is_sequence(symbol)] if lengths else candidates


def _is_integer(tensor: Any) -> bool:
    return "int" in keras.backend.standardize_dtype(tensor.dtype)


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
    has_tokens = any(_is_integer(x) and not name.endswith("mask") for name, x in sequences.items())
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
