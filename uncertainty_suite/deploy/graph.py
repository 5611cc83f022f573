"""Build the Keras model that returns predictions and scores."""

from collections.abc import Mapping
from typing import Any

import keras

from uncertainty_suite import engine
from uncertainty_suite.core import trees
from uncertainty_suite.core.trees import Tree
from uncertainty_suite.engine import inputs, internals
from uncertainty_suite.layers.quantify import Quantify, blank_row, layer_of
from uncertainty_suite.models.quantified import heads_of
from uncertainty_suite.models.stochastic import as_quantified
from uncertainty_suite.quantifiers.base import DEFAULT_SAMPLES
from uncertainty_suite.quantifiers.scoring import Wanted

_ANY_LENGTH = 32  # tried for an axis of free length when there is no example


def to_keras(
    model: keras.Model,
    quantifier: Wanted,
    num_samples: int = DEFAULT_SAMPLES,
    *,
    seed: int | None = None,
    as_confidence: bool | None = None,
    from_logits: bool | None = None,
    multi_label: bool | None = None,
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
        quantifier, num_samples, as_confidence, from_logits, multi_label: As in
            `predict_quantified`.
    """
    if not isinstance(model, keras.Model):
        raise TypeError(
            f"Expected a stochastic model, a packed ensemble or a Keras model, got "
            f"{type(model).__name__}. Of a LazyEnsemble, export each member's .keras file."
        )
    if layer_of(model) is not None:
        raise TypeError(f"{model.name!r} is converted already. Pass the model it was made from.")
    ours = as_quantified(model)
    inner = getattr(ours, "inner", ours)
    row = _first_row(inner, example)
    options = {"from_logits": from_logits, "multi_label": multi_label, "seed": seed}
    ours.predict_quantified(row, quantifier, num_samples, **options)  # for all its checks
    heads = trees.leaves(heads_of(ours, row))
    layer = Quantify(
        ours,
        quantifier,
        heads=[head.told(from_logits, multi_label).value for head in heads],
        row_shapes=[list(x.shape[1:]) for x in trees.leaves(row)],
        num_samples=num_samples,
        seed=seed,
        as_confidence=as_confidence,
        name="quantify",
    )
    symbolic = _new_inputs(inner, row)
    pairs = layer(symbolic)
    labels = quantifier if isinstance(quantifier, Mapping) else layer.scorer.quantifiers
    titles = [str(getattr(each, "name", each)) for each in labels]
    named = []
    for position, (title, pair) in enumerate(zip(titles, pairs, strict=True)):
        title = f"{title}_{position}" if title in titles[:position] else title
        prefix = f"{title}_" if len(titles) > 1 else ""
        named.append((_named(pair[0], f"{prefix}prediction"), _named(pair[1], f"{prefix}score")))
    return keras.Model(symbolic, layer.scorer.arrange(named), name=f"{model.name}_quantified")


def _first_row(model: keras.Model, example: Any) -> Tree:
    if example is not None:
        batch = inputs.prepare(model, engine.read(model, example).example)
        return trees.take_rows(batch, slice(1))
    if (graph := internals.graph_of(model)) is None:
        raise ValueError(
            f"{model.name!r} does not declare its inputs. Pass a batch of them as example=."
        )
    return trees.map_leaves(
        lambda x: blank_row([n or _ANY_LENGTH for n in x.shape[1:]], x.dtype),
        internals.graph_inputs(graph),
    )


def _new_inputs(model: keras.Model, row: Tree) -> Tree:
    if (graph := internals.graph_of(model)) is not None:
        declared = internals.graph_inputs(graph)
        return trees.map_leaves(lambda x: _input(x, x.name), declared)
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
