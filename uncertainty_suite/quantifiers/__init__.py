"""Formulas that turn a model's outputs into a prediction and a score. They need no Keras."""

from uncertainty_suite.quantifiers.base import Quantifier, get, is_named, names, register
from uncertainty_suite.quantifiers.classification import (
    DeepGini,
    MaxSoftmax,
    MeanSoftmax,
    MutualInformation,
    PredictionConfidenceScore,
    PredictiveEntropy,
    SoftmaxEntropy,
    VariationRatio,
)
from uncertainty_suite.quantifiers.heads import Head
from uncertainty_suite.quantifiers.regression import (
    MeanVariance,
    PredictionInterval,
    StandardDeviation,
)
from uncertainty_suite.quantifiers.scoring import Scorer, quantify

__all__ = [
    "DeepGini",
    "Head",
    "MaxSoftmax",
    "MeanSoftmax",
    "MeanVariance",
    "MutualInformation",
    "PredictionConfidenceScore",
    "PredictionInterval",
    "PredictiveEntropy",
    "Quantifier",
    "Scorer",
    "SoftmaxEntropy",
    "StandardDeviation",
    "VariationRatio",
    "get",
    "is_named",
    "names",
    "quantify",
    "register",
]
