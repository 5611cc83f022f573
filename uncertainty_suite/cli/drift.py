"""`uncertainty-suite drift`: find the changes in a series, or compare new data with a reference."""

import argparse
import json
from pathlib import Path
from typing import Any

from uncertainty_suite.cli.arguments import open_model

NO_DRIFT, DRIFT = 0, 1

_STATUS = "Exit status: 0 no drift, 1 drift, 2 bad input."
_MOST_LISTED = 20


def add_parser(commands: Any) -> None:
    """Add `drift series` and `drift compare`."""
    parser = commands.add_parser("drift", help="test data for drift", epilog=_STATUS)
    kinds = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)

    series = kinds.add_parser("series", help="find the changes in a time series", epilog=_STATUS)
    series.add_argument("file", help="CSV, TSV, .npy, .npz or .h5, with one row for each time")
    series.add_argument("--time", help="the column to sort by (default: the first one of dates)")
    series.add_argument("--window", type=int, help="default: a tenth of the series, 10 to 100")
    series.add_argument("--step", type=int, help="default: a tenth of the window")
    series.add_argument("--rolling-window", type=int, help="default: a tenth of the window")
    series.add_argument("--threshold-index", type=float, help="default: 1.5")
    series.add_argument(
        "--last",
        type=int,
        metavar="ROWS",
        help="exit with 1 only for a change in the last ROWS rows",
    )
    series.add_argument("--plot", metavar="FILE", help="draw the result as PDF, PNG or SVG")
    series.set_defaults(run=_series)

    compare = kinds.add_parser("compare", help="test new data against a reference", epilog=_STATUS)
    compare.add_argument("reference", help="CSV, TSV, .npy, .npz or .h5")
    compare.add_argument("new", help="the same kind of rows")
    compare.add_argument(
        "--test",
        type=str.lower,
        choices=("ks", "mmd"),
        default="ks",
        help="ks (default) tests each feature and names those that moved; mmd tests them jointly",
    )
    compare.add_argument("--alpha", type=float, default=0.05, help="chance of a false alarm (0.05)")
    compare.add_argument("--correction", help="for ks: bonferroni (default) or fdr")
    compare.add_argument("--permutations", type=int, help="for mmd (default: 1000)")
    compare.add_argument(
        "--categorical",
        nargs="+",
        action="extend",
        default=[],
        metavar="NAME",
        help="columns whose numbers stand for categories",
    )
    source = compare.add_mutually_exclusive_group()
    source.add_argument("--model", help="a .keras file: compare what enters its last layer")
    source.add_argument(
        "--encoder", action="store_true", help="compare an untrained encoder's features"
    )
    compare.add_argument("--layer", help="with --model: compare this layer's output instead")
    compare.add_argument("--pca", type=int, metavar="N", help="reduce to N components first")
    compare.add_argument("--seed", type=int, default=0, help="default: 0")
    compare.set_defaults(run=_compare)

    for each in (series, compare):
        names: dict[str, Any] = {"nargs": "+", "action": "extend", "default": [], "metavar": "NAME"}
        each.add_argument("--column", help="use only these columns", **names)
        each.add_argument("--ignore", help="leave these columns out", **names)
        each.add_argument("--key", help="the array to read from a file that holds several")
        each.add_argument(
            "--decimal", choices=".,", metavar="MARK", help="'.' or ',', where a CSV is ambiguous"
        )
        each.add_argument("--json", action="store_true", help="print the result as JSON")


def _series(args: argparse.Namespace) -> int:
    from uncertainty_suite import drift
    from uncertainty_suite.cli.drift_inputs import read_series
    from uncertainty_suite.core.checks import check_count

    table, times = read_series(args)
    settings = _given(
        step=args.step, rolling_window=args.rolling_window, threshold_index=args.threshold_index
    )
    check = drift.ConceptDriftCheckTimeSeries.for_length(len(table), args.window, **settings)
    since = 0 if args.last is None else len(table) - check_count("--last", args.last)
    result = check.concept_check(table)
    if args.plot:
        from uncertainty_suite import plots

        plots.concept_drift(table, result, args.plot)
    window = check.window_size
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


def _compare(args: argparse.Namespace) -> int:
    from uncertainty_suite import drift
    from uncertainty_suite.cli.drift_inputs import read_pair

    for flag, belongs, needs in (
        ("correction", args.test == "ks", "--test ks"),
        ("permutations", args.test == "mmd", "--test mmd"),
        ("layer", args.model, "--model"),
    ):
        if getattr(args, flag) is not None and not belongs:
            raise ValueError(f"--{flag} has no meaning without {needs}. Add that, or leave it out.")
    reference, new, categorical, left_out = read_pair(args)
    kind = drift.KSDriftDetector if args.test == "ks" else drift.KernelMMDDriftDetector
    detector = kind(
        feature_extractor=_extractor(args),
        reducer=_reducer(args.pca),
        alpha=args.alpha,
        seed=args.seed,
        categorical=categorical,
        **_given(correction=args.correction, n_perm=args.permutations),
    )
    result = detector.fit(reference).test(new)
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
    }
    lines = [
        f"{'Drift' if result.is_drift else 'No drift found'} in {Path(args.new).name}: "
        f"p = {result.p_value:.3g} at alpha {args.alpha:g} ({args.test.upper()} statistic "
        f"{result.statistic:.3g}, {len(new):,} rows against {len(reference):,})."
    ]
    if report["moved"]:
        lines.append(f"Features that moved: {_listed(report['moved'])}.")
    if left_out:
        lines.append(
            f"Left out (dates, row numbers, or not in the reference): {_listed(left_out)}."
        )
    return _finish(args, report, lines)


def _extractor(args: argparse.Namespace) -> Any:
    from uncertainty_suite import drift

    if args.model is None:
        return drift.UntrainedEncoder(seed=args.seed) if args.encoder else None
    return drift.ModelFeatures(open_model(args.model, compile=False), args.layer)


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
