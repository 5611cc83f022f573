"""Make the random layers of a view draw their noise from the pass that is running."""

from collections.abc import Callable
from functools import partial
from typing import Any

import keras
from keras import layers, ops

from uncertainty_suite import engine
from uncertainty_suite.engine import backend, internals, noise
from uncertainty_suite.engine.noise import Tensor
from uncertainty_suite.engine.passes import Pass
from uncertainty_suite.engine.runner import PROBE_ROWS
from uncertainty_suite.engine.selection import NOISE_LAYERS, is_recurrent_cell

Running = Callable[[], Pass]
Formula = Callable[[Tensor, noise.RowKeys], Tensor]


def switch_on(layer: keras.Layer, copy: keras.Layer, running: Running) -> None:
    """Turn `copy` into the sampling form of `layer`."""
    if (add_noise := _formula(layer)) is not None:

        def call(inputs: Tensor, training: Any = None) -> Tensor:
            return _draw(layer, running(), add_noise, inputs)

        engine.override(copy, call=call)
        return
    follow_the_pass(copy, running)
    if is_recurrent_cell(layer):

        def mask(ones: Tensor, rate: float) -> Tensor:
            return _draw(layer, running(), lambda x, keys: noise.dropout(x, keys, rate), ones)

        internals.draw_cell_masks(copy, mask)
    else:
        _key_generators(layer, copy, running)


def follow_the_pass(copy: keras.Layer, running: Running) -> None:
    """Put a layer in training mode whenever the noise is on."""
    engine.pin_training(copy, lambda: running().keys is not None)


def open_if_needed(layer: keras.Layer, copy: keras.Layer, running: Running) -> None:
    """Put a custom layer in training mode if the survey found that its dropout needs that."""

    def training() -> bool:
        return running().keys is not None and id(layer) in running().survey.training

    engine.pin_training(copy, training)


def _formula(layer: keras.Layer) -> Formula | None:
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
    x, keys, survey = ops.convert_to_tensor(x), current.next_keys(layer), current.survey
    if current.surveying:
        if (x.shape[0] or 0) % PROBE_ROWS:
            survey.batch_noise = True
            survey.rowless.add(id(layer))
        return ops.negative(x)  # a new tensor of that shape, which is far quicker to trace
    if id(layer) in survey.rowless:
        keys = noise.RowKeys(keys.first[:1], keys.second[:1])
    return add_noise(x, keys)


def _key_generators(layer: keras.Layer, copy: keras.Layer, running: Running) -> None:
    """Leave the drawing to the layer, with seeds that come from the pass."""
    rowwise = isinstance(layer, (*NOISE_LAYERS, layers.Attention))
    rowwise = rowwise and getattr(layer, "noise_shape", None) is None
    generators = {
        name: _PassSeeds(value, layer, running, rowwise)
        for name, value in vars(layer).items()
        if isinstance(value, keras.random.SeedGenerator)
    }
    if not generators:
        raise ValueError(
            f"The layer {layer.name!r} is to be sampled, but has no keras.random.SeedGenerator, so "
            "its samples could not be made to differ. Give it one as an attribute and pass it as "
            "seed= to each random call. Dropout layers inside it are sampled without this."
        )
    call = copy.call

    def counted(*args: Any, **kwargs: Any) -> Any:
        if running().surveying and not backend.TRACING_DRAWS_SEEDS:
            next(iter(generators.values())).next()
        return call(*args, **kwargs)

    engine.override(copy, call=counted, **generators)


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
        if current.surveying and not self._rowwise:
            current.survey.batch_noise = True
        keys = current.next_keys(self._layer)
        words = ops.abs(ops.bitwise_right_shift(ops.stack([keys.first[0], keys.second[0]]), 1))
        return ops.cast(words, self.state.dtype)
