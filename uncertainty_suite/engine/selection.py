"""Which layers of a model are sampled."""

import inspect
import uuid
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import keras

from uncertainty_suite import engine
from uncertainty_suite.engine import internals

NOISE_LAYERS = (
    keras.layers.Dropout,
    keras.layers.AlphaDropout,
    keras.layers.GaussianDropout,
    keras.layers.GaussianNoise,
)
Position = tuple[int, ...]
"""The index of a layer among its parent's children, after those of its parents. Unlike a generated
name, it is the same after loading."""


@dataclass(frozen=True)
class StochasticMode:
    """Ties layers to a `StochasticFunctional`, which then samples those layers and no others.

    It holds no state: bound layers train and predict as Keras's own do.
    """

    key: str = field(default_factory=lambda: uuid.uuid4().hex)


def as_mode(mode: StochasticMode | str | None) -> StochasticMode | None:
    """Accept a mode, or its key as found in a saved configuration."""
    if not isinstance(mode, StochasticMode | str | None):
        raise TypeError(f"stochastic_mode must be a us.models.StochasticMode(), got {mode!r}.")
    return StochasticMode(mode) if isinstance(mode, str) else mode


@dataclass(frozen=True)
class Selection:
    """A user's choice of layers. A model keeps it as `selection`, and it holds when nested too.

    Attributes:
        mode: If given, only layers bound to it are sampled by default.
        include: Layers that are sampled, in training mode, although they would not be.
        exclude: Layers that are not sampled, with everything inside them.
    """

    mode: StochasticMode | None = None
    include: tuple[Position, ...] = ()
    exclude: tuple[Position, ...] = ()

    def get_config(self) -> dict[str, Any]:
        return {
            "mode": self.mode and self.mode.key,
            "include": [list(position) for position in self.include],
            "exclude": [list(position) for position in self.exclude],
        }

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "Selection":
        include, exclude = (tuple(map(tuple, config[key])) for key in ("include", "exclude"))
        return cls(as_mode(config["mode"]), include, exclude)


def positions(model: keras.Layer, wanted: Iterable[keras.Layer | str]) -> tuple[Position, ...]:
    """Find layers that are given as objects, by path, or by a name that only one layer has."""
    position_of: dict[int, Position] = {id(model): ()}
    paths = dict(engine.walk(model))
    for parent in (model, *paths.values()):
        for index, child in enumerate(internals.children(parent)):
            position_of.setdefault(id(child), (*position_of[id(parent)], index))

    def find(each: keras.Layer | str) -> Position:
        exact = [x for path, x in paths.items() if each is x or each == path]
        matches = exact or [x for x in paths.values() if each == x.name]
        if len(matches) != 1:
            raise ValueError(
                f"Expected one layer of the model to match {each!r}, found {len(matches)}. "
                f"Give one of these paths: {', '.join(paths)}."
            )
        return position_of[id(matches[0])]

    return tuple(map(find, [wanted] if isinstance(wanted, str | keras.Layer) else wanted))


def sampled_layers(model: keras.Layer, selection: Selection) -> dict[str, keras.Layer]:
    """The layers that sampling turns on, by path."""
    included: set[int] = set()
    excluded: set[int] = set()
    owners = [(model, selection)] + [
        (layer, layer.selection)
        for layer in engine.all_layers(model)
        if isinstance(getattr(layer, "selection", None), Selection)
    ]
    for owner, choice in owners:
        included.update(id(_at(owner, position)) for position in choice.include)
        for position in choice.exclude:
            excluded.update(map(id, engine.all_layers(_at(owner, position))))
        if choice.mode is not None:
            unbound = (
                x
                for x in engine.all_layers(owner)
                if getattr(x, "stochastic_mode", None) != choice.mode
            )
            excluded.update(id(x) for x in unbound if id(x) not in included)
    return {
        path: layer
        for path, layer in [(model.name, model), *engine.walk(model)]
        if id(layer) not in excluded and (id(layer) in included or _is_random(layer))
    }


def is_recurrent_cell(layer: keras.Layer) -> bool:
    """Whether `layer` is one of the cells that draw their own dropout masks."""
    return hasattr(layer, "get_recurrent_dropout_mask")


def _is_random(layer: keras.Layer) -> bool:
    if hasattr(layer, "use_for_sampling"):
        return bool(layer.use_for_sampling)
    if isinstance(layer, keras.layers.GaussianNoise):
        return layer.stddev > 0
    if isinstance(layer, NOISE_LAYERS):
        return layer.rate > 0
    if is_recurrent_cell(layer):
        return layer.dropout > 0 or layer.recurrent_dropout > 0
    if isinstance(layer, keras.layers.Attention):
        return layer.dropout > 0
    draws_in_inference_too = "training" not in inspect.signature(layer.call).parameters
    return draws_in_inference_too and bool(internals.seed_generators(layer))


def _at(layer: keras.Layer, position: Position) -> keras.Layer:
    for index in position:
        layer = internals.children(layer)[index]
    return layer
