"""Metrics of uncertainty, which work on arrays and take the truth first.

Start with `judge`, which tabulates them for arrays or for a model.
"""

from typing import TYPE_CHECKING

from uncertainty_suite.core.registry import lazy_attributes
from uncertainty_suite.metrics.by_class import class_failures, class_table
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
from uncertainty_suite.metrics.masks import missed_shares
from uncertainty_suite.metrics.ranking import (
    RiskCoverageCurve,
    RocCurve,
    aupr,
    aurc,
    auroc,
    fpr_at_tpr,
    risk_coverage_curve,
    roc_curve,
)
from uncertainty_suite.metrics.regression import (
    gaussian_crps,
    gaussian_nll,
    interval_coverage,
    interval_score,
    interval_width,
)

if TYPE_CHECKING:
    from uncertainty_suite.judgement import Evidence, Judgement, judge

__all__ = [
    "Evidence",
    "Judgement",
    "Reliability",
    "RiskCoverageCurve",
    "RocCurve",
    "accuracy",
    "aupr",
    "aurc",
    "auroc",
    "brier_score",
    "calibration_error",
    "class_failures",
    "class_table",
    "fpr_at_tpr",
    "gaussian_crps",
    "gaussian_nll",
    "interval_coverage",
    "interval_score",
    "interval_width",
    "judge",
    "missed_shares",
    "nll",
    "reliability_curve",
    "risk_coverage_curve",
    "roc_curve",
    "set_coverage",
    "set_size",
]
# `judge` can run a model, so it lives above this package and is imported on first use.
_HOMES = dict.fromkeys(("Evidence", "Judgement", "judge"), ".judgement")
if not TYPE_CHECKING:  # a type checker that saw it would accept any misspelt name
    __getattr__ = lazy_attributes(__name__, _HOMES, _HOMES)


def __dir__() -> list[str]:
    return __all__
