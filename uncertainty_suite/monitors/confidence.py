"""Monitors of the logits z, of the probabilities p = softmax(z), and of their gradients."""

from typing import Any

import numpy as np

from uncertainty_suite.calibration import fit_temperature
from uncertainty_suite.core.checks import check_count
from uncertainty_suite.features import Activations, NotApplicable
from uncertainty_suite.features.logits import LOG_OF_ZERO, below_top, energy
from uncertainty_suite.features.probes import after_sharpening
from uncertainty_suite.monitors.base import Monitor
from uncertainty_suite.monitors.bounds import FloatBounds, IntegerBounds
from uncertainty_suite.monitors.numerics import groups, largest, last_step, minus_max_softmax
from uncertainty_suite.monitors.parameters import number, positive, tunable
from uncertainty_suite.quantifiers.arrays import Array, cast_like, is_top, namespace, softmax

_MAX_TEMPLATE_VALUES = 2**28


class MSP(Monitor):
    """−max p (Hendrycks and Gimpel, 2017)."""

    names = ("msp", "max_softmax")
    reads = ("log_probs",)

    def score(self, logs: Array) -> Array:
        return last_step(lambda top: -namespace(top).exp(top), namespace(logs).max(logs, axis=1))


class MaxLogit(Monitor):
    """−max z (Hendrycks et al., 2022)."""

    names = ("maxlogit",)

    def score(self, logits: Array) -> Array:
        return -namespace(logits).max(logits, axis=1)


class Entropy(Monitor):
    """−Σ p log p, in nats."""

    names = ("entropy",)
    reads = ("log_probs",)

    def score(self, logs: Array) -> Array:
        return _nats(logs)


def _nats(logs: Array) -> Array:
    xp = namespace(logs)
    return -xp.sum(xp.exp(logs) * logs, axis=1)


class Energy(Monitor):
    """−T · log Σ exp(z / T) (Liu et al., 2020)."""

    names = ("energy",)
    temperature: float = tunable(1.0, FloatBounds(0.1, 100, log=True), positive)

    def score(self, logits: Array) -> Array:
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

    def score(self, logits: Array) -> Array:
        return minus_max_softmax(logits, self.temperature or self.temperature_)


class GEN(Monitor):
    """Generalised entropy: Σ p^γ (1 − p)^γ over the `top_classes` largest p (Liu et al., 2023)."""

    names = ("gen",)
    reads = ("log_probs",)
    gamma: float = tunable(0.1, FloatBounds(0.01, 1, log=True), positive)
    top_classes: int = tunable(100, IntegerBounds(1, 100), check_count, searched=False)

    def score(self, logs: Array) -> Array:
        xp, top = namespace(logs), is_top(logs)
        others = xp.where(top, LOG_OF_ZERO, logs)  # 1 − max p is their sum, and would round to 0
        rest = xp.where(top, energy(others)[:, None], xp.log1p(-xp.exp(others)))
        return xp.sum(xp.exp(self.gamma * largest(logs + rest, self.top_classes)), axis=1)


class KLMatching(Monitor):
    """min over k of KL(p ‖ d_k), d_k the mean p of rows predicted k (Hendrycks et al., 2022)."""

    names = ("klmatching",)
    reads = ("log_probs",)
    needs_fit = True

    def score(self, logs: Array) -> Array:
        xp = namespace(logs)
        probs = cast_like(xp.exp(logs), self.log_templates_)
        return -_nats(logs) - xp.max(probs @ xp.transpose(self.log_templates_), axis=1)

    def _learn_from(self, train: Activations) -> None:
        """Block by block: with many classes, the probabilities of all rows would fill memory."""
        present = np.unique(train.clean(self.network, ["predicted"])[0])
        shape = len(present), self.network.classes
        if np.prod(shape) > _MAX_TEMPLATE_VALUES:
            raise NotApplicable(
                f"klmatching keeps at most {_MAX_TEMPLATE_VALUES:,} values, and would need "
                f"{shape[0]:,} templates of {shape[1]:,}. Choose gen or auto."
            )
        counts, self.log_templates_ = np.zeros(shape[0]), np.zeros(shape, np.float32)
        for logs, predicted in train.clean_blocks(self.network, ["log_probs", "predicted"]):
            for place, members in groups(np.searchsorted(present, predicted)):
                total = counts[place] * np.exp(self.log_templates_[place], dtype=float)
                counts[place] += len(members)
                mean = (total + np.exp(logs[members]).sum(axis=0)) / counts[place]
                self.log_templates_[place] = np.log(np.maximum(mean, np.finfo(float).tiny))


class ODIN(Monitor):
    """−max softmax(z / T), after a step ε · sign ∇ log max softmax(z / T) (Liang et al., 2018).

    ε, the `perturbation`, is in the units of the input. Its default suits pixels in [0, 1].
    """

    names = ("odin",)
    reads = ("inputs",)
    temperature: float = tunable(1000.0, FloatBounds(1, 1000, log=True), positive)
    perturbation: float = tunable(0.0014, FloatBounds(0, 0.1), number(0))

    def score(self, inputs: Any) -> Array:
        logits = after_sharpening(self.network, inputs, self.temperature, self.perturbation)
        return minus_max_softmax(logits, self.temperature)


class GradNorm(Monitor):
    """−‖h‖₁ · Σ |C · softmax(z / T) − 1| / T, for C classes (Huang et al., 2021).

    That is the L1 norm of the head's gradient towards a uniform output, in closed form.
    """

    names = ("gradnorm",)
    reads = ("features", "logits")
    temperature: float = tunable(1.0, FloatBounds(0.1, 100, log=True), positive)

    def score(self, features: Array, logits: Array) -> Array:
        xp, probs = namespace(logits), softmax(below_top(logits, self.temperature)[1])
        slope = xp.sum(xp.abs(probs.shape[1] * probs - 1), axis=1) / self.temperature
        return -xp.sum(cast_like(xp.abs(features), slope), axis=1) * slope
