"""Keras layers: noise bound to a `StochasticMode`, and the layers of Packed-Ensembles."""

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
    "GaussianNoise",
    "JoinMembers",
    "PackedConcatenate",
    "PackedConv1D",
    "PackedConv2D",
    "PackedConv3D",
    "PackedDense",
    "PackedFlatten",
    "PackedLayerNormalization",
    "SplitMembers",
]
