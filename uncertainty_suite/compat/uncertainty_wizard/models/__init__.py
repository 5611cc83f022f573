"""uncertainty-wizard's models."""

from uncertainty_suite.compat.uncertainty_wizard.models import (
    ensemble_utils,
    stochastic,
    stochastic_utils,
)
from uncertainty_suite.compat.uncertainty_wizard.models.ensemble import LazyEnsemble
from uncertainty_suite.compat.uncertainty_wizard.models.loading import load_model
from uncertainty_suite.compat.uncertainty_wizard.models.stochastic import (
    Stochastic,
    StochasticFunctional,
    StochasticMode,
    StochasticSequential,
    stochastic_from_keras,
)

FunctionalStochastic = StochasticFunctional  # as its guide writes it

__all__ = [
    "FunctionalStochastic",
    "LazyEnsemble",
    "Stochastic",
    "StochasticFunctional",
    "StochasticMode",
    "StochasticSequential",
    "ensemble_utils",
    "load_model",
    "stochastic",
    "stochastic_from_keras",
    "stochastic_utils",
]
