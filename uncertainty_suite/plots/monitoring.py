"""Plots of monitors' results, of their tuning, and of drift."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter
from PIL import Image

from uncertainty_suite.core.files import PathLike, atomic_write
from uncertainty_suite.plots.canvas import finish, literal, new_figure

_NORMAL, _OOD = "tab:blue", "tab:orange"
_MOST_COLUMNS = 8
_CHANGE = "tab:red"


def spider(shares: pd.DataFrame, path: PathLike | None = None) -> Figure:
    """Draw an outline for each row (a monitor) and a spoke for each column (a share from 0 to 1).

    The column `ID` is the share of normal inputs that pass; the others are shares caught.
    """
    figure = new_figure(7.6, 5.2)
    axes: Any = figure.add_subplot(projection="polar")
    axes.set_theta_zero_location("N")
    axes.set_theta_direction(-1)
    angles = np.linspace(0, 2 * np.pi, shares.shape[1], endpoint=False)
    lines = []
    for values in shares.to_numpy():
        lines += axes.plot([*angles, angles[0]], [*values, values[0]], marker="o", markersize=3)
        axes.fill(angles, values, color=lines[-1].get_color(), alpha=0.2 / len(shares))
    axes.set_xticks(angles, map(_spoke, shares.columns), fontsize=9)
    for label, sine in zip(axes.get_xticklabels(), np.sin(angles).round(3), strict=True):
        label.set_horizontalalignment("left" if sine > 0 else "right" if sine < 0 else "center")
    axes.set_yticks([0.25, 0.5, 0.75, 1], ["25%", "50%", "75%", ""], fontsize=8, color="grey")
    axes.set_ylim(0, 1.03)
    axes.set_rlabel_position(180 / len(angles))
    axes.spines["polar"].set_visible(False)
    _name_lines(figure, lines, shares.index)
    return finish(figure, path)


def parallel_lines(shares: pd.DataFrame, path: PathLike | None = None) -> Figure:
    """Draw what `spider` draws, on parallel axes."""
    figure = new_figure(max(6.4, 0.6 * shares.shape[1]), 4.4)
    axes = figure.add_subplot()
    lines = axes.plot(shares.to_numpy().T, marker="o", markersize=4, clip_on=False)
    names = [_spoke(name).replace("\n", "") for name in shares.columns]
    axes.set_xticks(range(len(names)), names, rotation=35, ha="right", rotation_mode="anchor")
    axes.tick_params(axis="x", labelsize=8)
    axes.set_ylim(0, 1)
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.grid(axis="x")
    axes.spines[["top", "right"]].set_visible(False)
    _name_lines(figure, lines, shares.index)
    return finish(figure, path)


def save_each_row(
    plot: Callable[[pd.DataFrame], Figure], shares: pd.DataFrame, paths: Sequence[PathLike]
) -> None:
    """Save a PNG of `spider` or `parallel_lines` for each row. The axes are drawn only once."""
    if not paths:
        return
    figure = plot(shares.iloc[:1])
    canvas, axes, legend = FigureCanvasAgg(figure), figure.axes[0], figure.legends[0]
    changing = [*axes.patches, *axes.lines, legend]
    figure.draw_without_rendering()
    figure.set_layout_engine("none")
    for artist in changing:
        artist.set_visible(False)
    canvas.draw()
    background = canvas.copy_from_bbox(figure.bbox)
    places = np.asarray(axes.lines[0].get_xdata())
    for name, row, path in zip(shares.index, shares.to_numpy(), paths, strict=True):
        values = np.resize(row, len(places))  # a spider's outline ends where it began
        axes.lines[0].set_ydata(values)
        for area in axes.patches:
            area.set(xy=np.column_stack([places, values]))
        legend.get_texts()[0].set_text(literal(name))
        canvas.restore_region(background)
        for artist in changing:
            artist.set_visible(True)
            figure.draw_artist(artist)
        with atomic_write(path) as partial:
            picture = Image.fromarray(np.asarray(canvas.buffer_rgba())).convert("RGB")
            picture.save(partial, compress_level=1)


def score_ranges(
    scores: Mapping[str, np.ndarray], threshold: float, path: PathLike | None = None
) -> Figure:
    """Draw where each class's scores lie against the threshold. The first class is the normal one.

    A box holds the middle half of the scores, and its whiskers the middle 90%.
    """
    figure = new_figure(8, 1.1 + 0.3 * len(scores))
    axes = figure.add_subplot()
    finite = np.concatenate([[threshold], *scores.values()])
    finite = finite[np.isfinite(finite)]
    for row, values in enumerate(scores.values()):
        ends = np.quantile(values.clip(finite.min(), finite.max()), [0.05, 0.25, 0.5, 0.75, 0.95])
        colour = _OOD if row else _NORMAL
        axes.hlines([row] * 2, ends[:2], ends[:2:-1], colors=colour, linewidths=[1.2, 9])
        axes.plot(ends[2], row, "|", color="black", markersize=9)
    axes.axvline(threshold, color="black", linestyle="--", linewidth=1)
    medians = [np.median(values.clip(finite.min(), finite.max())) for values in scores.values()]
    if finite.min() > 0 and max(medians) > 30 * min(medians):
        axes.set_xscale("log")
    axes.set_yticks(range(len(scores)), map(literal, scores), fontsize=9)
    axes.set_ylim(len(scores) - 0.4, -0.6)
    axes.set_xlabel("Score (an alarm to the right of the dashed threshold)")
    axes.spines[["top", "right"]].set_visible(False)
    return finish(figure, path)


def pareto_front(table: pd.DataFrame, path: PathLike | None = None) -> Figure:
    """Draw the table of `tuning.pareto`: a front for two OOD classes, parallel lines for more."""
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
    axes.plot(*table[columns].to_numpy().T, "o", color=_NORMAL, label="validation")
    front = table[table["optimal"]] if "optimal" in table else table
    axes.plot(*front[columns].sort_values(columns).to_numpy().T, color=_NORMAL)
    for place, rows in groups if not weights.empty else ():
        ends = dict.fromkeys(f"{w:.2g}" for w in weights.loc[rows.index].iloc[[0, -1], 0])
        axes.annotate("–".join(ends), place, (5, 5), textcoords="offset points", fontsize=8)
    if all(f"test-{name}" in table for name in names):
        axes.plot(*(table[f"test-{name}"] for name in names), "x", color=_OOD, label="test")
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
    """Draw the objective at each point that `tuning.tune` tried, and the best so far."""
    figure = new_figure()
    axes = figure.add_subplot(xlabel="Point tried", ylabel="Objective on validation data")
    steps = np.arange(1, len(history) + 1)
    axes.plot(steps, history["objective"], ".", label="this point")
    axes.step(steps, history["objective"].cummax(), where="post", label="best so far")
    axes.legend()
    return finish(figure, path)


def _spoke(name: str) -> str:
    return "ID (TNR)" if name == "ID" else re.sub("/ *", "/\n", literal(name), count=1)


def _name_lines(figure: Figure, lines: list[Any], names: pd.Index) -> None:
    labels = [literal(name) for name in names]
    place: Any = "outside upper center"
    figure.legend(lines, labels, loc=place, ncols=min(len(lines), 4), frameon=False, fontsize=9)


def concept_drift(data: Any, result: Any, path: PathLike | None = None) -> Figure:
    """Draw a series, or its first 8 columns, above the result of `concept_check`.

    A pandas index of dates or numbers becomes the time axis.
    """
    scores, threshold, locations = result
    table = pd.DataFrame(data if hasattr(data, "iloc") else np.asarray(data))
    if len(table) != len(scores):
        raise ValueError(
            f"The result has {len(scores)} scores, but the series has {len(table)} points. "
            "Pass the series that was checked."
        )
    is_axis = table.index.dtype.kind in "Miuf" and table.index.is_monotonic_increasing
    times = table.index if is_axis else pd.RangeIndex(len(table))
    shown = table.iloc[:, :_MOST_COLUMNS]
    figure = new_figure(8, 2.4 + 1.4 * shown.shape[1])
    *panels, below = figure.subplots(shown.shape[1] + 1, sharex=True)
    for axes, (name, column) in zip(panels, shown.items(), strict=True):
        axes.plot(times, column.to_numpy(float), linewidth=0.8)
        axes.set_ylabel(literal(name) if isinstance(name, str) else f"column {name}")
    scored = np.flatnonzero(scores)
    inside = slice(scored[0], scored[-1] + 1) if scored.size else slice(None)
    below.plot(times[inside], scores[inside], color="black", linewidth=0.9, label="score")
    below.axhline(threshold, color="tab:orange", linestyle="--", label="threshold")
    for axes in (*panels, below):
        style: dict[str, Any] = {"color": _CHANGE, "linewidth": 1, "label": "change"}
        axes.vlines(times[locations], 0, 1, transform=axes.get_xaxis_transform(), **style)
    below.set(ylabel="drift score", xlabel=literal(times.name or "time"), ylim=(0, None))
    figure.legend(*below.get_legend_handles_labels(), loc="outside upper right", ncols=3)
    return finish(figure, path)


def drift_roc(results: Any, path: PathLike | None = None) -> Figure:
    """Draw what `DriftDetectionExperiment.evaluate` returns, or a dict of such results by name."""
    named = results if isinstance(results, Mapping) else {"detector": results}
    figure = new_figure(5.2, 5.0)
    axes = figure.subplots()
    axes.plot([0, 1], [0, 1], color="grey", linestyle=":")
    lines = [axes.plot(*curve)[0] for _, curve in named.values()]
    labels = [f"{literal(name)} (AUC {auc:.2f})" for name, (auc, _) in named.items()]
    axes.legend(lines, labels, loc="lower right")
    axes.set(xlabel="clean batches flagged", ylabel="drifted batches flagged", aspect="equal")
    return finish(figure, path)
