"""Feature extractors that read a Keras model. Keras is imported when one is made."""

import sys
import zlib
from typing import Any

import numpy as np

from uncertainty_suite.core import streams, trees
from uncertainty_suite.core.fingerprint import Fingerprint
from uncertainty_suite.data import Source


class ModelFeatures:
    """What a layer inside a model computes from the model's inputs.

    Args:
        model: Any Keras model. It runs as in `predict`, and is not changed.
        layer: A layer's name, path or position. None takes what enters the model's last layer.
        pool: What becomes of the positions of a feature map: "mean", "max" or "flat".
    """

    def __init__(self, model: Any, layer: str | int | None = None, pool: Any = "mean") -> None:
        from uncertainty_suite import features

        self.model = model
        self._signal: Any = features.Activation(layer, pool)
        self._extractor = features.Extractor.of(model)
        self._extractor.check([self._signal])

    def __call__(self, x: Any) -> np.ndarray:
        return self._extractor.extract(x, self._signal)

    def __str__(self) -> str:
        pool = getattr(self._signal.pool, "__name__", self._signal.pool)
        return f"ModelFeatures(model, layer={self._signal.layer!r}, pool={pool!r})"


class _Outputs(ModelFeatures):
    """The outputs of a model or of a lone layer."""

    def __init__(self, layer: Any) -> None:
        import keras

        from uncertainty_suite import features

        class Holder(keras.Model):
            def __init__(self) -> None:
                super().__init__(name="drift_features")
                self.held = layer

            def call(self, inputs: Any) -> Any:
                return self.held(inputs)

        self.model, self._signal = layer, "outputs"
        self._extractor = features.Extractor.of(
            layer if isinstance(layer, keras.Model) else Holder()
        )

    def __str__(self) -> str:
        return "a Keras model or layer"


class UncertaintyFeatures:
    """A model's uncertainty about each input, so that only drift that unsettles the model counts.

    Args:
        model: Any Keras model, or one of our models or ensembles.
        quantifier: As in `predict_quantified`. A list gives one feature for each.
        options: Further arguments of `predict_quantified`, such as `num_samples`.
    """

    def __init__(self, model: Any, quantifier: Any = "softmax_entropy", **options: Any) -> None:
        from uncertainty_suite import features, quantifiers
        from uncertainty_suite.models.stochastic import as_quantified

        self.model = model
        self._extractor = features.Extractor.of(model)
        self._quantified = as_quantified(model)
        listed = quantifier if isinstance(quantifier, list | tuple) else [quantifier]
        self._quantifiers = [quantifiers.get(each) for each in listed]
        self._seed = options.pop("seed", None) or 0
        self._options = options

    def __call__(self, x: Any) -> np.ndarray:
        # With one seed for all calls, every row of a stream would meet the same dropout masks.
        in_memory = streams.is_array(x) or isinstance(x, dict | list | tuple)
        first = Source(x).example if in_memory else []
        arrays = [leaf for leaf in trees.leaves(first) if leaf.dtype != object]
        seed = zlib.crc32(b"".join(leaf.tobytes() for leaf in arrays), self._seed) % 2**31
        found = self._quantified.predict_quantified(
            x, self._quantifiers, seed=seed, **self._options
        )
        scores = trees.leaves([score for _, score in found])
        return np.column_stack([score.reshape(len(score), -1) for score in scores])

    def __str__(self) -> str:
        names = [type(each).__name__ for each in self._quantifiers]
        options = [f"{name}={value!r}" for name, value in sorted(self._options.items())]
        return f"UncertaintyFeatures({', '.join(['model', *names, *options])})"


def as_extractor(extractor: Any) -> Any:
    """The function of a batch that a `feature_extractor` argument stands for, or None."""
    if _is_layer(extractor):
        return _Outputs(extractor)
    if extractor is not None and (isinstance(extractor, type) or not callable(extractor)):
        raise TypeError(
            "feature_extractor must be a Keras model or layer, ModelFeatures(model), "
            "UncertaintyFeatures(model), UntrainedEncoder() or a function of a batch, "
            f"got {extractor!r}."
        )
    return extractor


def fingerprint(extractor: Any, quick: bool = False) -> Fingerprint | None:
    """That of the extractor's model, if it has one that we know of."""
    return extractor._extractor.fingerprint(quick) if reads_a_model(extractor) else None


def samples_model(extractor: Any) -> bool:
    """Whether the extractor's features depend on its model's noise."""
    is_uncertainty = isinstance(extractor, UncertaintyFeatures)
    return is_uncertainty and any(each.takes_samples for each in extractor._quantifiers)


def describe(extractor: Any) -> str | None:
    """The extractor's kind and settings, to recognise it when loading."""
    if not reads_a_model(extractor):
        return None if extractor is None else "a function"
    return str(extractor)


def reads_a_model(extractor: Any) -> bool:
    """Whether an extractor runs a model that we know of."""
    return isinstance(extractor, ModelFeatures | UncertaintyFeatures)


def _is_layer(x: Any) -> bool:
    return "keras" in sys.modules and isinstance(x, sys.modules["keras"].Layer)
