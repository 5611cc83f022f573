"""The contexts, and how each back end is told about GPUs. A back end is imported only if needed."""

import ctypes
import itertools
import os
import sys
import warnings
from collections import Counter
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext

from uncertainty_suite.core.checks import check_count

GROWTH = {"TF_FORCE_GPU_ALLOW_GROWTH": "true", "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
"""Makes TensorFlow and JAX take GPU memory as they need it. PyTorch always does."""

NO_GPU = {"CUDA_VISIBLE_DEVICES": "-1", "JAX_PLATFORMS": "cpu", "KERAS_TORCH_DEVICE": "cpu"}

_MEGABYTE = 2**20
_TPU_VARIABLES = ("TPU_NAME", "TPU_ACCELERATOR_TYPE", "COLAB_TPU_ADDR")


class Context:
    """Prepares an ensemble's worker processes. This base does nothing: override what you need.

    Workers are numbered from 0. A warm worker is used again for an equal context: one of the same
    class, with equal attributes, that gives the same environment.

    Attributes:
        num_processes: How many workers there is room for, which is also how many are used by
            default. None sets no limit.
    """

    num_processes: int | None = None

    def environment(self, worker: int) -> Mapping[str, str]:
        """Choose a worker's environment variables. This runs in the calling process.

        Args:
            worker: The worker's number.

        Returns:
            The variables that it starts with, on top of the caller's.
        """
        return {}

    def setup(self, worker: int) -> None:
        """Prepare a new worker. This runs once in that worker, before Keras is imported.

        Args:
            worker: The worker's number.
        """

    def around(self, member: int) -> AbstractContextManager[object]:
        """Wrap the work on each member. This runs in the worker.

        Args:
            member: The member's id.

        Returns:
            A context manager, inside which that member is loaded, run and saved.
        """
        return nullcontext()

    def __repr__(self) -> str:
        return f"{type(self).__name__}()"


class CpuOnly(Context):
    """Workers see no GPU. By default there is one for each core, as far as the memory allows."""

    def environment(self, worker: int) -> Mapping[str, str]:
        return NO_GPU

    def setup(self, worker: int) -> None:
        if sys.platform == "darwin" and _backend() == "tensorflow":  # no variable hides Metal
            import tensorflow as tf

            tf.config.set_visible_devices([], "GPU")


class GpuGrowth(Context):
    """Workers see the caller's GPUs, use the first, and take its memory only as they need it.

    Workers have this context unless you pass another.
    """

    def environment(self, worker: int) -> Mapping[str, str]:
        return GROWTH


class Gpus(Context):
    """Each worker sees one GPU, and takes its memory only as it needs it.

    >>> Gpus({0: 2, 1: 3}).num_processes
    5

    Args:
        processes: How many workers run on each GPU. GPUs are numbered as the caller sees them:
            under `CUDA_VISIBLE_DEVICES=4,6`, GPU 1 is the machine's GPU 6.
        memory_limit_mb: The most that each worker's tensors may take, in MiB. CUDA's own few
            hundred MiB for each process come on top.

    Raises:
        TypeError: If `processes` is not a dict of whole numbers.
        ValueError: If it holds no worker.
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
        # Interleaved, so that a job with fewer members than workers is spread over all the GPUs.
        rounds = itertools.zip_longest(*queues)
        self._gpus = [gpu for gpus in rounds for gpu in gpus if gpu is not None]
        if not self._gpus:
            raise ValueError(f"Expected at least one worker, got {processes!r}. Try {{0: 1}}.")
        self.num_processes = len(self._gpus)
        self.memory_limit_mb = (
            None if memory_limit_mb is None else check_count("memory_limit_mb", memory_limit_mb)
        )

    def __repr__(self) -> str:
        limit = f", memory_limit_mb={self.memory_limit_mb}" if self.memory_limit_mb else ""
        return f"{type(self).__name__}({dict(Counter(self._gpus))}{limit})"

    def environment(self, worker: int) -> Mapping[str, str]:
        return GROWTH | {"CUDA_VISIBLE_DEVICES": _device_name(self._gpus[worker])}

    def setup(self, worker: int) -> None:
        if self.memory_limit_mb is not None:
            _limit_gpu_memory(self.memory_limit_mb)
        if not count_gpus():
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


def enable_dynamic_gpu_growth() -> None:
    """Make this process take GPU memory as it needs it, which leaves room for workers.

    Call it before the first model or tensor is made. It sets `TF_FORCE_GPU_ALLOW_GROWTH` and
    `XLA_PYTHON_CLIENT_PREALLOCATE`. Without a GPU it is harmless.

    Raises:
        RuntimeError: If the back end has begun to use a GPU already.
    """
    unset = {name for name, value in GROWTH.items() if os.environ.get(name) != value}
    late = (
        "The GPU is already in use, so the way its memory is taken can no longer change. "
        "Call enable_dynamic_gpu_growth() before making any model or tensor."
    )
    jax = sys.modules.get("jax._src.xla_bridge")
    started = jax is not None and jax.backends_are_initialized()
    if started and "XLA_PYTHON_CLIENT_PREALLOCATE" in unset and _jax_gpus():
        raise RuntimeError(late)
    if "TF_FORCE_GPU_ALLOW_GROWTH" in unset and (tf := sys.modules.get("tensorflow")):
        try:
            for gpu in tf.config.get_visible_devices("GPU"):
                if not tf.config.get_logical_device_configuration(gpu):
                    tf.config.experimental.set_memory_growth(gpu, True)
        except RuntimeError as error:
            raise RuntimeError(late) from error
    os.environ.update(GROWTH)


def count_gpus() -> int:
    """How many GPUs Keras's back end can use in this process. This starts JAX's devices."""
    if _backend() == "tensorflow":
        import tensorflow as tf

        return len(tf.config.get_visible_devices("GPU"))
    if _backend() == "torch":
        import torch

        return torch.cuda.device_count()
    return _jax_gpus()


def has_accelerator() -> bool:
    """Whether this process has a GPU, a TPU or the like. This starts the back end's devices."""
    if any(map(os.environ.get, _TPU_VARIABLES)) or "torch_xla" in sys.modules or count_gpus():
        return True
    if _backend() == "tensorflow":
        import tensorflow as tf

        devices = *tf.config.get_visible_devices(), *tf.config.list_logical_devices()  # remote too
        return any("CPU" not in device.device_type for device in devices)
    if _backend() == "torch":
        import torch

        return torch.backends.mps.is_available()
    import jax

    return any(device.platform != "cpu" for device in jax.local_devices())


def _limit_gpu_memory(megabytes: int) -> None:
    """Cap what the back end may allocate on the one visible GPU, before its first use."""
    if _backend() == "tensorflow":
        import tensorflow as tf

        cap = tf.config.LogicalDeviceConfiguration(memory_limit=megabytes)
        for gpu in tf.config.get_visible_devices("GPU"):
            tf.config.set_logical_device_configuration(gpu, [cap])
    elif total := _total_gpu_bytes():
        fraction = min(1.0, megabytes * _MEGABYTE / total)
        if _backend() == "jax":
            os.environ.pop("XLA_PYTHON_CLIENT_MEM_FRACTION", None)  # JAX refuses to see both
            os.environ["XLA_CLIENT_MEM_FRACTION"] = f"{fraction:.9f}"
        elif count_gpus():
            import torch

            torch.cuda.set_per_process_memory_fraction(fraction)


def _backend() -> str:
    import keras

    return keras.config.backend()


def _jax_gpus() -> int:
    import jax

    return sum(device.platform == "gpu" for device in jax.local_devices())


def _total_gpu_bytes() -> int:
    """The first visible GPU's memory, or 0. Asking JAX would fix its allocator's settings."""
    try:
        cuda = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return 0
    device, total = ctypes.c_int(), ctypes.c_size_t()
    if cuda.cuInit(0) == 0 and cuda.cuDeviceGet(ctypes.byref(device), 0) == 0:
        cuda.cuDeviceTotalMem_v2(ctypes.byref(total), device)
    return total.value
