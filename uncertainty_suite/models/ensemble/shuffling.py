"""Each member's own order of the training rows."""

import math
from collections.abc import Mapping
from typing import Any

import keras
import numpy as np

from uncertainty_suite.core import trees
from uncertainty_suite.data.source import KERAS_BATCH_SIZE

_COPY_BYTES = 2**28  # larger arrays are shuffled batch by batch, not in a copy


def arrays_in(*values: Any) -> list[Any] | None:
    """The arrays in these arguments, if they hold nothing else."""
    leaves = [leaf for leaf in keras.tree.flatten(values) if leaf is not None]
    return leaves if all(len(getattr(leaf, "shape", ())) for leaf in leaves) else None


def in_own_order(arguments: Mapping[str, Any], generator: np.random.Generator) -> dict[str, Any]:
    """The arguments that give this member its own order of rows.

    Keras shuffles arrays by the epoch's number alone, so all members would see the same batches.
    """
    data = {name: arguments.get(name) for name in ("x", "y", "sample_weight")}
    leaves = arrays_in(data)
    if not leaves or arguments.get("shuffle", True) in (False, "batch"):
        return {}
    if len({leaf.shape[0] for leaf in leaves}) > 1:
        return {}  # Keras names this fault
    rows = training = leaves[0].shape[0]
    if arguments.get("validation_data") is None:  # the last rows are held out, as in Keras
        training = math.floor(rows * (1.0 - (arguments.get("validation_split") or 0.0)))
    if all(isinstance(leaf, np.ndarray) for leaf in leaves) and (
        sum(leaf.nbytes for leaf in leaves) > _COPY_BYTES and training > 0
    ):
        parts = keras.utils.pack_x_y_sample_weight(**data)
        size = arguments.get("batch_size") or KERAS_BATCH_SIZE
        changes = dict.fromkeys(data) | {"shuffle": False, "validation_split": 0.0}
        if training < rows:
            changes["validation_data"] = trees.take_rows(parts, slice(training, None))
        return changes | {"x": _Batches(parts, training, size, generator)}
    order = np.r_[generator.permutation(training), training:rows]
    return keras.tree.map_structure(lambda leaf: _take(leaf, order), data)


def _take(leaf: Any, order: np.ndarray) -> Any:
    if leaf is None:
        return None
    if hasattr(leaf, "iloc"):
        return leaf.iloc[order]
    if hasattr(leaf, "tocsr"):
        return leaf.tocsr()[order]
    if keras.ops.is_tensor(leaf):
        return keras.ops.take(leaf, order, axis=0)
    return trees.to_numpy(leaf)[order]


class _Batches(keras.utils.PyDataset):
    """The first `rows` rows of arrays, in a new order for each epoch."""

    def __init__(self, parts: Any, rows: int, size: int, generator: np.random.Generator) -> None:
        super().__init__()
        self._parts, self._size, self._generator = parts, size, generator
        self._order = generator.permutation(rows)

    def __len__(self) -> int:
        return math.ceil(len(self._order) / self._size)

    def __getitem__(self, index: int) -> Any:
        return trees.take_rows(self._parts, self._order[index * self._size :][: self._size])

    def on_epoch_end(self) -> None:
        self._order = self._generator.permutation(len(self._order))
