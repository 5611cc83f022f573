"""Compares the counts of each new period with the reference's, and builds the report's tables."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from uncertainty_suite.core import trees
from uncertainty_suite.core.trees import Tree
from uncertainty_suite.drift.performance.estimates import Tally
from uncertainty_suite.drift.reporting.answers import Answers
from uncertainty_suite.drift.reporting.bins import NumberBins
from uncertainty_suite.drift.reporting.significance import (
    Variation,
    excess_p_values,
    level_p_values,
    psi,
)
from uncertainty_suite.drift.reporting.tracking import COLUMN, MODEL, Tracker, Variable

SHARES = ("alarms", "rejected")

_TOLERANCES = {"accuracy": 0.02, "mae": 0.1}
_MOSTLY_LABELLED = 0.5


@dataclass(frozen=True)
class Criteria:
    """What it takes to count as a change. The fields are as in `report`."""

    psi: float
    alpha: float
    tolerance: float | None
    dependent: bool | None


class Findings:
    """Compares each new period with the reference.

    Args:
        usual, new: The sums of the reference's periods, and of the new ones.
        are_blocks: Whether the reference's periods are only blocks of consecutive rows.

    Attributes:
        table, changes, reference: See `DriftReport`.
        summary: The report's `columns` and `signals` in one table.
        shares: For each row of `summary`, its cells' shares before and in its worst period.
    """

    def __init__(
        self,
        tracker: Tracker,
        usual: Tree,
        new: Tree,
        periods: list[str],
        criteria: Criteria,
        are_blocks: bool,
    ) -> None:
        self._tracker, self._criteria, self._are_blocks = tracker, criteria, are_blocks
        self._tests = len(periods) * (len(tracker.bins) + 2 * (tracker.answers is not None))
        self._periods, self._rows = pd.Index(periods, name="period"), new["rows"]
        self.reference: dict[str, Any] = {"rows": int(usual["rows"].sum())}
        self.table = pd.DataFrame({"rows": new["rows"]}, self._periods)
        self.warnings: dict[str, list[str]] = {}
        self.shares: list[pd.DataFrame] = []
        parts: dict[tuple[str, Any], list[Any]] = {}
        for variable, *sums in zip(tracker.bins, usual["variables"], new["variables"], strict=True):
            parts.setdefault(variable[:2], []).append((variable, *sums))
        with np.errstate(divide="ignore", invalid="ignore"):
            found = [self._compare(own) for own in parts.values()]
            self._by_period([change for change, _ in found])
            if tracker.answers is not None:
                self._performance(tracker.answers, usual["answers"], new["answers"])
        self.changes = pd.concat([pd.DataFrame(change) for change, _ in found], ignore_index=True)
        self.summary = pd.DataFrame([row for _, row in found])

    def _compare(self, parts: list[tuple[Variable, Tally, Tally]]) -> tuple[Any, dict[str, Any]]:
        """Test one column or signal, which may have several parts, such as the measures of a text.

        Returns:
            For each period, the figures of the part that moved most; and its row of `summary`.
        """
        tested = [self._test(*part) for part in parts]
        figures = trees.map_leaves(lambda *each: np.stack(each), *tested)
        significant = figures["p_value"] <= self._criteria.alpha
        figures["is_drift"] = significant & (figures["psi"] >= self._criteria.psi)
        most = np.lexsort((figures["psi"], figures["is_drift"]), axis=0)[-1]
        periods = np.arange(len(most))
        change = {name: values[most, periods] for name, values in figures.items()}
        is_informative = significant[most, periods] | (self._rows >= np.median(self._rows) / 2)
        worst = np.lexsort((change["psi"], is_informative, change["is_drift"]))[-1]
        variable, usual, new = parts[most[worst]]
        before, after = usual["counts"].sum(axis=0), new["counts"][worst]
        shares = {"reference": before / before.sum(), "new": after / after.sum()}
        self.shares.append(pd.DataFrame(shares, self._tracker.bins[variable].labels))
        schema = self._tracker.schema
        row = {
            "source": variable.source,
            "column": variable.name,
            "kind": schema.kinds[variable.name] if schema and variable.source == COLUMN else MODEL,
            "psi": change["psi"][worst],
            "distance": change["distance"][worst],
            "measure": variable.part,
            "period": self._periods[worst],
            "periods_with_drift": int(change["is_drift"].sum()),
            "missing_reference": shares["reference"][-1],
            "missing": new["counts"][:, -1].sum() / new["counts"].sum(),
            "is_dependent": bool(change.pop("is_dependent").any()),
        }
        if variable.source == MODEL and variable.name in SHARES:
            bins: Any = self._tracker.bins[variable]
            self.table[variable.name] = bins.means(new).clip(0, 1)
            self.reference[variable.name] = float(bins.means(_total(usual)).clip(0, 1))
        names = {
            "period": self._periods,
            "source": variable.source,
            "column": [variable.name] * len(most),
        }
        return names | change, row

    def _test(self, variable: Variable, usual: Tally, new: Tally) -> dict[str, np.ndarray]:
        bins, whole = self._tracker.bins[variable], _total(usual)
        variation = Variation(usual["counts"], self._are_blocks and not self._criteria.dependent)
        by_level: Any = 1.0
        if isinstance(bins, NumberBins) and variation.inflation > 1:
            by_level = level_p_values(bins.means(usual)[variation.full], bins.means(new))
        counts = new["counts"]
        return {
            "psi": psi(whole["counts"], counts),
            "distance": bins.distances(whole, new),
            "missing": counts[:, -1] / counts.sum(axis=1),
            "p_value": np.minimum(variation.p_values(counts, by_level) * self._tests, 1),
            "is_dependent": np.full(len(counts), variation.inflation > 1),
        }

    def _by_period(self, changes: list[dict[str, Any]]) -> None:
        drifts, sizes = (
            np.stack([c[name] for c in changes], axis=1) for name in ("is_drift", "psi")
        )
        names = [change["column"][0] for change in changes]
        moved = [
            [names[i] for i in np.argsort(-size) if drift[i]]
            for drift, size in zip(drifts, sizes, strict=True)
        ]
        self.table.insert(1, "is_drift", drifts.any(axis=1))
        self.table.insert(2, "moved", pd.Series(moved, self._periods))
        self.table.insert(3, "psi", sizes.max(axis=1))
        for change, name in zip(changes, names, strict=True):
            if (change["source"], name) == (MODEL, "predictions"):
                self.table["prediction_psi"] = change["psi"]

    def _performance(
        self, answers: Answers, usual: dict[str, Tally], new: dict[str, Tally]
    ) -> None:
        metric, table = answers.metric, self.table
        is_worse = np.zeros(len(table), bool)
        if answers.rule is not None:
            estimates, earlier = answers.estimates(new), answers.estimates(usual)
            for name in estimates[0].metrics:
                table[f"estimated_{name}"] = [each.metrics[name] for each in estimates]
            table["low"], table["high"] = np.transpose([(e.low, e.high) for e in estimates])
            table["is_reliable"] = [each.is_reliable for each in estimates]
            self.warnings = {
                p: e.warnings for p, e in zip(table.index, estimates, strict=True) if e.warnings
            }
            now, then = (
                np.transpose([(e.metrics[metric], e.standard_error) for e in each])
                for each in (estimates, earlier)
            )
            whole = answers.estimates(trees.map_leaves(lambda x: x.sum(0, keepdims=True), usual))[0]
            self.reference[metric] = whole.metrics[metric]
            self.reference |= {f"estimated_{k}": v for k, v in whole.metrics.items() if k != metric}
            is_worse = self._is_worse(metric, self.reference[metric], now, then)
            is_worse &= new["real"]["rows"] < _MOSTLY_LABELLED * self._rows
        real, before = new["real"], _total(usual["real"])
        if not before["rows"] and (rule := answers.rule):  # a guard's calibration stands in
            right = rule.rows * self.reference[metric]
            before = {"rows": np.array(rule.rows), "sums": right, "squares": right}
        if before["rows"]:
            self.reference[metric] = float(before["sums"] / before["rows"])
        if real["rows"].any():
            table[metric], table["labelled"] = real["sums"] / real["rows"], real["rows"].astype(int)
            if before["rows"]:
                now, then = (_means(sums, before) for sums in (real, usual["real"]))
                is_worse |= self._is_worse(metric, self.reference[metric], now, then)
        if metric in self.reference:
            table.insert(2, "is_worse", is_worse)

    def _is_worse(self, metric: str, usual: float, now: Any, then: Any) -> np.ndarray:
        """Whether each new period is worse than the reference, by enough and beyond chance.

        Args:
            usual: The metric on the whole reference.
            now, then: The metric and its standard errors, in the new periods and the reference's.
        """
        sign, tolerance = -1 if metric == "accuracy" else 1, self._criteria.tolerance
        tolerance = _TOLERANCES[metric] if tolerance is None else tolerance
        excess = sign * (now[0] - usual)
        p_values = excess_p_values(excess, now[1], sign * (then[0] - usual), then[1])
        is_large = excess >= tolerance * (1 if metric == "accuracy" else usual)
        return is_large & (p_values * self._tests <= self._criteria.alpha)


def _total(sums: Tally) -> Tally:
    return {name: values.sum(axis=0) for name, values in sums.items()}


def _means(sums: Tally, reference: dict[str, Any]) -> np.ndarray:
    """Each period's mean outcome, and the standard error of its difference from the reference's.

    The larger of the two variances counts, so that a few rare mistakes do not pass for a change.
    """

    def variance(each: dict[str, Any]) -> np.ndarray:
        return each["squares"] / each["rows"] - (each["sums"] / each["rows"]) ** 2

    spread = np.fmax(variance(sums), variance(reference)).clip(0)
    errors = np.sqrt(spread * (1 / sums["rows"] + 1 / reference["rows"]))
    return np.stack([sums["sums"] / sums["rows"], errors])
