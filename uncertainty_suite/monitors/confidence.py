"""Monitors of the logits z, of the probabilities p = softmax(z), and of their gradients."""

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
from uncertainty_suite.quantifiers.arrays import (
    Array,
    SameArray,
    cast_like,
    is_top,
    namespace,
    softmax,
)

_MAX_TEMPLATE_VALUES = 2**28


class MSP(Monitor):
    """Maximum softmax probability: −max p (Hendrycks and Gimpel, 2017). It needs no `fit`."""

    names = ("msp", "max_softmax")
    reads = ("log_probs",)

    def score(self, log_probs: SameArray) -> SameArray:
        return last_step(
            lambda top: -namespace(top).exp(top), namespace(log_probs).max(log_probs, axis=1)
        )


class MaxLogit(Monitor):
    """The largest logit, negated: −max z (Hendrycks et al., 2022). It needs no `fit`."""

    names = ("maxlogit",)

    def score(self, logits: SameArray) -> SameArray:
        return -namespace(logits).max(logits, axis=1)


class Entropy(Monitor):
    """The entropy of the probabilities, −Σ p log p, in nats. It needs no `fit`."""

    names = ("entropy",)
    reads = ("log_probs",)

    def score(self, log_probs: SameArray) -> SameArray:
        return _entropy(log_probs)


def _entropy(log_probs: Array) -> Array:
    xp = namespace(log_probs)
    return -xp.sum(xp.exp(log_probs) * log_probs, axis=1)


class Energy(Monitor):
    """The energy of the logits: −T · log Σ exp(z / T) (Liu et al., 2020). It needs no `fit`.

    Args:
        temperature: T, above 0. A higher one flattens the probabilities.
    """

    names = ("energy",)
    temperature: float = tunable(1.0, FloatBounds(0.1, 100, log=True), positive)

    def score(self, logits: SameArray) -> SameArray:
        return -energy(logits, self.temperature)


class Temperature(Monitor):
    """The top probability after temperature scaling: −max softmax(z / T) (Guo et al., 2017).

    Args:
        temperature: T. With None, `fit` chooses the one under which its labels are most likely.
            Give it validation rows, since a model is too sure of its training rows.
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

    def score(self, logits: SameArray) -> SameArray:
        return minus_max_softmax(logits, self.temperature or self.temperature_)


class GEN(Monitor):
    """Generalised entropy: Σ p^γ (1 − p)^γ (Liu et al., 2023). It needs no `fit`.

    Args:
        gamma: γ, above 0. A lower one gives more weight to small probabilities.
        top_classes: The sum runs over this many of the largest probabilities p.
    """

    names = ("gen",)
    reads = ("log_probs",)
    gamma: float = tunable(0.1, FloatBounds(0.01, 1, log=True), positive)
    top_classes: int = tunable(100, IntegerBounds(1, 100), check_count, searched=False)

    def score(self, log_probs: SameArray) -> SameArray:
        xp, top = namespace(log_probs), is_top(log_probs)
        # 1 − max p would round to 0, so it is computed as the sum of the other probabilities.
        others = xp.where(top, LOG_OF_ZERO, log_probs)
        rest = xp.where(top, energy(others)[:, None], xp.log1p(-xp.exp(others)))
        return xp.sum(xp.exp(self.gamma * largest(log_probs + rest, self.top_classes)), axis=1)


class KLMatching(Monitor):
    """How far the probabilities p are from those typical of any class (Hendrycks et al., 2022).

    The score is the least KL(p ‖ d_k), where d_k is the mean p of the training rows predicted as k.
    """

    names = ("klmatching",)
    reads = ("log_probs",)
    needs_fit = True  # it has no `learn`, since `_learn_from` reads the rows block by block

    def score(self, log_probs: SameArray) -> SameArray:
        xp = namespace(log_probs)
        probs = cast_like(xp.exp(log_probs), self.log_templates_)
        return -_entropy(log_probs) - xp.max(probs @ xp.transpose(self.log_templates_), axis=1)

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
        for log_probs, predicted in train.clean_blocks(self.network, ["log_probs", "predicted"]):
            for place, members in groups(np.searchsorted(present, predicted)):
                total = counts[place] * np.exp(self.log_templates_[place], dtype=float)
                counts[place] += len(members)
                mean = (total + np.exp(log_probs[members]).sum(axis=0)) / counts[place]
                self.log_templates_[place] = np.log(np.maximum(mean, np.finfo(float).tiny))


class ODIN(Monitor):
    """−max softmax(z / T), after the input is nudged to raise that (Liang et al., 2018).

    The input moves by ε · sign ∇ log max softmax(z / T), which takes a gradient and a second pass.
    It needs no `fit`.

    Args:
        temperature: T, above 0. A higher one flattens the probabilities.
        perturbation: ε, in the units of the input. The default suits pixels in [0, 1].
    """

    names = ("odin",)
    reads = ("inputs",)
    temperature: float = tunable(1000.0, FloatBounds(1, 1000, log=True), positive)
    perturbation: float = tunable(0.0014, FloatBounds(0, 0.1), number(0))

    def score(self, inputs: SameArray) -> SameArray:
        logits = after_sharpening(self.network, inputs, self.temperature, self.perturbation)
        return minus_max_softmax(logits, self.temperature)


class GradNorm(Monitor):
    """The size of the last layer's gradient towards a uniform output, negated (Huang et al., 2021).

    For features h, logits z and C classes, that is −‖h‖₁ · Σ |C · softmax(z / T) − 1| / T. It needs
    no `fit`.

    Args:
        temperature: T, above 0. A higher one flattens the probabilities.
    """

    names = ("gradnorm",)
    reads = ("features", "logits")
    temperature: float = tunable(1.0, FloatBounds(0.1, 100, log=True), positive)

    def score(self, features: SameArray, logits: SameArray) -> SameArray:
        xp, probs = namespace(logits), softmax(below_top(logits, self.temperature)[1])
        slope = xp.sum(xp.abs(probs.shape[1] * probs - 1), axis=1) / self.temperature
        return -xp.sum(cast_like(xp.abs(features), slope), axis=1) * slope
