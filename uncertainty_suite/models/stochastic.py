"""Keras models that also sample their dropout and noise layers."""

import functools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import keras
import numpy as np

from uncertainty_suite import network, sampling
from uncertainty_suite.data import Source
from uncertainty_suite.layers.noise import StochasticMode, as_mode, register
from uncertainty_suite.models.atomic import SavesAtomically
from uncertainty_suite.models.quantified import Chunk, Quantified, Request
from uncertainty_suite.network import backend, internals
from uncertainty_suite.network.runner import rows_within_budget
from uncertainty_suite.sampling import Sampler, Selection
from uncertainty_suite.support import trees
from uncertainty_suite.support.trees import Tree

Layers = Iterable[keras.Layer | str]


@dataclass
class _Prepared:
    """What is kept between calls, for as long as the model has the same `marks`."""

    marks: list[Any]
    sampler: Sampler
    heads: Tree = None


class Stochastic(Quantified, SavesAtomically):
    """What the stochastic models add to a Keras model.

    It has no property that gives layers, since Keras would save those as the model's state.
    """

    selection = Selection()
    _can_stop_early = True

    def sampled_layers(self) -> dict[str, keras.Layer]:
        """The layers that sampling turns on, by path."""
        return sampling.sampled_layers(self._network(), self.selection)

    @functools.wraps(keras.Model.predict, assigned=("__doc__",))
    def predict(self, *args: Any, **kwargs: Any) -> Any:
        with backend.weights_lock(self._network()):
            return super().predict(*args, **kwargs)  # type: ignore[misc]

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

    def sampler(self, example: Tree) -> Sampler:
        """The engine behind `predict_samples`, for batches like `example`."""
        return self._prepare(example).sampler

    def _network(self) -> keras.Model:
        """The model that is run."""
        return self

    def _prepare(self, example: Tree) -> _Prepared:
        def marks() -> list[Any]:
            return [self.selection, *network.fingerprint(self._network())]

        with backend.weights_lock(self._network()):
            prepared = vars(self).get("_prepared")
            if prepared is None or prepared.marks != marks():
                network.ensure_built(self._network(), example)
                prepared = _Prepared(marks(), Sampler(self._network(), self.selection))
                vars(self)["_prepared"] = prepared  # past Keras's tracking, so it is never saved
            return prepared

    def _read(self, x: Any, steps: int | None, batch_size: int | None, **options: Any) -> Source:
        if options:
            raise TypeError(f"A stochastic model does not take the arguments {list(options)}.")
        return network.read(self._network(), x, steps, batch_size)

    def _heads(self, source: Source, **options: Any) -> Tree:
        prepared = self._prepare(source.example)
        if prepared.heads is None:
            with backend.weights_lock(self._network()):
                prepared.heads = network.layer_heads(self._network(), source.example)
        return network.with_losses(self, network.with_losses(self._network(), prepared.heads))

    def _chunks(self, source: Source, request: Request, **options: Any) -> Iterator[Chunk]:
        sampler = self.sampler(source.example)
        example = sampler.runner.prepare(source.example)
        count = request.num_samples if request.samples else 0
        if count:
            sampler.require_noise(example)
        step = request.first_samples or count
        size = request.batch_size or sampler.batch_size(example, step)
        key = sampling.key_of(request.seed)

        def draw(batch: Tree, rows: np.ndarray, chosen: np.ndarray, samples: range) -> Tree:
            parts = np.split(chosen, range(size, len(chosen), size))
            return trees.join_rows(
                sampler.draw(trees.take_rows(batch, at), key, rows[at], samples)[0] for at in parts
            )

        # When inputs drop out as they settle, a longer chunk keeps the later batches full.
        held = rows_within_budget(sampler.survey(example).output_width * count)
        length = size if step == count else max(size, min(held, 32 * size))
        first_row = 0
        for batch, valid, pad_to in sampler.runner.batches(source, length, request.handles_nan):
            rows = np.arange(first_row, first_row + len(valid))
            first_row += len(valid)
            if step == count:
                yield Chunk(
                    valid, *sampler.draw(batch, key, rows, range(count), request.point, pad_to)
                )
                continue
            point = (
                sampler.draw(batch, key, rows, range(0), True, pad_to)[1] if request.point else None
            )
            more = functools.partial(draw, batch, rows)
            yield Chunk(valid, more(np.arange(len(valid)), range(step)), point, more)


@register
class StochasticSequential(Stochastic, keras.Sequential):
    """A `keras.Sequential` that also answers `predict_quantified` and `predict_samples`."""

    def __init__(
        self, layers: Any = None, name: str | None = None, *, trainable: bool = True
    ) -> None:
        super().__init__(layers, trainable=trainable, name=name)

    def add(
        self, layer: keras.Layer, prevent_use_for_sampling: bool = False, *, rebuild: bool = True
    ) -> None:
        """Add a layer. With `prevent_use_for_sampling`, nothing in it is ever sampled."""
        super().add(layer, rebuild=rebuild)
        if prevent_use_for_sampling:
            exclude = self.selection.exclude + sampling.positions(self, layer)
            self.selection = replace(self.selection, exclude=exclude)

    def pop(self, rebuild: bool = True) -> keras.Layer:
        """Remove the last layer, and return it."""
        layer = super().pop(rebuild)
        exclude = tuple(at for at in self.selection.exclude if at[0] < len(self.layers))
        self.selection = replace(self.selection, exclude=exclude)
        return layer


@register
class StochasticFunctional(Stochastic, internals.Functional):
    """A `keras.Model(inputs, outputs)` that also answers `predict_quantified`.

    Given a `stochastic_mode`, it samples only the layers that are bound to that mode.
    """

    def __init__(
        self, inputs: Tree, outputs: Tree, name: Any = None, *args: Any, **kwargs: Any
    ) -> None:
        # Keras saves a model's graph only if its constructor names just these three parameters.
        if isinstance(name, StochasticMode) or args:
            kwargs["stochastic_mode"], name = name, args[0] if args else None
        mode = as_mode(kwargs.pop("stochastic_mode", None))
        super().__init__(inputs, outputs, name=name, **kwargs)
        self.selection = Selection(mode)


@register
class StochasticModel(Stochastic, keras.Model):
    """Wraps a subclassed model. `stochastic_from_keras` makes it.

    Attributes:
        inner: The user's model.
    """

    def __init__(self, inner: keras.Model, **kwargs: Any) -> None:
        super().__init__(**({"autocast": False} | kwargs))
        self.inner = inner
        self.built = True

    def call(self, inputs: Tree) -> Tree:
        return self.inner(inputs)

    def fit(self, *args: Any, **kwargs: Any) -> Any:
        """As in Keras. Until the wrapper is compiled, the inner model trains in its own way."""
        return (super() if self.compiled else self.inner).fit(*args, **kwargs)

    def evaluate(self, *args: Any, **kwargs: Any) -> Any:
        """As in Keras. Until the wrapper is compiled, the inner model is evaluated."""
        return (super() if self.compiled else self.inner).evaluate(*args, **kwargs)

    def get_config(self) -> dict[str, Any]:
        own = {"name": self.name, "selection": self.selection.get_config()}
        return own | {"inner": keras.saving.serialize_keras_object(self.inner)}

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> Any:
        inner = keras.saving.deserialize_keras_object(config["inner"], custom_objects)
        return super().from_config(config | {"inner": inner}, custom_objects)

    def _network(self) -> keras.Model:
        return self.inner


def stochastic_from_keras(
    keras_model: keras.Model, *, include: Layers = (), exclude: Layers = ()
) -> StochasticFunctional | StochasticModel:
    """Return a stochastic model that shares the weights of a built model, and leaves it as it is.

    Args:
        keras_model: Sequential, Functional or subclassed. The result trains and evaluates alike.
        include: Further layers to sample, in training mode: objects, names or paths.
        exclude: Layers not to sample, with everything inside them.
    """
    if not isinstance(keras_model, keras.Model):
        raise TypeError(
            f"Expected a keras.Model, got {type(keras_model).__name__}. "
            "Load a file with keras.saving.load_model first."
        )
    if not keras_model.built:
        raise ValueError(
            f"Expected a built model, but {keras_model.name!r} has no weights yet. "
            "Train it, or call it on a batch, first."
        )
    graph = internals.graph_of(keras_model)
    if graph is not None and type(keras_model) in (keras.Sequential, internals.Functional):
        model = StochasticFunctional(
            internals.graph_inputs(graph), graph.output, name=keras_model.name
        )
        if (arguments := internals.compile_arguments(keras_model)) is not None:
            model.compile(**arguments)
    else:
        model = StochasticModel(keras_model, name=keras_model.name)
    find = functools.partial(sampling.positions, model._network())
    model.selection = Selection(None, find(include), find(exclude))
    return model
