"""The base of `LastLayerLaplace` and `AugmentedModel`, which sample a model that has no noise."""

from dataclasses import replace
from typing import Any, Self

import keras

from uncertainty_suite.core.fingerprint import Fingerprint, Settings, join
from uncertainty_suite.core.fitted import Fitted
from uncertainty_suite.core.progress import Verbosity
from uncertainty_suite.data import Source
from uncertainty_suite.engine import Network
from uncertainty_suite.engine.fingerprint import fingerprint
from uncertainty_suite.models.mean import predict_mean
from uncertainty_suite.models.predictor import Predictor
from uncertainty_suite.models.request import Request
from uncertainty_suite.quantifiers.base import DEFAULT_SAMPLES
from uncertainty_suite.quantifiers.result import Arrays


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
        num_samples: int = DEFAULT_SAMPLES,
        seed: int | None = None,
        from_logits: bool | None = None,
        shared_masks: bool = False,
        handles_nan: bool = False,
    ) -> Arrays:
        """Return a classifier's probabilities, even if it gives logits; or a regressor's mean.

        Args:
            x, batch_size, verbose, steps, from_logits, handles_nan: As in `predict_quantified`.
            num_samples, seed, shared_masks: The same, for an `AugmentedModel` with a random layer.

        Returns:
            Arrays in the shape of the model's outputs. An input with NaN or infinity gives NaN.
        """
        request = Request(
            point=True,
            samples=False,
            num_samples=num_samples,
            batch_size=batch_size,
            seed=seed,
            handles_nan=handles_nan,
            shared_masks=shared_masks,
        )
        return predict_mean(self, x, request, steps, verbose, from_logits)

    def open_inputs(self, x: Any, request: Request, steps: int | None = None) -> Source:
        self._refuse_options(request)
        self.check_ready()
        return Network.of(self.model).open(self.match_columns(x), steps, request.batch_size)

    def model_fingerprint(self, quick: bool = False) -> Fingerprint | None:
        return fingerprint(self.model, quick)

    def whole_fingerprint(self, quick: bool = False) -> Fingerprint:
        """The fingerprint of the model and this predictor together.

        A monitor or calibrator that is fitted on the predictor uses it to notice any change.

        Args:
            quick: Compare a few values of each weight, and not a hash of all.

        Returns:
            The model's fingerprint, with what the predictor has learned and its settings added.
        """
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
