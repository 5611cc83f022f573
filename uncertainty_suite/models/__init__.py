"""Models that answer `predict_quantified`."""

from uncertainty_suite.engine.selection import StochasticMode
from uncertainty_suite.models.ensemble import EnsembleError, LazyEnsemble
from uncertainty_suite.models.loading import load_model
from uncertainty_suite.models.packed import PackedEnsemble, pack
from uncertainty_suite.models.stochastic import (
    StochasticFunctional,
    StochasticModel,
    StochasticSequential,
    stochastic_from_keras,
)

__all__ = [
    "EnsembleError",
    "LazyEnsemble",
    "PackedEnsemble",
    "StochasticFunctional",
    "StochasticMode",
    "StochasticModel",
    "StochasticSequential",
    "load_model",
    "pack",
    "stochastic_from_keras",
]
