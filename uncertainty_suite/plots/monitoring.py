"""Plots of monitors' results."""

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


def spider(shares: pd.DataFrame, path: PathLike | None = None) -> Figure:
    """Draw a spider chart, with an outline for each monitor and a spoke for each class of data.

    Args:
        shares: A row for each monitor, and a column of shares from 0 to 1 for each class of data.
            The column `ID` is the share of normal inputs that pass; the others are shares caught.
        path: Where to save it, if anywhere. The suffix gives the format.

    Returns:
        The Matplotlib figure.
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
    """Draw a line for each monitor, across an upright axis for each class of data.

    Args:
        shares: A row for each monitor, and a column of shares from 0 to 1 for each class of data.
            The column `ID` is the share of normal inputs that pass; the others are shares caught.
        path: Where to save it, if anywhere. The suffix gives the format.

    Returns:
        The Matplotlib figure.
    """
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
    """Save a PNG of `spider` or `parallel_lines` for each row.

    Drawing the axes takes most of the time. So they are drawn once and kept as a background, on
    which each row's line and legend are painted.
    """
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
    """Draw where a monitor's scores lie against its threshold, for each class of data.

    A box holds the middle half of the scores, and its whiskers the middle 90%.

    Args:
        scores: The scores of each class of data, by its name. The first is the normal one.
        threshold: The score above which the monitor raises an alarm.
        path: Where to save it, if anywhere. The suffix gives the format.

    Returns:
        The Matplotlib figure.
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


def _spoke(name: str) -> str:
    return "ID (TNR)" if name == "ID" else re.sub("/ *", "/\n", literal(name), count=1)


def _name_lines(figure: Figure, lines: list[Any], names: pd.Index) -> None:
    labels = [literal(name) for name in names]
    place: Any = "outside upper center"
    figure.legend(lines, labels, loc=place, ncols=min(len(lines), 4), frameon=False, fontsize=9)
