"""The second law: find the noise that training had, by running a view in training mode.

Keras's own noise layers are known by their class. Any other code is watched: whatever draws random
numbers, or gives two results for one input, is a source of noise. A call of a layer is *live* if
training would make it in training mode, and *frozen* if it is given `training=False`.
"""

import inspect
from collections import Counter, deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import keras

from uncertainty_suite.core import trees
from uncertainty_suite.core.trees import Tree
from uncertainty_suite.engine import backend, closures, internals, routes
from uncertainty_suite.engine.network import Network
from uncertainty_suite.engine.randomness import Effects, PythonGenerators, Watcher
from uncertainty_suite.engine.views import override, pin_training, view, wrap_call

NOISE_LAYERS = (
    keras.layers.Dropout,
    keras.layers.AlphaDropout,
    keras.layers.GaussianDropout,
    keras.layers.GaussianNoise,
)


@dataclass
class Observation:
    """What training mode shows of a model's layers, by their ids.

    Attributes:
        effects: For each layer whose own code is random, how it draws.
        frozen: The layers that training only ever calls with `training=False`.
        partly_frozen: For a layer that is called both ways, whether each call is live.
        failures: The errors of the layers that cannot run in training mode on these inputs.
    """

    effects: dict[int, Effects] = field(default_factory=dict)
    frozen: set[int] = field(default_factory=set)
    partly_frozen: dict[int, list[bool]] = field(default_factory=dict)
    failures: dict[int, str] = field(default_factory=dict)


def observe(network: Network) -> Observation:
    """Run the network's example in training mode, unless its layers leave nothing to find."""
    flags = {id(layer): _flags_in(layer) for layer in network.layers}
    is_plain = not any(flags.values()) and not any(map(closures.has_own_code, network.layers))
    if network.example is None or is_plain:
        return Observation()
    return _Observer(network, flags).run()


def is_noise_layer(layer: keras.Layer) -> bool:
    """Whether the layer's kind alone says that it adds noise."""
    if hasattr(layer, "use_for_sampling"):
        return bool(layer.use_for_sampling) or has_seeds(layer)
    if isinstance(layer, keras.layers.GaussianNoise):
        return layer.stddev > 0
    if isinstance(layer, NOISE_LAYERS):
        return layer.rate > 0
    if is_recurrent_cell(layer):
        return layer.dropout > 0 or layer.recurrent_dropout > 0
    if isinstance(layer, keras.layers.Attention):
        return layer.dropout > 0
    return not _takes_flag(layer) and has_seeds(layer)  # it draws in inference too


def is_augmentation(layer: keras.Layer) -> bool:
    """Whether it is a preprocessing layer of Keras or of one of its libraries."""
    return any(".layers.preprocessing" in kind.__module__ for kind in type(layer).__mro__)


def is_recurrent_cell(layer: keras.Layer) -> bool:
    """Whether `layer` is one of the cells that draw their own dropout masks."""
    return hasattr(layer, "get_recurrent_dropout_mask")


def has_seeds(layer: keras.Layer) -> bool:
    """Whether the layer itself holds a seed generator."""
    return bool(internals.seed_generators(layer))


def freeze_torch_statistics(copy: keras.Layer) -> None:
    """Keep the normalising modules of a view's `TorchModuleWrapper` in inference mode."""
    for module in internals.with_modules(copy)[1:]:
        if hasattr(module, "running_mean"):
            override(module, training=False, train=lambda mode=True: None)


def _takes_flag(layer: keras.Layer) -> bool:
    return "training" in inspect.signature(layer.call).parameters


def _flags_in(layer: keras.Layer) -> dict[int, list[bool | None]]:
    """For the layers of a graph that the user called with `training=`, the flag of each call.

    Up to 3.15, Keras wrote each layer's default into graphs and files, so that does not count.
    """
    given: dict[int, list[Any]] = {}
    for node in internals.nodes(graph) if (graph := internals.graph_of(layer)) else ():
        flag = node.arguments.kwargs.get("training")
        if flag is not None:
            own = inspect.signature(node.operation.call).parameters.get("training")
            flag = None if own is not None and own.default is flag else flag
        given.setdefault(id(node.operation), []).append(flag)
    return {key: flags for key, flags in given.items() if set(flags) != {None}}


@dataclass
class _Call:
    """A layer that is running.

    Attributes:
        live: Whether training would have it in training mode.
        training: Whether it is in that mode now.
        inner: The arguments and outputs of the calls that it has made.
        counts: How often it has called each layer.
        replay: While its own code runs a second time, the inner results still to hand back.
    """

    layer: keras.Layer | None
    live: bool = True
    training: bool = True
    effects: Effects = field(default_factory=Effects)
    inner: list[tuple[Tree, Tree]] = field(default_factory=list)
    counts: Counter[int] = field(default_factory=Counter)
    replay: deque[tuple[Tree, Tree]] | None = None


class _Observer:
    """Runs the user's code in training mode, and Keras's layers in inference mode."""

    def __init__(self, network: Network, flags: dict[int, dict[int, list[Any]]]) -> None:
        self._network, self._flags = network, flags
        self._tolerance = routes.tolerance_of(network.model) / 100
        self._seen, self._live = Observation(), set[int]()
        self._calls: dict[int, list[bool]] = {}  # whether each call was live, under a live parent
        self._stack = [_Call(None)]
        self._watcher = Watcher()
        self._context: Any = None

    def run(self) -> Observation:
        network = self._network
        network.require_route()
        copy = view(network.model, self._customise)
        prepared = network.prepare(network.example)
        with self._watcher, internals.call_context(training=True) as self._context:
            network.route.forward(copy)(backend.to_tensors(prepared))
        self._seen.frozen -= self._live
        self._seen.partly_frozen = {k: v for k, v in self._calls.items() if len(set(v)) == 2}
        return self._seen

    def _customise(self, layer: keras.Layer, copy: keras.Layer) -> None:
        is_watched = closures.has_own_code(layer) and internals.graph_of(layer) is None
        if is_watched:
            pin_training(copy, lambda: self._stack[-1].training)
            freeze_torch_statistics(copy)
        wrap_call(copy, partial(self._call, layer, is_watched))

    def _call(
        self, layer: keras.Layer, is_watched: bool, call: Any, /, *args: Any, **kwargs: Any
    ) -> Tree:
        parent = self._stack[-1]
        if parent.replay is not None:
            arguments, outputs = parent.replay.popleft()
            parent.effects.in_python |= self._differ(arguments, (args, kwargs))
            return outputs
        live = self._is_live(layer, parent)
        (self._live if live else self._seen.frozen).add(id(layer))
        if parent.live:
            self._calls.setdefault(id(layer), []).append(live)
        current = _Call(layer, live, training=live and is_watched)
        parent.effects.add(self._watcher.take())
        self._stack.append(current)
        try:
            run = partial(self._with_flag, live, partial(call, *args, **kwargs))
            outputs = (
                self._watch(current, partial(_in_python, current, run)) if is_watched else run()
            )
        finally:
            self._stack.pop()
            self._watcher.take()
            self._context.training = parent.live  # Keras would let the flag leak to later layers
        if parent.training:
            parent.inner.append(((args, kwargs), outputs))
        return outputs

    def _is_live(self, layer: keras.Layer, parent: _Call) -> bool:
        if not parent.training or parent.layer is None:
            flags = self._flags.get(id(parent.layer), {}).get(id(layer), [None])
            flag = flags[parent.counts[id(layer)] % len(flags)]
            parent.counts[id(layer)] += 1
            return parent.live if flag is None else flag
        return self._context.training is not False

    def _with_flag(self, live: bool, call: Callable[[], Tree]) -> Tree:
        self._context.training = live
        return call()

    def _watch(self, current: _Call, run: Callable[[], Tree]) -> Tree:
        """Run a layer's own code, and note whether it is random.

        If it was not seen to draw, it runs again, with the layers inside it giving their first
        results. Any difference must then come from its own code.
        """
        key = id(current.layer)
        try:
            outputs = run()
        except Exception as error:  # it may need labels, say
            if not current.training:
                raise
            current.training = False
            outputs = run()
            self._seen.failures[key] = _last_words(error)
        current.effects.add(self._watcher.take())
        if current.training and not current.effects.drew:
            current.replay = deque(current.inner)
            with suppress(Exception):  # the inner results of a traced loop cannot be replayed
                differs = self._differ(outputs, run())
                current.effects.in_python |= differs
        if current.effects.drew:
            self._seen.effects.setdefault(key, Effects()).add(current.effects)
            self._live.add(key)
        elif not current.live and _takes_flag(current.layer) and has_seeds(current.layer):
            self._seen.effects.setdefault(key, Effects())
        return outputs

    def _differ(self, first: Tree, second: Tree) -> bool:
        def numbers(values: Tree) -> list[Any]:
            tensors = filter(keras.ops.is_tensor, keras.tree.flatten(values))
            return [trees.to_numpy(x) for x in tensors if backend.is_concrete(x)]

        return not routes.agree(numbers(first), numbers(second), self._tolerance)


def _in_python(current: _Call, run: Callable[[], Tree]) -> Tree:
    """`run()`, noting draws from Python's and NumPy's generators, which may leave no other sign.

    Other threads use those too, so only code that says "random" is suspected.
    """
    if "random" not in closures.names_used(current.layer):
        return run()
    with PythonGenerators() as generators:
        outputs = run()
    current.effects.in_python |= generators.moved and current.replay is not None
    return outputs


def _last_words(error: Exception) -> str:
    """The error's own message, without the lines that Keras wraps around it."""
    lines = str(error).partition("\n\nArguments received")[0].strip().splitlines() or [""]
    return lines[-1].replace("\x1b[1m", "").replace("\x1b[0m", "")
