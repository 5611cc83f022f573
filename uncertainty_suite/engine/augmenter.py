"""Run an augmentation layer as in training, with its random choices taken from our hashed noise."""

import threading
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import keras
import numpy as np
from keras import ops

from uncertainty_suite.core import trees
from uncertainty_suite.engine import backend, internals, noise, randomness, routes, switching
from uncertainty_suite.engine.network import Network
from uncertainty_suite.engine.noise import RowKeys, Tensor
from uncertainty_suite.engine.observation import is_augmentation
from uncertainty_suite.engine.sizes import PROBE_ROWS
from uncertainty_suite.engine.views import override, view

TRIES = 16
"""How many samples are looked at to tell what a layer does."""


class Augmenter:
    """Draws from a view of a layer, which is never changed. Get one with `Augmenter.of`.

    A choice that the layer makes for each row follows from that row's keys, and one that it makes
    for a whole batch from the first row's.
    """

    def __init__(self, handle: Network, row: np.ndarray) -> None:
        layer, self._running = handle.model, threading.local()
        found = _in_inference(handle, np.ones_like(row))  # which cropping and padding leave at 1
        if found is not None and not np.isclose(float(found.max()), 1, atol=0.01):
            raise ValueError(
                f"The layer {layer.name!r} rescales its input outside training too, so its views "
                "would not match the unchanged input. Move the rescaling into the model."
            )
        self._seeds = [each.state for x in handle.layers for each in internals.seed_generators(x)]
        self._seeds.append(randomness.spare_generator().state)
        self._view = view(layer, self._customise, pinned=False)
        self._lacks_channels = _lacks_channels(handle, row)
        self._for_each_row: set[int] = set()
        self._draws_by_position = self._draws_in_python = False
        with randomness.PythonGenerators() as generators:
            handle.trace(self._plan, row)
        self._draws_in_python = generators.moved  # compiling would freeze such draws
        self._program = handle.compile(self._function, eager=self._draws_in_python)
        self._check(row, layer.name)

    @classmethod
    def of(cls, layer: keras.Layer, example: np.ndarray) -> "Augmenter":
        """The layer's augmenter for rows like `example`. A layer that is none is refused."""
        handle, row = Network.of(layer), trees.pad_rows(example[:1], 1)
        if not layer.built:
            _in_inference(handle, row)
        handle.structure_key()
        return handle.cached(("augmenter", row.ndim, row.dtype), lambda: cls(handle, row))

    def __call__(
        self, x: np.ndarray, rows: np.ndarray, key: np.ndarray, sample: int, shared: bool
    ) -> np.ndarray:
        """Augment a batch for one sample. `rows` are its positions in the whole input, as int32."""
        return self._program((x, rows), key, np.int32(sample), **self._settings(shared))

    def trace(self, x: Tensor, rows: Tensor, key: Tensor, sample: Tensor, shared: bool) -> Tensor:
        """The same on tensors."""
        if self._draws_in_python:
            raise ValueError(
                "The augmentation draws its numbers with NumPy or Python, which no Keras model can "
                "hold. Draw them with keras.random."
            )
        return self._function((x, rows), key, sample, **self._settings(shared))

    def _settings(self, shared: bool) -> dict[str, bool]:
        return {"shared": shared, "singly": shared and self._draws_by_position}

    def _function(
        self,
        numbered: tuple[Tensor, Tensor],
        key: Tensor,
        sample: Tensor,
        shared: bool,
        singly: bool,
    ) -> Tensor:
        x, rows = numbered
        if singly:
            keys = RowKeys.shared(key, rows[:1], sample, 1)
            return ops.map(lambda row: self._draw(row[None], keys)[0], x)
        return self._draw(x, (RowKeys.shared if shared else RowKeys.of)(key, rows, sample, 1))

    def _draw(self, x: Tensor, keys: RowKeys, planning: bool = False) -> Tensor:
        vars(self._running).update(keys=keys, draws=0, planning=planning)
        words = ops.abs(ops.bitwise_right_shift(ops.stack([keys.first[0], keys.second[0]]), 1))
        with randomness.seeded(words, self._seeds, self._draws_in_python):
            return _apply(self._view, x, True, self._lacks_channels)

    def _plan(self, x: Tensor) -> None:
        zeros = ops.zeros(PROBE_ROWS, "int32")
        self._draw(x, RowKeys(zeros, zeros), planning=True)

    def _next_keys(self) -> RowKeys:
        self._running.draws += 1
        return self._running.keys.draw(self._running.draws)

    def _uniform(
        self, shape: Any, minval: Any = 0.0, maxval: Any = 1.0, dtype: Any = None, seed: Any = None
    ) -> Tensor:
        keys, lengths = self._next_keys(), [shape[axis] for axis in range(len(shape))]
        if self._running.planning and lengths[:1] == [PROBE_ROWS]:
            self._for_each_row.add(self._running.draws)
        if self._running.draws in self._for_each_row:
            shares = noise.uniform(lengths, keys)
        else:
            first = keys._replace(first=keys.first[:1], second=keys.second[:1])
            shares = noise.uniform([1, *lengths], first)[0]
        low, high = ops.cast(minval, "float32"), ops.cast(maxval, "float32")
        return ops.cast(low + shares * (high - low), dtype or keras.config.floatx())

    def _customise(self, layer: keras.Layer, copy: keras.Layer) -> None:
        if (formula := switching.formula_of(layer)) is not None:
            override(copy, call=lambda x, training=None: formula(x, self._next_keys()))
        elif is_augmentation(layer) and hasattr(layer, "backend"):
            override(copy, backend=_Backend(layer.backend, self._uniform))

    def _check(self, row: np.ndarray, name: str) -> None:
        """Refuse a layer that mixes rows or is not random, by trying it.

        Also note whether it draws differently for each position in a batch. Shared masks then need
        one row at a time.
        """
        rng, numbers = np.random.default_rng(0), np.arange(4, dtype=np.int32)
        row = row + rng.integers(2, size=row.shape).astype(row.dtype)  # in case it is blank
        same, key = np.repeat(row, 4, axis=0), noise.key_of(0)
        others = np.concatenate([row, np.flip(same[1:], tuple(range(1, row.ndim)))])
        drawn = [self(same, numbers, key, sample, True) for sample in range(TRIES)]
        for sample, found in enumerate(drawn):
            if not routes.agree(self(others, numbers, key, sample, True)[0], found[0]):
                raise ValueError(
                    f"The augmentation {name!r} mixes the rows of a batch, as MixUp and CutMix do, "
                    "so its views are not of one input. Leave such layers out."
                )
        rare = (self(same, numbers, key, sample, False) for sample in range(TRIES**2))
        if all(routes.agree(found, drawn[0], 0) for each in (drawn, rare) for found in each):
            raise ValueError(
                f"The augmentation {name!r} is not random, so its samples would look certain. "
                "Pass a layer such as keras.layers.RandomFlip, or a list of fixed views."
            )
        self._draws_by_position = not all(routes.agree(x, x[[0] * 4]) for x in drawn)


class _Backend:
    """What Keras's preprocessing layers call for their operations, with `random.uniform` ours."""

    def __init__(self, real: Any, uniform: Callable[..., Tensor]) -> None:
        self._real = real
        self.random = SimpleNamespace(**vars(real.random) | {"uniform": uniform})

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)


def _lacks_channels(handle: Network, row: np.ndarray) -> bool:
    """Whether these are grey images with no axis for that, which Keras would take for one image."""
    takes_images = any(is_augmentation(x) and hasattr(x, "data_format") for x in handle.layers)
    return takes_images and row.ndim == 3


def _in_inference(handle: Network, row: np.ndarray) -> np.ndarray | None:
    """What the layer gives outside training, which builds it; None if it is random there too."""
    with randomness.Watcher() as watcher, randomness.PythonGenerators() as generators:
        found = _apply(handle.model, backend.to_tensors(row), False, _lacks_channels(handle, row))
    return None if watcher.take().drew or generators.moved else trees.to_numpy(found)


def _apply(layer: keras.Layer, x: Tensor, training: bool, lacks_channels: bool) -> Tensor:
    axis = 1 if keras.config.image_data_format() == "channels_first" else -1
    found = layer(ops.expand_dims(x, axis) if lacks_channels else x, training=training)
    return ops.squeeze(found, axis) if lacks_channels else found
