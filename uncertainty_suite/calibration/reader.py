"""One way to get a classifier's probabilities and scores, from arrays or from a model."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from uncertainty_suite.calibration.labels import Labels
from uncertainty_suite.calibration.positions import (
    Batch,
    Compute,
    PositionSample,
    Then,
    each_position,
)
from uncertainty_suite.calibration.probabilities import probabilities_and_scores, to_probabilities
from uncertainty_suite.calibration.running import one_output
from uncertainty_suite.calibration.spreads import SpreadReader
from uncertainty_suite.core import trees
from uncertainty_suite.core.checks import check_count, check_optional_flag
from uncertainty_suite.core.conventions import VERSION_1
from uncertainty_suite.core.trees import Tree
from uncertainty_suite.metrics.inputs import (
    as_array,
    as_labels,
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
from uncertainty_suite.quantifiers.output import CHUNK_ELEMENTS


class Classified(NamedTuple):
    """A quantifier's classes and scores (higher is less sure), and the probabilities it read."""

    predictions: np.ndarray
    scores: np.ndarray
    probs: np.ndarray


def _unchanged(values: Tree, inputs: Any) -> Tree:
    return values


@dataclass(kw_only=True, eq=False)
class Reader(SpreadReader):
    """Reads outputs as a classifier's or, through its base, as a regressor's.

    One object does both, because only the opened model or data may show which of them it is.

    Each pixel or token of a classifier's output is a row of its own. After `with_labels`, results
    are those of a random sample of the labelled positions. Otherwise they cover all positions, in
    the shape of the maps. The methods' `then` is applied to a few rows at a time, so that only
    its results take memory.

    Attributes:
        were_logits, fitted_layout: What the fit found with the help of its labels.
        sampled, multi_label, ignore_class, max_positions: See `Calibrator`.
        head, layout, units: What the outputs mean, their axes, and the size of the last one.
        count: The number of inputs. It and the three above are set by reading classes.
        inputs: For each sampled position, the number of its input. None if each input is one row.
    """

    were_logits: bool = False
    sampled: bool | None = None
    multi_label: bool | None = None
    ignore_class: int | None = None
    max_positions: int | None = None
    fitted_layout: Layout | None = None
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
        if self.model is not None:
            return self.samples_model
        return self._array_layout(self._class_arrays()).sampled

    def is_one_number_each(self) -> bool:
        """Whether `x` is an array with one number for each input."""
        return self.model is None and (outputs := self._class_arrays()).size == len(outputs)

    def outputs(self, then: Then = _unchanged) -> Tree:
        """A classifier's outputs as they are: `x` itself, or what `predict` makes of it."""

        def raw(batch: Batch) -> np.ndarray:
            outputs = batch.samples if batch.point is None else batch.point
            return outputs if batch.valid is None else trees.blank_rows(outputs, ~batch.valid)

        return self._read(raw, lambda outputs, inputs: then(self._checked(outputs), inputs))

    def probabilities(self, then: Then = _unchanged) -> Tree:
        """`(rows, classes)`, averaged over any samples; `(rows, units, 2)` if multi-label."""

        def of_outputs(outputs: np.ndarray, inputs: Any) -> Tree:
            probs = to_probabilities(outputs, self.head.are_logits, self.layout.multi_label)
            return then(probs, inputs)

        def of_means(found: Tree, inputs: Any) -> Tree:
            (means,), _ = found
            return then(self._checked(means), inputs)

        if not self.samples_model:
            return self.outputs(of_outputs)
        return self._classify(of_means, [True], None)

    def classes(self, quantifiers: Sequence[Quantifier], then: Then = _unchanged) -> Tree:
        """A `Classified` for each quantifier of classes, all from the same samples."""
        scorer = Scorer(list(quantifiers), as_confidence=False)
        of_samples = sorted({each.takes_samples for each in quantifiers})
        if not self.samples_model:
            self._refuse_samples(quantifiers)
        if scorer.needs_samples and self.model is None:
            if self.sampled is None and not (self._labels or self.fitted_layout):
                self.sampled = True
            if not self.has_samples():
                raise ValueError(
                    "Expected samples of shape (inputs, samples, classes), got "
                    f"{self._class_arrays().shape}. Without samples, use a point "
                    "quantifier such as 'pcs'."
                )

        def finish(found: Tree, inputs: Any) -> Tree:
            means, pairs = found
            probs = dict(zip(of_samples, map(self._checked, means), strict=True))
            if len(probs) == 2 and np.allclose(probs[False], probs[True], rtol=1e-5, atol=0):
                probs[False] = probs[True]  # an ensemble's prediction is the mean of its samples
            classified = [
                Classified(predictions, self._checked(scores), probs[each.takes_samples])
                for each, (predictions, scores) in zip(quantifiers, pairs, strict=True)
            ]
            return then(classified, inputs)

        return self._classify(finish, of_samples, scorer)

    def truth(self) -> np.ndarray:
        """The true class of each row that was read; if multi-label, of each unit, or `IGNORED`."""
        if self._truth is not None:
            return self._truth
        like_outputs = np.broadcast_to(0, (self.count, max(self.units, 2)))
        return as_labels((self._labels or Labels(None)).all(), like_outputs)

    def batches(
        self,
        reduce: Callable[[Batch], Tree],
        of_samples: Sequence[bool] = (False,),
        scorer: Scorer | None = None,
    ) -> Tree:
        """Call `reduce` on each batch of a classifier's outputs, and join the results.

        `head` and `layout` are set before the first call.

        Args:
            reduce: Gives results with a row for each input of the batch.
            of_samples: With False in it, a model is asked for its plain prediction; with True,
                for its samples.
            scorer: The quantifiers that will read the outputs.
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
            return self._run(
                self._request(False in of_samples, True in of_samples), scorer, of_chunk
            )
        outputs = self._class_arrays()
        self.layout, self.units = self._array_layout(outputs), outputs.shape[-1]
        self.head, self.count = self._head_of_array(outputs), len(outputs)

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
        """Whether each input is exactly one row, with no positions and nothing to leave out."""
        return self.layout.is_flat and (self.ignore_class is None or not self._labels)

    def _classify(self, finish: Then, of_samples: Sequence[bool], scorer: Scorer | None) -> Tree:
        """`finish` what `probabilities_and_scores` gives."""

        def compute(batch: Batch) -> Tree:
            return probabilities_and_scores(batch, self.unit_head, of_samples, scorer)

        return self._read(compute, finish, of_samples, scorer)

    def _read(
        self,
        compute: Compute,
        finish: Then,
        of_samples: Sequence[bool] = (False,),
        scorer: Scorer | None = None,
    ) -> Tree:
        """`finish(compute(rows), their inputs)`, where each position is a row."""
        sample = PositionSample(self.max_positions)

        def reduce(batch: Batch) -> Tree:
            if self._is_flat:
                return compute(batch)
            if self._labels is None:
                return each_position(compute, finish, batch)
            example, truth = batch.example, None
            if self._labels:
                truth = position_labels(
                    self._labels.take(len(example)),
                    example.shape,
                    self.layout.multi_label,
                    self.ignore_class,
                    batch.first_row,
                    batch.real,
                )
            if (unknown := sample.add(compute, truth, batch)) is not None:
                self.refuse_unknown(unknown)
            return np.empty((len(example), 0))  # the sample holds the results

        found = self.batches(reduce, of_samples, scorer)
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
        """The axes of an array. Without labels, it is compared with the fit's axes."""
        sampled, fitted = self.sampled, self.fitted_layout
        if sampled is None and self._labels is None:
            extra_axes = outputs.ndim - 2 - len(fitted.positions if fitted else ())
            if fitted is None or fitted.sampled:  # files of version 1 have no layout, and no maps
                sampled = extra_axes == 1
                is_clear = extra_axes <= 1
            else:
                sampled = False
                is_clear = extra_axes <= 0 or (extra_axes > 1 and not fitted.positions)
            if not is_clear:
                raise unknown_axis(outputs.shape)
        return self._layout(outputs, sampled, self.multi_label)

    def _layout(
        self, outputs: np.ndarray, sampled: bool | None, multi_label: bool | None
    ) -> Layout:
        if self.fitted_layout is not None:
            multi_label = self.fitted_layout.multi_label
        return layout_of(outputs, self._some_labels(), sampled, multi_label)

    def _head_of_array(self, outputs: np.ndarray) -> Head:
        are_logits = self.were_logits and not sum_to_one(outputs)
        return Head.UNKNOWN.decide(self.from_logits or are_logits)

    def _interpret(self, heads: Tree, example: np.ndarray) -> None:
        """Set `head`, `layout` and `units` from the model's outputs for its first inputs."""
        from uncertainty_suite.models.predictor import decide_heads

        if self.conventions == VERSION_1 and not self.samples_model:
            # Version 1 read a plain model's outputs as it read an array.
            self.head = self._head_of_array(example)
        else:
            head = decide_heads(one_output(heads), self.from_logits, self.multi_label)
            targets = self._some_labels() if self.from_logits is None else None
            if targets is not None and example.ndim > 2:
                targets = first_rows(targets)
                targets = targets.ravel() if targets.ndim < example.ndim else targets
            if targets is not None and self.ignore_class not in (None, 0, 1):
                targets = np.where(targets == np.int64(self.ignore_class), 0, targets)
            self.head = head.decide(self.were_logits or None, self.multi_label, targets, example)
            self.head.probabilities(np.zeros((1, example.shape[-1])))  # raises for a regressor
        is_multi = {Head.SOFTMAX: False, Head.SIGMOID: True, Head.SIGMOID_LOGITS: True}
        layout = self._layout(example, False, is_multi.get(self.head, self.multi_label))
        self.layout, self.units = layout._replace(sampled=self.samples_model), example.shape[-1]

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


def _with_unit_axis(outputs: Any, axes: int) -> Any:
    """Outputs with so many `axes`. A model with one unit may have dropped the last."""
    return outputs[..., None] if outputs is not None and outputs.ndim < axes else outputs
