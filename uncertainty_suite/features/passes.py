"""Compile functions of a model's tapped view, and run them in batches."""

import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np

from uncertainty_suite import engine
from uncertainty_suite.core import trees
from uncertainty_suite.core.trees import Tree
from uncertainty_suite.data import Source
from uncertainty_suite.engine.inputs import pad_rows
from uncertainty_suite.features.pooling import pooled
from uncertainty_suite.features.signals import Pool
from uncertainty_suite.features.taps import Point, Tapped

_KEPT = 32
_AMPLE_ROWS = 1024


class Tap(NamedTuple):
    """An array that a pass yields. With no point, it holds all the model's outputs."""

    point: Point | None
    pool: Pool


Forward = Callable[..., list[Any]]
"""`forward(batch, replace=None)` gives the tensor of each tap. `replace` is that of `Tapped`."""


class Passes:
    """The compiled passes of a model whose layers do not change."""

    def __init__(self, model: keras.Model, channels_first: bool) -> None:
        self._model, self._channels_first = model, channels_first
        self._plain = engine.Runner(model)
        self._runners: dict[Hashable, engine.Runner] = {}
        self._lock = threading.Lock()

    def batch_size(self, inputs: Tree) -> int:
        """How many inputs like these one pass should take.

        Larger passes than `_AMPLE_ROWS` gain little unless the network is tiny, and pad more.
        """
        most = self._plain.batch_size(Source(inputs))
        return min(most, max(_AMPLE_ROWS, most // 8))

    def apply(
        self,
        function: Callable[..., Tree],
        taps: Sequence[Tap],
        inputs: Tree,
        per_row: Sequence[np.ndarray] = (),
        scalars: Sequence[float] = (),
        batch_size: int | None = None,
    ) -> Tree:
        """Run `function(forward, batch, *per_row, *scalars)` over the inputs.

        It is compiled once for its code and taps, so all else that varies must be an argument.
        """
        with self._lock:
            key = function.__code__, tuple(taps)
            runner = self._runners.pop(key, None) or self._compile(function, taps)
            self._runners = dict([*self._runners.items(), (key, runner)][-_KEPT:])
        rows = trees.count_rows(inputs)
        size = 1 << max(rows - 1, 0).bit_length()
        if size > 1:
            size = min(size, batch_size or self.batch_size(inputs))

        def one(part: slice) -> Tree:
            batch = trees.take_rows((inputs, *per_row), part)
            count = trees.count_rows(batch)
            if per_row:
                batch = trees.map_leaves(lambda array: pad_rows(array, size), batch)
            found = runner(*batch, *map(np.float32, scalars), pad_to=size)
            return trees.take_rows(found, slice(count))

        return trees.join_rows(map(one, trees.row_slices(max(rows, 1), size)), rows)

    def _compile(self, function: Callable[..., Tree], taps: Sequence[Tap]) -> engine.Runner:
        tapped = Tapped(self._model, [tap.point for tap in taps if tap.point])
        channels_first = self._channels_first

        def forward(batch: Tree, replace: Any = None) -> list[Any]:
            outputs, seen = tapped(batch, replace)

            def read(tap: Tap) -> Any:
                tensors = [seen[tap.point]] if tap.point else keras.tree.flatten(outputs)
                rows = [pooled(tensor, tap.pool, channels_first) for tensor in tensors]
                return rows[0] if len(rows) == 1 else keras.ops.concatenate(rows, axis=1)

            return [read(tap) for tap in taps]

        return engine.Runner(self._model, lambda *args: function(forward, *args))
