"""One way to get probabilities, scores and spreads, from arrays of outputs or from a model."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from uncertainty_suite.core import trees
from uncertainty_suite.data import Source
from uncertainty_suite.metrics.inputs import (
    as_floats,
    as_probabilities,
    as_spread,
)
from uncertainty_suite.quantifiers import Head, Quantifier, quantify
from uncertainty_suite.quantifiers.arrays import Array
from uncertainty_suite.quantifiers.base import DEFAULT_SAMPLES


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


@dataclass(kw_only=True, eq=False)
class OutputReader:
    """Where outputs come from.

    Attributes:
        model: With a model, `x` is always its inputs; without, `x` is outputs that you have. A
            stochastic model or an ensemble is sampled, and any other needs only `predict`.
            Only Keras models and ensembles have their inputs checked for NaN.
        num_samples, batch_size, seed, from_logits: As in `predict_quantified`.
    """

    model: Any = field(default=None, repr=False)
    num_samples: int = field(default=DEFAULT_SAMPLES, repr=False)
    batch_size: int | None = field(default=None, repr=False)
    seed: int | None = field(default=None, repr=False)
    from_logits: bool | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        if self.model is not None and not (self.samples_model or hasattr(self.model, "predict")):
            raise TypeError(f"model must be a Keras model or an ensemble, got {self.model!r}.")

    @property
    def samples_model(self) -> bool:
        """Whether there is a model that gives samples."""
        return hasattr(self.model, "predict_quantified")

    @property
    def _hashes_outputs(self) -> bool:
        """Whether the last bit of an output can change the result."""
        return False

    def open(self, x: Any) -> Source:
        """The model's inputs, to be read in batches."""
        if self.model is None:
            return Source(x)
        from uncertainty_suite.models import Request, as_predictor

        return as_predictor(self.model).open_inputs(x, Request(point=True, samples=False))

    def read_probabilities(self, x: Any) -> np.ndarray:
        """`(inputs, classes)`, averaged over the samples if there are any."""
        if self.samples_model:
            return _one_distribution(self._quantify(x, [_Probabilities(True)])[0][1])
        return self.to_probabilities(self.read_outputs(x), bool(self.from_logits))

    def read_classes(self, x: Any, quantifiers: Sequence[Quantifier]) -> list[Classified]:
        """The result of each quantifier of classes, all from the same samples."""
        kinds = sorted({each.takes_samples for each in quantifiers})
        pairs = self._quantify(x, [*map(_Probabilities, kinds), *quantifiers])
        probs = {kind: _one_distribution(pairs.pop(0)[1]) for kind in kinds}
        if len(probs) == 2 and np.allclose(probs[False], probs[True], rtol=1e-5, atol=0):
            probs[False] = probs[True]  # an ensemble's prediction is the mean of its samples
        return [
            Classified(predictions, scores, probs[each.takes_samples])
            for each, (predictions, scores) in zip(quantifiers, pairs, strict=True)
        ]

    def read_spreads(self, x: Any, quantifiers: Sequence[Quantifier]) -> list[Spread]:
        """From samples or a model; or a pair `(mean, std)`, which needs no quantifier."""
        if self.model is None and isinstance(x, tuple) and len(x) == 2:
            mean = as_floats("mean", x[0])
            return [Spread(mean, as_spread(x[1], mean)) for _ in quantifiers]
        if self.model is None and quantifiers[0].reads == "values":
            listed = isinstance(x, list) and any(hasattr(each, "shape") for each in x[:1])
            if listed or (x := self.read_outputs(x)).size == len(x):
                raise ValueError(
                    "Expected one array of shape (inputs, samples, ...) or the tuple (mean, std), "
                    f"got {'a list of arrays' if listed else 'one number for each input'}. "
                    "To give all inputs the same spread, pass (predictions, 1)."
                )
        pairs = self._quantify(x, quantifiers)
        return [_as_spread(q.name, *pair) for q, pair in zip(quantifiers, pairs, strict=True)]

    def read_outputs(self, x: Any) -> np.ndarray:
        """The outputs as they are: `x` itself, or what `predict` makes of it."""
        if self.model is not None:
            return self._predict(x)
        if hasattr(x, "predict") or hasattr(x, "predict_quantified"):
            raise TypeError("Expected data, got a model. Pass its inputs here, and it as model=.")
        if isinstance(x, tuple) and len(x) == 2 and hasattr(x[0], "shape"):
            raise TypeError(
                "Expected a model's outputs, got a pair of arrays. Pass probabilities or samples "
                "in place of (predictions, scores). An Abstainer takes scores in fit_scores."
            )
        return _single(x)

    @staticmethod
    def to_probabilities(outputs: np.ndarray, are_logits: bool) -> np.ndarray:
        """`(inputs, classes)`, from checked outputs."""
        if are_logits:
            outputs = Head.LOGITS.probabilities(outputs[:, None] if outputs.ndim == 1 else outputs)
        return as_probabilities(
            outputs, "For logits, pass from_logits=True; for a model's inputs, pass model=."
        )

    def _predict(self, x: Any) -> np.ndarray:
        from uncertainty_suite.models import Request, as_predictor
        from uncertainty_suite.models.keras_models import Plain
        from uncertainty_suite.models.predictor import gather

        plain = (
            Plain(self.model, self._hashes_outputs)
            if is_keras(self.model)
            else as_predictor(self.model)
        )
        request = Request(point=True, samples=False, batch_size=self.batch_size)
        source, outputs = plain.open_inputs(x, request), np.empty(0)
        if source.example is not None:
            outputs = gather(
                plain.run(source, request),
                lambda chunk, _: trees.blank_rows(chunk.point, ~chunk.valid),
                source,
                0,
            )
        if isinstance(outputs, list | tuple):
            raise ValueError(
                f"Expected a model with one output, got {len(outputs)}. Pass one output as an "
                "array. For what to_keras made, pass the model that it was made from."
            )
        outputs = _single(outputs)
        return _one_distribution(outputs) if outputs.ndim > 2 else outputs  # axis 1 is no sample

    def _quantify(self, x: Any, quantifiers: Sequence[Quantifier]) -> list[Any]:
        if self.samples_model:
            pairs = self.model.predict_quantified(
                x,
                list(quantifiers),
                num_samples=self.num_samples,
                batch_size=self.batch_size,
                as_confidence=False,
                seed=self.seed,
                from_logits=self.from_logits,
            )
        else:
            of_classes = quantifiers[0].reads == "probabilities"
            if self.model is not None and any(each.takes_samples for each in quantifiers):
                raise TypeError(
                    f"{quantifiers[-1].name!r} needs samples, which a plain "
                    f"{type(self.model).__name__} cannot give. "
                    "Pass model=us.models.stochastic_from_keras(model)."
                )
            several = quantifiers[0].reads == "outputs" and isinstance(x, dict | list)
            outputs = x if several else self.read_outputs(x)
            pairs = quantify(
                outputs,
                list(quantifiers),
                sampled=outputs.ndim > 2 if of_classes else True,
                as_confidence=False,
                from_logits=bool(self.from_logits),
            )
        return [(predictions, _single(scores)) for predictions, scores in pairs]


def is_keras(model: Any) -> bool:
    """Whether this is a Keras model. Asking imports no Keras."""
    return "keras" in sys.modules and isinstance(model, sys.modules["keras"].Model)


class _Probabilities(Quantifier):
    """Hands back, in place of a score, the distribution that other quantifiers read."""

    min_samples = 1

    def __init__(self, takes_samples: bool) -> None:
        self.takes_samples = takes_samples

    def calculate(self, probs: Array) -> tuple[Array, Array]:
        mean = probs.mean(axis=1) if self.takes_samples else probs
        return np.zeros(len(mean), np.int8), mean


def _single(outputs: Any) -> np.ndarray:
    if isinstance(outputs, dict) or (
        isinstance(outputs, list | tuple) and outputs and getattr(outputs[0], "ndim", 0) > 1
    ):
        raise ValueError(
            f"Expected one array of outputs, got a {type(outputs).__name__} of {len(outputs)}. "
            "Pick one output, and stack samples or members on axis 1."
        )
    return as_floats("outputs", outputs)


def _one_distribution(probs: np.ndarray) -> np.ndarray:
    if probs.ndim != 2:
        raise ValueError(
            f"Expected one distribution over classes for each input, got shape {probs.shape}. "
            "With several sigmoid units, tokens or pixels, pass arrays with a row for each."
        )
    return np.ascontiguousarray(probs)


def _as_spread(name: str, predictions: np.ndarray, scores: np.ndarray) -> Spread:
    is_pairs = predictions.shape == (*scores.shape, 2)
    if is_pairs and np.allclose(
        predictions[..., 0] + scores, predictions[..., 1], atol=1e-3 * scores
    ):
        return Spread(predictions.mean(axis=-1), scores / 2, is_interval=True)
    scale = as_spread(scores, predictions)
    return Spread(predictions, np.sqrt(scale) if name.endswith("variance") else scale)
