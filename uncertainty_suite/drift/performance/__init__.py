"""How well the model does on rows whose labels have not come."""

from uncertainty_suite.drift.performance.estimates import Estimate
from uncertainty_suite.drift.performance.estimator import PerformanceEstimator

__all__ = ["Estimate", "PerformanceEstimator"]
