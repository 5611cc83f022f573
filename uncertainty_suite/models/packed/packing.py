"""`pack`: from an ordinary model to a Packed-Ensemble."""

import contextlib
import random
import weakref
from collections.abc import Iterable, Iterator

import keras

from uncertainty_suite import engine
from uncertainty_suite.core import trees
from uncertainty_suite.core.checks import check_count
from uncertainty_suite.layers.packed.base import PackedLayer
from uncertainty_suite.layers.packed.weighted import check_alpha
from uncertainty_suite.models.packed.graph import Graph
from uncertainty_suite.models.packed.model import PackedEnsemble, add_means
from uncertainty_suite.models.packed.ownership import Ownership
from uncertainty_suite.models.packed.plan import Plan
from uncertainty_suite.models.packed.rebuild import Rebuild

_times_packed: weakref.WeakKeyDictionary[keras.Model, int] = weakref.WeakKeyDictionary()


def pack(
    keras_model: keras.Model,
    num_estimators: int = 4,
    alpha: float = 2,
    gamma: int = 1,
    *,
    separately: Iterable[str | type] = (),
    from_logits: bool = False,
    seed: int | None = None,
) -> PackedEnsemble:
    """Return an untrained `PackedEnsemble` with the architecture of a Sequential or Functional.

    A layer of width w becomes ⌊w · alpha⌋ wide, rounded up to a multiple of num_estimators · gamma,
    and each member owns an equal part. Where the plain width matters, as at an output or before a
    reshape, each member has all of it. Preprocessing and frozen layers at the start keep their
    state and run once for all members. `keras_model` is not changed.

    Args:
        num_estimators: The number of members.
        alpha: Multiplies the total width. With alpha = √num_estimators, the ensemble has about as
            many weights as `keras_model`.
        gamma: Splits each member's hidden dense layers and convolutions into this many groups.
        separately: Names or classes of your own layers and `Lambda`s, which are otherwise refused.
            Each member gets a copy, at the plain width.
        from_logits: Say True if the model gives logits and no loss will say so.
        seed: Fixes the initial weights. By default they follow `keras.utils.set_random_seed`, and
            differ each time that the same model is packed.

    >>> plain = keras.Sequential([
    ...     keras.Input((8,)), keras.layers.Dense(32, "relu"), keras.layers.Dense(3, "softmax")
    ... ])
    >>> [tuple(weight.shape) for weight in pack(plain).weights]
    [(8, 64), (64,), (16, 12), (12,)]
    """
    members, gamma = check_count("num_estimators", num_estimators), check_count("gamma", gamma)
    alpha = check_alpha(alpha)
    graph = _graph(keras_model)
    named = [separately] if isinstance(separately, str | type) else separately
    plan = Plan(graph, members, alpha, gamma, named)
    with _seeded(keras_model, seed):
        built = Rebuild(plan)
    outputs = add_means(built.outputs, members, graph.output_names)
    name = f"packed_{keras_model.name}"
    ensemble = PackedEnsemble(built.inputs, outputs, name, from_logits=from_logits)
    Ownership(Graph(ensemble), members).require_distinct_members()
    ensemble.adopt_heads(trees.leaves(engine.heads(keras_model)))
    return ensemble


def _graph(model: keras.Model) -> Graph:
    if not isinstance(model, keras.Model):
        raise TypeError(f"Expected a Keras model to pack, got a {type(model).__name__}.")
    graph = Graph(model)
    for step in graph.steps:
        if isinstance(step.operation, PackedLayer):
            raise ValueError(
                f"Expected an ordinary model, but layer {step.label} is packed already. A network "
                "of packed layers becomes an ensemble with us.models.PackedEnsemble(model)."
            )
    if not model.trainable_weights:
        raise ValueError(
            f"Model {model.name!r} has no trainable weights, so its members could never differ. "
            "Set `trainable` to True on the layers that each member should learn."
        )
    return graph


@contextlib.contextmanager
def _seeded(model: keras.Model, seed: int | None) -> Iterator[None]:
    """New Keras layers draw their seeds from Python's `random`, which is put back afterwards."""
    state = random.getstate()
    try:
        if seed is None:
            _times_packed[model] = _times_packed.get(model, 0) + 1
            random.seed(random.getrandbits(64) + _times_packed[model])
        else:
            random.seed(check_count("seed", seed, minimum=0))
        yield
    finally:
        random.setstate(state)
