"""Plots of the tuning of monitors."""

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from uncertainty_suite.core.files import PathLike
from uncertainty_suite.plots.canvas import finish, literal, new_figure
from uncertainty_suite.plots.monitoring import parallel_lines

_VALIDATION, _TEST = "tab:blue", "tab:orange"


def pareto_front(table: pd.DataFrame, path: PathLike | None = None) -> Figure:
    """Draw the trade-off between OOD classes: a front for two, and parallel lines for more.

    Args:
        table: What `us.tuning.pareto` returns.
        path: Where to save it, if anywhere. The suffix gives the format.

    Returns:
        The Matplotlib figure.

    Raises:
        ValueError: If the table has results for fewer than two classes.
    """
    names = [name.removeprefix("result-") for name in table.filter(regex="^result-(?!id$)")]
    if len(names) < 2:
        raise ValueError(f"Expected two columns named result-<class>, got {list(table.columns)}.")
    columns = [f"result-{name}" for name in names]
    groups = table.groupby(columns, sort=True)
    weights = table.filter(regex="^weight-")
    if len(names) > 2:
        firsts = groups.head(1)
        labels = [" : ".join(f"{w:.2g}" for w in weights.loc[row]) for row in firsts.index]
        return parallel_lines(pd.DataFrame(firsts[columns].to_numpy(), labels, names), path)
    figure = new_figure(6, 5)
    axes = figure.add_subplot()
    axes.plot(*table[columns].to_numpy().T, "o", color=_VALIDATION, label="validation")
    front = table[table["optimal"]] if "optimal" in table else table
    axes.plot(*front[columns].sort_values(columns).to_numpy().T, color=_VALIDATION)
    for place, rows in groups if not weights.empty else ():
        ends = dict.fromkeys(f"{w:.2g}" for w in weights.loc[rows.index].iloc[[0, -1], 0])
        axes.annotate("–".join(ends), place, (5, 5), textcoords="offset points", fontsize=8)
    if all(f"test-{name}" in table for name in names):
        axes.plot(*(table[f"test-{name}"] for name in names), "x", color=_TEST, label="test")
    for axis, name in zip((axes.xaxis, axes.yaxis), names, strict=True):
        axis.set_label_text(f"{literal(name)} caught")
        axis.set_major_formatter(PercentFormatter(1))
    axes.set_title(f"Best results, by the weight of {literal(names[0])}", fontsize=10)
    low, high = axes.dataLim.get_points()
    margin = np.maximum(0.12 * (high - low), 0.02)  # a closer view would magnify chance
    xlim, ylim = np.clip([low - margin, high + margin], -0.02, 1.02).T
    axes.set(xlim=xlim, ylim=ylim)
    axes.legend()
    return finish(figure, path)


def tuning_history(history: pd.DataFrame, path: PathLike | None = None) -> Figure:
    """Draw the objective at each point that `us.tuning.tune` tried, and the best so far.

    Args:
        history: The `history` of what `tune` returned.
        path: Where to save it, if anywhere. The suffix gives the format.

    Returns:
        The Matplotlib figure.
    """
    figure = new_figure()
    axes = figure.add_subplot(xlabel="Point tried", ylabel="Objective on validation data")
    steps = np.arange(1, len(history) + 1)
    axes.plot(steps, history["objective"], ".", label="this point")
    axes.step(steps, history["objective"].cummax(), where="post", label="best so far")
    axes.legend()
    return finish(figure, path)
