"""One object that says when not to trust a model."""

from uncertainty_suite.guard.evaluation import Evaluation
from uncertainty_suite.guard.guard import Guard
from uncertainty_suite.guard.verdict import REASONS, Verdict

__all__ = ["REASONS", "Evaluation", "Guard", "Verdict"]
