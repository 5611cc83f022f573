"""Draw the samples for one call of a stochastic model, and score them on the device if it can."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from uncertainty_suite.core import trees
from uncertainty_suite.core.progress import Advance
from uncertainty_suite.core.trees import Tree
from uncertainty_suite.data import Source
from uncertainty_suite.engine import Network, Sampler, backend, key_of
from uncertainty_suite.engine.batches import Batch
from uncertainty_suite.engine.noisy_view import Drawn
from uncertainty_suite.engine.programs import Started
from uncertainty_suite.engine.sampler import Job
from uncertainty_suite.models.predictor import Chunk
from uncertainty_suite.models.request import Request
from uncertainty_suite.quantifiers.arrays import namespace
from uncertainty_suite.quantifiers.reduction import Reduction
from uncertainty_suite.quantifiers.scoring import Pair
from uncertainty_suite.quantifiers.stopping import StoppingRule

# Later rounds are padded to at least this many rows, since each new size has to be compiled.
_FEWEST_ROWS_TO_SCORE = 64


class Drawing:
    """Draws the samples of one request, batch by batch.

    There are three routes. Samples come to the host whole; or one program draws and scores them on
    the device; or, with a `tolerance`, they are drawn in rounds until each row's scores settle.

    Args:
        example: A batch like the source's, prepared for a program.
    """

    def __init__(
        self, network: Network, sampler: Sampler, example: Tree, source: Source, request: Request
    ) -> None:
        self._network, self._sampler, self._example = network, sampler, example
        self._source, self._request, self._key = source, request, key_of(request.seed)
        self._count = request.num_samples if request.samples else 0

    def chunks(self, advance: Advance, reduction: Reduction | None = None) -> Iterator[Chunk]:
        """Yield the results of the reduction where the device can give them, or else samples."""
        network, sampler, request = self._network, self._sampler, self._request
        rule = self._rule(reduction) if reduction else None
        count = len(next(rule.rounds())) if rule else self._count
        size = request.batch_size or sampler.batch_size(self._example, count)
        on_device = False
        if reduction:
            reduction.scorer.check_sample_count(request.num_samples, reduction.heads)
            rows = min(size, self._source.rows or size)
            fits = sampler.fits_on_device(self._example, rows, self._count)
            pays = backend.scores_in_programs(in_rounds=bool(rule))
            on_device = fits and pays and network.can_reduce(reduction, self._count, request.point)
        if reduction and on_device and not rule:
            chunks = self._reduced(size, reduction)
        else:
            batches = network.batches(self._source, size, request.handles_nan)
            chunks = (self._chunk(batch, reduction, rule, on_device) for batch in batches)
        for chunk in chunks:
            rows = len(chunk.valid)
            yield chunk
            del chunk  # frees the samples before the next ones are drawn
            advance(rows)

    def _rule(self, reduction: Reduction) -> StoppingRule | None:
        """The stopping rule, unless there is none or it could save nothing."""
        tolerance = self._request.tolerance
        if tolerance is None or not self._count or self._network.route.depends_on_batch:
            return None
        plan = self._sampler.plan(self._example)
        rule = StoppingRule(
            reduction.scorer,
            tolerance,
            self._count,
            plan.fixed_outputs,
            self._sampler.rarest_event(),
        )
        first = len(next(rule.rounds()))
        # Each round repeats the work that samples share, so rounds do not pay if that is the most.
        is_mostly_shared = plan.once_work > first * plan.sample_work
        return None if first == self._count or is_mostly_shared else rule

    def _reduced(self, size: int, reduction: Reduction) -> Iterator[Chunk]:
        def start(batch: Batch) -> Started:
            return self._sampler.start(self._job(batch, slice(None), range(self._count)), reduction)

        reduced = self._network.map(start, self._source, size, self._request.handles_nan)
        for found, batch in reduced:
            results = reduction.finish(found, batch.valid, batch.rows.start)
            yield Chunk(batch.valid, None, results=results)

    def _chunk(
        self, batch: Batch, reduction: Reduction | None, rule: StoppingRule | None, on_device: bool
    ) -> Chunk:
        if reduction and rule:
            results = self._in_rounds(batch, reduction, rule, on_device)
            return Chunk(batch.valid, None, results=results)
        return Chunk(batch.valid, *self._draw(batch, slice(None), range(self._count)))

    def _in_rounds(
        self, batch: Batch, reduction: Reduction, rule: StoppingRule, on_device: bool
    ) -> list[Pair]:
        """Draw more samples for the rows that are unsettled, until none is.

        On the device the samples stay there, and only the scores and their errors come back.
        """
        with_errors = Reduction(rule.scorer, reduction.heads, reduction.skips_padding)
        active = kept = np.arange(len(batch.valid))
        results: list[Pair] = []
        drawn: Any = None
        for samples in rule.rounds():
            is_last = samples.stop == self._count
            scoring, valid = reduction if is_last else with_errors, batch.valid[active]
            if on_device:
                new = self._sampler.start(self._job(batch, active, samples)).tensors
                drawn = _joined(drawn, kept, new, _rows_to_score(len(active), batch))
                reduced = Started(self._sampler.reduce(drawn, scoring).tensors, len(active))
                pairs = scoring.finish(reduced.result(), valid, batch.rows.start)
            else:
                drawn = _joined(drawn, kept, self._draw(batch, active, samples), len(active))
                pairs = scoring.on_host(
                    drawn.samples, drawn.point, drawn.padding, valid, batch.rows.start
                )
            pairs, unsettled = (pairs, np.zeros(0, bool)) if is_last else rule.split(pairs)
            results = results or trees.map_leaves(np.array, pairs)
            for whole, part in zip(trees.leaves(results), trees.leaves(pairs), strict=True):
                whole[active] = part
            if not len(kept := np.flatnonzero(unsettled)):
                break
            active = active[kept]
        return results

    def _job(self, batch: Batch, at: Any, samples: range) -> Job:
        """What to draw for the rows `at` of a batch. Only the first round has the point."""
        request, is_first = self._request, not samples.start
        rows = None if request.shared_masks else np.arange(batch.rows.start, batch.rows.stop)[at]
        inputs, pad_to = trees.take_rows(batch.inputs, at), batch.pad_to if is_first else None
        return Job(inputs, self._key, rows, samples, request.point and is_first, pad_to)

    def _draw(self, batch: Batch, at: Any, samples: range) -> Drawn:
        """Bring samples to the host, and apply whatever the model's own `predict` adds to them."""
        network = self._network
        drawn = self._sampler.draw(self._job(batch, at, samples))
        if network.route.finish is None and network.route.forces_inference:
            return drawn
        raw = trees.take_rows(batch.raw, at)
        each = [
            network.finish(raw, trees.take_rows(drawn.samples, np.s_[:, sample]))
            for sample in range(len(samples))
        ]
        stacked = trees.map_leaves(lambda *x: np.stack(x, axis=1), *each) if each else None
        predicted = (part.outputs for part in network.predict(Source(raw), handles_nan=True))
        return Drawn(stacked, None if drawn.point is None else trees.join_rows(predicted), [])


def _rows_to_score(active: int, batch: Batch) -> int:
    """The size to pad the active rows to. Sizes fall by quarters, so that few are compiled."""
    rows = batch.pad_to or 1 << (max(len(batch.valid), 1) - 1).bit_length()
    while rows // 4 >= max(active, _FEWEST_ROWS_TO_SCORE):
        rows //= 4
    return rows


def _joined(earlier: Drawn | None, kept: np.ndarray, new: Drawn, rows: int) -> Drawn:
    """The `kept` rows of earlier rounds with their new samples, lengthened to `rows`."""
    if earlier is None:
        return new
    xp = namespace(trees.leaves(new)[0])

    def take(tree: Tree, positions: np.ndarray) -> Tree:
        padded = trees.pad_rows(positions.astype(np.int32), rows)
        return trees.map_leaves(lambda x: xp.take(x, padded, axis=0), tree)

    old, added = take(earlier, kept), take(new.samples, np.arange(len(kept)))
    samples = trees.map_leaves(lambda *parts: xp.concatenate(parts, axis=1), old.samples, added)
    return old._replace(samples=samples)
