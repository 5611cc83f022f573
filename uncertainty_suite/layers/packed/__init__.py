"""The layers of Packed-Ensembles: several narrow networks, side by side in the channels of one."""

from uncertainty_suite.layers.packed.channels import (
    JoinMembers,
    PackedConcatenate,
    PackedFlatten,
    PackedLayerNormalization,
    SplitMembers,
)
from uncertainty_suite.layers.packed.products import (
    PackedConv1D,
    PackedConv2D,
    PackedConv3D,
    PackedDense,
)

__all__ = [
    "JoinMembers",
    "PackedConcatenate",
    "PackedConv1D",
    "PackedConv2D",
    "PackedConv3D",
    "PackedDense",
    "PackedFlatten",
    "PackedLayerNormalization",
    "SplitMembers",
]
