"""What a report does with each column of a table."""

from dataclasses import dataclass, field
from typing import Any, Self

import pandas as pd

from uncertainty_suite.drift.kinds import as_names, column_kinds
from uncertainty_suite.drift.reporting.batches import Batch, find_columns, respellings
from uncertainty_suite.drift.schema import TableSchema

_MAY_COME_LATER = ("label", "ignore")


@dataclass(frozen=True)
class Roles:
    """The role of each column, by the reference's names. All are empty if the rows are no table.

    Attributes:
        schema: The kinds of the columns that are tested; None if there are none.
        inputs, label, probability, prediction: As in `report`.
        needed: The columns that new rows must have.
        left_out: The columns that are not tested although the user did not ask so, with reasons.
    """

    schema: TableSchema | None = None
    inputs: list[Any] = field(default_factory=list)
    label: Any = None
    probability: list[Any] = field(default_factory=list)
    prediction: Any = None
    needed: list[Any] = field(default_factory=list)
    left_out: dict[Any, str] = field(default_factory=dict)

    @classmethod
    def find(
        cls, reference: Batch, first: Batch, period: Any, named: dict[str, Any], runs_model: bool
    ) -> Self:
        """Work out the roles.

        Args:
            reference, first: The reference, and the first batch of new rows.
            period: The column that splits the rows into periods, if any.
            named: The arguments of `report` that name columns.
            runs_model: Whether a model is run on the rows.
        """
        table, lists = reference.table, {key: as_names(names) for key, names in named.items()}
        if isinstance(named["inputs"], dict) or not isinstance(reference.x, pd.DataFrame):
            lists["inputs"] = []
        if table is None:
            if given := [argument for argument, names in lists.items() if names]:
                raise ValueError(
                    f"{given[0]}= names a column, but the reference is no table. Leave it out, "
                    "and pass labels as a pair (x, y)."
                )
            return cls()
        if not table.columns.is_unique:
            raise ValueError(f"Expected distinct column names, got {list(table)}. Rename repeats.")
        new = first.x if isinstance(first.x, pd.DataFrame) and table is reference.x else ()
        renamed = respellings(new, table)
        extra = [name for name in new if name not in table and name not in renamed]
        found = {
            key: find_columns([*table, *extra] if key in _MAY_COME_LATER else list(table), names)
            for key, names in lists.items()
        }
        answers = [*found["probability"], *found["prediction"]]
        taken = {renamed.get(period, period), *found["label"], *answers, *found["ignore"]}
        others = table[[name for name in table if name not in taken]]
        declared = {k: [n for n in found[k] if n in others] for k in ("categorical", "numeric")}
        new_rows = None if first.table is None else first.table.rename(columns=renamed)
        kinds = column_kinds(others, new=new_rows, **declared) if others.shape[1] else {}
        schema = TableSchema(kinds)
        if not (schema.kinds or answers or found["inputs"]):
            raise ValueError(f"No column is left to test among {list(table)}. Leave out fewer.")
        if schema.tested or not (answers or runs_model):  # `sample` refuses only IDs and times
            schema = schema.matched_to(schema.sample(others, "the reference"))
        inputs = found["inputs"] or [
            name
            for name, kind in schema.kinds.items()
            if kind != "id" and (kind != "time" or others[name].dtype.kind in "iuf")
        ]
        unknown = [name for name in extra if name not in taken]
        return cls(
            schema if schema.tested else None,
            inputs,
            next(iter(found["label"]), None),
            found["probability"],
            next(iter(found["prediction"]), None),
            [*schema.tested, *(inputs if runs_model else found["probability"] or answers)],
            {**schema.left_out, **dict.fromkeys(unknown, "not in the reference")},
        )
