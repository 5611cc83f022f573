"""Plots. Each function returns a Matplotlib figure, and saves it when given `path=`."""

from uncertainty_suite.plots.decisions import (
    certainty_gallery,
    judgement,
    regression_bands,
    reliability_diagram,
    risk_coverage,
    score_histograms,
)
from uncertainty_suite.plots.masks import mask_misses
from uncertainty_suite.plots.monitoring import (
    concept_drift,
    drift_roc,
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
    "mask_misses",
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
