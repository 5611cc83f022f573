"""Keras models that also sample their dropout and noise layers."""

import functools
from collections.abc import Iterable
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import keras

from uncertainty_suite.core.trees import Tree
from uncertainty_suite.engine import Selection, internals, override, selection
from uncertainty_suite.engine.selection import StochasticMode, as_mode
from uncertainty_suite.layers.noise import register
from uncertainty_suite.models.keras_models import Foreign, Plain
from uncertainty_suite.models.predictor import Predictor
from uncertainty_suite.models.sampled import Stochastic
from uncertainty_suite.models.signatures import passes_on_to, saved_with_its_graph

Layers = Iterable[keras.Layer | str]


@register
class StochasticSequential(Stochastic, keras.Sequential):
    """A `keras.Sequential` that also answers `predict_quantified` and `predict_samples`.

    Those two run it with its dropout and noise layers on (Monte Carlo dropout; Gal and Ghahramani,
    2016). Everything else, `predict` included, is as in Keras.

    >>> model = StochasticSequential([keras.Input((4,)), keras.layers.Dropout(0.2, name="drop")])
    >>> model.add(keras.layers.Dense(3, "softmax"))
    >>> list(model.sampled_layers())
    ['drop']

    Args:
        layers: The layers in order, usually starting with a `keras.Input`.
        name: The model's name.
        trainable: Whether `fit` changes its weights.
    """

    def __init__(
        self,
        layers: Iterable[Any] | None = None,
        name: str | None = None,
        *,
        trainable: bool = True,
    ) -> None:
        super().__init__(layers, trainable=trainable, name=name)

    def add(
        self, layer: keras.Layer, prevent_use_for_sampling: bool = False, *, rebuild: bool = True
    ) -> None:
        """Add a layer at the end.

        Args:
            layer: The layer.
            prevent_use_for_sampling: Keep it, and every layer inside it, off while sampling.
            rebuild: Whether to build the model again at once, as in Keras.
        """
        super().add(layer, rebuild=rebuild)
        if prevent_use_for_sampling:
            exclude = self.selection.exclude + selection.positions(self, layer)
            self.selection = replace(self.selection, exclude=exclude)

    def pop(self, rebuild: bool = True) -> keras.Layer:
        """Remove the last layer.

        Args:
            rebuild: Whether to build the model again at once, as in Keras.

        Returns:
            The removed layer.
        """
        layer = super().pop(rebuild)
        exclude = tuple(at for at in self.selection.exclude if at[0] < len(self.layers))
        self.selection = replace(self.selection, exclude=exclude)
        return layer


@register
class StochasticFunctional(Stochastic, internals.Functional):
    """A `keras.Model(inputs, outputs)` that also answers `predict_quantified`.

    That method and `predict_samples` run it with its dropout and noise layers on (Monte Carlo
    dropout; Gal and Ghahramani, 2016). Everything else, `predict` included, is as in Keras.

    >>> inputs = keras.Input((4,))
    >>> outputs = keras.layers.Dense(1)(keras.layers.Dropout(0.2)(inputs))
    >>> StochasticFunctional(inputs, outputs).output_shape
    (None, 1)

    Args:
        inputs, outputs: Keras tensors, or lists or dicts of them, as for `keras.Model`.
        stochastic_mode: If given, only the layers that are bound to this mode are sampled.
        name: The model's name.
        **kwargs: Those of `keras.Model`, such as `trainable`.
    """

    @saved_with_its_graph
    def __init__(
        self,
        inputs: Tree,
        outputs: Tree,
        stochastic_mode: StochasticMode | None = None,
        name: str | None = None,
        **kwargs: Any,
    ) -> None:
        if isinstance(stochastic_mode, str) and name is None:  # keras.Model(inputs, outputs, name)
            stochastic_mode, name = None, stochastic_mode
        super().__init__(inputs, outputs, name=name, **kwargs)
        self.selection = Selection(as_mode(stochastic_mode))
        if (selection_for := internals.cloned_with(outputs)) is not None:
            self.selection = selection_for(self)

    def wrapped_model(self) -> keras.Model:
        origin = vars(self).get("_origin")
        if origin is None or internals.graph_of(origin.model) is not origin.graph:
            return self
        return origin.model

    def _run_through_graph(self, *args: Any, **kwargs: Any) -> Tree:
        """Carry the choice of sampled layers over to a clone.

        `keras.models.clone_model` calls this, and then passes only tensors to the constructor.
        """
        choose = functools.partial(selection.for_clone, self, self.selection)
        return internals.run_noting_clones(super()._run_through_graph, choose, *args, **kwargs)


@register
class StochasticModel(Stochastic, keras.Model):
    """Gives `predict_quantified` to a subclassed model. `stochastic_from_keras` makes it.

    Args:
        inner: The user's model, which is kept in the attribute of this name and is not changed.
        **kwargs: Those of `keras.Model`, such as `name`.
    """

    def __init__(self, inner: keras.Model, **kwargs: Any) -> None:
        super().__init__(**({"autocast": False} | kwargs))
        self.inner = inner
        self.built = True

    def call(self, inputs: Tree) -> Tree:
        return self.inner(inputs)

    @passes_on_to(keras.Model.fit)
    def fit(self, *args: Any, **kwargs: Any) -> Any:
        """Until the wrapper is compiled, the inner model trains in its own way."""
        return (super().fit if self.compiled else self.inner.fit)(*args, **kwargs)

    @passes_on_to(keras.Model.evaluate)
    def evaluate(self, *args: Any, **kwargs: Any) -> Any:
        """Until the wrapper is compiled, the inner model is evaluated."""
        return (super().evaluate if self.compiled else self.inner.evaluate)(*args, **kwargs)

    @passes_on_to(keras.Model.predict)
    def predict(self, *args: Any, **kwargs: Any) -> Any:
        """The inner model's `predict`."""
        with self._holding_the_weights():
            return self.inner.predict(*args, **kwargs)

    @passes_on_to(keras.Model.save_weights)
    def save_weights(self, *args: Any, **kwargs: Any) -> None:
        """Write the inner model's weights, in a file that the inner model can read too."""
        self.inner.save_weights(*args, **kwargs)

    @passes_on_to(keras.Model.load_weights)
    def load_weights(self, *args: Any, **kwargs: Any) -> None:
        """Read the inner model's weights."""
        self.inner.load_weights(*args, **kwargs)

    def get_config(self) -> dict[str, Any]:
        own = {"name": self.name, "selection": self.selection.get_config()}
        return own | {"inner": keras.saving.serialize_keras_object(self.inner)}

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> Any:
        inner = keras.saving.deserialize_keras_object(config["inner"], custom_objects)
        return super().from_config(config | {"inner": inner}, custom_objects)

    def wrapped_model(self) -> keras.Model:
        return self.inner

    def _selection_root(self) -> keras.Model:
        return self.inner


# The loader of Keras's older `.h5` format looks classes up by their bare names.
keras.saving.get_custom_objects().update(
    {kind.__name__: kind for kind in (StochasticSequential, StochasticFunctional)}
)


def stochastic_from_keras(
    keras_model: keras.Model, *, include: Layers = (), exclude: Layers = ()
) -> StochasticFunctional | StochasticModel:
    """Give `predict_quantified` to a trained Keras model that has dropout or other noise.

    >>> plain = keras.Sequential([keras.Input((4,)), keras.layers.Dropout(0.2, name="drop")])
    >>> stochastic_from_keras(plain, exclude=["drop"]).skipped_layers()
    {'drop': 'it is excluded'}

    Args:
        keras_model: A built Sequential, Functional or subclassed model. It is not changed.
        include: Further layers to sample, in training mode: objects, names or paths.
        exclude: Layers not to sample, with everything inside them.

    Returns:
        A model that shares the weights, and trains, evaluates and predicts as the original does.

    Raises:
        TypeError: If it is not a Keras model.
        ValueError: If it is not built, or has no such layer.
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
        # In a namespace, since Keras would save a model that is an attribute as this one's state.
        override(model, _origin=SimpleNamespace(model=keras_model, graph=graph))
    else:
        model = StochasticModel(keras_model, name=keras_model.name)
    find = functools.partial(selection.positions, model._selection_root())
    model.selection = Selection(None, find(include), find(exclude))
    return model


def as_predictor(model: Any, sampled: bool = False) -> Predictor:
    """The `Predictor` for one of our models, a Keras model, or any object with `predict`.

    With `sampled`, a plain Keras model is sampled through its random layers. Otherwise it gives one
    output for each input, as its `predict` does.
    """
    if isinstance(model, Predictor):
        return model
    if sampled:
        return stochastic_from_keras(model)
    if isinstance(model, keras.Model):
        return Plain(model)
    if not hasattr(model, "predict"):
        raise TypeError(f"model must be a Keras model or an ensemble, got {model!r}.")
    return Foreign(model)
