"""Cut the user's input into batches that a program can take."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from uncertainty_suite.core import trees
from uncertainty_suite.core.trees import Tree
from uncertainty_suite.data.source import Source
from uncertainty_suite.engine import inputs
from uncertainty_suite.engine.routes import Route


class Batch(NamedTuple):
    """Some consecutive rows, ready for a program.

    Attributes:
        inputs: The prepared inputs, which a program takes.
        raw: The same rows before any preprocessing.
        valid: For each row, whether it was free of NaN and infinity. Its result counts only then.
        rows: The positions of these rows in the whole input.
        pad_to: The size of the job's full batches, if there has been one. A shorter last batch is
            padded to it, so that it needs no program of its own.
    """

    inputs: Tree
    raw: Tree
    valid: np.ndarray
    rows: slice
    pad_to: int | None


def prepared_batches(
    route: Route, source: Source, size: int | None, handles_nan: bool
) -> Iterator[Batch]:
    """Yield the rows of `source`, `size` at a time.

    Unless the model `handles_nan`, zeros replace NaN and infinity, on which an embedding would
    fail for the whole batch.
    """
    start, pad_to = 0, None
    for batch in source.batches(size):
        raw = route.select(batch)
        count = trees.count_rows(raw)
        valid = np.ones(count, bool) if handles_nan else trees.finite_rows(raw)
        if not valid.all():
            raw = trees.map_leaves(inputs.without_nan, raw)
        if route.obstacle:  # Keras will run the model, on the raw inputs
            prepared = raw
        elif count:
            prepared = route.prepare(raw)
        else:
            prepared = trees.take_rows(prepared_example(route, raw), slice(0))
        pad_to = size if count == size else pad_to
        yield Batch(prepared, raw, valid, slice(start, start + count), pad_to)
        start += count


def prepared_example(route: Route, batch: Tree) -> Tree:
    """Prepare a few rows to try the model on. NaN becomes 0, and an empty batch gets one row."""
    selected = trees.map_leaves(inputs.without_nan, route.select(batch))
    return route.prepare(trees.map_leaves(lambda x: trees.pad_rows(x, 1), selected))
