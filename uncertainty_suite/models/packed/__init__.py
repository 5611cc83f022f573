"""Packed-Ensembles: several independent narrow networks that run as one."""

from uncertainty_suite.models.packed.model import PackedEnsemble
from uncertainty_suite.models.packed.packing import pack

__all__ = ["PackedEnsemble", "pack"]
