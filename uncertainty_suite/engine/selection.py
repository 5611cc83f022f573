"""Which layers of a model are sampled."""

import uuid
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import keras

from uncertainty_suite.engine import internals
from uncertainty_suite.engine.observation import (
    Observation,
    has_seeds,
    is_augmentation,
    is_noise_layer,
)
from uncertainty_suite.engine.views import all_layers, walk

Position = tuple[int, ...]
"""The index of a layer among its parent's children, after those of its parents. Unlike a generated
name, it is the same after loading."""


@dataclass(frozen=True)
class StochasticMode:
    """Ties layers to a `StochasticFunctional`, which then samples those layers and no others.

    Pass one mode as `stochastic_mode` to the model and to each `us.layers` noise layer that it
    should sample. The mode holds no state, so those layers train and predict as Keras's own do.

    Args:
        key: Identifies the mode in a saved model. Leave it out.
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
    paths = dict(walk(model))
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


@dataclass(frozen=True)
class Choice:
    """A `Selection` in which each position has been looked up, and replaced by its layer."""

    mode: StochasticMode | None = None
    include: tuple[keras.Layer, ...] = ()
    exclude: tuple[keras.Layer, ...] = ()

    @classmethod
    def of(cls, owner: keras.Layer, selection: Selection) -> "Choice":
        include, exclude = (
            tuple(layer_at(owner, position) for position in listed)
            for listed in (selection.include, selection.exclude)
        )
        return cls(selection.mode, include, exclude)


@dataclass
class NoiseSources:
    """The sources of a model's noise, by the paths of their layers.

    Attributes:
        sampled: The layers that are sampled.
        skipped: For each of the others, the reason why it is not.
    """

    sampled: dict[str, keras.Layer] = field(default_factory=dict)
    skipped: dict[str, str] = field(default_factory=dict)


def noise_sources(model: keras.Layer, choice: Choice, seen: Observation) -> NoiseSources:
    """Decide what sampling turns on, from the layers' kinds and what training mode has shown."""
    included, left_out = _choices(model, choice)
    sources = NoiseSources()
    for path, layer in [(model.name, model), *walk(model, borrowed=True)]:
        key = id(layer)
        is_known = is_noise_layer(layer) or (is_augmentation(layer) and has_seeds(layer))
        if not (is_known or key in included or key in seen.effects or key in seen.failures):
            continue
        reason = left_out.get(key) or (None if key in included else _rule_against(layer, seen))
        if reason is None:
            sources.sampled[path] = layer
        else:
            sources.skipped[path] = reason
    return sources


def _choices(model: keras.Layer, choice: Choice) -> tuple[set[int], dict[int, str]]:
    """The ids of the layers that the user wants, and of those that they do not, with the reason."""
    included: set[int] = set()
    left_out: dict[int, str] = {}
    owners = [(model, choice)] + [
        (layer, Choice.of(layer, layer.selection))
        for layer in all_layers(model)
        if isinstance(getattr(layer, "selection", None), Selection)
    ]
    for owner, chosen in owners:
        included.update(map(id, chosen.include))
        for layer in all_layers(owner, borrowed=True) if chosen.mode else ():
            if getattr(layer, "stochastic_mode", None) != chosen.mode and id(layer) not in included:
                left_out[id(layer)] = "it is not bound to the stochastic_mode"
        for layer in chosen.exclude:
            inside = all_layers(layer, borrowed=True)
            left_out |= dict.fromkeys(map(id, inside), "it is excluded")
    return included, left_out


def _rule_against(layer: keras.Layer, seen: Observation) -> str | None:
    """Why a source of noise is not sampled by default; None if it is."""
    if hasattr(layer, "use_for_sampling"):
        return None if layer.use_for_sampling else "its use_for_sampling is False"
    if id(layer) in seen.frozen:
        return "it is called with training=False, so training never had it on"
    if is_noise_layer(layer):
        return None
    if is_augmentation(layer):
        return "it augments the data"
    if id(layer) in seen.failures:
        return f"it fails in training mode, so its noise is unknown: {seen.failures[id(layer)]}"
    if seen.effects[id(layer)].wrote:
        raise ValueError(
            f"In training mode the layer {layer.name!r} adds noise and also updates its state, as "
            "batch normalisation does, and one cannot be had without the other. Decide with "
            f"stochastic_from_keras(model, exclude=[{layer.name!r}]); or with include=, which "
            "samples it in training mode and never keeps the updates."
        )
    return None


def for_clone(
    model: keras.Layer, selection: Selection, clones: dict[int, keras.Layer], clone: keras.Layer
) -> Selection:
    """The same selection for a clone of the model, given the clone of each of its layers by id."""

    def moved(position: Position) -> Position:
        (top,) = positions(clone, clones[id(layer_at(model, position[:1]))])
        return *top, *position[1:]

    include, exclude = (tuple(map(moved, each)) for each in (selection.include, selection.exclude))
    return Selection(selection.mode, include, exclude)


def layer_at(layer: keras.Layer, position: Position) -> keras.Layer:
    """The layer that stands at this position inside `layer`."""
    for index in position:
        layer = internals.children(layer)[index]
    return layer
