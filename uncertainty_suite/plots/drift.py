"""Plots of changes in a series, and of how well detectors find drift."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from numpy.typing import ArrayLike

from uncertainty_suite.core.files import PathLike
from uncertainty_suite.plots.canvas import finish, literal, new_figure

_MOST_COLUMNS = 8
_CHANGE = "tab:red"
_Evaluation = tuple[float, Any]  # the area, and the curve


def concept_drift(
    data: ArrayLike, result: tuple[np.ndarray, float, Any], path: PathLike | None = None
) -> Figure:
    """Draw a series above its drift scores, and mark the changes that were found.

    Args:
        data: The series that was checked. Of a table, the first 8 columns are drawn. A pandas
            index of dates or numbers becomes the time axis.
        result: What `concept_check` returned for it.
        path: Where to save it, if anywhere. The suffix gives the format.

    Returns:
        The Matplotlib figure.

    Raises:
        ValueError: If the result is that of a series of another length.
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


def drift_roc(
    results: _Evaluation | Mapping[str, _Evaluation], path: PathLike | None = None
) -> Figure:
    """Draw how well detectors tell drifted batches from clean ones, as ROC curves.

    Args:
        results: What `DriftDetectionExperiment.evaluate` returns, or a dict of those by name.
        path: Where to save it, if anywhere. The suffix gives the format.

    Returns:
        The Matplotlib figure.
    """
    named = results if isinstance(results, Mapping) else {"detector": results}
    figure = new_figure(5.2, 5.0)
    axes = figure.subplots()
    axes.plot([0, 1], [0, 1], color="grey", linestyle=":")
    lines = [axes.plot(*curve)[0] for _, curve in named.values()]
    labels = [f"{literal(name)} (AUC {auc:.2f})" for name, (auc, _) in named.items()]
    axes.legend(lines, labels, loc="lower right")
    axes.set(xlabel="clean batches flagged", ylabel="drifted batches flagged", aspect="equal")
    return finish(figure, path)
