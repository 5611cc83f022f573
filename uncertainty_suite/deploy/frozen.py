"""A model as a TensorFlow graph that captures nothing, for ONNX."""

import functools
from typing import Any

import keras
import numpy as np

from uncertainty_suite.core import trees
from uncertainty_suite.core.trees import Tree
from uncertainty_suite.engine import all_layers, internals

_WITH_TABLES = keras.layers.StringLookup, keras.layers.IntegerLookup, keras.layers.TextVectorization


class Frozen(keras.Layer):
    """Runs a model with constants in place of its weights and of all tensors that it holds.

    The converter takes any tensor that a graph has captured, such as the mean that a
    `Normalization` was given, for one more input.

    Raises:
        ValueError: If a layer has a lookup table, which cannot become a constant.
    """

    def __init__(self, model: keras.Model) -> None:
        for layer in all_layers(model):
            if isinstance(layer, _WITH_TABLES):
                raise ValueError(
                    f"An ONNX export cannot hold the lookup table of the {type(layer).__name__} "
                    f"layer {layer.name!r}. Export a SavedModel; or move that layer out of the "
                    "model, convert or fit again on its outputs, and look up where the file is "
                    "served."
                )
        _teach_converter_log1p()
        super().__init__(autocast=False)
        self.model, self.built = model, True
        # An export traces `call` several times, and freezing is the slow part.
        self._frozen_for = functools.cache(functools.partial(_freeze, model))

    def compute_output_spec(self, inputs: Tree) -> Any:
        return self.model.compute_output_spec(inputs)

    def call(self, inputs: Tree) -> Tree:
        import tensorflow as tf

        if tf.executing_eagerly():
            return self.model(inputs)
        tensors = trees.leaves(inputs)
        with tf.init_scope():
            specs = tuple(tf.TensorSpec(x.shape, x.dtype) for x in tensors)
            frozen = self._frozen_for(specs)
        return trees.shaped_like(dict(self.model.output), frozen(*tensors))


def _freeze(model: keras.Model, specs: tuple[Any, ...]) -> Any:
    """The model as a function from a flat list of such tensors to a flat list of outputs."""
    import tensorflow as tf
    from tf2onnx.tf_loader import convert_variables_to_constants_v2

    def flat(*tensors: Any) -> list[Any]:
        return trees.leaves(model(trees.shaped_like(internals.graph_inputs(model), tensors)))

    graph = tf.function(flat, autograph=False).get_concrete_function(*specs)
    return convert_variables_to_constants_v2(
        graph, lower_control_flow=False, aggressive_inlining=True
    )


@functools.cache
def _teach_converter_log1p() -> None:
    """tf2onnx lacks `Log1p`, which log-probabilities need, and so do many models of tables."""
    from tf2onnx.handler import tf_op

    if not any("Log1p" in known for opsets in tf_op.get_opsets().values() for known in opsets):
        tf_op("Log1p").register_compat_handler(_log1p_in_onnx, version=11)


def _log1p_in_onnx(graph: Any, node: Any, **_: Any) -> None:
    """Replace the node by log(u) · x / (u − 1), with u = 1 + x, which stays exact for a tiny x."""
    from tf2onnx import utils

    def op(kind: str, *inputs: str) -> str:
        return graph.make_node(kind, list(inputs)).output[0]

    x = node.input[0]
    dtype = utils.map_onnx_to_numpy_type(graph.get_dtype(x))
    one = graph.make_const(utils.make_name("one"), np.ones((), dtype)).output[0]
    u = op("Add", one, x)
    rounded = op("Sub", u, one)
    correction = op("Where", op("Equal", rounded, x), one, op("Div", x, rounded))
    node.type = "Where"
    graph.replace_inputs(node, [op("Equal", u, one), x, op("Mul", op("Log", u), correction)])
