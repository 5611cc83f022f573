"""The last layer of a model whose logits or values are linear in that layer's weights."""

from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from keras import ops

from uncertainty_suite.core import trees
from uncertainty_suite.core.trees import Tree
from uncertainty_suite.engine import backend, heads, routes
from uncertainty_suite.engine.layout import kernel_and_bias, study
from uncertainty_suite.engine.network import Network
from uncertainty_suite.engine.randomness import Watcher
from uncertainty_suite.engine.taps import OUTPUT, Point, Tap, forward_of
from uncertainty_suite.quantifiers import Head

_BY_LINK = {"softmax": Head.SOFTMAX, "sigmoid": Head.SIGMOID, "log_softmax": Head.LOGITS}
_FAR = 1000.0
_NOT_LINEAR = (
    "Expected a model with one output and a linear head: a Dense layer that gives one vector for "
    "each input, with nothing but a softmax or a sigmoid after it. Pass the part that ends in such "
    "a layer, as in keras.Model(model.inputs, model.get_layer(name).output); or use dropout, an "
    "ensemble or an AugmentedModel."
)


class LinearHead:
    """Reads that layer's inputs and outputs. Get it with `LinearHead.of`, which checks the model.

    Attributes:
        link: What follows the layer: "softmax", "sigmoid", "log_softmax", or "logits" for nothing.
        width: The number of features, with a last one that is always 1 if there is a bias.
        units: The number of outputs.
        output_shape: The shape in which the model gives those for one input.
    """

    def __init__(self, network: Network) -> None:
        network.require_route()
        layout = network.cached("layouts", lambda: study(network))[Head.LOGITS]
        if layout.head is None or layout.features is None or layout.link is None:
            raise ValueError(_NOT_LINEAR)
        self._network, self._layer = network, layout.head
        self._taps = [Tap(layout.features, "mean"), Tap(layout.logits, "flat")]
        self._channels_first = layout.channels_first
        self._has_bias = getattr(layout.head, "bias", None) is not None
        self.link, self.units, self.output_shape = layout.link, layout.units, layout.shapes[OUTPUT]
        if self.link == "softmax" and self.units == 1:  # on rows where a sigmoid gave 1
            self.link = "sigmoid"
        self.width = len(kernel_and_bias(layout.head)[0]) + self._has_bias
        before = Point(layout.features.path, "linear")
        before = before if before in layout.shapes else Point(before.path)
        if before != layout.logits and not self._passes_on(before):
            raise ValueError(_NOT_LINEAR)

    @classmethod
    def of(cls, network: Network) -> "LinearHead":
        """The linear head of a network that has opened some input."""
        return network.cached("linear head", lambda: cls(network))

    def reader(self) -> Callable[[Tree], tuple[Any, Any]]:
        """The function from a program's inputs to the features, and the logits or values."""
        forward = forward_of(self._network, self._taps, self._channels_first)

        def read(tensors: Tree) -> tuple[Any, Any]:
            features, outputs = forward(tensors)
            if self._has_bias:
                features = ops.concatenate([features, ops.ones_like(features[:, :1])], axis=1)
            return features, outputs

        return read

    def squared_weights(self) -> float:
        """The sum of the squares of the layer's weights, as they are now."""
        return sum(float(np.square(x, dtype=float).sum()) for x in kernel_and_bias(self._layer))

    def meaning(
        self, model: keras.Model, from_logits: bool | None, multi_label: bool | None, targets: Any
    ) -> Head:
        """What the outputs are, by `Head.decide`; `from_logits=False` says a regressor's values."""
        if self.link in _BY_LINK:
            return _BY_LINK[self.link]
        head = self._network.heads(model)
        if not any(each.are_logits or each is Head.VALUES for each in trees.leaves(head)):
            is_told = heads.is_regression_loss(getattr(model, "loss", None))
            head = Head.VALUES if is_told else Head.LINEAR
        targets = None if targets is None else trees.to_numpy(targets)
        no_rows = np.empty((0, self.units))
        head = trees.leaves(head)[0].decide(from_logits, multi_label, targets, no_rows)
        if head is Head.LINEAR:
            raise ValueError(
                "The model's outputs could be logits or a regressor's values: it ends in neither a "
                "softmax nor a sigmoid, and has no loss that tells. Pass the targets, or "
                "from_logits=True or False."
            )
        return head if head.are_logits else Head.VALUES

    def _passes_on(self, point: Point) -> bool:
        """Whether values at this point reach the logits unchanged.

        It is tried with large values of both signs, since the example's may pass a ReLU by chance.
        """
        forward = forward_of(
            self._network, [self._taps[1], Tap(point, "flat")], self._channels_first
        )
        example = trees.map_leaves(lambda x: trees.pad_rows(x[:1], 2), self._network.example)
        far = np.array([_FAR, -_FAR], "float32")

        def replaced(x: Any) -> Any:
            return ops.zeros_like(x) + ops.cast(far.reshape(-1, *[1] * (len(x.shape) - 1)), x.dtype)

        with Watcher():
            found, _ = forward(
                backend.to_tensors(self._network.prepare(example)), {point: replaced}
            )
        wanted = np.repeat(far[:, None], self.units, axis=1)
        return routes.agree(trees.to_numpy(found), wanted, 0.01)
