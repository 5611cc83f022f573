"""The Keras model of a Packed-Ensemble."""

import functools
from typing import Any

import keras
from keras import ops, tree

from uncertainty_suite.core import trees
from uncertainty_suite.core.trees import Tree
from uncertainty_suite.data import Source
from uncertainty_suite.engine import internals, padding
from uncertainty_suite.engine.heads import head_of_tensor, loss_name, of_graph, with_losses
from uncertainty_suite.layers.noise import register
from uncertainty_suite.layers.packed import JoinMembers, SplitMembers
from uncertainty_suite.layers.packed.base import PackedLayer, Shape, repeat_rows
from uncertainty_suite.losses import GaussianNLL, Pinball
from uncertainty_suite.models.keras_models import KerasPredictor, traced_outputs
from uncertainty_suite.models.packed.graph import Graph, require_only_a_graph
from uncertainty_suite.models.packed.members import Ownership, count_members
from uncertainty_suite.models.predictor import Outputs, Tracer
from uncertainty_suite.models.request import Request
from uncertainty_suite.models.signatures import passes_on_to, saved_with_its_graph
from uncertainty_suite.quantifiers import Head

_ROWS = "_packed_rows"
_SUFFIX = "_ensemble"
_LOGITS = {Head.LOGITS: "softmax", Head.SIGMOID_LOGITS: "sigmoid"}


@register
class MemberMean(PackedLayer):
    """The last layer of a `PackedEnsemble`: it averages the members, which lie on the batch axis.

    The loss needs each member's outputs, and not their mean. So the layer attaches its input to the
    tensor that it returns, as Keras's softmax attaches its logits, and `rows_behind` finds it.

    Args:
        logits: "softmax" or "sigmoid" if the members give logits. Their probabilities are then
            averaged.
    """

    def __init__(
        self, num_estimators: int, axis: int = 0, logits: str | None = None, **kwargs: Any
    ) -> None:
        super().__init__(num_estimators, axis, autocast=False, **kwargs)
        self.logits = logits

    def by_member(self, rows: Any) -> Any:
        """Reshape `(members · inputs, ...)` to `(members, inputs, ...)`."""
        count, *rest = ops.shape(rows)
        return ops.reshape(rows, (self.num_estimators, count // self.num_estimators, *rest))

    def call(self, inputs: Any) -> Any:
        x = ops.cast(inputs, self.compute_dtype)
        if self.logits:
            x = ops.softmax(x) if self.logits == "softmax" else ops.sigmoid(x)
        mean = ops.mean(self.by_member(x), axis=0)
        internals.set_tensor_attr(mean, _ROWS, inputs)
        return mean

    def as_output(self, mean: Any) -> Any:
        """The mean on the scale of a member's output, which is what metrics expect."""
        if not self.logits:
            return mean
        scaled = ops.log(ops.maximum(mean, 1e-37))
        if self.logits == "sigmoid":
            scaled = scaled - ops.log(ops.maximum(1 - mean, keras.config.epsilon()))
        internals.set_mask(scaled, internals.get_mask(mean))
        return scaled

    @property
    def head(self) -> Head:
        """What the result means, for `Network.heads`."""
        if self.logits:
            return Head(self.logits)
        tensor = self.input
        while isinstance((made := internals.producer(tensor))[0], JoinMembers | SplitMembers):
            tensor = made[2][0]
        return head_of_tensor(tensor)

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        rows, *rest = input_shape
        return (rows and rows // self.num_estimators, *rest)

    def compute_mask(self, inputs: Any, previous_mask: Any = None) -> Any:
        if previous_mask is None or isinstance(previous_mask, keras.KerasTensor):
            return None
        return self.by_member(previous_mask)[0]

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"logits": self.logits}


def rows_behind(mean: Any) -> Any:
    """The members' raw outputs that a `MemberMean` averaged to give this tensor, or None."""
    return internals.get_tensor_attr(mean, _ROWS)


@register
class PackedEnsemble(KerasPredictor, internals.Functional):
    """Independent narrow networks that train and predict as one Keras model.

    `us.models.pack` makes one from an ordinary model. For a network of packed layers, call
    `PackedEnsemble(inputs, outputs)` or `PackedEnsemble(model)`: the layers are used as they are,
    and any that could mix the members is an error.

    Calling it, and `predict`, give the mean of the members' probabilities, or of their values for
    regression. The loss is the mean of the members' losses, and metrics judge the ensemble.

    >>> from uncertainty_suite.layers import PackedDense
    >>> model = PackedEnsemble(keras.Sequential([
    ...     keras.Input((3,)),
    ...     PackedDense(16, alpha=2, num_estimators=4, first=True, activation="relu"),
    ...     PackedDense(2, alpha=2, num_estimators=4, last=True, activation="softmax"),
    ... ]))
    >>> model.predict_samples([[0.1, 0.2, 0.3]]).shape
    (1, 4, 2)

    Args:
        inputs: The network's input tensors, as for `keras.Model`; or a whole Keras model.
        outputs: Its output tensors, from layers with `last=True`. Leave it out with a model.
        name: The model's name.
        from_logits: Say True if the members give logits and the loss will not say so.
        **kwargs: Those of `keras.Model`, such as `trainable`.

    Raises:
        ValueError: If a layer could mix the members, or all members start with the same weights.
    """

    @saved_with_its_graph
    def __init__(
        self,
        inputs: Any,
        outputs: Tree = None,
        name: str | None = None,
        *,
        from_logits: bool = False,
        **kwargs: Any,
    ) -> None:
        if outputs is None or not all(
            isinstance(_maker(y), MemberMean) for y in tree.flatten(outputs)
        ):
            inputs, outputs = _with_means(inputs, outputs)
        super().__init__(inputs=inputs, outputs=outputs, name=name, **kwargs)
        self.output_names = [mean.name.removesuffix(_SUFFIX) for mean in self._means()]
        self._adopt_heads([head.decide(from_logits or None) for head in self._member_heads()])

    @property
    def num_estimators(self) -> int:
        """The number of members."""
        return self._means()[0].num_estimators

    def member_outputs(self, x: Tree, training: bool = False) -> keras.KerasTensor | Tree:
        """Each member's raw outputs, for a loss in a training loop of your own.

        Args:
            x: One batch of inputs.
            training: Whether dropout and batch normalisation act as in training.

        Returns:
            A tensor of shape `(inputs, members, ...)`, or a list or dict with one for each output.
        """
        return self._samples_behind(self(x, training=training))

    def _member_heads(self) -> list[Head]:
        """What each of the members' outputs means, in the order of the outputs."""
        named = {name: head for head, name in _LOGITS.items()}
        heads = zip(self._means(), trees.leaves(with_losses(self, of_graph(self))), strict=True)
        return [named[mean.logits] if mean.logits else head for mean, head in heads]

    def _adopt_heads(self, heads: list[Head]) -> None:
        """Average probabilities for those outputs that `heads` declares to be logits."""
        for mean, head, output in zip(self._means(), heads, self.outputs, strict=True):
            if head in _LOGITS:
                mean.logits = "sigmoid" if output.shape[-1] == 1 else _LOGITS[head]

    @passes_on_to(keras.Model.compile)
    def compile(self, *args: Any, **kwargs: Any) -> None:
        """A loss with `from_logits=True` says that the members give logits."""
        super().compile(*args, **kwargs)
        for loss in tree.flatten(getattr(self, "loss", None)):
            config = loss.get_config() if "Categorical" in type(loss).__name__ else {}
            if config.get("from_logits") and config.get("axis", -1) != -1:
                raise ValueError(
                    "Expected logits with the classes last, but the loss has "
                    f"axis={config['axis']}. End the network with a softmax over that axis, or "
                    "move the classes last."
                )
        # What the new loss declares counts. Where it says nothing, what was known before stays.
        known = self._member_heads()
        for mean in self._means():
            mean.logits = None
        declared = self._member_heads()
        self._adopt_heads(known)
        self._adopt_heads(declared)

    def compile_from_config(self, config: dict[str, Any]) -> None:
        """Compile a loaded model. Keras skips this for a model that overrides `compile`."""
        self.compile(**keras.saving.deserialize_keras_object(config))
        if self.optimizer is not None:
            self.optimizer.build(self.trainable_variables)

    def compute_loss(
        self,
        x: Tree = None,
        y: Tree = None,
        y_pred: Tree = None,
        sample_weight: Tree = None,
        training: bool = True,
    ) -> Any:
        """The mean over the members of each one's loss and penalties. `y_pred` is `self(x)`."""
        if any(mean is None or rows_behind(mean) is None for mean in tree.flatten(y_pred)):
            y_pred = self(x, training=training)
        rows, members = tree.map_structure(rows_behind, y_pred), self.num_estimators
        if all(map(_is_mean_over_rows, tree.flatten(getattr(self, "loss", None)))):
            y, sample_weight = tree.map_structure(
                lambda part: repeat_rows(part, members), (y, sample_weight)
            )
            batches = [rows]
        else:
            batches = [self._member(rows, member) for member in range(members)]
        plain_loss = super().compute_loss
        losses = [plain_loss(x, y, batch, sample_weight, training) for batch in batches]
        loss = sum(losses[1:], losses[0]) / len(losses)
        if penalties := self.losses:
            for factor, penalty in self._ownership.corrections(penalties):
                loss = loss + factor * ops.cast(ops.sum(penalty), loss.dtype)
        return loss

    def compute_metrics(self, x: Tree, y: Tree, y_pred: Tree, sample_weight: Tree = None) -> Any:
        """Judge the ensemble. Where the members give logits, so does the ensemble here."""
        means = zip(self._means(), tree.flatten(y_pred), strict=True)
        y_pred = tree.pack_sequence_as(y_pred, [layer.as_output(mean) for layer, mean in means])
        return super().compute_metrics(x, y, y_pred, sample_weight)

    def run(self, source: Source, request: Request) -> Outputs:
        network = self._network(request)
        return traced_outputs(
            network, "members", lambda: network.view()._trace, source, request, self._member_heads()
        )

    def tracer(self, example: Tree, request: Request) -> Tracer:
        return lambda inputs, key: self._trace(inputs)

    def _member(self, outputs: Tree, member: int) -> Tree:
        by_member = self._means()[0].by_member

        def take(rows: Any) -> Any:
            own, mask = by_member(rows)[member], internals.get_mask(rows)
            internals.set_mask(own, None if mask is None else by_member(mask)[member])
            return own

        return tree.map_structure(take, outputs)

    @functools.cached_property
    def _ownership(self) -> Ownership:
        return Ownership(Graph(self), self.num_estimators)

    def _means(self) -> list[MemberMean]:
        return [_maker(output) for output in self.outputs]

    def _trace(self, inputs: Tree) -> tuple[Tree, None, list[Any]]:
        """The `samples`, `point` and `padding` of a chunk, as tensors."""
        means = self(inputs, training=False)
        return self._samples_behind(means), None, padding.of_outputs(self, inputs, means)

    def _samples_behind(self, means: Tree) -> Tree:
        by_member = self._means()[0].by_member
        return tree.map_structure(lambda y: ops.swapaxes(by_member(rows_behind(y)), 0, 1), means)


def _maker(tensor: Any) -> Any:
    return internals.producer(tensor)[0] if isinstance(tensor, keras.KerasTensor) else None


def add_means(outputs: Tree, members: int, names: list[str]) -> Tree:
    """End each output, which has the members on its batch axis, with their mean."""
    means = []
    for rows, name in zip(tree.flatten(outputs), names, strict=True):
        dtype = keras.backend.result_type(rows.dtype, "float32")
        means.append(MemberMean(members, name=name + _SUFFIX, dtype=dtype)(rows))
    return tree.pack_sequence_as(outputs, means)


def _with_means(inputs: Any, outputs: Tree) -> tuple[Tree, Tree]:
    if outputs is None and not isinstance(inputs, keras.Model):
        raise TypeError(
            "Expected PackedEnsemble(inputs, outputs) or PackedEnsemble(model), but got only a "
            f"{type(inputs).__name__}."
        )
    model = inputs if outputs is None else keras.Model(inputs, outputs, name="network")
    graph = Graph(model)
    require_only_a_graph(model)
    members, functional = count_members(graph), internals.graph_of(model)
    Ownership(graph, members).require_distinct_members()
    outputs = add_means(internals.graph_outputs(functional), members, graph.output_names)
    return internals.graph_inputs(functional), outputs


def _is_mean_over_rows(loss: Any) -> bool:
    """Whether one call on the rows of all members gives the mean of a call for each."""
    if loss is None:
        return True
    loss = keras.losses.get(loss) if isinstance(loss, str) else loss
    return (
        (internals.is_built_in(loss, "losses") or type(loss) in (GaussianNLL, Pinball))
        and not loss_name(loss).startswith(("dice", "tversky", "circle", "lossfunction"))
        and getattr(loss, "reduction", "mean") in ("mean", "sum_over_batch_size")
    )
