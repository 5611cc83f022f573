"""One way to get a classifier's probabilities and scores, from arrays or from a model."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from uncertainty_suite.calibration.labels import Labels
from uncertainty_suite.calibration.positions import Compute, PositionSample, Then, each_position
from uncertainty_suite.calibration.running import one_output
from uncertainty_suite.calibration.spreads import SpreadReader
from uncertainty_suite.core import trees
from uncertainty_suite.core.checks import check_count, check_optional_flag
from uncertainty_suite.core.conventions import VERSION_1
from uncertainty_suite.core.trees import Tree
from uncertainty_suite.metrics.inputs import (
    as_array,
    as_labels,
    as_probabilities,
)
from uncertainty_suite.metrics.layout import (
    Layout,
    check_ignored,
    first_rows,
    layout_of,
    position_labels,
    sum_to_one,
    unknown_axis,
)
from uncertainty_suite.quantifiers import Head, Quantifier, Scorer
from uncertainty_suite.quantifiers.output import CHUNK_ELEMENTS, for_arithmetic

FOR_OTHER_VALUES = "For logits, pass from_logits=True; for a model's inputs, pass model=."


class Classified(NamedTuple):
    """A quantifier's classes and scores (higher is less sure), and the probabilities it read."""

    predictions: np.ndarray
    scores: np.ndarray
    probs: np.ndarray


class Batch(NamedTuple):
    """A classifier's raw outputs for some inputs, from `first_row` on, as in a model's `Chunk`.

    Attributes:
        real: False for the positions that are padding, if there can be any.
    """

    samples: Any
    point: Any
    valid: np.ndarray | None = None
    real: np.ndarray | None = None
    first_row: int = 0

    @property
    def example(self) -> np.ndarray:
        """One output for each input."""
        return self.samples[:, 0] if self.point is None else self.point


def _unchanged(values: Tree, inputs: Any) -> Tree:
    return values


@dataclass(kw_only=True, eq=False)
class Reader(SpreadReader):
    """Reads the outputs as a classifier's too, since which they are may show only once `x` is open.

    Each position of a classifier's map or sequence is a row of its own. After `with_labels`, the
    results are those of a random sample of the positions that count. Otherwise they are those of
    all, in the shape of the maps, and `then(values, the input of each row)` is applied to a few
    rows at a time, so that only its results take memory.

    Attributes:
        were_logits: Whether the outputs were found to be logits when there were labels to tell.
        sampled, multi_label, ignore_class, max_positions: As in `ClassCalibrator`.
        fitted: The layout that was found when there were labels to tell.
        head, layout, units: What the outputs are, once they have been read as classes.
        count: The number of inputs, once they have been read as classes.
        inputs: The input of each row of a sample of positions. None if each input is one row.
    """

    were_logits: bool = False
    sampled: bool | None = None
    multi_label: bool | None = None
    ignore_class: int | None = None
    max_positions: int | None = None
    fitted: Layout | None = None
    head: Head = field(default=Head.UNKNOWN, init=False)
    layout: Layout = field(default=Layout(), init=False)
    units: int = field(default=0, init=False)
    count: int = field(default=0, init=False)
    inputs: np.ndarray | None = field(default=None, init=False)

    def __post_init__(self) -> None:
        check_position_options(self)
        super().__post_init__()
        self._truth: np.ndarray | None = None

    def has_samples(self) -> bool:
        """Whether a classifier's outputs, which are yet to be read, are samples."""
        return (
            self._array_layout(self._class_arrays()).sampled
            if self.model is None
            else self.samples_model
        )

    def is_one_number_each(self) -> bool:
        """Whether `x` is an array with one number for each input."""
        return self.model is None and (outputs := self._class_arrays()).size == len(outputs)

    def outputs(self, then: Then = _unchanged) -> Tree:
        """A classifier's outputs as they are: `x` itself, or what `predict` makes of it."""

        def raw(samples: Any, point: Any, valid: np.ndarray | None, first_row: int) -> np.ndarray:
            outputs = samples if point is None else point
            return outputs if valid is None else trees.blank_rows(outputs, ~valid)

        return self._read(raw, lambda outputs, inputs: then(self._checked(outputs), inputs))

    def probabilities(self, then: Then = _unchanged) -> Tree:
        """`(rows, classes)`, averaged over any samples; `(rows, units, 2)` if multi-label."""

        def of_outputs(outputs: np.ndarray, inputs: Any) -> Tree:
            return then(
                to_probabilities(outputs, self.head.are_logits, self.layout.multi_label), inputs
            )

        def of_means(found: Tree, inputs: Any) -> Tree:
            return then(self._checked(found[0][0]), inputs)

        if not self.samples_model:
            return self.outputs(of_outputs)
        return self._read(partial(self._classify, None, [True]), of_means, [True])

    def classes(self, quantifiers: Sequence[Quantifier], then: Then = _unchanged) -> Tree:
        """A `Classified` for each quantifier of classes, all from the same samples."""
        scorer = Scorer(list(quantifiers), as_confidence=False)
        kinds = sorted({each.takes_samples for each in quantifiers})
        if not self.samples_model:
            self._refuse_samples(quantifiers)
        if scorer.needs_samples and self.model is None:
            if self.sampled is None and not (self._labels or self.fitted):
                self.sampled = True
            if not self.has_samples():
                raise ValueError(
                    "Expected samples of shape (inputs, samples, classes), got "
                    f"{self._class_arrays().shape}. For one output an input, use a point "
                    "quantifier such as 'pcs'."
                )

        def finish(found: Tree, inputs: Any) -> Tree:
            means, pairs = found
            probs = dict(zip(kinds, map(self._checked, means), strict=True))
            if len(probs) == 2 and np.allclose(probs[False], probs[True], rtol=1e-5, atol=0):
                probs[False] = probs[True]  # an ensemble's prediction is the mean of its samples
            classified = [
                Classified(predictions, self._checked(scores), probs[each.takes_samples])
                for each, (predictions, scores) in zip(quantifiers, pairs, strict=True)
            ]
            return then(classified, inputs)

        return self._read(partial(self._classify, scorer, kinds), finish, kinds, scorer)

    def truth(self) -> np.ndarray:
        """The class of each row that was read; if multi-label, of each unit, or `IGNORED`."""
        if self._truth is not None:
            return self._truth
        like = np.broadcast_to(0, (self.count, max(self.units, 2)))
        return as_labels((self._labels or Labels(None)).all(), like)

    def batches(
        self,
        reduce: Callable[[Batch], Tree],
        kinds: Sequence[bool] = (False,),
        scorer: Scorer | None = None,
    ) -> Tree:
        """Join `reduce(batch)` over a classifier's outputs, once `head` and `layout` are known.

        Args:
            kinds: False asks a model for its prediction, and True for its samples.
            scorer: The quantifiers that will read them.
        """
        self.count = 0

        def of_chunk(heads: Tree, chunk: Any, first_row: int) -> Tree:
            samples, point = one_output(chunk.samples), one_output(chunk.point)
            real = chunk.padding[0] if chunk.padding and self.conventions.skips_padding else None
            samples, point = _with_unit_axis(samples, 3), _with_unit_axis(point, 2)
            batch = Batch(samples, point, chunk.valid, real, first_row)
            if first_row == 0:
                self._interpret(heads, batch.example)
            self.count += len(chunk.valid)
            return reduce(batch)

        if self.model is not None:
            return self._run(self._request(False in kinds, True in kinds), scorer, of_chunk)
        outputs = self._class_arrays()
        self.layout, self.units = self._array_layout(outputs), outputs.shape[-1]
        self.head, self.count = self._told_head(outputs), len(outputs)

        def of_rows(rows: slice) -> Tree:
            samples, point = (outputs[rows], None) if self.layout.sampled else (None, outputs[rows])
            return reduce(Batch(samples, point, first_row=rows.start))

        if self._is_flat:
            return of_rows(slice(0, None))
        return trees.join_rows(
            map(of_rows, trees.slices_within(outputs, CHUNK_ELEMENTS)), self.count
        )

    @property
    def unit_head(self) -> Head:
        """`head`, as a sigmoid if the outputs are multi-label."""
        return self.head.decide(None, self.layout.multi_label or None)

    @property
    def _is_flat(self) -> bool:
        """Whether each input is one row, which counts."""
        return self.layout.is_flat and (self.ignore_class is None or not self._labels)

    def _read(
        self,
        compute: Compute,
        finish: Then,
        kinds: Sequence[bool] = (False,),
        scorer: Scorer | None = None,
    ) -> Tree:
        """`finish(compute(rows), their inputs)`, where each position is a row."""
        sample = PositionSample(self.max_positions)

        def reduce(batch: Batch) -> Tree:
            if self._is_flat:
                return compute(batch.samples, batch.point, batch.valid, batch.first_row)
            if self._labels is None:
                return each_position(compute, finish, *batch)
            example, truth = batch.example, None
            if self._labels:
                labels, options = self._labels.take(len(example)), (batch.first_row, batch.real)
                is_multi = self.layout.multi_label
                truth = position_labels(
                    labels, example.shape, is_multi, self.ignore_class, *options
                )
            if (unknown := sample.add(compute, truth, *batch)) is not None:
                self.refuse_unknown(unknown)
            return np.empty((len(example), 0))

        found = self.batches(reduce, kinds, scorer)
        if self._is_flat:
            return finish(found, slice(None))
        if self._labels is None:
            return found
        self._labels.check_taken()
        found, self._truth, inputs = sample.rows()
        self.inputs = None if self.layout.is_flat and len(inputs) == self.count else inputs
        return finish(found, inputs)

    def _some_labels(self) -> np.ndarray | None:
        return self._labels.some() if self._labels else None

    def _class_arrays(self) -> np.ndarray:
        self.x = self._arrays(as_array)
        return _with_unit_axis(self.x, 2)

    def _array_layout(self, outputs: np.ndarray) -> Layout:
        sampled, fitted = self.sampled, self.fitted
        if sampled is None and self._labels is None:
            extra = outputs.ndim - 2 - len(fitted.positions if fitted else ())
            if fitted is None or fitted.sampled:  # a version-1 file knows only samples
                sampled = extra == 1
                is_clear = extra <= 1
            else:
                sampled, is_clear = False, extra <= 0 or (extra > 1 and not fitted.positions)
            if not is_clear:
                raise unknown_axis(outputs.shape)
        return self._layout(outputs, sampled, self.multi_label)

    def _layout(
        self, outputs: np.ndarray, sampled: bool | None, multi_label: bool | None
    ) -> Layout:
        if self.fitted is not None:
            multi_label = self.fitted.multi_label
        return layout_of(outputs, self._some_labels(), sampled, multi_label)

    def _told_head(self, outputs: np.ndarray) -> Head:
        is_told = self.were_logits and not sum_to_one(outputs)
        return Head.UNKNOWN.decide(self.from_logits or is_told)

    def _interpret(self, heads: Tree, example: np.ndarray) -> None:
        """Find what a model's outputs mean, from one for each of the first inputs."""
        from uncertainty_suite.models.predictor import decide_heads

        if self.conventions == VERSION_1 and not self.samples_model:  # which never asked the model
            self.head = self._told_head(example)
        else:
            head = decide_heads(one_output(heads), self.from_logits, self.multi_label)
            targets = self._some_labels() if self.from_logits is None else None
            if targets is not None and example.ndim > 2:
                targets = first_rows(targets)
                targets = targets.ravel() if targets.ndim < example.ndim else targets
            if targets is not None and self.ignore_class not in (None, 0, 1):
                targets = np.where(targets == np.int64(self.ignore_class), 0, targets)
            self.head = head.decide(self.were_logits or None, self.multi_label, targets, example)
            self.head.probabilities(np.zeros((1, example.shape[-1])))  # refuses a regressor
        is_multi = {Head.SOFTMAX: False, Head.SIGMOID: True, Head.SIGMOID_LOGITS: True}
        layout = self._layout(example, False, is_multi.get(self.head, self.multi_label))
        self.layout, self.units = layout._replace(sampled=self.samples_model), example.shape[-1]

    def _classify(
        self,
        scorer: Scorer | None,
        kinds: Sequence[bool],
        samples: Any,
        point: Any,
        valid: np.ndarray | None,
        first_row: int,
    ) -> Tree:
        """For each kind, the samples' mean probabilities (True) or the point's; and the scores."""
        head = self.unit_head

        def piece(rows: slice) -> Tree:
            arrays = trees.take_rows((samples, point), rows)
            unknown = ~trees.finite_rows(arrays)
            unknown |= False if valid is None else ~valid[rows]
            arrays = for_arithmetic(arrays, unknown)
            with np.errstate(over="ignore"):  # logits that are far apart
                drawn, plain = trees.map_leaves(head.probabilities, arrays)
            means = [drawn.mean(axis=1) if sampled or plain is None else plain for sampled in kinds]
            if scorer is not None:  # which checks the probabilities too
                return means, scorer.score(Head.UNKNOWN, drawn, plain, None, first_row + rows.start)
            head.check(trees.leaves(arrays)[0], first_row + rows.start)
            return means, None

        pieces = trees.slices_within((samples, point), CHUNK_ELEMENTS)
        return trees.join_rows(map(piece, pieces), trees.count_rows((samples, point)))

    def _refuse_samples(self, quantifiers: Sequence[Quantifier]) -> None:
        for each in quantifiers if self.model is not None else ():
            if each.takes_samples:
                raise TypeError(
                    f"{each.name!r} needs samples, which a plain {type(self.model).__name__} "
                    "cannot give. Pass model=us.models.stochastic_from_keras(model)."
                )


def check_position_options(owner: Any) -> None:
    """Check the attributes that say how maps, sequences and sigmoid units are read."""
    check_ignored(owner.ignore_class)
    if owner.max_positions is not None:
        check_count("max_positions", owner.max_positions)
    check_optional_flag("multi_label", owner.multi_label)
    check_optional_flag("sampled", owner.sampled)


def unknown_rows(values: np.ndarray) -> np.ndarray:
    """Which rows of a `Reader`'s outputs or probabilities it has filled with NaN."""
    return unknown_rows(values[:, 0]) if values.ndim > 1 else np.isnan(values)


def to_probabilities(outputs: np.ndarray, are_logits: bool, multi_label: bool) -> np.ndarray:
    """`Reader.probabilities`, from its `outputs`."""
    if multi_label:
        units = np.moveaxis(outputs, -1, 1).reshape(-1, *outputs.shape[1:-1], 1)
        return to_probabilities(units, are_logits, False).reshape(len(outputs), -1, 2)
    if (unknown := unknown_rows(outputs)).any():
        outputs = np.nan_to_num(outputs, nan=1 / outputs.shape[-1])
    with np.errstate(over="ignore"):  # logits that are far apart
        probs = as_probabilities(
            Head.LOGITS.probabilities(outputs) if are_logits else outputs,
            FOR_OTHER_VALUES,
        )
    return trees.blank_rows(probs, unknown)


def _with_unit_axis(outputs: Any, axes: int) -> Any:
    """Outputs in which one unit that has lost its axis has it again."""
    return outputs[..., None] if outputs is not None and outputs.ndim < axes else outputs
