"""Keras layers: heads for regression, noise bound to a `StochasticMode`, and packed layers."""

from uncertainty_suite.layers.heads import GaussianHead, QuantileHead
from uncertainty_suite.layers.noise import BernoulliDropout, GaussianDropout, GaussianNoise
from uncertainty_suite.layers.packed import (
    JoinMembers,
    PackedConcatenate,
    PackedConv1D,
    PackedConv2D,
    PackedConv3D,
    PackedDense,
    PackedFlatten,
    PackedLayerNormalization,
    SplitMembers,
)

__all__ = [
    "BernoulliDropout",
    "GaussianDropout",
    "GaussianHead",
    "GaussianNoise",
    "JoinMembers",
    "PackedConcatenate",
    "PackedConv1D",
    "PackedConv2D",
    "PackedConv3D",
    "PackedDense",
    "PackedFlatten",
    "PackedLayerNormalization",
    "QuantileHead",
    "SplitMembers",
]
