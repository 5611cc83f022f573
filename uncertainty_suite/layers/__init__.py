"""Keras layers: noise bound to a `StochasticMode`, and the layers of Packed-Ensembles."""

from uncertainty_suite.layers.noise import BernoulliDropout, GaussianDropout, GaussianNoise  # noqa
from uncertainty_suite.layers.packed import *  # noqa: F403
