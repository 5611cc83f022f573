"""Batches from any input, files, data sets and corruptions."""

from uncertainty_suite.data.source import Source
from uncertainty_suite.support.trees import finite_rows

__all__ = ["Source", "finite_rows"]
