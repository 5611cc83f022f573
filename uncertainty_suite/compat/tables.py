"""A benchmark's results as Monitizer lays them out: rates in percent, AUROC from 0 to 1."""

from collections.abc import Callable

import pandas as pd

Interval = Callable[[int, int], tuple[float, float]] | None
"""Gives the ends of a share's confidence interval from a count and a total. None: no intervals."""


def auroc_table(rows: pd.DataFrame, intervals: bool) -> pd.DataFrame:
    """The AUROC of each OOD class, from one monitor's rows of `Results.table`."""
    ends = {"AUROC_low": "confidence-min", "AUROC_high": "confidence-max"} if intervals else {}
    return rows[["data", "AUROC", *ends]].rename(columns=ends)


def normal_table(rows: pd.DataFrame, interval: Interval) -> pd.DataFrame:
    """The TNR and FPR, from one monitor's rows of `Results.table`."""
    total = rows["ID_inputs"].iloc[0]
    passed = round(rows["TNR"].iloc[0] * total)
    counts = {"TNR": (passed, total), "FPR": (total - passed, total)}
    return pd.DataFrame([_percentages("ID", counts, interval)])


def ood_table(rows: pd.DataFrame, interval: Interval) -> pd.DataFrame:
    """The rates of each OOD class, from one monitor's rows of `Results.table`."""
    records = []
    for row in rows.itertuples():
        caught, false = round(row.TPR * row.OOD_inputs), round((1 - row.TNR) * row.ID_inputs)
        counts = {
            "FNR": (row.OOD_inputs - caught, row.OOD_inputs),
            "TPR": (caught, row.OOD_inputs),
            "Precision": (caught, caught + false),
            "Recall": (caught, row.OOD_inputs),
        }
        records.append(_percentages(row.data, counts, interval))
    return pd.DataFrame(records)


def _percentages(name: str, counts: dict[str, tuple[int, int]], interval: Interval) -> dict:
    record = {rate: 100 * k / n if n else float("nan") for rate, (k, n) in counts.items()}
    if interval is not None:
        for rate, (k, n) in counts.items():
            low, high = interval(k, n)
            record |= {f"{rate}-confidence-min": 100 * low, f"{rate}-confidence-max": 100 * high}
    return {"data": name, **record}
