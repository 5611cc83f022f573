"""Results as CSV files, LaTeX tables and plots."""

import re
from pathlib import Path

import pandas as pd

from uncertainty_suite.benchmark.results import ID, Results
from uncertainty_suite.compat.tables import auroc_table, normal_table, ood_table
from uncertainty_suite.core.files import PathLike, atomic_write
from uncertainty_suite.data.tables import write_table
from uncertainty_suite.metrics.intervals import rate_interval
from uncertainty_suite.plots import monitoring as plots

_SIGNS = str.maketrans(  # pandas leaves these, and LaTeX's default font prints them as others
    {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}"}
)


def write_files(
    results: Results, prefix: PathLike, latex: bool, intervals: bool, rates: bool
) -> list[Path]:
    """Do what `Results.write_files` describes."""
    written, main, shares = [], {}, {}
    interval = rate_interval if intervals else None
    prefixes = {
        name: prefix_for(prefix, name, len(results.monitors) > 1) for name in results.scores
    }
    for monitor, rows in results.table.groupby("monitor", sort=False):
        tables = {"-auroc": auroc_table(rows, intervals)}
        if rates:
            normal, ood = normal_table(rows, interval), ood_table(rows, interval)
            tables |= {"-id": normal, "-ood": ood, "": pd.concat([normal, ood])}
            shares[monitor] = {ID: rows["TNR"].iloc[0], **rows.set_index("data")["TPR"]}
        for suffix, table in tables.items():
            written += write_csv(table, f"{prefixes[monitor]}{suffix}", latex)
        areas = tables["-auroc"]
        main[monitor] = tables[""].merge(areas, "left", on="data") if rates else areas
    for suffix, plot in (("spider", plots.spider), ("parallel-line", plots.parallel_lines)):
        paths = [Path(f"{prefixes[monitor]}-{suffix}-plot.png") for monitor in shares]
        plots.save_each_row(plot, pd.DataFrame(shares).T, paths)
        written += paths
    if len(main) > 1:
        collective = pd.concat(main, names=["monitor"]).reset_index("monitor")
        written += write_csv(collective, f"{prefix}-collective", latex)
    return written


def prefix_for(prefix: PathLike, monitor: str, several: bool) -> Path:
    """The prefix of one monitor's files."""
    path = Path(prefix)
    name = re.sub(r"[^\w+-]", "_", monitor)
    return path.with_name(f"{name}_{path.name}") if several else path


def write_csv(table: pd.DataFrame, stem: PathLike, latex: bool) -> list[Path]:
    """Write `<stem>.csv`, with `-` for gaps, and with `latex` also `<stem>.tex`."""
    csv, tex = Path(f"{stem}.csv"), Path(f"{stem}.tex")
    write_table(table, csv, missing="-")
    if not latex:
        return [csv]
    cells = table.map(lambda cell: str(cell) if isinstance(cell, list | dict) else cell)
    text = cells.to_latex(index=False, escape=True, float_format="%.2f", na_rep="-")
    text = text.translate(_SIGNS)
    with atomic_write(tex) as partial:  # the end of a row would swallow a following [ or *
        partial.write_text(re.sub(r"(?m)^(?=[\[*])", "{}", text), encoding="utf-8")
    return [csv, tex]
