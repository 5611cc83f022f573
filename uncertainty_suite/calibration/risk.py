"""Conformal risk control: masks and sets of labels that miss little of the truth."""

from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from uncertainty_suite.calibration.base import ClassCalibrator, has_no_rows
from uncertainty_suite.calibration.ranks import covering_rank, tie_slack
from uncertainty_suite.calibration.reader import FOR_OTHER_VALUES, Batch, Reader
from uncertainty_suite.core import trees
from uncertainty_suite.core.checks import check_fraction
from uncertainty_suite.metrics.inputs import as_numbers, check_probabilities
from uncertainty_suite.metrics.masks import count_each, true_elements
from uncertainty_suite.quantifiers.arrays import Array, namespace

_BINS = 4096


@dataclass(eq=False, repr=False)
class RiskController(ClassCalibrator):
    """Keeps the elements whose probability is at least `threshold_`, so as to miss few true ones.

    On average over calibration sets and new inputs, an input's mask lacks at most `alpha` of its
    true elements. An input that has none counts as 0. The unit is the input, so its pixels or
    labels may depend on each other in any way. Angelopoulos et al. (2022), arXiv:2208.02814.

    >>> probs, truth = [[0.9, 0.6, 0.3, 0.1]] * 19, [[1, 1, 1, 0]] * 19
    >>> RiskController(0.4).fit(probs, truth).predict([[0.7, 0.5, 0.6, 0.2]])
    array([[ True, False,  True, False]])

    Attributes:
        alpha: The share of an input's true elements that may be missed.
        sampled: True if axis 1 of an array of outputs holds samples, which are averaged.
        max_positions: Has no effect, since every true element counts.
    """

    alpha: float = 0.1
    sampled: bool | None = field(default=False, kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        check_fraction("alpha", self.alpha)

    def fit(self, x: Any, truth: ArrayLike | None = None) -> Self:
        """Find the highest threshold that keeps the promise, exactly and with no grid.

        Args:
            x: Probabilities of shape `(inputs, ...)` that nothing else was fitted on, or the inputs
                of `model`.
            truth: A 0 or 1 for each probability, or the true class of each position of a softmax.
                Leave it out if `x` is a data set that holds it.

        Raises:
            ValueError: With fewer than `1 / alpha − 1` inputs, or if none has a true element.
        """
        found: list[tuple[np.ndarray, np.ndarray]] = []
        with self._learning(x, truth) as (reader, labels):
            labels.some()

            def note(batch: Batch) -> np.ndarray:
                probs = _probabilities(reader, batch)
                options = self.ignore_class, batch.first_row, batch.real
                is_true = true_elements(labels.take(len(probs)), probs.shape, *options)
                values, counts = probs.compress(is_true.ravel()), count_each(is_true)
                if (unknown := np.isnan(values)).any():
                    rows = np.arange(len(probs)).repeat(counts)
                    reader.refuse_unknown(batch.first_row + rows[unknown.argmax()])
                found.append((values, counts))
                self.row_ = probs.shape[1:]
                return counts

            counts = reader.batches(note, [reader.samples_model])
            labels.check_taken()
            covering_rank(len(counts), self.alpha)
            if not counts.any():
                raise ValueError(
                    "No input has a true element, so nothing shows what a threshold would miss. "
                    "Add inputs that have some."
                )
            threshold = _weighted_quantile(found, self.alpha * (len(counts) + 1) - 1)
            self.threshold_ = threshold - (
                0.0 if self.model is None else float(tie_slack(threshold))
            )
        return self

    def predict(self, x: Any) -> np.ndarray:
        """Return booleans in the shape of the probabilities: True for the elements that are kept.

        What is unknown, through NaN or infinity, is kept. Padding is not.
        """
        reader = self._reader_of_new_rows(x)
        if has_no_rows(x):
            return np.empty((0, *self.row_), bool)

        def keep(batch: Batch) -> np.ndarray:
            masks = self.formula(_probabilities(reader, batch))
            return masks if batch.real is None else masks & batch.real[..., None]

        masks = reader.batches(keep, [reader.samples_model])
        return masks[:, 0] if self.model is None and reader.x.ndim == 1 else masks

    def formula(self, probs: Array) -> Array:
        """`predict` on an array or tensor of probabilities, with no samples and no checks."""
        return namespace(probs).logical_not(probs < self.threshold_)


def _probabilities(reader: Reader, batch: Batch) -> np.ndarray:
    """One for each unit, averaged over any samples. NaN where it is unknown, or padding."""
    outputs = as_numbers("outputs", batch.samples if batch.point is None else batch.point)
    if not (np.isfinite(outputs.min()) and np.isfinite(outputs.max())):
        outputs = np.where(np.isfinite(outputs), outputs, np.nan)
    if reader.head.are_logits:
        with np.errstate(over="ignore"):  # logits that are far apart
            classes = reader.unit_head.probabilities(outputs)
        outputs = (
            classes if classes.shape == outputs.shape else classes[..., 1].reshape(outputs.shape)
        )
    probs = outputs.mean(axis=1) if batch.point is None else outputs
    if batch.real is not None:
        probs = np.where(batch.real[..., None], probs, np.nan)
    check_probabilities(probs, FOR_OTHER_VALUES)
    return probs if batch.valid is None else trees.blank_rows(probs, ~batch.valid)


def _weighted_quantile(found: list[tuple[np.ndarray, np.ndarray]], budget: float) -> float:
    """The highest value below which the weights sum to at most `budget`.

    A histogram finds its bin, so that only the values in that one are sorted.

    Args:
        found: For some inputs at a time, their values and how many each has. Each input's weigh 1.
    """

    def binned(values: np.ndarray, counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return (values * (_BINS - 1)).astype(np.intp), (1 / counts.clip(1)).repeat(counts)

    def first_over(totals: np.ndarray) -> int:
        return int(totals.searchsorted(budget + 1e-9, side="right"))

    histogram = np.sum([np.bincount(*binned(*each), _BINS) for each in found], axis=0)
    chosen = min(first_over(histogram.cumsum()), np.flatnonzero(histogram)[-1])
    inside = []
    for values, counts in found:
        bins, weights = binned(values, counts)
        inside.append((values[bins == chosen], weights[bins == chosen]))
    values, weights = trees.join_rows(inside)
    order = values.argsort()
    rank = first_over(histogram[:chosen].sum() + weights[order].cumsum())
    return float(values[order[min(rank, len(order) - 1)]])
