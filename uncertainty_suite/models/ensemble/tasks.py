"""The work on one member, wherever it runs. It reads a member and returns one, but writes none."""

import gc
import sys
import traceback
import zipfile
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import keras

from uncertainty_suite.contexts import Context
from uncertainty_suite.core.progress import Advance
from uncertainty_suite.models.ensemble import archive, isolation, shipping
from uncertainty_suite.models.ensemble.store import Member

_GARBAGE_BYTES = 2**25
_MODEL_OVERHEAD_BYTES = 2**21  # its layers and traced graphs

_loadable: set[tuple[Any, ...]] = set()
_dropped_bytes = 0


@dataclass(frozen=True)
class Turn:
    """What a task is given. `advance(count)` moves the caller's progress bar."""

    id: int
    member: Member | None
    seed: int
    safe_mode: bool
    advance: Advance

    @property
    def stored(self) -> Member:
        assert self.member is not None
        return self.member


@dataclass
class Outcome:
    """What a task gives back.

    Attributes:
        content: The member's new file, if it has changed.
        custom_objects: The user's classes and functions that loading that file needs.
        warnings: To be raised in the caller.
        reason: Why the task failed, in a line; None if it did not.
        began: False if the task never reached its worker.
    """

    result: Any = None
    content: bytes | None = None
    custom_objects: dict[str, Any] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    reason: str | None = None
    traceback: str = ""
    began: bool = True

    @classmethod
    def failure(cls, error: BaseException, began: bool = True) -> "Outcome":
        first_line = str(error).strip().partition("\n")[0][:500]
        text = "".join(traceback.format_exception(error))
        return cls(reason=f"{type(error).__name__}: {first_line}", traceback=text, began=began)


Task = Callable[[Turn], Outcome]


@dataclass(frozen=True)
class Job:
    """What is the same for all the members of one call."""

    task: Task
    settings: isolation.Settings
    seed: int
    context: Context


def perform(job: Job, id_: int, member: Member | None, advance: Advance) -> Outcome:
    """Run the task on one member. A failure is an outcome too."""
    seed = isolation.member_seed(job.seed, id_, 0 if member is None else member.revision + 1)
    try:
        with job.context.around(id_), isolation.isolated(job.settings):
            return job.task(Turn(id_, member, seed, job.settings.safe_mode, advance))
    except (Exception, SystemExit) as error:
        return Outcome.failure(error)
    finally:
        _collect_garbage()
    return Outcome(reason="The context's around() swallowed an exception.")


def perform_elsewhere(
    job: shipping.Parcel,
    id_: int,
    member: Member | None,
    advance: Advance = lambda count: None,
) -> Outcome:
    """`perform` in another process. The outcome can be pickled; `unpack` makes it whole."""
    try:
        opened = job.open()
    except Exception as error:
        return Outcome.failure(error, began=False)
    try:
        outcome = perform(opened, id_, member, advance)
        objects = {
            name: (value.__module__, value.__qualname__, shipping.pack(value))
            for name, value in outcome.custom_objects.items()
        }
    except Exception as error:
        return Outcome.failure(error)
    return _with_result(replace(outcome, custom_objects=objects), shipping.pack)


def unpack(outcome: Outcome) -> Outcome:
    """The outcome of `perform_elsewhere`, as `perform` would have given it."""
    objects = {}
    for name, (module, qualified, parcel) in outcome.custom_objects.items():
        # Unpickling a class of the caller's would overwrite its methods with copies.
        own = getattr(sys.modules.get(module), qualified, None)
        try:
            objects[name] = own or parcel.open()
        except ImportError:
            continue  # it exists only on the workers
    return _with_result(replace(outcome, custom_objects=objects), shipping.Parcel.open)


def _with_result(outcome: Outcome, convert: Callable[[Any], Any]) -> Outcome:
    """Convert the result. If that fails, a member that was made or changed is still kept."""
    try:
        return replace(outcome, result=None if outcome.result is None else convert(outcome.result))
    except Exception as error:
        fault = (
            f"What the function returned cannot leave its process ({error.__cause__ or error}). "
            "Return numbers, arrays, lists or dicts."
        )
        if outcome.content is None:
            return Outcome.failure(TypeError(fault))
        return replace(outcome, result=None, warnings=[f"Saved, with the report None. {fault}"])


@dataclass(frozen=True)
class Call:
    """Calls the user's function, with the member's model if there is one, and may keep a model."""

    function: Callable[..., Any]
    keeps_model: bool = False

    def __post_init__(self) -> None:
        if isinstance(self.function, keras.Model) or not callable(self.function):
            raise TypeError(
                f"Expected a function that is called for each member, got {self.function!r}."
            )

    def __call__(self, turn: Turn) -> Outcome:
        keras.utils.set_random_seed(turn.seed)
        if turn.member is None:
            returned = self.function(turn.id)
        else:
            model = load(turn)
            archive.reserve_names(model)
            returned = self.function(turn.id, model)
        if not self.keeps_model:
            return Outcome(detached(returned))
        if isinstance(returned, keras.Model):
            returned = returned, None
        is_pair = isinstance(returned, tuple | list) and len(returned) == 2
        if not (is_pair and isinstance(returned[0], keras.Model)):
            raise TypeError(
                f"Expected the function to return (model, report), got {repr(returned)[:80]}. "
                "The report may be None."
            )
        return keep(turn, returned[0], detached(returned[1]))


def load(turn: Turn) -> keras.Model:
    """A new model from the member's file."""
    _count_garbage(turn.stored.size)
    return archive.load(turn.stored, turn.safe_mode)


def keep(turn: Turn, model: keras.Model, report: Any, check: bool = True) -> Outcome:
    """The outcome that makes `model` the member. With `check`, it says if that cannot be loaded."""
    revision = 0 if turn.member is None else turn.member.revision + 1
    with archive.saved(model, revision) as path:
        outcome = Outcome(report, path.read_bytes())
        if not check:
            return outcome
        _count_garbage(path.stat().st_size)
        with zipfile.ZipFile(path) as file:
            design = archive.Design.read(file)
        outcome.custom_objects = archive.find_custom_objects(model, design.custom)
        if (design.digest, turn.safe_mode) not in _loadable:
            with keras.saving.custom_object_scope(outcome.custom_objects):
                fault = archive.why_unloadable(path, turn.safe_mode)
            if fault:
                outcome.warnings.append(f"Saved, but it cannot be loaded again as it is. {fault}")
            elif not design.custom:
                _loadable.add((design.digest, turn.safe_mode))
    return outcome


def detached(report: Any) -> Any:
    """A `History` lets go of its model, which would otherwise stay in memory with the report."""
    if isinstance(report, keras.callbacks.History):
        report.set_model(None)
    return report


def _count_garbage(size: int) -> None:
    global _dropped_bytes
    _dropped_bytes += size + _MODEL_OVERHEAD_BYTES


def _collect_garbage() -> None:
    """Models are freed only by a full collection, which is too slow to run for each small one."""
    global _dropped_bytes
    if _dropped_bytes > _GARBAGE_BYTES:
        _dropped_bytes = 0
        gc.collect()
