"""Tables, files, arrays and streams, a bounded number of rows at a time."""

import itertools
import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd

from uncertainty_suite.core import streams, trees
from uncertainty_suite.core.registry import lookup
from uncertainty_suite.data import Source
from uncertainty_suite.data.chunks import read_chunks
from uncertainty_suite.drift.performance.readers import rows_at_once

_CELLS_AT_ONCE = 2**21


@dataclass(frozen=True)
class Batch:
    """Some rows: a DataFrame or arrays, and their labels if those came beside them."""

    x: Any
    y: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.x) if isinstance(self.x, pd.DataFrame) else trees.count_rows(self.x)

    @property
    def table(self) -> pd.DataFrame | None:
        """The rows as a table; None for images and the like."""
        x = self.x
        if isinstance(x, pd.DataFrame):
            return x
        if isinstance(x, Mapping) and all(map(_is_column, x.values())):
            return pd.DataFrame({name: np.ravel(part) for name, part in x.items()})
        if not isinstance(x, np.ndarray) or x.ndim > 2:
            return None
        is_text = x.dtype.kind in "OUT" and x.size == len(x)
        return pd.DataFrame(x, columns=["text"] if is_text else None, copy=False)

    @classmethod
    def whole(cls, data: Any) -> Self:
        """All of the reference."""
        parts = [cls(data)] if isinstance(data, pd.DataFrame) else list(batches(data))
        if not sum(map(len, parts)):
            raise ValueError("Expected rows in the reference, got none.")
        xs = [part.x for part in parts]
        x = pd.concat(xs) if isinstance(xs[0], pd.DataFrame) else trees.join_rows(xs)
        return cls(x, trees.join_rows(p.y for p in parts) if parts[0].y is not None else None)


def batches(data: Any) -> Iterator[Batch]:
    """Yield the rows of a file, a DataFrame, a stream of those, a pair `(x, y)` or any input."""
    if isinstance(data, str | os.PathLike):
        data = read_chunks(data)
    if isinstance(data, tuple) and len(data) == 2:
        yield from _labelled(*data)
    elif isinstance(data, pd.DataFrame | pd.Series):
        table = data.to_frame() if isinstance(data, pd.Series) else data
        for rows in trees.row_slices(len(table), max(_CELLS_AT_ONCE // max(table.shape[1], 8), 1)):
            yield Batch(table.iloc[rows])
    elif (tables := _peek(data))[0]:
        for table in tables[1]:
            yield from batches(table)
    else:
        source = Source(tables[1])
        if source.example is not None and source.rows != 0:
            yield from itertools.starmap(Batch, source.labelled(rows_at_once(source)))


def find_columns(table: Collection[Any], names: Sequence[Any]) -> list[Any]:
    """These columns as the table spells them."""
    spelled = {str(name): name for name in table}
    return [name if name in table else lookup(str(name), spelled, "column") for name in names]


def respellings(new: Collection[Any], reference: Collection[Any]) -> dict[Any, Any]:
    """The reference's names for the new columns that have them only in another case."""
    lacking = {str(name).casefold(): name for name in reference if name not in new}
    folded = {name: str(name).casefold() for name in new if name not in reference}
    return {name: lacking[key] for name, key in folded.items() if key in lacking}


def _is_column(part: Any) -> bool:
    """Whether this is an array with one value for each row, as `keras.Input((1,))` takes too."""
    return isinstance(part, np.ndarray) and part.shape[1:] in ((), (1,))


def _labelled(x: Any, y: Any) -> Iterator[Batch]:
    labels, start = trees.to_numpy(y), 0
    if streams.is_stream(x):
        raise TypeError("Expected arrays in a pair (x, y), got a stream. Let it yield the pairs.")
    if len(labels) != (rows := len(x) if hasattr(x, "iloc") else Source(x).rows):
        raise ValueError(f"Expected a label for each of {rows} rows, got {len(labels)}.")
    for batch in batches(x):
        yield Batch(batch.x, labels[start : start + len(batch)])
        start += len(batch)


def _peek(data: Any) -> tuple[bool, Any]:
    """Whether `data` yields DataFrames, with or without labels; and what to read in its place."""
    if not isinstance(data, Iterator | list):
        return False, data
    head = list(itertools.islice(data, 1))
    first = head[0][0] if head and isinstance(head[0], tuple) else next(iter(head), None)
    again = data if isinstance(data, list) else itertools.chain(head, data)
    return isinstance(first, pd.DataFrame), again
