"""Score and fit one monitor or many, from one pass of the model."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import nullcontext, suppress
from typing import TYPE_CHECKING, Any

import numpy as np

from uncertainty_suite.core import trees
from uncertainty_suite.core.blas import one_blas_thread
from uncertainty_suite.core.checks import check_count
from uncertainty_suite.core.columns import Columns, columns_of
from uncertainty_suite.core.progress import bars_labelled
from uncertainty_suite.data import Source
from uncertainty_suite.features import Activations, Block, Extractor, NotApplicable, Signal
from uncertainty_suite.monitors import program
from uncertainty_suite.monitors.formula import Prepared

if TYPE_CHECKING:
    from uncertainty_suite.monitors.base import Monitor

_CLASS_SCORES = ("logits", "probs", "log_probs")


def fit_all(
    monitors: Sequence["Monitor"],
    x: Any,
    y: Any = None,
    *,
    batch_size: int | None = None,
    steps: int | None = None,
) -> list["Monitor"]:
    """Fit several monitors on the same rows, from one pass of the model.

    Args:
        monitors: Monitors of one model.
        x, y, batch_size, steps: As for `Monitor.fit`.

    Returns:
        The same monitors, fitted.

    Raises:
        ValueError: If the list is empty, or the monitors watch different models.
    """
    model, handles_nan = _shared_model(monitors), any(m.handles_nan for m in monitors)
    train = Activations.of(model, x, y, batch_size=batch_size, steps=steps, handles_nan=handles_nan)
    with bars_labelled(f"Fitting {_named(monitors)}"):
        prefetch([monitor._draft_for(train) for monitor in monitors], train, training=True)
    return [monitor.fit(train) for monitor in monitors]


def score_all(
    monitors: Sequence["Monitor"],
    x: Any,
    *,
    batch_size: int | None = None,
    steps: int | None = None,
) -> list[np.ndarray]:
    """Each monitor's `get_scores(x)`, from one pass of the model.

    The pass and all formulas are compiled into one program, of which only the scores come back.
    The formulas run in NumPy instead if one of them needs it or is faster there, or if `x` is
    cached `Activations`.

    Args:
        monitors: Fitted monitors of one model.
        x, batch_size, steps: As for `Monitor.fit`.

    Returns:
        For each monitor, an array with one score a row.

    Raises:
        ValueError: If the list is empty, or the monitors watch different models.
    """
    for monitor in monitors:
        monitor.check_fitted()
    if batch_size is not None:
        check_count("batch_size", batch_size)
    with_columns = [monitor for monitor in monitors if monitor.columns_]
    if _columns_in(x) and any(m.columns_ != with_columns[0].columns_ for m in with_columns):
        # They were fitted on different orders of the columns, so each needs a pass of its own.
        return [score_all([m], x, batch_size=batch_size, steps=steps)[0] for m in monitors]
    x = with_columns[0].match_columns(x) if with_columns else x
    _shared_model(monitors)
    groups = _by_extractor(monitors)
    x = _open_and_check(groups, x, steps, batch_size)
    distinct = [monitor for group in groups.values() for monitor in group]
    has_rows = isinstance(x, Source) and x.example is not None and x.rows != 0
    with bars_labelled(f"Scoring with {_named(distinct)}"):
        if has_rows and (prepared := program.prepare_all(distinct, x)):
            found = _in_program(distinct, prepared, x, batch_size)
        else:
            found = _in_numpy(distinct, x, batch_size)
    scores = dict(zip(map(id, distinct), found, strict=True))
    return [scores[id(monitor)] for monitor in monitors]


def prefetch(
    monitors: Sequence["Monitor"], activations: Activations, training: bool = False
) -> None:
    """Cache, in one pass, all that the monitors read to score or, with `training`, to fit."""
    wanted: dict[Extractor, list[Signal]] = {}
    for monitor in monitors:
        if monitor.needs_fit or not training:
            signals, network = monitor.learns_from if training else monitor.reads, monitor.network
            with suppress(NotApplicable):  # the monitor raises it again when it is used
                if network.is_studied:
                    network.taps(*signals)
                wanted.setdefault(network, []).extend(signals)
    inputs = ["inputs"] if any("inputs" in signals for signals in wanted.values()) else []
    for network, signals in wanted.items():
        if set(signals) - {"inputs"}:
            activations.read_by(network).load(*signals, *inputs)
    activations.load(*inputs)


def _columns_in(x: Any) -> Columns:
    """The names of the columns of `x`, or of the inputs that it was computed from."""
    return x.columns if isinstance(x, Activations) else columns_of(x)


def _named(monitors: Sequence["Monitor"]) -> str:
    return monitors[0].name if len(monitors) == 1 else f"{len(monitors)} monitors"


def _shared_model(monitors: Sequence["Monitor"]) -> Any:
    """The one model that these monitors look into. Those that read only inputs go with any."""
    if not monitors:
        raise ValueError("Expected a list of at least one monitor, got an empty one.")
    looking = [m for m in monitors if tuple(m.reads) != ("inputs",)] or [monitors[0]]
    if any(m.model is not looking[0].model for m in looking):
        raise ValueError(
            "Monitors that share a pass must watch one model, but these watch several."
        )
    return looking[0].model


def _by_extractor(monitors: Sequence["Monitor"]) -> dict[Extractor, list["Monitor"]]:
    """The monitors, each once, grouped by the way in which they read their model."""
    groups: dict[Extractor, list[Monitor]] = {}
    for monitor in {id(each): each for each in monitors}.values():
        groups.setdefault(monitor.network, []).append(monitor)
    return groups


def _open_and_check(
    groups: Mapping[Extractor, list["Monitor"]], x: Any, steps: int | None, batch_size: int | None
) -> Any:
    """Open `x` for the model, and make sure that the model is still that of each monitor's fit."""
    try:
        if not isinstance(x, Activations):
            for extractor in groups:
                x = extractor.open(x, steps, batch_size)
    finally:  # if the model has changed, that is the likelier cause of an error in opening
        for extractor, group in groups.items():
            is_tied_to_weights = any(monitor._fitted_for is not None for monitor in group)
            now = extractor.fingerprint(quick=True) if is_tied_to_weights else None
            for monitor in group:
                monitor.check_ready(now)
    return x


def _in_program(
    monitors: list["Monitor"], prepared: list[Prepared], source: Source, batch_size: int | None
) -> list[np.ndarray]:
    """Scores that overflow the program's single precision are computed again in NumPy."""
    parts: list[list[np.ndarray]] = [[np.empty(0)] for _ in monitors]
    for found, valid, inputs in program.score_batches(prepared, source, batch_size):
        lost = [at for at, scores in enumerate(found) if (valid & ~np.isfinite(scores)).any()]
        again = _in_numpy([monitors[at] for at in lost], inputs, batch_size) if lost else []
        for at, scores in zip(lost, again, strict=True):
            found[at] = np.where(np.isfinite(found[at]), found[at], scores)
        for scores, own in zip(found, parts, strict=True):
            own.append(np.where(valid, scores, np.inf))
    return [*map(np.concatenate, parts)]


def _in_numpy(monitors: list["Monitor"], x: Any, batch_size: int | None) -> list[np.ndarray]:
    groups = _by_extractor(monitors)
    signals = {each: [s for m in group for s in m.reads] for each, group in groups.items()}
    blocks: Iterable[tuple[Extractor, Block]]
    if isinstance(x, Activations):
        blocks = ((each, block) for each in groups for block in x.blocks(each, signals[each]))
    else:
        blocks = _blocks_of_each(signals, x, batch_size)
    parts = {id(monitor): [np.empty(0)] for monitor in monitors}
    for extractor, block in blocks:
        for monitor in groups[extractor]:
            parts[id(monitor)].append(_score_block(monitor, block))
    return [np.concatenate(parts[id(monitor)]) for monitor in monitors]


def _blocks_of_each(
    signals: Mapping[Extractor, Sequence[Signal]], x: Any, batch_size: int | None
) -> Iterator[tuple[Extractor, Block]]:
    """Only the first extractor reads `x`, which may be a stream. The others get its inputs."""
    first, *others = signals
    for block in first.blocks(x, signals[first], batch_size):
        yield first, block
        for other in others:
            for own in other.blocks(block["inputs"], signals[other], batch_size):
                yield other, own


def _score_block(monitor: "Monitor", block: Block) -> np.ndarray:
    scores = np.full(len(block), np.inf)
    valid, signals = block.finite(reads := monitor.reads)
    if not valid.any():
        return scores
    signals = signals if valid.all() else trees.take_rows(signals, valid)
    # A monitor that reads the inputs runs the network, whose back end may need BLAS's threads.
    # Class scores are too narrow to start those threads, so there a limit would only cost time.
    needs_no_limit = "inputs" in reads or all(signal in _CLASS_SCORES for signal in reads)
    limit = nullcontext() if needs_no_limit else one_blas_thread()
    with np.errstate(over="ignore", invalid="ignore", divide="ignore"), limit:
        found = trees.to_numpy(monitor.score(*signals)).astype(float)
    if found.shape != (valid.sum(),):
        raise ValueError(
            f"{type(monitor).__name__}.score must return one number a row, "
            f"shape ({valid.sum()},), got {found.shape}."
        )
    scores[valid] = np.where(np.isfinite(found), found, np.inf)
    return scores
