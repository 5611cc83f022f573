"""What turns inputs into features. Keras is imported only when one is made for a model."""

import copy
import itertools
import sys
import zlib
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Self

import numpy as np
import pandas as pd
from numpy.lib.stride_tricks import sliding_window_view

from uncertainty_suite.core import streams, trees
from uncertainty_suite.core.checks import check_count
from uncertainty_suite.core.conventions import Conventions
from uncertainty_suite.core.fingerprint import Fingerprint
from uncertainty_suite.data import Source, cells

_FIRST_FILTERS, _MOST_FILTERS = 32, 128
_HIDDEN = 256
_MOST_POSITIONS = 16
_VALUES_AT_ONCE = 2**18


class ModelReader:
    """An extractor that runs a model, so that a detector can tell when that has changed."""

    def __init__(self, model: Any, handles_nan: bool = False) -> None:
        from uncertainty_suite.features.extractor import Extractor

        self.model, self.handles_nan = model, handles_nan
        self._extractor = Extractor.of(model, handles_nan=handles_nan)

    def under(self, conventions: Conventions) -> Self:
        """A copy that computes its features as they were computed for a stored detector."""
        twin, own = copy.copy(self), self._extractor
        twin._extractor = own.of(own.model, None, self.handles_nan, conventions)
        return twin


class ModelFeatures(ModelReader):
    """What a layer inside a model computes from the model's inputs.

    Args:
        model: Any Keras model. It runs as in `predict`, and is not changed.
        layer: A layer's name, path or position. None takes what enters the model's last layer.
        pool: What becomes of the positions of a feature map: "mean", "max" or "flat".
        handles_nan: Trust the model with NaN and infinity in its inputs.
    """

    def __init__(
        self,
        model: Any,
        layer: str | int | None = None,
        pool: Any = "mean",
        *,
        handles_nan: bool = False,
    ) -> None:
        from uncertainty_suite import features

        super().__init__(model, handles_nan)
        self._signal: Any = features.Activation(layer, pool)
        self._extractor.check([self._signal])

    def __call__(self, x: Any) -> np.ndarray:
        return self._extractor.extract(x, self._signal)

    def __str__(self) -> str:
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

    def __str__(self) -> str:
        return "a Keras model or layer"


class UncertaintyFeatures(ModelReader):
    """A model's uncertainty about each input, so that only drift that unsettles the model counts.

    Several scores of one output (units, tokens) are averaged, less padding. All rows meet the same
    masks, so a row's features depend on that row alone.

    Args:
        model: Any Keras model, or one of our models or ensembles.
        quantifier: As in `predict_quantified`. A list gives one feature for each.
        options: Further arguments of `predict_quantified`, such as `num_samples`, `seed`,
            `from_logits` and `handles_nan`.
    """

    def __init__(self, model: Any, quantifier: Any = "softmax_entropy", **options: Any) -> None:
        from uncertainty_suite import quantifiers
        from uncertainty_suite.models.stochastic import as_predictor

        super().__init__(model, options.get("handles_nan", False))
        self._quantified = as_predictor(model, sampled=True)
        listed = quantifier if isinstance(quantifier, list | tuple) else [quantifier]
        self._quantifiers = [quantifiers.get(each) for each in listed]
        self._seed = options.pop("seed", None) or 0
        self._options = options

    def __call__(self, x: Any) -> np.ndarray:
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

    def _seed_from(self, x: Any) -> int:
        """Without shared masks, the rows of a stream must not all meet those of row 0."""
        in_memory = streams.is_array(x) or isinstance(x, dict | list | tuple)
        first = Source(x).example if in_memory else []
        arrays = [leaf for leaf in trees.leaves(first) if leaf.dtype != object]
        return zlib.crc32(b"".join(leaf.tobytes() for leaf in arrays), self._seed) % 2**31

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
    return isinstance(extractor, ModelReader)


def _is_layer(x: Any) -> bool:
    return "keras" in sys.modules and isinstance(x, sys.modules["keras"].Layer)


@dataclass(frozen=True)
class UntrainedEncoder:
    """A feature extractor for when there is no model (Rabanser et al., 2019).

    It is built for the shape of the rows that it is given, with He-normal weights and no biases.
    Images, volumes and sequences, channels last, pass through ReLU convolutions of stride 2 until
    16 positions are left at most; flat rows pass through a ReLU layer. A linear layer then gives
    the features. After convolutions, a quarter of them measure fine detail instead, which blur and
    noise change. Rows of two axes are grey images if both have 8 entries or more, and otherwise
    sequences. It runs in NumPy, so a seed means the same network on every back end.

    >>> UntrainedEncoder(features=8)(np.ones((5, 28, 28))).shape
    (5, 8)
    """

    features: int = 32
    seed: int = 0

    def __post_init__(self) -> None:
        check_count("features", self.features)
        check_count("seed", self.seed, minimum=0)

    def __call__(self, x: Any) -> np.ndarray:
        source = Source(cells.as_numbers(x) if isinstance(x, pd.DataFrame) else x)
        if not isinstance(source.example, np.ndarray):
            raise TypeError("The untrained encoder takes one array of inputs, with a row for each.")
        at_once = max(1, _VALUES_AT_ONCE // max(1, source.example.size))
        return np.concatenate([self._encode(batch) for batch in source.batches(at_once)])

    def _encode(self, batch: np.ndarray) -> np.ndarray:
        x = batch.astype(np.float32)
        if x.ndim == 1 or (x.ndim == 3 and min(x.shape[1:]) >= 8):
            x = x[..., None]
        if x.ndim == 2:
            hidden = np.maximum(x @ _weights(self.seed, 0, x.shape[1], _HIDDEN), 0)
            return hidden @ _weights(self.seed, 1, _HIDDEN, self.features)
        patches = _patches(x)
        texture = self._texture(patches, channels=x.shape[-1])
        for layer in itertools.count():
            filters = min(_FIRST_FILTERS << layer, _MOST_FILTERS)
            weights = _weights(self.seed, layer, patches.shape[-1], filters)
            x = np.maximum(np.tensordot(patches, weights, 1), 0)
            if np.prod(x.shape[1:-1]) <= _MOST_POSITIONS:
                break
            patches = _patches(x)
        flat = x.reshape(len(x), int(np.prod(x.shape[1:])))
        weights = _weights(self.seed, layer + 1, flat.shape[1], self.features - texture.shape[1])
        return np.hstack([flat @ weights, texture])

    def _texture(self, patches: np.ndarray, channels: int) -> np.ndarray:
        """The mean response of filters that sum to 0, which brightness cannot drown out."""
        taps, count = patches.shape[-1], self.features // 4
        weights = _weights(self.seed, 0, taps, count).reshape(taps // channels, channels, count)
        weights = (weights - weights.mean(axis=0)).reshape(taps, count)
        return np.abs(np.tensordot(patches, weights, 1)).mean(tuple(range(1, patches.ndim - 1)))


def _patches(x: np.ndarray) -> np.ndarray:
    """The neighbourhood of every second position, 3 wide in each direction, as a flat row."""
    axes = tuple(range(1, x.ndim - 1))
    padded = np.pad(x, [(0, 0), *[(1, 1)] * len(axes), (0, 0)], mode="edge")
    windows = sliding_window_view(padded, (3,) * len(axes), axes)
    windows = np.moveaxis(windows[:, *[slice(None, None, 2)] * len(axes)], x.ndim - 1, -1)
    return windows.reshape(*windows.shape[: x.ndim - 1], 3 ** len(axes) * x.shape[-1])


@lru_cache(maxsize=16)
def _weights(seed: int, layer: int, inputs: int, outputs: int) -> np.ndarray:
    draws = np.random.default_rng([seed, layer]).standard_normal((inputs, outputs), np.float32)
    return draws * (2 / inputs) ** 0.5
