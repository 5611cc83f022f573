"""What the stochastic models add to a Keras model."""

import functools
import warnings
from contextlib import suppress
from dataclasses import replace
from typing import Any

import keras

from uncertainty_suite.core import trees
from uncertainty_suite.core.trees import Tree
from uncertainty_suite.data import Source
from uncertainty_suite.engine import Network, Sampler, Selection, Wrapper
from uncertainty_suite.engine.observation import Observation
from uncertainty_suite.engine.selection import Choice, NoiseSources, noise_sources
from uncertainty_suite.models.drawing import Drawing
from uncertainty_suite.models.keras_models import KerasPredictor, plain_chunks
from uncertainty_suite.models.predictor import Outputs, Tracer
from uncertainty_suite.models.request import Request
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

    def _selection_root(self) -> keras.Model:
        """The model whose layers the `selection` counts: this one, or the one that it wraps."""
        return self

    def choice(self) -> Choice:
        return Choice.of(self._selection_root(), self.selection)

    def run(self, source: Source, request: Request) -> Outputs:
        network = self._network(request)
        heads = network.heads(self) if request.scoring else None
        if not request.samples and network.route.is_for_keras:
            return Outputs(heads, functools.partial(plain_chunks, network, source, request))
        sampler, fixed = self._sampler(request), set[int]()
        example = network.row_like(source)
        if request.samples and (request.num_samples > 1 or not request.scoring):
            try:
                sampler.require_noise(example)
                fixed = sampler.plan(example).fixed_outputs
            except NoNoiseError:
                if not any(head.has_spread for head in trees.leaves(heads)):
                    raise
                # A regression head needs no noise: one pass gives the spread that it predicts.
                fixed = set(range(len(trees.leaves(heads))))
                request = replace(request, num_samples=1)
        drawing = Drawing(network, sampler, example, source, request)
        return Outputs(heads, drawing.chunks, fixed, reduces=True)

    def tracer(self, example: Tree, request: Request) -> Tracer:
        self.open_inputs(example, request)
        count = request.num_samples if request.samples else 0
        return self._sampler(request).tracer(example, count, request.point, request.shared_masks)

    def _sampler(self, request: Request) -> Sampler:
        return Sampler.of(self._network(request), self.choice(), request.conventions.finds_noise)

    def _noise_sources(self) -> NoiseSources:
        """Find the random layers.

        A custom layer shows its noise only when it is run. So the model is run on the last input
        that it saw, or on a made-up row. If neither works, only the known kinds of layer are found.
        """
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
