"""Where an ensemble's worker processes run: on the CPU, or on which GPU with how much memory."""

from uncertainty_suite.contexts.devices import (
    Context,
    CpuOnly,
    GpuGrowth,
    Gpus,
    enable_dynamic_gpu_growth,
)

__all__ = ["Context", "CpuOnly", "GpuGrowth", "Gpus", "enable_dynamic_gpu_growth"]
