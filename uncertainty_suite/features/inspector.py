"""Which arrays of a model each signal is made from."""

import functools
import threading
from collections.abc import Iterable, Sequence
from typing import Any

import keras
import numpy as np

from uncertainty_suite import engine
from uncertainty_suite.core.per_model import PerModel
from uncertainty_suite.core.trees import Tree
from uncertainty_suite.data import Source
from uncertainty_suite.engine import backend
from uncertainty_suite.engine.inputs import prepare
from uncertainty_suite.features.layout import ModelLayout, kernel_and_bias, study
from uncertainty_suite.features.passes import Passes, Tap
from uncertainty_suite.features.pooling import POOLS
from uncertainty_suite.features.signals import NAMED, Activation, Layers, NotApplicable, Signal
from uncertainty_suite.features.taps import OUTPUT, Point, find

_NARROW = 2048
_KEPT_SIGNALS = 256
_OTHERS = " Monitors that read only features, such as auto, mds and knn, still work."


class Inspector(PerModel):
    """Knows a model's layout. Of a `LazyEnsemble`, which has none, it can only read the inputs."""

    passes: Passes

    def __init__(self, model: Any) -> None:
        self.is_keras = isinstance(model, keras.Model)
        if not self.is_keras and not hasattr(model, "predict_quantified"):
            raise TypeError(
                f"Expected a Keras model, got {type(model).__name__}. "
                "Open a saved one with us.models.load_model(path)."
            )
        super().__init__(model)
        self._lock = threading.Lock()
        self._marks: list[Any] | None = None
        self._layout: ModelLayout | None = None
        self._taps = functools.lru_cache(_KEPT_SIGNALS)(self._find_taps)

    @property
    def is_studied(self) -> bool:
        """Whether the model has been shown an input, so that its `layout` is known."""
        return self._layout is not None

    @property
    def layout(self) -> ModelLayout:
        """What is where in the model."""
        if self._layout is None:
            self._require_keras()
            raise ValueError("The model has not been shown any input yet. Call fit(x) first.")
        return self._layout

    @property
    def hidden_layers(self) -> list[str]:
        """The paths of the layers that "all" stands for: the non-linear ones before the head."""
        return self.layout.hidden

    @property
    def classes(self) -> int:
        """The number of classes; 1 if the model is no classifier."""
        return max(self.layout.units, 2) if self.layout.link else 1

    def head_weights(self) -> tuple[np.ndarray, np.ndarray]:
        """The kernel `(features, classes)` and bias for which logits = features @ kernel + bias."""
        self.taps("logits")
        if self.layout.head is None:
            raise NotApplicable(
                "The model's logits do not come straight from a Dense layer, so it has no linear "
                "head to read. Choose a monitor that needs none, such as auto, energy, mds or knn."
            )
        kernel, bias = kernel_and_bias(self.layout.head)
        return two_sided(kernel), two_sided(bias)

    def open(self, x: Any, steps: int | None = None, batch_size: int | None = None) -> Source:
        """Open `x` for this model, and study the model if it, its layers or its loss are new."""
        if not self.is_keras:
            return self.model._read(x, steps, batch_size)
        source = engine.read(self.model, x, steps, batch_size)
        if source.example is not None:
            with backend.weights_lock(self.model), self._lock:
                if self._marks != self._current_marks():
                    engine.ensure_built(self.model, source.example)
                    layout = study(self.model, prepare(self.model, source.example))
                    self.passes, self._layout = Passes(self.model, layout.channels_first), layout
                    self._taps.cache_clear()
                    self._marks = self._current_marks()
        return source

    def check(self, signals: Iterable[Signal]) -> None:
        """Refuse unknown signals and layers. It needs no data."""
        for signal in signals:
            if signal != "inputs":
                self._require_keras()
            if isinstance(signal, Activation | Layers):
                if not callable(signal.pool) and signal.pool not in POOLS:
                    raise ValueError(
                        f"pool must be a function or one of {POOLS}, got {signal.pool!r}."
                    )
                is_all = isinstance(signal, Layers) and signal.layers == "all"
                for part in [] if is_all else self.expand(signal):
                    if part.layer is not None:
                        find(self.model, part.layer)
            elif signal not in NAMED:
                raise ValueError(
                    f"Unknown signal {signal!r}. Choose from: {', '.join(NAMED)}; or, for a layer, "
                    "us.features.Activation(name)."
                )

    def expand(self, signal: Activation | Layers) -> list[Activation]:
        """The activations that a signal stands for."""
        if isinstance(signal, Activation):
            return [signal]
        layers: Any = (self.hidden_layers or None) if signal.layers == "all" else signal.layers
        listed = [layers] if layers is None or isinstance(layers, str | int) else layers
        places = np.linspace(0, len(listed) - 1, min(signal.at_most or len(listed), len(listed)))
        return [Activation(listed[round(place)], signal.pool) for place in places]

    def taps(self, *signals: Signal) -> list[Tap]:
        """The arrays that the signals are made from. Unknown signals are refused."""
        return [tap for signal in signals for tap in self._taps(signal)]

    def usual_taps(self) -> list[Tap]:
        """The logits and, unless they are very wide, the features. Every pass yields both."""
        point = self.layout.features
        is_narrow = point is not None and max(self.layout.shapes[point], default=1) <= _NARROW
        return self.taps("predicted", *["features"] * is_narrow)

    def run(
        self, inputs: Tree, taps: Sequence[Tap], batch_size: int | None = None
    ) -> dict[Tap, np.ndarray]:
        """One forward pass over a block of inputs."""
        taps = list(dict.fromkeys([*self.usual_taps(), *taps]))
        found = self.passes.apply(
            lambda forward, x: forward(x), taps, inputs, batch_size=batch_size
        )
        return dict(zip(taps, found, strict=True))

    def _current_marks(self) -> list[Any]:
        """The loss counts, since it tells logits from a regressor's outputs."""
        return [*engine.view_marks(self.model), getattr(self.model, "loss", None)]

    def _find_taps(self, signal: Signal) -> list[Tap]:
        self.check([signal])
        if isinstance(signal, Activation | Layers):
            return [Tap(self._point(part), part.pool) for part in self.expand(signal)]
        if signal == "inputs":
            return []
        layout = self.layout
        if signal in ("features", "outputs"):
            return self._taps(Activation(None)) if signal == "features" else [Tap(None, "mean")]
        if signal in ("predicted", "classes") and layout.link is None:
            return []
        if layout.link is None or (signal == "logits" and layout.logits is None):
            raise NotApplicable(layout.lack + (_OTHERS if layout.features else ""))
        if signal == "probs" and layout.link == "sigmoid" and layout.units > 1:
            raise NotApplicable(
                "The model's sigmoids are not one distribution over classes." + _OTHERS
            )
        return [Tap(layout.logits or OUTPUT, "flat")]

    def _point(self, activation: Activation) -> Point:
        layout = self.layout
        point = layout.features if activation.layer is None else find(self.model, activation.layer)
        if point is None:
            raise NotApplicable(layout.lack)
        if point not in layout.shapes:
            raise ValueError(
                f"The layer {point.path!r} does not give one row for each input when the model "
                f"predicts. Choose another, such as: {', '.join(layout.hidden)}."
            )
        return point

    def _require_keras(self) -> None:
        if not self.is_keras:
            raise NotApplicable(
                f"A {type(self.model).__name__} is not one Keras model with layers to read. "
                "Watch one of its members, or use a QuantifierMonitor."
            )


def two_sided(logits: np.ndarray) -> np.ndarray:
    """Write a single logit z on the last axis as the two classes (−z/2, z/2)."""
    return logits * np.array([-0.5, 0.5], "float32") if logits.shape[-1] == 1 else logits
