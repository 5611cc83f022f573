"""Make the random layers of a view draw their noise from the pass that is running."""

from collections.abc import Callable
from functools import partial
from typing import Any

import keras
from keras import layers, ops

from uncertainty_suite.engine import backend, internals, noise, randomness
from uncertainty_suite.engine.noise import Tensor
from uncertainty_suite.engine.observation import (
    NOISE_LAYERS,
    freeze_torch_statistics,
    is_recurrent_cell,
)
from uncertainty_suite.engine.passes import Pass
from uncertainty_suite.engine.sizes import PROBE_ROWS
from uncertainty_suite.engine.views import override, pin_training, wrap_call

Running = Callable[[], Pass]
Formula = Callable[[Tensor, noise.RowKeys], Tensor]


def switch_on(
    layer: keras.Layer, copy: keras.Layer, running: Running, effects: randomness.Effects | None
) -> None:
    """Make `copy`, which stands for `layer` in a view, add its noise whenever the pass has keys.

    Args:
        running: Gives the pass that is running when the copy is called.
        effects: How the layer was seen to draw in training mode, if it has code of its own.
    """
    if (add_noise := formula_of(layer)) is not None:

        def call(inputs: Tensor, training: Any = None) -> Tensor:
            return _draw(layer, running(), add_noise, inputs)

        override(copy, call=call)
        return
    follow_the_pass(copy, running)
    if is_recurrent_cell(layer):

        def mask(ones: Tensor, rate: float) -> Tensor:
            return _draw(layer, running(), lambda x, keys: noise.dropout(x, keys, rate), ones)

        internals.draw_cell_masks(copy, mask)
    else:
        _key_generators(layer, copy, running, effects)
        freeze_torch_statistics(copy)


def follow_the_pass(copy: keras.Layer, running: Running) -> None:
    """Put a layer in training mode whenever the noise is on."""
    pin_training(copy, lambda: running().keys is not None)


def open_if_needed(layer: keras.Layer, copy: keras.Layer, running: Running) -> None:
    """Put a custom layer in training mode if it calls its dropout only under `if training:`."""

    def training() -> bool:
        return running().keys is not None and id(layer) in running().plan.training

    pin_training(copy, training)


def count_steps(copy: keras.layers.RNN, running: Running) -> None:
    """Give the noise in a recurrent cell new masks at each step, though a loop is traced once.

    The step's number travels as one more state. Masked steps leave the states as they are, so
    padding does not count.
    """
    loop, draws_before = copy.inner_loop, []

    def inner_loop(sequences: Tensor, initial_state: Any, mask: Any, training: Any = False) -> Any:
        if running().keys is None:
            return loop(sequences, initial_state, mask, training)
        steps = ops.zeros((ops.shape(sequences)[0], 1), "int32")
        draws_before.append(running().draws)
        try:
            last, outputs, states = loop(sequences, [*initial_state, steps], mask, training)
        finally:
            draws_before.pop()
        return last, outputs, list(states)[:-1]

    def step(call: Callable[..., Any], inputs: Tensor, states: Any, **kwargs: Any) -> Any:
        if not draws_before:
            return call(inputs, states, **kwargs)
        current, (*own, steps) = running(), states
        current.draws, current.steps = draws_before[-1], steps
        outputs, new = call(inputs, type(states)(own), **kwargs)
        current.steps = None
        return outputs, [*(new if keras.tree.is_nested(new) else [new]), steps + 1]

    override(copy, inner_loop=inner_loop)
    wrap_call(copy.cell, step)


def fold_steps(layer: keras.Layer, copy: keras.Layer, running: Running) -> None:
    """Make a `TimeDistributed` run all steps as one batch, where their number may vary.

    Keras would trace one step and loop over it, which would give every step the same mask.
    """
    shape = (layer.get_build_config() or {}).get("input_shape") or (None, 0)

    def folded(call: Callable[..., Any], inputs: Tensor, **kwargs: Any) -> Tensor:
        keys = running().keys
        if keys is None or not (keys.by_axis or None in (shape[1], inputs.shape[1])):
            return call(inputs, **kwargs)

        def fold(x: Tensor) -> Tensor:
            return ops.reshape(x, (-1, *ops.shape(x)[2:]))

        rows, mask = fold(inputs), kwargs.get("mask")
        internals.set_mask(rows, None if mask is None or len(mask.shape) < 3 else fold(mask))
        outputs = copy.layer(rows)
        return ops.reshape(outputs, (*ops.shape(inputs)[:2], *ops.shape(outputs)[1:]))

    wrap_call(copy, folded)


def formula_of(layer: keras.Layer) -> Formula | None:
    """Our form of the noise that the layer's `call` adds, if that `call` is Keras's own."""
    call = type(layer).call
    if call is layers.GaussianNoise.call:
        return lambda x, keys: noise.gaussian_noise(x, keys, layer.stddev)
    if call is layers.GaussianDropout.call:
        return lambda x, keys: noise.gaussian_dropout(x, keys, layer.rate)
    if call is layers.AlphaDropout.call:
        return lambda x, keys: noise.alpha_dropout(
            x, keys, layer.rate, _shared(x, layer.noise_shape)
        )
    if call is layers.Dropout.call:
        return lambda x, keys: noise.dropout(x, keys, layer.rate, _shared(x, layer.noise_shape))
    if call is layers.SpatialDropout1D.call:
        mask_shape = partial(internals.spatial_noise_shape, layer)
        return lambda x, keys: noise.dropout(x, keys, layer.rate, _shared(x, mask_shape(x)))
    return None


def _shared(x: Tensor, noise_shape: Any) -> tuple[int, ...]:
    """The axes along which a mask is the same. The batch axis is never one of them."""
    rank = len(x.shape)
    lengths = [None] * rank if noise_shape is None else list(noise_shape)
    lengths = [1] * (rank - len(lengths)) + lengths
    return tuple(axis for axis in range(1, rank) if isinstance(n := lengths[axis], int) and n == 1)


def _draw(layer: keras.Layer, current: Pass, add_noise: Formula, x: Tensor) -> Tensor:
    if current.keys is None:
        return x
    x, keys, plan = ops.convert_to_tensor(x), current.next_keys(layer), current.plan
    if current.planning:
        if (x.shape[0] or 0) % PROBE_ROWS:
            plan.batch_noise = True
            plan.rowless.add(id(layer))
        return ops.negative(x)  # a new tensor of that shape, which is far quicker to trace
    if id(layer) in plan.rowless:
        keys = keys._replace(first=keys.first[:1], second=keys.second[:1])
    return add_noise(x, keys)


def _key_generators(
    layer: keras.Layer, copy: keras.Layer, running: Running, effects: randomness.Effects | None
) -> None:
    """For a layer with noise of its own: let it draw, but from seeds that the pass gives it."""
    rowwise = isinstance(layer, (*NOISE_LAYERS, layers.Attention))
    rowwise = rowwise and getattr(layer, "noise_shape", None) is None
    own = {k: v for k, v in vars(layer).items() if isinstance(v, keras.random.SeedGenerator)}
    stand_ins = {name: _PassSeeds(each, layer, running, rowwise) for name, each in own.items()}
    if not own and effects is None:
        raise ValueError(
            f"The layer {layer.name!r} is to be sampled, but draws no random numbers in training "
            "mode, so its samples could not be made to differ. Dropout layers inside it are "
            "sampled without being named."
        )
    held = {id(each.state) for each in own.values()}
    others = [state for key, state in effects.seeds.items() if key not in held] if effects else []
    draws_elsewhere = effects is not None and bool(others or effects.native or effects.in_python)

    def seeded(call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        current = running()
        if own and current.planning and not backend.TRACING_DRAWS_SEEDS:
            next(iter(stand_ins.values())).next()
        if current.keys is None or not draws_elsewhere:
            return call(*args, **kwargs)
        words = _seed_words(layer, current, rowwise)
        with randomness.seeded(words, others, bool(effects and effects.in_python)):
            return call(*args, **kwargs)

    override(copy, **stand_ins)
    wrap_call(copy, seeded)


def _seed_words(layer: keras.Layer, current: Pass, rowwise: bool) -> Tensor:
    if current.planning and not rowwise:
        current.plan.batch_noise = True
    keys = current.next_keys(layer)
    return ops.abs(ops.bitwise_right_shift(ops.stack([keys.first[0], keys.second[0]]), 1))


class _PassSeeds(keras.random.SeedGenerator):
    """Stands in for a layer's generator. It has no state, so it needs no variable of its own."""

    def __init__(
        self, real: keras.random.SeedGenerator, layer: keras.Layer, running: Running, rowwise: bool
    ) -> None:
        self.__dict__.update(internals.seeded_state(real))
        self._layer, self._running, self._rowwise = layer, running, rowwise

    def next(self, ordered: bool = True) -> Tensor:
        current = self._running()
        if current.keys is None:
            return super().next(ordered)
        return ops.cast(_seed_words(self._layer, current, self._rowwise), self.state.dtype)
