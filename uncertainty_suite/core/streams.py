"""Tell the inputs that are read batch by batch from those that can be sliced by rows."""

from collections.abc import Iterable, Mapping
from typing import Any

from uncertainty_suite.core import trees


def is_array(x: Any) -> bool:
    """Whether `x` is one array, table or tensor, of any library."""
    return hasattr(x, "shape") and not is_py_dataset(x)


def is_py_dataset(x: Any) -> bool:
    """Whether `x` is a `keras.utils.PyDataset`. Asking imports no Keras."""
    return hasattr(type(x), "num_batches") and hasattr(x, "__getitem__")


def is_tf_data(x: Any) -> bool:
    """Whether `x` is a `tf.data.Dataset`. Asking imports no TensorFlow."""
    return hasattr(x, "element_spec") and callable(getattr(type(x), "cardinality", None))


def is_per_replica(x: Any) -> bool:
    """Whether `x` is a batch that TensorFlow's `DistributedDataset` has dealt out to devices."""
    return type(x).__name__ == "PerReplica"


def is_ragged(x: Any) -> bool:
    """Whether `x` holds one of TensorFlow's ragged tensors, or is a data set that yields them."""
    parts = trees.leaves(x.element_spec if is_tf_data(x) else x)
    return any(hasattr(part, "ragged_rank") for part in parts)


def is_stream(x: Any) -> bool:
    """Whether `x` is a data set, a loader or a generator, and not arrays."""
    if is_py_dataset(x):
        return True
    return isinstance(x, Iterable) and not (
        is_array(x) or isinstance(x, Mapping | list | tuple | str | bytes)
    )


def is_endless(x: Any) -> bool:
    """Whether a stream declares that it never ends."""
    if not hasattr(x, "cardinality"):
        return getattr(x, "num_batches", 0) is None
    return bool((x.cardinality() if is_tf_data(x) else x.cardinality) == -1)
