"""What a benchmark found, with its 95% confidence intervals."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from uncertainty_suite import metrics
from uncertainty_suite.core.display import as_html, as_text
from uncertainty_suite.core.files import PathLike
from uncertainty_suite.metrics.intervals import (
    aupr_interval,
    auroc_interval,
    auroc_variance,
    fpr95_interval,
    rate_interval,
)
from uncertainty_suite.monitors import Monitor

ID = "ID"
_BLIND = 0.5  # a monitor that catches less of a class is said to miss it
_HARMFUL = 0.1  # a class that costs less of the right answers is said to do little harm
_LEAST_WEIGHT = 0.01  # so that classes which all do no harm count alike


def with_labels(normal: np.ndarray, ood: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The labels and scores that the metrics take, with OOD as the positive class."""
    return np.repeat([0, 1], [len(normal), len(ood)]), np.concatenate([normal, ood])


def harm_of(name: str, accuracies: Mapping[str, float]) -> float:
    """The share of the model's right answers that a class costs; 1 if its accuracy is unknown."""
    if name not in accuracies or not accuracies[ID]:
        return 1.0
    return max(1 - accuracies[name] / accuracies[ID], 0.0)


def weighted_by_harm(values: Mapping[str, float], accuracies: Mapping[str, float]) -> float:
    """The mean of a figure over OOD classes, each counting as much as it harms the model."""
    weights = [max(harm_of(name, accuracies), _LEAST_WEIGHT) for name in values]
    return float(np.average(list(values.values()), weights=weights))


@dataclass(frozen=True, repr=False)
class Results:
    """The outcome of `run`. It prints as its `ranking`, with the recommendation.

    All figures are on test data, as fractions. OOD is the positive class.

    Args:
        monitors: The monitors by name, fitted and with their thresholds.
        scores: For each monitor, its scores on `"ID"` and on each OOD class.
        validation_auroc: Each monitor's `weighted_AUROC` on validation data, if there are several.
        histories: For each tuned monitor, the points that were tried.
        skipped: Why a monitor or an OOD class does not apply to this model.
        setup: The model, the data and how the monitors were set, in words.
        warnings: Reasons to doubt the figures, such as a model that only guesses.
        mistakes: Which normal inputs the model got wrong, if that is known.
        pictures: A few images of each class, in [0, 1].
        accuracies: The model's accuracy on `"ID"`, and on each class that keeps the normal labels.
    """

    monitors: dict[str, Monitor]
    scores: dict[str, dict[str, np.ndarray]]
    validation_auroc: dict[str, float] = field(default_factory=dict)
    histories: dict[str, pd.DataFrame] = field(default_factory=dict)
    skipped: dict[str, str] = field(default_factory=dict)
    setup: dict[str, str] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    mistakes: np.ndarray | None = None
    pictures: dict[str, np.ndarray] = field(default_factory=dict)
    accuracies: dict[str, float] = field(default_factory=dict)

    @cached_property
    def table(self) -> pd.DataFrame:
        """A row for each `monitor` and OOD class (`data`).

        `FPR95` is the share of normal inputs that alarm when 95% of the OOD inputs do. `TPR` and
        `TNR` are at the monitor's threshold. `_low` and `_high` are the ends of 95% intervals.
        `accuracy` is the model's on that class, and `harm` the share of its right answers lost.
        """
        return pd.DataFrame(
            self._row(monitor, name)
            for monitor, scores in self.scores.items()
            for name in scores
            if name != ID
        )

    @cached_property
    def ranking(self) -> pd.DataFrame:
        """A row for each monitor, with its means and weakest class, by falling `weighted_AUROC`.

        That is the mean AUROC in which each class counts by its `harm`.
        """
        groups = self.table.groupby("monitor", sort=False)
        means = groups[["AUROC", "AUPR", "FPR95", "TPR", "TNR"]].mean()
        means["weighted_AUROC"] = [
            weighted_by_harm(dict(zip(rows["data"], rows["AUROC"], strict=True)), self.accuracies)
            for _, rows in groups
        ]
        worst = self.table.loc[groups["AUROC"].idxmin()].set_index("monitor")
        means = means.assign(worst_AUROC=worst["AUROC"], worst_class=worst["data"])
        return means.sort_values("weighted_AUROC", ascending=False, kind="stable")

    @property
    def recommended(self) -> str:
        """The name of the monitor with the best `weighted_AUROC` on validation data."""
        return max(self.monitors, key=lambda name: self.validation_auroc.get(name, 0))

    @property
    def monitor(self) -> Monitor:
        """The recommended monitor, ready for use."""
        return self.monitors[self.recommended]

    def missed(self, harmful: bool = True) -> pd.DataFrame:
        """The OOD classes of which the recommended monitor catches less than half.

        Args:
            harmful: True gives those that cost the model a tenth of its right answers or more, and
                False the others.

        Returns:
            Their rows of `table`. The class that does most harm unnoticed comes first.
        """
        rows = self.table[
            (self.table["monitor"] == self.recommended) & (self.table["TPR"] < _BLIND)
        ]
        rows = rows[(rows["harm"] >= _HARMFUL) == harmful]
        return rows.iloc[np.argsort(-(rows["harm"] * (1 - rows["TPR"])).to_numpy(), kind="stable")]

    def write_html(self, path: PathLike, sections: Iterable[Any] = ()) -> Path:
        """Write the report, as one HTML file that needs nothing else.

        Args:
            path: Where to write it.
            sections: Further parts, each a `Section` or a result of `metrics.judge`.

        Returns:
            The path.
        """
        from uncertainty_suite.benchmark.report import write_html

        return write_html(path, sections, self)

    def write_files(
        self, prefix: PathLike, *, latex: bool = False, intervals: bool = False, rates: bool = True
    ) -> list[Path]:
        """Write the CSV tables and plots that Monitizer writes.

        Args:
            prefix: For the prefix `O`, each monitor gets `O-auroc.csv`. With several monitors, each
                one's files start with `<monitor>_`, and `O-collective.csv` joins them.
            latex: Put a `.tex` file beside each table.
            intervals: Add columns for the 95% intervals.
            rates: Also write the rates at the threshold: `O-id.csv`, `O-ood.csv`, `O.csv`, plots.

        Returns:
            The paths of all the files.
        """
        from uncertainty_suite.benchmark.exports import write_files

        return write_files(self, prefix, latex, intervals, rates)

    def to_frame(self) -> pd.DataFrame:
        """A copy of `table`: a row for each monitor and OOD class."""
        return self.table.copy()

    def __repr__(self) -> str:
        return as_text(self.ranking.rename_axis(None), self._notes())

    def _repr_html_(self) -> str:
        return as_html(self.ranking.rename_axis(None), self._notes())

    def _notes(self) -> list[str]:
        warnings = list(self.warnings)
        if missed := ", ".join(self.missed()["data"]):
            warnings.insert(0, f"It mostly misses these harmful classes: {missed}.")
        choice = f"Recommended: {self.recommended} (threshold {self.monitor.threshold:.9g})"
        return [choice, *(f"Warning: {warning}" for warning in warnings)]

    def _row(self, monitor: str, name: str) -> dict[str, Any]:
        normal, ood = self.scores[monitor][ID], self.scores[monitor][name]
        threshold = self.monitors[monitor].threshold
        pair = with_labels(normal, ood)
        area = metrics.auroc(*pair)
        caught, passed = int((ood > threshold).sum()), int((normal <= threshold).sum())
        row: dict[str, Any] = {
            "monitor": monitor,
            "data": name,
            "AUROC": area,
            "AUPR": metrics.aupr(*pair),
            "FPR95": metrics.fpr_at_tpr(*pair),
            "TPR": caught / len(ood),
            "TNR": passed / len(normal),
        }
        row["AUROC_low"], row["AUROC_high"] = auroc_interval(
            area, len(normal), len(ood), auroc_variance(normal, ood)
        )
        row["AUPR_low"], row["AUPR_high"] = aupr_interval(row["AUPR"], normal, ood)
        row["FPR95_low"], row["FPR95_high"] = fpr95_interval(row["FPR95"], normal, ood)
        row["TPR_low"], row["TPR_high"] = rate_interval(caught, len(ood))
        row["TNR_low"], row["TNR_high"] = rate_interval(passed, len(normal))
        row |= {"ID_inputs": len(normal), "OOD_inputs": len(ood)}
        row["accuracy"] = self.accuracies.get(name, np.nan)
        return row | {"harm": harm_of(name, self.accuracies)}
