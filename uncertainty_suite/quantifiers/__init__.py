"""Formulas that turn a model's outputs into a prediction and a score. They need no Keras."""

from uncertainty_suite.quantifiers.base import Quantifier, get, names, register
from uncertainty_suite.quantifiers.base import is_named as is_named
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
from uncertainty_suite.quantifiers.scoring import Scorer as Scorer
from uncertainty_suite.quantifiers.scoring import quantify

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
    "SoftmaxEntropy",
    "StandardDeviation",
    "TotalVariance",
    "VariationRatio",
    "get",
    "names",
    "quantify",
    "register",
]
