"""Noise as a hash of (seed, input, sample, draw, element), computed in int32 `keras.ops`.

Nothing depends on where a row stands in its batch, a compiler can fuse the hash into the operation
that uses it, and every back end gives the same bits.
"""

import math
import secrets
from typing import Any, NamedTuple

import numpy as np
from keras import ops

from uncertainty_suite.engine.programs import fused

Tensor = Any

_GOLDEN = -1640531527  # 2³² / φ as an int32: its multiples spread evenly
_MULTIPLIERS = (0x21F0AAAD, 0x735A2D97)  # Wellons's low-bias pair
_SELU_FLOOR = -1.0507009873554805 * 1.6732632423543772


def key_of(seed: int | None) -> np.ndarray:
    """The key for a seed: two int32 words. Without a seed, they are random."""
    if seed is None:
        return np.frombuffer(secrets.token_bytes(8), np.int32)
    return np.random.SeedSequence(int(seed)).generate_state(2).view(np.int32)


class RowKeys(NamedTuple):
    """Two independent int32 words for each (input, sample) pair, which decide its noise.

    With `by_axis`, an element's noise follows from its index on each axis, and not from its place
    in the flattened row. It is then the same however far the row is padded.
    """

    first: Tensor
    second: Tensor
    by_axis: bool = False

    @classmethod
    def of(cls, key: Tensor, inputs: Tensor, first_sample: Tensor, count: int) -> "RowKeys":
        """Keys for `count` consecutive samples of each of the inputs with these int32 indices."""
        samples = ops.arange(count, dtype="int32") + first_sample
        inputs, samples = ops.expand_dims(inputs, 1), ops.expand_dims(samples, 0)
        first = _mix(_mix(key[0] + inputs * _GOLDEN) + samples)
        second = _mix(_mix(key[1] + samples * _GOLDEN) + inputs)
        return cls(ops.reshape(first, (-1,)), ops.reshape(second, (-1,)))

    @classmethod
    def shared(cls, key: Tensor, inputs: Tensor, first_sample: Tensor, count: int) -> "RowKeys":
        """Keys as from `of`, but the same for every input."""
        return cls.of(key, ops.zeros_like(inputs), first_sample, count)._replace(by_axis=True)

    def at_step(self, steps: Tensor) -> "RowKeys":
        """The keys for one round of a loop, given the round's number for each row."""
        steps = ops.reshape(steps, (ops.shape(self.first)[0], -1))[:, 0]
        return self._replace(first=_mix(self.first + steps * _GOLDEN))

    def draw(self, number: int) -> "RowKeys":
        """The keys of the `number`-th draw within a pass."""
        first, second = _words(number)
        return self._replace(first=self.first + first, second=self.second + second)


@fused
def dropout(x: Tensor, keys: RowKeys, rate: float, shared_axes: tuple[int, ...] = ()) -> Tensor:
    """Zero a share `rate` of the elements and scale the rest, with one mask along `shared_axes`."""
    scaled = x * (1 / (1 - rate) if rate < 1 else 0.0)
    return ops.where(_keep(x, keys, rate, shared_axes), scaled, ops.zeros((), x.dtype))


@fused
def alpha_dropout(x: Tensor, keys: RowKeys, rate: float, shared_axes: tuple[int, ...]) -> Tensor:
    """Dropout that keeps the mean and variance of SELU activations (Klambauer et al., 2017)."""
    scale = ((1 - rate) * (1 + rate * _SELU_FLOOR**2)) ** -0.5
    kept = ops.where(_keep(x, keys, rate, shared_axes), x, ops.full((), _SELU_FLOOR, x.dtype))
    return scale * (kept - _SELU_FLOOR * rate)


@fused
def gaussian_dropout(x: Tensor, keys: RowKeys, rate: float) -> Tensor:
    """Multiply by noise of mean 1 and variance `rate / (1 − rate)`."""
    return x * (1 + math.sqrt(rate / (1 - rate)) * _normal(x, keys))


@fused
def gaussian_noise(x: Tensor, keys: RowKeys, stddev: float) -> Tensor:
    """Add noise of mean 0."""
    return x + stddev * _normal(x, keys)


def uniform(shape: list[Any], keys: RowKeys) -> Tensor:
    """Values from 0 to below 1, in float32."""
    return ops.cast(ops.bitwise_right_shift(_bits(shape, keys), 9), "float32") * 2**-23 + 0.5


def _keep(x: Tensor, keys: RowKeys, rate: float, shared_axes: tuple[int, ...]) -> Tensor:
    shape = [1 if axis in shared_axes else n for axis, n in enumerate(ops.shape(x))]
    return _bits(shape, keys) >= min(round(rate * 2**32), 2**32 - 1) - 2**31


def _normal(x: Tensor, keys: RowKeys) -> Tensor:
    """Box and Muller's transform, whose functions every export format has."""
    shape = list(ops.shape(x))
    radius = ops.cast(ops.bitwise_right_shift(_bits(shape, keys), 9), "float32") * 2**-23
    angle = ops.cast(_bits(shape, RowKeys(keys.second, keys.first, keys.by_axis)), "float32") * (
        math.pi * 2**-31
    )
    return ops.cast(ops.sqrt(-2 * ops.log(radius + (0.5 + 2**-24))) * ops.cos(angle), x.dtype)


def _bits(shape: list[Any], keys: RowKeys) -> Tensor:
    """Uniform int32 values of this shape, whose first axis is divided evenly among the keys."""
    lengths = [shape[0] // ops.shape(keys.first)[0], *shape[1:]]
    elements = ops.zeros((), "int32")
    for axis, length in enumerate(lengths if keys.by_axis else [math.prod(lengths)]):
        stride = _words(axis)[0] | 1 if keys.by_axis else _GOLDEN
        elements = ops.expand_dims(elements, -1) + ops.arange(length, dtype="int32") * stride
    elements = ops.reshape(elements, (1, -1))
    bits = _fold(ops.expand_dims(keys.first, 1) + elements) * _MULTIPLIERS[0]
    bits = (_fold(bits) + ops.expand_dims(keys.second, 1)) * _MULTIPLIERS[1]
    return ops.reshape(bits, shape)


def _words(number: int) -> list[int]:
    return key_of(number).tolist()


def _mix(words: Tensor) -> Tensor:
    """Hash each word, so that neighbouring numbers give unrelated results."""
    return _fold(_fold(_fold(words) * _MULTIPLIERS[0]) * _MULTIPLIERS[1]) * _GOLDEN


def _fold(words: Tensor) -> Tensor:
    return ops.bitwise_xor(words, ops.bitwise_right_shift(words, 15))
