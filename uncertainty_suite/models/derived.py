"""What the predictors share that get samples from a trained Keras model with no noise in it."""

from dataclasses import replace
from typing import Any, Self

import keras
import numpy as np
from scipy.special import expit

from uncertainty_suite.core import trees
from uncertainty_suite.core.fingerprint import Fingerprint, Settings, join
from uncertainty_suite.core.fitted import Fitted
from uncertainty_suite.core.progress import Verbosity
from uncertainty_suite.core.trees import Tree
from uncertainty_suite.data import Source
from uncertainty_suite.engine import Network
from uncertainty_suite.engine.fingerprint import fingerprint
from uncertainty_suite.models.predictor import Chunk, Predictor, Request, decide_heads, gather
from uncertainty_suite.quantifiers import Head
from uncertainty_suite.quantifiers.arrays import softmax
from uncertainty_suite.quantifiers.distributions import moments


class Derived(Predictor, Fitted):
    """A predictor around one Keras model, which it never changes and is saved without.

    Attributes:
        model: That model. Its dropout stays off.
    """

    kind = "predictor"

    def __init__(self, model: keras.Model) -> None:
        if not isinstance(model, keras.Model):
            raise TypeError(
                f"{self.name} needs one Keras model, got {type(model).__name__}. Load a file with "
                "keras.saving.load_model first; of an ensemble, pass one member."
            )
        self.model = model

    @property
    def output_names(self) -> list[str]:
        """The names of the model's outputs."""
        return list(getattr(self.model, "output_names", ()))

    def predict(
        self,
        x: Any,
        batch_size: int | None = None,
        verbose: Verbosity = "auto",
        steps: int | None = None,
        *,
        from_logits: bool | None = None,
        **sampling: Any,
    ) -> Any:
        """Return a classifier's probabilities, even if it gives logits; or a regressor's mean.

        Args:
            x, batch_size, verbose, steps, from_logits: As in `predict_quantified`.
            sampling: Its `num_samples`, `seed`, `shared_masks` and `handles_nan`.

        Returns:
            Arrays in the shape of the model's outputs. An input with NaN or infinity gives NaN.
        """
        request = Request(point=True, samples=False, batch_size=batch_size, **sampling)
        source = self.open_inputs(x, request, steps)
        if source.example is None:
            return np.empty(0, np.float32)
        outputs = self.run(source, request)
        heads = decide_heads(outputs.heads, from_logits, None)

        def mean(chunk: Chunk, first_row: int) -> Tree:
            drawn = chunk.samples if chunk.point is None else chunk.point
            found = trees.map_leaves(_linked, heads, drawn)
            if chunk.point is None:
                found = trees.map_leaves(lambda each: each.mean(axis=1), found)
            return trees.blank_rows(found, ~chunk.valid)

        return gather(outputs, mean, source, verbose)

    def open_inputs(self, x: Any, request: Request, steps: int | None = None) -> Source:
        self._refuse_options(request)
        self.check_ready()
        return Network.of(self.model).open(self.match_columns(x), steps, request.batch_size)

    def model_fingerprint(self, quick: bool = False) -> Fingerprint | None:
        return fingerprint(self.model, quick)

    def whole_fingerprint(self, quick: bool = False) -> Fingerprint:
        """That of the model and this predictor together, for what is fitted on top of both."""
        self.check_fitted()
        inner, (learned, settings) = self.model_fingerprint(quick), self._own_fingerprint()
        assert inner is not None
        weights, own = inner.weights, self.name + learned
        weights = (
            weights + own.encode() if isinstance(weights, bytes) else join([f"{weights}", own])
        )
        return replace(inner, weights=weights, settings=inner.settings | settings, version_1=None)

    def _own_fingerprint(self) -> tuple[str, Settings]:
        """A hash of what it has learned, and its settings."""
        raise NotImplementedError

    @classmethod
    def _from_parameters(cls, parameters: dict[str, Any], model: Any, **given: Any) -> Self:
        if model is None:
            raise TypeError(
                f"The file of a {cls.__name__} holds no Keras model. Pass the one that it was "
                "made for: us.load(path, model)."
            )
        return super()._from_parameters(parameters, model, **given)


def _linked(head: Head, outputs: np.ndarray) -> np.ndarray:
    """Probabilities in place of logits, and the mean in place of a distribution."""
    if head.has_spread:
        return moments(head, outputs[:, None]).mean
    if not head.are_logits:
        return outputs
    is_unitwise = head is Head.SIGMOID_LOGITS or outputs.shape[-1] == 1 or outputs.ndim == 1
    return expit(outputs) if is_unitwise else softmax(outputs)
