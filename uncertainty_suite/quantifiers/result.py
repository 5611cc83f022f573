"""The pair that `predict_quantified` and `quantify` return, and its table."""

from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import optree

from uncertainty_suite.core import trees
from uncertainty_suite.core.display import as_columns, as_html

if TYPE_CHECKING:
    import pandas as pd

Arrays = np.ndarray | Any
"""One array; or, for a model with several outputs, a list or dict with an array for each."""

_MOST_COLUMNS = 32


class Quantified(NamedTuple):
    """What one quantifier says about each input. It unpacks as `predictions, scores`.

    >>> import uncertainty_suite as us
    >>> result = us.quantify([[0.9, 0.1], [0.4, 0.6]], "max_softmax")
    >>> predictions, scores = result
    >>> result.to_frame()
       prediction  score
    0           0    0.9
    1           1    0.6

    Args:
        predictions: Classes or values, with the inputs on the first axis. An interval has
            `(lower, upper)` on a last axis. Several outputs give a list or dict of arrays.
        scores: The uncertainty of each prediction, or its confidence if the quantifier gives one.
            NaN means that the input or the output was not finite, or that a position is padding.
    """

    predictions: Arrays
    scores: Arrays

    def to_frame(self) -> "pd.DataFrame":
        """Return a table with one row for each input.

        The columns are `prediction` and `score`, or `lower`, `upper` and `score` for an interval.
        Several targets or labels get numbered columns, such as `score_0`. A map, or a row of more
        than 32 values, gets only its `mean_score` and `max_score`, which leave padding out. With
        several outputs, each column starts with the key or position of its output.
        """
        import pandas as pd

        predictions, scores = _by_output(self.predictions), _by_output(self.scores)
        columns: dict[str, np.ndarray] = {}
        for prefix in predictions | scores:
            parts = _named_parts(predictions.get(prefix), scores.get(prefix))
            for name, values in parts.items():
                columns |= {prefix + key: column for key, column in _columns(name, values).items()}
        return pd.DataFrame(columns)

    def _repr_html_(self) -> str:
        is_whole = all(map(_fits_in_columns, trees.leaves(self.scores)))
        notes = [] if is_whole else ["The whole arrays are in .predictions and .scores."]
        return as_html(self.to_frame(), notes)


Results = Quantified | list[Quantified] | dict[Any, Quantified]
"""The results of a call, in the form in which the quantifiers were given."""


def _by_output(arrays: trees.Tree) -> dict[str, np.ndarray]:
    """Each array, by the text that starts the names of its columns."""
    paths, leaves, _ = optree.tree_flatten_with_path(arrays)
    return {"".join(f"{key}_" for key in path): x for path, x in zip(paths, leaves, strict=True)}


def _named_parts(predictions: Any, scores: Any) -> dict[str, np.ndarray]:
    """One output's arrays. An interval is known by its scores, which are the bounds' distance."""
    if predictions is not None and scores is not None and predictions.shape == (*scores.shape, 2):
        lower, upper = predictions[..., 0], predictions[..., 1]
        if np.allclose(upper - lower, np.abs(scores), equal_nan=True):
            return {"lower": lower, "upper": upper, "score": scores}
    parts = {"prediction": predictions, "score": scores}
    return {name: values for name, values in parts.items() if values is not None}


def _fits_in_columns(values: np.ndarray) -> bool:
    long_axes = [length for length in values.shape[1:] if length > 1]
    return len(long_axes) <= 1 and sum(long_axes) <= _MOST_COLUMNS


def _columns(name: str, values: np.ndarray) -> dict[str, np.ndarray]:
    flat = values.reshape(len(values), int(np.prod(values.shape[1:])))
    if _fits_in_columns(values):
        return as_columns(name, flat)
    if name != "score":
        return {}
    return {"mean_score": trees.row_means(flat), "max_score": np.fmax.reduce(flat, axis=1)}
