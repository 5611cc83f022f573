"""Match the columns of new DataFrames, by name, to those that a fit saw."""

from collections.abc import Iterator, Mapping
from typing import Any

from uncertainty_suite.core import streams

Columns = list[Any] | dict[Any, list[Any]] | None
"""The names in a DataFrame; or in each of several, by its key or position among the inputs."""


def columns_of(x: Any) -> Columns:
    """The names of the columns of a DataFrame, or of those in a list, tuple or dict of inputs."""
    if _is_table(x):
        return [*map(_storable, x.columns.tolist())]
    return {key: [*map(_storable, part.columns.tolist())] for key, part in _tables(x)} or None


def columns_to_match(columns: Columns, example: Any) -> Columns:
    """Which of the `columns` of a fit later inputs must have.

    A model with named inputs picks its own columns from a DataFrame and ignores the others, so
    then nothing needs matching. Such a model is known by `example`, some rows as it gets them.
    """
    return None if isinstance(columns, list) and isinstance(example, Mapping) else columns


def match_columns(x: Any, columns: Columns, what: str = "the inputs") -> Any:
    """`x` with the columns in this order, whatever their case. Arrays stay as they are."""
    if columns and isinstance(x, Iterator) and not streams.is_tf_data(x):
        return (_match_batch(batch, columns, what) for batch in x)
    if isinstance(columns, dict):
        tables = {key: match_columns(part, columns.get(key), what) for key, part in _tables(x)}
        if tables and isinstance(x, Mapping):
            return {**x, **tables}
        return type(x)(tables.get(i, part) for i, part in enumerate(x)) if tables else x
    if columns is None or not _is_table(x) or (found := columns_of(x)) == columns:
        return x
    known, spelled = set(columns), {_folded(name): name for name in columns}
    names = [name if name in known else spelled.get(_folded(name), name) for name in found or ()]
    position = {name: index for index, name in enumerate(names)}
    missing = [name for name in columns if name not in position]
    unknown = [name for name in names if name not in known]
    if missing or unknown or not len(columns) == len(position) == len(names):
        raise ValueError(
            f"Expected the {len(columns)} columns of the fit in {what}, each once, got "
            f"{len(names)}. Missing: {missing[:10]}. Unknown: {unknown[:10]}. Pass the same ones."
        )
    return x.iloc[:, [position[name] for name in columns]].set_axis(columns, axis=1)


def _match_batch(batch: Any, columns: Columns, what: str) -> Any:
    if isinstance(batch, tuple | list) and batch:  # x, and perhaps labels and weights
        return (match_columns(batch[0], columns, what), *batch[1:])
    return match_columns(batch, columns, what)


def _is_table(x: Any) -> bool:
    return hasattr(x, "iloc") and hasattr(x, "columns")


def _tables(x: Any) -> list[tuple[Any, Any]]:
    """The DataFrames among several inputs, each with its key or position."""
    if isinstance(x, Mapping):
        return [(key, part) for key, part in x.items() if _is_table(part)]
    if isinstance(x, list | tuple) and x and hasattr(x[0], "shape"):
        return [(index, part) for index, part in enumerate(x) if _is_table(part)]
    return []


def _storable(name: Any) -> Any:
    if isinstance(name, tuple):
        return tuple(map(_storable, name))
    return name if isinstance(name, str | int | float) else str(name)


def _folded(name: Any) -> str:
    return str(name).strip().casefold()
