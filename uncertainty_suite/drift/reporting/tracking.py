"""The variables that a report tracks: how they are read from a batch, and counted."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from uncertainty_suite.core import trees
from uncertainty_suite.core.trees import Tree
from uncertainty_suite.data import Source
from uncertainty_suite.drift.encoder import UntrainedEncoder
from uncertainty_suite.drift.extractors import ModelFeatures
from uncertainty_suite.drift.performance.estimates import Readings
from uncertainty_suite.drift.reporting.answers import Answers
from uncertainty_suite.drift.reporting.appearance import Components
from uncertainty_suite.drift.reporting.batches import Batch, respellings
from uncertainty_suite.drift.reporting.bins import bins_for
from uncertainty_suite.drift.reporting.roles import Roles
from uncertainty_suite.drift.samples import MISSING
from uncertainty_suite.drift.text import MEASURES, text_measures

COLUMN, MODEL = "column", "model"


class Variable(NamedTuple):
    """One thing that is tested for drift.

    Attributes:
        source: `COLUMN` for a column of the data, or `MODEL` for something that the model gives.
        name: The column's name, or "predictions", "features", "alarms" or "rejected".
        part: Which measure of it, if it has several, such as the length of a text.
    """

    source: str
    name: Any
    part: str = ""


class BatchValues(NamedTuple):
    """For each row: each variable's value, the model's answer, and how unfamiliar the row is."""

    values: dict[Variable, Any]
    readings: Readings | None
    scores: np.ndarray | None


class Tracker:
    """Learns the variables and their bins on the reference, and counts new rows in those bins.

    Attributes:
        reference: The values of the reference's own rows.
        bins: The bins of each variable.
    """

    def __init__(self, reference: Batch, roles: Roles, answers: Answers | None) -> None:
        self.schema, self.answers, self._needed = roles.schema, answers, roles.needed
        self._reference_batch = reference
        self._encoder: Any = None
        self._components: Components | None = None
        self._has_features = reference.table is None or bool(
            self.schema and self.schema.of_kind("text")
        )
        if self._has_features:
            self._encoder = self._find_encoder(reference)
        self.reference = self._values(reference, answers and answers.reference, "the reference")
        self.bins = {
            name: bins_for(np.ma.compressed(values))
            for name, values in self.reference.values.items()
        }

    def like_reference(self, batch: Batch) -> Batch:
        """Check that a batch has the reference's form, and give its columns the same names."""
        wanted, table = self._reference_batch.table, batch.table
        if wanted is None or table is None:
            shapes = [
                [x.shape[1:] for x in trees.leaves(each.x) if not isinstance(x, pd.DataFrame)]
                for each in (self._reference_batch, batch)
            ]
            if wanted is not table or (self.answers is None and shapes[0] != shapes[1]):
                raise ValueError(
                    f"Expected new rows like the reference's ({shapes[0] or 'a table'}), got "
                    f"{shapes[1] or 'a table'}. Pass the same kind of rows."
                )
            return batch
        if not (
            isinstance(batch.x, pd.DataFrame) and isinstance(self._reference_batch.x, pd.DataFrame)
        ):
            if isinstance(batch.x, dict) and isinstance(self._reference_batch.x, dict):
                return batch
            if table.shape[1] != wanted.shape[1]:
                raise ValueError(
                    f"Expected {wanted.shape[1]} columns, as in the reference, got "
                    f"{table.shape[1]}. Pass the same ones."
                )
            if not isinstance(self._reference_batch.x, pd.DataFrame):
                return Batch(trees.to_numpy(batch.x), batch.y)
            return Batch(table.set_axis(wanted.columns, axis=1), batch.y)
        table = table.rename(columns=respellings(table, wanted))
        if missing := [name for name in self._needed if name not in table]:
            raise ValueError(
                f"The new rows lack the reference's columns {missing[:10]}. Add them, or leave "
                "them out with ignore= (--ignore)."
            )
        return Batch(table, batch.y)

    def read(self, batch: Batch, what: str) -> BatchValues:
        """The values of new rows. `what` is how errors call them."""
        return self._values(batch, self.answers and self.answers.read(batch), what)

    def tally(
        self, batch: Batch, batch_values: BatchValues, groups: np.ndarray, count: int
    ) -> Tree:
        """All sums, each with a row for each of `count` groups."""
        variables = []
        for name, bins in self.bins.items():
            values = batch_values.values[name]
            kept: Any = slice(None)
            if np.ma.isMaskedArray(values):
                values, kept = np.ma.compressed(values), ~np.ma.getmaskarray(values)
            variables.append(
                bins.tally(values, groups[kept], count, own=batch_values is self.reference)
            )
        return {
            "rows": np.bincount(groups, minlength=count),
            "variables": variables,
            "answers": self.answers
            and self.answers.tally(batch, batch_values.readings, groups, count),
        }

    def _values(self, batch: Batch, readings: Any, what: str) -> BatchValues:
        values = self._columns(batch, what)
        found = self.answers.variables(batch, readings) if self.answers else {}
        scores = None if readings is None else readings.scores
        if (features := self._features(batch, readings)) is not None:
            self._components = self._components or Components(features)
            found |= self._components.variables(features, batch is self._reference_batch)
            scores = self._components.distances(features) if scores is None else scores
        values |= {Variable(MODEL, *name): each for name, each in found.items()}
        return BatchValues(values, readings, scores)

    def _columns(self, batch: Batch, what: str) -> dict[Variable, Any]:
        if self.schema is None:
            return {}
        sample = self.schema.sample(batch.table, what)
        values = {}
        for name, column in zip(
            sample.names or (), [*sample.numbers.T, *sample.labels.T], strict=True
        ):
            if self.schema.kinds[name] != "text":
                values[Variable(COLUMN, name)] = column
                continue
            measures = trees.blank_rows(text_measures(column), column == MISSING)
            for part, measure in zip(MEASURES, measures.T, strict=True):
                title = part if part == "length" else f"share of {part}"
                values[Variable(COLUMN, name, title)] = measure
        return values

    def _find_encoder(self, reference: Batch) -> Any:
        """The feature extractor to run on each batch, or None if none is needed or possible."""
        reader = self.answers and self.answers.reader
        if self.answers and reader and self.answers.reference.features is None:
            from uncertainty_suite.features import NotApplicable

            model = reader.model
            try:
                encoder = ModelFeatures(
                    model if hasattr(model, "layers") else getattr(model, "model", None)
                )
                encoder(Source(self.answers.inputs(reference)).example)
            except (NotApplicable, TypeError):  # an ensemble has no single set of features
                return None
            return encoder
        return UntrainedEncoder(seed=0) if not reader and reference.table is None else None

    def _features(self, batch: Batch, readings: Readings | None) -> np.ndarray | None:
        if self._encoder is not None:
            return self._encoder(self.answers.inputs(batch) if self.answers else batch.x)
        return readings.features if self._has_features and readings is not None else None
