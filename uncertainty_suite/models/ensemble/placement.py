"""Where members run: in the calling process, in our workers, or on the user's executor."""

import functools
import math
import multiprocessing
import time
import uuid
from collections import deque
from collections.abc import Callable, Generator
from concurrent import futures
from contextlib import closing, suppress
from dataclasses import dataclass
from typing import Any

import loky
import psutil

from uncertainty_suite.contexts import Context, GpuGrowth, devices, memory, process
from uncertainty_suite.core.checks import check_count
from uncertainty_suite.core.progress import Advance
from uncertainty_suite.models.ensemble import tasks
from uncertainty_suite.models.ensemble.store import Member
from uncertainty_suite.models.ensemble.tasks import Job, Outcome
from uncertainty_suite.models.ensemble.workers import (
    POOL,
    Pickled,
    Slot,
    Unsendable,
    pickled_in,
    slots_for,
)

Pending = deque[tuple[int, Member | None]]
Outcomes = Generator[tuple[int, Outcome], None, None]
AdvanceMember = Callable[[int, int], None]
"""Takes a member's id and how many steps it has just made."""

_COLD_START_SECONDS = 8.0
_WARM_START_SECONDS = 1.0
_COMPILE_SECONDS = 2.0  # only the first member spends these, so they do not predict the others
_POLL_SECONDS = 0.25
_IN_FLIGHT_BYTES = 2**30


@dataclass(frozen=True)
class Placement:
    """Where the members of one call run.

    Attributes:
        num_processes: 0 is the calling process. None starts there, and moves to workers if they
            would be faster. With an `executor`, it limits how many members are out at a time.
    """

    num_processes: int | None
    context: Context
    executor: futures.Executor | None

    @classmethod
    def of(
        cls,
        default: int | None,
        num_processes: int | None,
        context: Context | None,
        executor: futures.Executor | None,
    ) -> "Placement":
        """Check what the user passed, and fill in the defaults."""
        if num_processes is not None:
            num_processes = check_count("num_processes", num_processes, minimum=0)
        if executor is not None:
            _check_executor(executor, context, num_processes)
            return cls(num_processes, Context(), executor)
        if context is None:
            return cls(default if num_processes is None else num_processes, GpuGrowth(), None)
        if not isinstance(context, Context):
            raise TypeError(f"Expected a context such as contexts.CpuOnly(), got {context!r}.")
        if num_processes == 0:
            raise ValueError(
                "A context prepares worker processes, but num_processes=0 starts none. "
                "Leave one of the two out."
            )
        room = context.num_processes
        if num_processes and room and num_processes > room:
            raise ValueError(
                f"num_processes is {num_processes}, but the context has room for {room}. "
                "Leave num_processes out."
            )
        cpu_only = devices.NO_GPU.items() <= context.environment(0).items()
        count = num_processes or room or default or (_affordable() if cpu_only else 1)
        return cls(count, context, None)

    def run(self, job: Job, pending: Pending, advance: AdvanceMember) -> Outcomes:
        """Yield each member's outcome as it comes. Closing the generator stops the work."""
        if self.executor is not None:
            return _on_executor(job, pending, advance, self.executor, self.num_processes)
        if self.num_processes:
            return _in_workers(job, pending, advance, self.num_processes)
        return _in_caller(job, pending, advance, may_move=self.num_processes is None)


def _check_executor(executor: Any, context: Any, num_processes: int | None) -> None:
    if not isinstance(executor, futures.Executor):
        raise TypeError(
            f"Expected a concurrent.futures.Executor, got {type(executor).__name__}. "
            "For Dask, pass client.get_executor()."
        )
    if context is not None or num_processes == 0:
        other = "num_processes=0" if context is None else "a context"
        raise ValueError(
            f"An executor brings its own workers, so {other} cannot apply to them. "
            "Leave one of the two out."
        )


def _in_caller(job: Job, pending: Pending, advance: AdvanceMember, may_move: bool) -> Outcomes:
    """Run the members here. If `may_move`, workers take over once the times show that they pay."""
    compiling = _COMPILE_SECONDS
    while pending:
        id_, member = pending.popleft()
        wall, cpu = time.perf_counter(), time.process_time()
        outcome = tasks.perform(job, id_, member, functools.partial(advance, id_))
        wall, cpu = time.perf_counter() - wall - compiling, time.process_time() - cpu - compiling
        compiling = 0.0
        yield id_, outcome
        del outcome
        if may_move and (count := _workers_that_pay(job.context, len(pending), wall, cpu)):
            may_move = False
            yield from _in_workers_if_possible(job, pending, advance, count)


def _in_workers_if_possible(
    job: Job, pending: Pending, advance: AdvanceMember, count: int
) -> Outcomes:
    """Try workers, and leave in `pending` the members that could not be sent to them.

    The user did not ask for workers, so failing to reach them must not fail the call.
    """
    left = dict(pending)
    moved = _in_workers(job, pending, advance, count)
    with closing(moved), suppress(Unsendable, OSError):
        for id_, outcome in moved:
            if not outcome.began:
                pending.clear()
                continue
            del left[id_]
            yield id_, outcome
    pending.clear()
    pending.extend(left.items())


def _workers_that_pay(context: Context, left: int, wall: float, cpu: float) -> int:
    """How many workers would clearly be faster than the calling process; 0 if none would.

    Args:
        left: How many members have yet to run.
        wall, cpu: The seconds that the last member took, on the clock and summed over the cores.
    """
    is_worker = process.scratch is not None or multiprocessing.current_process().daemon
    if is_worker or left < 2 or left * wall < 2 * _WARM_START_SECONDS:
        return 0
    count = min(left, _affordable())
    if count < 2 or devices.has_accelerator():  # this process holds the GPU by now
        return 0
    start = _WARM_START_SECONDS if POOL.is_warm(slots_for(context, count)) else _COLD_START_SECONDS
    each = max(wall, cpu * count / loky.cpu_count())
    return count if start + math.ceil(left / count) * each < 0.85 * left * wall else 0


def _affordable() -> int:
    """How many more processes of this one's size the cores and the free memory allow."""
    fit = memory.free_bytes() // (2 * psutil.Process().memory_info().rss)
    return max(1, min(loky.cpu_count(), fit))


def _in_workers(job: Job, pending: Pending, advance: AdvanceMember, count: int) -> Outcomes:
    """Keep `count` workers busy with one member each, and replace any worker that dies."""
    slots = slots_for(job.context, count)
    busy: dict[Slot, int] = {}
    with pickled_in(POOL.scratch, job) as pickled, POOL.lend(slots) as workers:
        try:
            while pending or busy:
                free = [slot for slot in slots if slot not in busy][: len(pending)]
                for slot in free:
                    if slot in workers and not workers[slot].is_alive():
                        POOL.stop(workers.pop(slot))
                try:
                    workers |= POOL.start([slot for slot in free if slot not in workers])
                except (RuntimeError, OSError) as error:  # the busy ones finish; no more begin
                    while pending:
                        yield pending.popleft()[0], Outcome.failure(error, began=False)
                    continue
                for slot in free:
                    id_, member = pending.popleft()
                    busy[slot] = id_
                    workers[slot].send(
                        functools.partial(tasks.perform_elsewhere, pickled, id_, member)
                    )
                process.wait_for_news([workers[slot] for slot in busy], _POLL_SECONDS)
                for slot, id_ in list(busy.items()):
                    if outcome := _poll(workers[slot], functools.partial(advance, id_)):
                        del busy[slot]
                        yield id_, outcome
                        del outcome
        finally:
            for slot in busy:
                POOL.stop(workers.pop(slot))


def _poll(worker: process.Worker, advance: Advance) -> Outcome | None:
    """Pass on a worker's progress, and return its outcome once it has one."""
    advance(0)
    try:
        while worker.has_news():
            is_answer, message = worker.receive()
            if is_answer:
                return tasks.unpack(message)
            advance(message)
    except process.WorkerDied as error:
        worker.stop()
        return Outcome(reason=str(error), traceback=str(error))
    return None


def _on_executor(
    job: Job,
    pending: Pending,
    advance: AdvanceMember,
    executor: futures.Executor,
    limit: int | None,
) -> Outcomes:
    """Send each member's file with its task, so that the workers need not see the folder."""
    threads = isinstance(executor, futures.ThreadPoolExecutor)
    pickled = None if threads else Pickled.of(job)
    if limit is None:
        size = max((member.size for _, member in pending if member), default=1)
        limit = max(2, _IN_FLIGHT_BYTES // (size + len(pickled.data if pickled else b"")))

    def submit(id_: int, member: Member | None) -> futures.Future:
        if pickled is None:
            return executor.submit(tasks.perform, job, id_, member, lambda count: None)
        # Dask would merge equal calls, even those of separate jobs.
        return executor.submit(
            _remote, pickled, id_, member and member.with_content(), uuid.uuid4()
        )

    running: dict[futures.Future, int] = {}
    try:
        while pending or running:
            while pending and len(running) < limit:
                id_, member = pending.popleft()
                try:
                    running[submit(id_, member)] = id_
                except Exception as error:
                    yield id_, Outcome.failure(error)
            futures.wait(running, _POLL_SECONDS, futures.FIRST_COMPLETED)
            for future in list(running):
                advance(running[future], 0)
                if future.done():
                    yield running.pop(future), _outcome_of(future, is_pickled=not threads)
    finally:
        for future in running:
            future.cancel()


def _remote(job: Pickled, id_: int, member: Member | None, token: uuid.UUID) -> Outcome:
    """Runs on the executor. `token` only makes this call differ from every other."""
    return tasks.perform_elsewhere(job, id_, member)


def _outcome_of(future: futures.Future, is_pickled: bool) -> Outcome:
    try:
        return tasks.unpack(future.result()) if is_pickled else future.result()
    except Exception as error:
        return Outcome.failure(error)
