"""The plots of the drift report. Their tables have a row for each period."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.colors import PowerNorm
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from uncertainty_suite.plots.canvas import literal, new_figure

_OLD, _NEW, _WORSE = "tab:blue", "tab:orange", "tab:red"
_WIDTH = 7.0
_MOST_TICKS = 8
_MOST_BARS = 12
_MOST_MARKED = 120
_LONGEST_LABEL = 24


def performance(table: pd.DataFrame, metric: str, reference: float | None) -> Figure:
    """Draw the estimate with its band, the real value, and the periods in which it is worse."""
    figure, axes = _over_time(table.index, "Accuracy" if metric == "accuracy" else "Mean error")
    places, marker = np.arange(len(table)), "." if len(table) <= _MOST_MARKED else ""
    if (name := f"estimated_{metric}") in table:
        figures = table.filter([name, metric, "high"]).to_numpy()
        high = table["high"].clip(upper=1.2 * figures[np.isfinite(figures)].max(initial=0))
        axes.fill_between(places, table["low"], high, color=_OLD, alpha=0.2, linewidth=0)
        axes.plot(places, table[name], color=_OLD, marker=marker, label="estimate and band")
    if metric in table:
        axes.plot(places, table[metric], color="black", marker=".", linewidth=0.8, label="real")
    if reference is not None:
        axes.axhline(reference, color="grey", linestyle="--", linewidth=1, label="reference")
    for number, place in enumerate(np.flatnonzero(table.get("is_worse", []))):
        label = None if number else "worse"
        axes.axvspan(place - 0.5, place + 0.5, color=_WORSE, alpha=0.12, linewidth=0, label=label)
    if metric == "accuracy":
        axes.yaxis.set_major_formatter(PercentFormatter(1))
    figure.legend(loc="outside upper center", ncols=4, frameon=False)
    return figure


def shares(table: pd.DataFrame, reference: Mapping[str, float]) -> Figure:
    """Draw each column of shares over time, and its value in the reference as a dashed line."""
    figure, axes = _over_time(table.index, "Share of rows")
    for (name, column), colour in zip(table.items(), (_NEW, _OLD), strict=False):
        marker = "." if len(table) <= _MOST_MARKED else ""
        axes.plot(column.to_numpy(), color=colour, marker=marker, label=name)
        axes.axhline(reference[name], color=colour, linestyle="--", linewidth=1)
    axes.set_ylim(0, None)
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    figure.legend(loc="outside upper center", ncols=2, frameon=False)
    return figure


def change_map(sizes: pd.DataFrame, flags: np.ndarray) -> Figure:
    """Draw the PSI of each row (a variable) in each column (a period), and dot the `flags`."""
    figure, axes = _over_time(sizes.columns, "", 1.5 + 0.22 * len(sizes))
    colours = axes.imshow(
        sizes, "Oranges", PowerNorm(0.5, 0, 1.5), aspect="auto", interpolation="nearest"
    )
    size = 3 if sizes.shape[1] <= _MOST_MARKED else 1
    axes.plot(*np.nonzero(flags)[::-1], "o", color="black", markersize=size)
    axes.set_yticks(range(len(sizes)), map(_short, sizes.index))
    figure.colorbar(colours, label="PSI", ticks=[0, 0.1, 0.5, 1], aspect=4 + len(sizes))
    return figure


def before_and_after(cells: pd.DataFrame, period: str, by_change: bool = False) -> Figure:
    """Draw the shares `reference` and `new` of each cell.

    Args:
        by_change: Show the cells that changed most, as for categories, which have no order.
    """
    cells = cells[cells.to_numpy().any(axis=1)]
    if by_change:
        change = abs(cells["new"] - cells["reference"]).to_numpy()
        cells = cells.iloc[np.argsort(-change, kind="stable")[:_MOST_BARS]]
    figure = new_figure(3.6, 2.9)
    axes, places = figure.add_subplot(), np.arange(len(cells))
    axes.barh(places - 0.2, cells["reference"], 0.4, color=_OLD, label="reference")
    axes.barh(places + 0.2, cells["new"], 0.4, color=_NEW, label=_short(period))
    axes.set_yticks(places, map(_short, cells.index), fontsize=8)
    axes.invert_yaxis()
    axes.xaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    axes.locator_params(axis="x", nbins=4, steps=[1, 2, 5, 10])
    axes.spines[["top", "right"]].set_visible(False)
    labels = ["reference", _short(period)]
    bars: Any = axes.containers
    figure.legend(bars, labels, loc="outside upper center", ncols=2, frameon=False, fontsize=8)
    return figure


def _over_time(periods: pd.Index, label: str, height: float = 3.2) -> tuple[Figure, Any]:
    figure = new_figure(_WIDTH, height)
    axes = figure.add_subplot(ylabel=label)
    ticks = np.unique(np.linspace(0, len(periods) - 1, _MOST_TICKS).round().astype(int))
    axes.set_xticks(ticks, map(_short, periods[ticks]), rotation=25, ha="right", fontsize=9)
    axes.spines[["top", "right"]].set_visible(False)
    return figure, axes


def _short(name: object) -> str:
    text = " ".join(str(name).split())
    return literal(text if len(text) <= _LONGEST_LABEL else text[: _LONGEST_LABEL - 1] + "…")
