"""Gathers the members' predictions.

The tasks run where the members do. The caller builds no model, so it leaves the GPUs to workers.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial, reduce
from typing import Any, NamedTuple

import numpy as np

from uncertainty_suite.core import trees
from uncertainty_suite.core.progress import Advance
from uncertainty_suite.core.trees import Tree
from uncertainty_suite.data import Source
from uncertainty_suite.models.ensemble import archive, compiled
from uncertainty_suite.models.ensemble.dispatch import Dispatcher
from uncertainty_suite.models.ensemble.store import Member
from uncertainty_suite.models.ensemble.tasks import Outcome, Task, Work
from uncertainty_suite.models.predictor import Chunk, Outputs
from uncertainty_suite.models.request import Request
from uncertainty_suite.quantifiers import Head
from uncertainty_suite.quantifiers.arrays import namespace
from uncertainty_suite.quantifiers.output import CHUNK_ELEMENTS

# Each member is swapped in once for a block of inputs, so large members are worth large blocks.
_BLOCK_BYTES = (2**25, 2**30)
_BLOCK_TO_MEMBER = 8


class _Part(NamedTuple):
    """What one member's outputs mean, and the engine's `Prediction` for some leading rows."""

    heads: Tree
    outputs: Tree
    valid: np.ndarray
    padding: list[Any] | None


def row_shapes(members: Sequence[Member], dispatcher: Dispatcher, request: Request) -> Tree:
    """The shape of one row of each of the members' inputs, as far as they say."""
    return _ask_first(partial(_row_shapes, _for_members(request)), members, dispatcher)


def run(
    members: Sequence[Member], dispatcher: Dispatcher, source: Source, request: Request
) -> Outputs:
    """`Predictor.run`, with a sample for each member."""
    request = _for_members(request)
    heads = _ask_first(partial(_heads, request, source.first_rows()), members, dispatcher)
    chunks = partial(_chunks, members, dispatcher, source, request)
    return Outputs(heads, chunks, steps_per_row=len(members))


def _for_members(request: Request) -> Request:
    return replace(request, options={})  # they may hold an executor, which cannot be pickled


def _row_shapes(request: Request, work: Work) -> Outcome:
    follows_predict = request.conventions.follows_predict
    return Outcome(compiled.network_of(work.stored, work.safe_mode, follows_predict).row_shapes())


def _heads(request: Request, example: Tree, work: Work) -> Outcome:
    """Tell what the member's outputs mean; or give the error, if `example` does not suit it."""
    network = compiled.network_of(work.stored, work.safe_mode, request.conventions.follows_predict)
    try:
        source = network.open(example)  # which settles the route
        network.route.select(source.example)
    except (TypeError, ValueError) as error:
        return Outcome(error)
    return Outcome(network.heads())


def _predict(request: Request, inputs: Tree, room: int, work: Work) -> Outcome:
    """Give the `_Part` for as many rows of `inputs` as fit in `room` bytes."""
    network = compiled.network_of(work.stored, work.safe_mode, request.conventions.follows_predict)
    pieces = []
    for piece in network.predict(network.open(inputs), request.batch_size, request.handles_nan):
        pieces.append(piece)
        room -= sum(leaf.nbytes for leaf in trees.leaves(piece))
        if room <= 0:
            break
    return Outcome(_Part(network.heads(), *trees.join_rows(pieces)))


def _ask_first(task: Task, members: Sequence[Member], dispatcher: Dispatcher) -> Any:
    """Run a task on the first member, and return its result or raise the error that it returns."""
    # Each worker gets a member too, so that all start now and side by side.
    count = 1 if dispatcher.placement.executor else dispatcher.placement.num_processes or 1
    reply = dispatcher.run(task, {each.id: each for each in members[:count]})[members[0].id]
    if isinstance(reply, Exception):
        raise reply
    return reply


def _chunks(
    members: Sequence[Member],
    dispatcher: Dispatcher,
    source: Source,
    request: Request,
    advance: Advance,
) -> Iterator[Chunk]:
    """Give all members one block of inputs after another, and yield their stacked outputs.

    A member stops within a block once its outputs fill its share of the memory budget. The rest of
    the block is then predicted in pieces of the size that did fit.
    """
    least, most = _BLOCK_BYTES
    budget = min(most, max(least, _BLOCK_TO_MEMBER * members[0].size))
    rows = max(1, 4 * budget // max(1, sum(x.nbytes for x in trees.leaves(source.example))))
    if request.batch_size:
        rows = max(1, rows // request.batch_size) * request.batch_size
    must_differ = request.samples and request.scoring  # checked on the first rows only
    by_id = {each.id: each for each in members}

    def predict(inputs: Tree) -> list[_Part]:
        task = partial(_predict, request, inputs, budget // len(members))
        parts = dispatcher.run(task, by_id, advance, 0, lambda part: advance(len(part.valid)))
        return list(parts.values())

    for block in source.batches(rows):
        while True:
            heads, *arrays = zip(*predict(trees.take_rows(block, slice(rows))), strict=True)
            if request.scoring or request.point:  # raw samples are never combined
                _check_heads(members, heads)
            done = min(map(len, arrays[1]))
            outputs, valid, padding = trees.take_rows(arrays, slice(done))
            check_shapes(members, outputs)
            if must_differ:
                refuse_identical(members, outputs)
                must_differ = False
            yield from _stacked(np.all(valid, axis=0), outputs, real_in_all(padding))
            del arrays, outputs
            if done == trees.count_rows(block):
                break
            block, rows = trees.take_rows(block, slice(done, None)), done


def real_in_all(paddings: Sequence[list[Any] | None]) -> list[Any] | None:
    """For each output, the positions that no member takes for padding."""

    def joined(masks: Sequence[Any]) -> Any:
        known = [mask for mask in masks if mask is not None]
        return reduce(namespace(known[0]).logical_and, known) if known else None

    return [*map(joined, zip(*filter(None, paddings), strict=True))] or None


def _stacked(valid: np.ndarray, outputs: Sequence[Tree], padding: Any) -> Iterator[Chunk]:
    """Stack the outputs a few rows at a time, since a whole block would double its memory."""
    for part in trees.slices_within(outputs, CHUNK_ELEMENTS):
        masks = trees.take_rows(padding, part)
        yield Chunk(valid[part], stack(trees.take_rows(outputs, part)), padding=masks)


def stack(outputs: Sequence[Tree]) -> Tree:
    """Each member's outputs `(inputs, ...)` as samples `(inputs, members, ...)`."""
    return trees.map_leaves(lambda *leaves: np.stack(leaves, axis=1), *outputs)


def check_shapes(members: Sequence[Member], outputs: Sequence[Tree]) -> None:
    """Refuse members whose outputs differ in shape."""
    shapes = [trees.map_leaves(lambda leaf: str(leaf.shape), each) for each in outputs]
    for member, shape in zip(members, shapes, strict=True):
        if shape != shapes[0]:
            raise ValueError(
                f"Expected outputs of one shape from all members, but member {members[0].id} "
                f"gives {shapes[0]} and member {member.id} gives {shape}. Choose with models=."
            )


def _check_heads(members: Sequence[Member], heads: Sequence[Tree]) -> None:
    """Refuse members whose outputs differ in meaning, such as logits and probabilities."""

    def kind(head: Head) -> str:
        # Only the loss tells VALUES from LINEAR, and some members may not be compiled.
        return (Head.LINEAR if head is Head.VALUES else head).value

    kinds = [[*map(kind, trees.leaves(each))] for each in heads]
    for member, own in zip(members, kinds, strict=True):
        if own != kinds[0]:
            raise ValueError(
                f"Expected outputs of one kind from all members, but member {members[0].id} ends "
                f"in {kinds[0]} and member {member.id} in {own}. Choose with models=."
            )


def refuse_identical(members: Sequence[Member], outputs: Sequence[Tree]) -> None:
    """Refuse members that are all copies of one model, whose agreement would read as certainty."""
    agree = len(members) > 1 and all(
        np.allclose(first, other, equal_nan=True)
        for each in outputs[1:]
        for first, other in zip(trees.leaves(outputs[0]), trees.leaves(each), strict=True)
    )
    if agree and archive.have_equal_weights(members):
        raise ValueError(
            f"All {len(members)} members are identical, so they would seem certain of every "
            "input. Create them again without fixing a seed in the create function (pass seed= "
            "to LazyEnsemble instead), or use a point quantifier such as 'softmax_entropy'."
        )
