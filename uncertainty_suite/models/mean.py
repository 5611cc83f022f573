"""`predict` for the kinds of model that are not Keras models: the mean of their samples."""

from typing import Any

import numpy as np
from scipy.special import expit

from uncertainty_suite.core import trees
from uncertainty_suite.core.progress import Verbosity
from uncertainty_suite.core.trees import Tree
from uncertainty_suite.models.predictor import Chunk, Predictor, decide_heads, gather
from uncertainty_suite.models.request import Request
from uncertainty_suite.quantifiers import Head
from uncertainty_suite.quantifiers.arrays import softmax
from uncertainty_suite.quantifiers.distributions import moments


def predict_mean(
    predictor: Predictor,
    x: Any,
    request: Request,
    steps: int | None,
    verbose: Verbosity,
    from_logits: bool | None = None,
) -> Tree:
    """The predictor's point prediction if it has one, and otherwise the mean of its samples.

    If the request is for `scoring`, logits first become probabilities, and a predicted distribution
    becomes its mean. Otherwise the raw outputs are averaged. Rows that are not valid give NaN.
    """
    source = predictor.open_inputs(x, request, steps)
    if source.example is None:
        return np.empty(0, np.float32)
    outputs = predictor.run(source, request)
    heads = decide_heads(outputs.heads, from_logits, None) if request.scoring else None

    def mean(chunk: Chunk, first_row: int) -> Tree:
        found = chunk.samples if chunk.point is None else chunk.point
        if heads is not None:
            found = trees.map_leaves(_expected_value, heads, found)
        if chunk.point is None:
            found = trees.map_leaves(lambda each: each.mean(axis=1), found)
        return trees.blank_rows(found, ~chunk.valid)

    return gather(outputs, mean, source, verbose)


def _expected_value(head: Head, outputs: np.ndarray) -> np.ndarray:
    """Probabilities in place of logits, and the mean in place of a distribution."""
    if head.has_spread:
        return moments(head, outputs[:, None]).mean
    if not head.are_logits:
        return outputs
    is_unitwise = head is Head.SIGMOID_LOGITS or outputs.shape[-1] == 1 or outputs.ndim == 1
    return expit(outputs) if is_unitwise else softmax(outputs)
