"""Open arrays of outputs, or run a model on its inputs, for a calibrator or a judgement."""

import itertools
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, NoReturn

import numpy as np
from numpy.typing import ArrayLike

from uncertainty_suite.calibration.labels import Labels
from uncertainty_suite.core import streams, trees
from uncertainty_suite.core.conventions import CURRENT, Conventions
from uncertainty_suite.core.trees import Tree
from uncertainty_suite.data import Source
from uncertainty_suite.metrics.inputs import as_floats, as_numbers, is_all_finite
from uncertainty_suite.quantifiers import Head, Scorer
from uncertainty_suite.quantifiers.base import DEFAULT_SAMPLES, NoNoiseError

_OF_A_MODEL = "The model's inputs and outputs"  # NaN in either makes a row's results NaN


@dataclass(eq=False)
class BaseReader:
    """Reads `x` once: outputs that you have, or the inputs of a model.

    A row with NaN or infinity in its input or output gives NaN, and the class -1. After
    `with_labels`, such a row is an error.

    Attributes:
        model: A stochastic model or an ensemble is sampled. Any other needs only `predict`.
        num_samples, batch_size, seed, from_logits, handles_nan, shared_masks, conventions: As in
            `predict_quantified`.
        by_keras: Run a plain model through Keras's own `predict`, to get the very same bits.
        example_inputs: Some rows as the model gets them, once its inputs have been opened.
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
    by_keras: bool = False
    example_inputs: Tree = field(default=None, init=False)

    def __post_init__(self) -> None:
        self._predictor = predictor_of(self.model, self.by_keras)
        self._labels: Labels | None = None

    @property
    def samples_model(self) -> bool:
        """Whether there is a model that gives samples."""
        return self._predictor is not None and self._predictor.gives_samples

    def with_labels(self, given: ArrayLike | None) -> Labels:
        """Prepare to read for a fit or a judgement, and return the labels.

        They are the `given` ones, or else those that a stream of `(x, y)` batches yields.
        """
        self._labels = labels = Labels(given)
        if self.model is not None and streams.is_stream(self.x):
            if streams.is_endless(self.x):
                raise ValueError(
                    "This data set never ends. Pass a finite part, such as data.take(steps)."
                )
            batches = itertools.starmap(labels.note, self._open(self._request()).labelled(None))
            # Read one batch ahead, since its labels help to tell what the outputs mean.
            self.x = itertools.chain(list(itertools.islice(batches, 1)), batches)
        return labels

    def declared_head(self) -> Head:
        """What the model says that its output means; `UNKNOWN` unless there is just one."""
        heads = [] if self.model is None else trees.leaves(self._ready(self._request()).heads)
        return heads[0] if len(heads) == 1 else Head.UNKNOWN

    def samples_differ(self) -> bool:
        """Whether there is a model with members, or with something random in it."""
        try:
            return self.samples_model and bool(
                self._ready(self._request(point=False, samples=True))
            )
        except NoNoiseError:
            return False

    def refuse_unknown(self, row: int) -> NoReturn:
        """Raise the error for an input with NaN or infinity at a position that counts."""
        name = "outputs" if self.model is None else _OF_A_MODEL
        raise ValueError(
            f"{name} must hold no NaN or infinity, but row {row} does. Remove or repair that row, "
            "or give those positions the label ignore_class." + self._nan_hint
        )

    @property
    def _nan_hint(self) -> str:
        if self.model is None or self.handles_nan:
            return ""
        return " If the model fills in missing values itself, pass handles_nan=True."

    def _request(self, point: bool = True, samples: bool = False) -> Any:
        from uncertainty_suite.models import Request

        shared = ("num_samples", "batch_size", "seed", "handles_nan", "shared_masks", "conventions")
        return Request(point, samples, **{name: getattr(self, name) for name in shared})

    def _open(self, request: Any) -> Source:
        source = self._predictor.open_inputs(self.x, request)
        if source.example is None or source.rows == 0:
            raise ValueError(
                "The inputs must have at least one row. A generator is empty once it was read."
            )
        self.example_inputs = source.example
        return source

    def _ready(self, request: Any) -> Any:
        """Prepare the model for this request. Its `Outputs` have not yet run on `x`."""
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

    def _arrays(self, convert: Callable[..., np.ndarray] = as_numbers) -> np.ndarray:
        """`x` as one array of outputs, with a helpful error for what users pass in its place."""
        x = self.x
        if hasattr(x, "predict") or hasattr(x, "predict_quantified"):
            raise TypeError(
                "Expected data, got a model. Pass its inputs here, and the model as model=."
            )
        if isinstance(x, tuple) and len(x) == 2 and streams.is_array(x[0]):
            raise TypeError(
                "Expected a model's outputs, got a pair of arrays. Pass probabilities or samples "
                "in place of (predictions, scores). An Abstainer takes scores in fit_scores."
            )
        return one_array(x, convert)

    def _checked(self, values: Any, name: str = "outputs") -> np.ndarray:
        """Floats, with NaN all over a row that is not finite; in a fit, such a row is an error."""
        array = one_array(values)
        if is_all_finite(array):
            return array
        if self._labels is not None:
            name = name if self.model is None else _OF_A_MODEL
            as_floats(name, array, hint=self._nan_hint)  # raises, and names the rows
        return trees.blank_rows(array, ~np.isfinite(array).reshape(len(array), -1).all(axis=1))


def predictor_of(model: Any, by_keras: bool = False) -> Any:
    """The model's `Predictor`; None, and no import of Keras, if there is no model."""
    if model is None:
        return None
    from uncertainty_suite.models.keras_models import Plain
    from uncertainty_suite.models.stochastic import as_predictor

    predictor = as_predictor(model)
    return Plain(model, by_keras) if by_keras and isinstance(predictor, Plain) else predictor


def one_output(outputs: Tree) -> Any:
    """The only array or `Head` in the structure of a model's outputs; None if there is none."""
    found = trees.leaves(outputs)
    if len(found) > 1:
        raise ValueError(
            f"Expected a model with one output, got {len(found)}. Make a model for each, as in "
            "keras.Model(model.input, model.outputs[0]), which shares the weights. For what "
            "to_keras made, pass the model that it was made from."
        )
    return found[0] if found else None


def one_array(outputs: Any, convert: Callable[..., np.ndarray] = as_numbers) -> np.ndarray:
    """`convert` the outputs, after refusing a list or dict of several arrays."""
    if isinstance(outputs, dict) or (
        isinstance(outputs, list | tuple) and outputs and getattr(outputs[0], "ndim", 0) > 1
    ):
        raise ValueError(
            f"Expected one array of outputs, got a {type(outputs).__name__} of {len(outputs)}. "
            "Pick one output, and stack samples or members on axis 1."
        )
    return convert("outputs", outputs)
