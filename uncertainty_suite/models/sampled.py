"""What the stochastic models add to a Keras model."""

import functools
import warnings
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

import keras
import numpy as np

from uncertainty_suite.core import trees
from uncertainty_suite.core.progress import Advance
from uncertainty_suite.core.trees import Tree
from uncertainty_suite.data import Source
from uncertainty_suite.engine import Network, Sampler, Selection, Wrapper, key_of, sizes
from uncertainty_suite.engine.network import Batch
from uncertainty_suite.engine.observation import Observation
from uncertainty_suite.engine.sampler import Drawn
from uncertainty_suite.engine.selection import Choice, NoiseSources, noise_sources
from uncertainty_suite.models.keras_models import KerasPredictor, plain_chunks
from uncertainty_suite.models.predictor import Chunk, Outputs, Request, Tracer
from uncertainty_suite.quantifiers.base import NoNoiseError


class Stochastic(KerasPredictor, Wrapper):
    """A mixin for Keras models that sample their random layers.

    It has no property that gives layers, since Keras would save those as the model's state.
    """

    selection = Selection()
    can_stop_early = True

    def sampled_layers(self) -> dict[str, keras.Layer]:
        """The layers that sampling turns on, by path."""
        return self._noise_sources().sampled

    def skipped_layers(self) -> dict[str, str]:
        """The layers that can be random and are not sampled, by path, each with the reason."""
        return self._noise_sources().skipped

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"selection": self.selection.get_config()}  # type: ignore[misc]

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> Any:
        config = dict(config)
        selection = config.pop("selection", None)
        model = super().from_config(config, custom_objects)  # type: ignore[misc]
        if selection is not None:
            model.selection = Selection.from_config(selection)
        return model

    def wrapped_model(self) -> keras.Model:
        return self

    def chooses_among(self) -> keras.Model:
        """The model to whose layers the positions of the `selection` refer."""
        return self

    def choice(self) -> Choice:
        return Choice.of(self.chooses_among(), self.selection)

    def run(self, source: Source, request: Request) -> Outputs:
        network = self._network(request)
        heads = network.heads(self) if request.scoring else None
        if not request.samples and network.route.is_for_keras:
            return Outputs(heads, functools.partial(plain_chunks, network, source, request))
        sampler, fixed = self._sampler(request), set[int]()
        example = network.prepare(source.example)
        if request.samples and (request.num_samples > 1 or not request.scoring):
            try:
                sampler.require_noise(example)
                fixed = sampler.plan(example).fixed_outputs
            except NoNoiseError:
                if not any(head.has_spread for head in trees.leaves(heads)):
                    raise
                fixed = set(range(len(trees.leaves(heads))))  # one pass gives the head's own spread
                request = replace(request, num_samples=1, first_samples=None)
        return Outputs(heads, _Job(network, sampler, example, source, request).chunks, fixed)

    def tracer(self, example: Tree, request: Request) -> Tracer:
        self.open_inputs(example, request)
        count = request.num_samples if request.samples else 0
        return self._sampler(request).tracer(example, count, request.point, request.shared_masks)

    def _sampler(self, request: Request) -> Sampler:
        return Sampler.of(self._network(request), self.choice(), request.conventions.finds_noise)

    def _noise_sources(self) -> NoiseSources:
        """Custom layers show their noise only when run: on the last input, or on a made-up one."""
        network = Network.of(self)
        if network.example is not None:
            network.open(network.example)
        elif network.model.built:
            with suppress(Exception), warnings.catch_warnings(action="ignore"):
                network.open(network.made_up_row())
        if network.example is None or network.route.obstacle:
            return noise_sources(network.model, self.choice(), Observation())
        sampler = Sampler.of(network, self.choice())
        return sampler.sources_reached(network.prepare(network.example))


class _Job:
    """The drawing for one call."""

    def __init__(
        self, network: Network, sampler: Sampler, example: Tree, source: Source, request: Request
    ) -> None:
        self._network, self._sampler, self._example = network, sampler, example
        self._source, self._request, self._key = source, request, key_of(request.seed)

    def chunks(self, advance: Advance) -> Iterator[Chunk]:
        request, plan = self._request, self._sampler.plan(self._example)
        count = request.num_samples if request.samples else 0
        step = request.first_samples or count
        if plan.once_work > step * plan.sample_work or self._network.route.keeps_batches:
            step = count  # each round would repeat the shared work, which is most of it
        length = size = request.batch_size or self._sampler.batch_size(self._example, step)
        if step < count:  # as inputs settle and drop out, a longer chunk keeps later batches full
            held = sizes.rows_within_budget(plan.output_width * count)
            length = max(size, min(held, 32 * size))
        for batch in self._network.batches(self._source, length, request.handles_nan):
            if step == count:
                drawn, more = self._draw(batch, slice(None), range(count), request.point), None
            else:
                everyone = np.arange(len(batch.valid))
                drawn = self._draw_some(batch, size, everyone, range(step), request.point)
                more = functools.partial(self._more, batch, size)
            yield Chunk(batch.valid, drawn.samples, drawn.point, more, drawn.padding)
            del drawn  # frees the samples before the next ones are drawn
            advance(len(batch.valid))

    def _more(self, batch: Batch, size: int, chosen: np.ndarray, samples: range) -> Tree:
        return self._draw_some(batch, size, chosen, samples, False).samples

    def _draw_some(
        self, batch: Batch, size: int, chosen: np.ndarray, samples: range, point: bool
    ) -> Drawn:
        parts, batch = np.split(chosen, range(size, len(chosen), size)), batch._replace(pad_to=None)
        return trees.join_rows(self._draw(batch, at, samples, point) for at in parts)

    def _draw(self, batch: Batch, at: Any, samples: range, point: bool) -> Drawn:
        network, shared = self._network, self._request.shared_masks
        rows = None if shared else np.arange(batch.rows.start, batch.rows.stop)[at]
        drawn = self._sampler.draw(
            trees.take_rows(batch.inputs, at), self._key, rows, samples, point, batch.pad_to
        )
        if network.route.finish is None and network.route.pinned:
            return drawn
        raw = trees.take_rows(batch.raw, at)
        each = [
            network.finish(raw, trees.take_rows(drawn.samples, np.s_[:, sample]))
            for sample in range(len(samples))
        ]
        stacked = trees.map_leaves(lambda *x: np.stack(x, axis=1), *each) if each else None
        predicted = (part.outputs for part in network.predict(Source(raw), handles_nan=True))
        return Drawn(stacked, trees.join_rows(predicted) if point else None, [])
