"""A monitor as a pure function of a pass's tensors and of what it has learned.

What was learned is an argument of the program, and no constant in it. So a new fit needs no new
compiling, and a large table is held on the device once.
"""

import copy
import functools
import math
import warnings
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import keras
import numpy as np
from keras import ops

from uncertainty_suite.core import trees
from uncertainty_suite.core.trees import FLOAT32_MAX, Tree
from uncertainty_suite.engine import backend, internals
from uncertainty_suite.features import Block
from uncertainty_suite.monitors.numerics import LastStep, widest_row
from uncertainty_suite.quantifiers.arrays import Array

if TYPE_CHECKING:
    from uncertainty_suite.monitors.base import Monitor

_KEPT = {"model", "handles_nan", "from_logits", "conventions", "_network", "_values", "_fitted"}
_LEFT_OUT = {"data", "columns_", "seed_", "_train", "_fitted_for", "_loaded_for", "_prepared"}
_SMALL = 2**14
"""Arrays up to this size travel as one, since each argument costs time at every call."""

_SAFE = 1e15
"""A product of two numbers below this, or above its inverse, keeps its digits in float32."""


class Formula:
    """The code and settings of a monitor, without its numbers. Equal keys give equal programs.

    Attributes:
        taps: What it reads of a pass.
        width: About how many values it makes for one row.
        arguments: How many arrays hold its numbers.
        is_ours: Whether its code is the library's, which is known to take tensors.
    """

    def __init__(self, monitor: "Monitor", state: Tree) -> None:
        self.extractor, self.reads = monitor.network, tuple(monitor.reads)
        self.taps = tuple(dict.fromkeys(self.extractor.taps(*self.reads)))
        self.width, self.is_ours = widest_row(state), is_ours(monitor)
        self._blank = copy.copy(monitor)
        self._blank.__dict__ = {k: v for k, v in vars(self._blank).items() if k in _KEPT}
        self._structure = trees.structure(state)
        self._places = tuple(map(_place_of, trees.leaves(state)))
        self.arguments = 1 + sum(how == "alone" for how, _ in self._places)
        settings = repr({**monitor.get_parameters(), "threshold": None})
        code = type(monitor), type(monitor).score, settings, self._structure, self._places
        self.key = (*code, self.extractor, self.extractor.layout.link, self.reads, self.taps)

    def __call__(self, stored: dict[Any, Any], arrays: Sequence[Array]) -> LastStep:
        """The scores, from the tensors of the taps and of "inputs". Overflow gives NaN."""
        monitor = copy.copy(self._blank)
        vars(monitor).update(self._unpacked(*arrays))
        finite = [ops.all(ops.abs(stored[tap]) <= FLOAT32_MAX, axis=1) for tap in self.taps]
        valid = functools.reduce(ops.logical_and, finite) if finite else None
        rows = ops.shape(trees.leaves(stored["inputs"])[0])[0]
        marks = ops.ones((rows,), "bool") if valid is None else valid
        block = Block(self.extractor, stored | {"valid": marks, "y": None})
        found: Any = monitor.score(*(block[signal] for signal in self.reads))
        step, values = found if isinstance(found, LastStep) else (_itself, (found,))
        if not self.is_ours and not all(ops.is_tensor(x) and len(x.shape) == 1 for x in values):
            raise TypeError("The score is not a tensor with one number for each row.")
        values = [ops.where(marks, ops.cast(x, "float32"), math.nan) for x in values]
        return LastStep(step, tuple(values))

    def _unpacked(self, together: Array, *alone: Array) -> Tree:
        leaves, start, others = [], 0, iter(alone)
        for how, detail in self._places:
            if how == "together":
                part = together[start : (start := start + math.prod(detail))]
                leaves.append(ops.reshape(part, detail))
            else:
                leaves.append(next(others) if how == "alone" else detail)
        return self._structure.unflatten(leaves)


class Prepared:
    """A monitor's `Formula` with its numbers, for as long as it `is_current`."""

    def __init__(self, monitor: "Monitor") -> None:
        self._attributes, self._layout = _attributes(monitor), monitor.network.layout
        state = {k: v for k, v in self._attributes.items() if k not in _KEPT}
        self.formula, self._leaves = Formula(monitor, state), trees.leaves(state)

    def is_current(self, monitor: "Monitor") -> bool:
        """A user's monitor may have changed its arrays in place, so it never is."""
        now, then = _attributes(monitor), self._attributes
        is_same = len(now) == len(then) and all(now.get(k) is v for k, v in then.items())
        return is_same and self.formula.is_ours and monitor.network.layout is self._layout

    def arrays(self) -> list[np.ndarray]:
        """The arguments of the formula, in single precision."""
        together, alone = [np.zeros(1, np.float32)], []  # never empty
        with np.errstate(over="ignore"):
            for leaf in self._leaves:
                if (how := _place_of(leaf)[0]) == "together":
                    together.insert(-1, np.ravel(leaf).astype(np.float32))
                elif how == "alone":
                    alone.append(np.asarray(leaf, _NARROW_TYPES[leaf.dtype.kind]))
        return [np.concatenate(together), *alone]

    @functools.cached_property
    def tensors(self) -> list[Array]:
        """The same on the device."""
        return backend.to_tensors(self.arrays())

    @functools.cached_property
    def suits_single_precision(self) -> bool:
        """False for what was learned from activations of an extreme size."""
        numbers = [x for x in self._leaves if _place_of(x)[0] != "fixed" and np.size(x)]
        sizes = [max(float(np.max(x)), -float(np.min(x))) for x in numbers]
        return all(size == 0 or 1 / _SAFE < size < _SAFE for size in sizes)


_NARROW_TYPES = {"f": np.float32, "i": np.int32, "u": np.int32, "b": np.bool_}


def is_ours(monitor: "Monitor") -> bool:
    """Whether a monitor is one of the library's."""
    return type(monitor).__module__.startswith("uncertainty_suite.monitors.")


def why_not_traced(monitor: "Monitor", prepared: Prepared, exactly: bool) -> str | None:
    """What keeps a user's formula out of a program; None if nothing does.

    It must run without values, and give on tensors what it gives on NumPy arrays.

    Args:
        exactly: Whether it is also kept out for computing in double precision.
    """
    formula = prepared.formula
    if formula.is_ours:
        return None
    if {"inputs", "labels", "classes"} & set(formula.reads) or not formula.taps:
        return "it reads more than the model computes"
    if not all(isinstance(x, str | int | tuple) for _, x in formula._places):
        return "it holds other things than arrays, numbers and strings"
    network = formula.extractor.network
    obstacle, is_double = network.cached(("tried", formula.key), lambda: _try(monitor, prepared))
    return obstacle or ("it computes in double precision" if exactly and is_double else None)


def _try(monitor: "Monitor", prepared: Prepared) -> tuple[str | None, bool]:
    formula, extractor = prepared.formula, prepared.formula.extractor
    taps = extractor.run(extractor.network.example, formula.taps)
    rows = [taps[tap] for tap in formula.taps]

    def scores(tensors: list[Array]) -> Array:
        stored = dict(zip(formula.taps, tensors, strict=True)) | {"inputs": tensors}
        return formula(stored, backend.to_tensors(prepared.arrays())).values[0]

    try:
        with warnings.catch_warnings(action="ignore"), backend.without_gradients():
            internals.trace_shapes(scores, [keras.KerasTensor((None, x.shape[1])) for x in rows])
            found = trees.to_numpy(scores(backend.to_tensors(rows)))
            block = Block(extractor, taps | {"valid": np.ones(len(found), bool), "y": None})
            wanted = trees.to_numpy(monitor.score(*(block[signal] for signal in formula.reads)))
            np.testing.assert_allclose(found, wanted, rtol=1e-4, atol=1e-6)
    except AssertionError:
        return "it gives other scores on tensors than on NumPy arrays", False
    except Exception as error:  # it is the host's to say whether the formula itself is at fault
        return f"on tensors it raises {type(error).__name__}", False
    return None, wanted.dtype == np.float64


def _attributes(monitor: "Monitor") -> dict[str, Any]:
    return {k: v for k, v in vars(monitor).items() if k not in _LEFT_OUT}


def _place_of(leaf: Any) -> tuple[str, Any]:
    """How a value gets into a program, with its shape; or "fixed", with the value itself."""
    is_array = isinstance(leaf, np.ndarray) and leaf.dtype.kind in _NARROW_TYPES
    if isinstance(leaf, float | np.floating) or (
        is_array and leaf.dtype.kind == "f" and leaf.size <= _SMALL
    ):
        return "together", np.shape(leaf)
    return ("alone", leaf.shape) if is_array else ("fixed", leaf)


def _itself(scores: Array) -> Array:
    return scores
