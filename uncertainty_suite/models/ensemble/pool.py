"""The warm workers, which all the ensembles of a process share."""

import functools
import multiprocessing.util
import os
import shutil
import tempfile
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import keras
import loky

from uncertainty_suite.contexts import Context, process
from uncertainty_suite.contexts.process import Worker
from uncertainty_suite.models.ensemble import shipping

IDLE_SECONDS = 300.0

_THREAD_COUNTS = (
    "TF_NUM_INTRAOP_THREADS",
    "TF_NUM_INTEROP_THREADS",
    "PJRT_NPROC",
    "OMP_NUM_THREADS",
    "MKL_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
)
# Variables that are read once, so that a change in the caller needs new workers.
_READ_AT_START = ("CUDA_", "TF_", "XLA_", "JAX_", "KERAS_", "PYTORCH_", "PYTHON", "LD_")


@dataclass(frozen=True)
class Slot:
    """The place of one worker in a context. Equal slots can use the same process."""

    number: int
    context: bytes
    environment: tuple[tuple[str, str], ...]


def slots(context: Context, count: int) -> list[Slot]:
    """The places of `count` workers, which share the cores evenly."""
    share = max(1, loky.cpu_count() // count)
    common = {name: value for name, value in os.environ.items() if name.startswith(_READ_AT_START)}
    common["KERAS_BACKEND"] = keras.config.backend()
    for name in _THREAD_COUNTS:
        limit = os.environ.get(name, "")
        common[name] = str(min(share, int(limit) or share) if limit.isdigit() else share)
    pickled = shipping.pack(context).pickled
    environments = (common | dict(context.environment(number)) for number in range(count))
    return [
        Slot(number, pickled, tuple(sorted((name, str(value)) for name, value in each.items())))
        for number, each in enumerate(environments)
    ]


class Pool:
    """Keeps idle workers for a while, and lends them to one call at a time."""

    def __init__(self) -> None:
        self._forget()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._forget)

    def _forget(self) -> None:
        self._lock = threading.RLock()
        self._idle: dict[Slot, Worker] = {}
        self._all: set[Worker] = set()
        self._timer: threading.Timer | None = None
        self._scratch: str | None = None

    @property
    def scratch(self) -> str:
        """A private folder that goes when this process does."""
        with self._lock:
            if self._scratch is None:
                self._scratch = tempfile.mkdtemp(prefix="uncertainty-suite-")
                # This runs before multiprocessing waits for its children at exit.
                multiprocessing.util.Finalize(None, self._close, exitpriority=10)
            os.makedirs(self._scratch, 0o700, exist_ok=True)  # noqa: PTH103
            return self._scratch

    def is_warm(self, wanted: list[Slot]) -> bool:
        return all(slot in self._idle for slot in wanted)

    @contextmanager
    def lend(self, wanted: list[Slot]) -> Iterator[dict[Slot, Worker]]:
        """Yield the warm workers for these slots; those left in the dict are kept afterwards."""
        with self._lock:
            lent = {s: self._idle.pop(s) for s in wanted if s in self._idle}
            self.stop_idle()  # the rest would only hold memory, on the GPU too
        try:
            yield lent
        finally:
            with self._lock:
                self.stop_idle()
                self._idle = lent
                self._timer = threading.Timer(IDLE_SECONDS, self.stop_idle)
                self._timer.daemon = True
                self._timer.start()

    def start(self, wanted: list[Slot]) -> dict[Slot, Worker]:
        """Start a worker for each slot, and wait until all are ready."""
        started: dict[Slot, Worker] = {}
        try:
            for slot in wanted:
                started[slot] = worker = Worker(dict(slot.environment), self.scratch)
                self._all.add(worker)
                worker.send(functools.partial(process.set_up, slot.context, slot.number))
            notes = []
            for slot, worker in started.items():
                _, (fault, raised) = worker.receive()
                if fault:
                    raise RuntimeError(f"Worker {slot.number} could not be set up.\n\n{fault}")
                notes += raised
            for note in dict.fromkeys(notes):
                warnings.warn(note, stacklevel=2)
        except BaseException:
            for worker in started.values():
                self.stop(worker)
            raise
        return started

    def stop(self, worker: Worker) -> None:
        worker.stop()
        self._all.discard(worker)

    def stop_idle(self) -> None:
        with self._lock:
            if self._timer is not None:
                self._timer.cancel()
            while self._idle:
                self.stop(self._idle.popitem()[1])

    def _close(self) -> None:
        for worker in list(self._all):
            self.stop(worker)
        shutil.rmtree(self.scratch, ignore_errors=True)


POOL = Pool()
