"""A random network in NumPy, which gives features when there is no trained model."""

import itertools
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
import pandas as pd
from numpy.lib.stride_tricks import sliding_window_view

from uncertainty_suite.core.checks import check_count
from uncertainty_suite.data import Source, cells

_FIRST_FILTERS, _MOST_FILTERS = 32, 128
_HIDDEN = 256
_MOST_POSITIONS = 16
_VALUES_AT_ONCE = 2**18


@dataclass(frozen=True)
class UntrainedEncoder:
    """A feature extractor for when there is no model (Rabanser et al., 2019).

    It is built for the shape of the rows that it is given, with He-normal weights and no biases.
    Images, volumes and sequences, channels last, pass through ReLU convolutions of stride 2 until
    16 positions are left at most; flat rows pass through a ReLU layer. A linear layer then gives
    the features. After convolutions, a quarter of them measure fine detail instead, which blur and
    noise change. Rows of two axes are grey images if both have 8 entries or more, and otherwise
    sequences. It runs in NumPy, so a seed means the same network on every back end.

    Args:
        features: How many features each row gets.
        seed: Determines the weights.

    >>> UntrainedEncoder(features=8)(np.ones((5, 28, 28))).shape
    (5, 8)
    """

    features: int = 32
    seed: int = 0

    def __post_init__(self) -> None:
        check_count("features", self.features)
        check_count("seed", self.seed, minimum=0)

    def __call__(self, x: Any) -> np.ndarray:
        """The features of a batch or a stream of batches, as `(rows, features)`."""
        source = Source(cells.as_numbers(x) if isinstance(x, pd.DataFrame) else x)
        if not isinstance(source.example, np.ndarray):
            raise TypeError("The untrained encoder takes one array of inputs, with a row for each.")
        at_once = max(1, _VALUES_AT_ONCE // max(1, source.example.size))
        return np.concatenate([self._encode(batch) for batch in source.batches(at_once)])

    def _encode(self, batch: np.ndarray) -> np.ndarray:
        x = batch.astype(np.float32)
        if x.ndim == 1 or (x.ndim == 3 and min(x.shape[1:]) >= 8):
            x = x[..., None]
        if x.ndim == 2:
            hidden = np.maximum(x @ _weights(self.seed, 0, x.shape[1], _HIDDEN), 0)
            return hidden @ _weights(self.seed, 1, _HIDDEN, self.features)
        patches = _patches(x)
        texture = self._texture(patches, channels=x.shape[-1])
        for layer in itertools.count():
            filters = min(_FIRST_FILTERS << layer, _MOST_FILTERS)
            weights = _weights(self.seed, layer, patches.shape[-1], filters)
            x = np.maximum(np.tensordot(patches, weights, 1), 0)
            if np.prod(x.shape[1:-1]) <= _MOST_POSITIONS:
                break
            patches = _patches(x)
        flat = x.reshape(len(x), int(np.prod(x.shape[1:])))
        weights = _weights(self.seed, layer + 1, flat.shape[1], self.features - texture.shape[1])
        return np.hstack([flat @ weights, texture])

    def _texture(self, patches: np.ndarray, channels: int) -> np.ndarray:
        """Measure fine detail, with filters whose weights sum to 0 and so ignore brightness."""
        taps, count = patches.shape[-1], self.features // 4
        weights = _weights(self.seed, 0, taps, count).reshape(taps // channels, channels, count)
        weights = (weights - weights.mean(axis=0)).reshape(taps, count)
        return np.abs(np.tensordot(patches, weights, 1)).mean(tuple(range(1, patches.ndim - 1)))


def _patches(x: np.ndarray) -> np.ndarray:
    """The neighbourhood of every second position, 3 wide in each direction, as a flat row."""
    axes = tuple(range(1, x.ndim - 1))
    padded = np.pad(x, [(0, 0), *[(1, 1)] * len(axes), (0, 0)], mode="edge")
    windows = sliding_window_view(padded, (3,) * len(axes), axes)
    windows = np.moveaxis(windows[:, *[slice(None, None, 2)] * len(axes)], x.ndim - 1, -1)
    return windows.reshape(*windows.shape[: x.ndim - 1], 3 ** len(axes) * x.shape[-1])


@lru_cache(maxsize=16)
def _weights(seed: int, layer: int, inputs: int, outputs: int) -> np.ndarray:
    draws = np.random.default_rng([seed, layer]).standard_normal((inputs, outputs), np.float32)
    return draws * (2 / inputs) ** 0.5
