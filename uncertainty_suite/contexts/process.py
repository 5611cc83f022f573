"""A worker process that lives in a context, and never outlives its parent.

This module imports no Keras, so a new worker watches its parent and applies its context first.
Each worker has a pipe of its own in place of an executor's shared queues: a worker that is killed,
even halfway through an answer, then shows as the end of that pipe and disturbs no other.
"""

import importlib
import os
import shutil
import signal
import sys
import threading
import time
import traceback
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe, wait
from pathlib import Path
from typing import Any

import cloudpickle
import psutil
from loky.backend import get_context
from loky.backend.utils import kill_process_tree

Call = Callable[[Callable[[Any], None]], Any]
"""Runs in the worker. It returns an answer, and may first send news, such as its progress, to the
parent by calling the function that it is given."""

scratch: str | None = None
"""In a worker, a folder for temporary files, which is deleted even if the worker is killed."""

_MOST_WAITED_FOR = 60  # Windows cannot wait for more pipes at once


class WorkerDied(RuntimeError):
    """A worker process ended before it answered."""


class Worker:
    """Starts a worker process, and is the parent's handle on it.

    Args:
        environment: The variables that the worker starts with, on top of the parent's.
        shared: The parent's temporary folder. The worker deletes it if the parent is killed.
    """

    def __init__(self, environment: Mapping[str, str], shared: str) -> None:
        self._own = dict(environment)
        self._inherited = dict(os.environ)
        self.pipe, theirs = Pipe()
        self._process = get_context("loky").Process(
            target=_serve, args=(theirs, os.getpid(), shared), env=self._own
        )
        self._process.start()
        theirs.close()
        self._scratch = _own_folder(shared, self._process.pid)

    def is_alive(self) -> bool:
        return self._process.is_alive()

    def send(self, call: Call) -> None:
        """Start a call, with the parent's present folder, import path and variables."""
        before, self._inherited = self._inherited, dict(os.environ)
        changes = {
            name: self._inherited.get(name)
            for name, _ in before.items() ^ self._inherited.items()
            if name not in self._own
        }
        with suppress(ConnectionError):  # a dead worker is reported by `receive`
            self.pipe.send((Path.cwd(), sys.path, changes))
            self.pipe.send(call)

    def has_news(self, seconds: float = 0.0) -> bool:
        """Whether `receive` would return or raise at once.

        The process is asked as well as the pipe, which a dead worker's children may hold open.
        """
        try:
            return self.pipe.poll(seconds) or not self.is_alive()
        except BrokenPipeError:  # which is how Windows reports the end of a pipe
            return True

    def receive(self) -> tuple[bool, Any]:
        """Wait for `(True, the answer)` or `(False, news)`."""
        while not self.has_news(0.25):
            pass
        try:
            if self.pipe.poll():
                return self.pipe.recv()
        except (EOFError, OSError):
            self._process.join(1)
        code = self._process.exitcode
        if code is None or code >= 0:
            raise WorkerDied(f"Its worker process exited with status {code}.")
        name = next((each.name for each in signal.Signals if each == -code), f"signal {-code}")
        hint = " The machine may be out of memory: use fewer workers." if code == -9 else ""
        raise WorkerDied(f"Its worker process was ended by {name}.{hint}")

    def stop(self) -> None:
        """End the worker and its own children at once."""
        if self.is_alive():
            kill_process_tree(self._process)
        self.pipe.close()
        shutil.rmtree(self._scratch, ignore_errors=True)


def wait_for_news(workers: Sequence[Worker], seconds: float) -> None:
    """Wait until one of the first few workers has news, or the time is over."""
    wait([worker.pipe for worker in workers[:_MOST_WAITED_FOR]], seconds)


def set_up(
    context: bytes, worker: int, send_news: Callable[[Any], None]
) -> tuple[str | None, list[str]]:
    """The first `Call` of a worker: apply its context, and only then import Keras.

    Returns:
        The traceback if that failed, or None; and the warnings that it raised.
    """
    with warnings.catch_warnings(record=True) as caught:
        try:
            cloudpickle.loads(context).setup(worker)
            importlib.import_module("keras")
        except Exception:
            return traceback.format_exc(), []
    return None, [str(each.message) for each in caught if each.category is UserWarning]


def _serve(pipe: Connection, parent: int, shared: str) -> None:
    """The worker's main loop: answer one call after another, until the pipe closes."""
    global scratch
    scratch = _own_folder(shared, os.getpid())
    Path(scratch).mkdir(parents=True, exist_ok=True)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # on Ctrl-C the parent ends the busy workers
    if sys.platform != "win32":  # there it is a handle, which no child inherits
        os.set_inheritable(pipe.fileno(), False)
    threading.Thread(target=_watch, args=(parent, shared), daemon=True).start()
    with suppress(EOFError, ConnectionError):
        while True:
            _follow_parent(*pipe.recv())
            answer = pipe.recv()(lambda news: pipe.send((False, news)))
            if sys.stdout is not None:  # as it is under pythonw.exe
                sys.stdout.flush()
            os.chdir(Path(shared).parent)  # Windows cannot move a folder that a process is in
            pipe.send((True, answer))
            del answer
    _leave(shared)


def _follow_parent(folder: Path, path: list[str], changes: Mapping[str, str | None]) -> None:
    os.chdir(folder)
    sys.path[:] = path
    for name, value in changes.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


def _watch(parent: int, shared: str) -> None:
    """End this worker once its parent has gone.

    On Windows `getppid` never changes, and ids are soon reused. `is_running` is right there too.
    """
    with suppress(psutil.NoSuchProcess):
        watched = psutil.Process(parent)
        while watched.is_running() and (sys.platform == "win32" or os.getppid() == parent):
            time.sleep(0.1)
    _leave(shared)


def _leave(shared: str) -> None:
    """End this worker and its children, and delete the temporary folder of its dead parent."""
    for child in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            child.kill()
    for _ in range(10):  # a task in the main thread may still be adding files
        shutil.rmtree(shared, ignore_errors=True)
    os._exit(1)


def _own_folder(shared: str, pid: int | None) -> str:
    return str(Path(shared, f"worker-{pid}"))
