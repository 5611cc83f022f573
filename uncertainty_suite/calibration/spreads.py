"""A regressor's predictions and their spreads, from arrays or from a model."""

import math
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from uncertainty_suite.calibration.running import BaseReader, one_array
from uncertainty_suite.core import streams, trees
from uncertainty_suite.core.conventions import VERSION_1, Conventions
from uncertainty_suite.core.trees import Tree
from uncertainty_suite.metrics.inputs import as_numbers, as_spread, shaped_like
from uncertainty_suite.quantifiers import Head, Quantifier, Scorer, quantify
from uncertainty_suite.quantifiers.arrays import Array, namespace
from uncertainty_suite.quantifiers.distributions import Bounds

IF_HEAD_OUTPUTS = (
    "For the outputs of a GaussianHead, pass the tuple (mean, std); for those of a QuantileHead, "
    "Bounds(lower, upper)."
)


class Spread(NamedTuple):
    """A regressor's predictions and their standard deviations, or half widths of intervals."""

    centre: np.ndarray
    scale: np.ndarray
    is_interval: bool = False


class SpreadReader(BaseReader):
    """Reads the outputs as a regressor's."""

    def is_regressor(self) -> bool:
        """Whether `x` is a pair of arrays, or the model's last layer or loss is a regressor's."""
        if self.model is None:
            return isinstance(self.x, tuple) and len(self.x) == 2
        return self.declared_head().decide(self.from_logits).is_regression

    def spreads(self, quantifiers: Sequence[Quantifier], padding: bool = False) -> list[Spread]:
        """A `Spread` for each quantifier, from samples or a model.

        `Bounds` and a pair `(mean, std)` are a spread already, and no quantifier changes them.

        Args:
            quantifiers: What turns samples into a prediction and a spread.
            padding: Give padded positions NaN. The caller must then tell them from unknown rows.
        """
        if self.model is None and isinstance(self.x, Bounds):
            lower = self._checked(as_numbers("lower", self.x.lower), "lower")
            upper = self._checked(as_numbers("upper", self.x.upper), "upper")
            upper = shaped_like("upper", upper, lower)
            return [Spread(*middle_and_half_width(lower, upper), True)] * len(quantifiers)
        if self.model is None and self.is_regressor():
            mean = self._checked(as_numbers("mean", self.x[0]), "mean")
            std = self.x[1]
            if isinstance(std, int | float) and 0 <= std < math.inf:  # one width for all rows
                std = float(std)
            else:
                std = as_spread(std, mean, finite=self._labels is not None)
            return [Spread(mean, np.broadcast_to(std, mean.shape))] * len(quantifiers)
        if self.model is None:
            outputs = self._values(quantifiers[0])
            pairs = quantify(outputs, list(quantifiers), sampled=True, as_confidence=False)
        else:
            pairs = self._sample_values(Scorer(list(quantifiers), as_confidence=False), padding)
        spreads = [
            _as_spread(predictions, scores, _is_variance(each, self.conventions))
            for each, (predictions, scores) in zip(quantifiers, pairs, strict=True)
        ]
        for spread in () if padding else spreads:
            self._checked(spread.scale)
        return spreads

    def _sample_values(self, scorer: Scorer, padding: bool) -> Tree:
        """Score the model. A plain model's prediction counts as one sample, which suits a head."""

        def score(heads: Tree, chunk: Any, first_row: int) -> Tree:
            real = chunk.padding if padding and self.conventions.skips_padding else None
            samples = chunk.samples
            if not self.samples_model:
                samples = trees.take_rows(chunk.point, np.s_[:, None])
                if heads is Head.UNKNOWN:  # stands for each output, if there are several
                    heads = trees.map_leaves(lambda _: Head.UNKNOWN, samples)
            return scorer.score(heads, samples, chunk.point, chunk.valid, first_row, real)

        if self.samples_model:
            return self._run(self._request(scorer.needs_point, scorer.needs_samples), scorer, score)
        for each in scorer.quantifiers:
            if each.takes_samples and each.for_head(self.declared_head()).needs_noise:
                raise TypeError(
                    f"{each.name!r} needs samples, which a plain {type(self.model).__name__} "
                    "cannot give. If it has dropout, pass model=us.models.stochastic_from_keras("
                    "model). If not, use LastLayerLaplace or a GaussianHead; or for intervals of "
                    "one width, ConformalRegressor(model=model)."
                )
        return self._run(self._request(), None, score)

    def _values(self, quantifier: Quantifier) -> Tree:
        """The samples of a regressor that were given as arrays."""
        if quantifier.reads == "outputs":
            return self.x if isinstance(self.x, dict | list) else self._arrays()
        listed = isinstance(self.x, list) and any(map(streams.is_array, self.x[:1]))
        if listed or (outputs := self._arrays()).size == len(outputs):
            raise ValueError(
                "Expected one array of shape (inputs, samples, ...) or the tuple (mean, std), "
                f"got {'a list of arrays' if listed else 'one number for each input'}. "
                "To give all inputs the same spread, pass (predictions, 1)."
            )
        if self._labels:
            _check_are_samples(outputs, self._labels.all())
        return outputs


def middle_and_half_width(lower: Array, upper: Array) -> tuple[Array, Array]:
    """Those of some intervals: as tensors of tensors, and as new float64 arrays of arrays."""
    if namespace(lower) is not np:
        return (lower + upper) / 2, (upper - lower) / 2
    middle, half_width = np.add(lower, upper, dtype=float), np.subtract(upper, lower, dtype=float)
    middle *= 0.5
    half_width *= 0.5
    return middle, half_width


def _check_are_samples(outputs: np.ndarray, targets: np.ndarray) -> None:
    """Refuse, or warn of, an array that looks like a head's columns and not like samples.

    Both have the shape `(inputs, few)`, so only the values can tell them apart.
    """
    rows, count = outputs.shape[:2]
    if not (rows >= 5 and 1 < count < 10 and outputs.size == count * targets.size):
        return
    if len(targets) != rows or not np.isfinite(outputs).all():
        return
    columns, targets = np.moveaxis(outputs, 1, 0).reshape(count, -1), targets.ravel()
    remedy = f"{IF_HEAD_OUTPUTS} Or pass the model's inputs, and model=."
    if count <= 3 and _spoils_the_mean(columns, targets):
        raise ValueError(
            f"Expected {count} samples of each target on axis 1, but one column does not predict "
            f"the targets, and their mean is far worse than the best column. {remedy}"
        )
    inside = np.mean((columns[0] < targets) & (targets < columns[-1]))
    if rows >= 20 and inside > 1 / 3 and (columns[:-1] < columns[1:]).all():
        warnings.warn(
            f"The {count} columns on axis 1 are read as samples, but they rise in every row, as "
            f"quantiles do. {remedy}",
            stacklevel=2,
        )


def _spoils_the_mean(columns: np.ndarray, targets: np.ndarray) -> bool:
    """Whether one column is as bad as a constant, and the mean clearly worse than the best."""
    errors = abs(columns - targets.astype(float))
    each = errors.mean(axis=1)
    excess = abs(columns.mean(axis=0) - targets) - errors[each.argmin()]
    by_chance = 5 * excess.std(ddof=1) / len(excess) ** 0.5
    of_constant = abs(targets - np.median(targets)).mean()
    return each.max() > 0.8 * of_constant > 0 and excess.mean() > max(0.3 * each.min(), by_chance)


def _is_variance(quantifier: Quantifier, conventions: Conventions) -> bool:
    if quantifier.is_variance is None and quantifier.name.endswith("variance"):
        if conventions == VERSION_1:  # it set its thresholds on the root of such a score
            return True
        warnings.warn(
            f"The score of {quantifier.name!r} is read as a standard deviation. If it is a "
            "variance, set is_variance = True in its class; if not, set it to False.",
            stacklevel=2,
        )
    return bool(quantifier.is_variance)


def _as_spread(predictions: Any, scores: Any, is_variance: bool) -> Spread:
    """A quantifier's results as a `Spread`. Predictions that are pairs of bounds stay intervals."""
    scores = one_array(scores)
    if predictions.shape == (*scores.shape, 2):
        lower, upper = predictions[..., 0], predictions[..., 1]
        if not (abs(lower + scores - upper) > 1e-3 * scores + 1e-5 * abs(upper)).any():
            return Spread(predictions.mean(axis=-1), scores / 2, is_interval=True)
    scale = as_spread(scores, predictions, finite=False)
    return Spread(predictions, np.sqrt(scale) if is_variance else scale)
