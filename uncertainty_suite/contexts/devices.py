"""How each back end is told about GPUs. Nothing here imports one until it is called."""

import ctypes
import os
import sys

GROWTH = {"TF_FORCE_GPU_ALLOW_GROWTH": "true", "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
"""Makes TensorFlow and JAX take GPU memory as they need it. PyTorch always does."""

NO_GPU = {"CUDA_VISIBLE_DEVICES": "-1", "JAX_PLATFORMS": "cpu", "KERAS_TORCH_DEVICE": "cpu"}

_MEGABYTE = 2**20


def enable_dynamic_gpu_growth() -> None:
    """Make this process take GPU memory as it needs it, which leaves room for workers.

    Call it before the first model or tensor is made; later it raises a RuntimeError. It sets
    `TF_FORCE_GPU_ALLOW_GROWTH` and `XLA_PYTHON_CLIENT_PREALLOCATE`. Without a GPU it is harmless.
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


def limit_gpu_memory(megabytes: int) -> None:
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
