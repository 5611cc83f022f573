"""The benchmark's HTML report."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from uncertainty_suite import metrics, plots
from uncertainty_suite.benchmark.results import ID, Results
from uncertainty_suite.core.files import PathLike
from uncertainty_suite.pages import write_page


def write_html(
    path: PathLike, sections: Iterable[Any] = (), results: Results | None = None
) -> Path:
    """Write a report as one HTML file that needs nothing else.

    Args:
        path: Where to write it.
        sections: Its parts, each a `Section` or a result of `metrics.judge`.
        results: Those of a benchmark, whose findings then come before the sections.

    Returns:
        The path.

    Raises:
        TypeError: If there are neither sections nor results.
    """
    if results:
        return write_page(path, "benchmark/report.html.j2", sections, **_findings(results))
    if not (parts := list(sections)):
        raise TypeError("Expected a list of Sections or results of metrics.judge, got none.")
    return write_page(path, sections=parts)


def _findings(results: Results) -> dict[str, Any]:
    best, table = results.recommended, results.table
    rows = table[table["monitor"] == best]
    short = {name: name.rpartition("/")[2] for name in rows["data"]}
    return {
        "short_names": short if len(set(short.values())) == len(short) else {n: n for n in short},
        "results": results,
        "best": best,
        "rows": list(rows.itertuples()),
        "missed": list(results.missed().itertuples()),
        "harmless": list(results.missed(harmful=False).itertuples()),
        "cells": {(row.monitor, row.data): row for row in table.itertuples()},
        "mistakes": _mistake_aurocs(results),
        "ranges": plots.score_ranges(results.scores[best], results.monitor.threshold or 0.0),
    }


def _mistake_aurocs(results: Results) -> dict[str, float]:
    wrong = results.mistakes
    if wrong is None or not 0 < wrong.mean() < 1:
        return {}
    return {name: metrics.auroc(wrong, scores[ID]) for name, scores in results.scores.items()}
