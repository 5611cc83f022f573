"""Turn a classifier's raw outputs into probabilities, keeping unknown rows as NaN."""

from collections.abc import Sequence

import numpy as np

from uncertainty_suite.calibration.positions import Batch
from uncertainty_suite.core import trees
from uncertainty_suite.core.trees import Tree
from uncertainty_suite.metrics.inputs import as_probabilities
from uncertainty_suite.quantifiers import Head, Scorer
from uncertainty_suite.quantifiers.output import CHUNK_ELEMENTS, for_arithmetic

IF_NOT_PROBABILITIES = "For logits, pass from_logits=True; for a model's inputs, pass model=."
"""The remedy in the error for outputs that lie outside [0, 1]."""


def unknown_rows(values: np.ndarray) -> np.ndarray:
    """Which rows a `Reader` has filled with NaN. It fills whole rows, so one entry tells."""
    return unknown_rows(values[:, 0]) if values.ndim > 1 else np.isnan(values)


def to_probabilities(outputs: np.ndarray, are_logits: bool, multi_label: bool) -> np.ndarray:
    """Checked `(rows, classes)` probabilities, or `(rows, units, 2)` if `multi_label`.

    `outputs` is what `Reader.outputs` gives. Samples are averaged.
    """
    if multi_label:
        units = np.moveaxis(outputs, -1, 1).reshape(-1, *outputs.shape[1:-1], 1)
        return to_probabilities(units, are_logits, False).reshape(len(outputs), -1, 2)
    if (unknown := unknown_rows(outputs)).any():
        outputs = np.nan_to_num(outputs, nan=1 / outputs.shape[-1])
    with np.errstate(over="ignore"):  # logits that are far apart
        probs = Head.LOGITS.probabilities(outputs) if are_logits else outputs
        return trees.blank_rows(as_probabilities(probs, IF_NOT_PROBABILITIES), unknown)


def probabilities_and_scores(
    batch: Batch, head: Head, of_samples: Sequence[bool], scorer: Scorer | None
) -> Tree:
    """A list of `(rows, classes)` probabilities, and the scorer's results or None.

    Args:
        batch: Outputs with one row for each decision.
        head: What they mean.
        of_samples: An entry for each array in the list. True asks for the mean over the samples,
            and False for the probabilities of the pass without noise.
        scorer: The quantifiers to apply, if any.
    """
    outputs = batch.samples, batch.point

    def of_rows(rows: slice) -> Tree:
        arrays, first_row = trees.take_rows(outputs, rows), batch.first_row + rows.start
        unknown = ~trees.finite_rows(arrays)
        unknown |= False if batch.valid is None else ~batch.valid[rows]
        arrays = for_arithmetic(arrays, unknown)
        with np.errstate(over="ignore"):  # logits that are far apart
            samples, point = trees.map_leaves(head.probabilities, arrays)
        probs = [samples.mean(axis=1) if mean or point is None else point for mean in of_samples]
        if scorer is not None:  # scoring checks the probabilities too
            return probs, scorer.score(Head.UNKNOWN, samples, point, None, first_row)
        head.check(trees.leaves(arrays)[0], first_row)
        return probs, None

    parts = trees.slices_within(outputs, CHUNK_ELEMENTS)
    return trees.join_rows(map(of_rows, parts), trees.count_rows(outputs))
