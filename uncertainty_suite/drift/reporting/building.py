"""`report`: read the reference, add up the new rows period by period, and compare."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from uncertainty_suite.core import trees
from uncertainty_suite.core.checks import check_fraction, check_number
from uncertainty_suite.core.progress import bars_labelled
from uncertainty_suite.drift.performance.readers import reader_for
from uncertainty_suite.drift.reporting.answers import Answers
from uncertainty_suite.drift.reporting.appearance import LeastFamiliarRows
from uncertainty_suite.drift.reporting.batches import Batch, batches
from uncertainty_suite.drift.reporting.findings import Criteria, Findings
from uncertainty_suite.drift.reporting.periods import Splitter, Totals, aligned
from uncertainty_suite.drift.reporting.result import DriftReport
from uncertainty_suite.drift.reporting.roles import Roles
from uncertainty_suite.drift.reporting.significance import FEWEST_PERIODS
from uncertainty_suite.drift.reporting.tracking import Tracker

_FEWEST_ROWS = 20
_BLOCKS = 10
_MOST_BLOCKS = 1000


def report(
    reference: Any,
    current: Any,
    by: Any = None,
    guard: Any = None,
    *,
    model: Any = None,
    label: Any = None,
    probability: Any = None,
    prediction: Any = None,
    time: Any = None,
    inputs: Sequence[Any] | None = None,
    ignore: Sequence[Any] = (),
    categorical: Sequence[Any] = (),
    numeric: Sequence[Any] = (),
    psi: float = 0.1,
    alpha: float = 0.05,
    tolerance: float | None = None,
    dependent: bool | None = None,
    from_logits: bool | None = None,
    handles_nan: bool = False,
) -> DriftReport:
    """Compare each period of new data with a reference, and say whether the model has got worse.

    >>> old, new = np.random.default_rng(0).normal(size=(2, 2000, 1))
    >>> new[1000:] += 1
    >>> report(old, new, by=1000).table["is_drift"].to_dict()
    {'0–999': False, '1000–1999': True}

    Args:
        reference: Rows from when all was well, which the model was not trained on. A DataFrame, a
            file's path, any Keras input, or a pair `(x, y)`. It is held in memory.
        current: The new rows, in any of those forms or as a stream of DataFrames. They are read
            once, a part at a time.
        by: What makes a period: a column; "hour", "day", "week", "month", "quarter" or "year"; a
            number of rows; or an array with an entry for each new row, which a Series matches by
            its index. None makes one period.
        guard, model: A calibrated `Guard`, or a model, to run on the rows.
        label: The column of true classes or targets. New rows may lack it, or leave it empty.
        probability, prediction: In place of a model, the columns of its answers: the probability of
            class 1, or a list with one for each class; the predicted class or value.
        time: The column of dates for "week" and the like, if there are several.
        inputs: The columns that the model takes. The default is those of the guard's fit, or else
            all but IDs, dates, and those that other arguments name.
        ignore: Columns to leave out.
        categorical, numeric: Columns to read as categories, or as numbers, whatever they look like.
        psi: The least population stability index that counts as drift.
        alpha: The chance of any false alarm, over all columns and periods.
        tolerance: The least loss that counts as worse: of accuracy (0.02), or as a share of a
            regressor's error (0.1).
        dependent: Whether rows depend on their neighbours, so that a period must differ by more
            than the reference's own periods do. None tests that for each column.
        from_logits: Whether the outputs of `model` are logits. None decides from the model.
        handles_nan: Let NaN and infinity into `model`, because it deals with them itself.

    Returns:
        The report. Print it for the verdict, read its `table`, or call `write_html`.

    Raises:
        ValueError: If a column is missing or unreadable, nothing can be tested, or rows are few.
    """
    criteria = Criteria(
        check_number("psi", psi, 0),
        check_fraction("alpha", alpha),
        None if tolerance is None else check_number("tolerance", tolerance, 0),
        dependent,
    )
    has_columns = probability is not None or prediction is not None
    if (guard is not None) + (model is not None) + has_columns > 1:
        raise ValueError(
            "Expected the model's answers from one source, got several. Pass a guard, a model, or "
            "the columns probability and prediction."
        )
    model = guard if model is None else model
    old = Batch.whole(reference)
    if len(old) < _FEWEST_ROWS:
        raise ValueError(f"Expected at least {_FEWEST_ROWS} rows in the reference, got {len(old)}.")
    new = (batch for batch in batches(current) if len(batch))
    if (first := next(new, None)) is None:
        raise ValueError(
            "Expected new rows, got none. Note that a generator can be read only once."
        )
    splitter = Splitter(aligned(by, current), time, old, first)

    named = {
        "label": label,
        "probability": probability,
        "prediction": prediction,
        "inputs": getattr(model, "columns_", None) if inputs is None else inputs,
        "ignore": ignore,
        "categorical": categorical,
        "numeric": numeric,
    }
    roles = Roles.find(old, first, splitter.column, named, runs_model=model is not None)
    answers = None
    with bars_labelled("Running the model on the reference"):
        if model is not None or has_columns:
            reader = None if model is None else reader_for(model, "auto", from_logits, handles_nan)
            answers = Answers(old, roles, reader)
        tracker = Tracker(old, roles, answers)

    totals, least_familiar, rows = Totals(), LeastFamiliarRows(old), 0
    for batch in itertools.chain([first], new):
        groups, keys = splitter.keys(batch, rows)
        totals.check_room(keys)
        batch = tracker.like_reference(batch)
        what = f"the new rows from {rows:,} on" if rows else "the new rows"
        with bars_labelled("Running the model on the new rows"):
            batch_values = tracker.read(batch, what)
        totals.add(keys, tracker.tally(batch, batch_values, groups, len(keys)))
        if batch_values.scores is not None:
            least_familiar.add(batch, batch_values.scores, rows, groups, keys)
        rows += len(batch)
    splitter.check_rows(rows)

    keys = list(totals.numbers)
    order = splitter.order(keys)
    sums = trees.take_rows(totals.sums, order)
    periods = {
        keys[i]: splitter.label(keys[i], n) for i, n in zip(order, sums["rows"], strict=True)
    }
    groups, are_blocks = _reference_periods(
        splitter, len(old), int(np.median(sums["rows"])), dependent
    )
    usual = tracker.tally(old, tracker.reference, groups, groups.max() + 1)
    findings = Findings(tracker, usual, sums, list(periods.values()), criteria, are_blocks)
    notes = list(answers.notes) if answers else []
    if old.table is None and len(trees.leaves(old.x)) > 1:
        notes.append(
            "The inputs were compared as a whole, and not one by one. To see which of them moved, "
            "make a second report on a DataFrame of those that are columns."
        )
    if roles.label is not None and answers is None:
        notes.append("The labels were not used: that needs a model, or the columns of its answers.")
    return DriftReport(
        findings,
        criteria,
        split=str(splitter),
        is_in_order=splitter.is_in_order,
        left_out=roles.left_out,
        notes=notes,
        unfamiliar=least_familiar.table(periods.__getitem__),
        pictures=least_familiar.pictures(),
    )


def _reference_periods(
    splitter: Splitter, rows: int, usual_rows: int, dependent: bool | None
) -> tuple[np.ndarray, bool]:
    """Split the reference into periods too, to learn how much periods differ with no drift.

    Where `by` does not give it enough periods, it is cut into blocks of consecutive rows.

    Returns:
        The period number of each row, and whether those periods are such blocks.
    """
    if dependent is False:
        return np.zeros(rows, int), True
    own = splitter.of_reference()
    if own is not None and FEWEST_PERIODS <= own.max() + 1 <= _MOST_BLOCKS:
        sizes = np.bincount(own)
        if (sizes >= np.median(sizes) / 2).sum() >= FEWEST_PERIODS:
            return own, False
    if not (splitter.is_in_order or dependent):
        return np.zeros(rows, int), True
    blocks = int(np.clip(rows // usual_rows, _BLOCKS, _MOST_BLOCKS))
    return np.arange(rows) * min(blocks, rows) // rows, True
