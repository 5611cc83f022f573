"""Models that answer `predict_quantified`."""

from uncertainty_suite.engine.selection import StochasticMode
from uncertainty_suite.models.augmented import AugmentedModel
from uncertainty_suite.models.ensemble import EnsembleError, LazyEnsemble
from uncertainty_suite.models.laplace import LastLayerLaplace
from uncertainty_suite.models.loading import load_model
from uncertainty_suite.models.packed import PackedEnsemble, pack
from uncertainty_suite.models.predictor import Chunk, Outputs, Predictor
from uncertainty_suite.models.request import Request
from uncertainty_suite.models.stochastic import (
    StochasticFunctional,
    StochasticModel,
    StochasticSequential,
    stochastic_from_keras,
)

__all__ = [
    "AugmentedModel",
    "Chunk",
    "EnsembleError",
    "LastLayerLaplace",
    "LazyEnsemble",
    "Outputs",
    "PackedEnsemble",
    "Predictor",
    "Request",
    "StochasticFunctional",
    "StochasticMode",
    "StochasticModel",
    "StochasticSequential",
    "load_model",
    "pack",
    "stochastic_from_keras",
]
