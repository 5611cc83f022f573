"""The caller's side of predicting. It builds no model, so it leaves the GPUs to the workers."""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from uncertainty_suite.core import trees
from uncertainty_suite.core.progress import Advance, Verbosity
from uncertainty_suite.core.trees import Tree
from uncertainty_suite.data import Source
from uncertainty_suite.data.source import KERAS_BATCH_SIZE
from uncertainty_suite.models.ensemble import archive, residents
from uncertainty_suite.models.ensemble.running import Dispatcher
from uncertainty_suite.models.ensemble.store import Member
from uncertainty_suite.models.ensemble.tasks import Task
from uncertainty_suite.models.predictor import Chunk, Outputs, Predictor, Request, gather
from uncertainty_suite.quantifiers.output import CHUNK_ELEMENTS

# Each member is swapped in once for a block of inputs, so large members are worth large blocks.
_BLOCK_BYTES = (2**25, 2**30)
_BLOCK_TO_MEMBER = 8


class Predicting(Predictor):
    """The predictions of an ensemble, which supplies `_members` and `_dispatcher`."""

    def predict(
        self,
        x: Any,
        batch_size: int | None = None,
        verbose: Verbosity = "auto",
        steps: int | None = None,
        *,
        handles_nan: bool = False,
        **options: Any,
    ) -> Any:
        """Return the mean of the members' outputs. The arguments are `predict_quantified`'s."""
        request = Request(
            True, False, False, batch_size=batch_size, handles_nan=handles_nan, options=options
        )
        source = self.open_inputs(x, request, steps)
        if source.example is None:
            return np.empty(0, np.float32)

        def average(chunk: Chunk, first_row: int) -> Tree:
            means = trees.map_leaves(lambda leaf: leaf.mean(axis=1), chunk.samples)
            return trees.blank_rows(means, ~chunk.valid)

        return gather(self.run(source, request), average, source, verbose)

    def _members(self, models: Iterable[int] | None) -> list[Member]:
        raise NotImplementedError

    def _dispatcher(self, where: Any) -> Dispatcher:
        raise NotImplementedError

    def _choose(
        self, models: Iterable[int] | None = None, **where: Any
    ) -> tuple[list[Member], Dispatcher]:
        if isinstance(models, Iterator):
            raise TypeError(
                "models must be a list of members' ids such as [0, 2], not an iterator."
            )
        return self._members(models), self._dispatcher(where)

    def open_inputs(self, x: Any, request: Request, steps: int | None = None) -> Source:
        if isinstance(x, Source):
            return x
        shapes = None
        if not isinstance(x, np.ndarray):  # a stream may lack the batch axis
            shapes = _ask_first(residents.row_shapes, *self._choose(**request.options))
        return Source(x, steps, shapes, request.batch_size or KERAS_BATCH_SIZE)

    def run(self, source: Source, request: Request) -> Outputs:
        members, dispatcher = self._choose(**request.options)
        heads = _ask_first(residents.Heads(source.first_rows()), members, dispatcher)
        chunks = partial(_chunks, members, dispatcher, source, request)
        return Outputs(heads, chunks, steps_per_row=len(members))


def _ask_first(task: Task, members: Sequence[Member], dispatcher: Dispatcher) -> Any:
    # Asking one member for each worker starts them all together.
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
    least, most = _BLOCK_BYTES
    budget = min(most, max(least, _BLOCK_TO_MEMBER * members[0].size))
    rows = max(1, 4 * budget // max(1, sum(x.nbytes for x in trees.leaves(source.example))))
    if request.batch_size:
        rows = max(1, rows // request.batch_size) * request.batch_size
    checks = request.samples and request.scoring

    def run(inputs: Tree) -> list[residents.Part]:
        share = budget // len(members)
        task = residents.Predict(inputs, request.batch_size, request.handles_nan, share)
        by_id = {each.id: each for each in members}
        parts = dispatcher.run(task, by_id, advance, 0, lambda part: advance(len(part.valid)))
        return list(parts.values())

    for block in source.batches(rows):
        while True:
            heads, valid, outputs, padding = zip(
                *run(trees.take_rows(block, slice(rows))), strict=True
            )
            _check_heads(members, heads)
            done = min(map(len, valid))
            valid, outputs, masks = trees.take_rows((valid, outputs, padding[0]), slice(done))
            check_shapes(members, outputs)
            if checks:
                refuse_identical(members, outputs)
                checks = False
            yield from _stacked(np.all(valid, axis=0), outputs, masks)
            del outputs
            if done == trees.count_rows(block):
                break
            block, rows = trees.take_rows(block, slice(done, None)), done


def _stacked(valid: np.ndarray, outputs: Sequence[Tree], padding: Any) -> Iterator[Chunk]:
    """A few rows at a time, since stacking a whole block would double its memory."""
    for part in trees.slices_within(outputs, CHUNK_ELEMENTS):
        masks = trees.take_rows(padding, part)
        yield Chunk(valid[part], stack(trees.take_rows(outputs, part)), padding=masks)


def stack(outputs: Sequence[Tree]) -> Tree:
    """Each member's outputs `(inputs, ...)` as samples `(inputs, members, ...)`."""
    return trees.map_leaves(lambda *leaves: np.stack(leaves, axis=1), *outputs)


def check_shapes(members: Sequence[Member], outputs: Sequence[Tree]) -> None:
    shapes = [trees.map_leaves(lambda leaf: str(leaf.shape), each) for each in outputs]
    for member, shape in zip(members, shapes, strict=True):
        if shape != shapes[0]:
            raise ValueError(
                f"Expected outputs of one shape from all members, but member {members[0].id} "
                f"gives {shapes[0]} and member {member.id} gives {shape}. Choose with models=."
            )


def _check_heads(members: Sequence[Member], heads: Sequence[Tree]) -> None:
    kinds = [
        [head.value.replace("values", "linear") for head in trees.leaves(each)] for each in heads
    ]
    for member, kind in zip(members, kinds, strict=True):
        if kind != kinds[0]:
            raise ValueError(
                f"Expected outputs of one kind from all members, but member {members[0].id} ends "
                f"in {kinds[0]} and member {member.id} in {kind}. Choose with models=."
            )


def refuse_identical(members: Sequence[Member], outputs: Sequence[Tree]) -> None:
    """Copies of one model always agree, which would read as certainty."""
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
