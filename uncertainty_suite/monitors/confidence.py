"""Monitors of the logits z, of the probabilities p = softmax(z), and of their gradients."""

from typing import Any

import numpy as np
from scipy.special import entr, softmax

from uncertainty_suite.calibration import fit_temperature
from uncertainty_suite.core.checks import check_count
from uncertainty_suite.features.probes import after_sharpening
from uncertainty_suite.monitors.base import Monitor
from uncertainty_suite.monitors.numerics import class_means, energy, max_softmax
from uncertainty_suite.monitors.parameters import (
    FloatBounds,
    IntegerBounds,
    number,
    positive,
    tunable,
)


class MSP(Monitor):
    """−max p (Hendrycks and Gimpel, 2017)."""

    names = ("msp", "max_softmax")
    reads = ("probs",)

    def score(self, probs: np.ndarray) -> np.ndarray:
        return -probs.max(axis=1)


class MaxLogit(Monitor):
    """−max z (Hendrycks et al., 2022)."""

    names = ("maxlogit",)

    def score(self, logits: np.ndarray) -> np.ndarray:
        return -logits.max(axis=1)


class Entropy(Monitor):
    """−Σ p log p, in nats."""

    names = ("entropy",)
    reads = ("probs",)

    def score(self, probs: np.ndarray) -> np.ndarray:
        return entr(probs).sum(axis=1)


class Energy(Monitor):
    """−T · log Σ exp(z / T) (Liu et al., 2020)."""

    names = ("energy",)
    temperature: float = tunable(1.0, FloatBounds(0.1, 100, log=True), positive)

    def score(self, logits: np.ndarray) -> np.ndarray:
        return -energy(logits, self.temperature)


class Temperature(Monitor):
    """−max softmax(z / T) (Guo et al., 2017).

    Unless it is given, T minimises the negative log-likelihood of the labels passed to `fit`.
    Pass validation rows there: a model is too sure of its training rows.
    """

    names = ("temperature",)
    learns_from = ("logits", "labels")
    fits_on_validation = True
    temperature: float | None = tunable(
        None, FloatBounds(0.1, 100, log=True), positive, refit=True, searched=False
    )

    @property
    def needs_fit(self) -> bool:
        return self.temperature is None

    def learn(self, logits: np.ndarray, labels: np.ndarray) -> None:
        self.temperature_ = fit_temperature(logits, labels)

    def score(self, logits: np.ndarray) -> np.ndarray:
        return -max_softmax(logits, self.temperature or self.temperature_)


class GEN(Monitor):
    """Generalised entropy: Σ p^γ (1 − p)^γ over the `top_classes` largest p (Liu et al., 2023)."""

    names = ("gen",)
    reads = ("probs",)
    gamma: float = tunable(0.1, FloatBounds(0.01, 1, log=True), positive)
    top_classes: int = tunable(100, IntegerBounds(1, 100), check_count, searched=False)

    def score(self, probs: np.ndarray) -> np.ndarray:
        probs = np.sort(probs, axis=1)
        rest = 1 - probs
        rest[:, -1] = probs[:, :-1].sum(axis=1)  # 1 − max p rounds to 0 on confident rows
        return ((probs * rest)[:, -self.top_classes :] ** self.gamma).sum(axis=1)


class KLMatching(Monitor):
    """min over k of KL(p ‖ d_k), d_k the mean p of rows predicted k (Hendrycks et al., 2022)."""

    names = ("klmatching",)
    reads = ("probs",)

    def learn(self, probs: np.ndarray) -> None:
        templates = class_means(probs, probs.argmax(axis=1))
        self.log_templates_ = np.log(np.maximum(templates, np.finfo(float).tiny))

    def score(self, probs: np.ndarray) -> np.ndarray:
        return -entr(probs).sum(axis=1) - (probs @ self.log_templates_.T).max(axis=1)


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
