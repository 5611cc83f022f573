"""Notice a process that was forked from one in which the back end had run.

A fork copies no threads, so TensorFlow and JAX would wait for theirs for ever.
"""

import os
import sys

_inherited: list[str] = []


def check_not_forked() -> None:
    """Raise an error in a process in which running a model would hang."""
    if _inherited:
        raise RuntimeError(
            f"This process was forked after {_inherited[0]} had run, so a model would hang here. "
            'Use threads; or start workers with multiprocessing.get_context("spawn"); or load the '
            "model only after the fork, which in Gunicorn means without --preload."
        )


def _note_running_back_end() -> None:
    name = sys.modules["keras"].config.backend() if "keras" in sys.modules else "tensorflow"
    eager, bridge = map(sys.modules.get, ("tensorflow.python.eager.context", "jax._src.xla_bridge"))
    if name == "tensorflow" and eager and getattr(eager.context_safe(), "_initialized", False):
        _inherited.append("TensorFlow")
    elif name == "jax" and bridge and bridge.backends_are_initialized():
        _inherited.append("JAX")


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_note_running_back_end)
