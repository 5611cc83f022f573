"""Build the Keras model that returns a model's scores, or the results of something fitted."""

from collections.abc import Mapping
from dataclasses import asdict, replace
from functools import partial
from typing import Any

import keras

from uncertainty_suite.core import trees
from uncertainty_suite.core.conventions import CURRENT
from uncertainty_suite.core.fitted import Fitted
from uncertainty_suite.core.trees import Tree
from uncertainty_suite.data import Source
from uncertainty_suite.deploy.applied import Applied, check_applicable
from uncertainty_suite.engine import Network, inputs, internals, override
from uncertainty_suite.models.keras_models import save_whole
from uncertainty_suite.models.predictor import Predictor
from uncertainty_suite.models.quantify import Quantify
from uncertainty_suite.models.request import Request
from uncertainty_suite.models.stochastic import as_predictor
from uncertainty_suite.models.traced import layer_of, weights_behind
from uncertainty_suite.quantifiers.base import DEFAULT_SAMPLES
from uncertainty_suite.quantifiers.scoring import Wanted


def to_keras(
    model: Any,
    quantifier: Wanted | None = None,
    num_samples: int = DEFAULT_SAMPLES,
    *,
    seed: int | None = None,
    as_confidence: bool | None = None,
    from_logits: bool | None = None,
    multi_label: bool | None = None,
    shared_masks: bool = False,
    example: Any = None,
) -> keras.Model:
    """Build one Functional model that computes verdicts or scores from raw inputs.

    It shares the weights of `model`, and its dropout stays on, also in an exported file.

    >>> model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(3, "softmax")])
    >>> to_keras(model, "max_softmax").output_names
    ['prediction', 'score']

    Args:
        model: A guard, a monitor or a calibrator, which needs no other argument. Or, with a
            `quantifier`, a model of any kind.
        quantifier: The scores to compute: a name or a `Quantifier`, a list of them, or a dict with
            one for each output.
        num_samples: How many samples the result draws for each input.
        seed: With a seed, each batch gets the masks of `predict_quantified(batch, seed=seed)`.
            With None, the masks are derived from the batch's first input.
        example: A batch of inputs. A subclassed model needs one, and keeps its row shapes.
            So does a model that preprocesses its inputs in `predict`, if it is given one.
        as_confidence: True turns all scores so that higher is more sure, and False so that higher
            is less sure. None leaves each in its own direction.
        from_logits: Whether the model's outputs are logits. None asks its last layer and its loss.
        multi_label: Whether each output is a yes-or-no label of its own. None asks the model.
        shared_masks: Whether all rows get the same dropout masks, so that with a `seed` a row's
            score does not depend on its place in the batch.

    Returns:
        For a model, one whose outputs are those of `predict_quantified`. They are named
        `prediction` and `score`; with several quantifiers as in `var_ratio_score`, and with several
        outputs as in `score_0`. For all else, one whose outputs are a dict: the fields
        of a guard's `Verdict`; a monitor's `ood_score` and `is_ood`; a scaler's `probabilities`;
        `sets`; `lower` and `upper`; or an abstainer's `prediction` and `accepted`.

    Raises:
        TypeError: If `model` is none of these, or the other arguments do not suit it.
        ValueError: If some step runs only on NumPy arrays.
    """
    if layer_of(model) is not None:
        raise TypeError(f"{model.name!r} is converted already. Pass the model it was made from.")
    options: dict[str, Any] = {"from_logits": from_logits, "multi_label": multi_label, "seed": seed}
    if isinstance(model, keras.Model | Predictor):
        if quantifier is None:
            raise TypeError(
                "Expected a quantifier for this model, as in to_keras(model, 'max_softmax'), got "
                "none. For verdicts, convert a us.Guard of it."
            )
        return _quantified(
            model, quantifier, num_samples, as_confidence, shared_masks, example, options
        )
    check_applicable(model)
    given = (quantifier, as_confidence, *options.values())
    if num_samples != DEFAULT_SAMPLES or shared_masks or any(each is not None for each in given):
        raise TypeError(f"{model.name} is converted as it was fitted. Pass only it and example=.")
    return _applied(model, example)


def _quantified(
    model: Any,
    quantifier: Wanted,
    num_samples: int,
    as_confidence: bool | None,
    shared_masks: bool,
    example: Any,
    options: dict[str, Any],
) -> keras.Model:
    ours = as_predictor(model, sampled=True)
    weights = weights_behind(ours)  # an ensemble's members stay loaded while this is held
    row, symbolic = _inputs_of(weights, example)
    ours.predict_quantified(row, quantifier, num_samples, **options)  # only to raise its errors
    request = Request(point=True, samples=False)
    heads = trees.leaves(ours.run(ours.open_inputs(row, request), request).heads)
    layer = Quantify(
        ours,
        quantifier,
        heads=[head.decide(options["from_logits"], options["multi_label"]).value for head in heads],
        row_shapes=_row_shapes(row),
        num_samples=num_samples,
        seed=options["seed"],
        as_confidence=as_confidence,
        conventions=asdict(replace(CURRENT, shared_masks=shared_masks)),
        name="quantify",
    )
    pairs = layer(symbolic)
    labels = quantifier if isinstance(quantifier, Mapping) else layer.scorer.quantifiers
    titles = [str(getattr(each, "name", each)) for each in labels]
    named = []
    for position, (title, pair) in enumerate(zip(titles, pairs, strict=True)):
        title = f"{title}_{position}" if title in titles[:position] else title
        prefix = f"{title}_" if len(titles) > 1 else ""
        named.append((_named(pair[0], f"{prefix}prediction"), _named(pair[1], f"{prefix}score")))
    name = f"{getattr(weights, 'name', 'model')}_quantified"
    return _served(symbolic, layer.scorer.arrange(named), name=name)


def _applied(fitted: Fitted, example: Any) -> keras.Model:
    fitted.check_ready()
    weights = weights_behind(fitted)
    if example is None and weights is None and (classes := getattr(fitted, "classes_", None)):
        example = inputs.blank_row((classes,), "float32") / classes
    if example is None and isinstance(weights, keras.Model):
        network = Network.of(weights)  # it kept an example, unless the fit came from a file
        example = None if internals.graph_of(network.model) else network.example
    row, symbolic = _inputs_of(weights, fitted.match_columns(example))
    results = Applied(fitted, _row_shapes(row), name="applied")(symbolic)
    named = {name: _named(result, name) for name, result in results.items()}
    return _served(symbolic, named, name=fitted.kind)


def _served(symbolic: Tree, outputs: Tree, name: str) -> keras.Model:
    """A plain Functional model, whose `save` cannot destroy an older file."""
    model = keras.Model(symbolic, outputs, name=name)
    override(model, save=partial(save_whole, model))
    return model


def _inputs_of(weights: keras.Layer | None, example: Any) -> tuple[Tree, Tree]:
    """One row of raw inputs, and symbolic ones, in the structure and types of the result's."""
    if weights is None:
        if example is None:
            raise ValueError("No Keras model declares the inputs. Pass a batch as example=.")
        row = inputs.cast(None, Source(example).example)
        return row, _like(row)
    first = weights if isinstance(weights, keras.Model) else weights.members[0]
    network = Network.of(first)
    row = _first_row(network, example)
    return row, _new_inputs(network, row, example is None)


def _row_shapes(row: Tree) -> list[list[int]]:
    return [list(x.shape[1:]) for x in trees.leaves(row)]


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
    return _like(row)


def _like(row: Tree) -> Tree:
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
