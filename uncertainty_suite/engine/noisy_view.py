"""A view of a model with its noise switched on, and the plans for passes through it."""

import threading
from collections.abc import Collection
from dataclasses import replace
from typing import Any, NamedTuple

import keras
from keras import ops

from uncertainty_suite.core import trees
from uncertainty_suite.core.trees import Tree
from uncertainty_suite.engine import backend, closures, padding, programs, routes, sizes, switching
from uncertainty_suite.engine.network import Network
from uncertainty_suite.engine.noise import RowKeys, Tensor
from uncertainty_suite.engine.observation import Observation, is_recurrent_cell
from uncertainty_suite.engine.passes import Pass, Plan
from uncertainty_suite.engine.randomness import Watcher
from uncertainty_suite.engine.selection import NoiseSources
from uncertainty_suite.engine.views import all_layers, view, walk, wrap_call

_BUILT_IN_RNNS = (keras.layers.LSTM, keras.layers.GRU, keras.layers.SimpleRNN)


class Drawn(NamedTuple):
    """Samples `(inputs, samples, ...)`, the point prediction, and the outputs' padding masks.

    The first two are None unless they were asked for.
    """

    samples: Tree
    point: Tree
    padding: list[Any]


class NoisyView:
    """A view in which the sampled layers draw their noise from the keys of the running pass.

    Args:
        sources: The layers to sample.
        seen: What training mode has shown of the model.
        finds_noise: The convention of that name; False for files of format version 1.

    Attributes:
        lock: Hold it while tracing, which keeps its state here and on the view's layers.
    """

    def __init__(
        self, network: Network, sources: NoiseSources, seen: Observation, finds_noise: bool
    ) -> None:
        self._network, self._route, self._finds_noise = network, network.route, finds_noise
        self._sources, self._seen = sources, seen
        self._sampled = set(map(id, sources.sampled.values()))
        # These three go by the ids of the model's own layers.
        self._copies: dict[int, keras.Layer] = {}
        self._random: set[int] = set()  # sampled, or with a sampled layer inside
        self._custom_parents: dict[int, set[int]] = {}  # users' layers, with all those inside each
        self._pass: Pass
        self.lock = threading.RLock()
        self.rebuild()

    def rebuild(self) -> None:
        """Copy the model's layers as they are now."""
        view(self._network.model, self._customise)

    def plan(self, example: Tree, earlier: Plan | None) -> Plan:
        """Plan for inputs like `example`. Only the first plan is checked; later ones follow it."""
        plan = self._plan_reaching_all_noise(example)
        if earlier is None:
            return self._verified(plan, example)
        return replace(plan, enters_graphs=earlier.enters_graphs)

    def run(
        self,
        inputs: Tree,
        all_keys: list[Any],
        size: int,
        point: bool,
        plan: Plan,
        planning: bool = False,
    ) -> Drawn:
        """A pass of `size` samples for each of `all_keys`, and one without noise if `point`."""
        entered = self._route.enter(inputs)
        with self.lock:
            self._pass = current = Pass(self._route, self._copies, self._random, plan, planning)
            parts = []
            for keys in all_keys:
                for copy in filter(is_recurrent_cell, self._copies.values()):
                    copy.reset_dropout_mask()
                    copy.reset_recurrent_dropout_mask()
                parts.append(current.run(entered, size, keys))
            outputs = current.run(entered, 1, None) if point else None
        marked = (outputs, 1) if point else (parts[0], size)
        masks = padding.of_outputs(self._network.model, entered, *marked)

        def by_input(*passes: Tensor) -> Tensor:
            stacked = [ops.reshape(x, (-1, size, *ops.shape(x)[1:])) for x in passes]
            return stacked[0] if len(stacked) == 1 else ops.concatenate(stacked, axis=1)

        return Drawn(trees.map_leaves(by_input, *parts) if parts else None, outputs, masks)

    def _plan_reaching_all_noise(self, example: Tree) -> Plan:
        """A plan that also reaches dropout which a custom layer calls only under `if training:`.

        As few layers as possible are put in training mode. A layer stays in inference mode if
        training mode would change the shapes of the outputs, as an auxiliary head does.
        """
        plan, parents = self._trace_plan(example, set()), self._custom_parents
        for parent in sorted(parents, key=lambda parent: len(parents[parent])):  # innermost first
            if (parents[parent] & self._sampled) - plan.drawn:
                switched = {parent} | {
                    inner
                    for inner in parents[parent] & set(parents)
                    if (parents[inner] & self._sampled) - plan.drawn
                }
                opened = self._trace_plan(example, plan.training | switched)
                if opened.drawn > plan.drawn and opened.output_shapes == plan.output_shapes:
                    plan = opened
        return plan

    def _trace_plan(
        self, example: Tree, training: set[int], unshared: Collection[int] = (), noisy: bool = True
    ) -> Plan:
        """Trace the shapes of one pass, with the layers of these ids in `training` mode."""
        plan = Plan(
            training=training, unshared=set(unshared), partly_frozen=self._seen.partly_frozen
        )

        def probe(inputs: Tree) -> None:
            zeros = ops.zeros(sizes.PROBE_ROWS, "int32")
            keys = RowKeys(zeros, zeros) if noisy else None
            samples = self.run(inputs, [keys], 1, False, plan, planning=True).samples
            plan.output_shapes = trees.map_leaves(lambda x: str(x.shape), samples)

        self._network.trace(probe, example)
        if plan.unshared != set(unshared):  # the widths were taken as if those were shared
            return self._trace_plan(example, training, plan.unshared, noisy)
        return plan

    def _verified(self, plan: Plan, example: Tree) -> Plan:
        """Check that, with the noise off, a pass gives what `predict` gives.

        If it does not, a slower plan that shares less work is tried, and then the model is refused.
        """
        network = self._network
        if not any(map(closures.has_own_code, network.layers)):
            return plan
        if self._seen.effects and plan.drawn & self._seen.effects.keys():
            usual = self._trace_plan(example, set(), plan.unshared, noisy=False).output_shapes
            if plan.output_shapes != usual:
                raise ValueError(
                    f"Expected outputs of the shapes {usual}, but with its noise on the model "
                    f"gives {plan.output_shapes}. Move the noise into a layer of its own, or leave "
                    f"out with exclude= one of: {', '.join(self._sources.sampled)}."
                )
        if self._route.is_random or self._route.depends_on_batch or not plan.drawn:
            return plan
        rows, tolerance = network.prepare(network.example), routes.tolerance_of(network.model)
        for candidate in (plan, replace(plan, enters_graphs=False)):
            with Watcher():
                found = self.run(backend.to_tensors(rows), [], 1, True, candidate).point
            found = network.finish(network.example, trees.map_leaves(trees.to_numpy, found))
            known = network.example_outputs
            if known is None or routes.agree(found, known, tolerance):
                return candidate
            # The model may have been trained since those outputs were noted.
            if routes.agree(found, routes.outputs_now(network.model, network.example), tolerance):
                return candidate
        raise ValueError(
            f"With its noise off, {network.model.name!r} gives other outputs when it is sampled "
            "than its predict gives, so the samples could not be trusted. Give its random layers "
            "a training argument, and let them change nothing where it is False."
        )

    def _customise(self, layer: keras.Layer, copy: keras.Layer) -> None:
        """Set up the view's `copy` of one layer for sampling."""

        def running() -> Pass:
            return self._pass

        self._copies[id(layer)] = copy
        inside = [x for _, x in walk(layer, borrowed=True) if id(x) in self._sampled]
        if inside or id(layer) in self._sampled:
            self._random.add(id(layer))
        if id(layer) in self._sampled:
            switching.switch_on(layer, copy, running, self._seen.effects.get(id(layer)))
        elif isinstance(layer, keras.layers.RNN) and any(map(is_recurrent_cell, inside)):
            switching.follow_the_pass(copy, running)  # its fused kernel reads its own flag
        elif inside and closures.is_users(type(layer).call):
            self._custom_parents[id(layer)] = set(map(id, all_layers(layer, borrowed=True)[1:]))
            switching.open_if_needed(layer, copy, running)
        if self._finds_noise and not all(map(is_recurrent_cell, inside)):
            if isinstance(layer, keras.layers.RNN):
                switching.count_steps(copy, running)
            elif type(layer).call is keras.layers.TimeDistributed.call:
                switching.fold_steps(layer, copy, running)
        if type(layer) in _BUILT_IN_RNNS and not backend.on_accelerator():  # a GPU has cuDNN
            wrap_call(copy, lambda call, *args, **kwargs: programs.fused(call)(*args, **kwargs))
        wrap_call(copy, lambda *args, **kwargs: self._pass.intercept(layer, *args, **kwargs))
