"""Each promise of a guard, beside what was measured."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from uncertainty_suite.core.display import as_html, as_text
from uncertainty_suite.core.files import PathLike

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True, eq=False)
class Evaluation:
    """What `Guard.evaluate` found. It prints as a table, with its warnings below.

    Args:
        table: A row for each promise: `coverage`, `false_alarm_rate` and, with `max_error`,
            `accepted_error`. The columns are `promised`, `measured`, its 95% interval from `low` to
            `high`, the number of `inputs`, and the `status`: "kept", "within chance", "broken" or
            "not measured".
        by_class: For a classifier, `metrics.class_table` with the `promised` coverage and its
            `status`, which may also be "not promised". For a regressor, None.
        summary: Other figures by name, such as the `accuracy` and the share that is `accepted`.
        reasons: The share of all inputs that is accepted, and the share that each reason rejects.
        warnings: A sentence on each thing that is amiss.
        settings: What the guard is made of, in words.
        ood_scores: The monitor's scores of the `"normal"` inputs, and of any `"OOD"` ones.
        ood_threshold: The score above which the monitor raises the alarm; None without a monitor.
    """

    table: "pd.DataFrame"
    by_class: "pd.DataFrame | Any"
    summary: dict[str, float]
    reasons: dict[str, float]
    warnings: list[str]
    settings: dict[str, str]
    ood_scores: dict[str, np.ndarray]
    ood_threshold: float | None

    @property
    def is_kept(self) -> bool:
        """Whether no promise is broken, overall or for a class."""
        tables = (each for each in (self.table, self.by_class) if each is not None)
        return not any("broken" in set(each.status) for each in tables)

    def to_frame(self) -> "pd.DataFrame":
        """Return a copy of `table`."""
        return self.table.copy()

    def write_html(self, path: PathLike) -> Path:
        """Write a report: one page, with its picture inside, that needs no other file.

        Args:
            path: The file to write.

        Returns:
            That path.
        """
        from uncertainty_suite import plots
        from uncertainty_suite.pages import write_page

        picture = None
        if self.ood_threshold is not None:
            picture = plots.score_ranges(self.ood_scores, self.ood_threshold)
        return write_page(path, "guard/report.html.j2", found=self, scores=picture)

    def __repr__(self) -> str:
        return as_text(self.table.round(3), self._notes())

    def _repr_html_(self) -> str:
        return as_html(self.table.round(3), self._notes())

    def _notes(self) -> list[str]:
        figures = ", ".join(f"{name} {value:.3g}" for name, value in self.summary.items())
        return [figures, *self.warnings]
