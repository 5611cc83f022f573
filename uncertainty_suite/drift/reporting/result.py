"""The report: its tables, its verdict in words, and its JSON and page."""

import json
import math
from collections.abc import Iterable
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from uncertainty_suite.core.checks import check_count
from uncertainty_suite.core.display import as_html
from uncertainty_suite.core.files import PathLike, atomic_write
from uncertainty_suite.drift.reporting.findings import Criteria, Findings
from uncertainty_suite.drift.reporting.tracking import COLUMN, MODEL

_MOST_NAMED = 5
_FEW_ROWS = 100
_CLEARLY_LOWER = 0.8  # the share of the reference's recall or precision under which it is named
_REASONS = {"id": "an ID", "time": "a time"}
_SIGNALS = {
    "predictions": "the predictions",
    "features": "the features",
    "alarms": "the share of alarms",
    "rejected": "the share rejected",
}


class DriftReport:
    """What `report` found. Printing it gives the verdict, and a notebook also shows the `table`.

    Args:
        findings, criteria, split, is_in_order, left_out, notes, unfamiliar, pictures: Internal.
            Call `report` to get one.

    Attributes:
        table: A row for each period: `rows`, `is_drift`, what `moved`, and the largest `psi`. With
            a model also `is_worse`, `prediction_psi`, `estimated_accuracy` (or `_mae`) and other
            estimates, their band `low` to `high`, `is_reliable`, the real `accuracy` (or `mae`) of
            the `labelled` rows, and the shares of `alarms` and of `rejected` rows.
        columns: A row for each tested column, by falling `psi`, in the `period` where it moved
            most. `distance` is in its own units; for categories it is the share of rows that
            changed, and for text it is that of a `measure`. `missing` is over all new rows.
        signals: The same for the model's predictions, features, alarms and rejections.
        changes: A row for each column or signal in each period.
            `p_value` allows for the number of tests.
        reference: The reference's number of `rows`, its accuracy, and its shares of alarms.
        unfamiliar: The least familiar new rows, by their position.
        left_out: The columns that were not tested, each with the reason.
        notes: What limits the findings.
    """

    def __init__(
        self,
        findings: Findings,
        criteria: Criteria,
        *,
        split: str,
        is_in_order: bool,
        left_out: dict[Any, str],
        notes: list[str],
        unfamiliar: pd.DataFrame,
        pictures: np.ndarray | None,
    ) -> None:
        self.table: pd.DataFrame = findings.table
        self.changes, self.reference = findings.changes, findings.reference
        self.left_out, self.unfamiliar = left_out, unfamiliar
        ranked = findings.summary.sort_values("psi", ascending=False, kind="stable")
        is_column = ranked["source"] == COLUMN
        self.columns, self.signals = (
            part.drop(columns="source").set_index("column")
            for part in (ranked[is_column], ranked[~is_column])
        )
        self._shown = self.table
        if "rejected" in self.table and self.table["rejected"].equals(self.table.get("alarms")):
            # A guard with no limit on errors rejects just its alarms, so saying both adds nothing.
            self._shown = self.table.drop(columns="rejected")
            ranked = ranked[is_column | (ranked["column"] != "rejected")]
        self._ranked, self._shares = ranked, findings.shares
        self._criteria, self._split, self._pictures = criteria, split, pictures
        self._is_in_order = is_in_order
        self.notes = notes + self._limits(findings.warnings)

    @property
    def is_drift(self) -> bool:
        """Whether anything drifted, or the model got worse, in any period."""
        return self.is_drift_in_last(len(self.table))

    def is_drift_in_last(self, periods: int) -> bool:
        """Ask `is_drift` of the latest periods only.

        Args:
            periods: How many periods to look at, counted from the end.

        Returns:
            Whether anything drifted, or the model got worse, in any of them.
        """
        flags = self.table.filter(["is_drift", "is_worse"])
        return bool(flags.tail(check_count("periods", periods)).to_numpy().any())

    @property
    def verdict(self) -> str:
        """The findings in a few sentences."""
        headline, *details = self._sentences()
        return " ".join([f"{headline}.", *details])

    def to_frame(self) -> pd.DataFrame:
        """A copy of `table`, which has a row for each period."""
        return self.table.copy()

    def to_json(self, path: PathLike | None = None) -> str:
        """Give the verdict and all tables as JSON.

        Args:
            path: A file to write it to as well.

        Returns:
            The text, in which NaN and infinity are null.
        """
        content = {
            "is_drift": self.is_drift,
            "verdict": self.verdict,
            "notes": self.notes,
            "criteria": asdict(self._criteria),
            "reference": self.reference,
            "periods": self.table.reset_index(),
            "columns": self.columns.reset_index(),
            "signals": self.signals.reset_index(),
            "changes": self.changes,
            "unfamiliar": self.unfamiliar.reset_index(),
            "left_out": self.left_out,
        }
        text = json.dumps(_plain(content), indent=1, allow_nan=False)
        if path is not None:
            with atomic_write(path) as partial:
                partial.write_text(text + "\n", encoding="utf-8")
        return text

    def write_html(self, path: PathLike, sections: Iterable[Any] = ()) -> Path:
        """Write the report as one web page, with its plots inside and nothing to fetch.

        Args:
            path: The file to write.
            sections: More parts to add, each a `benchmark.Section` or a result of `metrics.judge`.

        Returns:
            The path.
        """
        from uncertainty_suite.drift.reporting.page import values_for
        from uncertainty_suite.pages import write_page

        headline, *details = self._sentences()
        return write_page(
            path,
            "drift/reporting/report.html.j2",
            sections,
            report=self,
            headline=headline,
            details=details,
            criteria=self._criteria,
            split=self._split,
            pictures=self._pictures,
            reasons=_REASONS,
            **values_for(self._shown, self.changes, self.reference, self._ranked, self._shares),
        )

    def __repr__(self) -> str:
        return "\n".join([self.verdict, *self.notes])

    def _repr_html_(self) -> str:
        table = self.table.assign(moved=self.table["moved"].map(listed))
        return as_html(table, [self.verdict, *self.notes])

    def _sentences(self) -> list[str]:
        """A headline, and the sentences that explain it."""
        table, ranked = self.table, self._ranked
        drifted, worse = table["is_drift"], table.get("is_worse", table["is_drift"] & False)
        headline, details = "No drift found", []
        if worse.any():
            headline, detail = self._loss(table[worse])
            headline += self._when(worse)
            details.append(detail)
        elif drifted.any():
            headline = f"Drift{self._when(drifted)}"
        if len(moved := ranked[ranked["periods_with_drift"] > 0]):
            names = [
                f"{row.column if row.source == COLUMN else _SIGNALS[row.column]} "
                f"(PSI {row.psi:.2f})"
                for row in moved.itertuples()
            ]
            when = self._when(drifted) if worse.any() else ""
            details.append(f"What moved{when}: {listed(names)}.")
        else:
            details.append(
                f"Nothing moved beyond chance and by a PSI of {self._criteria.psi:g} or more."
            )
        is_usual = ranked["is_dependent"] & (ranked["periods_with_drift"] == 0)
        if len(usual := ranked[is_usual & (ranked["psi"] >= self._criteria.psi)]):
            details.append(
                f"Large changes in {listed(list(usual['column']))} do not stand out from how the "
                "reference itself varies."
            )
        if losses := self._losses_in_class_one():
            details += losses
        elif "is_worse" in table and not worse.any() and table.filter(regex="accuracy|mae").size:
            is_sure = "is_reliable" not in table or table["is_reliable"].all()
            is_known = "labelled" in table and (2 * table["labelled"] >= table["rows"]).all()
            details.append(
                "There is no sign that the model has got worse."
                if is_sure or is_known
                else "Whether the model has got worse cannot be told without more labels."
            )
        if self.is_drift and len(table) > 1 and self._is_in_order:
            state = "there is drift" if drifted.iloc[-1] else "there is no drift"
            if worse.any():
                state += f", and the model is {'' if worse.iloc[-1] else 'not '}worse"
            details.append(f"In the latest period, {table.index[-1]}, {state}.")
        elif self.is_drift and len(table) > 1:
            details.append(f"This is in {listed(list(table.index[drifted | worse]))}.")
        if self.left_out:
            names = [f"{name} ({_REASONS.get(why, why)})" for name, why in self.left_out.items()]
            details.append(f"Not tested: {listed(names)}.")
        return [headline, *details]

    def _loss(self, worse: pd.DataFrame) -> tuple[str, str]:
        """A headline and a sentence about the periods in which the model is worse."""
        metric = "accuracy" if "accuracy" in self.reference else "mae"
        figures = worse.reindex(columns=[metric, f"estimated_{metric}", "labelled"])
        is_real = (2 * figures["labelled"] >= worse["rows"]) | figures.iloc[:, 1].isna()
        values = figures[metric].where(is_real, figures.iloc[:, 1])
        worst = int(values.argmin() if metric == "accuracy" else values.argmax())
        name, form = ("Accuracy", ".1%") if metric == "accuracy" else ("The mean error", ".4g")
        when = f" in {worse.index[worst]}" if len(self.table) > 1 else ""
        return f"The model {'is' if is_real.any() else 'seems'} worse", (
            f"{name} is {'' if is_real.iloc[worst] else 'an estimated '}{values.iloc[worst]:{form}}"
            f"{when}, against {self.reference[metric]:{form}} in the reference."
        )

    def _losses_in_class_one(self) -> list[str]:
        """Sentences on a fall of recall or precision, which accuracy hides if class 1 is rare.

        Only periods whose predictions drifted count, so that chance alone adds no sentence.
        """
        is_predictions = (self.changes["source"] == MODEL) & (
            self.changes["column"] == "predictions"
        )
        drifted = self.changes.loc[is_predictions & self.changes["is_drift"], "period"]
        sentences = []
        for name in ("recall", "precision"):
            if (usual := self.reference.get(f"estimated_{name}")) is None:
                continue
            values = self.table.loc[drifted, f"estimated_{name}"]
            if values.min() < _CLEARLY_LOWER * usual:
                when = f" in {values.idxmin()}" if len(self.table) > 1 else ""
                sentences.append(
                    f"The {name} of class 1 is an estimated {values.min():.0%}{when}, against "
                    f"{usual:.0%} in the reference."
                )
        return sentences

    def _when(self, flags: pd.Series) -> str:
        return f" in {flags.sum():,} of {len(flags):,} periods" if len(flags) > 1 else ""

    def _limits(self, warnings: dict[str, list[str]]) -> list[str]:
        notes = []
        if warnings:
            period, said = list(warnings.items())[-1]
            others = f"The estimate is in doubt in {len(warnings):,} periods. In {period}: "
            start = others if len(warnings) > 1 else f"In {period}: " if len(self.table) > 1 else ""
            notes.append(start + " ".join(said))
        if min(self.table["rows"].median(), self.reference["rows"]) < _FEW_ROWS:
            notes.append(f"With under {_FEW_ROWS} rows to compare, only a gross change can show.")
        return notes


def listed(names: list[Any]) -> str:
    """The first few names, and how many follow."""
    shown = [str(name) if str(name).isprintable() else repr(name) for name in names[:_MOST_NAMED]]
    more = len(names) - len(shown)
    return ", ".join(shown) + (f" and {more:,} more" if more else "")


def _plain(value: Any) -> Any:
    """What strict JSON can hold."""
    if isinstance(value, pd.DataFrame):
        return [_plain(row) for row in value.to_dict("records")]
    if isinstance(value, dict):
        return {str(key): _plain(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(each) for each in value]
    if isinstance(value, np.number | np.bool_):
        value = value.item()
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if value is None or isinstance(value, int | str):
        return value
    return None if pd.isna(value) is True else str(value)
