"""Monitors that read gradients."""

from typing import Any

import numpy as np
from scipy.special import softmax

from uncertainty_suite.features.probes import after_sharpening
from uncertainty_suite.monitors.base import Monitor
from uncertainty_suite.monitors.bounds import FloatBounds
from uncertainty_suite.monitors.numerics import max_softmax
from uncertainty_suite.monitors.parameters import number, positive, tunable


class ODIN(Monitor):
    """−max softmax(z / T), after a step ε · sign ∇ log max softmax(z / T) (Liang et al., 2018).

    ε, the `perturbation`, is in the units of the input. Its default suits pixels in [0, 1].
    """

    names = ("odin",)
    reads = ("inputs",)
    temperature: float = tunable(1000.0, FloatBounds(1, 1000, log=True), positive)
    perturbation: float = tunable(0.0014, FloatBounds(0, 0.1), number(0))

    def score(self, inputs: Any) -> np.ndarray:
        logits = after_sharpening(self.network, inputs, self.temperature, self.perturbation)
        return -max_softmax(logits, self.temperature)


class GradNorm(Monitor):
    """−‖h‖₁ · Σ |C · softmax(z / T) − 1| / T, for C classes (Huang et al., 2021).

    That is the L1 norm of the head's gradient towards a uniform output, in closed form.
    """

    names = ("gradnorm",)
    reads = ("features", "logits")
    temperature: float = tunable(1.0, FloatBounds(0.1, 100, log=True), positive)

    def score(self, features: np.ndarray, logits: np.ndarray) -> np.ndarray:
        probs = softmax(logits.astype(float) / self.temperature, axis=1)
        slope = np.abs(probs.shape[1] * probs - 1).sum(axis=1) / self.temperature
        return -np.abs(features).sum(axis=1, dtype=float) * slope
