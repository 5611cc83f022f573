"""Monte Carlo sampling of a Keras model's dropout and noise layers."""

from uncertainty_suite.sampling.noise import key_of
from uncertainty_suite.sampling.sampler import Sampler
from uncertainty_suite.sampling.selection import Selection, positions, sampled_layers

__all__ = ["Sampler", "Selection", "key_of", "positions", "sampled_layers"]
