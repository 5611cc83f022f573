"""Figures that leave Matplotlib's global state alone."""

import io
from pathlib import Path

from matplotlib.figure import Figure

from uncertainty_suite.core.files import PathLike, atomic_write


class NotebookFigure(Figure):
    """A figure that a notebook can show. A plain one shows as text until pyplot has been used."""

    def _repr_png_(self) -> bytes:
        picture = io.BytesIO()
        self.savefig(picture, format="png")
        return picture.getvalue()


def new_figure(width: float = 6.4, height: float = 4.0) -> Figure:
    """Return an empty figure, sized in inches, that pyplot does not know of."""
    return NotebookFigure(figsize=(width, height), dpi=120, layout="constrained")


def finish(figure: Figure, path: PathLike | None) -> Figure:
    """Save `figure` if there is a `path`, whose suffix gives the format, and return it."""
    if path is not None:
        with atomic_write(path) as partial:
            figure.savefig(partial, format=Path(path).suffix[1:].lower() or "png")
    return figure


def literal(text: object) -> str:
    """Return a user's label in a form that Matplotlib does not read as mathematics."""
    return str(text).replace("$", r"\$")
