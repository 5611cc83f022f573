"""Plots. Each function returns a Matplotlib figure, and saves it when given `path=`."""

from uncertainty_suite.plots.decisions import (
    judgement,
    regression_bands,
    reliability_diagram,
    risk_coverage,
    score_histograms,
)
from uncertainty_suite.plots.drift import concept_drift, drift_roc
from uncertainty_suite.plots.gallery import certainty_gallery
from uncertainty_suite.plots.monitors import (
    parallel_lines,
    pareto_front,
    score_ranges,
    spider,
    tuning_history,
)

__all__ = [
    "certainty_gallery",
    "concept_drift",
    "drift_roc",
    "judgement",
    "parallel_lines",
    "pareto_front",
    "regression_bands",
    "reliability_diagram",
    "risk_coverage",
    "score_histograms",
    "score_ranges",
    "spider",
    "tuning_history",
]
