"""The layers and broadcasters of uncertainty-wizard's stochastic models."""

from uncertainty_suite.compat.uncertainty_wizard.models.stochastic_utils import broadcaster, layers
from uncertainty_suite.compat.uncertainty_wizard.models.stochastic_utils.layers import (
    UwizBernoulliDropout,
    UwizGaussianDropout,
    UwizGaussianNoise,
)
from uncertainty_suite.models import StochasticMode

__all__ = [
    "StochasticMode",
    "UwizBernoulliDropout",
    "UwizGaussianDropout",
    "UwizGaussianNoise",
    "broadcaster",
    "layers",
]
