"""Draw samples from a model in compiled passes of a size that suits the machine."""

from collections.abc import Callable
from typing import NamedTuple

import keras
import numpy as np
from keras import ops

from uncertainty_suite.core import trees
from uncertainty_suite.core.trees import Tree
from uncertainty_suite.data.source import KERAS_BATCH_SIZE
from uncertainty_suite.engine import backend, programs, routes, sizes
from uncertainty_suite.engine.network import Network
from uncertainty_suite.engine.noise import RowKeys, Tensor, key_of
from uncertainty_suite.engine.noisy_view import Drawn, NoisyView
from uncertainty_suite.engine.observation import Observation, observe
from uncertainty_suite.engine.passes import Plan
from uncertainty_suite.engine.programs import Started
from uncertainty_suite.engine.randomness import spare_generator
from uncertainty_suite.engine.selection import Choice, NoiseSources, noise_sources
from uncertainty_suite.quantifiers.base import NoNoiseError
from uncertainty_suite.quantifiers.reduction import Reduction

_MOST_BUDGETS = 4  # an activation may hold so many element budgets; more samples take more passes
_TRIES_FOR_RARE_NOISE = 512


class Job(NamedTuple):
    """The samples to draw for one batch. `key`, `rows` and `samples` alone decide their noise.

    Attributes:
        inputs: A prepared batch.
        key: From `noise.key_of`.
        rows: The positions of its rows in the whole input. With None, all rows get the same masks.
        samples: The numbers of the samples.
        point: Whether the prediction without noise is wanted too.
        pad_to: As in `Batch`.
    """

    inputs: Tree
    key: np.ndarray
    rows: np.ndarray | None
    samples: range
    point: bool = False
    pad_to: int | None = None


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
        self._network, self._route = network, network.route
        self._seen = observe(network) if finds_noise else Observation()
        self.sources = noise_sources(network.model, choice, self._seen)
        self._view = NoisyView(network, self.sources, self._seen, finds_noise)
        self._plans: dict[tuple[int, ...], Plan] = {}
        self._has_shown_noise = False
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
        with backend.weights_lock(self._network.model), self._view.lock:
            if key not in self._plans:
                earlier = next(iter(self._plans.values()), None)
                self._plans[key] = self._view.plan(example, earlier)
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
        """The smallest chance with which any unit is dropped or kept, for the stopping rule."""
        layers = self.sources.sampled.values()
        dropping = (x for x in layers if not isinstance(x, keras.layers.GaussianDropout))
        names = ("rate", "dropout", "recurrent_dropout")
        rates = [getattr(layer, name, None) for layer in dropping for name in names]
        chances = (min(x, 1 - x) for x in rates if isinstance(x, float) and 0 < x < 1)
        return min(chances, default=0.5)

    def batch_size(self, example: Tree, num_samples: int) -> int:
        """How many inputs like `example` to take at a time."""
        if self._route.depends_on_batch:
            return KERAS_BATCH_SIZE
        plan = self.plan(example)
        per_pass = self._samples_per_pass(plan, 1, num_samples)
        return sizes.rows_for_samples(plan.once_width, plan.sample_width * max(per_pass, 1))

    def fits_on_device(self, example: Tree, rows: int, num_samples: int) -> bool:
        """Whether all samples of a batch can be scored at once. The host scores them in stripes."""
        elements = self.plan(example).output_width * rows * num_samples
        return elements <= _MOST_BUDGETS * sizes.element_budget()

    def draw(self, job: Job) -> Drawn:
        """Run the job, and return arrays. Only one pass at a time takes memory on the device."""
        samples, (size, one_pass) = job.samples, self._passes(job)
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

    def start(self, job: Job, reduction: Reduction | None = None) -> Started:
        """Start the job, and leave its samples on the device, where a `reduction` scores them."""
        samples, (size, one_pass) = job.samples, self._passes(job)
        if size == len(samples):
            return one_pass(0, reduction)
        first, *others = (one_pass(start).tensors for start in range(0, len(samples), size))
        joined = trees.map_leaves(
            lambda *parts: ops.concatenate(parts, axis=1)[:, : len(samples)],
            *(each.samples for each in (first, *others)),
        )
        drawn = first._replace(samples=joined)
        tensors = self.reduce(drawn, reduction).tensors if reduction else drawn
        return Started(tensors, trees.count_rows(job.inputs))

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
            with self._view.lock:
                if version != (version := self._network.structure_key()):
                    self._view.rebuild()
                return self._view.run(self._route.exported(inputs), all_keys, size, point, plan)

        return trace

    def _passes(self, job: Job) -> tuple[int, Callable[..., Started]]:
        """The samples in each pass, and a function that starts the pass from a given sample on."""
        batch, key, rows, samples, point, pad_to = job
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
        """What is compiled: one pass, and the reduction of its samples if there is one.

        Args:
            numbered: The prepared inputs, and the position of each row in the whole input.
            words: The two words of the key, and the number of the first sample.
            shapes: The `size_class` of the inputs, which selects the plan.
        """
        inputs, rows = numbered
        keys_of = RowKeys.shared if shared else RowKeys.of
        all_keys = [keys_of(words, rows, words[2], samples)] if samples else []
        plan = self._plans[shapes]
        if samples * plan.sample_work > plan.once_work:
            programs.worth_fusing()
        drawn = self._view.run(inputs, all_keys, samples, point, plan)
        return programs.fused(reduction)(*drawn) if reduction else drawn

    def _shows_noise(self) -> bool:
        """Whether samples of the example really differ. A layer may draw at a rate of 0."""
        if not self._has_shown_noise:
            rows = self._network.prepare(self._network.example)
            draws = (
                trees.leaves(self.draw(Job(rows, key_of(0), None, range(each, each + 1))).samples)
                for each in range(_TRIES_FOR_RARE_NOISE)
            )
            first = next(draws)
            self._has_shown_noise = any(not routes.agree(first, other, 0) for other in draws)
        return self._has_shown_noise

    def _samples_per_pass(self, plan: Plan, rows: int, num_samples: int) -> int:
        """As many as fit in memory, spread evenly over the passes.

        Noise that all rows of a batch share differs only between passes, so with such noise each
        sample gets a pass of its own.
        """
        fitting = _MOST_BUDGETS * sizes.element_budget() // max(1, round(plan.sample_width * rows))
        most = 1 if plan.batch_noise else max(1, fitting)
        passes = -(-num_samples // most)
        return passes and -(-num_samples // passes)
