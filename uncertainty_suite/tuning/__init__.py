"""Choose a monitor's parameters and threshold on validation data."""

from uncertainty_suite.monitors.bounds import (
    FloatBounds,
    IntegerBounds,
    LayerSubset,
    ListOfBounds,
    UniqueList,
)
from uncertainty_suite.tuning.objectives import Detection
from uncertainty_suite.tuning.objectives import named_objective as named_objective
from uncertainty_suite.tuning.searches import GradientSearch, GridSearch, RandomSearch
from uncertainty_suite.tuning.study import Study
from uncertainty_suite.tuning.trade_offs import pareto
from uncertainty_suite.tuning.tuner import Tuned, tune

__all__ = [
    "Detection",
    "FloatBounds",
    "GradientSearch",
    "GridSearch",
    "IntegerBounds",
    "LayerSubset",
    "ListOfBounds",
    "RandomSearch",
    "Study",
    "Tuned",
    "UniqueList",
    "pareto",
    "tune",
]
