"""The plots and tables of the report's page."""

from typing import Any

import pandas as pd

from uncertainty_suite.drift.reporting.findings import SHARES
from uncertainty_suite.drift.reporting.result import listed
from uncertainty_suite.drift.reporting.tracking import COLUMN, MODEL
from uncertainty_suite.plots import periods as plots

_MOST_PLOTTED, _FEWEST_PLOTTED = 9, 3
_MOST_IN_MAP = 20


def values_for(
    table: pd.DataFrame,
    changes: pd.DataFrame,
    reference: dict[str, Any],
    ranked: pd.DataFrame,
    shares: list[pd.DataFrame],
) -> dict[str, Any]:
    """The plots and tables that the template shows.

    The index of `ranked` gives each variable's position in `shares`. It also gives the position of
    the variable's block of rows, one for each period, in `changes`.
    """
    metric = "mae" if "mae" in reference or "mae" in table else "accuracy"
    columns, signals = (ranked[ranked["source"] == source] for source in (COLUMN, MODEL))
    answers = signals[~signals["column"].isin(SHARES)]
    plotted = max(_FEWEST_PLOTTED, min((columns["periods_with_drift"] > 0).sum(), _MOST_PLOTTED))
    sizes, flags = (
        changes[name].to_numpy().reshape(-1, len(table)) for name in ("psi", "is_drift")
    )
    is_series, has_metric = len(table) > 1, bool({metric, f"estimated_{metric}"} & set(table))

    def over_time(rows: pd.DataFrame) -> Any:
        if not (is_series and len(rows)):
            return None
        named = pd.DataFrame(sizes[rows.index], rows["column"], table.index)
        return plots.change_map(named, flags[rows.index])

    def before_and_after(rows: pd.DataFrame) -> list[Any]:
        return [
            (
                row,
                plots.before_and_after(
                    shares[row.Index], row.period, row.kind == "category" or row.measure == "class"
                ),
            )
            for row in rows.itertuples()
        ]

    rates = table.filter(SHARES)
    return {
        "table": table,
        "metric": metric,
        "has_metric": has_metric,
        "latest": table.iloc[-1],
        "performance": plots.performance(table, metric, reference.get(metric))
        if is_series and has_metric
        else None,
        "rates": plots.shares(rates, reference) if is_series and rates.size else None,
        "answers_map": over_time(answers),
        "answers": before_and_after(answers),
        "columns_map": over_time(columns.head(_MOST_IN_MAP)),
        "plotted": before_and_after(columns.head(plotted)),
        "columns": list(columns.itertuples()),
        "periods": table.assign(moved=table["moved"].map(listed)).rename(
            columns=lambda name: name.replace("_", " ")
        ),
    }
