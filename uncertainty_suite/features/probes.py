"""Passes that do more than read: gradients, steps along them, and edited activations.

Each takes arrays of inputs, or inside a program its tensors.
"""

from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from keras import ops

from uncertainty_suite.core import trees
from uncertainty_suite.core.trees import Tree
from uncertainty_suite.data import Source
from uncertainty_suite.engine import backend
from uncertainty_suite.engine.taps import Forward, LayerName
from uncertainty_suite.features.inspector import Inspector, is_traced
from uncertainty_suite.features.logits import two_sided
from uncertainty_suite.features.signals import Activation, NotApplicable, Signal
from uncertainty_suite.quantifiers.arrays import Array, cast_like, is_top


def gradient(inspector: Inspector, inputs: Tree, signal: Signal, cotangent: np.ndarray) -> Tree:
    """The gradient of Σ signal · cotangent with respect to the inputs; 0 for integer ones."""

    def pull_back(forward: Forward, batch: Tree, weights: Any) -> Tree:
        return _slope(lambda moved: forward(moved)[0] * weights, batch)

    taps, cotangent = _prepare(inspector, inputs, signal, cotangent)
    found = inspector.apply(pull_back, taps, inputs, [cotangent])
    return found.reshape(inputs.shape) if isinstance(inputs, np.ndarray) else found


def after_step(
    inspector: Inspector, inputs: Tree, signal: Signal, cotangent: Array, step: float
) -> Array:
    """An activation, once the inputs have moved by step · sign ∇ Σ activation · cotangent."""

    def stepped(forward: Forward, batch: Tree, weights: Any, size: Any) -> Any:
        return forward(_climb(lambda x: forward(x)[0] * weights, batch, size))[0]

    taps, cotangent = _prepare(inspector, inputs, signal, cotangent)
    return inspector.apply(stepped, taps, inputs, [cotangent], [step])


def after_sharpening(inspector: Inspector, inputs: Tree, temperature: float, step: float) -> Array:
    """The logits z, after the inputs move by step · sign ∇ log max softmax(z / temperature)."""

    def sharpened(forward: Forward, batch: Tree, temperature: Any, size: Any) -> Any:
        def log_odds(moved: Tree) -> Any:
            """It rises with the top probability, and keeps a slope where that rounds to 1."""
            logits = forward(moved)[0] / temperature
            if units == 1:
                return ops.abs(logits)
            top = cast_like(is_top(logits), logits)
            return ops.sum(logits * top, axis=1) - ops.logsumexp(logits - 1e30 * top, axis=1)

        return forward(_climb(log_odds, batch, size))[0]

    _open(inspector, inputs)
    taps, units = inspector.taps("logits"), inspector.layout.units
    if step == 0:
        return two_sided(inspector.run(inputs, taps)[taps[0]])
    _require_gradients(inspector)
    return two_sided(inspector.apply(sharpened, taps, inputs, scalars=[temperature, step]))


def logits_after(
    inspector: Inspector, inputs: Tree, layer: LayerName, edit: Callable[[Array], Array]
) -> Array:
    """The logits when `edit` changes a layer's output, given to it as one flat row an input."""

    def resumed(forward: Forward, batch: Tree, edited: Any) -> Any:
        def replace(tensor: Any) -> Any:
            return ops.reshape(ops.cast(edited, tensor.dtype), ops.shape(tensor))

        return forward(batch, {tap.point: replace})[1]

    _open(inspector, inputs)
    (tap,), (logits,) = inspector.taps(Activation(layer, "flat")), inspector.taps("logits")
    order: list[Any] = list(inspector.layout.shapes)
    if order.index(tap.point) >= order.index(logits.point):
        raise ValueError(
            f"The layer {layer!r} does not come before the logits, so changing it does nothing. "
            f"Choose from: {', '.join(inspector.hidden_layers)}."
        )

    def one(batch: Tree) -> Array:
        edited = _single(edit(inspector.run(batch, [tap])[tap]))
        return inspector.apply(resumed, (tap, logits), batch, [edited])

    if is_traced(inputs):
        return two_sided(one(inputs))
    source = Source(inputs)
    return two_sided(
        trees.join_rows(map(one, source.batches(inspector.network.batch_size(source))))
    )


def _open(inspector: Inspector, inputs: Tree) -> None:
    if not is_traced(inputs):  # those of a program were opened before it was made
        inspector.open(inputs)


def _single(values: Array) -> Array:
    return values if is_traced(values) else np.asarray(values, "float32")


def _prepare(inspector: Inspector, inputs: Tree, signal: Signal, cotangent: Array) -> Any:
    inspector.check([signal])
    _open(inspector, inputs)
    if not isinstance(signal, Activation) and signal not in ("logits", "features", "outputs"):
        raise ValueError(f"Gradients are of logits, features, outputs or a layer, got {signal!r}.")
    _require_gradients(inspector)
    taps = inspector.taps(signal)
    if signal == "logits" and inspector.layout.units == 1:
        cotangent = np.diff(cotangent, axis=1) / 2
    return taps, _single(cotangent)


def _require_gradients(inspector: Inspector) -> None:
    if inspector.network.route.on_host is not None:
        raise NotApplicable(
            "The model's own predict prepares its inputs outside the network, so no gradient "
            "reaches them. Set perturbation=0, or move that work into the model."
        )


def _slope(function: Callable[[Tree], Any], batch: Tree) -> Tree:
    leaves = trees.leaves(batch)
    real = [i for i, x in enumerate(leaves) if keras.backend.is_float_dtype(x.dtype)]
    if not real:
        raise NotApplicable(
            "The model's inputs are integers or text, which have no gradient. "
            "Set perturbation=0, or give the model float inputs."
        )

    def placed(values: list[Any], others: list[Any]) -> Tree:
        found = dict(zip(real, values, strict=True))
        return trees.shaped_like(batch, [found.get(i, other) for i, other in enumerate(others)])

    slopes = backend.input_gradient(
        lambda values: ops.sum(function(placed(values, leaves))), [leaves[i] for i in real]
    )
    return placed(slopes, [ops.zeros_like(leaf) for leaf in leaves])


def _climb(function: Callable[[Tree], Any], batch: Tree, size: Any) -> Tree:
    def move(leaf: Any, slope: Any) -> Any:
        if not keras.backend.is_float_dtype(leaf.dtype):
            return leaf
        return leaf + ops.cast(size, leaf.dtype) * ops.sign(slope)

    return trees.map_leaves(move, batch, _slope(function, batch))
