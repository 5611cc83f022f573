"""What a detector answers for one batch, or for one row of a stream."""

from dataclasses import asdict, dataclass, field
from typing import Any

import pandas as pd

from uncertainty_suite.core.display import as_html
from uncertainty_suite.drift.kinds import Kind


@dataclass(frozen=True)
class DriftResult:
    """The result of testing one batch against the reference.

    Args:
        statistic: How far the batch is from the reference. Higher means more drift.
        p_value: The chance of a statistic this high if nothing had changed.
        is_drift: Whether `p_value` is at most the detector's `alpha`.
        left_out: The columns that were not tested, each with what it holds: "id" or "time".
    """

    statistic: float
    p_value: float
    is_drift: bool
    left_out: dict[Any, Kind] = field(default_factory=dict, kw_only=True, hash=False)

    def to_frame(self) -> pd.DataFrame:
        """A table of one row, with `statistic`, `p_value` and `is_drift`."""
        names = ("statistic", "p_value", "is_drift")
        return pd.DataFrame({name: getattr(self, name) for name in names}, ["batch"])

    def _repr_html_(self) -> str:
        return as_html(self.to_frame(), self._notes())

    def _notes(self) -> list[str]:
        names = ", ".join(f"{name} ({kind})" for name, kind in self.left_out.items())
        return [f"Not tested: {names}."] if names else []


@dataclass(frozen=True)
class StreamResult:
    """The state of an `OnlineMMDDriftDetector` after one more row.

    Args:
        statistic: MMD² between the latest rows and the reference. Higher means more drift.
        threshold: The detector's threshold for that statistic.
        is_drift: Whether `statistic > threshold`.
        time: How many rows have come since the last `fit` or `reset`.
    """

    statistic: float
    threshold: float
    is_drift: bool
    time: int

    def to_frame(self) -> pd.DataFrame:
        """A table of one row, indexed by `time`. `pd.concat` joins those of a whole stream."""
        return pd.DataFrame([asdict(self)]).set_index("time")

    def _repr_html_(self) -> str:
        return as_html(self.to_frame())
