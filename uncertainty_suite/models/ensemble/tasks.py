"""The work on one member, in whichever process it runs.

A task may load a member and may return the bytes of its new file, but only the calling process
writes to the folder. Each task runs with the caller's Keras settings and the member's own seed,
and afterwards the process has its own settings and random state again.
"""

import sys
import threading
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from typing import Any

import keras
import numpy as np

from uncertainty_suite.contexts import Context
from uncertainty_suite.core.progress import Advance
from uncertainty_suite.engine import global_state, randomness
from uncertainty_suite.models.ensemble import archive
from uncertainty_suite.models.ensemble.store import Member
from uncertainty_suite.models.ensemble.workers import Pickled, Unsendable

# Seeding a member changes the global random generators, so only one thread at a time runs a task.
_LOCK = threading.RLock()
_OPTIONS = ("floatx", "epsilon", "image_data_format")


@dataclass(frozen=True)
class Settings:
    """The caller's Keras settings, with which a worker makes and loads models as the caller would.

    Attributes:
        options: The values of `keras.config.floatx` and the like.
        state: Keras's private global state, such as its dtype policy and counters of names.
        registered: The classes and functions that are registered with Keras.
        custom_objects: Those, and the ones that the ensemble was given or has found.
    """

    options: Mapping[str, Any]
    state: dict[str, Any]
    registered: Mapping[str, Any]
    custom_objects: Mapping[str, Any]
    safe_mode: bool

    @classmethod
    def capture(cls, custom_objects: Mapping[str, Any], safe_mode: bool) -> "Settings":
        registered = dict(keras.saving.get_custom_objects())
        return cls(
            {name: getattr(keras.config, name)() for name in _OPTIONS},
            global_state.portable_global_state(),
            registered,
            dict(custom_objects) | registered,
            safe_mode,
        )

    def __reduce__(self) -> tuple[Any, ...]:
        # Each custom object is pickled alone, so that one that cannot be pickled fails only the
        # members that use it.
        pickles = {}
        for name, value in self.custom_objects.items():
            with suppress(Unsendable):
                pickles[name] = Pickled.of(value)
        arguments = self.options, self.state, list(self.registered), pickles, self.safe_mode
        return _unpickle_settings, arguments


def _unpickle_settings(
    options: Mapping[str, Any],
    state: dict[str, Any],
    registered: list[str],
    pickles: Mapping[str, Pickled],
    safe_mode: bool,
) -> Settings:
    objects = {}
    for name, pickled in pickles.items():
        with suppress(ImportError, AttributeError):
            objects[name] = pickled.load()
    known = {name: objects[name] for name in registered if name in objects}
    for name, value in known.items():  # pickling loses the registration
        package, separator, short = name.partition(">")
        if separator:
            keras.saving.register_keras_serializable(package, short)(value)
    return Settings(options, state, known, objects, safe_mode)


@contextmanager
def _isolated(settings: Settings) -> Iterator[None]:
    """Apply the settings, and afterwards restore them and every global random generator."""
    with _LOCK, global_state.own_global_state(settings.state), ExitStack() as undo:
        for name, value in settings.options.items():
            change = getattr(keras.config, f"set_{name}")
            undo.callback(change, getattr(keras.config, name)())
            change(value)
        undo.enter_context(randomness.PythonGenerators())
        if keras.config.backend() == "torch":
            cuda = sys.modules["torch"].cuda
            gpus = range(cuda.device_count() if cuda.is_initialized() else 0)
            undo.enter_context(sys.modules["torch"].random.fork_rng(gpus))
        undo.enter_context(keras.saving.custom_object_scope(dict(settings.custom_objects)))
        yield


def _member_seed(seed: int, id_: int, revision: int) -> int:
    """A seed of 31 bits, which all back ends take. It differs for each member and each change."""
    return int(np.random.SeedSequence(seed, spawn_key=(id_, revision)).generate_state(1)[0] >> 1)


@dataclass(frozen=True)
class Work:
    """What a task is given.

    Attributes:
        member: The stored member, or None if it is yet to be created or is not needed.
        advance: Moves the caller's progress bar by so many steps.
    """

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


Task = Callable[[Work], Outcome]


@dataclass(frozen=True)
class Job:
    """What is the same for all the members of one call."""

    task: Task
    settings: Settings
    seed: int
    context: Context


def perform(job: Job, id_: int, member: Member | None, advance: Advance) -> Outcome:
    """Run the task on one member. An exception is returned as a failed outcome, not raised."""
    seed = _member_seed(job.seed, id_, 0 if member is None else member.revision + 1)
    try:
        with job.context.around(id_), _isolated(job.settings):
            return job.task(Work(id_, member, seed, job.settings.safe_mode, advance))
    except (Exception, SystemExit) as error:
        return Outcome.failure(error)
    finally:
        archive.collect_garbage()
    return Outcome(reason="The context's around() swallowed an exception.")


def perform_elsewhere(
    job: Pickled,
    id_: int,
    member: Member | None,
    advance: Advance = lambda count: None,
) -> Outcome:
    """`perform`, in another process. The caller passes the outcome to `unpack`.

    The user's result and classes are pickled here, so that a failure to do so is reported for this
    member and does not break the worker's connection.
    """
    try:
        opened = job.load()
    except Exception as error:
        return Outcome.failure(error, began=False)
    try:
        outcome = perform(opened, id_, member, advance)
        objects = {
            name: (value.__module__, value.__qualname__, Pickled.of(value))
            for name, value in outcome.custom_objects.items()
        }
    except Exception as error:
        return Outcome.failure(error)
    return _with_result(replace(outcome, custom_objects=objects), Pickled.of)


def unpack(outcome: Outcome) -> Outcome:
    """The outcome of `perform_elsewhere`, as `perform` would have given it."""
    objects = {}
    for name, (module, qualified, pickled) in outcome.custom_objects.items():
        # Unpickling a class of the caller's would overwrite its methods with copies.
        own = getattr(sys.modules.get(module), qualified, None)
        try:
            objects[name] = own or pickled.load()
        except ImportError:
            continue  # it exists only on the workers
    return _with_result(replace(outcome, custom_objects=objects), Pickled.load)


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
    """The task that calls a user's function, with the member's model if there is one.

    Attributes:
        keeps_model: Whether the function returns `(model, report)`, and that model is to be saved.
    """

    function: Callable[..., Any]
    keeps_model: bool = False

    def __post_init__(self) -> None:
        if isinstance(self.function, keras.Model) or not callable(self.function):
            raise TypeError(
                f"Expected a function that is called for each member, got {self.function!r}."
            )

    def __call__(self, work: Work) -> Outcome:
        keras.utils.set_random_seed(work.seed)
        if work.member is None:
            return self._outcome(work, self.function(work.id))
        model = archive.load(work.member, work.safe_mode)
        archive.reserve_names(model)
        lost = archive.why_compile_is_lost(model)
        try:
            outcome = self._outcome(work, self.function(work.id, model))
        except ValueError as error:
            if lost and not model.compiled:  # Keras only says that it must be compiled
                raise ValueError(f"{error} {lost}") from error
            raise
        if lost and not model.compiled:
            outcome.warnings.append(lost)
        return outcome

    def _outcome(self, work: Work, returned: Any) -> Outcome:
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
        return keep(work, returned[0], detached(returned[1]))


def keep(work: Work, model: keras.Model, report: Any, check: bool = True) -> Outcome:
    """The outcome that has `model` saved as the member.

    With `check`, the file is loaded on trial, and the outcome holds a warning if that fails.
    """
    revision = 0 if work.member is None else work.member.revision + 1
    archive.settle_optimizer(model)
    with archive.saved(model, revision) as path:
        outcome = Outcome(report, path.read_bytes())
        if check:
            outcome.custom_objects, fault = archive.try_loading(path, model, work.safe_mode)
            if fault:
                outcome.warnings.append(f"Saved, but it cannot be loaded again as it is. {fault}")
    return outcome


def detached(report: Any) -> Any:
    """Return the report. If it is a `History`, drop its model, which would stay in memory."""
    if isinstance(report, keras.callbacks.History):
        report.set_model(None)
    return report
