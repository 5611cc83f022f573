"""uncertainty-wizard's context managers. An ensemble takes the class, and not an instance."""

import os
import sys
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from uncertainty_suite import contexts
from uncertainty_suite.contexts import Context

__all__ = [
    "CpuOnlyContextManager",
    "DeviceAllocatorContextManager",
    "DeviceAllocatorContextManagerV2",
    "DynamicGpuGrowthContextManager",
    "EnsembleContextManager",
    "NoneContextManager",
    "SaveConfig",
]


@dataclass(frozen=True)
class SaveConfig:
    """Tells where an ensemble's files are. It changes none."""

    ensemble_save_base_path: str

    def filepath(self, model_id: int) -> str:
        """The path of a member's file."""
        return str(Path(self.ensemble_save_base_path, f"member-{model_id}.keras"))


class EnsembleContextManager:
    """The base of context managers. An instance is entered around the work on each member."""

    def __init__(self, model_id: int, varargs: dict[str, Any] | None = None) -> None:
        self.model_id, self.varargs = model_id, varargs
        self.ensemble_id = (model_id,)  # a tuple in uncertainty-wizard too

    def __enter__(self) -> Self:
        return self

    def __exit__(self, type: Any, value: Any, traceback: Any) -> None:
        pass

    @classmethod
    def before_start(cls) -> None:
        """Runs in the calling process, before each call of the ensemble."""

    @classmethod
    def after_end(cls) -> None:
        """Runs in the calling process, after each call of the ensemble."""

    @classmethod
    def max_sequential_tasks_per_process(cls) -> int:
        """Has no effect: workers stay until `ensemble.release()`, or until they have been idle."""
        return 1000

    @classmethod
    def _devices(cls) -> Context:
        """The library's context that gives workers the same devices."""
        return Context()


class NoneContextManager(EnsembleContextManager):
    """Leaves the devices as they are."""


class CpuOnlyContextManager(EnsembleContextManager):
    """See `us.contexts.CpuOnly`."""

    @staticmethod
    def disable_all_gpus() -> None:
        """Hide the GPUs from this process. Call it before the first tensor is made."""
        os.environ.update(contexts.CpuOnly().environment(0))
        if tensorflow := sys.modules.get("tensorflow"):
            tensorflow.config.set_visible_devices([], "GPU")

    @classmethod
    def _devices(cls) -> Context:
        return contexts.CpuOnly()


class DynamicGpuGrowthContextManager(EnsembleContextManager):
    """See `us.contexts.GpuGrowth`."""

    enable_dynamic_gpu_growth = staticmethod(contexts.enable_dynamic_gpu_growth)

    @classmethod
    def _devices(cls) -> Context:
        return contexts.GpuGrowth()


class DeviceAllocatorContextManagerV2(EnsembleContextManager, ABC):
    """Subclass it to spread workers over GPUs, as `us.contexts.Gpus` does.

    Workers need no file or lock to agree on their GPUs, so `file_path` and the like have no effect.
    """

    @classmethod
    @abstractmethod
    def virtual_devices_per_gpu(cls) -> dict[int, int]:
        """How many workers run on each GPU."""

    @classmethod
    def run_on_cpu(cls) -> bool:
        """Whether one more worker runs on the CPU."""
        return False

    @classmethod
    def gpu_memory_limit(cls) -> int | None:
        """The most MiB for each worker. Only `DeviceAllocatorContextManager` heeds it."""
        return None

    @classmethod
    def _devices(cls, memory_limit_mb: int | None = None) -> Context:
        workers = cls.virtual_devices_per_gpu() or {}
        if cls.run_on_cpu() and not any(workers.values()):
            return _WithCpuWorker(None)
        gpus = contexts.Gpus(workers, memory_limit_mb)
        return _WithCpuWorker(gpus) if cls.run_on_cpu() else gpus


class DeviceAllocatorContextManager(DeviceAllocatorContextManagerV2):
    """The same, and each worker's memory is limited to `gpu_memory_limit()`."""

    @classmethod
    def _devices(cls, memory_limit_mb: int | None = None) -> Context:
        return super()._devices(cls.gpu_memory_limit())


class _WithCpuWorker(Context):
    """The workers of `gpus`, and then one that sees no GPU."""

    def __init__(self, gpus: Context | None) -> None:
        self._of_worker = [gpus] * (gpus.num_processes or 0) if gpus else []
        self._of_worker.append(contexts.CpuOnly())
        self.num_processes = len(self._of_worker)

    def environment(self, worker: int) -> Mapping[str, str]:
        return self._of_worker[worker].environment(worker)

    def setup(self, worker: int) -> None:
        self._of_worker[worker].setup(worker)


class ManagerAsContext(Context):
    """Shows a context manager's class to the library."""

    def __init__(self, manager: type[EnsembleContextManager]) -> None:
        for name in ("save_single_model", "load_single_model"):
            if hasattr(manager, name):
                raise TypeError(
                    f"{manager.__name__} defines {name}, but the ensemble saves and loads its "
                    "members itself. Remove the method. For custom layers, pass custom_objects= "
                    "to LazyEnsemble."
                )
        self._manager, self.devices = manager, manager._devices()
        self.num_processes = self.devices.num_processes

    def environment(self, worker: int) -> Mapping[str, str]:
        return self.devices.environment(worker)

    def setup(self, worker: int) -> None:
        self.devices.setup(worker)

    def around(self, member: int) -> EnsembleContextManager:
        return self._manager(member, {})
