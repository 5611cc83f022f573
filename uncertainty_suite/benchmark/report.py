"""The HTML report: one file, with no script and nothing to fetch."""

import base64
import io
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from PIL import Image

from uncertainty_suite import __version__, metrics, plots
from uncertainty_suite.benchmark.results import ID, Results
from uncertainty_suite.core.files import PathLike, atomic_write

_BLIND = 0.5  # a monitor that catches less of a class is said to miss it
_CLASSES = (
    "On normal inputs, as fractions. Accuracy, nll, brier and ece (calibration error) describe "
    "the probabilities that each quantifier reads. error_auroc (higher is better) and aurc (lower "
    "is better) say how well its score singles out the wrong predictions."
)
_REGRESSION = (
    "On normal inputs. rmse and nll describe the predictions, and coverage and width their "
    "intervals. aurc (lower is better) says how well the spread singles out large errors."
)


@dataclass(frozen=True)
class Section:
    """A further part of the report. Its text and cells are shown as they are, never as HTML."""

    title: str
    text: str = ""
    tables: Sequence[pd.DataFrame] = ()
    figures: Sequence[Figure] = ()

    @classmethod
    def from_judgement(cls, judgement: metrics.Judgement, subject: str = "the model") -> "Section":
        """A section for the result of `metrics.judge`."""
        text = _REGRESSION if judgement.is_regression else _CLASSES
        title = f"Does {subject} know when it is wrong?"
        return cls(title, text, [judgement.table], [plots.judgement(judgement)])


def write_html(
    path: PathLike, sections: Iterable[Any] = (), results: Results | None = None
) -> Path:
    """Write a page of `sections`, each a `Section` or what `metrics.judge` returns.

    With `results`, the page is the benchmark's report, and the sections follow its findings.
    """
    parts = [Section.from_judgement(s) if isinstance(s, metrics.Judgement) else s for s in sections]
    if not (parts or results) or not all(isinstance(part, Section) for part in parts):
        raise TypeError(f"Expected a list of Sections or results of metrics.judge, got {parts}.")
    pages = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    pages.filters |= {
        "figure": _figure_uri,
        "strip": _strip_uri,
        "percent": lambda share: f"{100 * share:.1f}",
        "cell": lambda value: f"{value:.4g}" if isinstance(value, float) else value,
        "shade": _shade,
    }
    template = pages.get_template("report.html.j2" if results else "page.html.j2")
    page = template.render(
        _findings(results) if results else {}, sections=parts, version=__version__
    )
    with atomic_write(path) as partial:
        partial.write_text(page, encoding="utf-8")
    return Path(path)


def _findings(results: Results) -> dict[str, Any]:
    best, table = results.recommended, results.table
    rows = table[table["monitor"] == best]
    short = {name: name.rpartition("/")[2] for name in rows["data"]}
    return {
        "short_names": short if len(set(short.values())) == len(short) else {n: n for n in short},
        "results": results,
        "best": best,
        "rows": list(rows.itertuples()),
        "missed": list(rows.loc[rows["TPR"] < _BLIND, "data"]),
        "cells": {(row.monitor, row.data): row for row in table.itertuples()},
        "mistakes": _mistake_aurocs(results),
        "ranges": plots.score_ranges(results.scores[best], results.monitor.threshold or 0.0),
    }


def _mistake_aurocs(results: Results) -> dict[str, float]:
    wrong = results.mistakes
    if wrong is None or not 0 < wrong.mean() < 1:
        return {}
    return {name: metrics.auroc(wrong, scores[ID]) for name, scores in results.scores.items()}


def _shade(value: float, middle: float) -> str:
    """A background: blue above `middle`, and orange below."""
    good = value >= middle
    depth = ((value - middle) / (1 - middle)) ** 2 if good else (1 - value / middle) ** 0.7
    return f"rgba({'66,146,214' if good else '240,130,40'},{0.55 * depth:.2f})"


def _png_uri(save: Any) -> str:
    buffer = io.BytesIO()
    save(buffer, format="png")
    return f"data:image/png;base64,{base64.b64encode(buffer.getvalue()).decode()}"


def _figure_uri(figure: Figure) -> str:
    return _png_uri(figure.savefig)


def _strip_uri(images: np.ndarray) -> str:
    """Images in [0, 1], side by side."""
    gap = max(1, images.shape[2] // 8)
    strip = np.hstack(list(np.pad(images, [(0, 0), (0, 0), (0, gap), (0, 0)], constant_values=1)))
    pixels = strip[..., :3] if strip.shape[-1] >= 3 else strip[..., 0]
    picture = Image.fromarray((255 * pixels).round().astype("uint8"))
    picture.thumbnail((72 * len(images), 64))
    return _png_uri(picture.save)
