"""Monitors that raise an alarm on inputs unlike a trained model's training data.

Higher scores are more suspicious, and an alarm is `score > threshold`.
"""

from uncertainty_suite.features import NotApplicable
from uncertainty_suite.monitors.auto import Auto
from uncertainty_suite.monitors.base import Monitor
from uncertainty_suite.monitors.bounds import (
    Bounds,
    FloatBounds,
    IntegerBounds,
    LayerSubset,
    ListOfBounds,
    UniqueList,
)
from uncertainty_suite.monitors.confidence import (
    GEN,
    MSP,
    ODIN,
    Energy,
    Entropy,
    GradNorm,
    KLMatching,
    MaxLogit,
    Temperature,
)
from uncertainty_suite.monitors.distances import KNN, MDS, RMD, MahalanobisPlusPlus, NNGuide
from uncertainty_suite.monitors.geometry import FDBD, NCI, SHE, ViM
from uncertainty_suite.monitors.parameters import tunable
from uncertainty_suite.monitors.quantifier import QuantifierMonitor
from uncertainty_suite.monitors.ranges import Box, FeatureCluster, Gauss, GaussOne, Gram
from uncertainty_suite.monitors.registry import get, load, names
from uncertainty_suite.monitors.scoring import fit_all, score_all
from uncertainty_suite.monitors.scoring import prefetch as prefetch
from uncertainty_suite.monitors.shaping import DICE, AshB, AshP, AshRand, AshS, ReAct, Scale
from uncertainty_suite.monitors.thresholds import threshold_at

__all__ = [
    "DICE",
    "FDBD",
    "GEN",
    "KNN",
    "MDS",
    "MSP",
    "NCI",
    "ODIN",
    "RMD",
    "SHE",
    "AshB",
    "AshP",
    "AshRand",
    "AshS",
    "Auto",
    "Bounds",
    "Box",
    "Energy",
    "Entropy",
    "FeatureCluster",
    "FloatBounds",
    "Gauss",
    "GaussOne",
    "GradNorm",
    "Gram",
    "IntegerBounds",
    "KLMatching",
    "LayerSubset",
    "ListOfBounds",
    "MahalanobisPlusPlus",
    "MaxLogit",
    "Monitor",
    "NNGuide",
    "NotApplicable",
    "QuantifierMonitor",
    "ReAct",
    "Scale",
    "Temperature",
    "UniqueList",
    "ViM",
    "fit_all",
    "get",
    "load",
    "names",
    "score_all",
    "threshold_at",
    "tunable",
]
