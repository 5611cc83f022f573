"""Fill a template, with every value escaped and every picture embedded."""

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

from uncertainty_suite import metrics, plots
from uncertainty_suite.core.files import PathLike, atomic_write
from uncertainty_suite.core.version import __version__

_GAP = "–"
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
    """A part of a report's web page. Its text and cells are shown as they are, never as HTML.

    Args:
        title: The heading.
        text: A paragraph under the heading.
        tables: DataFrames to show. A long one is folded away until the reader opens it.
        figures: Matplotlib figures, which are embedded as pictures.
        warnings: Sentences to highlight under the tables.
    """

    title: str
    text: str = ""
    tables: Sequence[pd.DataFrame] = ()
    figures: Sequence[Figure] = ()
    warnings: Sequence[str] = ()

    @classmethod
    def from_judgement(cls, judgement: metrics.Judgement, subject: str = "the model") -> "Section":
        """Make a section that shows how well a model knows when it is wrong.

        Args:
            judgement: The result of `metrics.judge`.
            subject: What the heading calls the model.

        Returns:
            A section with the judgement's table, plot and notes.
        """
        text = _REGRESSION if judgement.is_regression else _CLASSES
        title = f"Does {subject} know when it is wrong?"
        return cls(title, text, [judgement.table], [plots.judgement(judgement)], judgement.notes)


def write_page(
    path: PathLike,
    template: str = "pages/page.html.j2",
    /,
    sections: Iterable[Any] = (),
    **values: Any,
) -> Path:
    """Write a page, and return its path.

    Args:
        template: Its path inside the package. It extends `pages/page.html.j2`, whose blocks are
            `title`, `findings` and `appendix`, and may import `pages/parts.html.j2`.
        sections: Each a `Section` or what `metrics.judge` returns. They follow the findings.
        values: What the template reads. Its filters are `percent`, `cell`, `shade`, `figure` (of a
            Matplotlib figure) and `strip` (of images in [0, 1]).

    Raises:
        TypeError: If a section is neither.
    """
    parts = [Section.from_judgement(s) if isinstance(s, metrics.Judgement) else s for s in sections]
    if not all(isinstance(part, Section) for part in parts):
        raise TypeError(f"Expected a list of Sections or results of metrics.judge, got {parts}.")
    pages = jinja2.Environment(
        loader=jinja2.PackageLoader("uncertainty_suite", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    pages.filters |= {
        "figure": _figure_uri,
        "strip": _strip_uri,
        "percent": _percent,
        "cell": _cell,
        "shade": _shade,
    }
    page = pages.get_template(template).render(values, sections=parts, version=__version__)
    with atomic_write(path) as partial:
        partial.write_text(page, encoding="utf-8", errors="replace")
    return Path(path)


def _is_gap(value: Any) -> bool:
    return pd.isna(value) is True


def _percent(share: float | None) -> str:
    return _GAP if share is None or _is_gap(share) else f"{100 * share:.1f}"


def _cell(value: Any) -> Any:
    if _is_gap(value):
        return _GAP
    if not isinstance(value, float | np.floating):
        return value
    return f"{value:,.0f}" if 1e4 <= abs(float(value)) < 1e12 else f"{value:.4g}"


def _shade(value: float, middle: float) -> str:
    """A background for a share: blue above `middle`, and orange below."""
    if _is_gap(value):
        return "none"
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
