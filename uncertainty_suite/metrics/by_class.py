"""Coverage, error and abstention for each true class, since an average hides the rare ones."""

from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from uncertainty_suite.core import trees
from uncertainty_suite.core.checks import check_fraction
from uncertainty_suite.metrics.classification import as_sets
from uncertainty_suite.metrics.inputs import pick
from uncertainty_suite.metrics.pieces import Piece, pieces

if TYPE_CHECKING:
    import pandas as pd

_FALSE_ALARMS = 0.01  # the chance that any class is wrongly said to fail
_MOST_NAMED = 5


def class_table(
    labels: ArrayLike,
    probs: ArrayLike,
    sets: ArrayLike | None = None,
    accepted: ArrayLike | None = None,
    *,
    ignore_class: int | None = None,
) -> "pd.DataFrame":
    """Measure predictions, sets and abstention for each class, since a mean hides a rare one.

    >>> class_table([0, 0, 1], [0.1, 0.2, 0.3], accepted=[True, False, True]).loc[1].to_dict()
    {'inputs': 1.0, 'error': 1.0, 'accepted': 1.0, 'accepted_error': 1.0}

    Args:
        labels: The true classes, as numbers or one-hot rows; or a 0 or 1 for each sigmoid unit.
        probs: Probabilities `(inputs, ..., classes)`, or one for each sigmoid unit. Samples on
            axis 1 are averaged.
        sets: What `ConformalClassifier.predict` gave.
        accepted: What `Abstainer.accept` gave: a boolean for each input, position or unit.
        ignore_class: A label that marks what to leave out, such as void pixels.

    Returns:
        A DataFrame with a row for each class that occurs in `labels`. Each of several sigmoid units
        has two rows, such as `"3 absent"` and `"3 present"`. The columns are the number of `inputs`
        (or positions) and their `error`. With `sets` there is also their `coverage`; and with
        `accepted`, the share `accepted` and the `accepted_error` among it.

    Raises:
        ValueError: If `sets` or `accepted` are no booleans, or the shapes disagree.
    """
    members = None if sets is None else as_sets(sets)
    kept = None if accepted is None else trees.to_numpy(accepted)
    if kept is not None and kept.dtype != bool:
        raise ValueError(
            f"accepted must be booleans, as Abstainer.accept returns, got {kept.dtype}."
        )
    counts: Any = 0
    for piece in pieces(labels, probs, ignore_class):
        truth, classes = piece.truth, piece.probs.shape[1]
        covered = None
        if members is not None:
            covered = pick(truth, _counted("sets", members, piece, np.shape(labels)[0], classes))
        taken = None if kept is None else _counted("accepted", kept, piece, np.shape(labels)[0])
        wrong = piece.probs.argmax(axis=1) != truth
        if piece.multi_label:
            truth, classes = 2 * piece.counted.nonzero()[-1] + truth, 2 * piece.counted.shape[-1]
        counts = counts + count_by_class(truth, classes, wrong, covered, taken)
    return tabulate(counts, piece.multi_label)


def class_failures(
    table: "pd.DataFrame", coverage: float = 0.9, max_error: float | None = None
) -> list[str]:
    """Say in words for which classes of a `class_table` a promise is far from true.

    A class fails if sets miss it, or its accepted predictions are wrong, over three times as often
    as promised or over half the time. It must have enough inputs for a binomial test to show that.

    Args:
        table: What `class_table` gave.
        coverage: The share of sets that should hold the truth.
        max_error: The error that accepted inputs should have. By default it is their mean error,
            or `1 − coverage` if that is more.

    Returns:
        A sentence on coverage and one on errors, each only if some class fails.
    """
    alpha, found = 1 - check_fraction("coverage", coverage), []
    if "coverage" in table and len(worst := _failing(1 - table.coverage, table.inputs, alpha)):
        found.append(
            f"Sets that should hold the truth {coverage:.0%} of the time do so for only "
            f"{named_shares(table.coverage[worst])}. Sets with by_class=True cover each class."
        )
    if "accepted" in table and (taken := table.accepted * table.inputs).any():
        errors = table.accepted_error.fillna(0)
        mean = np.average(errors, weights=taken)
        promised = max(mean, alpha) if max_error is None else check_fraction("max_error", max_error)
        if len(worst := _failing(errors, taken, promised)):
            advice = (
                "Such a class is seldom the likeliest, so decide by its probability or by the sets."
                if max_error is None
                else "A bound on the error holds only on average."
            )
            found.append(
                f"Accepted predictions are wrong for {mean:.1%} of all inputs, but for "
                f"{named_shares(errors[worst])}. {advice}"
            )
    return found


def count_by_class(
    truth: np.ndarray,
    classes: int,
    wrong: np.ndarray,
    covered: np.ndarray | None,
    accepted: np.ndarray | None,
) -> np.ndarray:
    """The counts behind each column of a `class_table`, which add up over parts of the data."""
    flags = (wrong, covered, accepted, None if accepted is None else accepted & wrong)
    some = [
        np.full(classes, np.nan) if f is None else np.bincount(truth, f, classes) for f in flags
    ]
    return np.stack([np.bincount(truth, None, classes), *some])


def tabulate(counts: np.ndarray, multi_label: bool) -> "pd.DataFrame":
    """The `class_table` of `count_by_class`. Unit u of several has the classes 2u and 2u + 1."""
    import pandas as pd

    names: Any = np.flatnonzero(counts[0])
    inputs, wrong, covered, accepted, accepted_wrong = counts[:, names]
    if multi_label:
        names = [f"{name // 2} {'present' if name % 2 else 'absent'}" for name in names]
    columns = {"inputs": inputs.astype(np.int64), "error": wrong / inputs}
    if not np.isnan(covered).any():
        columns["coverage"] = covered / inputs
    if not np.isnan(accepted).any():
        columns["accepted"] = accepted / inputs
        columns["accepted_error"] = accepted_wrong / np.where(accepted > 0, accepted, np.nan)
    return pd.DataFrame(columns, index=pd.Index(names, name="class"))


def _counted(name: str, values: np.ndarray, piece: Piece, inputs: int, *row: int) -> np.ndarray:
    """The entries of `values` for the decisions of a piece. Each has the shape `row`.

    With no `row`, one value may also stand for all decisions of an input.
    """
    shape = (inputs, *piece.counted.shape[1:], *row)
    if values.shape != (shape if row else shape[: max(values.ndim, 1)]):
        raise ValueError(f"{name} must have shape {shape}, like the labels, got {values.shape}.")
    values = values.reshape(values.shape + (1,) * (len(shape) - values.ndim))
    return np.broadcast_to(values, shape)[piece.inputs][piece.counted]


def _failing(rates: "pd.Series", trials: "pd.Series", promised: float) -> "pd.Index":
    """The classes whose rate is far too high by a binomial test, the worst first."""
    from scipy.special import bdtrc

    far_too_high = max(promised, min(3 * promised, 0.5))
    chance = bdtrc(np.rint(rates * trials) - 1, np.rint(trials).astype(int), far_too_high)
    return rates[chance < _FALSE_ALARMS / len(rates)].sort_values(ascending=False).index


def named_shares(shares: "pd.Series") -> str:
    """The first few classes with their shares, for a sentence."""
    first = [f"{share:.0%} of class {name}" for name, share in shares[:_MOST_NAMED].items()]
    more = len(shares) - len(first)
    return ", ".join(first) + (f", and likewise {more} more classes" if more else "")
