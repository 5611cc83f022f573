"""One way to get probabilities, scores and spreads, from arrays of outputs or from a model."""

import itertools
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from functools import partial
from typing import Any, NamedTuple, NoReturn

import numpy as np
from numpy.typing import ArrayLike

from uncertainty_suite.calibration.labels import Labels
from uncertainty_suite.calibration.positions import Compute, PositionSample, Then, each_position
from uncertainty_suite.core import streams, trees
from uncertainty_suite.core.checks import check_count
from uncertainty_suite.core.conventions import CURRENT, VERSION_1, Conventions
from uncertainty_suite.core.trees import Tree
from uncertainty_suite.data import Source
from uncertainty_suite.metrics.inputs import (
    as_array,
    as_floats,
    as_labels,
    as_numbers,
    as_probabilities,
    as_spread,
    shaped_like,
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
from uncertainty_suite.quantifiers import Head, Quantifier, Scorer, quantify
from uncertainty_suite.quantifiers.base import DEFAULT_SAMPLES, NoNoiseError
from uncertainty_suite.quantifiers.distributions import Bounds
from uncertainty_suite.quantifiers.output import CHUNK_ELEMENTS, for_arithmetic

FOR_OTHER_VALUES = "For logits, pass from_logits=True; for a model's inputs, pass model=."
_FOR_OWN_NAN = " If the model fills in missing values itself, pass handles_nan=True."


class Classified(NamedTuple):
    """A quantifier's classes and scores (higher is less sure), and the probabilities it read."""

    predictions: np.ndarray
    scores: np.ndarray
    probs: np.ndarray


class Spread(NamedTuple):
    """A regressor's predictions and their standard deviations, or half widths of intervals."""

    centre: np.ndarray
    scale: np.ndarray
    is_interval: bool = False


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


@dataclass(eq=False)
class Reader:
    """Reads `x` once: outputs that you have, or the inputs of a model.

    A row with NaN or infinity in its input or output gives NaN, and the class -1. After
    `with_labels`, such a row is an error.

    Each position of a classifier's map or sequence is a row of its own. After `with_labels`, the
    results are those of a random sample of the positions that count. Otherwise they are those of
    all, in the shape of the maps, and `then(values, the input of each row)` is applied to a few
    rows at a time, so that only its results take memory.

    Attributes:
        model: A stochastic model or an ensemble is sampled. Any other needs only `predict`.
        num_samples, batch_size, seed, from_logits, handles_nan, shared_masks, conventions: As in
            `predict_quantified`.
        were_logits: Whether the outputs were found to be logits when there were labels to tell.
        by_keras: Leave the passes of a plain model to Keras, for its very rounding.
        sampled, multi_label, ignore_class, max_positions: As in `ClassCalibrator`.
        fitted: The layout that was found when there were labels to tell.
        head, layout, units: What the outputs are, once they have been read as classes.
        count: The number of inputs, once they have been read as classes.
        inputs: The input of each row of a sample of positions. None if each input is one row.
        takes_named_inputs: Whether the model's inputs were found by name, once they have been read.
    """

    x: Any
    model: Any = None
    _: KW_ONLY
    num_samples: int = DEFAULT_SAMPLES
    batch_size: int | None = None
    seed: int | None = None
    from_logits: bool | None = None
    handles_nan: bool = False
    shared_masks: bool = False
    conventions: Conventions = CURRENT
    were_logits: bool = False
    by_keras: bool = False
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
    takes_named_inputs: bool = field(default=False, init=False)

    def __post_init__(self) -> None:
        check_position_options(self)
        self._predictor = predictor_of(self.model, self.by_keras)
        self._labels: Labels | None = None
        self._truth: np.ndarray | None = None

    @property
    def samples_model(self) -> bool:
        """Whether there is a model that gives samples."""
        return self._predictor is not None and self._predictor.gives_samples

    def with_labels(self, given: ArrayLike | None) -> Labels:
        """Read for a fit or a judgement, with these labels or else those in a stream."""
        self._labels = labels = Labels(given)
        if self.model is not None and streams.is_stream(self.x):
            if streams.is_endless(self.x):
                raise ValueError(
                    "This data set never ends. Pass a finite part, such as data.take(steps)."
                )
            batches = itertools.starmap(labels.note, self._open(self._request()).labelled(None))
            self.x = itertools.chain(list(itertools.islice(batches, 1)), batches)
        return labels

    def is_regressor(self) -> bool:
        """Whether the outputs are values by their form, or by the model's last layer or loss."""
        if self.model is None:
            return isinstance(self.x, tuple) and len(self.x) == 2
        return self.declared_head().decide(self.from_logits).is_regression

    def declared_head(self) -> Head:
        """What the model says of its one output. It is `UNKNOWN` without one, or with several."""
        heads = [] if self.model is None else trees.leaves(self._ready(self._request()).heads)
        return heads[0] if len(heads) == 1 else Head.UNKNOWN

    def samples_differ(self) -> bool:
        """Whether there is a model with members, or with something random in it."""
        try:
            return self.samples_model and bool(self._ready(self._request(False, True)))
        except NoNoiseError:
            return False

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
            samples, point = _one_output(chunk.samples), _one_output(chunk.point)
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
            arrays = (outputs[rows], None) if self.layout.sampled else (None, outputs[rows])
            return reduce(Batch(*arrays, first_row=rows.start))

        if self._is_flat:
            return of_rows(slice(0, None))
        return trees.join_rows(
            map(of_rows, trees.slices_within(outputs, CHUNK_ELEMENTS)), self.count
        )

    def refuse_unknown(self, row: int) -> NoReturn:
        """Raise the error for an input with NaN or infinity at a position that counts."""
        raise ValueError(
            f"outputs must hold no NaN or infinity, but row {row} does. Remove or repair that row, "
            "or give those positions the label ignore_class."
            + ("" if self.model is None or self.handles_nan else _FOR_OWN_NAN)
        )

    @property
    def unit_head(self) -> Head:
        """`head`, as a sigmoid if the outputs are multi-label."""
        return self.head.decide(None, self.layout.multi_label or None)

    def spreads(self, quantifiers: Sequence[Quantifier], padding: bool = False) -> list[Spread]:
        """From samples or a model; or `Bounds` or a pair `(mean, std)`, which need no quantifier.

        Args:
            padding: Give padded positions NaN, which the caller then tells from an unknown row.
        """
        if self.model is None and isinstance(self.x, Bounds):
            lower = self._checked(as_numbers("lower", self.x.lower), "lower").astype(float)
            upper = self._checked(as_numbers("upper", self.x.upper), "upper")
            upper = shaped_like("upper", upper, lower)
            return [Spread((lower + upper) / 2, (upper - lower) / 2, True) for _ in quantifiers]
        if self.model is None and self.is_regressor():
            mean = self._checked(as_numbers("mean", self.x[0]), "mean")
            std = as_spread(self.x[1], mean, finite=self._labels is not None)
            return [Spread(mean, std) for _ in quantifiers]
        if self.model is None:
            outputs = self._values(quantifiers[0])
            pairs = quantify(outputs, list(quantifiers), sampled=True, as_confidence=False)
        else:
            pairs = self._sample_values(Scorer(list(quantifiers), as_confidence=False), padding)
        spreads = [
            _as_spread(predictions, scores, _is_variance(each, self.conventions))
            for each, (predictions, scores) in zip(quantifiers, pairs, strict=True)
        ]
        for spread in () if padding else spreads:
            self._checked(spread.scale)
        return spreads

    def _request(self, point: bool = True, samples: bool = False) -> Any:
        from uncertainty_suite.models import Request

        shared = ("num_samples", "batch_size", "seed", "handles_nan", "shared_masks", "conventions")
        return Request(point, samples, **{name: getattr(self, name) for name in shared})

    def _open(self, request: Any) -> Source:
        source = self._predictor.open_inputs(self.x, request)
        if source.example is None or source.rows == 0:
            raise ValueError(
                "The inputs must have at least one row. A generator is read only once."
            )
        self.takes_named_inputs = isinstance(source.example, Mapping)
        return source

    def _ready(self, request: Any) -> Any:
        """The model's `Outputs`, of which no chunk has been read."""
        self.x = self._open(request)
        return self._predictor.run(self.x, request)

    def _run(self, request: Any, scorer: Scorer | None, reduce: Callable[..., Tree]) -> Tree:
        """Join `reduce(heads, chunk, its first row)` over the chunks of the model's outputs."""
        from uncertainty_suite.models.predictor import gather

        source = self._open(request)
        outputs = self._predictor.run(source, request)
        if scorer is not None and outputs.fixed:
            scorer.refuse_fixed(outputs.heads, set(outputs.fixed))
        return gather(outputs, lambda *chunk: reduce(outputs.heads, *chunk), source, "auto")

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
            head = decide_heads(_one_output(heads), self.from_logits, self.multi_label)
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

    def _sample_values(self, scorer: Scorer, padding: bool) -> Tree:
        """A plain model's prediction is one sample, which is enough if it has its own spread."""

        def score(heads: Tree, chunk: Any, first_row: int) -> Tree:
            real = chunk.padding if padding and self.conventions.skips_padding else None
            samples = chunk.samples
            if not self.samples_model:
                samples = trees.take_rows(chunk.point, np.s_[:, None])
                if heads is Head.UNKNOWN:  # of however many outputs
                    heads = trees.map_leaves(lambda _: Head.UNKNOWN, samples)
            return scorer.score(heads, samples, chunk.point, chunk.valid, first_row, real)

        if self.samples_model:
            return self._run(self._request(scorer.needs_point, scorer.needs_samples), scorer, score)
        for each in scorer.quantifiers:
            if each.takes_samples and each.for_head(self.declared_head()).needs_noise:
                raise TypeError(
                    f"{each.name!r} needs samples, which a plain {type(self.model).__name__} "
                    "cannot give. If it has dropout, pass model=us.models.stochastic_from_keras("
                    "model). If not, use LastLayerLaplace or a GaussianHead; or for intervals of "
                    "one width, ConformalRegressor(model=model)."
                )
        return self._run(self._request(), None, score)

    def _values(self, quantifier: Quantifier) -> Tree:
        """The samples of a regressor that were given as arrays."""
        if quantifier.reads == "outputs":
            return self.x if isinstance(self.x, dict | list) else self._arrays()
        listed = isinstance(self.x, list) and any(map(streams.is_array, self.x[:1]))
        if listed or (outputs := self._arrays()).size == len(outputs):
            raise ValueError(
                "Expected one array of shape (inputs, samples, ...) or the tuple (mean, std), "
                f"got {'a list of arrays' if listed else 'one number for each input'}. "
                "To give all inputs the same spread, pass (predictions, 1)."
            )
        return outputs

    def _arrays(self, convert: Callable[..., np.ndarray] = as_numbers) -> np.ndarray:
        x = self.x
        if hasattr(x, "predict") or hasattr(x, "predict_quantified"):
            raise TypeError("Expected data, got a model. Pass its inputs here, and it as model=.")
        if isinstance(x, tuple) and len(x) == 2 and streams.is_array(x[0]):
            raise TypeError(
                "Expected a model's outputs, got a pair of arrays. Pass probabilities or samples "
                "in place of (predictions, scores). An Abstainer takes scores in fit_scores."
            )
        return _one_array(x, convert)

    def _checked(self, values: Any, name: str = "outputs") -> np.ndarray:
        """Floats, with NaN all over a row that is not finite; in a fit, such a row is an error."""
        array = _one_array(values)
        if self._labels is not None:
            hint = "" if self.model is None or self.handles_nan else _FOR_OWN_NAN
            return as_floats(name, array, hint=hint)
        is_finite = np.isfinite(array.min()) and np.isfinite(array.max())
        return (
            array
            if is_finite
            else trees.blank_rows(array, ~np.isfinite(array).reshape(len(array), -1).all(axis=1))
        )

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
    check_choice("multi_label", owner.multi_label)
    check_choice("sampled", owner.sampled)


def check_choice(name: str, value: object) -> None:
    """Require True, False or None."""
    if not (value is None or isinstance(value, bool | np.bool_)):
        raise TypeError(f"{name} must be True, False or None, got {value!r}.")


def predictor_of(model: Any, by_keras: bool = False) -> Any:
    """The model's `Predictor`; None, and no import of Keras, if there is no model."""
    if model is None:
        return None
    from uncertainty_suite.models import as_predictor
    from uncertainty_suite.models.keras_models import Plain

    predictor = as_predictor(model)
    return Plain(model, by_keras) if by_keras and isinstance(predictor, Plain) else predictor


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


def _one_output(outputs: Tree) -> Any:
    found = trees.leaves(outputs)
    if len(found) > 1:
        raise ValueError(
            f"Expected a model with one output, got {len(found)}. Pass one output as an "
            "array. For what to_keras made, pass the model that it was made from."
        )
    return found[0] if found else None


def _one_array(outputs: Any, convert: Callable[..., np.ndarray] = as_numbers) -> np.ndarray:
    if isinstance(outputs, dict) or (
        isinstance(outputs, list | tuple) and outputs and getattr(outputs[0], "ndim", 0) > 1
    ):
        raise ValueError(
            f"Expected one array of outputs, got a {type(outputs).__name__} of {len(outputs)}. "
            "Pick one output, and stack samples or members on axis 1."
        )
    return convert("outputs", outputs)


def _is_variance(quantifier: Quantifier, conventions: Conventions) -> bool:
    if quantifier.is_variance is None and quantifier.name.endswith("variance"):
        if conventions == VERSION_1:  # whose thresholds were set on the root of such a score
            return True
        warnings.warn(
            f"The score of {quantifier.name!r} is read as a standard deviation. If it is a "
            "variance, set is_variance = True in its class; if not, set it to False.",
            stacklevel=2,
        )
    return bool(quantifier.is_variance)


def _as_spread(predictions: Any, scores: Any, is_variance: bool) -> Spread:
    scores = _one_array(scores)
    if predictions.shape == (*scores.shape, 2):
        lower, upper = predictions[..., 0], predictions[..., 1]
        if not (abs(lower + scores - upper) > 1e-3 * scores + 1e-5 * abs(upper)).any():
            return Spread(predictions.mean(axis=-1), scores / 2, is_interval=True)
    scale = as_spread(scores, predictions, finite=False)
    return Spread(predictions, np.sqrt(scale) if is_variance else scale)
