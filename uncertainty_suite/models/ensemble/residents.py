"""Runs members for prediction: each design is built and compiled once, then only weights move."""

from collections import OrderedDict
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from uncertainty_suite import engine
from uncertainty_suite.core import trees
from uncertainty_suite.core.trees import Tree
from uncertainty_suite.engine import backend
from uncertainty_suite.models.ensemble import archive, tasks
from uncertainty_suite.models.ensemble.tasks import Outcome, Turn

_DESIGNS = 6
_DESIGN_BYTES = 2**28
_WEIGHT_BYTES = 2**24


class _Weights(NamedTuple):
    design: archive.Design
    constants: str
    values: list[np.ndarray]


class _Resident:
    """A compiled model, in which the members of one design take turns."""

    def __init__(self, turn: Turn) -> None:
        self.model = tasks.load(turn)
        if not self.model.built:
            raise ValueError("It has no weights yet. Train it, or start it with a keras.Input.")
        self.model.optimizer = None  # its variables need neither memory nor loading
        self.size = turn.stored.size
        self.constants = archive.constants(self.model)
        self.network = engine.Network.of(self.model)
        self.holds: tuple[Any, ...] | None = _identity(turn)


_residents: OrderedDict[tuple[Any, ...], _Resident] = OrderedDict()
_weights: OrderedDict[tuple[Any, ...], _Weights] = OrderedDict()


def forget() -> None:
    """Drop the compiled models and the weights that were kept for the next call."""
    _residents.clear()
    _weights.clear()


def _identity(turn: Turn) -> tuple[Any, ...]:
    return turn.stored.path, turn.stored.stamp


def _resident_for(turn: Turn) -> _Resident:
    """A compiled model with this member's weights."""
    identity = _identity(turn)
    kept = _weights.get(identity)
    if kept is None:
        with turn.stored.archive() as file:
            design = archive.Design.read(file, optimizer=False)
    else:
        design = kept.design
    key = design.key(turn.safe_mode)
    resident = _residents.pop(key, None)  # so an interrupted swap leaves nothing half changed
    if resident is not None and resident.holds != identity and not _move_in(resident, turn, kept):
        resident = None
    if resident is None:
        while _residents and (
            len(_residents) >= _DESIGNS or sum(r.size for r in _residents.values()) > _DESIGN_BYTES
        ):
            _residents.popitem(last=False)
        resident = _Resident(turn)
    resident.holds = identity
    _residents[key] = resident
    if kept is None and 4 * resident.model.count_params() <= _WEIGHT_BYTES // 2:
        values = [np.array(variable.numpy()) for variable in resident.model.weights]
        _weights[identity] = _Weights(design, resident.constants, values)
        while sum(v.nbytes for each in _weights.values() for v in each.values) > _WEIGHT_BYTES:
            _weights.popitem(last=False)
    return resident


def _move_in(resident: _Resident, turn: Turn, kept: _Weights | None) -> bool:
    """Swap the member's weights in; say whether the compiled code is right for them."""
    if kept is None:
        with turn.stored.archive() as file:
            swapped = archive.swap_variables(resident.model, file)
        return swapped and archive.constants(resident.model) == resident.constants
    for variable, value in zip(resident.model.weights, kept.values, strict=True):
        backend.assign(variable, value)
    return kept.constants == resident.constants


def row_shapes(turn: Turn) -> Outcome:
    """The task that tells the shapes of the member's inputs."""
    return Outcome(_resident_for(turn).network.row_shapes())


@dataclass(frozen=True)
class Heads:
    """Tells what the member's outputs mean; or gives the error, if `example` does not suit it."""

    example: Tree

    def __call__(self, turn: Turn) -> Outcome:
        network = _resident_for(turn).network
        try:
            network.route.select(network.open(self.example).example)
        except (TypeError, ValueError) as error:
            return Outcome(error)
        return Outcome(network.heads())


class Part(NamedTuple):
    """One member's outputs for some leading rows, and which of those rows were finite."""

    heads: Tree
    valid: np.ndarray
    outputs: Tree
    padding: list[Any] | None


@dataclass(frozen=True)
class Predict:
    """Gives the `Part` for as many rows of `inputs` as have room in `max_bytes`."""

    inputs: Tree
    batch_size: int | None
    handles_nan: bool
    max_bytes: int

    def __call__(self, turn: Turn) -> Outcome:
        network = _resident_for(turn).network
        pieces, room = [], self.max_bytes
        for piece in network.predict(network.open(self.inputs), self.batch_size, self.handles_nan):
            pieces.append(piece)
            room -= sum(leaf.nbytes for leaf in trees.leaves(piece))
            if room <= 0:
                break
        outputs, valid, padding = trees.join_rows(pieces)
        return Outcome(Part(network.heads(), valid, outputs, padding))
