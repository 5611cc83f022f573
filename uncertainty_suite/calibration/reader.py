"""One way to get probabilities, scores and spreads, from arrays of outputs or from a model."""

import itertools
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from uncertainty_suite.core import streams, trees
from uncertainty_suite.core.conventions import CURRENT, VERSION_1, Conventions
from uncertainty_suite.core.trees import Tree
from uncertainty_suite.data import Source
from uncertainty_suite.metrics.inputs import (
    as_floats,
    as_numbers,
    as_probabilities,
    as_spread,
    class_numbers,
    shaped_like,
)
from uncertainty_suite.quantifiers import Head, Quantifier, Scorer, quantify
from uncertainty_suite.quantifiers.base import DEFAULT_SAMPLES, NoNoiseError
from uncertainty_suite.quantifiers.distributions import Bounds
from uncertainty_suite.quantifiers.output import CHUNK_ELEMENTS, for_arithmetic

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


class Labels:
    """The labels that are given beside the inputs, or that a stream yields as it is read.

    A second pass over a stream may come in another order, so there is none.
    """

    def __init__(self, given: ArrayLike | None) -> None:
        self._given = None if given is None else as_floats("labels", given)
        self._seen: list[np.ndarray] = []

    def __bool__(self) -> bool:
        return self._given is not None or bool(self._seen)

    def some(self) -> np.ndarray:
        """Those that are known before the inputs are read."""
        if not self:
            raise ValueError(
                "Expected the true classes or targets, got none. Pass them after the inputs, or "
                "pass model= and a data set of (x, y) batches with one array as y."
            )
        return as_floats("labels", self._seen[0]) if self._given is None else self._given

    def all(self) -> np.ndarray:
        """All of them, once the inputs have been read."""
        if not self._seen:
            return self.some()
        inside = np.concatenate(self._seen)
        if self._given is None:
            return as_floats("labels", inside)
        first, second = (np.squeeze(class_numbers(each)) for each in (self._given, inside))
        comparable = first.shape == second.shape and inside.dtype.kind in "biuf"
        if comparable and not np.allclose(first, second):
            raise ValueError(
                "The labels differ from those inside the data set, which may shuffle on each "
                "pass. Leave the labels out, and its own are used."
            )
        return self._given

    def note(self, x: Tree, y: Tree) -> tuple[Tree]:
        """Keep the labels of a batch, and return it without them."""
        if y is not None and not isinstance(y, Mapping | tuple):
            self._seen.append(np.atleast_1d(trees.to_numpy(y)))
        return (x,)


@dataclass(eq=False)
class Reader:
    """Reads `x` once: outputs that you have, or the inputs of a model.

    A row with NaN or infinity in its input or output gives NaN, and the class -1. After
    `with_labels`, such a row is an error.

    Attributes:
        model: A stochastic model or an ensemble is sampled. Any other needs only `predict`.
        num_samples, batch_size, seed, from_logits, handles_nan, shared_masks, conventions: As in
            `predict_quantified`.
        were_logits: Whether the outputs were found to be logits when there were labels to tell.
        by_keras: Leave the passes of a plain model to Keras, for its very rounding.
        head: What the outputs mean, once they have been read as classes.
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
    head: Head = field(default=Head.UNKNOWN, init=False)
    takes_named_inputs: bool = field(default=False, init=False)

    def __post_init__(self) -> None:
        self._predictor = predictor_of(self.model, self.by_keras)
        self._labels: Labels | None = None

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

    def outputs(self) -> np.ndarray:
        """A classifier's outputs as they are: `x` itself, or what `predict` makes of it."""
        if self.model is None:
            outputs, head = self._checked(self._arrays()), Head.UNKNOWN
        else:
            outputs, head = self._predictions()
        if self.model is None or self.conventions == VERSION_1:  # which never asked a plain model
            is_told = self.were_logits and not sum_to_one(outputs)
            self.head = Head.UNKNOWN.decide(self.from_logits or is_told)
        else:
            self.head = self._decide(head, outputs)
            _one_distribution(self.head.probabilities(_with_unit_axis(outputs[:1], 2)))
        return outputs

    def probabilities(self) -> np.ndarray:
        """`(inputs, classes)`, averaged over the samples if there are any."""
        if not self.samples_model:
            return to_probabilities(self.outputs(), self.head.are_logits)
        return self._checked(self._sample_classes(None, [True])[0][0])

    def classes(self, quantifiers: Sequence[Quantifier]) -> list[Classified]:
        """The result of each quantifier of classes, all from the same samples."""
        scorer = Scorer(list(quantifiers), as_confidence=False)
        kinds = sorted({each.takes_samples for each in quantifiers})
        if self.samples_model:
            means, pairs = self._sample_classes(scorer, kinds)
        else:
            self._refuse_samples(quantifiers)
            outputs = self.outputs()
            are_samples = outputs.ndim > 2
            if scorer.needs_samples and not are_samples:
                raise ValueError(
                    f"Expected samples of shape (inputs, samples, classes), got {outputs.shape}. "
                    "For one output an input, use a point quantifier such as 'pcs'."
                )
            samples, point = (outputs, None) if are_samples else (None, outputs)
            means, pairs = _classify(self.head, scorer, kinds, samples, point)
        probs = dict(zip(kinds, map(self._checked, means), strict=True))
        if len(probs) == 2 and np.allclose(probs[False], probs[True], rtol=1e-5, atol=0):
            probs[False] = probs[True]  # an ensemble's prediction is the mean of its samples
        return [
            Classified(predictions, self._checked(scores), probs[each.takes_samples])
            for each, (predictions, scores) in zip(quantifiers, pairs, strict=True)
        ]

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

    def _decide(self, heads: Tree, outputs: np.ndarray) -> Head:
        from uncertainty_suite.models.predictor import decide_heads

        head = decide_heads(_one_output(heads), self.from_logits, None)
        targets = self._labels.some() if self._labels and self.from_logits is None else None
        return head.decide(self.were_logits or None, None, targets, outputs)

    def _predictions(self) -> tuple[np.ndarray, Head]:
        """What a model that is not sampled predicts, and what it says of that."""
        heads = []

        def keep(head: Head, chunk: Any, first_row: int) -> np.ndarray:
            heads.append(head)
            return trees.blank_rows(_one_output(chunk.point), ~chunk.valid)

        outputs = self._checked(self._run(self._request(), None, keep))
        return _one_distribution(outputs) if outputs.ndim > 2 else outputs, heads[0]

    def _sample_classes(self, scorer: Scorer | None, kinds: list[bool]) -> Tree:
        def classify(heads: Tree, chunk: Any, first_row: int) -> Tree:
            samples, point = _one_output(chunk.samples), _one_output(chunk.point)
            if first_row == 0:
                self.head = self._decide(heads, samples[:, 0] if point is None else point)
            return _classify(self.head, scorer, kinds, samples, point, chunk.valid, first_row)

        return self._run(self._request(False in kinds, True in kinds), scorer, classify)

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

    def _arrays(self) -> np.ndarray:
        x = self.x
        if hasattr(x, "predict") or hasattr(x, "predict_quantified"):
            raise TypeError("Expected data, got a model. Pass its inputs here, and it as model=.")
        if isinstance(x, tuple) and len(x) == 2 and streams.is_array(x[0]):
            raise TypeError(
                "Expected a model's outputs, got a pair of arrays. Pass probabilities or samples "
                "in place of (predictions, scores). An Abstainer takes scores in fit_scores."
            )
        return _one_array(x)

    def _checked(self, values: Any, name: str = "outputs") -> np.ndarray:
        """Floats, with NaN all over a row that is not finite; in a fit, such a row is an error."""
        array = _one_array(values)
        if self._labels is not None:
            hint = "" if self.model is None or self.handles_nan else _FOR_OWN_NAN
            return as_floats(name, array, hint=hint)
        is_finite = np.isfinite(array.min()) and np.isfinite(array.max())
        return array if is_finite else trees.blank_rows(array, ~trees.finite_rows(array))

    def _refuse_samples(self, quantifiers: Sequence[Quantifier]) -> None:
        for each in quantifiers if self.model is not None else ():
            if each.takes_samples:
                raise TypeError(
                    f"{each.name!r} needs samples, which a plain {type(self.model).__name__} "
                    "cannot give. Pass model=us.models.stochastic_from_keras(model)."
                )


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


def to_probabilities(outputs: np.ndarray, are_logits: bool) -> np.ndarray:
    """`(inputs, classes)`, from a `Reader`'s outputs."""
    outputs = _with_unit_axis(outputs, 2)
    if (unknown := unknown_rows(outputs)).any():
        outputs = np.nan_to_num(outputs, nan=1 / outputs.shape[-1])
    probs = as_probabilities(
        Head.LOGITS.probabilities(outputs) if are_logits else outputs,
        "For logits, pass from_logits=True; for a model's inputs, pass model=.",
    )
    return trees.blank_rows(probs, unknown)


def sum_to_one(outputs: np.ndarray) -> bool:
    """Whether the first rows that are known are distributions over several classes."""
    first = outputs[:100][~unknown_rows(outputs[:100])]
    several = len(first) and outputs.ndim > 1 and outputs.shape[-1] > 1
    return bool(several and first.min() >= 0 and np.allclose(first.sum(axis=-1), 1))


def _classify(
    head: Head,
    scorer: Scorer | None,
    kinds: list[bool],
    samples: Any,
    point: Any,
    valid: np.ndarray | None = None,
    first_row: int = 0,
) -> Tree:
    """For each kind, the samples' mean probabilities (True) or the point's; and the scores."""

    def piece(rows: slice) -> Tree:
        arrays = trees.take_rows((_with_unit_axis(samples, 3), _with_unit_axis(point, 2)), rows)
        unknown = ~trees.finite_rows(arrays)
        unknown |= False if valid is None else ~valid[rows]
        arrays = for_arithmetic(arrays, unknown)
        drawn, plain = trees.map_leaves(head.probabilities, arrays)
        means = [drawn.mean(axis=1) if sampled or plain is None else plain for sampled in kinds]
        means = [*map(_one_distribution, means)]
        if scorer is not None:  # which checks the probabilities too
            return means, scorer.score(Head.UNKNOWN, drawn, plain, None, first_row + rows.start)
        head.check(trees.leaves(arrays)[0], first_row + rows.start)
        return means, None

    pieces = trees.slices_within((samples, point), CHUNK_ELEMENTS)
    return trees.join_rows(map(piece, pieces), trees.count_rows((samples, point)))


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


def _one_array(outputs: Any) -> np.ndarray:
    if isinstance(outputs, dict) or (
        isinstance(outputs, list | tuple) and outputs and getattr(outputs[0], "ndim", 0) > 1
    ):
        raise ValueError(
            f"Expected one array of outputs, got a {type(outputs).__name__} of {len(outputs)}. "
            "Pick one output, and stack samples or members on axis 1."
        )
    return as_numbers("outputs", outputs)


def _one_distribution(probs: np.ndarray) -> np.ndarray:
    if probs.ndim != 2:
        raise ValueError(
            f"Expected one distribution over classes for each input, got shape {probs.shape}. "
            "With several sigmoid units, tokens or pixels, pass arrays with a row for each."
        )
    return probs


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
