"""Models that answer `predict_quantified`."""

from uncertainty_suite.layers.noise import StochasticMode  # noqa
from uncertainty_suite.models.ensemble import *  # noqa: F403
from uncertainty_suite.models.loading import load_model  # noqa
from uncertainty_suite.models.packed import *  # noqa: F403
from uncertainty_suite.models.stochastic import (
    StochasticFunctional,
    StochasticModel,
    StochasticSequential,
    stochastic_from_keras,
)
