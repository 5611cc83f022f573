"""Reads the cells of a table as numbers and labels, given the kind of each column."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace
from decimal import Decimal, InvalidOperation
from typing import Any, Self

import numpy as np
import pandas as pd

from uncertainty_suite.data import cells
from uncertainty_suite.drift.kinds import (
    MOST_CODES,
    UNTESTED,
    Kind,
    check_single_values,
    column_kinds,
)
from uncertainty_suite.drift.samples import MISSING, Sample, checked_numbers


@dataclass(frozen=True)
class TableSchema:
    """The kind of each column of a DataFrame, or of an array of shape `(rows, columns)`.

    Attributes:
        kinds: Each column's kind, by its name or by its position in an array. "text" is a column
            whose values mostly occur once, so that counting them as categories would say little.

    >>> table = pd.DataFrame({"date": [20220101, 20220102], "plan": ["a", None], "x": [0.5, 2]})
    >>> schema = TableSchema.infer(table)
    >>> schema.tested, schema.left_out
    (['plan', 'x'], {'date': 'time'})
    >>> schema.sample(table).missing_rates().to_dict()
    {'x': 0.0, 'plan': 0.5}
    """

    kinds: dict[Any, Kind]
    _spellings: dict[Any, dict[Any, str]] = field(default_factory=dict, repr=False)
    _codes: frozenset[Any] = field(default=frozenset(), repr=False)

    @classmethod
    def infer(
        cls, reference: Any, categorical: Sequence[Hashable] = (), numeric: Sequence[Hashable] = ()
    ) -> Self:
        """The schema of a reference. The arguments are those of `column_kinds`."""
        schema = cls(column_kinds(reference, categorical, numeric))
        return schema.matched_to(schema.sample(reference, "the reference"))

    def matched_to(self, reference: Sample) -> Self:
        """A copy of this schema that spells codes in new rows as the reference spells them.

        One stray word in a file makes pandas read its codes `01` and `02` as text, while another
        file has the same codes as the numbers 1 and 2. Both must count as the same categories.
        """
        if reference.names is None:
            return self
        numbers = zip(reference.names, reference.numbers.T, strict=False)
        labels = zip(reference.categorical, reference.labels.T, strict=True)
        return replace(
            self,
            _spellings={name: _spellings(column) for name, column in labels},
            _codes=frozenset(name for name, column in numbers if _holds_codes(column)),
        )

    @property
    def tested(self) -> list[Any]:
        """The columns of numbers, categories and text."""
        return self.of_kind("number", "category", "text")

    @property
    def left_out(self) -> dict[Any, Kind]:
        """The columns of IDs and times, each with its kind."""
        return {name: kind for name, kind in self.kinds.items() if kind in UNTESTED}

    def of_kind(self, *kinds: Kind) -> list[Any]:
        """The columns of these kinds, in the table's order."""
        return [name for name, kind in self.kinds.items() if kind in kinds]

    def sample(self, rows: Any, what: str = "the rows") -> Sample:
        """The tested columns of some rows. An empty cell is NaN, or among labels `MISSING`.

        Raises:
            ValueError: If no column can be tested, or one of numbers holds infinity or text. Among
                a few whole numbers, which may be codes, text counts as missing.
        """
        numeric, labelled = self.of_kind("number"), self.of_kind("category", "text")
        if self.kinds and not numeric + labelled:
            raise ValueError(
                f"No column can be tested, since all hold IDs or times: {self.left_out}. Pass "
                "columns that describe the rows, or name these in numeric= or categorical=."
            )
        if not isinstance(rows, pd.DataFrame) and not labelled:
            if len(numeric) == len(self.kinds):
                return Sample.of(checked_numbers(rows, what, gaps=True))
            return replace(
                Sample.of(checked_numbers(rows[:, numeric], what, numeric, gaps=True)),
                names=numeric,
            )
        table = pd.DataFrame(rows)
        for name in numeric + labelled:
            check_single_values(table[name])
        numbers = checked_numbers(self._numbers(table[numeric]), what, numeric, gaps=True)
        labels = np.empty((len(table), len(labelled)), object)
        for position, name in enumerate(labelled):
            labels[:, position] = _labels(table[name], self._spellings.get(name, {}))
        return self.with_text_marked(Sample(numbers, labels, [*numeric, *labelled]))

    def with_text_marked(self, sample: Sample) -> Sample:
        """The sample, with its `text` field set to the columns that hold free text."""
        kinds = [self.kinds[name] for name in sample.categorical]
        return replace(sample, text=tuple(i for i, kind in enumerate(kinds) if kind == "text"))

    def _numbers(self, table: pd.DataFrame) -> np.ndarray:
        for position, (name, dtype) in enumerate(table.dtypes.items()):
            if dtype.kind not in "biuf":
                table = table.copy(deep=False)
                table.isetitem(position, _readable(table[name], name in self._codes))
        return cells.as_numbers(table)


def _holds_codes(column: np.ndarray) -> bool:
    """Whether a column has only a few different whole numbers, which may be codes of categories."""
    values = pd.unique(column[~np.isnan(column)])
    return len(values) <= min(MOST_CODES, len(column) / 2) and bool((values % 1 == 0).all())


def _readable(column: pd.Series, holds_codes: bool) -> pd.Series:
    """A column that should hold numbers, with durations as seconds and empty text as NaN."""
    if column.dtype.kind == "m":
        return column.dt.total_seconds()
    column = column.astype(object)
    if holds_codes:
        return pd.to_numeric(column, errors="coerce")
    return column.mask(column.isna() | column.isin([MISSING]), np.nan)


def _labels(column: pd.Series, spellings: dict[Any, str]) -> np.ndarray:
    codes, values = pd.factorize(column)
    labels = [_label(value) for value in values]
    if spellings:
        labels = [spellings.get(each) or spellings.get(_value(each), each) for each in labels]
    return np.array([*labels, MISSING], object)[codes]


def _label(value: object) -> str:
    is_whole = isinstance(value, float | np.floating) and float(value).is_integer()
    return f"{value:.0f}" if is_whole else str(value)


def _spellings(labels: np.ndarray) -> dict[Any, str]:
    """Map each label that stands for a number or a boolean to its spelling in the reference.

    The keys are both the label itself (`"01"`) and its value (1).
    """
    values = {label: value for label in pd.unique(labels) if (value := _value(label)) is not None}
    return {value: label for label, value in values.items()} | {label: label for label in values}


def _value(label: str) -> Decimal | None:
    try:
        value = Decimal({"false": "0", "true": "1"}.get(label.lower(), label))
    except InvalidOperation:
        return None
    return value if value.is_finite() else None
