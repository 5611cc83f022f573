"""Metrics of uncertainty, which take the truth first; and `judge`, which tabulates them."""

from uncertainty_suite.metrics.classification import (
    Reliability,
    accuracy,
    brier_score,
    calibration_error,
    nll,
    reliability_curve,
    set_coverage,
    set_size,
)
from uncertainty_suite.metrics.judgement import Evidence, Judgement, judge
from uncertainty_suite.metrics.ranking import aupr, auroc, fpr_at_tpr, roc_curve
from uncertainty_suite.metrics.regression import gaussian_nll, interval_coverage, interval_width
from uncertainty_suite.metrics.selective import aurc, risk_coverage_curve

__all__ = [
    "Evidence",
    "Judgement",
    "Reliability",
    "accuracy",
    "aupr",
    "aurc",
    "auroc",
    "brier_score",
    "calibration_error",
    "fpr_at_tpr",
    "gaussian_nll",
    "interval_coverage",
    "interval_width",
    "judge",
    "nll",
    "reliability_curve",
    "risk_coverage_curve",
    "roc_curve",
    "set_coverage",
    "set_size",
]
