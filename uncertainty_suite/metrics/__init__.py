"""Metrics of uncertainty. Each takes the truth first, then what the model said."""

from uncertainty_suite.metrics.ranking import aupr, auroc, fpr_at_tpr, roc_curve

__all__ = ["aupr", "auroc", "fpr_at_tpr", "roc_curve"]
