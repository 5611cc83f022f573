"""Plots. Each returns a Matplotlib figure, which a notebook shows, and saves it to any `path=`."""

from uncertainty_suite.plots.decisions import (
    judgement,
    regression_bands,
    reliability_diagram,
    risk_coverage,
    score_histograms,
)
from uncertainty_suite.plots.drift import concept_drift, drift_roc
from uncertainty_suite.plots.gallery import certainty_gallery
from uncertainty_suite.plots.masks import mask_misses
from uncertainty_suite.plots.monitoring import parallel_lines, score_ranges, spider
from uncertainty_suite.plots.tuning import pareto_front, tuning_history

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
