"""Finds the tensors of a model that each signal is made from.

Such a tensor is a *tap*: a point in the model, and the way in which its positions are pooled. For
example, "probs" and "predicted" are both made from the tap on the logits.
"""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Self

import keras
import numpy as np

from uncertainty_suite.core import trees
from uncertainty_suite.core.conventions import CURRENT, Conventions
from uncertainty_suite.core.trees import Tree
from uncertainty_suite.data import Source
from uncertainty_suite.engine import Network, heads, internals
from uncertainty_suite.engine.layout import ModelLayout, head_tensors, kernel_and_bias, study
from uncertainty_suite.engine.pooling import POOLS
from uncertainty_suite.engine.taps import OUTPUT, LayerName, Point, Tap, find, forward_of
from uncertainty_suite.features.logits import two_sided
from uncertainty_suite.features.signals import (
    NAMED,
    Activation,
    Layers,
    NotApplicable,
    Reduced,
    Signal,
)
from uncertainty_suite.models import Predictor, Request, StochasticModel
from uncertainty_suite.quantifiers import Head
from uncertainty_suite.quantifiers.arrays import Array

_NARROW = 2048
_KEPT_SIGNALS = 256
_OTHERS_STILL_WORK = " Monitors that read only features, such as auto, mds and knn, still work."


class Inspector:
    """Knows where a model's logits, features and hidden layers are, and can run it to read them.

    Of a model that is not one Keras model, such as a `LazyEnsemble`, it can only read the inputs.

    Args:
        from_logits: Whether linear outputs are logits, or else a regressor's. None asks the loss.
        handles_nan: Trust the model with NaN and infinity in its inputs.
        conventions: Those of the file that a monitor or a detector was loaded from.
    """

    def __init__(
        self,
        model: Any,
        from_logits: bool | None = None,
        handles_nan: bool = False,
        conventions: Conventions = CURRENT,
    ) -> None:
        self.is_keras = isinstance(model, keras.Model)
        if not self.is_keras and not isinstance(model, Predictor):
            raise TypeError(
                f"Expected a Keras model, got {type(model).__name__}. "
                "Open a saved one with us.models.load_model(path)."
            )
        self.model, self.from_logits = model, from_logits
        self.handles_nan, self.conventions = handles_nan, conventions
        self._layout: ModelLayout | None = None
        self._studied_as: tuple[Any, ...] = ()
        self._taps = functools.lru_cache(_KEPT_SIGNALS)(self._find_taps)

    @classmethod
    def of(
        cls,
        model: Any,
        from_logits: bool | None = None,
        handles_nan: bool = False,
        conventions: Conventions = CURRENT,
    ) -> Self:
        """The shared instance for a model and these arguments. An instance is returned as it is."""
        if isinstance(model, cls):
            return model
        known = internals.attachments(model) if isinstance(model, keras.Model) else {}
        key = (cls, id(model), from_logits, handles_nan, conventions)
        return known.get(key) or known.setdefault(key, cls(model, *key[2:]))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self).of, (self.model, self.from_logits, self.handles_nan, self.conventions)

    @property
    def network(self) -> Network:
        """The handle on the Keras model."""
        return Network.of(self.model, self.conventions.follows_predict)

    @property
    def is_studied(self) -> bool:
        """Whether the model has been shown an input, so that its `layout` is known."""
        return self.is_keras and self.network.example is not None

    @property
    def layout(self) -> ModelLayout:
        """Where the model's logits, features and hidden layers are."""
        if self._layout is None:
            self._require_keras()
            if not self.is_studied:
                raise ValueError("The model has not been shown any input yet. Call fit(x) first.")
            self.open(self.network.example)
            self.network.require_route()
        assert self._layout is not None
        return self._layout

    def decided_by(self, targets: Any) -> Self:
        """The instance whose `from_logits` is set as the loss or the targets imply, if they do."""
        if self.from_logits is not None or not self.is_studied or not self.layout.is_open:
            return self
        head = self._head(None if targets is None else trees.to_numpy(targets))
        decided = {Head.LOGITS: True, Head.VALUES: False}.get(head)
        return self.of(self.model, decided, self.handles_nan, self.conventions)

    @property
    def hidden_layers(self) -> list[str]:
        """The paths of the layers that "all" stands for: the non-linear ones before the head."""
        return self.layout.hidden

    @property
    def classes(self) -> int:
        """The number of classes; 1 if the model is no classifier."""
        return max(self.layout.units, 2) if self.layout.link else 1

    def head_weights(self, like: Array = None) -> tuple[Array, Array]:
        """The kernel `(features, classes)` and bias for which logits = features @ kernel + bias.

        They are tensors if `like` is one, and otherwise arrays.
        """
        self.taps("logits")
        if self.layout.head is None:
            raise NotApplicable(
                "The model's logits do not come straight from a Dense layer, so it has no linear "
                "head to read. Choose a monitor that needs none, such as auto, energy, mds or knn."
            )
        kernel, bias = (head_tensors if is_traced(like) else kernel_and_bias)(self.layout.head)
        return two_sided(kernel), two_sided(bias)

    def open(self, x: Any, steps: int | None = None, batch_size: int | None = None) -> Source:
        """Open `x` for this model, and study the model if it, its layers or its loss are new."""
        if not self.is_keras:
            return self.model.open_inputs(x, Request(True, False, batch_size=batch_size), steps)
        network = self.network
        source = network.open(x, steps, batch_size)
        state = network.structure_key(), network.route, getattr(self.model, "loss", None)
        if source.example is not None and state != self._studied_as:
            self._layout = None
            self._taps.cache_clear()
            if network.route.obstacle is None:  # or else only its inputs can be read
                self._layout = network.cached("layouts", lambda: study(network))[self._head()]
                self._studied_as = state
        return source

    def check(self, signals: Iterable[Signal]) -> None:
        """Refuse unknown signals and layers. It needs no data."""
        for signal in signals:
            if signal != "inputs":
                self._require_keras()
            if isinstance(signal, Reduced):
                self.check([signal.signal])
            elif isinstance(signal, Activation | Layers):
                if not callable(signal.pool) and signal.pool not in POOLS:
                    raise ValueError(
                        f"pool must be a function or one of {POOLS}, got {signal.pool!r}."
                    )
                is_all = isinstance(signal, Layers) and signal.layers == "all"
                for part in [] if is_all else self.expand(signal):
                    if part.layer is not None:
                        self._find(part.layer)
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
        first, last = (share * (len(listed) - 1) for share in signal.depth)
        places = np.linspace(first, last, min(signal.at_most or len(listed), len(listed)))
        return [Activation(listed[at], signal.pool) for at in dict.fromkeys(map(round, places))]

    def taps(self, *signals: Signal) -> list[Tap]:
        """The arrays that the signals are made from. Unknown signals are refused."""
        return [tap for signal in signals for tap in self._taps(signal)]

    def usual_taps(self) -> list[Tap]:
        """The logits and, unless very wide, the features. Each pass keeps both, to save another."""
        point = self.layout.features
        is_narrow = point is not None and max(self.layout.shapes[point], default=1) <= _NARROW
        undecided = [Tap(OUTPUT, "flat")] * (self.layout.is_open and not self.layout.link)
        return undecided + self.taps("predicted", *["features"] * is_narrow)

    def run(
        self, inputs: Tree, taps: Sequence[Tap], batch_size: int | None = None
    ) -> dict[Tap, np.ndarray]:
        """One forward pass over a block of inputs."""
        taps = list(dict.fromkeys([*self.usual_taps(), *taps]))
        found = self.apply(lambda forward, x: forward(x), taps, inputs, batch_size=batch_size)
        return dict(zip(taps, found, strict=True))

    def apply(
        self,
        function: Callable[..., Tree],
        taps: Sequence[Tap],
        inputs: Tree,
        per_row: Sequence[np.ndarray] = (),
        scalars: Sequence[float] = (),
        batch_size: int | None = None,
    ) -> Tree:
        """Run `function(forward, batch, *per_row, *scalars)` over arrays of inputs.

        It is compiled once for its code and taps, so all else that varies must be an argument.
        Given tensors, it becomes part of the program that they belong to.
        """
        network = self.network

        def build() -> Callable[..., Tree]:
            forward = forward_of(network, taps, self.layout.channels_first)
            return lambda rows, *numbers: function(forward, *rows, *numbers)

        if is_traced(inputs):
            return build()((inputs, *per_row), *scalars)
        source, program = Source(inputs), network.program((function.__code__, tuple(taps)), build)
        found = (
            program(
                (batch.inputs, *trees.take_rows(tuple(per_row), batch.rows)),
                *map(np.float32, scalars),
                pad_to=batch.pad_to,
            )
            for batch in network.batches(source, batch_size or network.batch_size(source), True)
        )
        return trees.join_rows(found, source.rows)

    def _head(self, targets: np.ndarray | None = None) -> Head:
        """What the outputs mean. The model has a layout for each possible meaning."""
        network, loss = self.network, getattr(self.model, "loss", None)
        outputs = next(iter(trees.leaves(network.example_outputs)), None)
        head = trees.leaves(network.heads(self.model))[0]
        if head is Head.UNKNOWN:  # this matters only if the outputs are not probabilities
            head = Head.VALUES if heads.is_regression_loss(loss) else Head.LINEAR
        is_count = head is Head.VALUES and heads.loss_name(loss).startswith("poisson")
        if (head is Head.LINEAR or is_count) and not self.conventions.asks_for_logits:
            is_wide = network.cached("layouts", lambda: study(network))[head].units > 1
            return Head.LOGITS if is_wide else Head.VALUES
        flat = None if outputs is None else outputs.reshape(len(outputs), -1)
        head = head.decide(self.from_logits, None, targets, flat)
        if head is Head.SIGMOID or head is Head.LINEAR:
            return head
        return Head.LOGITS if head.are_logits else Head.VALUES

    def _find(self, name: LayerName) -> Point:
        """Find a layer. In a `StochasticModel`, its path is that within the wrapped model."""
        if not isinstance(self.model, StochasticModel):
            return find(self.model, name)
        point = find(self.model, name)
        return point._replace(path=point.path.partition("/")[2])

    def _find_taps(self, signal: Signal) -> list[Tap]:
        self.check([signal])
        if isinstance(signal, Reduced):
            return self._taps(signal.signal)
        if isinstance(signal, Activation | Layers):
            skips = self.conventions.skips_padding
            return [Tap(self._point(part), part.pool, skips) for part in self.expand(signal)]
        if signal == "inputs":
            return []
        layout = self.layout
        if signal == "features":
            return self._taps(Activation(None))
        if signal == "outputs" and self.network.route.finish is not None:
            raise NotApplicable("The model's own predict changes its outputs. Move that into call.")
        if signal == "outputs":
            return [Tap(None, "mean", self.conventions.skips_padding)]
        if signal in ("predicted", "classes") and layout.link is None:
            return []
        if layout.link is None or (signal == "logits" and layout.logits is None):
            raise NotApplicable(layout.lack + (_OTHERS_STILL_WORK if layout.features else ""))
        if signal in ("probs", "log_probs") and layout.link == "sigmoid" and layout.units > 1:
            raise NotApplicable(
                "The model's sigmoids are not one distribution over classes." + _OTHERS_STILL_WORK
            )
        return [Tap(layout.logits or OUTPUT, "flat")]

    def _point(self, activation: Activation) -> Point:
        layout = self.layout
        point = layout.features if activation.layer is None else self._find(activation.layer)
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


def is_traced(values: Tree) -> bool:
    """Whether these are the tensors of a program, and not arrays on the host."""
    return any(map(keras.ops.is_tensor, trees.leaves(values)))
