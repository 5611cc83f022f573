"""Draw samples from a model that is never touched."""

import threading
from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops

from uncertainty_suite.core import trees
from uncertainty_suite.core.trees import Tree
from uncertainty_suite.data.source import KERAS_BATCH_SIZE
from uncertainty_suite.engine import backend, closures, padding, programs, routes, sizes, switching
from uncertainty_suite.engine.network import Network
from uncertainty_suite.engine.noise import RowKeys, Tensor, key_of
from uncertainty_suite.engine.observation import Observation, is_recurrent_cell, observe
from uncertainty_suite.engine.passes import Pass, Plan
from uncertainty_suite.engine.programs import Started
from uncertainty_suite.engine.randomness import Watcher, spare_generator
from uncertainty_suite.engine.selection import Choice, NoiseSources, noise_sources
from uncertainty_suite.engine.views import all_layers, view, walk, wrap_call
from uncertainty_suite.quantifiers.base import NoNoiseError
from uncertainty_suite.quantifiers.reduction import Reduction

_BUILT_IN_RNNS = (keras.layers.LSTM, keras.layers.GRU, keras.layers.SimpleRNN)
_MOST_BUDGETS = 4  # in one activation; past this, the samples of an input take several passes
_TRIES_FOR_RARE_NOISE = 512


class Drawn(NamedTuple):
    """Samples `(inputs, samples, ...)`, the point prediction, and the outputs' padding masks.

    The first two are None unless they were asked for.
    """

    samples: Tree
    point: Tree
    padding: list[Any]


class Sampler:
    """Runs a network with its noise on, through a view. Get one with `Sampler.of`.

    Attributes:
        sources: What is sampled, and what is not.
    """

    def __init__(self, network: Network, choice: Choice, finds_noise: bool) -> None:
        for layer in network.layers:
            if getattr(layer, "stateful", False):
                raise ValueError(
                    f"The layer {layer.name!r} is stateful, and samples cannot share one state. "
                    "Build the model with stateful=False, load its weights, and pass whole "
                    "sequences."
                )
        network.require_route()
        spare_generator()
        self._network, self._route, self._finds_noise = network, network.route, finds_noise
        self._seen = observe(network) if finds_noise else Observation()
        self.sources = noise_sources(network.model, choice, self._seen)
        self._sampled = set(map(id, self.sources.sampled.values()))
        self._copies: dict[int, keras.Layer] = {}
        self._random: set[int] = set()
        self._custom_parents: dict[int, set[int]] = {}  # with all layers inside each
        self._pass: Pass
        self._lock = threading.RLock()  # tracing keeps its state here and on the view's layers
        self._plans: dict[tuple[int, ...], Plan] = {}
        self._has_shown_noise = False
        view(network.model, self._customise)
        self._drawn_in_python = [
            path
            for path, layer in self.sources.sampled.items()
            if id(layer) in self._seen.effects and self._seen.effects[id(layer)].in_python
        ]
        self.program = network.compile(self._function, eager=bool(self._drawn_in_python))

    @classmethod
    def of(cls, network: Network, choice: Choice, finds_noise: bool = True) -> "Sampler":
        """The one sampler of a network, which has opened some input, for this choice of layers."""
        key = "sampler", choice, finds_noise
        return network.cached(key, lambda: cls(network, choice, finds_noise))

    def plan(self, example: Tree) -> Plan:
        """How to run inputs like `example`, a prepared batch."""
        key = sizes.size_class(example)
        if key in self._plans:
            return self._plans[key]
        with backend.weights_lock(self._network.model), self._lock:
            if key not in self._plans:
                self._plans[key] = self._verified(self._plan_all(example), example)
            return self._plans[key]

    def sources_reached(self, example: Tree) -> NoiseSources:
        """`sources`, in which a layer that is never called counts as skipped."""
        drawn, sampled = self.plan(example).drawn, self.sources.sampled
        idle = {path for path, layer in sampled.items() if id(layer) not in drawn}
        return NoiseSources(
            {path: layer for path, layer in sampled.items() if path not in idle},
            self.sources.skipped | dict.fromkeys(sorted(idle), "no prediction passes through it"),
        )

    def require_noise(self, example: Tree) -> None:
        """Refuse a model whose samples would all be the same, and so look certain."""
        drawn, sampled = self.plan(example).drawn, ", ".join(self.sources.sampled)
        if drawn - self._seen.effects.keys() or (drawn and self._shows_noise()):
            return
        found = f"never calls {sampled}" if sampled else "has none"
        found = f"draws in {sampled}, to no effect on these inputs" if drawn else found
        skipped = [f"{path} is left out, as {why}. " for path, why in self.sources.skipped.items()]
        raise NoNoiseError(
            "Nothing in this model is random, so all samples would be the same: sampling needs "
            f"a layer that adds noise in training, and the model {found}. {''.join(skipped[:3])}"
            "Train it with dropout, use an ensemble, or use a point quantifier such as "
            "'softmax_entropy' (not 'entropy', which reads samples) or 'max_softmax'. For a "
            "regressor, ConformalRegressor(model=) gives intervals, and a GaussianHead a spread."
        )

    def rarest_event(self) -> float:
        """The least chance with which some unit is dropped, or kept."""
        layers = self.sources.sampled.values()
        dropping = (x for x in layers if not isinstance(x, keras.layers.GaussianDropout))
        names = ("rate", "dropout", "recurrent_dropout")
        rates = [getattr(layer, name, None) for layer in dropping for name in names]
        chances = (min(x, 1 - x) for x in rates if isinstance(x, float) and 0 < x < 1)
        return min(chances, default=0.5)

    def batch_size(self, example: Tree, num_samples: int) -> int:
        """How many inputs like `example` to take at a time."""
        if self._route.keeps_batches:
            return KERAS_BATCH_SIZE
        plan = self.plan(example)
        per_pass = self._samples_per_pass(plan, 1, num_samples)
        return sizes.rows_for_samples(plan.once_width, plan.sample_width * max(per_pass, 1))

    def fits_on_device(self, example: Tree, rows: int, num_samples: int) -> bool:
        """Whether all samples of a batch can be scored at once. The host scores them in stripes."""
        elements = self.plan(example).output_width * rows * num_samples
        return elements <= _MOST_BUDGETS * sizes.element_budget()

    def draw(
        self,
        batch: Tree,
        key: np.ndarray,
        rows: np.ndarray | None,
        samples: range,
        point: bool = False,
        pad_to: int | None = None,
    ) -> Drawn:
        """Run a prepared batch.

        The noise depends on `key`, on the numbers of the `samples`, and on the `rows` that the
        batch has in the whole input. Without `rows`, all rows get the same masks.
        """
        size, one_pass = self._passes(batch, key, rows, samples, point, pad_to)
        first = one_pass(0).result()
        if size == len(samples):
            return first
        drawn = trees.map_leaves(
            lambda x: np.empty((len(x), len(samples), *x.shape[2:]), x.dtype), first.samples
        )
        for start in range(0, len(samples), size):
            part = (one_pass(start).result() if start else first).samples
            for whole, piece in zip(trees.leaves(drawn), trees.leaves(part), strict=True):
                whole[:, start : start + size] = piece[:, : len(samples) - start]
        return first._replace(samples=drawn)

    def start(
        self,
        batch: Tree,
        key: np.ndarray,
        rows: np.ndarray | None,
        samples: range,
        point: bool = False,
        pad_to: int | None = None,
        reduction: Reduction | None = None,
    ) -> Started:
        """`draw`, but the samples stay on the device, where they may go through a `reduction`."""
        size, one_pass = self._passes(batch, key, rows, samples, point, pad_to)
        if size == len(samples):
            return one_pass(0, reduction)
        first, *others = (one_pass(start).tensors for start in range(0, len(samples), size))
        joined = trees.map_leaves(
            lambda *parts: ops.concatenate(parts, axis=1)[:, : len(samples)],
            *(each.samples for each in (first, *others)),
        )
        drawn = first._replace(samples=joined)
        tensors = self.reduce(drawn, reduction).tensors if reduction else drawn
        return Started(tensors, trees.count_rows(batch))

    def reduce(self, drawn: Drawn, reduction: Reduction) -> Started:
        """Start a reduction of samples that several passes have left on the device."""
        count = trees.leaves(drawn.samples)[0].shape[1]
        program = self._network.program((reduction, count), lambda: lambda x: reduction(*x))
        return program.start(drawn, pad_to=trees.count_rows(drawn))

    def tracer(
        self, example: Tree, num_samples: int, point: bool, shared: bool
    ) -> Callable[[Tree, Tensor], Drawn]:
        """`draw` for the first batch of a call, on raw tensors like `example` and a key.

        No numbers can be checked inside a trace, so the plan is made now. The view is made anew
        if the model has changed by then, as it does when its file is loaded.
        """
        if self._drawn_in_python and num_samples:
            raise ValueError(
                f"The noise of {', '.join(self._drawn_in_python)} comes from NumPy or Python, "
                "which no graph can hold. Draw it with keras.random, or pass it to exclude=."
            )
        plan, version = self.plan(self._network.prepare(example)), self._network.structure_key()
        size = 1 if plan.batch_noise else max(num_samples, 1)
        keys_of = RowKeys.shared if shared else RowKeys.of

        def trace(inputs: Tree, key: Tensor) -> Drawn:
            nonlocal version
            key = ops.convert_to_tensor(key, "int32")
            rows = ops.arange(ops.shape(trees.leaves(inputs)[0])[0], dtype="int32")
            all_keys = [keys_of(key, rows, start, size) for start in range(0, num_samples, size)]
            with self._lock:
                if version != (version := self._network.structure_key()):
                    view(self._network.model, self._customise)
                return self._run(self._route.exported(inputs), all_keys, size, point, plan)

        return trace

    def _passes(
        self,
        batch: Tree,
        key: np.ndarray,
        rows: np.ndarray | None,
        samples: range,
        point: bool,
        pad_to: int | None,
    ) -> tuple[int, Callable[..., Started]]:
        """The samples in each pass, and a function that starts the pass from a given sample on."""
        count = trees.count_rows(batch)
        size = self._samples_per_pass(self.plan(batch), pad_to or count, len(samples))
        numbers = np.zeros(count, np.int32) if rows is None else rows.astype(np.int32)
        settings = {"shapes": sizes.size_class(batch), "samples": size, "shared": rows is None}

        def one_pass(start: int, reduction: Reduction | None = None) -> Started:
            words = np.array([*key, samples.start + start], np.int32)
            return self.program.start(
                (batch, numbers),
                words,
                pad_to=pad_to,
                point=point and not start,
                reduction=reduction,
                **settings,
            )

        return size, one_pass

    def _function(
        self,
        numbered: Tree,
        words: Tensor,
        shapes: tuple[int, ...],
        samples: int,
        point: bool,
        shared: bool,
        reduction: Reduction | None,
    ) -> Tree:
        inputs, rows = numbered
        keys_of = RowKeys.shared if shared else RowKeys.of
        all_keys = [keys_of(words, rows, words[2], samples)] if samples else []
        plan = self._plans[shapes]
        if samples * plan.sample_work > plan.once_work:
            programs.worth_fusing()
        drawn = self._run(inputs, all_keys, samples, point, plan)
        return programs.fused(reduction)(*drawn) if reduction else drawn

    def _run(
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
        with self._lock:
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

    def _plan_all(self, example: Tree) -> Plan:
        """Reach the dropout behind `if training:`, with as few layers in training mode as will do.

        A layer stays off if that would change the model's outputs, as an auxiliary head does.
        """
        plan, parents = self._plan(example, set()), self._custom_parents
        for parent in sorted(parents, key=lambda parent: len(parents[parent])):  # innermost first
            if (parents[parent] & self._sampled) - plan.drawn:
                gates = {parent} | {
                    inner
                    for inner in parents[parent] & set(parents)
                    if (parents[inner] & self._sampled) - plan.drawn
                }
                opened = self._plan(example, plan.training | gates)
                if opened.drawn > plan.drawn and opened.output_shapes == plan.output_shapes:
                    plan = opened
        return plan

    def _plan(
        self, example: Tree, training: set[int], unshared: Collection[int] = (), noisy: bool = True
    ) -> Plan:
        """The plan with these layers in training mode."""
        plan = Plan(
            training=training, unshared=set(unshared), partly_frozen=self._seen.partly_frozen
        )

        def probe(inputs: Tree) -> None:
            zeros = ops.zeros(sizes.PROBE_ROWS, "int32")
            keys = RowKeys(zeros, zeros) if noisy else None
            samples = self._run(inputs, [keys], 1, False, plan, planning=True).samples
            plan.output_shapes = trees.map_leaves(lambda x: str(x.shape), samples)

        self._network.trace(probe, example)
        if plan.unshared != set(unshared):  # the widths were taken as if those were shared
            return self._plan(example, training, plan.unshared, noisy)
        return plan

    def _verified(self, plan: Plan, example: Tree) -> Plan:
        """The plan, or a slower one, whose passes give the model's outputs with the noise off."""
        network = self._network
        if self._plans or not any(map(closures.has_own_code, network.layers)):
            return replace(plan, enters_graphs=all(x.enters_graphs for x in self._plans.values()))
        if self._seen.effects and plan.drawn & self._seen.effects.keys():
            usual = self._plan(example, set(), plan.unshared, noisy=False).output_shapes
            if plan.output_shapes != usual:
                raise ValueError(
                    f"Expected outputs of the shapes {usual}, but with its noise on the model "
                    f"gives {plan.output_shapes}. Move the noise into a layer of its own, or leave "
                    f"out with exclude= one of: {', '.join(self.sources.sampled)}."
                )
        if self._route.is_random or self._route.keeps_batches or not plan.drawn:
            return plan
        rows, tolerance = network.prepare(network.example), routes.tolerance_of(network.model)
        for candidate in (plan, replace(plan, enters_graphs=False)):
            with Watcher():
                found = self._run(backend.to_tensors(rows), [], 1, True, candidate).point
            found = network.finish(network.example, trees.map_leaves(trees.to_numpy, found))
            if network.example_outputs is None or routes.agree(
                found, network.example_outputs, tolerance
            ):
                return candidate
        raise ValueError(
            f"With its noise off, {network.model.name!r} gives other outputs when it is sampled "
            "than its predict gives, so the samples could not be trusted. Give its random layers "
            "a training argument, and let them change nothing where it is False."
        )

    def _shows_noise(self) -> bool:
        """Whether samples of the example differ. Code may draw numbers, and have a rate of 0."""
        if not self._has_shown_noise:
            rows = self._network.prepare(self._network.example)
            draws = (
                trees.leaves(self.draw(rows, key_of(0), None, range(each, each + 1)).samples)
                for each in range(_TRIES_FOR_RARE_NOISE)
            )
            first = next(draws)
            self._has_shown_noise = any(not routes.agree(first, other, 0) for other in draws)
        return self._has_shown_noise

    def _samples_per_pass(self, plan: Plan, rows: int, num_samples: int) -> int:
        """Noise that a batch has in common differs only between passes, so each sample gets one."""
        fitting = _MOST_BUDGETS * sizes.element_budget() // max(1, round(plan.sample_width * rows))
        most = 1 if plan.batch_noise else max(1, fitting)
        passes = -(-num_samples // most)
        return passes and -(-num_samples // passes)

    def _customise(self, layer: keras.Layer, copy: keras.Layer) -> None:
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
        if type(layer) in _BUILT_IN_RNNS and not backend.on_accelerator():  # which has cuDNN
            wrap_call(copy, lambda call, *args, **kwargs: programs.fused(call)(*args, **kwargs))
        wrap_call(copy, lambda *args, **kwargs: self._pass.intercept(layer, *args, **kwargs))
