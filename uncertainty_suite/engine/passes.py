"""One pass through a model that draws many samples of each input.

Everything before the first random layer is the same for all samples, so it is computed once for
each input. The rows are repeated for the samples only where noise first reaches them.
"""

import math
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import keras
from keras import ops

from uncertainty_suite.core import trees
from uncertainty_suite.core.trees import Tree
from uncertainty_suite.engine import internals, programs
from uncertainty_suite.engine.noise import RowKeys, Tensor
from uncertainty_suite.engine.randomness import Watcher
from uncertainty_suite.engine.routes import Route
from uncertainty_suite.engine.sizes import PROBE_ROWS, computed, widest

_ELEMENT_WORK = 16  # writing an element takes about as long as so many multiplications in a product


@dataclass
class Plan:
    """What a trace of the shapes, with `PROBE_ROWS` inputs and one sample, shows of a model.

    Attributes:
        once_width: Elements for each input in the widest activation that all samples share.
        sample_width: The same for the activations that each sample has for itself.
        output_width: The same for the outputs.
        once_work: Roughly the multiplications for each input that all samples share.
        sample_work: The same for the work of each sample.
        drawn: The ids of the sampled layers that did draw noise.
        fixed_outputs: The positions, among the flattened outputs, of those that no noise reaches.
        batch_noise: Whether some noise may be common to a whole batch, as noise on weights is.
        rowless: The ids of layers whose noise goes on tensors that have no leading batch axis.
        unshared: The ids of operations that cannot run once for all samples: their outputs do not
            have one row for each input, or they are random of their own accord.
        training: The ids of custom layers that reach their dropout only in training mode.
        output_shapes: The shapes of the samples, as text.
        partly_frozen: For each layer that training calls both with and without noise, whether
            each of its calls has noise.
        enters_graphs: Whether Functional models are run node by node, which shares the most work.
    """

    once_width: float = 0
    sample_width: float = 0
    output_width: float = 0
    once_work: float = 0
    sample_work: float = 0
    drawn: set[int] = field(default_factory=set)
    fixed_outputs: set[int] = field(default_factory=set)
    batch_noise: bool = False
    rowless: set[int] = field(default_factory=set)
    unshared: set[int] = field(default_factory=set)
    training: set[int] = field(default_factory=set)
    output_shapes: Tree = None
    partly_frozen: dict[int, list[bool]] = field(default_factory=dict)
    enters_graphs: bool = True


@dataclass(eq=False)
class _Once:
    """A tensor with one row for each input, which stands for that row repeated for each sample."""

    tensor: Tensor


@dataclass(eq=False)
class _Sampled:
    """A tensor with one row for each sample of each input."""

    tensor: Tensor


class Pass:
    """Runs a view of a model on `samples` rows for each input.

    Args:
        route: How the model is called.
        copies: The view's layer for the id of each of the model's layers.
        random: The ids of the layers that are sampled or have a sampled layer inside.
        plan: Filled in if `planning`, and otherwise followed.

    Attributes:
        keys: The source of noise, or None while the noise is off.
        draws: How many times noise has been drawn in this run.
        steps: Inside a recurrent layer's loop, the number of the step for each row.
    """

    def __init__(
        self,
        route: Route,
        copies: dict[int, keras.Layer],
        random: Collection[int],
        plan: Plan,
        planning: bool,
    ) -> None:
        self.plan, self.planning = plan, planning
        self.keys: RowKeys | None = None
        self.draws = 0
        self.steps: Tensor = None
        self._route, self._copies, self._random = route, copies, random
        self._samples = 1
        self._sharing = False
        # The results of shared calls, by the ids of the operation and its arguments.
        self._done: dict[tuple[Any, ...], tuple[Tree, Tree]] = {}
        # For the id of each repeated tensor, the shared tensor that it was repeated from.
        self._origins: dict[int, tuple[_Once, Tensor]] = {}

    def run(self, inputs: Tree, samples: int, keys: RowKeys | None) -> Tree:
        """The outputs, with the samples of each input in consecutive rows.

        A later run on the same inputs reuses the shared work.
        """
        self._samples, self.keys, self.draws, self._origins = samples, keys, 0, {}
        self._live_calls = {key: iter(calls) for key, calls in self.plan.partly_frozen.items()}
        model, shared = self._route.model, _map_tensors(_Once, inputs)
        with internals.call_context(training=False):
            if self._route.has_own_step:
                outputs = self._route.call(self._copies[id(model)], self._repeat(shared))
            else:
                outputs = self._repeat(self._call(model, shared))
        if self.planning:
            numbered = enumerate(trees.leaves(outputs))
            self.plan.fixed_outputs = {i for i, x in numbered if id(x) in self._origins}
            self.plan.output_width = widest(outputs)
        return outputs

    def next_keys(self, layer: keras.Layer) -> RowKeys:
        """Keys for noise that no earlier draw of this pass has used."""
        assert self.keys is not None
        self.draws += 1
        self.plan.drawn.add(id(layer))
        keys = self.keys.draw(self.draws)
        return keys if self.steps is None else keys.at_step(self.steps)

    def intercept(
        self, layer: keras.Layer, call: Callable[..., Tree], /, *args: Any, **kwargs: Any
    ) -> Tree:
        """Stand in for a layer's `call`.

        A subclassed model has no graph to follow, so it is fed rows that are already repeated for
        the samples. Where it hands them straight to a layer that is not random, that layer runs on
        the rows from before the repeat, and the compiler drops the repeat that nobody reads.
        """
        if self.planning:
            call = partial(self._weighed, layer, call)
        tensors = [x for x in keras.tree.flatten((args, kwargs)) if ops.is_tensor(x)]
        if tensors and all(id(x) in self._origins for x in tensors) and self._can_share(layer):
            args, kwargs = _map_tensors(lambda x: self._origins[id(x)][0], (args, kwargs))
            return self._repeat(self._run_once(layer, call, args, kwargs))
        with self._as_in_training(layer):
            return call(*args, **kwargs)

    @contextmanager
    def _as_in_training(self, layer: keras.Layer) -> Iterator[None]:
        """Turn the noise off for a call that training makes with `training=False`."""
        keys = self.keys
        if keys is not None and not next(self._live_calls.get(id(layer), iter(())), True):
            self.keys = None
        yield
        self.keys = keys

    def _weighed(
        self, layer: keras.Layer, call: Callable[..., Tree], /, *args: Any, **kwargs: Any
    ) -> Tree:
        """Call a layer while planning, and add an estimate of its work to the plan."""
        outputs = call(*args, **kwargs)
        made = self._measured(computed(layer, (args, kwargs), outputs))
        is_recurrent = isinstance(layer, keras.layers.RNN)
        weights = layer.weights if is_recurrent else internals.own_variables(layer)
        fan_in = sum(math.prod(w.shape[:-1]) for w in weights if w.name.endswith("kernel"))
        work = widest(made) * (fan_in + _ELEMENT_WORK)
        if self._sharing:
            self.plan.once_work += work
        else:
            self.plan.sample_work += work
        return outputs

    def _call(self, operation: Any, /, *args: Any, **kwargs: Any) -> Tree:
        """Run a layer or an operation. A model with noise inside is run node by node."""
        graph = internals.graph_of(operation)
        if graph is None or id(operation) not in self._random or not self.plan.enters_graphs:
            return self._apply(operation, self._copies.get(id(operation), operation), args, kwargs)

        def enter(inputs: Tree, mask: Tree = None, **context: Any) -> list[Tensor]:
            return internals.standardize_inputs(graph, inputs, mask)

        flat_inputs = self._apply(graph.inputs[0], enter, args, kwargs)
        with self._as_in_training(operation):
            return internals.run_graph(graph, flat_inputs, self._call)

    def _apply(self, owner: Any, function: Callable[..., Tree], args: Any, kwargs: Any) -> Tree:
        """Run `function` once for each input if no noise reaches it, else for each sample."""
        values = keras.tree.flatten((args, kwargs))
        if not self._can_share(owner) or any(isinstance(x, _Sampled) for x in values):

            def on_each_sample() -> Tree:
                repeated, named = self._repeat((args, kwargs))
                return function(*repeated, **named)

            if self._samples > 1 and _is_first_dropout(owner, values):
                on_each_sample = programs.fused(on_each_sample)  # the repeat is then never stored
            return _map_tensors(_Sampled, self._measured(on_each_sample()))
        key = (id(owner), *kwargs, *(id(x.tensor if isinstance(x, _Once) else x) for x in values))
        if key not in self._done:  # the values are kept so that their ids stay theirs
            self._done[key] = values, self._run_once(owner, function, args, kwargs)
        return self._done[key][1]

    def _can_share(self, operation: Any) -> bool:
        barred = id(operation) in self._random or id(operation) in self.plan.unshared
        return not (barred or self._sharing)

    def _run_once(self, owner: Any, function: Callable[..., Tree], args: Any, kwargs: Any) -> Tree:
        args, kwargs = keras.tree.map_structure(
            lambda x: x.tensor if isinstance(x, _Once) else x, (args, kwargs)
        )
        self._sharing = True
        with Watcher() if self.planning else nullcontext() as watcher:
            outputs = self._measured(function(*args, **kwargs))
        self._sharing = False
        if watcher and (
            watcher.take().drew or not all(map(_has_probe_rows, keras.tree.flatten(outputs)))
        ):
            self.plan.unshared.add(id(owner))
            return _map_tensors(_Sampled, outputs)
        return _map_tensors(_Once, outputs)

    def _repeat(self, values: Tree) -> Tree:
        """Plain tensors with a row for each sample. Shared ones are repeated, masks included."""

        def rows(value: Any) -> Any:
            if isinstance(value, _Sampled):
                return value.tensor
            if not isinstance(value, _Once):
                return value
            repeated = value.tensor
            if self._samples > 1:
                repeated = ops.repeat(repeated, self._samples, axis=0)
            self._origins[id(repeated)] = value, repeated
            if (mask := internals.get_mask(value.tensor)) is not None:
                internals.set_mask(repeated, rows(_Once(mask)))
            return repeated

        return keras.tree.map_structure(rows, values)

    def _measured(self, outputs: Tree) -> Tree:
        """Return the outputs. While planning, note their width in the plan."""
        if self.planning and self._sharing:
            self.plan.once_width = max(self.plan.once_width, widest(outputs))
        elif self.planning:
            self.plan.sample_width = max(self.plan.sample_width, widest(outputs))
        return outputs


def _map_tensors(function: Callable[[Tensor], Any], values: Tree) -> Tree:
    return keras.tree.map_structure(lambda x: function(x) if ops.is_tensor(x) else x, values)


def _is_first_dropout(layer: Any, values: list[Any]) -> bool:
    """Whether this is Keras's Dropout on a shared tensor that has no mask to hand on."""
    plain = getattr(type(layer), "call", None) is keras.layers.Dropout.call
    return plain and isinstance(values[0], _Once) and internals.get_mask(values[0].tensor) is None


def _has_probe_rows(value: Any) -> bool:
    return value is None or (ops.is_tensor(value) and value.shape[:1] == (PROBE_ROWS,))
