"""The default monitor: scores that fail on different inputs, combined."""

from collections.abc import Sequence
from typing import Any, cast

import numpy as np
from keras import ops

from uncertainty_suite.core import trees
from uncertainty_suite.engine.pooling import masked_mean
from uncertainty_suite.features import Layers, Reduced, Signal
from uncertainty_suite.features.logits import energy
from uncertainty_suite.monitors.base import Monitor
from uncertainty_suite.monitors.distances import (
    distance,
    fit_gaussians,
    from_nearest,
    in_single_precision,
    whitened,
)
from uncertainty_suite.monitors.numerics import class_means, held_out, norm, unit
from uncertainty_suite.monitors.surprise import fit_tail, surprise
from uncertainty_suite.monitors.threads import by_chunks
from uncertainty_suite.quantifiers.arrays import Array, SameArray, namespace

_WEIGHTS = {"distance": 1.0, "angle": 2.0, "energy": 2.0}  # scaled to a sum of 1
_EARLY_WEIGHT = 0.6
_FAR_OUT = 4.0  # under one normal row in 1,000 has so high a surprise in the early layers
_FAR_WEIGHT = 5.0  # added to the weight of the early surprise beyond that
_EARLY_RIDGE, _LATE_RIDGE = 1e-3, 0.1


def moments(tensor: Any, mask: Any = None, width: int = 1024) -> Any:
    """Each channel's mean and standard deviation over positions; a flat layer as it is.

    Neighbouring channels are summed to stay within `width`, which bounds the cost of a fit.
    """
    if len(tensor.shape) == 2:
        return _narrowed(tensor, width)
    mean = masked_mean(tensor, mask)
    spread = ops.sqrt(masked_mean(ops.square(tensor - mean[:, None]), mask))
    return ops.concatenate([_narrowed(part, width // 2) for part in (mean, spread)], axis=1)


def _early_summary(tensor: Any, mask: Any = None) -> Any:
    return moments(tensor, mask, 256)


def _late_summary(tensor: Any, mask: Any = None) -> Any:
    return _narrowed(tensor if len(tensor.shape) == 2 else masked_mean(tensor, mask), 2048)


def _narrowed(rows: Any, limit: int) -> Any:
    width = rows.shape[-1]
    if width <= limit:
        return rows
    group = -(-width // limit)
    padded = ops.pad(rows, [(0, 0), (0, -width % group)])
    return ops.sum(ops.reshape(padded, (-1, -(-width // group), group)), axis=2)


_EARLY = Layers("all", _early_summary, at_most=4, depth=(0, 3 / 7))
_FEATURES = Layers(None, _late_summary)
_LAST_HIDDEN = Layers("all", _late_summary, depth=(1, 1))  # for a model with several outputs
_LAYERS_OF_VERSION_1 = Layers("all", moments, at_most=8)


class Auto(Monitor):
    """The monitor to start with: four scores that fail on different inputs, added up.

    Each score is first turned into −log p, where p is the share of normal rows that score as high.
    Three of them read the end of the network, and find inputs that fit no class:

    - the energy of the logits, if the model has any;
    - the angle between the whitened features and the nearest class mean, if there are classes;
    - the Mahalanobis distance of the features, scaled to length 1.

    The fourth is the Mahalanobis distance in the first layers, where a map is read as each
    channel's mean and standard deviation. It finds changes of scale, noise and contrast, which
    later layers absorb. It counts only above its median. Far beyond all normal rows it counts six
    times, so that it can raise the alarm alone.

    `fit` needs at least 10 rows, and no out-of-distribution data. The distances are fitted on four
    fifths of the rows, and the p on the rest.
    """

    names = ("auto",)

    @property
    def reads(self) -> Sequence[Signal]:
        if self._is_of_version_1:
            return (_LAYERS_OF_VERSION_1, *["logits"] * (len(self.tails_) == 3))
        # The model may have been compiled since the fit, and so have gained logits.
        has_logits = "energy" in self.tails_ if self._fitted else self._has_logits
        return _EARLY, self._late, *["logits"] * has_logits

    @property
    def learns_from(self) -> Sequence[Signal]:
        return "classes", _EARLY, self._late, *[Reduced("logits", energy)] * self._has_logits

    def learn(
        self, classes: np.ndarray, early: list[np.ndarray], late: list[np.ndarray], *energies: Any
    ) -> None:
        for name in ("size_", "patterns_", "directions_"):  # an earlier fit may have left these
            vars(self).pop(name, None)
        held = held_out(classes, 5, self.name)
        classes = _well_known(classes[~held])

        def gaussians(rows: np.ndarray, ridge: float) -> dict[str, np.ndarray]:
            return in_single_precision(fit_gaussians(rows[~held], classes, ridge))

        self.scales_ = [float(rows.std(axis=0, dtype=float).mean()) or 1.0 for rows in early]
        views = self._views(early)
        self.early_ = [gaussians(rows, _EARLY_RIDGE) for rows in views]
        usual = self._log_distances([rows[held] for rows in views])
        self.centres_, self.spreads_ = usual.mean(axis=0), np.maximum(usual.std(axis=0), 1e-3)

        self.late_ = gaussians(features := unit(late[0]), _LATE_RIDGE)
        if np.ptp(classes):
            white = unit(whitened(features[~held], self.late_))
            self.directions_ = unit(class_means(white, classes)).astype(np.float32)

        early, late, energies = trees.take_rows((early, late, energies), held)
        parts = self._parts(early, late, *energies)
        total = sum(_WEIGHTS.get(name, 0) for name in parts)
        self.tails_: Any = {"early": fit_tail(parts.pop("early"), _EARLY_WEIGHT, from_share=0.5)}
        self.tails_ |= {name: fit_tail(parts[name], _WEIGHTS[name] / total) for name in parts}

    def score(self, *signals: SameArray) -> SameArray:
        if self._is_of_version_1:
            return sum(map(surprise, self._parts_of_version_1(signals), self.tails_))
        early, late, *logits = cast(Any, signals)
        parts = self._parts(early, late, *map(energy, logits))
        found = {name: surprise(scores, self.tails_[name]) for name, scores in parts.items()}
        excess = namespace(late[0]).maximum(found["early"] - _FAR_OUT, 0.0)
        return sum(found.values()) + _FAR_WEIGHT * excess

    @property
    def _is_of_version_1(self) -> bool:
        return self._fitted and "patterns_" in vars(self)

    @property
    def _has_logits(self) -> bool:
        return self.network.is_studied and self.network.layout.logits is not None

    @property
    def _late(self) -> Layers:
        lacks_features = self.network.is_studied and self.network.layout.features is None
        return _LAST_HIDDEN if lacks_features else _FEATURES

    def _views(self, early: list[Array]) -> list[Array]:
        """The first layer; all of them side by side; and the same with each at length 1."""
        xp = namespace(early[0])
        scaled = [rows / scale for rows, scale in zip(early, self.scales_, strict=True)]
        joint = [xp.concatenate(scaled, axis=1)] * (len(early) > 1)
        return [scaled[0], *joint, xp.concatenate([*map(unit, early)], axis=1)]

    def _log_distances(self, views: list[Array]) -> Array:
        found = [*map(distance, views, self.early_)]
        return _log(namespace(found[0]).stack(found, axis=1))

    def _parts(self, early: list[Array], late: list[Array], *energies: Array) -> dict[str, Array]:
        xp, means = namespace(late[0]), self.late_["means"]
        standard = (self._log_distances(self._views(early)) - self.centres_) / self.spreads_
        directions = getattr(self, "directions_", None)

        def of_features(rows: Array) -> Array:
            white = whitened(unit(rows), self.late_)
            found = [_log(norm(from_nearest(white, means)))]
            if directions is not None:
                found.append(-xp.max(unit(white) @ xp.transpose(directions), axis=1))
            return xp.stack(found, axis=1)

        found = by_chunks(of_features, late[0], width=means.shape[0])
        parts = {"early": xp.max(standard, axis=1), "distance": found[:, 0]}
        parts |= {} if directions is None else {"angle": found[:, 1]}
        return parts | ({"energy": -energies[0]} if energies else {})

    def _parts_of_version_1(self, signals: Sequence[Any]) -> list[Array]:
        """The distance at the first layer, the mean log distance at length 1, and the energy."""
        layers, *logits = signals
        stored = self.get_learned()
        pairs = zip(layers, stored["patterns_"], strict=True)
        patterns = [_log(distance(unit(rows), gaussians)) for rows, gaussians in pairs]
        size = distance(layers[0], stored["size_"])
        return [size, sum(patterns) / len(patterns), *(-energy(z) for z in logits)]


def _log(distances: Array) -> Array:
    xp = namespace(distances)
    return xp.log(xp.maximum(distances, 1e-12))


def _well_known(classes: np.ndarray) -> np.ndarray:
    """The classes; or one for all rows, if most are in classes too small to show their spread."""
    counts = np.unique(classes, return_counts=True)[1]
    return classes if counts[counts >= 3].sum() >= 0.8 * len(classes) else np.zeros_like(classes)
