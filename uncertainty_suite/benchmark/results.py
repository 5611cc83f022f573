"""What a benchmark found, with its 95% confidence intervals."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import bdtrik, betaincinv

from uncertainty_suite import metrics
from uncertainty_suite.core.files import PathLike
from uncertainty_suite.monitors import Monitor

ID = "ID"
_Z = 1.96
_ENOUGH = 10  # inputs on each side of a rate, for the normal approximation


def with_labels(normal: np.ndarray, ood: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The labels and scores that the metrics take, with OOD as the positive class."""
    return np.repeat([0, 1], [len(normal), len(ood)]), np.concatenate([normal, ood])


@dataclass(frozen=True, repr=False)
class Results:
    """The outcome of `run`. All figures are on test data, as fractions. OOD is the positive class.

    Attributes:
        monitors: The monitors by name, fitted and with their thresholds.
        scores: For each monitor, its scores on `"ID"` and on each OOD class.
        validation_auroc: Each monitor's mean AUROC on validation data, if there are several.
        histories: For each tuned monitor, the points that were tried.
        skipped: Why a monitor or an OOD class does not apply to this model.
        setup: What was run, in words.
        warnings: What casts doubt on the figures.
        mistakes: Which normal inputs the model got wrong, if that is known.
        pictures: A few images of each class, in [0, 1].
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

    @cached_property
    def table(self) -> pd.DataFrame:
        """A row for each `monitor` and OOD class (`data`).

        `FPR95` is the share of normal inputs that alarm when 95% of the OOD inputs do. `TPR` and
        `TNR` are at the monitor's threshold. `_low` and `_high` are the ends of 95% intervals.
        """
        return pd.DataFrame(
            self._row(monitor, name)
            for monitor, scores in self.scores.items()
            for name in scores
            if name != ID
        )

    @cached_property
    def ranking(self) -> pd.DataFrame:
        """A row for each monitor, by falling mean AUROC, with the class on which it is weakest."""
        groups = self.table.groupby("monitor", sort=False)
        means = groups[["AUROC", "AUPR", "FPR95", "TPR", "TNR"]].mean()
        worst = self.table.loc[groups["AUROC"].idxmin()].set_index("monitor")
        means = means.assign(worst_AUROC=worst["AUROC"], worst_class=worst["data"])
        return means.sort_values("AUROC", ascending=False, kind="stable")

    @property
    def recommended(self) -> str:
        """The name of the monitor with the best mean AUROC on validation data."""
        return max(self.monitors, key=lambda name: self.validation_auroc.get(name, 0))

    @property
    def monitor(self) -> Monitor:
        """The recommended monitor, ready for use."""
        return self.monitors[self.recommended]

    def write_html(self, path: PathLike, sections: Iterable[Any] = ()) -> Path:
        """Write the report as one file, with further `sections` as in `write_html`."""
        from uncertainty_suite.benchmark.report import write_html

        return write_html(path, sections, self)

    def write_files(self, prefix: PathLike, **options: bool) -> list[Path]:
        """Write Monitizer's CSV files and plots. See `exports.write_files` for the options."""
        from uncertainty_suite.benchmark.exports import write_files

        return write_files(self, prefix, **options)

    def __repr__(self) -> str:
        table = self.ranking.to_string(float_format="{:.3f}".format, index_names=False)
        return f"{table}\nRecommended: {self.recommended} (threshold {self.monitor.threshold:.9g})"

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
        row["AUROC_low"], row["AUROC_high"] = auroc_interval(area, len(normal), len(ood))
        row["AUPR_low"], row["AUPR_high"] = aupr_interval(row["AUPR"], normal, ood)
        row["FPR95_low"], row["FPR95_high"] = fpr95_interval(row["FPR95"], normal, ood)
        row["TPR_low"], row["TPR_high"] = rate_interval(caught, len(ood))
        row["TNR_low"], row["TNR_high"] = rate_interval(passed, len(normal))
        return row | {"ID_inputs": len(normal), "OOD_inputs": len(ood)}


def rate_interval(count: int, total: int) -> tuple[float, float]:
    """The 95% interval of a share: r ± 1.96·√(r(1 − r)/n), or Clopper and Pearson's near 0 and 1.

    >>> [round(end, 3) for end in rate_interval(100, 100)]
    [0.964, 1.0]
    """
    if min(count, total - count) >= _ENOUGH:
        rate = count / total
        half = _Z * math.sqrt(rate * (1 - rate) / total)
        return rate - half, rate + half
    low = betaincinv(count, total - count + 1, 0.025) if count else 0
    high = betaincinv(count + 1, total - count, 0.975) if count < total else 1
    return float(low), float(high)


def auroc_interval(area: float, normal: int, ood: int) -> tuple[float, float]:
    """The 95% interval of Hanley and McNeil (1982), for this many inputs of each kind.

    That has no width at 0 and 1. But n draws may miss a share of 3/n that ranks the other way,
    so the interval reaches at least that far.
    """
    variance = (
        area * (1 - area)
        + (normal - 1) * (area / (2 - area) - area**2)
        + (ood - 1) * (2 * area**2 / (1 + area) - area**2)
    ) / (normal * ood)
    return _around(area, variance, min(normal, ood))


def aupr_interval(area: float, normal: np.ndarray, ood: np.ndarray) -> tuple[float, float]:
    """The 95% interval of the average precision of these scores, from each input's influence."""
    normal, ood = np.sort(normal), np.sort(ood)
    true, false = (len(group) - group.searchsorted(ood) for group in (ood, normal))

    def up_to(scores: np.ndarray, counts: np.ndarray) -> np.ndarray:
        """An input moves the precision at each OOD score that is no higher than its own."""
        sums = np.append(0, np.cumsum(counts / (true + false) ** 2.0))
        return sums[ood.searchsorted(scores, "right")]

    influences = true / (true + false) + up_to(ood, false), up_to(normal, true)
    variance = sum(len(each) * each.var() for each in influences) / len(ood) ** 2
    return _around(area, variance, min(len(normal), len(ood)))


def fpr95_interval(rate: float, normal: np.ndarray, ood: np.ndarray) -> tuple[float, float]:
    """The 95% interval of the FPR at 95% TPR, for these scores.

    Two errors add as squares: that of counting the normal inputs, and that of the threshold, which
    lies between two order statistics of the OOD scores.
    """
    counted = rate_interval(round(rate * len(normal)), len(normal))
    ranks = np.ceil(bdtrik([0.975, 0.025], len(ood), 0.05)).astype(int) + np.array([1, 0])
    limits = np.concatenate([[-np.inf], np.sort(ood), [np.inf]])[ranks]
    low, high = (
        math.hypot(end - rate, np.mean(normal >= limit) - rate)
        for end, limit in zip(counted, limits, strict=True)
    )
    return max(rate - low, 0), min(rate + high, 1)


def _around(area: float, variance: float, count: int) -> tuple[float, float]:
    half, unseen = _Z * math.sqrt(max(variance, 0)), 3 / count
    return max(area - max(half, unseen * area), 0), min(area + max(half, unseen * (1 - area)), 1)
