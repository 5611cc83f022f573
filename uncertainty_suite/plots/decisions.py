"""Plots of what `us.metrics.judge` returns. A dict of judgements is drawn side by side."""

from collections.abc import Callable, Mapping
from math import ceil

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure, FigureBase
from matplotlib.ticker import MaxNLocator, PercentFormatter

from uncertainty_suite import metrics
from uncertainty_suite.core.files import PathLike
from uncertainty_suite.metrics import Evidence, Judgement
from uncertainty_suite.plots.canvas import finish, literal, new_figure

Judged = Judgement | Mapping[str, Judgement]
_Rows = dict[str, tuple[Evidence, np.ndarray]]  # by the name in the legend: evidence, and labels
_MOST_POINTS = 1000
_COLUMNS = 4
_GOOD, _BAD = "tab:blue", "tab:orange"


def judgement(judged: Judged, path: PathLike | None = None) -> Figure:
    """Draw all the plots that apply to a judgement, in one figure.

    For classes those are `reliability_diagram`, `risk_coverage` and `score_histograms`. For
    regression they are `regression_bands` and `risk_coverage`.

    >>> import uncertainty_suite as us
    >>> judged = us.metrics.judge([0.9, 0.6, 0.2], [1, 0, 0], "pcs")
    >>> [axes.get_title() for axes in judgement(judged).axes]
    ['Reliability', 'Risk and coverage', 'pcs']

    Args:
        judged: What `us.metrics.judge` returns, or a dict of such results by name.
        path: Where to save it, if anywhere. The suffix gives the format.

    Returns:
        The Matplotlib figure.

    Raises:
        ValueError: If judgements of classes are mixed with those of regression.
    """
    rows = _rows(judged)
    if _is_regression(rows):
        figure = new_figure(11, 3.8 * len(rows))
        grid = figure.add_gridspec(1, 2, width_ratios=(3, 2))
        left, right = figure.add_subfigure(grid[0]), figure.add_subfigure(grid[1])
        _panels(left, rows, _draw_band, columns=1)
        _draw_risk(right.subplots(), rows)
    else:
        lower = 2.3 * ceil(len(rows) / _COLUMNS)
        figure = new_figure(11, 4.2 + lower)
        grid = figure.add_gridspec(2, height_ratios=(4.2, lower))
        top, bottom = figure.add_subfigure(grid[0]), figure.add_subfigure(grid[1])
        for draw, axes in zip((_draw_reliability, _draw_risk), top.subplots(1, 2), strict=True):
            draw(axes, rows)
        _panels(bottom, rows, _draw_histogram, _COLUMNS)
    return finish(figure, path)


def reliability_diagram(judged: Judged, path: PathLike | None = None) -> Figure:
    """Draw accuracy against confidence. Points below the diagonal are overconfident.

    Args:
        judged: What `us.metrics.judge` returns, or a dict of such results by name.
        path: Where to save it, if anywhere. The suffix gives the format.

    Returns:
        The Matplotlib figure.

    Raises:
        ValueError: If a judgement is of regression.
    """
    figure = new_figure(5.2, 4.8)
    _draw_reliability(figure.subplots(), _rows(judged, regression=False))
    return finish(figure, path)


def risk_coverage(judged: Judged, path: PathLike | None = None) -> Figure:
    """Draw the error among accepted inputs, as ever less certain ones are accepted.

    Args:
        judged: What `us.metrics.judge` returns, or a dict of such results by name.
        path: Where to save it, if anywhere. The suffix gives the format.

    Returns:
        The Matplotlib figure.
    """
    figure = new_figure()
    _draw_risk(figure.subplots(), _rows(judged))
    return finish(figure, path)


def score_histograms(judged: Judged, path: PathLike | None = None) -> Figure:
    """Draw each quantifier's scores for the right and for the wrong predictions.

    Args:
        judged: What `us.metrics.judge` returns, or a dict of such results by name.
        path: Where to save it, if anywhere. The suffix gives the format.

    Returns:
        The Matplotlib figure.

    Raises:
        ValueError: If a judgement is of regression.
    """
    rows = _rows(judged, regression=False)
    figure = new_figure(2 + 2.3 * min(len(rows), _COLUMNS), 2.8 * ceil(len(rows) / _COLUMNS))
    _panels(figure, rows, _draw_histogram, _COLUMNS)
    return finish(figure, path)


def regression_bands(judged: Judged, path: PathLike | None = None) -> Figure:
    """Draw intervals and true values, sorted by the prediction. Of many, 1,000 are shown.

    Args:
        judged: What `us.metrics.judge` returns, or a dict of such results by name.
        path: Where to save it, if anywhere. The suffix gives the format.

    Returns:
        The Matplotlib figure.

    Raises:
        ValueError: If a judgement is of classes.
    """
    rows = _rows(judged, regression=True)
    figure = new_figure(7, 3.6 * len(rows))
    _panels(figure, rows, _draw_band, columns=1)
    return finish(figure, path)


def _rows(judged: Judged, regression: bool | None = None) -> _Rows:
    """What to draw for each quantifier of each judgement. `regression` requires one kind."""
    named = judged if isinstance(judged, Mapping) else {"": judged}
    if not named or not all(isinstance(each, Judgement) for each in named.values()):
        raise TypeError(
            f"Expected what us.metrics.judge returns, or a dict of them, got {type(judged)}."
        )
    kinds = {each.is_regression for each in named.values()}
    if len(kinds if regression is None else kinds | {regression}) > 1:
        raise ValueError(
            "Reliability diagrams and histograms need judgements of classes, and bands need "
            "judgements of regression. us.plots.judgement draws what suits one kind."
        )
    rows = {}
    for title, each in named.items():
        for name, evidence in each.evidence.items():
            parts = [title] if title and len(each.evidence) == 1 else [title, name]
            rows[literal(": ".join(map(str, filter(None, parts))))] = evidence, each.labels
    return rows


def _is_regression(rows: _Rows) -> bool:
    return any(evidence.interval is not None for evidence, _ in rows.values())


def _panels(
    figure: FigureBase,
    rows: _Rows,
    draw: Callable[[Axes, Evidence, np.ndarray], None],
    columns: int,
) -> None:
    """Give each row a panel of its own, and the first of them the legend."""
    columns = min(columns, len(rows))
    for position, (name, row) in enumerate(rows.items()):
        axes = figure.add_subplot(ceil(len(rows) / columns), columns, position + 1)
        draw(axes, *row)
        axes.set_title(name, fontsize="medium")
        if position % columns:
            axes.set_ylabel("")
        if position == 0:
            axes.legend(fontsize="small")


def _draw_reliability(axes: Axes, rows: _Rows) -> None:
    curves: dict[int, tuple[metrics.Reliability, list[str]]] = {}
    for name, (evidence, _) in rows.items():  # quantifiers that read the same share one curve
        if evidence.reliability is not None:
            curves.setdefault(id(evidence.reliability), (evidence.reliability, []))[1].append(name)
    axes.plot([0, 1], [0, 1], color="grey", linestyle=":")
    lines, labels = [], []
    for curve, names in curves.values():
        colour = f"C{list(rows).index(names[0])}"
        full = curve.inputs >= curve.inputs.sum() / 200  # near-empty bins would make it zigzag
        lines += axes.plot(curve.confidence[full], curve.accuracy[full], color=colour, linewidth=1)
        sizes = 4 + 200 * curve.inputs / curve.inputs.sum()
        axes.scatter(curve.confidence, curve.accuracy, sizes, color=colour, alpha=0.8)
        others = f" and {len(names) - 1} more" if len(names) > 1 else ""
        labels.append(f"{names[0]}{others}: ECE {curve.error:.3f}")
    of_units = all(evidence.of_units for evidence, _ in rows.values())
    claim, found = ("Probability", "Share of class 1") if of_units else ("Confidence", "Accuracy")
    axes.set(xlabel=f"{claim} (area: share of inputs)", ylabel=found, title="Reliability")
    axes.legend(lines, labels, fontsize="small", loc="upper left")


def _draw_risk(axes: Axes, rows: _Rows) -> None:
    lines, labels = [], []
    for name, (evidence, _) in rows.items():
        share, risk = metrics.risk_coverage_curve(evidence.losses.ravel(), evidence.scores.ravel())
        shown = _evenly_spaced(len(share))
        shown = shown[share[shown] >= 0.02]  # the risk of the first few inputs is mostly noise
        lines += axes.plot(share[shown], risk[shown], linewidth=1.2)
        labels.append(f"{name}: AURC {risk.mean():.3g}")
    error = "Mean absolute error" if _is_regression(rows) else "Error rate"
    axes.set(xlabel="Inputs accepted", ylabel=f"{error} among them", title="Risk and coverage")
    axes.set(xlim=(0, 1), ylim=(0, None))
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    axes.legend(lines, labels, fontsize="small")


def _draw_histogram(axes: Axes, evidence: Evidence, labels: np.ndarray) -> None:
    scores = evidence.scores.astype(np.float64)
    is_confidence = scores.max() <= 0 and scores.min() < 0
    scores = -scores if is_confidence else scores
    edges = np.histogram_bin_edges(scores, 20)
    for name, wrong, colour in (("right", False, _GOOD), ("wrong", True, _BAD)):
        counts = np.histogram(scores[evidence.losses == wrong], edges)[0]
        label = f"{name} ({counts.sum():,})"
        axes.stairs(
            counts / max(counts.sum(), 1), edges, fill=True, alpha=0.55, color=colour, label=label
        )
    axes.set(xlabel="Confidence" if is_confidence else "Uncertainty", ylabel="Share of group")
    axes.xaxis.set_major_locator(MaxNLocator(4))


def _draw_band(axes: Axes, evidence: Evidence, labels: np.ndarray) -> None:
    assert evidence.interval is not None
    columns = np.stack([x.ravel() for x in (evidence.predictions, labels, *evidence.interval)])
    share = metrics.interval_coverage(*columns[1:])
    rank = _evenly_spaced(columns.shape[1])
    centre, truth, lower, upper = columns[:, columns[0].argsort()[rank]]
    inside = (lower <= truth) & (truth <= upper)
    axes.fill_between(rank, lower, upper, step="mid", alpha=0.25, linewidth=0, label="interval")
    axes.plot(rank, centre, color="black", linewidth=1, label="prediction")
    axes.scatter(rank[inside], truth[inside], 8, _GOOD, label="truth inside")
    axes.scatter(rank[~inside], truth[~inside], 14, _BAD, marker="x", label="truth outside")
    axes.set(xlabel=f"Inputs, by prediction ({share:.1%} inside)", ylabel="Target")


def _evenly_spaced(count: int) -> np.ndarray:
    """The positions of the points to draw, out of so many."""
    return np.linspace(0, count - 1, min(count, _MOST_POINTS)).round().astype(int)
