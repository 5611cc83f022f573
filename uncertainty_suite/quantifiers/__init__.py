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
    ModelVariance,
    NoiseVariance,
    PredictionInterval,
    StandardDeviation,
    TotalVariance,
)
from uncertainty_suite.quantifiers.result import Quantified
from uncertainty_suite.quantifiers.scoring import Scorer, quantify

__all__ = [
    "DeepGini",
    "Head",
    "MaxSoftmax",
    "MeanSoftmax",
    "MeanVariance",
    "ModelVariance",
    "MutualInformation",
    "NoiseVariance",
    "PredictionConfidenceScore",
    "PredictionInterval",
    "PredictiveEntropy",
    "Quantified",
    "Quantifier",
    "Scorer",
    "SoftmaxEntropy",
    "StandardDeviation",
    "TotalVariance",
    "VariationRatio",
    "get",
    "is_named",
    "names",
    "quantify",
    "register",
]
