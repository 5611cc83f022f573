"""Keep arrays in memory up to a budget, and the rest in a temporary HDF5 file."""

import tempfile
import weakref
from contextlib import ExitStack
from typing import Any

import h5py
import numpy as np

from uncertainty_suite.core import trees
from uncertainty_suite.core.trees import Tree


class Spill:
    """A store for arrays that keeps `budget` bytes in memory, and the rest on disk.

    Its file has no name, so it vanishes with this object, even if the process is killed.
    """

    def __init__(self, budget: float) -> None:
        self._left = budget
        self._file: h5py.File | None = None
        self._stack = ExitStack()
        self.close = weakref.finalize(self, self._stack.close)
        self.bytes_on_disk = 0

    def put(self, tree: Tree) -> Tree:
        """Store a tree of arrays, and return a handle for `get`."""
        return trees.map_leaves(self._put, tree)

    def get(self, tree: Tree) -> Tree:
        """The arrays that a handle from `put` stands for."""
        return trees.map_leaves(lambda kept: kept[...], tree)

    def _put(self, array: np.ndarray) -> Any:
        if array.nbytes <= self._left or array.dtype.kind not in "fiub":
            self._left -= array.nbytes
            array.flags.writeable = False  # it is handed to every monitor
            return array
        if self._file is None:
            backing = self._stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
            self._file = self._stack.enter_context(h5py.File(backing, "w"))
        self.bytes_on_disk += array.nbytes
        return self._file.create_dataset(None, data=array)
