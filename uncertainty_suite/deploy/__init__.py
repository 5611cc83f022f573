"""Ship predictions and scores to where this package is not installed."""

from uncertainty_suite.deploy.exporting import export
from uncertainty_suite.deploy.graph import to_keras

__all__ = ["export", "to_keras"]
