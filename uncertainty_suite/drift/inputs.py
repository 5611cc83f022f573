"""Turns the user's inputs into features, and checks that new rows have the reference's form."""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from numbers import Number
from typing import Any, Self

import numpy as np
import pandas as pd

from uncertainty_suite.core import streams, trees
from uncertainty_suite.core.columns import match_columns
from uncertainty_suite.core.progress import bars_labelled
from uncertainty_suite.data import Source, cells
from uncertainty_suite.drift import extractors, samples
from uncertainty_suite.drift.encoder import UntrainedEncoder

_ROWS_AT_ONCE = 1024


@dataclass(frozen=True)
class InputSchema:
    """A feature extractor (or None), and the form of the reference's rows.

    Attributes:
        shape: The shape of one row; None for several arrays, and for a stream that a model reads.
        columns: The names in a table.
    """

    extractor: Any
    shape: list[int] | None = None
    columns: list[Any] | None = None

    @classmethod
    def fit(cls, extractor: Any, x: Any) -> tuple[Self, Any]:
        """Note the form of the reference, and return its features too."""
        schema = cls(extractor)
        x = schema.opened(x)
        if extractor is None and isinstance(x, np.ndarray) and x.dtype.kind in "OU" and x.ndim < 3:
            x = pd.DataFrame(x).infer_objects()
        if isinstance(x, pd.DataFrame):
            if not x.columns.is_unique:
                raise ValueError(
                    f"Expected distinct column names, got {list(x)}. Rename the repeats."
                )
            schema = replace(schema, columns=x.columns.tolist())
        rows: Any = x.example if isinstance(x, Source) else x
        if streams.is_array(rows) and None not in tuple(rows.shape):
            schema = replace(schema, shape=list(rows.shape[1:]))
        with bars_labelled("Computing the reference's features"):
            return schema, schema(x, "the reference")

    def opened(self, x: Any) -> Any:
        """Bring `x` into a form to read: a table, an array, a `Source`, or the input of a model."""
        if isinstance(x, pd.Series):
            return x.to_frame()
        if isinstance(x, pd.DataFrame | Source):
            return x
        if not streams.is_stream(x):
            return x if self._takes_any_input else samples.as_array(x)
        head = list(itertools.islice(x, 1)) if isinstance(x, Iterator) else []
        x = itertools.chain(head, x) if head else x
        if head and isinstance(head[0], pd.DataFrame):
            return pd.concat(x, ignore_index=True)
        if extractors.reads_a_model(self.extractor):
            return x
        if self.shape is None:
            _check_batched(x, head)
            return Source(x)
        return Source(
            x, shapes=[tuple(None if self._shape_may_vary else size for size in self.shape)]
        )

    def __call__(self, x: Any, what: str) -> Any:
        """What the extractor makes of some rows; with no extractor, an array or a table."""
        x = self.opened(x)
        if isinstance(x, Source):
            parts = [self(batch, what) for batch in x.batches(_ROWS_AT_ONCE)]
            if parts and isinstance(parts[0], pd.DataFrame):
                return pd.concat(parts, ignore_index=True)
            return np.concatenate([*map(samples.as_array, parts)] or [np.empty((0, 0))])
        x = self._like_reference(x, what)
        if self.extractor is None:
            return x
        if not (extractors.reads_a_model(self.extractor) and self.extractor.handles_nan):
            if isinstance(x, np.ndarray) and x.dtype.kind == "f" and x.ndim:
                samples.checked_numbers(x, what)
            elif isinstance(x, pd.DataFrame):
                numeric = x.select_dtypes("number")
                samples.checked_numbers(cells.as_numbers(numeric), what, list(numeric))
        features = self.extractor(x)
        if isinstance(features, list | tuple) and features and streams.is_array(x):
            rows = x.shape[0]
            if len(features) != rows and np.shape(features[0])[:1] == (rows,):
                raise ValueError(
                    f"Expected one array from feature_extractor, got {len(features)}. Return one "
                    "of them, or join them with numpy.hstack."
                )
        return features

    def as_batch(self, row: Any) -> Any:
        """A batch of one row."""
        if isinstance(row, pd.DataFrame):
            return row
        if self.columns is not None and isinstance(row, Mapping | pd.Series):
            return pd.DataFrame([dict(row)])
        if self.columns is not None and np.size(np.array(row, object)) == len(self.columns):
            return pd.DataFrame([np.array(row, object).ravel().tolist()], columns=self.columns)
        if self.shape is None:
            return _with_batch_axis(row)
        array = None if isinstance(row, Mapping) else trees.to_numpy(row)
        if array is not None and list(array.shape) == [1, *self.shape]:
            return array
        if array is not None and self._fits(array.shape):
            return array[None]
        raise ValueError(
            f"update takes one row of shape {tuple(self.shape)}, as in the reference, got "
            f"{'a dict' if array is None else f'shape {array.shape}'}. Call it for each row, in "
            "the form that the reference had."
        )

    @property
    def _takes_any_input(self) -> bool:
        """A model or a function checks its own inputs, but the encoder is built for one shape."""
        return self.extractor is not None and not isinstance(self.extractor, UntrainedEncoder)

    @property
    def _shape_may_vary(self) -> bool:
        return self._takes_any_input and len(self.shape or ()) > 1

    def _fits(self, shape: tuple[int, ...]) -> bool:
        return self._shape_may_vary or _squeezed(shape) == _squeezed(self.shape)

    def _like_reference(self, x: Any, what: str) -> Any:
        if isinstance(x, pd.DataFrame):
            if self.columns is not None:
                return match_columns(x, self.columns, what)
            x = cells.as_numbers(x)
        if not isinstance(x, np.ndarray) or self.shape is None:
            return x
        if not self._fits(x.shape[1:]):
            raise ValueError(
                f"Expected rows of shape {tuple(self.shape)} in {what}, as in the reference, got "
                f"an array of shape {x.shape}. Pass at least 2 rows with the reference's features."
            )
        if _squeezed(x.shape[1:]) == _squeezed(self.shape):
            x = x.reshape(len(x), *self.shape)
        return x if self.columns is None else pd.DataFrame(x, None, self.columns)


def _check_batched(x: Any, head: list[Any]) -> None:
    """Refuse a stream that may hold single rows, whose entries would then be taken for rows."""
    shape: Any = None
    if streams.is_tf_data(x):
        spec = x.element_spec
        inputs, *labels = spec[:2] if isinstance(spec, tuple) else [spec]
        size = _first_axis(inputs)
        if size and not any(_first_axis(label) in (0, size) for label in trees.leaves(labels)):
            shape = inputs.shape
    elif head and streams.is_array(head[0]) and len(head[0].shape) == 1:
        shape = head[0].shape
    elif head and isinstance(head[0], list) and all(isinstance(v, Number) for v in head[0]):
        shape = [len(head[0])]
    if shape is not None and tuple(shape) != (1,):
        raise ValueError(
            f"Expected a stream of batches, got elements of shape {tuple(shape)}, which could be "
            "rows or batches. Pass one array, or a tf.data set that ends in .batch(32), with no "
            "drop_remainder."
        )


def _first_axis(spec: Any) -> int | None:
    """The length that a `tf.TensorSpec` declares: 0 for a scalar, and None if it may vary."""
    rank = getattr(getattr(spec, "shape", None), "rank", None)
    return spec.shape[0] if rank else rank


def _with_batch_axis(row: Any) -> Any:
    if isinstance(row, Mapping):
        return {key: _with_batch_axis(value) for key, value in row.items()}
    if isinstance(row, list | tuple) and any(getattr(part, "shape", ()) for part in row):
        return [*map(_with_batch_axis, row)]
    return trees.to_numpy(row)[None]


def _squeezed(shape: Any) -> list[int]:
    return [length for length in shape if length != 1]
