"""The drift report: what has changed in each period, and whether the model has got worse."""

from uncertainty_suite.drift.reporting.building import report
from uncertainty_suite.drift.reporting.result import DriftReport

__all__ = ["DriftReport", "report"]
