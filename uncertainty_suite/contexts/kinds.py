"""The contexts themselves."""

import itertools
import os
import warnings
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext

from uncertainty_suite.contexts import devices
from uncertainty_suite.core.checks import check_count


class Context:
    """Prepares worker processes. It changes nothing; subclass it and override what you need.

    Workers are numbered from 0. A warm worker is used again for an equal context: one of the same
    class, with equal attributes, that gives the same environment.
    """

    num_processes: int | None = None
    """How many workers there is room for, which is also how many are used by default."""

    def environment(self, worker: int) -> Mapping[str, str]:
        """Variables that the worker starts with, on top of the caller's. Runs in the caller."""
        return {}

    def setup(self, worker: int) -> None:
        """Runs once in the new worker, before Keras is imported."""

    def around(self, member: int) -> AbstractContextManager[object]:
        """A context manager that the worker enters for its work on each member."""
        return nullcontext()


class CpuOnly(Context):
    """Workers see no GPU."""

    def environment(self, worker: int) -> Mapping[str, str]:
        return devices.NO_GPU


class GpuGrowth(Context):
    """Workers see the caller's GPUs, use the first, and take its memory only as they need it."""

    def environment(self, worker: int) -> Mapping[str, str]:
        return devices.GROWTH


class Gpus(Context):
    """Each worker sees one GPU, and takes its memory only as it needs it.

    Args:
        processes: How many workers run on each GPU. GPUs are numbered as the caller sees them:
            under `CUDA_VISIBLE_DEVICES=4,6`, GPU 1 is the machine's GPU 6.
        memory_limit_mb: The most that each worker's tensors may take, in MiB. CUDA's own few
            hundred MiB for each process come on top.

    >>> Gpus({0: 2, 1: 3}).num_processes
    5
    """

    def __init__(self, processes: Mapping[int, int], memory_limit_mb: int | None = None) -> None:
        if not isinstance(processes, Mapping):
            raise TypeError(
                f"Expected a dict from GPU to its number of workers, such as {{0: 2, 1: 2}}, "
                f"got {processes!r}."
            )
        queues = [
            [check_count("A GPU's number", gpu, 0)] * check_count("A GPU's workers", count, 0)
            for gpu, count in processes.items()
        ]
        # Taking turns keeps a job with fewer members than workers spread over all the GPUs.
        turns = itertools.zip_longest(*queues)
        self._gpus = [gpu for turn in turns for gpu in turn if gpu is not None]
        if not self._gpus:
            raise ValueError(f"Expected at least one worker, got {processes!r}. Try {{0: 1}}.")
        self.num_processes = len(self._gpus)
        self.memory_limit_mb = (
            None if memory_limit_mb is None else check_count("memory_limit_mb", memory_limit_mb)
        )

    def environment(self, worker: int) -> Mapping[str, str]:
        return devices.GROWTH | {"CUDA_VISIBLE_DEVICES": _device_name(self._gpus[worker])}

    def setup(self, worker: int) -> None:
        if self.memory_limit_mb is not None:
            devices.limit_gpu_memory(self.memory_limit_mb)
        if not devices.count_gpus():
            warnings.warn(
                f"Keras's back end finds no GPU {self._gpus[worker]}, so its workers run on the "
                "CPU. Check the number, the driver, and that the back end was built for CUDA.",
                stacklevel=1,
            )


def _device_name(gpu: int) -> str:
    """What CUDA calls the GPU that this process knows by the number `gpu`."""
    mask = os.environ.get("CUDA_VISIBLE_DEVICES")
    if mask is None:
        return str(gpu)
    names = (name.strip() for name in mask.split(","))
    # CUDA ignores the list from its first invalid entry on.
    visible = list(itertools.takewhile(lambda n: n.isdigit() or n[:4] in ("GPU-", "MIG-"), names))
    if gpu >= len(visible):
        raise ValueError(
            f"There is no GPU {gpu}: CUDA_VISIBLE_DEVICES={mask!r} shows this process "
            f"{len(visible)}, and they are numbered from 0 in that order."
        )
    return visible[gpu]
