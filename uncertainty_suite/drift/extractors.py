"""Feature extractors that run a model. Keras is imported only when one is made."""

import copy
import sys
import zlib
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from uncertainty_suite.core import streams, trees
from uncertainty_suite.core.conventions import Conventions
from uncertainty_suite.core.display import describe
from uncertainty_suite.core.fingerprint import Fingerprint
from uncertainty_suite.data import Source

if TYPE_CHECKING:
    from uncertainty_suite.quantifiers.base import QuantifierLike


class ModelReader:
    """The base of the extractors that run a model. A detector notices when that model changes."""

    def __init__(self, model: Any, handles_nan: bool = False) -> None:
        from uncertainty_suite.features import Extractor

        self.model, self.handles_nan = model, handles_nan
        self._extractor = Extractor.of(model, handles_nan=handles_nan)

    def _with_conventions(self, conventions: Conventions) -> Self:
        """A copy that computes its features as they were computed for a stored detector."""
        twin, own = copy.copy(self), self._extractor
        twin._extractor = own.of(own.model, None, self.handles_nan, conventions)
        return twin

    def _stored_description(self) -> str:
        """What a detector's file holds to recognise this extractor. Its wording must not change."""
        raise NotImplementedError

    def _repr_with(self, **settings: Any) -> str:
        shown = [f"{name}={describe(value)}" for name, value in settings.items()]
        return f"{type(self).__name__}({', '.join([describe(self.model), *shown])})"


class ModelFeatures(ModelReader):
    """A feature extractor that gives the outputs of a layer inside a model.

    Pass it to a detector, or call it on the model's inputs to get `(rows, features)`.

    Args:
        model: Any Keras model. It runs as in `predict`, and is not changed.
        layer: A layer's name, path or position. None takes what enters the model's last layer.
        pool: How to reduce the positions of a feature map: "mean", "max", or "flat" to keep all.
        handles_nan: Let NaN and infinity into the model, because it deals with them itself.

    Raises:
        ValueError: If the model has no such layer.
    """

    def __init__(
        self,
        model: Any,
        layer: str | int | None = None,
        pool: str | Callable[..., Any] = "mean",
        *,
        handles_nan: bool = False,
    ) -> None:
        from uncertainty_suite import features

        super().__init__(model, handles_nan)
        self._signal: Any = features.Activation(layer, pool)
        self._extractor.check([self._signal])

    def __call__(self, x: Any) -> np.ndarray:
        """The features of the model's inputs `x`, as `(rows, features)`."""
        return self._extractor.extract(x, self._signal)

    def __repr__(self) -> str:
        settings = {"layer": self._signal.layer, "pool": self._signal.pool}
        settings["handles_nan"] = self.handles_nan
        defaults = {"layer": None, "pool": "mean", "handles_nan": False}
        return self._repr_with(**{k: v for k, v in settings.items() if v != defaults[k]})

    def _stored_description(self) -> str:
        pool = getattr(self._signal.pool, "__name__", self._signal.pool)
        trust = ", handles_nan=True" if self.handles_nan else ""
        return f"ModelFeatures(model, layer={self._signal.layer!r}, pool={pool!r}{trust})"


class _Outputs(ModelReader):
    """The outputs of a model or of a lone layer."""

    def __init__(self, layer: Any) -> None:
        import keras

        class Holder(keras.Model):
            def __init__(self) -> None:
                super().__init__(name="drift_features")
                self.held = layer

            def call(self, inputs: Any) -> Any:
                return self.held(inputs)

        super().__init__(layer if isinstance(layer, keras.Model) else Holder())

    def __call__(self, x: Any) -> np.ndarray:
        return self._extractor.extract(x, "outputs")

    def _stored_description(self) -> str:
        return "a Keras model or layer"


class UncertaintyFeatures(ModelReader):
    """A feature extractor that gives a model's uncertainty about each input.

    A detector then notices only the drift that makes the model more or less sure. There is one
    feature for each quantifier and output. Where an output has a score for each unit or token,
    those are averaged, without the padding. All rows are sampled with the same dropout masks, so a
    row's features do not depend on its batch.

    Args:
        model: Any Keras model, or one of our models or ensembles.
        quantifier: A name or an object, as in `predict_quantified`, or a list of them.
        **options: Passed on to the model's `predict_quantified`: `num_samples`, `seed` (0 by
            default), `from_logits`, `handles_nan` and whatever else this kind of model takes.
    """

    def __init__(
        self,
        model: Any,
        quantifier: "QuantifierLike | Sequence[QuantifierLike]" = "softmax_entropy",
        **options: Any,
    ) -> None:
        from uncertainty_suite import quantifiers
        from uncertainty_suite.models.stochastic import as_predictor

        super().__init__(model, options.get("handles_nan", False))
        self._quantified = as_predictor(model, sampled=True)
        listed: Any = quantifier if isinstance(quantifier, list | tuple) else [quantifier]
        self._quantifiers = [quantifiers.get(each) for each in listed]
        self._seed = options.pop("seed", None) or 0
        self._options = options

    def __call__(self, x: Any) -> np.ndarray:
        """The uncertainties of the model's inputs `x`, as `(rows, features)`."""
        conventions = self._extractor.conventions
        options = {"shared_masks": conventions.shared_masks} | self._options
        seed = self._seed if options["shared_masks"] else self._seed_from(x)
        found = self._quantified.predict_quantified(
            x, self._quantifiers, seed=seed, conventions=conventions, **options
        )
        scores = trees.leaves([score for _, score in found])
        if conventions.skips_padding:
            return np.column_stack([*map(trees.row_means, scores)])
        return np.column_stack([score.reshape(len(score), -1) for score in scores])

    def __repr__(self) -> str:
        names = [each.name for each in self._quantifiers]
        seed = {"seed": self._seed} if self._seed else {}
        return self._repr_with(
            quantifier=names[0] if len(names) == 1 else names, **self._options, **seed
        )

    def _seed_from(self, x: Any) -> int:
        """A seed that depends on the first row, for when masks are not shared.

        A stream comes a row at a time. With a fixed seed, each would get the masks of row 0.
        """
        in_memory = streams.is_array(x) or isinstance(x, dict | list | tuple)
        first = Source(x).example if in_memory else []
        arrays = [leaf for leaf in trees.leaves(first) if leaf.dtype != object]
        return zlib.crc32(b"".join(leaf.tobytes() for leaf in arrays), self._seed) % 2**31

    def _stored_description(self) -> str:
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
    """The fingerprint of the extractor's model; None for a function or the untrained encoder."""
    return extractor._extractor.fingerprint(quick) if reads_a_model(extractor) else None


def samples_model(extractor: Any) -> bool:
    """Whether the extractor's features depend on its model's noise."""
    is_uncertainty = isinstance(extractor, UncertaintyFeatures)
    return is_uncertainty and any(each.takes_samples for each in extractor._quantifiers)


def stored_description(extractor: Any) -> str | None:
    """The extractor's kind and settings, to recognise it when loading."""
    if not reads_a_model(extractor):
        return None if extractor is None else "a function"
    return extractor._stored_description()


def reads_a_model(extractor: Any) -> bool:
    """Whether an extractor is one of ours that runs a model, and not a plain function."""
    return isinstance(extractor, ModelReader)


def _is_layer(x: Any) -> bool:
    return "keras" in sys.modules and isinstance(x, sys.modules["keras"].Layer)
