"""Put a map that was predicted for a changed input back where the unchanged input has it.

A view is any function, so how it moves positions is found by trying it: it gets blank inputs with
one bright spot each, and the spots are looked for in what it returns.
"""

import itertools
import math
from collections.abc import Callable, Sequence

import keras
import numpy as np

from uncertainty_suite.core import trees
from uncertainty_suite.core.trees import Tree

Axes = tuple[int, ...]

_SPOTS = ((0.15, 0.3, 0.8), (0.8, 0.1, 0.4), (0.4, 0.9, 0.1))  # as shares of each axis
_LEAST_PIXELS = 16  # with fewer, a number of classes could be a multiple of the pixels by chance


def axes_to_flip(
    view: Callable[[Tree], Tree], example: Tree, output: np.ndarray, layers: Sequence[keras.Layer]
) -> Axes | None:
    """The axes of an output along which a flip undoes the view; None if no flip does.

    Args:
        view: Takes a batch of four rows, and treats them all alike.
        example, output: Some inputs, and one of the model's outputs for them.
        layers: All of the model's, in order.
    """
    inputs = trees.leaves(example)
    index = max(range(len(inputs)), key=lambda at: inputs[at].ndim)
    x = inputs[index]
    if x.ndim < 2 or x.dtype == object:
        return ()
    channels_first = any(getattr(each, "data_format", "") == "channels_first" for each in layers)
    first = 2 if channels_first and x.ndim > 2 else 1  # the input's first axis of positions
    is_flat = math.prod(output.shape[1:-1]) == 1
    grid = tuple(range(first, x.ndim - (first == 1)) if x.ndim > 3 else range(1, x.ndim))
    if _joins_pixels(output, [x.shape[axis] for axis in grid]) or (
        is_flat and _ends_by_flattening(layers, output[0].size)
    ):
        # A flattened map cannot be flipped back, so the view must move nothing.
        return () if _flipped(view, example, index, grid) == () else None
    if is_flat:  # one result for the whole input, such as its class
        return ()
    has_channels = x.ndim > 3 or (x.ndim == 3 and output.shape[1:3] != x.shape[1:])
    positions = tuple(range(first, x.ndim - (has_channels and first == 1)))
    flipped = _flipped(view, example, index, positions)
    if not flipped:
        return flipped
    lengths = tuple(x.shape[axis] for axis in positions)
    starts = [at for at in (first, 1) if output.shape[at : at + len(lengths)] == lengths]
    starts += [first] * (output.ndim == x.ndim)  # a map of another resolution
    return tuple(axis - first + starts[0] for axis in flipped) if starts else None


def _joins_pixels(output: np.ndarray, lengths: list[int]) -> bool:
    """Whether the output looks like a flattened map: a few numbers for each pixel, on one axis."""
    pixels = math.prod(lengths)
    if pixels < _LEAST_PIXELS or pixels in lengths or output.ndim not in (2, 3):
        return False
    is_softmax = output.ndim == 2 and np.allclose(output.sum(axis=1), 1, atol=1e-2)
    return output.shape[1] % pixels == 0 and not is_softmax


def _ends_by_flattening(layers: Sequence[keras.Layer], width: int) -> bool:
    """Whether the model ends by flattening a map, so that a row holds several positions."""
    is_flattened = False
    for layer in reversed(layers):
        if units := getattr(layer, "filters", None) or getattr(layer, "units", None):
            return is_flattened and isinstance(units, int) and width > units
        is_flattened |= isinstance(layer, keras.layers.Flatten | keras.layers.Reshape)
    return False


def _flipped(
    view: Callable[[Tree], Tree], example: Tree, index: int, positions: Axes
) -> Axes | None:
    """The axes along which the view mirrors one input; None if it moves it in any other way."""
    probe = trees.map_leaves(lambda x: np.repeat(x[:1], 1 + len(_SPOTS), axis=0), example)
    x = trees.leaves(probe)[index]
    dark, lit = x.min(), x.max() if x.max() > x.min() else x.min() + 1
    x[...] = dark
    for row, shares in enumerate(_SPOTS, start=1):
        at = dict(zip(positions, itertools.cycle(shares)))
        spot = [int(at[axis] * n) if axis in at else slice(None) for axis, n in enumerate(x.shape)]
        x[(row, *spot[1:])] = lit
    moved = trees.leaves(view(probe))[index]
    if moved.shape != x.shape:
        return None
    channels = tuple(axis for axis in range(1, x.ndim) if axis not in positions)
    before, after = (
        abs(each[1:].astype(float) - each[:1]).sum(axis=channels, keepdims=True)
        for each in (x, moved)
    )
    highest = after.max(axis=positions)
    for count in range(len(positions) + 1):
        for axes in itertools.combinations(positions, count):
            there = np.where(np.flip(before, axes) > 0, after, 0).max(axis=positions)
            if (there >= 0.99 * highest).all():
                return axes
    return None
