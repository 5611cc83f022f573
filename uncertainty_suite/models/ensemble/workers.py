"""The warm workers, which all the ensembles of a process share, and how values travel to them.

For a worker on this machine, large arrays are written once to a scratch file that every worker
maps. That file holds only the arrays' bytes; the pickle itself travels through a pipe.
"""

import functools
import io
import marshal
import mmap
import multiprocessing.util
import os
import pickle
import shutil
import tempfile
import threading
import types
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cloudpickle
import keras
import loky
import numpy as np

from uncertainty_suite.contexts import Context, process
from uncertainty_suite.contexts.process import Worker

IDLE_SECONDS = 300.0

_THREAD_COUNTS = (
    "TF_NUM_INTRAOP_THREADS",
    "TF_NUM_INTEROP_THREADS",
    "PJRT_NPROC",
    "OMP_NUM_THREADS",
    "MKL_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "VECLIB_MAXIMUM_THREADS",
)
# Variables that are read once, so that a change in the caller needs new workers.
_READ_AT_START = ("CUDA_", "TF_", "XLA_", "JAX_", "KERAS_", "PYTORCH_", "PYTHON", "LD_", "DYLD_")
_LARGE_BYTES = 2**18
_ALIGNMENT = 64


@dataclass(frozen=True)
class Slot:
    """All that decides how a worker is started. A warm worker is used again for an equal slot.

    Attributes:
        number: The worker's number in its context.
        context: The pickled `Context`.
    """

    number: int
    context: bytes
    environment: tuple[tuple[str, str], ...]


def slots_for(context: Context, count: int) -> list[Slot]:
    """The slots of `count` workers, which share the cores evenly."""
    share = max(1, loky.cpu_count() // count)
    common = {name: value for name, value in os.environ.items() if name.startswith(_READ_AT_START)}
    common["KERAS_BACKEND"] = keras.config.backend()
    for name in _THREAD_COUNTS:
        limit = os.environ.get(name, "")
        common[name] = str(min(share, int(limit) or share) if limit.isdigit() else share)
    pickled = Pickled.of(context).data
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
        """Start with no workers. A forked child must neither use nor stop those of its parent."""
        self._lock = threading.RLock()
        self._idle: dict[Slot, Worker] = {}
        self._all: set[Worker] = set()
        self._timer: threading.Timer | None = None
        self._scratch: str | None = None

    @property
    def scratch(self) -> str:
        """A private temporary folder, which is deleted when this process ends."""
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


class Unsendable(TypeError):
    """Something cannot be pickled, so it cannot leave this process."""


@dataclass(frozen=True)
class Pickled:
    """A pickled value, and where in the file `path` its large arrays lie."""

    data: bytes
    path: Path | None = None
    spans: tuple[tuple[int, int], ...] = ()

    @classmethod
    def of(cls, value: Any) -> "Pickled":
        """A pickle that needs no file."""
        return cls(_dumps(_Pickler, value))

    def load(self) -> Any:
        """A new copy of the value. Writing to its arrays changes no other copy."""
        if self.path is None:
            return pickle.loads(self.data)
        mapped = np.memmap(self.path, mode="c")
        return pickle.loads(self.data, buffers=[mapped[a:b] for a, b in self.spans])


@contextmanager
def pickled_in(scratch: str, value: Any) -> Iterator[Pickled]:
    """A pickle whose large arrays lie in the folder `scratch` until the block ends."""
    descriptor, name = tempfile.mkstemp(dir=scratch, prefix="arrays-")
    spans = []
    try:
        with os.fdopen(descriptor, "wb") as file:

            def stays_inside(buffer: pickle.PickleBuffer) -> bool:
                """Write a large buffer to the file, and tell pickle to keep only small ones."""
                raw = buffer.raw()
                if raw.nbytes >= _LARGE_BYTES:
                    file.write(bytes(-file.tell() % _ALIGNMENT))
                    spans.append((file.tell(), file.tell() + raw.nbytes))
                    file.write(raw)
                return raw.nbytes < _LARGE_BYTES

            pickled = _dumps(_LocalPickler, value, buffer_callback=stays_inside)
        yield Pickled(pickled, Path(name) if spans else None, tuple(spans))
    finally:
        with suppress(PermissionError):  # on Windows, while it is mapped; it goes with the folder
            Path(name).unlink(missing_ok=True)


class _Pickler(cloudpickle.Pickler):
    """Keeps the file names of functions, so that a worker's traceback shows the user's lines."""

    def reducer_override(self, obj: Any) -> Any:
        if type(obj) is types.CodeType:
            return marshal.loads, (marshal.dumps(obj),)
        return super().reducer_override(obj)


class _LocalPickler(_Pickler):
    """For a worker on this machine, which can map large arrays from a file.

    NumPy hands only plain, contiguous arrays to `buffer_callback`, so others are converted. A whole
    memory map is sent as the name of its file.
    """

    def reducer_override(self, obj: Any) -> Any:
        if type(obj) is np.memmap:
            whole = isinstance(obj.base, mmap.mmap) and obj.mode != "c"
            if whole and obj.filename and Path(obj.filename).exists():
                order = "C" if obj.flags.c_contiguous else "F"
                return np.memmap, (obj.filename, obj.dtype, "c", obj.offset, obj.shape, order)
            return np.asarray, (np.asarray(obj),)
        if type(obj) is np.ndarray and not obj.flags.forc:
            return np.asarray, (np.ascontiguousarray(obj),)
        return super().reducer_override(obj)


def _dumps(pickler: type[cloudpickle.Pickler], value: Any, **options: Any) -> bytes:
    pickled = io.BytesIO()
    try:
        pickler(pickled, protocol=5, **options).dump(value)
    except (OSError, MemoryError):
        raise
    except Exception as error:
        raise Unsendable(
            f"The function or its data cannot be sent to another process ({error}). Make open "
            "files, generators and tf.data sets inside the function (fit takes a function of the "
            "member's id as x), or pass num_processes=0."
        ) from error
    return pickled.getvalue()
