"""Conformal risk control: masks and sets of labels that miss little of the truth."""

import warnings
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from uncertainty_suite.calibration.base import ClassCalibrator, has_no_rows
from uncertainty_suite.calibration.positions import Batch
from uncertainty_suite.calibration.probabilities import IF_NOT_PROBABILITIES
from uncertainty_suite.calibration.ranks import covering_rank, tie_slack
from uncertainty_suite.calibration.reader import Reader
from uncertainty_suite.core import trees
from uncertainty_suite.core.checks import check_fraction
from uncertainty_suite.metrics.inputs import as_numbers, check_probabilities, is_all_finite
from uncertainty_suite.metrics.masks import count_each, true_elements
from uncertainty_suite.quantifiers.arrays import SameArray, namespace

_BINS = 4096


@dataclass(eq=False, repr=False)
class RiskController(ClassCalibrator):
    """Masks, or sets of labels, that miss at most a share `alpha` of what is true.

    It keeps the elements whose probability is at least `threshold_`. The promise is an average
    over calibration sets and new inputs, so the pixels or labels of one input may depend on each
    other in any way (conformal risk control; Angelopoulos et al., 2022, arXiv:2208.02814).

    An input with no true element counts as missing nothing. If most inputs are like that, fit on
    the others alone.

    >>> probs, truth = [[0.9, 0.6, 0.3, 0.1]] * 19, [[1, 1, 1, 0]] * 19
    >>> RiskController(0.4).fit(probs, truth).predict([[0.7, 0.5, 0.6, 0.2]])
    array([[ True, False,  True, False]])

    Args:
        alpha: The share of an input's true elements that may be missed.
        model: A model to run on `x`. Without one, `x` holds outputs that you already have.
        num_samples, batch_size, seed, from_logits, handles_nan: See `Calibrator`.
        ignore_class, multi_label: See `Calibrator`.
        sampled: True if axis 1 of an array of outputs holds samples, which are averaged.
        max_positions: Has no effect here, since every true element is used.

    Attributes:
        threshold_: The least probability that is kept.
    """

    alpha: float = 0.1
    sampled: bool | None = field(default=False, kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        check_fraction("alpha", self.alpha)

    def fit(self, x: Any, truth: ArrayLike | None = None) -> Self:
        """Find the highest threshold that keeps the promise, exactly and with no grid.

        It warns if so few inputs have a true element that those may miss far more than `alpha`.

        Args:
            x: Probabilities of shape `(inputs, ...)` that nothing else was fitted on, or the inputs
                of `model`.
            truth: A 0 or 1 for each probability, or the true class of each position of a softmax.
                Leave it out if `x` is a data set that holds it.

        Returns:
            This object.

        Raises:
            ValueError: With fewer than `1 / alpha − 1` inputs, or if none has a true element.
        """
        found: list[tuple[np.ndarray, np.ndarray]] = []
        with self._learning(x, truth) as (reader, labels):
            labels.some()  # raises if there are none

            def keep_true_elements(batch: Batch) -> np.ndarray:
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

            counts = reader.batches(keep_true_elements, [reader.samples_model])
            labels.check_taken()
            covering_rank(len(counts), self.alpha)
            _check_inputs_with_truth(counts, self.alpha)
            threshold = _weighted_quantile(found, self.alpha * (len(counts) + 1) - 1)
            slack = 0.0 if self.model is None else float(tie_slack(threshold))
            self.threshold_ = threshold - slack
        return self

    def predict(self, x: Any) -> np.ndarray:
        """Say which elements are kept.

        Args:
            x: New data, of the kind that `fit` was given.

        Returns:
            Booleans in the shape of the probabilities. An element that is unknown, through NaN or
            infinity, is kept. Padding is not.
        """
        reader = self._reader_of_new_rows(x)
        if has_no_rows(x):
            return np.empty((0, *self.row_), bool)

        def keep(batch: Batch) -> np.ndarray:
            masks = self.formula(_probabilities(reader, batch))
            return masks if batch.real is None else masks & batch.real[..., None]

        masks = reader.batches(keep, [reader.samples_model])
        return masks[:, 0] if self.model is None and reader.x.ndim == 1 else masks

    def formula(self, probs: SameArray) -> SameArray:
        """`predict` without checks, for use inside a Keras layer or an exported graph.

        Args:
            probs: An array or a tensor of probabilities, with no axis of samples.

        Returns:
            Booleans of the same shape.
        """
        return namespace(probs).logical_not(probs < self.threshold_)


def _check_inputs_with_truth(counts: np.ndarray, alpha: float) -> None:
    """Inputs without a true element miss nothing, which leaves the others more to miss."""
    with_truth = np.count_nonzero(counts)
    if not with_truth:
        raise ValueError(
            "No input has a true element, so nothing shows what a threshold would miss. "
            "Add inputs that have some."
        )
    missed = min((alpha * (len(counts) + 1) - 1) / with_truth, 1)
    if missed > 2 * alpha:
        warnings.warn(
            f"Only {with_truth} of the {len(counts)} inputs have a true element, and the others "
            f"count as missing nothing. So those {with_truth} may miss {missed:.0%} of theirs, "
            f"although the mean over all inputs is at most {alpha:g}. To bound what they miss, "
            "fit on them alone.",
            stacklevel=3,
        )


def _probabilities(reader: Reader, batch: Batch) -> np.ndarray:
    """One for each unit, averaged over any samples. NaN where it is unknown, or padding."""
    outputs = as_numbers("outputs", batch.samples if batch.point is None else batch.point)
    if not is_all_finite(outputs):
        outputs = np.where(np.isfinite(outputs), outputs, np.nan)
    if reader.head.are_logits:
        with np.errstate(over="ignore"):  # logits that are far apart
            classes = reader.unit_head.probabilities(outputs)
        are_units = classes.shape != outputs.shape  # each has become absent and present
        outputs = classes[..., 1].reshape(outputs.shape) if are_units else classes
    probs = outputs.mean(axis=1) if batch.point is None else outputs
    if batch.real is not None:
        probs = np.where(batch.real[..., None], probs, np.nan)
    check_probabilities(probs, IF_NOT_PROBABILITIES)
    return probs if batch.valid is None else trees.blank_rows(probs, ~batch.valid)


def _weighted_quantile(found: list[tuple[np.ndarray, np.ndarray]], budget: float) -> float:
    """The highest value below which the weights sum to at most `budget`.

    Each input's values weigh 1 together. A histogram finds the bin of the answer first, so that
    only the values in that bin are sorted.

    Args:
        found: For each batch, the values of its inputs in one array, and how many each input has.
        budget: The weight that may lie below the result.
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
