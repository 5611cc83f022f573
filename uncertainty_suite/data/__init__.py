"""Data sets for tuning and benchmarks, and corruptions of images."""

from typing import TYPE_CHECKING

from uncertainty_suite.core.registry import lazy_attributes
from uncertainty_suite.core.trees import finite_rows as finite_rows
from uncertainty_suite.data.source import Source as Source

if TYPE_CHECKING:
    from uncertainty_suite.data import corruptions
    from uncertainty_suite.data.datasets import Dataset, Split
    from uncertainty_suite.data.loading import ArrayDataset, load_dataset

__all__ = ["ArrayDataset", "Dataset", "Split", "corruptions", "load_dataset"]
if not TYPE_CHECKING:  # a type checker that saw it would accept any misspelt name
    __getattr__ = lazy_attributes(
        __name__,
        __all__,
        homes={
            "ArrayDataset": "loading",
            "Dataset": "datasets",
            "Split": "datasets",
            "load_dataset": "loading",
        },
    )
