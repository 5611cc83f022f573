"""The default monitor: three scores that fail on different inputs, combined."""

from collections.abc import Sequence
from itertools import chain
from typing import Any

import numpy as np
from keras import ops

from uncertainty_suite.engine.pooling import masked_mean
from uncertainty_suite.features import Layers, Signal
from uncertainty_suite.monitors.base import Monitor
from uncertainty_suite.monitors.distances import distance, fit_gaussians, in_single_precision
from uncertainty_suite.monitors.numerics import energy, held_out, unit

_MAX_CHANNELS = 512
_RIDGE = 1e-3
_KNOTS = 1000


def moments(tensor: Any, mask: Any = None) -> Any:
    """Each channel's mean and standard deviation over positions; a flat layer as it is.

    Wide layers have neighbouring channels summed, which bounds the time and memory of a fit.
    """
    parts = [tensor]
    if len(tensor.shape) > 2:
        mean = masked_mean(tensor, mask)
        parts = [mean, ops.sqrt(masked_mean(ops.square(tensor - mean[:, None]), mask))]
    width, limit = tensor.shape[-1], 2 * _MAX_CHANNELS // len(parts)
    if width > limit:
        group = -(-width // limit)
        padded = [ops.pad(part, [(0, 0), (0, -width % group)]) for part in parts]
        parts = [ops.sum(ops.reshape(p, (-1, -(-width // group), group)), axis=2) for p in padded]
    return ops.concatenate(parts, axis=1)


_LAYERS = Layers("all", moments, at_most=8)


class Auto(Monitor):
    """The sum of −log p over three scores, p being the share of normal rows that score as high.

    - The energy of the logits, if the model has any, finds inputs that fit no class.
    - The Mahalanobis distance at the first hidden layer finds changes of scale, noise and
      contrast, which later layers absorb or answer with more confidence.
    - The mean log Mahalanobis distance of up to eight hidden layers, each scaled to length 1,
      finds unusual patterns at any depth.

    A map is read as each channel's mean and standard deviation. The distances are fitted on four
    fifths of the training rows, and the p on the rest. No out-of-distribution data is needed.
    """

    names = ("auto",)

    @property
    def reads(self) -> Sequence[Signal]:
        if self._fitted:  # the model may have been compiled since, and so have gained logits
            return (_LAYERS, "logits") if len(self.tails_) == 3 else (_LAYERS,)
        return self.learns_from[1:]

    @property
    def learns_from(self) -> Sequence[Signal]:
        has_logits = self.network.is_studied and self.network.layout.logits is not None
        return "classes", _LAYERS, *["logits"] * has_logits

    def learn(self, classes: np.ndarray, layers: list[np.ndarray], *logits: np.ndarray) -> None:
        held = held_out(classes, 5, self.name)
        kept = chain([layers[0][~held]], (unit(rows[~held]) for rows in layers))
        self.size_, *self.patterns_ = (
            in_single_precision(fit_gaussians(rows, classes[~held], _RIDGE)) for rows in kept
        )
        usual = self._parts([rows[held] for rows in layers], *(z[held] for z in logits))
        self.tails_ = [_fit_tail(scores) for scores in usual]

    def score(self, layers: list[np.ndarray], *logits: np.ndarray) -> np.ndarray:
        pairs = zip(self._parts(layers, *logits), self.tails_, strict=True)
        return np.sum([_surprise(scores, tail) for scores, tail in pairs], axis=0)

    def _parts(self, layers: list[np.ndarray], *logits: np.ndarray) -> list[np.ndarray]:
        patterns = [distance(unit(f), g) for f, g in zip(layers, self.patterns_, strict=True)]
        pattern = np.log(np.maximum(patterns, 1e-12)).mean(axis=0)
        return [distance(layers[0], self.size_), pattern, *(-energy(z) for z in logits)]


def _fit_tail(scores: np.ndarray) -> dict[str, Any]:
    """−log p at the normal scores, and the rate at which it goes on rising past the top 2%."""
    scores = np.sort(scores)
    count = len(scores)
    body = count - max(count // 50, min(5, count - 1))
    ranks = np.unique(np.linspace(0, body - 1, _KNOTS).round().astype(int))
    excess = (scores[body:] - scores[body - 1]).mean()
    return {
        "scores": scores[ranks],
        "surprise": -np.log1p(-(ranks + 1) / (count + 1)),
        "scale": float(max(excess, 1e-3 * scores.std(), 1e-6)),
    }


def _surprise(scores: np.ndarray, tail: dict[str, Any]) -> np.ndarray:
    beyond = np.maximum(scores - tail["scores"][-1], 0) / tail["scale"]
    return np.interp(scores, tail["scores"], tail["surprise"]) + beyond
