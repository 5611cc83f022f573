"""Build the Keras model that returns predictions and scores."""

from collections.abc import Mapping
from dataclasses import asdict, replace
from typing import Any

import keras

from uncertainty_suite.core import trees
from uncertainty_suite.core.conventions import CURRENT
from uncertainty_suite.core.trees import Tree
from uncertainty_suite.engine import Network, inputs, internals
from uncertainty_suite.models.predictor import Request
from uncertainty_suite.models.quantify import Quantify, layer_of
from uncertainty_suite.models.stochastic import as_predictor
from uncertainty_suite.quantifiers.base import DEFAULT_SAMPLES
from uncertainty_suite.quantifiers.scoring import Wanted


def to_keras(
    model: keras.Model,
    quantifier: Wanted,
    num_samples: int = DEFAULT_SAMPLES,
    *,
    seed: int | None = None,
    as_confidence: bool | None = None,
    from_logits: bool | None = None,
    multi_label: bool | None = None,
    shared_masks: bool = False,
    example: Any = None,
) -> keras.Model:
    """Return a Functional model whose outputs are those of `model.predict_quantified`.

    It shares the weights of `model`. Its outputs are named `prediction` and `score`, after the
    quantifier's name if there are several, and before the output's if the model has several.

    Args:
        model: A stochastic model, a packed ensemble, or a plain Keras model with dropout.
        seed: With a seed, each batch gets the masks of `predict_quantified(batch, seed=seed)`.
            With None, the masks are derived from the batch's first input.
        example: A batch of inputs. A subclassed model needs one, and keeps its row shapes.
            So does a model that preprocesses its inputs in `predict`, if it is given one.
        quantifier, num_samples, as_confidence, from_logits, multi_label, shared_masks: As in
            `predict_quantified`.
    """
    if not isinstance(model, keras.Model):
        raise TypeError(
            f"Expected a stochastic model, a packed ensemble or a Keras model, got "
            f"{type(model).__name__}. Of a LazyEnsemble, export each member's .keras file."
        )
    if layer_of(model) is not None:
        raise TypeError(f"{model.name!r} is converted already. Pass the model it was made from.")
    ours, network = as_predictor(model, sampled=True), Network.of(model)
    row = _first_row(network, example)
    options: dict[str, Any] = {"from_logits": from_logits, "multi_label": multi_label, "seed": seed}
    ours.predict_quantified(row, quantifier, num_samples, **options)  # for all its checks
    request = Request(point=True, samples=False)
    heads = trees.leaves(ours.run(ours.open_inputs(row, request), request).heads)
    layer = Quantify(
        ours,
        quantifier,
        heads=[head.decide(from_logits, multi_label).value for head in heads],
        row_shapes=[list(x.shape[1:]) for x in trees.leaves(row)],
        num_samples=num_samples,
        seed=seed,
        as_confidence=as_confidence,
        conventions=asdict(replace(CURRENT, shared_masks=shared_masks)),
        name="quantify",
    )
    symbolic = _new_inputs(network, row, example is None)
    pairs = layer(symbolic)
    labels = quantifier if isinstance(quantifier, Mapping) else layer.scorer.quantifiers
    titles = [str(getattr(each, "name", each)) for each in labels]
    named = []
    for position, (title, pair) in enumerate(zip(titles, pairs, strict=True)):
        title = f"{title}_{position}" if title in titles[:position] else title
        prefix = f"{title}_" if len(titles) > 1 else ""
        named.append((_named(pair[0], f"{prefix}prediction"), _named(pair[1], f"{prefix}score")))
    return keras.Model(symbolic, layer.scorer.arrange(named), name=f"{model.name}_quantified")


def _first_row(network: Network, example: Any) -> Tree:
    """One row of raw inputs, in the structure and types that the result will take."""
    if example is None and internals.graph_of(network.model) is None:
        raise ValueError(
            f"{network.model.name!r} does not declare its inputs. Pass a batch of them as example=."
        )
    source = network.open(network.made_up_row() if example is None else example)
    declaring = network.model if network.route.takes_declared_inputs else None
    return inputs.prepare(declaring, source.example)


def _new_inputs(network: Network, row: Tree, is_made_up: bool) -> Tree:
    graph = internals.graph_of(network.model)
    is_text = network.row_shapes() is None
    if graph is not None and (network.route.takes_declared_inputs or (is_made_up and not is_text)):
        return trees.map_leaves(lambda x: _input(x, x.name), internals.graph_inputs(graph))
    like = inputs.symbolic(row, 1)
    return trees.shaped_like(like, map(_input, trees.leaves(like), _names(like, "input")))


def _input(like: keras.KerasTensor, name: str) -> keras.KerasTensor:
    return keras.Input(like.shape[1:], dtype=like.dtype, name=name)


def _named(outputs: Tree, name: str) -> Tree:
    named = (
        keras.layers.Identity(name=each, dtype="float32", autocast=False)(x)
        for each, x in zip(_names(outputs, name), trees.leaves(outputs), strict=True)
    )
    return trees.shaped_like(outputs, named)


def _names(tree: Tree, name: str) -> list[str]:
    return ["_".join(map(str, (name, *path))) for path, _ in keras.tree.flatten_with_path(tree)]
