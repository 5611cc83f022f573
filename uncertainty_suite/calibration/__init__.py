"""From a score to a decision: calibrate, cover the truth with a set or an interval, or abstain.

Everything here is fitted on held-out outputs, or on inputs if it is given `model=`.
"""

from uncertainty_suite.calibration.abstention import Abstainer, Decisions
from uncertainty_suite.calibration.adaptive import AdaptiveConformal
from uncertainty_suite.calibration.base import Calibrator
from uncertainty_suite.calibration.classwise import IsotonicScaler, PlattScaler, VectorScaler
from uncertainty_suite.calibration.intervals import ConformalRegressor
from uncertainty_suite.calibration.loading import load
from uncertainty_suite.calibration.risk import RiskController
from uncertainty_suite.calibration.scalers import TemperatureScaler
from uncertainty_suite.calibration.sets import ConformalClassifier
from uncertainty_suite.calibration.temperature import fit_temperature
from uncertainty_suite.quantifiers.distributions import Bounds

__all__ = [
    "Abstainer",
    "AdaptiveConformal",
    "Bounds",
    "Calibrator",
    "ConformalClassifier",
    "ConformalRegressor",
    "Decisions",
    "IsotonicScaler",
    "PlattScaler",
    "RiskController",
    "TemperatureScaler",
    "VectorScaler",
    "fit_temperature",
    "load",
]
