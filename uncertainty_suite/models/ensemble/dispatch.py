"""Runs a task for each member, saves the members that change, and reports those that fail."""

import inspect
import warnings
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Mapping
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from uncertainty_suite.core.progress import Advance
from uncertainty_suite.models.ensemble.placement import Placement
from uncertainty_suite.models.ensemble.store import UNBUILT, EnsembleError, Member, Store, itemize
from uncertainty_suite.models.ensemble.tasks import Call, Job, Outcome, Settings, Task

_OTHERS_FINISHED = "\nThe others finished; what they returned is in this error's .results."
_OTHERS_SAVED = " They are saved. To run only the failed ones again, pass models={ids}."


@dataclass(frozen=True)
class Dispatcher:
    """Runs the tasks of one call.

    Attributes:
        seed: The ensemble's seed, from which each member's is derived.
        custom_objects: The ensemble's own dict. The user's classes and functions in a member that
            is saved are added to it, so that the member can be loaded again.
    """

    placement: Placement
    settings: Settings
    seed: int
    store: Store
    custom_objects: dict[str, Any]

    def run(
        self,
        task: Task,
        members: Mapping[int, Member | None],
        advance: Advance = lambda count: None,
        steps: int = 1,
        on_result: Callable[[Any], None] = lambda result: None,
    ) -> dict[int, Any]:
        """Return each member's result, in id order, or raise once all the others have finished.

        Args:
            members: The stored member for each id, or None if the task loads no model.
            advance, steps: Moves the progress bar, by so many steps in all for each member.
            on_result: Gets each result as soon as it is there.
        """
        job = Job(task, self.settings, self.seed, self.placement.context)
        results: dict[int, Any] = {}
        failures: dict[int, Outcome] = {}
        notes: dict[str, list[int]] = defaultdict(list)
        shown: Counter[int] = Counter()
        advice = _OTHERS_FINISHED if isinstance(task, Call) else ""

        def move(id_: int, count: int) -> None:
            shown[id_] += count
            advance(count)

        with closing(self.placement.run(job, deque(members.items()), move)) as outcomes:
            for id_, outcome in outcomes:
                if outcome.content is not None:
                    try:
                        self.store.write(id_, outcome.content)
                        advice = _OTHERS_FINISHED + _OTHERS_SAVED
                    except OSError as error:
                        outcome = Outcome.failure(error)
                if outcome.reason is None:
                    results[id_] = outcome.result
                    self.custom_objects.update(outcome.custom_objects)
                    on_result(outcome.result)
                else:
                    failures[id_] = outcome
                for note in outcome.warnings:
                    notes[note].append(id_)
                move(id_, max(0, steps - shown[id_]))
                del outcome  # it holds a whole file, which must go before the next member runs
        for note, ids in notes.items():
            _warn(f"{_name(sorted(ids))}: {note}")
        if failures:
            raise _error(failures, results, advice)
        return dict(sorted(results.items()))


def _error(
    failures: Mapping[int, Outcome], results: Mapping[int, Any], advice: str
) -> EnsembleError:
    ids = sorted(failures)
    reasons = {id_: str(outcome.reason) for id_, outcome in failures.items()}
    message = f"{len(ids)} of {len(ids) + len(results)} members failed:\n{itemize(reasons)}"
    if results:
        message += advice.format(ids=ids)
    if (first := failures[ids[0]].traceback) != reasons[ids[0]]:
        lines = "\n".join(line[:500] for line in first.splitlines())  # Keras quotes whole inputs
        message += f"\n\nIn member {ids[0]}:\n{lines}"
    return EnsembleError(message, {id_: each.traceback for id_, each in failures.items()}, results)


def warn_of_identical(members: list[Member]) -> None:
    """Warn of members with the same weights, which a fixed seed in the create function gives."""
    ids_by_weights = defaultdict(list)
    for member in members:
        ids_by_weights[member.fingerprint].append(member.id)
    for fingerprint, ids in ids_by_weights.items():
        if len(ids) > 1 and fingerprint != UNBUILT:
            _warn(
                f"{_name(ids)} have identical weights, so their agreement means nothing. Does the "
                "create function fix a seed? Each member is seeded already: pass seed= to "
                "LazyEnsemble instead."
            )


def _warn(message: str) -> None:
    """Raise a warning that points at the user's call."""
    frame, level = inspect.currentframe(), 1
    while frame and Path(frame.f_code.co_filename).parent == Path(__file__).parent:
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)


def _name(ids: list[int]) -> str:
    return f"Member {ids[0]}" if len(ids) == 1 else f"Members {ids}"
