"""Keep the logs of Keras's back end out of a command's output.

Three things are needed. A variable silences most of what TensorFlow and XLA log from C++. What is
logged from Python has levels. And a few lines heed neither, such as oneDNN's notice and LiteRT's,
so they are filtered out of the process's standard error. Workers inherit the variable and the
filter.
"""

import importlib
import logging
import os
import subprocess
import sys
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, suppress
from pathlib import Path

_LEVEL_VARIABLE, _ONLY_FATAL = "TF_CPP_MIN_LOG_LEVEL", "3"
_LOGGERS = ("tensorflow", "absl", "jax", "tf2onnx")
_STDERR = 2
_SECONDS_FOR_LAST_LINES = 0.2


@contextmanager
def quiet_back_end() -> Iterator[None]:
    """Hide the logs inside the block, unless the user has asked for some with the variable.

    Exceptions, Python's warnings and progress bars still show. Afterwards the environment, the
    loggers and standard error are as they were.
    """
    with ExitStack() as undo:
        if _LEVEL_VARIABLE not in os.environ:
            os.environ[_LEVEL_VARIABLE] = _ONLY_FATAL
            undo.callback(os.environ.pop, _LEVEL_VARIABLE, None)
        if os.environ[_LEVEL_VARIABLE] == _ONLY_FATAL:
            importlib.import_module("absl.logging")  # its logger has a class of its own
            for logger in map(logging.getLogger, _LOGGERS):
                undo.callback(logger.setLevel, logger.level)
                logger.setLevel(logging.ERROR)
            if sys.stderr is not None and sys.stderr is sys.__stderr__:  # not so in a notebook
                undo.enter_context(_filtered_stderr())
        yield


@contextmanager
def _filtered_stderr() -> Iterator[None]:
    """Send what C++ code and workers write to standard error through `log_filter.py`.

    The filter is a process and not a thread, so that it still passes on the last words of a crash.
    `sys.stderr` bypasses it, since a progress bar needs to see the terminal.
    """
    sys.stderr.flush()
    real = os.dup(_STDERR)
    direct = os.fdopen(real, "w", 1, sys.stderr.encoding, sys.stderr.errors, closefd=False)
    # A logger that is made inside the block keeps this stream, so it must outlive the block.
    weakref.finalize(direct, os.close, real).atexit = False
    script = Path(__file__).with_name("log_filter.py")
    log_filter = subprocess.Popen([sys.executable, "-I", "-S", script], stdin=subprocess.PIPE)
    assert log_filter.stdin is not None
    with log_filter.stdin as pipe:
        os.dup2(pipe.fileno(), _STDERR)
    try:
        with redirect_stderr(direct):
            yield
    finally:
        direct.flush()
        os.dup2(real, _STDERR)
        with suppress(subprocess.TimeoutExpired):  # it lives on while idle workers hold the pipe
            log_filter.wait(_SECONDS_FOR_LAST_LINES)
