"""One pass of a model and the formulas of several monitors, as one program or one traced graph."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from keras import ops

from uncertainty_suite.core.conventions import VERSION_1
from uncertainty_suite.core.progress import progress
from uncertainty_suite.core.trees import FLOAT32_MAX, Tree
from uncertainty_suite.data import Source
from uncertainty_suite.engine import backend, internals, programs, sizes
from uncertainty_suite.engine.inputs import symbolic
from uncertainty_suite.engine.taps import whole_pass_of
from uncertainty_suite.features import NotApplicable
from uncertainty_suite.monitors.formula import Formula, Prepared, prepared_for
from uncertainty_suite.monitors.numerics import LastStep
from uncertainty_suite.quantifiers.arrays import Array

if TYPE_CHECKING:
    from uncertainty_suite.monitors.base import Monitor

_FEW_ROWS = 32
_WIDEST = 2**15
"""A formula wider than this shrinks the batch no further: tiny batches would make it slow."""


class Watched(NamedTuple):
    """What one traced pass gives.

    Attributes:
        outputs: Those of the model.
        padding: For each of the flattened outputs, its real positions or None.
        scores: The monitor's, in single precision. They are +∞ where anything overflowed.
    """

    outputs: Tree
    padding: Any
    scores: Array


Tracer = Callable[[Tree], Watched]


class Team:
    """One pass of the model followed by the formulas of several monitors, and its program."""

    def __init__(self, formulas: Sequence[Formula]) -> None:
        extractor, self._formulas = formulas[0].extractor, formulas
        self._taps = list(dict.fromkeys(tap for formula in formulas for tap in formula.taps))
        self._forward = whole_pass_of(
            extractor.network, self._taps, extractor.layout.channels_first
        )
        self._steps: list[tuple[Callable[..., Array], int]] = []
        self.program = extractor.network.compile(self._columns)

    def __call__(self, inputs: Tree, *arrays: Array) -> tuple[Tree, Any, list[LastStep]]:
        """The outputs, their padding, and each formula's scores."""
        outputs, padding, tensors = self._forward(inputs)
        return outputs, padding, self._apply(inputs, tensors, arrays)

    def scores(self, columns: np.ndarray) -> list[np.ndarray]:
        """Each formula's scores in double precision, from what the program returned."""
        rest = iter(columns.T.astype(float))
        with np.errstate(all="ignore"):
            return [step(*(next(rest) for _ in range(count))) for step, count in self._steps]

    def _columns(self, inputs: Tree, *arrays: Array) -> Array:
        """A few numbers for each row and formula. Nothing else leaves the device."""
        tensors = self._forward(inputs)[2] if self._taps else []

        def columns() -> Array:
            found = self._apply(inputs, tensors, arrays)
            self._steps = [(step, len(values)) for step, values in found]
            return ops.stack([value for each in found for value in each.values], axis=1)

        # Only our own arithmetic is fused. A user's code, or a further pass, may not compile so.
        is_plain = all(f.is_ours and "inputs" not in f.reads for f in self._formulas)
        return (programs.fused(columns) if is_plain else columns)()

    def _apply(self, inputs: Tree, tensors: list[Array], arrays: Sequence[Array]) -> list[LastStep]:
        stored = dict(zip(self._taps, tensors, strict=True)) | {"inputs": inputs}
        rest = iter(arrays)
        return [f(stored, [next(rest) for _ in range(f.arguments)]) for f in self._formulas]


def prepare_all(monitors: Sequence["Monitor"], source: Source) -> list[Prepared] | None:
    """Prepare monitors to share one program on an opened source; None if NumPy must score."""
    first = monitors[0].network
    if not (first.is_keras and backend.scores_in_programs()):
        return None
    # An old file's threshold may equal scores as NumPy rounds them, and a program rounds otherwise.
    if not all(monitor.is_traceable and monitor.conventions != VERSION_1 for monitor in monitors):
        return None
    is_large = source.rows is None or source.rows > _FEW_ROWS
    if (
        is_large
        and not backend.on_accelerator()
        and any(monitor.selects_largest for monitor in monitors)
    ):
        return None
    team = []
    for monitor in monitors:
        own = monitor.network
        if own.network is not first.network or own.handles_nan != first.handles_nan:
            return None
        team.append(prepared := prepared_for(monitor))
        if obstacle(prepared) or not prepared.suits_single_precision:
            return None
    return team


def obstacle(prepared: Prepared) -> str | None:
    """What keeps a user's formula out of a program; None if nothing does."""
    formula = prepared.formula
    if formula.is_ours or formula.obstacle:
        return formula.obstacle
    network = formula.extractor.network

    def error_of_a_trace() -> str | None:
        team, rows = Team([formula]), symbolic(network.prepare(network.example), None)
        try:
            internals.trace_shapes(lambda x: team(x, *backend.to_tensors(prepared.arrays())), rows)
        except Exception as error:  # a fault in the formula itself shows again in NumPy
            return f"on tensors it raises {type(error).__name__}"
        return None

    return network.cached(("traces", formula.key), error_of_a_trace)


def rows_for_a_pass(formulas: Sequence[Formula], source: Source, wish: int | None = None) -> int:
    """The batch size: the network's own or the user's `wish`, unless a formula needs a smaller."""
    network = formulas[0].extractor.network
    size = wish or network.batch_size(source)
    if size == 1 or network.route.depends_on_batch:
        return size
    return min(size, sizes.rows_within_budget(min(max(f.width for f in formulas), _WIDEST)))


def score_batches(
    team: Sequence[Prepared], source: Source, batch_size: int | None
) -> Iterator[tuple[list[np.ndarray], np.ndarray, Tree]]:
    """Yield, for each batch, each monitor's scores, the rows that are valid, and the inputs."""
    formulas = [each.formula for each in team]
    extractor = formulas[0].extractor
    network, arrays = extractor.network, [x for each in team for x in each.tensors]
    compiled = network.cached((Team, *(f.key for f in formulas)), lambda: Team(formulas))
    size = rows_for_a_pass(formulas, source, batch_size)
    batches = network.map(compiled.program, source, size, extractor.handles_nan, arrays=arrays)
    with progress("Scoring", source.rows) as advance:
        for columns, batch in batches:
            yield compiled.scores(columns), batch.valid, batch.raw
            advance(len(batch.valid))


def tracer(monitor: "Monitor", raw: bool) -> Tracer:
    """`Monitor.tracer`, for a monitor whose extractor is open."""
    prepared, network = prepared_for(monitor), monitor.network.network
    if reason := obstacle(prepared):
        raise NotApplicable(
            f"{monitor.name} cannot become part of a graph, since {reason}. Write its score "
            "with us.quantifiers.arrays.namespace(x) in place of NumPy, or call get_scores."
        )
    arrays, version, team = prepared.arrays(), network.structure_key(), Team([prepared.formula])
    route = network.route  # kept here, since the network forgets it if an export changes the model

    def trace(inputs: Tree) -> Watched:
        nonlocal version, team
        # The model's layers are replaced when a Keras file that holds this function is loaded.
        has_changed = version != (version := network.structure_key())
        if has_changed and network.route == route:
            team = Team([prepared.formula])
        entered = route.exported(inputs) if raw else inputs
        outputs, padding, ((step, values),) = team(entered, *backend.to_tensors(arrays))
        return Watched(outputs, padding, infinite_unless_finite(step(*values)))

    return trace


def infinite_unless_finite(scores: Array) -> Array:
    """Tensors of scores, with +∞ for NaN and −∞, so that they raise an alarm."""
    return ops.where(ops.abs(scores) <= FLOAT32_MAX, scores, math.inf)
