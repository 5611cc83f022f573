"""The compiled passes of one model, which all its monitors and detectors share."""

import threading
import weakref
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops

from uncertainty_suite import network
from uncertainty_suite.data import Source
from uncertainty_suite.features import identity
from uncertainty_suite.features.layout import Layout, kernel_and_bias, study
from uncertainty_suite.features.pooling import POOLS, pooled
from uncertainty_suite.features.signals import (
    NAMED,
    Activation,
    Layers,
    NotApplicable,
    Pool,
    Signal,
)
from uncertainty_suite.features.taps import OUTPUT, Point, Tapped, find
from uncertainty_suite.support import trees
from uncertainty_suite.support.names import lookup
from uncertainty_suite.support.trees import Tree

_BATCHES_IN_A_BLOCK = 16
_MAX_BLOCK_ROWS = 8192
_KEPT_PASSES = 32
_OTHERS = " Monitors that read only features, such as auto, mds and knn, still work."


class Tap(NamedTuple):
    """An array that a pass yields. With no point, it holds all the model's outputs."""

    point: Point | None
    pool: Pool


Forward = Callable[..., dict[Tap, Any]]


class Extractor:
    """Reads signals from a model through views of it. Get one with `Extractor.of(model)`."""

    _shared: "weakref.WeakValueDictionary[int, Extractor]" = weakref.WeakValueDictionary()

    def __init__(self, model: Any) -> None:
        if not isinstance(model, keras.Model) and not hasattr(model, "predict_quantified"):
            raise TypeError(
                f"Expected a Keras model, got {type(model).__name__}. "
                "Open a saved one with us.models.load_model(path)."
            )
        self.model = model
        self._lock = threading.RLock()
        self._marks: list[Any] | None = None
        self._layout: Layout | None = None
        self._runners: dict[Hashable, network.Runner] = {}

    @classmethod
    def of(cls, model: Any) -> "Extractor":
        """The model's extractor. It keeps its compiled passes for as long as somebody holds it."""
        return cls._shared.get(id(model)) or cls._shared.setdefault(id(model), cls(model))

    def extract(
        self,
        x: Any,
        signal: Signal = "features",
        batch_size: int | None = None,
        steps: int | None = None,
    ) -> Any:
        """One signal for all of `x`. Rows whose input holds NaN or infinity give NaN."""
        from uncertainty_suite.features.activations import extract

        return extract(self.model, x, signal, batch_size=batch_size, steps=steps)

    def gradient(self, inputs: Tree, signal: Signal, cotangent: np.ndarray) -> Tree:
        """The gradient of Σ signal · cotangent with respect to a batch of inputs."""
        from uncertainty_suite.features.probes import gradient

        return gradient(self, inputs, signal, cotangent)

    @property
    def layout(self) -> Layout:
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

    def stamp(self) -> str:
        """A value that changes when the model is trained."""
        return identity.stamp(self.model) if isinstance(self.model, keras.Model) else ""

    def check(self, signals: Iterable[Signal]) -> None:
        """Refuse unknown signals and layers. It needs no data."""
        for signal in signals:
            if isinstance(signal, Activation | Layers):
                if not callable(signal.pool):
                    lookup(signal.pool, POOLS, "pooling")
                self._require_keras()
                if not (isinstance(signal, Layers) and signal.layers == "all"):
                    for part in self.expand(signal):
                        if part.layer is not None:
                            find(self.model, part.layer)
            elif signal not in NAMED:
                raise ValueError(
                    f"Unknown signal {signal!r}. Choose from: {', '.join(NAMED)}; or, for a layer, "
                    "us.features.Activation(name)."
                )
            elif signal != "inputs":
                self._require_keras()

    def open(self, x: Any, steps: int | None = None, batch_size: int | None = None) -> Source:
        """Open `x` for this model, and study the model if it is new or its layers have changed."""
        if not isinstance(self.model, keras.Model):
            return self.model._read(x, steps, batch_size)
        source = network.read(self.model, x, steps, batch_size)
        if source.example is not None:
            with self._lock:
                network.ensure_built(self.model, source.example)
                if (marks := network.fingerprint(self.model)) != self._marks:
                    self._runners, self._plain = {}, network.Runner(self.model)
                    self._layout = study(self.model, self._plain.prepare(source.example))
                    self._marks = marks
        return source

    def block_rows(self, source: Source) -> int:
        """How many rows to handle at a time, outside the network."""
        if isinstance(self.model, keras.Model) and source.example is not None:
            return min(_BATCHES_IN_A_BLOCK * self._plain.batch_size(source), _MAX_BLOCK_ROWS)
        return max(2**26 // max(sum(x.size for x in trees.leaves(source.example)), 2**10), 1)

    def expand(self, signal: Activation | Layers) -> list[Activation]:
        """The activations that a signal stands for."""
        if isinstance(signal, Activation):
            return [signal]
        layers: Any = (self.hidden_layers or None) if signal.layers == "all" else signal.layers
        listed = [layers] if layers is None or isinstance(layers, str | int) else layers
        return [Activation(layer, signal.pool) for layer in listed]

    def taps(self, signal: Signal) -> list[Tap]:
        """The arrays that a signal is made from."""
        if isinstance(signal, Activation | Layers):
            return [Tap(self._point(part), part.pool) for part in self.expand(signal)]
        if signal == "inputs":
            return []
        layout = self.layout
        if signal in ("features", "outputs"):
            return self.taps(Activation(None)) if signal == "features" else [Tap(None, "mean")]
        if signal in ("predicted", "classes") and layout.link is None:
            return []
        if layout.link is None or (signal == "logits" and layout.logits is None):
            raise NotApplicable(layout.lack + (_OTHERS if layout.features else ""))
        if signal == "probs" and layout.link == "sigmoid" and layout.units > 1:
            raise NotApplicable(
                "The model's sigmoids are not one distribution over classes." + _OTHERS
            )
        return [Tap(layout.logits or OUTPUT, "flat")]

    def usual_signals(self) -> list[str]:
        """The logits and features, where the model has them. One compiled pass yields both."""
        return ["predicted", "features"] if self.layout.features else ["predicted"]

    def run(
        self, inputs: Tree, taps: Sequence[Tap], batch_size: int | None = None
    ) -> dict[Tap, np.ndarray]:
        """One forward pass over a block of inputs."""
        usual = [tap for signal in self.usual_signals() for tap in self.taps(signal)]
        taps = tuple(dict.fromkeys([*usual, *taps]))

        def forward_pass(forward: Forward, batch: Tree) -> list[Any]:
            return list(forward(batch).values())

        return dict(
            zip(taps, self.apply(forward_pass, taps, inputs, batch_size=batch_size), strict=True)
        )

    def apply(
        self,
        function: Callable[..., Tree],
        taps: tuple[Tap, ...],
        inputs: Tree,
        per_row: Sequence[np.ndarray] = (),
        scalars: Sequence[float] = (),
        batch_size: int | None = None,
    ) -> Tree:
        """Run `function(forward, batch, *per_row, *scalars)`, compiled once, over the inputs.

        `forward(batch, replace=None)` gives the tensor of each tap.
        """
        with self._lock:
            key = function.__code__, taps
            runner = self._runners.pop(key, None) or self._compile(function, taps)
            self._runners = dict([*self._runners.items(), (key, runner)][-_KEPT_PASSES:])
        rows = trees.count_rows(inputs)
        size = batch_size or self.batch_size(inputs)
        size = min(size, 1 << max(rows - 1, 0).bit_length())

        def one(start: int) -> Tree:
            batch, extra = trees.take_rows((inputs, per_row), slice(start, start + size))
            count = trees.count_rows(batch)
            if extra:
                batch, extra = trees.map_leaves(
                    lambda x: network.inputs.pad_rows(x, size), (batch, extra)
                )
            found = runner(batch, *extra, *map(np.float32, scalars), pad_to=size)
            return trees.take_rows(found, slice(count))

        return trees.join_rows(map(one, range(0, max(rows, 1), size)), rows)

    def batch_size(self, inputs: Tree) -> int:
        """How many of these inputs one pass should take."""
        return self._plain.batch_size(Source(inputs))

    def _compile(self, function: Callable[..., Tree], taps: tuple[Tap, ...]) -> network.Runner:
        tapped = Tapped(self.model, [tap.point for tap in taps if tap.point])
        channels_first = self.layout.channels_first

        def forward(batch: Tree, replace: Any = None) -> dict[Tap, Any]:
            outputs, seen = tapped(batch, replace)

            def read(tap: Tap) -> Any:
                tensors = [seen[tap.point]] if tap.point else keras.tree.flatten(outputs)
                rows = [pooled(tensor, tap.pool, channels_first) for tensor in tensors]
                return rows[0] if len(rows) == 1 else ops.concatenate(rows, axis=1)

            return {tap: read(tap) for tap in taps}

        return network.Runner(self.model, lambda *args: function(forward, *args))

    def _point(self, activation: Activation) -> Point:
        layout = self.layout
        point = layout.features if activation.layer is None else find(self.model, activation.layer)
        if point is None:
            raise NotApplicable(layout.lack)
        if point not in layout.shapes:
            raise ValueError(
                f"The layer {point.path!r} is not called when the model predicts. "
                f"Choose another, such as: {', '.join(layout.hidden)}."
            )
        return point

    def _require_keras(self) -> None:
        if not isinstance(self.model, keras.Model):
            raise NotApplicable(
                f"A {type(self.model).__name__} is not one Keras model with layers to read. "
                "Watch one of its members, or use a QuantifierMonitor."
            )


def two_sided(logits: Any) -> Any:
    """Write a single logit z on the last axis as the two classes (−z/2, z/2)."""
    return logits * np.float32([-0.5, 0.5]) if logits.shape[-1] == 1 else logits
