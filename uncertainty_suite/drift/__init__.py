"""Has the data changed? Tests for batches, streams and time series."""

from uncertainty_suite.data.corruptions import (
    gaussian_blur,
    gaussian_noise,
    impulse_noise,
    shot_noise,
    speckle_noise,
)
from uncertainty_suite.drift.encoder import UntrainedEncoder
from uncertainty_suite.drift.experiment import DriftDetectionExperiment, ExperimentResult
from uncertainty_suite.drift.extractors import ModelFeatures, UncertaintyFeatures
from uncertainty_suite.drift.featurewise import FeatureDriftResult, KSDriftDetector
from uncertainty_suite.drift.kernels import ExpKernel, GaussianKernel, RationalQuadraticKernel
from uncertainty_suite.drift.loading import load
from uncertainty_suite.drift.mmd import KernelMMDDriftDetector
from uncertainty_suite.drift.online import OnlineMMDDriftDetector
from uncertainty_suite.drift.performance import Estimate, PerformanceEstimator
from uncertainty_suite.drift.reporting import DriftReport, report
from uncertainty_suite.drift.results import DriftResult, StreamResult
from uncertainty_suite.drift.series import ConceptDriftCheckTimeSeries, SeriesResult

__all__ = [
    "ConceptDriftCheckTimeSeries",
    "DriftDetectionExperiment",
    "DriftReport",
    "DriftResult",
    "Estimate",
    "ExpKernel",
    "ExperimentResult",
    "FeatureDriftResult",
    "GaussianKernel",
    "KSDriftDetector",
    "KernelMMDDriftDetector",
    "ModelFeatures",
    "OnlineMMDDriftDetector",
    "PerformanceEstimator",
    "RationalQuadraticKernel",
    "SeriesResult",
    "StreamResult",
    "UncertaintyFeatures",
    "UntrainedEncoder",
    "gaussian_blur",
    "gaussian_noise",
    "impulse_noise",
    "load",
    "report",
    "shot_noise",
    "speckle_noise",
]
