"""A monitor as a pure function of a pass's tensors and of what it has learned.

What was learned is passed to the compiled program as arguments, and is not baked into it. So a new
fit needs no new compiling, and a large table is held on the device only once.
"""

import copy
import functools
import math
from collections.abc import Sequence
from numbers import Number
from typing import TYPE_CHECKING, Any

import numpy as np
from keras import ops

from uncertainty_suite.core import trees
from uncertainty_suite.core.trees import Tree
from uncertainty_suite.engine import backend
from uncertainty_suite.features import Block
from uncertainty_suite.monitors.numerics import LastStep, widest_row
from uncertainty_suite.quantifiers.arrays import Array, finite_rows
from uncertainty_suite.quantifiers.reduction import attributes_read

if TYPE_CHECKING:
    from uncertainty_suite.monitors.base import Monitor

_KEPT = {"model", "handles_nan", "from_logits", "conventions", "_network", "_values", "_fitted"}
"""A monitor's settings, which a program keeps. Its other attributes are the program's numbers."""

_LEFT_OUT = {"data", "columns_", "seed_", "_train", "_fitted_for", "_loaded_for", "_prepared"}
_LEFT_OUT |= {"_threshold_is_given", "_not_saved", "_settings"}
"""Attributes that no formula reads."""

_SMALL = 2**14
"""Arrays up to this size are joined into one, since each argument costs time at every call."""

_SAFE = 1e15
"""A product of two numbers below this, or above its inverse, keeps its digits in float32."""


class Formula:
    """The code and settings of a monitor, without the numbers that it has learned.

    Attributes:
        key: Two formulas with the same key can share one compiled program.
        taps: The tensors of the model's pass that it reads.
        width: About how many values it computes for one row, which bounds the batch size.
        arguments: How many arrays its numbers are packed into.
        is_ours: Whether its code is the library's, which is known to take tensors.
        obstacle: Why a user's code must not be tried on tensors; or None.
    """

    def __init__(self, monitor: "Monitor", state: Tree) -> None:
        self.extractor, self.reads = monitor.network, tuple(monitor.reads)
        self.taps = tuple(dict.fromkeys(self.extractor.taps(*self.reads)))
        self.width = widest_row(state)
        self.is_ours = type(monitor).__module__.startswith(f"{__package__}.")
        self._blank = copy.copy(monitor)
        self._blank.__dict__ = {k: v for k, v in vars(self._blank).items() if k in _KEPT}
        self._structure = trees.structure(state)
        self._places = tuple(map(_place_of, trees.leaves(state)))
        self.arguments = 1 + sum(how == "alone" for how, _ in self._places)
        settings = repr({**monitor.get_parameters(), "threshold": None})
        self.obstacle, shared = (None, ()) if self.is_ours else self._examine(monitor)
        code = type(monitor), type(monitor).score, settings, shared, self._structure, self._places
        self.key = (*code, self.extractor, self.extractor.layout.link, self.reads, self.taps)

    def __call__(self, stored: dict[Any, Any], arrays: Sequence[Array]) -> LastStep:
        """The scores, from the tensors of the taps and of "inputs". Overflow gives NaN."""
        monitor = copy.copy(self._blank)
        vars(monitor).update(self._unpacked(*arrays))
        is_finite = finite_rows([stored[tap] for tap in self.taps])
        if is_finite is None:
            is_finite = ops.ones(ops.shape(trees.leaves(stored["inputs"])[0])[:1], "bool")
        block = Block(self.extractor, stored | {"valid": is_finite, "y": None})
        found: Any = monitor.score(*(block[signal] for signal in self.reads))
        step, values = found if isinstance(found, LastStep) else (_itself, (found,))
        if not self.is_ours and not all(ops.is_tensor(x) and len(x.shape) == 1 for x in values):
            raise TypeError("The score is not a tensor with one number for each row.")
        checked = (ops.where(is_finite, ops.cast(x, "float32"), math.nan) for x in values)
        return LastStep(step, tuple(checked))

    def _examine(self, monitor: "Monitor") -> tuple[str | None, tuple[Any, ...]]:
        """The `obstacle` in a user's monitor, and the attributes of its class that it reads."""
        read = attributes_read(type(monitor).score, monitor)
        if read is None:
            return "it does not ask for the namespace of its arrays, or reads outer variables", ()
        if {"inputs", "labels", "classes"} & set(self.reads) or not self.taps:
            return "it reads more than the model computes", ()
        own = {*vars(monitor), *monitor.get_parameters()}
        shared = tuple(x for name, x in read.items() if name not in own and not callable(x))
        fixed = [x for how, x in self._places if how == "fixed"]
        if not all(isinstance(x, Number | str | None) for x in [*shared, *fixed]):
            return "it holds other things than arrays, numbers and strings", ()
        return None, shared

    def _unpacked(self, together: Array, *alone: Array) -> Tree:
        """Undo `Prepared.arrays`: the monitor's learned attributes, as tensors."""
        leaves, start, others = [], 0, iter(alone)
        for how, detail in self._places:
            if how == "together":
                part = together[start : (start := start + math.prod(detail))]
                leaves.append(ops.reshape(part, detail))
            else:
                leaves.append(next(others) if how == "alone" else detail)
        return self._structure.unflatten(leaves)


class Prepared:
    """A monitor's `Formula`, together with its learned numbers as a program takes them."""

    def __init__(self, monitor: "Monitor") -> None:
        self._attributes, self._layout = _attributes(monitor), monitor.network.layout
        state = {k: v for k, v in self._attributes.items() if k not in _KEPT}
        self.formula, self._leaves = Formula(monitor, state), trees.leaves(state)

    def is_current(self, monitor: "Monitor") -> bool:
        """Whether the monitor still has these numbers.

        For a user's monitor it is always False, since that may have changed its arrays in place.
        """
        now, then = _attributes(monitor), self._attributes
        is_same = len(now) == len(then) and all(now.get(k) is v for k, v in then.items())
        return is_same and self.formula.is_ours and monitor.network.layout is self._layout

    def arrays(self) -> list[np.ndarray]:
        """The arguments of the formula, in single precision."""
        together = [np.zeros(1, np.float32)]  # never empty
        alone: list[np.ndarray] = []
        with np.errstate(over="ignore"):
            for leaf in self._leaves:
                if (how := _place_of(leaf)[0]) == "together":
                    together.insert(-1, np.ravel(leaf).astype(np.float32))
                elif how == "alone":
                    alone.append(np.asarray(leaf, _NARROW_TYPES[leaf.dtype.kind]))
        return [np.concatenate(together), *alone]

    @functools.cached_property
    def tensors(self) -> list[Array]:
        """The `arrays`, on the device."""
        return backend.to_tensors(self.arrays())

    @functools.cached_property
    def suits_single_precision(self) -> bool:
        """False for what was learned from activations of an extreme size."""
        numbers = [x for x in self._leaves if _place_of(x)[0] != "fixed" and np.size(x)]
        sizes = [max(float(np.max(x)), -float(np.min(x))) for x in numbers]
        return all(size == 0 or 1 / _SAFE < size < _SAFE for size in sizes)


def prepared_for(monitor: "Monitor") -> Prepared:
    """A monitor's formula and numbers. The monitor keeps them until either changes."""
    if monitor._prepared is None or not monitor._prepared.is_current(monitor):
        monitor._prepared = Prepared(monitor)
    return monitor._prepared


_NARROW_TYPES = {"f": np.float32, "i": np.int32, "u": np.int32, "b": np.bool_}


def _attributes(monitor: "Monitor") -> dict[str, Any]:
    return {k: v for k, v in vars(monitor).items() if k not in _LEFT_OUT}


def _place_of(leaf: Any) -> tuple[str, Any]:
    """How a learned value gets into a program.

    Small float arrays go `"together"` in one argument, and other arrays each go `"alone"`. Both
    come with their shape. Anything else is `"fixed"` in the program, and comes with its value.
    """
    is_array = isinstance(leaf, np.ndarray) and leaf.dtype.kind in _NARROW_TYPES
    if isinstance(leaf, float | np.floating) or (
        is_array and leaf.dtype.kind == "f" and leaf.size <= _SMALL
    ):
        return "together", np.shape(leaf)
    return ("alone", leaf.shape) if is_array else ("fixed", leaf)


def _itself(scores: Array) -> Array:
    return scores
