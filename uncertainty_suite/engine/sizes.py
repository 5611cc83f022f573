"""How many rows a pass should take."""

import math

import keras

from uncertainty_suite.core import trees
from uncertainty_suite.core.trees import Tree
from uncertainty_suite.engine import backend

PROBE_ROWS = 83
"""The batch size with which shapes are traced. It is a prime that no layer is likely to have as a
width, so an axis whose length is a multiple of it can be taken for the batch axis."""


def element_budget() -> int:
    """How many elements the widest activation of a pass may have.

    On a CPU the best size is set by the caches, and is far below what memory allows. On a GPU,
    the compiler's temporary memory can be hundreds of times the widest activation.
    """
    return 2**25 if backend.on_accelerator() else 2**22


def rows_within_budget(width: float) -> int:
    """A batch size, a power of two, for rows whose widest activation has `width` elements."""
    return 1 << max(0, round(math.log2(element_budget() / max(width, 32))))


def rows_for_a_pass(width: float) -> int:
    """The batch size for a plain pass, if the widest activation has `width` elements a row.

    Batches of over 1,024 rows pay only for tiny networks or on GPUs, so those use less of the
    budget.
    """
    most = rows_within_budget(width)
    return min(most, max(1024, most // 8))


def is_small_job(rows: int, width: float) -> bool:
    """Whether a pass over so many rows takes less time than compiling a program for them would."""
    return rows * width <= 4 * element_budget()


def rows_for_samples(shared_width: float, sampled_width: float) -> int:
    """The batch size for sampling, from the widest shared and the widest sampled activation.

    XLA takes all memory of a pass as one block. Past 32 MiB, glibc asks the system for it anew in
    each pass, which costs a CPU half as much again as the work itself.
    """
    margin = 1 if backend.on_accelerator() else 4
    return rows_for_a_pass(max(shared_width, margin * sampled_width))


def widest(tensors: Tree) -> float:
    """The elements a row in the largest of these tensors, which were traced with `PROBE_ROWS`."""
    shapes = [x.shape for x in keras.tree.flatten(tensors) if hasattr(x, "shape")]
    ranked = [s for s in shapes if s is not None and getattr(s, "rank", 0) is not None]
    known = [[PROBE_ROWS if n is None else n for n in s] for s in ranked]
    return max((math.prod(shape) / PROBE_ROWS for shape in known), default=0)


def computed(layer: keras.Layer, arguments: Tree, outputs: Tree) -> Tree:
    """The tensors that a layer has computed: its outputs, and all steps of a recurrent one."""
    if not isinstance(layer, keras.layers.RNN):
        return outputs
    sequences = next(filter(keras.ops.is_tensor, keras.tree.flatten(arguments)))
    width = max(sequences.shape[-1] or 0, keras.tree.flatten(outputs)[0].shape[-1] or 0)
    return outputs, keras.KerasTensor((*tuple(sequences.shape)[:-1], width))


def size_class(example: Tree) -> tuple[int, ...]:
    """A key for inputs of about this size, within a factor of two, which share a batch size."""
    return tuple([n.bit_length() for leaf in trees.leaves(example) for n in leaf.shape[1:]])
