"""From a score to a decision: calibrate, cover the truth with a set or an interval, or abstain."""

from uncertainty_suite.calibration.temperature import fit_temperature

__all__ = ["fit_temperature"]
