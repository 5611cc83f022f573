"""`uncertainty-suite drift`: find the changes in a series, or compare new data with a reference."""

import argparse
import json
import warnings
from pathlib import Path
from typing import Any, cast

import pandas as pd

import uncertainty_suite as us
from uncertainty_suite import drift
from uncertainty_suite.cli.opening import open_model
from uncertainty_suite.cli.rows import find_columns, read_file
from uncertainty_suite.core.checks import check_count
from uncertainty_suite.data import cells
from uncertainty_suite.data.notes import note
from uncertainty_suite.drift import samples
from uncertainty_suite.drift.kinds import (
    UNTESTED,
    column_kinds,
    is_named_as_id_or_time,
    is_named_as_time,
)

NO_DRIFT, DRIFT = 0, 1

_MOST_LISTED = 20
_LEAST_DATE = 190001  # January 1900 as YYYYMM; smaller numbers cannot be dates


def series(args: argparse.Namespace) -> int:
    """Find the changes in a time series."""
    table, times = _read_series(args)
    settings = _given(
        step=args.step, rolling_window=args.rolling_window, threshold_index=args.threshold_index
    )
    check = drift.ConceptDriftCheckTimeSeries.for_length(len(table), args.window, **settings)
    since = 0 if args.last is None else len(table) - check_count("--last", args.last)
    result = check.concept_check(table)
    if args.plot:
        us.plots.concept_drift(table, result, args.plot)
    window = cast(int, check.window_size)
    changes = [
        {
            "index": index,
            "time": None if times is None else times[index],
            "score": float(result.drift_score[max(0, index - window) : index + window].max()),
        }
        for index in result.locations
    ]
    report = {
        "is_drift": any(index >= since for index in result.locations),
        "rows": len(table),
        "columns": table.columns.tolist(),
        "window": window,
        "threshold": result.threshold,
        "locations": result.locations,
        "changes": changes,
    }
    count = {0: "No change", 1: "1 change"}.get(len(changes), f"{len(changes)} changes")
    lines = [
        f"{count} in {len(table):,} rows of {_listed(report['columns'])} "
        f"(window {window}, threshold {result.threshold:.1f})."
    ]
    for change in changes:
        when = "" if times is None else f"  {change['time']}"
        lines.append(f"  row {change['index']:>6}{when}  score {change['score']:.1f}")
    if changes and not report["is_drift"]:
        lines.append(f"None is in the last {args.last:,} rows.")
    return _finish(args, report, lines)


def compare(args: argparse.Namespace) -> int:
    """Test new data against a reference."""
    for flag, belongs, needs in (
        ("correction", args.test == "ks", "--test ks"),
        ("permutations", args.test == "mmd", "--test mmd"),
        ("layer", args.model, "--model"),
    ):
        if getattr(args, flag) is not None and not belongs:
            raise ValueError(f"--{flag} has no meaning without {needs}. Add that, or leave it out.")
    if args.handles_nan and not args.model:
        raise ValueError("--handles-nan has no meaning without --model. Add that, or leave it out.")
    reference, new, declared, left_out = _read_pair(args)
    kind = drift.KSDriftDetector if args.test == "ks" else drift.KernelMMDDriftDetector
    detector = kind(
        feature_extractor=_extractor(args),
        reducer=_reducer(args.pca),
        alpha=args.alpha,
        seed=args.seed,
        **declared,
        **_given(correction=args.correction, n_perm=args.permutations),
    )
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Left out as IDs")
        result = detector.fit(reference).test(new)
    left_out += result.left_out
    report = {
        "is_drift": result.is_drift,
        "test": args.test,
        "statistic": result.statistic,
        "p_value": result.p_value,
        "alpha": args.alpha,
        "reference_rows": len(reference),
        "new_rows": len(new),
        "moved": getattr(result, "moved", None),
        "left_out": left_out,
        "missing": _missing_rates(reference, new),
    }
    lines = [
        f"{'Drift' if result.is_drift else 'No drift found'} in {Path(args.new).name}: "
        f"p = {result.p_value:.3g} at alpha {args.alpha:g} ({args.test.upper()} statistic "
        f"{result.statistic:.3g}, {len(new):,} rows against {len(reference):,})."
    ]
    if report["moved"]:
        lines.append(f"Features that moved: {_listed(report['moved'])}.")
    if left_out:
        lines.append(f"Left out (IDs, times, or not in the reference): {_listed(left_out)}.")
    if report["missing"]:
        rates = [f"{name} {a:.1%} to {b:.1%}" for name, (a, b) in report["missing"].items()]
        lines.append(f"Empty cells: {_listed(rates)}.")
    return _finish(args, report, lines)


def _missing_rates(reference: Any, new: Any) -> dict[str, list[float]]:
    """For each column that has an empty cell, their share in the reference and in the new rows."""
    if reference.ndim > 2:
        return {}
    rates = pd.concat([pd.DataFrame(rows).isna().mean() for rows in (reference, new)], axis=1)
    return {str(name): pair.tolist() for name, pair in rates[rates.any(axis=1)].iterrows()}


def _extractor(args: argparse.Namespace) -> Any:
    if args.model is None:
        return drift.UntrainedEncoder(seed=args.seed) if args.encoder else None
    model = open_model(args.model, compile=False)
    return drift.ModelFeatures(model, args.layer, handles_nan=args.handles_nan)


def _reducer(components: int | None) -> Any:
    if components is None:
        return None
    from sklearn.decomposition import PCA

    return PCA(components)


def _given(**settings: Any) -> dict[str, Any]:
    return {name: value for name, value in settings.items() if value is not None}


def _listed(names: Any) -> str:
    shown = [str(name) if str(name).isprintable() else repr(name) for name in names[:_MOST_LISTED]]
    more = len(names) - len(shown)
    return ", ".join(shown) + (f" and {more:,} more" if more else "")


def _finish(args: argparse.Namespace, report: dict[str, Any], lines: list[str]) -> int:
    print(json.dumps(report, indent=2) if args.json else "\n".join(lines))
    return DRIFT if report["is_drift"] else NO_DRIFT


def _read_series(args: argparse.Namespace) -> tuple[pd.DataFrame, list[str] | None]:
    """The columns to check, oldest row first, and each row's time as text if the file has one."""
    content = read_file(args.file, args)
    if content.ndim not in (1, 2):
        raise ValueError(f"Expected the shape (times,) or (times, columns), got {content.shape}.")
    table = pd.DataFrame(content)
    kinds = column_kinds(table, numeric=[name for name in table if _may_be_series(table[name])])
    time = find_columns(table, [args.time])[0] if args.time else _time_column(table, kinds)
    chosen = _chosen(table, args)
    if not args.column:
        chosen = [name for name in chosen if name != time and _holds_values(table[name])]
        chosen = [name for name in chosen if kinds[name] not in UNTESTED] or chosen
    if not chosen:
        raise ValueError(f"Found no column of numbers in {args.file}. Columns: {list(table)}.")
    numbers = samples.checked_numbers(cells.as_numbers(table[chosen]), args.file, chosen, gaps=True)
    values = pd.DataFrame(numbers, columns=chosen)
    if time is None:
        if isinstance(content, pd.DataFrame) and (args.last or len(chosen) < table.shape[1]):
            note("Found no column of times, so the first row is taken for the oldest. See --time.")
        return values, None
    values.index = _times(table[time])
    if values.index.nunique() <= len(values) / 2 and not cells.is_ordered(values.index):
        raise ValueError(
            f"The times in {time!r} repeat and start again, as if {args.file} held several series "
            "one below another. Give each series a file or a column of its own."
        )
    is_reversed = values.index[0] > values.index[-1]
    values = values.iloc[:: -1 if is_reversed else 1].sort_index(kind="stable")
    return values, values.index.astype(str).tolist()


def _read_pair(args: argparse.Namespace) -> tuple[Any, Any, dict[str, Any], list[Any]]:
    """The reference, the new rows, the declared kinds, and the columns that were left out."""
    pair = [read_file(path, args) for path in (args.reference, args.new)]
    names_columns = args.column or args.ignore or args.categorical
    if not (names_columns or any(isinstance(content, pd.DataFrame) for content in pair)):
        return pair[0], pair[1], {}, []
    if any(content.ndim > 2 for content in pair):
        raise ValueError(
            f"Expected two tables, got the shapes {pair[0].shape} and {pair[1].shape}. Arrays with "
            "more axes can be compared only with each other, and have no columns to choose."
        )
    reference, new = map(pd.DataFrame, pair)
    if reference.shape[1] == new.shape[1] and not (_has_names(reference) and _has_names(new)):
        named = new if _has_names(new) else reference
        reference, new = (table.set_axis(named.columns, axis=1) for table in (reference, new))
    chosen = _chosen(reference, args, new)
    categorical = find_columns(reference, args.categorical)
    numeric = []
    if args.column:
        numeric = [n for n in reference[chosen].select_dtypes("number") if n not in categorical]
    kinds = column_kinds(reference, categorical, numeric, new)
    left_out = [name for name in chosen if kinds[name] in UNTESTED]
    if args.model is not None:  # it may well take a year or a timestamp
        times = [name for name in reference.select_dtypes("number") if kinds[name] == "time"]
        left_out = [name for name in left_out if name not in times]
    kept = [name for name in chosen if name not in left_out]
    if not kept:
        raise ValueError(
            f"No column of {args.reference} can be tested, since {left_out} hold IDs or times. To "
            "test one all the same, name it with --column or --categorical."
        )
    missing = [name for name in kept if str(name).casefold() not in _folded(new)]
    if missing:
        raise ValueError(
            f"{args.new} lacks the reference's columns {missing[:10]}. Add them, or use --ignore."
        )
    left_out += [name for name in new if str(name).casefold() not in _folded(reference)]
    new = new[find_columns(new, list(map(str, kept)))].set_axis(kept, axis=1)
    reference = reference[kept]
    if args.model is not None:
        reference, new = cells.as_numbers(reference), cells.as_numbers(new)
    return reference, new, {"categorical": categorical, "numeric": numeric}, left_out


def _chosen(table: pd.DataFrame, args: argparse.Namespace, other: Any = ()) -> list[Any]:
    """The columns that `--column` and `--ignore` leave. An ignored one may be only in `other`."""
    elsewhere = _folded(other) - _folded(table)
    ignored = find_columns(
        table, [name for name in args.ignore if name.casefold() not in elsewhere]
    )
    return [name for name in find_columns(table, args.column) or table if name not in ignored]


def _folded(names: Any) -> set[str]:
    return {str(name).casefold() for name in names}


def _has_names(table: pd.DataFrame) -> bool:
    return all(isinstance(name, str) for name in table)


def _holds_values(column: pd.Series) -> bool:
    """Whether a column is mostly numbers. A stray word in it is then reported, not skipped."""
    first = column.dropna().head(100)
    return 2 * sum(cells.is_number(str(cell)) for cell in first) > len(first)


def _may_be_series(column: pd.Series) -> bool:
    """Whether a column of numbers may be a measured series, even if it rises as IDs and times do.

    It is not if its name says so, if it rises in equal steps, or if it could hold dates such as
    20240131, whose steps take only a few values.
    """
    is_numeric = pd.api.types.is_numeric_dtype(column) and column.dtype != bool
    if not is_numeric or is_named_as_id_or_time(column.name):
        return False
    steps = column.diff().dropna()
    return steps.nunique() > 1 and (column.min() < _LEAST_DATE or steps.nunique() > len(steps) / 4)


def _time_column(table: pd.DataFrame, kinds: dict[Any, Any]) -> Any:
    """The first column of dates; else of times that are numbers; else a counter named like time."""
    times = table[[name for name in table if kinds[name] == "time"]]
    numbers = table.select_dtypes("number").items()
    counters = [name for name, x in numbers if is_named_as_time(name) and cells.is_ordered(x)]
    return next(iter([*times.select_dtypes(exclude="number"), *times, *counters]), None)


def _times(column: pd.Series) -> pd.Index:
    if pd.api.types.is_numeric_dtype(column) and column.notna().all():
        return pd.Index(column)
    return pd.Index(cells.as_dates(column))
