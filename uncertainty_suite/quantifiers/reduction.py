"""Score a model's outputs inside its program, so that only a few numbers a row come back."""

import copy
import inspect
from collections.abc import Hashable
from numbers import Number
from types import CodeType
from typing import Any, NamedTuple

import numpy as np

from uncertainty_suite.core import trees
from uncertainty_suite.core.trees import Tree
from uncertainty_suite.quantifiers import arrays
from uncertainty_suite.quantifiers.arrays import Array
from uncertainty_suite.quantifiers.base import Quantifier
from uncertainty_suite.quantifiers.heads import Head
from uncertainty_suite.quantifiers.scoring import Padding, Pair, Scorer

_SETTING = (Number, str, type(None))


class Reduced(NamedTuple):
    """What a program returns for each row. Its size does not depend on the number of samples.

    Attributes:
        pairs: The predictions and scores of each quantifier.
        finite: Whether the outputs were free of NaN and infinity.
        extremes: What the host needs to check each output that was read as probabilities. A program
            can return only tensors, so each key holds a serial number and the head: "0, softmax".
    """

    pairs: list[Pair]
    finite: Array
    extremes: dict[str, Array]


class Reduction:
    """The quantifiers of one call, in a form that a compiled program can end in.

    The program calls `reduction(samples, point, padding)` on tensors, and the host then calls
    `finish` on what comes back. Reductions that compute the same are equal, so that a later call
    finds the compiled program again.

    Args:
        scorer: The quantifiers.
        heads: What each output means, after `Head.decide`.
        skips_padding: Whether padded positions get the score NaN.

    Attributes:
        is_ours: Whether all formulas are the library's own, and so are known to take tensors.
        is_traceable: Whether they may all take tensors. If not, only `on_host` can be used.
    """

    def __init__(self, scorer: Scorer, heads: Tree, skips_padding: bool = True) -> None:
        keys = [*map(formula_key, scorer.quantifiers)]
        self.is_ours = all(each._has_our_formula() for each in scorer.quantifiers)
        self.is_traceable = None not in keys
        if self.is_traceable and not self.is_ours:
            # The user may change their quantifier before the program is traced again.
            scorer = scorer.replacing(lambda each: [copy.copy(each)])
        self.scorer, self.heads, self.skips_padding = scorer, heads, skips_padding
        self._key = (*keys, scorer.settings, *trees.leaves(heads), skips_padding)
        self._hash = hash(self._key)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Reduction) and self._key == other._key

    def __call__(self, samples: Tree, point: Tree, padding: Padding) -> Reduced:
        """Apply the formulas to tensors, inside a program."""
        samples, point = outputs = trees.map_leaves(arrays.at_least_single, (samples, point))
        if samples is not None:
            self.scorer.check_sample_count(trees.leaves(samples)[0].shape[1], self.heads)
        extremes: dict[str, Array] = {}

        def note(head: Head, values: Array) -> None:
            if (found := head._extremes(values)) is not None:
                extremes[f"{len(extremes)}, {head.value}"] = found

        real = padding if self.skips_padding else None
        pairs = self.scorer.calculate(self.heads, samples, point, real, note)
        return Reduced(pairs, arrays.finite_rows(outputs), extremes)

    def finish(self, reduced: Reduced, valid: np.ndarray, first_row: int) -> list[Pair]:
        """On the host: refuse outputs that were not probabilities, and blank the unknown rows."""
        unknown = ~(reduced.finite & valid)
        for name, extremes in trees.blank_rows(reduced.extremes, unknown).items():
            Head(name.partition(", ")[2])._check_extremes(extremes, first_row)
        pairs = trees.map_leaves(lambda x: x.astype(int) if x.dtype == "i4" else x, reduced.pairs)
        return self.scorer.finish(pairs, unknown)

    def on_host(
        self, samples: Tree, point: Tree, padding: Padding, valid: np.ndarray, first_row: int
    ) -> list[Pair]:
        """Apply the formulas and the checks to NumPy arrays, with no program."""
        real = padding if self.skips_padding else None
        return self.scorer.score(self.heads, samples, point, valid, first_row, real)


def formula_key(quantifier: Quantifier) -> Hashable:
    """A value, equal for quantifiers that compute the same; None if it must not be traced."""
    kind = type(quantifier)
    if quantifier._has_our_formula():
        parts = [formula_key(x) for x in vars(quantifier).values() if isinstance(x, Quantifier)]
        own = [x for x in vars(quantifier).values() if isinstance(x, _SETTING)]
        return None if None in parts else (kind, repr(quantifier), *own, *parts)
    read = attributes_read(kind.calculate, quantifier)
    if read is None or not all(isinstance(x, _SETTING) for x in read.values()):
        return None
    return (kind, *read.values())


def attributes_read(formula: Any, owner: Any) -> dict[str, Any] | None:
    """The attributes of `owner` that a user's formula names; None if it must not be traced.

    Users are promised NumPy arrays, unless their formula calls `namespace`. A compiled program also
    freezes every value that the formula reads. So the formula may read only libraries, which do not
    change, and its owner's attributes, whose values become part of the program's key.
    """
    code = getattr(formula, "__code__", None)
    if code is None or "namespace" not in (names := _names(code)):
        return None
    outer = [formula.__globals__[name] for name in names if name in formula.__globals__]
    outer += (cell.cell_contents for cell in formula.__closure__ or ())
    if {"random", "getattr", "vars"} & {*names} or not all(map(_is_library, outer)):
        return None
    read = {name: getattr(owner, name) for name in names if hasattr(owner, name)}
    return read if all(_is_library(x) for x in read.values() if callable(x)) else None


def _names(code: CodeType) -> list[str]:
    """The globals and attributes that code names, also in its inner functions."""
    inner = (each for each in code.co_consts if isinstance(each, CodeType))
    return [*code.co_names, *(name for each in inner for name in _names(each))]


def _is_library(value: Any) -> bool:
    if not (inspect.ismodule(value) or inspect.isroutine(value)):
        return False
    module = value.__name__ if inspect.ismodule(value) else value.__module__ or ""
    return module.partition(".")[0] in ("keras", "math", "numpy", "uncertainty_suite")
