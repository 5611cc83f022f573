"""The cache of compiled models. A design is built and compiled once, and then only weights move.

Only one thread at a time works on members, so nothing here needs a lock.
"""

import math
from collections.abc import Callable
from enum import Enum, auto
from typing import Any

import keras

from uncertainty_suite.core import trees
from uncertainty_suite.core.fingerprint import digest
from uncertainty_suite.engine import Network, attributes, backend, internals, routes
from uncertainty_suite.engine.views import all_layers
from uncertainty_suite.models.ensemble import archive
from uncertainty_suite.models.ensemble.store import Member

_MODELS = 6  # the most models that the cache keeps
_MODEL_BYTES = 2**28  # and their largest total size
_WEIGHT_BYTES = 2**24  # the most that is kept of members' weights, to save reading them again

_cache: list["CompiledMember"] = []  # the one that was used last is last


class Purpose(Enum):
    """What a model is compiled for."""

    PREDICT = auto()
    TRAIN = auto()


class CompiledMember:
    """A member's model, and with it the code that Keras and the engine have compiled for it.

    `take` removes it from the cache before another member's weights go in, and `put_back` returns
    it. An interrupt in between therefore leaves no model with mixed weights in the cache.
    """

    def __init__(self, member: Member, safe_mode: bool, purpose: Purpose) -> None:
        while len(_cache) >= _MODELS or sum(each._size for each in _cache) > _MODEL_BYTES:
            del _cache[0]
        self.design, self._purpose = _design(member, purpose), purpose
        load = archive.load_for_prediction if purpose is Purpose.PREDICT else archive.load
        self.model = load(member, safe_mode)
        self._key = self.design.key(safe_mode)
        self._size: int = member.size
        self._frozen_layers = _frozen_layers(self.model)
        self._constants = self._read_constants()
        self._weight_bytes = 4 * sum(math.prod(weight.shape) for weight in self.model.weights)
        self._weights: dict[tuple[Any, ...], Callable[[], None]] = {}  # each restores a member's
        self._held: tuple[Any, ...] | None = None  # the identity of the member that it holds now
        self._checked: set[tuple[Any, ...]] = set()
        self._hold(member)

    @classmethod
    def take(cls, member: Member, safe_mode: bool, purpose: Purpose) -> "CompiledMember | None":
        """A model from the cache with this member's weights, if its compiled code suits them."""
        alike = [each for each in _cache if each._purpose is purpose]
        known = (each.design for each in alike if member.identity in (each._held, *each._weights))
        key = (next(known, None) or _design(member, purpose)).key(safe_mode)
        found = next((each for each in alike if each._key == key), None)
        if found is None:
            return None
        _cache.remove(found)
        return found if found._swap_in(member) else None

    def put_back(self) -> None:
        """Keep the model for the next member, and small members' weights for the next call."""
        _cache.append(self)
        while sum(len(each._weights) * each._weight_bytes for each in _cache) > _WEIGHT_BYTES:
            oldest = next(each._weights for each in _cache if each._weights)
            del oldest[next(iter(oldest))]

    def _swap_in(self, member: Member) -> bool:
        """Give the model this member's weights, and return whether it now computes that member."""
        if member.identity == self._held:
            return True
        if (restore := self._weights.get(member.identity)) is not None:
            restore()
            self._held = member.identity
            return self._follows_own_predict(member)
        derived = [dict(vars(layer)) for layer in self._frozen_layers]
        with member.archive() as file:
            if not archive.swap_variables(self.model, file):
                return False
        if self._read_constants() != self._constants:
            return False
        for layer, before in zip(self._frozen_layers, derived, strict=True):
            # Loading has replaced their constants by equal copies, which would cause a recompile.
            vars(layer).update(before)
        self._hold(member)
        return self._follows_own_predict(member)

    def _follows_own_predict(self, member: Member) -> bool:
        """Whether the engine's route gives what a model's own `predict` does with these weights.

        The route was checked with another member's weights. A step in `predict` may have had no
        effect with those, such as a factor of 1, and so have been left out.
        """
        if member.identity in self._checked or not routes.has_own_predict(self.model):
            return True
        network = Network.of(self.model)
        if network.example is None:
            return True
        self._checked.add(member.identity)
        source = network.open(network.example)
        ours, own = (trees.join_rows(network.predict(source, by_keras=by)) for by in (False, True))
        return routes.agree(ours[0], own[0], routes.tolerance_of(self.model))

    def _hold(self, member: Member) -> None:
        """Note that the model has this member's weights, unless training will change them."""
        if self._purpose is Purpose.PREDICT:
            self._held = member.identity
            if 0 < self._weight_bytes <= _WEIGHT_BYTES // 2:
                self._weights[self._held] = backend.snapshot(self.model.weights)

    def _read_constants(self) -> list[str]:
        """A digest of each value that the compiled code may hold as a constant."""
        values: list[Any] = []
        for layer in self._frozen_layers:
            entries: dict[str, Any] = {}
            layer.save_own_variables(entries)
            values += entries.values()
        return [*map(digest, values)]


def network_of(member: Member, safe_mode: bool, follows_predict: bool) -> Network:
    """The handle on a model that has this member's weights, until another is asked for."""
    compiled = CompiledMember.take(member, safe_mode, Purpose.PREDICT)
    compiled = compiled or CompiledMember(member, safe_mode, Purpose.PREDICT)
    compiled.put_back()
    return Network.of(compiled.model, follows_predict)


def clear() -> None:
    """Drop the compiled models and the weights that were kept for the next call."""
    _cache.clear()


def _design(member: Member, purpose: Purpose) -> archive.Design:
    with member.archive() as file:
        return archive.Design.read(file, optimizer=purpose is not Purpose.PREDICT)


def _frozen_layers(model: keras.Model) -> list[keras.Layer]:
    """The layers whose state the compiled code may hold as constants, where no swap reaches it.

    One that loads itself in its own way may compute with copies of what it has loaded, as
    `Normalization` does. A preprocessor runs outside the model, which need not even list it.
    """
    inside = {id(layer) for layer in all_layers(model)}
    inside -= {id(each) for each in attributes.held_by(getattr(model, "preprocessor", None))}
    layers = (each for each in attributes.held_by(model) if isinstance(each, keras.Layer))
    return [x for x in layers if id(x) not in inside or not internals.loads_only_variables(x)]
